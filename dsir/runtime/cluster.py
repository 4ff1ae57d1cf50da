"""Running tasks on Ray, which tries again those whose worker or node is lost."""

import logging
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

from dsir.errors import DsirError, needs_extra
from dsir.runtime.executor import Executor, R, T, Threads, Tick, in_order, usable_cores
from dsir.runtime.ledger import KERNELS_VERSION
from dsir.stores.url import Place

log = logging.getLogger(__name__)

RETRIES = 8  # of one task; pre-emption may strike it several times
_MOST_THREADS = 8  # for one task, in a pass that has fewer tasks than the cluster has cores
_LOOK_SECONDS = 5.0  # how often the cluster's size is read
_CANCEL_SECONDS = 30.0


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
        self._leaving, self._starved = ExitStack(), False

    @property
    def workers(self) -> int:
        return max(self._cores(), 1)

    def sharing(self, *folders: Place) -> Self:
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
        self, task: Callable[[T, Tick], R], items: Sequence[T], label: str, progress: Callable[[int], Any]
    ) -> Iterator[tuple[int, R]]:
        import ray

        cores, looked = self._cores(), time.monotonic()
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        # A task reserves one core however many it may use, so that it fits on any node that is left.
        threads = max(min(cores // len(items), _MOST_THREADS), 1)
        placing = "SPREAD" if threads > 1 else "DEFAULT"
        remote = ray.remote(num_cpus=1, max_retries=RETRIES, scheduling_strategy=placing)(_run)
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
                    progress(item.size)
                    yield index, result

    def _cores(self) -> int:
        """Of the cluster, up to --workers."""
        import ray

        if not ray.is_initialized():
            self._join()
        cores = sum(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
        if not cores and not self._starved:
            log.warning("The cluster has no CPUs. Waiting for a node to join.")
        self._starved = not cores
        return min(cores, self._most or cores)

    def _join(self) -> None:
        import ray

        before = signal.getsignal(signal.SIGTERM)
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if self._address is None:
                with private(), patch.dict(os.environ, self._watch()):
                    ray.init("local", num_cpus=self.local.workers, include_dashboard=False, **options)
            else:
                ray.init(self._address, **options)
        except Exception as error:  # Ray raises plain Exception, among others
            raise DsirError(
                f"Ray could not be {f'joined at {self._address}' if self._address else 'started'}: {error}\n"
                "Check --address, and that this machine is a node of the cluster, with its Ray and Python."
            ) from error
        finally:
            self._leaving.callback(ray.shutdown)
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)  # Ray's prints a stack trace, and may abort

    def _watch(self) -> dict[str, str]:
        """Processes that start with these variables end with this executor, or with this process."""
        mark = f"DSIR_RUN_{secrets.token_hex(16)}"
        command = [sys.executable, "-P", str(Path(__file__).with_name("watchdog.py")), mark]
        self._leaving.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        return {mark: "1", "SPT_NOENV": "1"}  # or a process that sets its title hides its variables


@contextmanager
def private() -> Iterator[None]:
    """Ray nodes that start in this context listen on loopback, and contact no other host.

    Without the dashboard, Ray's API server only gathers usage figures. It asks the clouds' metadata addresses
    even when reporting is off, and has no switch, so it is not started.
    """
    from ray._private import node, ray_constants

    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
        patch.object(node.Node, "start_api_server", create=True),
    ):
        yield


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
        _check_node(job)
        _TASKS.clear()
        _TASKS[job.key] = pickle.loads(ray.get(stored[0]))
    with Threads(min(job.threads, usable_cores()), quiet=True) as threads:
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
