"""The executor that runs tasks on Ray, which retries a task if its worker or node is lost."""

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
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, Self

from dsir.errors import DsirError, needs_extra
from dsir.runtime import local_ray, resources
from dsir.runtime.executor import Executor, Progress, R, T, Threads, in_order
from dsir.runtime.ledger import RESULTS_VERSION
from dsir.stores.url import AnyPath
from dsir.version import VERSION

log = logging.getLogger(__name__)

RETRIES = 8  # of one task; pre-emption may strike it several times
_MAX_THREADS = 8  # for one task, in a pass that has fewer tasks than the cluster has cores
_RECOUNT_SECONDS = 5.0  # how often the cluster's size is read
_CANCEL_SECONDS = 30.0
_SERVICES_BYTES = 500_000_000  # the memory of a private Ray's own processes

# On a worker, the current pass's task by its key. A task may hold score tables and the name of every file.
_LOADED_TASK: dict[str, Any] = {}


@dataclass(frozen=True)
class _PassSettings:
    """What a worker is told with each item of a pass."""

    key: str  # different for every pass
    version: str  # of dsir on the driver
    folders: list[Path]  # that the worker must be able to see
    threads: int


class Ray(Executor):
    """Runs tasks on the cluster at `address`, else on the Ray that this process has joined, else on its own.

    It connects, or starts a private Ray, only when a pass needs workers.
    """

    def __init__(self, address: str | None, workers: int | None, quiet: bool) -> None:
        self.local = Threads(workers, quiet)
        self.quiet = quiet
        if find_spec("ray") is None:
            raise DsirError(needs_extra("--executor ray", "ray"))
        if address is not None:
            _check_address(address)
        self._address = address
        self._max_workers = workers
        self._folders: list[Path] = []
        self._running: dict[Any, int] = {}  # the index of each task's item, by Ray's object reference
        self._cleanup = ExitStack()
        self._warned_no_cpus = False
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
        with self._cleanup:
            if running := list(self._running):
                import ray

                for reference in running:
                    ray.cancel(reference, force=True)
                ray.wait(running, num_returns=len(running), timeout=_CANCEL_SECONDS)

    def run_tasks(
        self, task: Callable[[T, Progress], R], items: Sequence[T], label: str, advance: Callable[[int], Any]
    ) -> Iterator[tuple[int, R]]:
        cores = self._cores()
        import ray  # not before `_cores`, since a private Ray must be the first to import it

        counted_at = time.monotonic()
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        # A task reserves one core however many it may use, so that it fits on any node that is left.
        threads = max(min(cores // len(items), _MAX_THREADS), 1)
        strategy = "SPREAD" if threads > 1 else "DEFAULT"
        needs = {"num_cpus": 1, "memory": self._task_memory()}
        remote = ray.remote(max_retries=RETRIES, scheduling_strategy=strategy, **needs)(_run_on_worker)
        settings = _PassSettings(secrets.token_hex(8), _version(), self._folders, threads)
        boxed_task = [ray.put(pickle.dumps(task))]  # in a list, or Ray would fetch it for every item
        waiting = enumerate(items)
        running = self._running
        while True:
            if time.monotonic() > counted_at + _RECOUNT_SECONDS:
                cores = self._cores()
                counted_at = time.monotonic()
            # Tasks beyond the cores keep them busy, and tell an autoscaler that more are wanted.
            max_running = max((self._max_workers or 2 * cores) // threads, 1)
            for index, item in islice(waiting, max(max_running - len(running), 0)):
                running[remote.remote(settings, boxed_task, item)] = index
            if not running:
                return
            if ray.wait(list(running), timeout=1, fetch_local=False)[0]:
                done, _ = ray.wait(list(running), num_returns=len(running), timeout=0, fetch_local=False)
                for reference in done:
                    index = running.pop(reference)
                    result = _result_of(reference, f"{label} failed on {items[index].name}")
                    advance(items[index].size)
                    yield index, result

    def _cores(self) -> int:
        """Count the cluster's cores, up to --workers, connecting first if need be."""
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            self._connect()
        import ray

        cores = sum(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
        if not cores and not self._warned_no_cpus:
            log.warning("The cluster has no CPUs. Waiting for a node to join.")
        self._warned_no_cpus = not cores
        return min(cores, self._max_workers or cores)

    def _task_memory(self) -> int:
        """Return the bytes that a task reserves, so that Ray runs no more on a node than its memory allows.

        It is never more than the smallest node offers. With --workers, the user's count stands.
        """
        import ray

        if self._max_workers is not None or self._private:
            return 0
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        offers = [int(node.get("memory", 0)) for node in nodes if node.get("CPU")]
        return min(resources.PROCESS_BYTES, min(offers, default=0))

    def _connect(self) -> None:
        """Connect this process to the cluster at --address, or to a private Ray that it starts."""
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        address = self._address
        try:
            if address is None:
                self._private = True
                address = self._cleanup.enter_context(local_ray.started(self._max_workers or _private_cpus()))
            import ray

            self._cleanup.callback(ray.shutdown)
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
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(
                signal.SIGTERM, sigterm_handler
            )  # Ray's handler prints a stack trace, and may abort


def _private_cpus() -> int:
    """Return the CPUs of a private Ray without --workers. They are never more than Ray would count itself.

    Ray rounds a CPU quota down, but to no CPU at all if it is under one. It overlooks the process's affinity,
    nested cgroups, and the memory that its workers need.
    """
    cores = resources.visible_cores()
    if (quota := resources.cpu_quota()) is not None:
        cores = min(cores, int(quota))
    return resources.within_limits(cores, resources.PROCESS_BYTES, resources.BASE_BYTES + _SERVICES_BYTES)


def _check_address(address: str) -> None:
    """Fail at once if nothing listens at `address`. Ray itself would try it for many minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if port.isdecimal():
        try:
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        except (OSError, OverflowError) as error:
            raise DsirError(
                f"No Ray answers at --address {address}: {error}\nCheck it, or start one with `ray start`."
            ) from None


def _result_of(reference: Any, failure: str) -> Any:
    """Return a task's result, or raise its error. `failure` begins the message for an unexpected one."""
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


def _version() -> str:
    return f"{VERSION} (kernels {RESULTS_VERSION})"


def _run_on_worker(settings: _PassSettings, boxed_task: list[Any], item: Any) -> Any:
    import ray

    if settings.key not in _LOADED_TASK:
        local_ray.restore_proxies()
        _check_node(settings)
        _LOADED_TASK.clear()
        _LOADED_TASK[settings.key] = pickle.loads(ray.get(boxed_task[0]))
    with Threads(min(settings.threads, resources.default_workers()), quiet=True) as threads:
        return in_order(threads.map(_LOADED_TASK[settings.key], [item], ""))[0]


def _check_node(settings: _PassSettings) -> None:
    node = f"The node {socket.gethostname()}"
    if _version() != settings.version:
        raise DsirError(
            f"{node} has dsir {_version()}, not {settings.version}. Install the same on every node."
        )
    for folder in settings.folders:
        if not folder.is_dir():
            raise DsirError(
                f"{node} cannot see {folder}.\n"
                "Put the pool, --out and --work-dir on a file system that all nodes share, or in a store."
            )
