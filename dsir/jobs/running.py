"""The options that say where a job runs. None of them can change its result."""

from dsir.errors import UsageError
from dsir.options import one_of
from dsir.runtime.executor import Executor, Threads


def executor_of(executor: str | None, address: str | None, workers: int | None, quiet: bool) -> Executor:
    """An address implies Ray."""
    if one_of("--executor", executor or ("local" if address is None else "ray"), ("local", "ray")) == "ray":
        from dsir.runtime.cluster import Ray

        if address == "":
            raise UsageError("--address is empty. Give a cluster's HOST:PORT, or auto.")
        return Ray(address, workers, quiet)
    if address is not None:
        raise UsageError("--address is for --executor ray.")
    return Threads(workers, quiet)
