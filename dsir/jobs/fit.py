"""`dsir fit`: the model alone."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dsir.corpus.reader import Reader
from dsir.errors import DsirError
from dsir.jobs.inputs import PathLike, Paths, Source, Targets, plain_os_errors
from dsir.jobs.places import checked
from dsir.jobs.recipe import Fitting
from dsir.runtime.executor import Threads
from dsir.runtime.files import atomic
from dsir.runtime.ledger import Ledger
from dsir.selection.budget import Amount, Budget
from dsir.selection.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitResult:
    out: Path
    settings: dict[str, Any]
    targets: list[dict[str, Any]]


@plain_os_errors()
def fit(
    pool: Paths,
    *,
    target: Targets,
    out: PathLike,
    docs: Amount | None = None,
    tokens: Amount | None = None,
    bytes: Amount | None = None,
    fraction: Amount | None = None,
    method: str | None = None,
    features: str | None = None,
    ngrams: int | None = None,
    buckets: int | None = None,
    min_tokens: int | None = None,
    text_field: str = "text",
    target_field: str | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> FitResult:
    """Fit the model that `select` would, and save it as the file `out`.

    The keywords are the options of `dsir fit`. A budget is checked, but the `dsir` method does not use it.
    """
    if any(amount is not None for amount in (docs, tokens, bytes, fraction)):
        Budget.one_of(docs=docs, tokens=tokens, bytes=bytes, fraction=fraction)
    reader, threads = Reader(text_field, on_error), Threads(workers, quiet)
    shape = {"method": method, "features": features, "ngrams": ngrams, "buckets": buckets}
    fitting = Fitting.plan(target, reader, target_field, min_tokens=min_tokens, **shape)
    source = Source.find(pool, reader)
    inputs = [source, *fitting.sources]
    path = checked("--out", out, inputs)
    work = None if work_dir is None else checked("--work-dir", work_dir, inputs)
    model = _earlier_model(path, fitting.identity(source), overwrite)
    if model is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if work is None:
                work = Path(stack.enter_context(TemporaryDirectory(prefix=".dsir-", dir=path.parent)))
            model = fitting.model(source, Ledger(work), stack.enter_context(threads))
        with atomic(path) as file:
            model.save(file)
    if model.pool_skipped:
        log.warning("Bad records skipped in the pool's sample: %d.", model.pool_skipped)
    return FitResult(path, fitting.settings, [asdict(target) for target in model.targets])


def _earlier_model(path: Path, identity: str, overwrite: bool) -> Model | None:
    """The model at `path` if it is the one asked for; None if the place is free to write."""
    if not path.exists():
        return None
    try:
        model = Model.load(path)
    except (DsirError, IsADirectoryError):
        raise DsirError(f"--out {path} exists and is not a dsir model. Name another file.") from None
    if model.fitted_on == identity:
        log.info("%s is already this model.", path)
        return model
    if not overwrite:
        raise DsirError(f"{path} is another model. Add --overwrite to replace it, or choose another --out.")
    return None
