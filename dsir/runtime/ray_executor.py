"""Running tasks on Ray, which tries again those whose worker or node is lost."""

import logging
import os
import pickle
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, Self

from dsir.errors import DsirError, needs_extra
from dsir.runtime import local_ray, resources
from dsir.runtime.executor import Executor, Progress, R, T, Threads, in_order
from dsir.runtime.ledger import KERNELS_VERSION
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

RETRIES = 8  # of one task; pre-emption may strike it several times
_MOST_THREADS = 8  # for one task, in a pass that has fewer tasks than the cluster has cores
_LOOK_SECONDS = 5.0  # how often the cluster's size is read
_CANCEL_SECONDS = 30.0
_SERVICES_BYTES = 500_000_000  # the memory of a private Ray's own processes


class Ray(Executor):
    """Without an address, the Ray that this process has joined, or else a private one. Starts when needed."""

    def __init__(self, address: str | None, workers: int | None, quiet: bool) -> None:
        self.local, self.quiet = Threads(workers, quiet), quiet
        if find_spec("ray") is None:
            raise DsirError(needs_extra("--executor ray", "ray"))
        if address is not None:
            _knock(address)
        self._address, self._most = address, workers
        self._folders: list[Path] = []
        self._running: dict[Any, int] = {}
        self._leaving = ExitStack()
        self._starved = False
        self._private = False

    @property
    def workers(self) -> int:
        return max(self._cores(), 1)

    def sharing(self, *folders: AnyPath) -> Self:
        self._folders += [folder.absolute() for folder in folders if isinstance(folder, Path)]
        return self

    def __enter__(self) -> Self:
        self.local.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.local.__exit__()
        with self._leaving:
            if running := list(self._running):
                import ray

                for reference in running:
                    ray.cancel(reference, force=True)
                ray.wait(running, num_returns=len(running), timeout=_CANCEL_SECONDS)

    def _results(
        self,
        task: Callable[[T, Progress], R],
        items: Sequence[T],
        label: str,
        update_bar: Callable[[int], Any],
    ) -> Iterator[tuple[int, R]]:
        cores = self._cores()
        import ray  # only now, since a private Ray must be the first to import it

        looked = time.monotonic()
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        # A task reserves one core however many it may use, so that it fits on any node that is left.
        threads = max(min(cores // len(items), _MOST_THREADS), 1)
        placing = "SPREAD" if threads > 1 else "DEFAULT"
        needs = {"num_cpus": 1, "memory": self._task_memory()}
        remote = ray.remote(max_retries=RETRIES, scheduling_strategy=placing, **needs)(_run)
        job = _Job(secrets.token_hex(8), _version(), self._folders, threads)
        stored, waiting, running = [ray.put(pickle.dumps(task))], enumerate(items), self._running
        while True:
            if time.monotonic() > looked + _LOOK_SECONDS:
                cores, looked = self._cores(), time.monotonic()
            # Tasks beyond the cores keep them busy, and tell an autoscaler that more are wanted.
            room = max((self._most or 2 * cores) // threads, 1) - len(running)
            for index, item in islice(waiting, max(room, 0)):
                running[remote.remote(job, stored, item)] = index
            if not running:
                return
            if ray.wait(list(running), timeout=1, fetch_local=False)[0]:
                for done in ray.wait(list(running), num_returns=len(running), timeout=0, fetch_local=False)[
                    0
                ]:
                    item = items[index := running.pop(done)]
                    result = _outcome(done, f"{label} failed on {item.name}")
                    update_bar(item.size)
                    yield index, result

    def _cores(self) -> int:
        """Of the cluster, up to --workers."""
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            self._join()
        import ray

        cores = sum(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
        if not cores and not self._starved:
            log.warning("The cluster has no CPUs. Waiting for a node to join.")
        self._starved = not cores
        return min(cores, self._most or cores)

    def _task_memory(self) -> int:
        """The bytes that a task reserves, so that Ray runs no more on a node than its memory allows.

        It is never more than the smallest node offers. With --workers, the user's count stands.
        """
        import ray

        if self._most is not None or self._private:
            return 0
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        offers = [int(node.get("memory", 0)) for node in nodes if node.get("CPU")]
        return min(resources.PROCESS_BYTES, min(offers, default=0))

    def _join(self) -> None:
        """Connect this process to the cluster at --address, or to a private Ray that it starts."""
        before = signal.getsignal(signal.SIGTERM)
        address = self._address
        try:
            if address is None:
                self._private = True
                address = self._leaving.enter_context(local_ray.started(self._most or _private_cpus()))
            import ray

            self._leaving.callback(ray.shutdown)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:  # Ray raises plain Exception, among others
            if self._private:
                raise DsirError(
                    f"Ray could not be started: {error}\nUse --executor local, or give a cluster's --address."
                ) from error
            raise DsirError(
                f"Ray could not be joined at {address}: {error}\n"
                "Check --address, and that this machine is a node of the cluster, with its Ray and Python."
            ) from error
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)  # Ray's prints a stack trace, and may abort


def _private_cpus() -> int:
    """The CPUs of a private Ray without --workers. They are never more than Ray would count itself.

    Ray rounds a CPU quota down, but to no CPU at all if it is under one. It overlooks the process's affinity,
    nested cgroups, and the memory that its workers need.
    """
    cores = resources.visible_cores()
    if (quota := resources.cpu_quota()) is not None:
        cores = min(cores, int(quota))
    return resources.within_limits(cores, resources.PROCESS_BYTES, resources.BASE_BYTES + _SERVICES_BYTES)


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for many minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if port.isdecimal():
        try:
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        except (OSError, OverflowError) as error:
            raise DsirError(
                f"No Ray answers at --address {address}: {error}\nCheck it, or start one with `ray start`."
            ) from None


def _outcome(reference: Any, failure: str) -> Any:
    import ray
    from ray.exceptions import RayError, RayTaskError

    try:
        return ray.get(reference)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, DsirError | OSError):
            raise cause from None
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(os.linesep)[0]}"
        fix = "Install dsir on every node" if isinstance(cause, ImportError) else "Finished work is kept"
        raise DsirError(f"{failure}. {reason}\n{fix}; run the same command again to carry on.") from error


@dataclass(frozen=True)
class _Job:
    key: str
    version: str
    folders: list[Path]
    threads: int


_TASKS: dict[str, Any] = {}  # a worker's current one, which may hold tables and the name of every file


def _version() -> str:
    return f"{import_module('dsir').__version__} (kernels {KERNELS_VERSION})"


def _run(job: _Job, stored: list[Any], item: Any) -> Any:
    """On a worker. The task is in a list, or Ray would fetch it for every item."""
    import ray

    if job.key not in _TASKS:
        local_ray.restore_proxies()
        _check_node(job)
        _TASKS.clear()
        _TASKS[job.key] = pickle.loads(ray.get(stored[0]))
    with Threads(min(job.threads, resources.default_workers()), quiet=True) as threads:
        return in_order(threads.map(_TASKS[job.key], [item], ""))[0]


def _check_node(job: _Job) -> None:
    node = f"The node {socket.gethostname()}"
    if _version() != job.version:
        raise DsirError(f"{node} has dsir {_version()}, not {job.version}. Install the same on every node.")
    for folder in job.folders:
        if not folder.is_dir():
            raise DsirError(
                f"{node} cannot see {folder}.\n"
                "Put the pool, --out and --work-dir on a file system that all nodes share, or in a store."
            )
