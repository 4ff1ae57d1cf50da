"""Keeping two runs out of one folder.

On a disk, `flock` does that. Where it is missing or does not reach other machines, and in an object store,
a run holds a lease: a small JSON claim that it rewrites every few seconds. A claim that stops changing has
expired. No machine's clock is compared with another's.

filelock's soft locks cannot serve. They replace a dead holder's file by `renameat2(RENAME_EXCHANGE)`, and
keep waiting where that is missing, as it is on NFS.
"""

import errno
import json
import logging
import os
import secrets
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from threading import Event, Thread
from typing import Any

from filelock import FileLock, Timeout

from dsir.errors import DsirError
from dsir.runtime.resources import file_system_of
from dsir.stores.url import AnyPath, Url, read_lease

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of a claim
LOCK = ".dsir.lock"
LEASE_SUFFIX = ".lease"  # of the folder beside a lock file, where `flock` is not enough
BEAT_SECONDS = 3.0  # between renewals of a claim
LEASE_SECONDS = 15.0  # until a claim that does not change expires
_RETRY_SECONDS = 0.1

# What `flock` fails with where it is missing. 524 is Linux's ENOTSUPP, which has no name in Python.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524}
# On these, `flock` may succeed and yet bind one machine only, as with NFS's nolock or Lustre's localflock.
_SHARED_FILE_SYSTEMS = ("9p", "beegfs", "cifs", "fuse", "gpfs", "lustre", "nfs", "smb", "virtiofs")

_HELD_LEASES: set["DiskLease"] = set()
_THREAD_LOCKS: ContextVar[frozenset[Path]] = ContextVar("thread_locks", default=frozenset())

_Claim = dict[str, Any]


def lock_folder(folder: Path) -> ExitStack:
    """Lock an output folder on a disk, until the returned stack is closed or the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = _try_lock(folder / LOCK)
    if lock is None:
        raise _busy_error(folder)
    return lock


@contextmanager
def wait_for_lock(path: Path) -> Iterator[None]:
    """Hold the lock on a file, after waiting for any other holder. A thread may nest these contexts."""
    resolved = path.resolve()
    if resolved in _THREAD_LOCKS.get():
        yield
        return
    while (lock := _try_lock(path)) is None:
        time.sleep(_RETRY_SECONDS)
    with lock:
        token = _THREAD_LOCKS.set(_THREAD_LOCKS.get() | {resolved})
        lock.callback(_THREAD_LOCKS.reset, token)
        yield


def check_leases(path: AnyPath) -> None:
    """Raise if `path` is under a folder whose lease this process lost, as it may while suspended."""
    if not isinstance(path, Path):
        return
    for lease in list(_HELD_LEASES):
        if path.absolute().is_relative_to(lease.folder) and lease.is_lost():
            raise DsirError(f"Another run has taken over {lease.folder}. Wait for it, or use another folder.")


def _try_lock(path: Path) -> ExitStack | None:
    """Lock a file. Returns the stack whose closing unlocks it, or None if a live process has the lock."""
    with ExitStack() as stack:
        needs_lease = file_system_of(path).startswith(_SHARED_FILE_SYSTEMS)
        # filelock's fallback is a file that names its holder, and no other machine ever removes it.
        flock = FileLock(path, timeout=0, fallback_to_soft=False)
        try:
            stack.enter_context(flock)
        except Timeout:
            return None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            needs_lease = True
        if needs_lease:
            lease = DiskLease(path.with_name(path.name + LEASE_SUFFIX))
            if not lease.acquire():
                return None
            stack.callback(lease.close)
        return stack.pop_all()


def _busy_error(folder: AnyPath) -> DsirError:
    return DsirError(f"Another run is writing to {folder}. Wait for it, or choose another --out.")


class _RenewedLease(ABC):
    """What both kinds of lease do: renew their own claim, and wait for another run's to expire."""

    def __init__(self) -> None:
        self._released = Event()
        self._renewer = Thread(target=self._beat, daemon=True)

    def close(self) -> None:
        """Give the lease up."""
        self._released.set()
        self._renewer.join()

    def _beat(self) -> None:
        released = False
        while not released:
            released = self._released.wait(BEAT_SECONDS)
            with suppress(DsirError, OSError):  # the run's own next write meets the same trouble
                self._renew(None if released else secrets.token_hex(8))

    @abstractmethod
    def _renew(self, nonce: str | None) -> None:
        """Rewrite the claim. `nonce` differs each time, and None releases the lease."""

    @staticmethod
    def _wait_for_change(claim: _Claim, read: Callable[[], _Claim], folder: AnyPath) -> _Claim | None:
        """Return what another run's claim changes to, or None if it expires unchanged."""
        log.info("Waiting up to %.0f s to see whether the last run in %s lives.", LEASE_SECONDS, folder)
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 3)
            if (latest := read()) != claim:
                return latest
        return None


class StoreLease(_RenewedLease):
    """The lease on a folder in an object store. Its claim is one object, which names a run.

    Copies of one run share the lease, since they write the same bytes, so a restart never waits. After
    another run has taken it, `folder` refuses the writes of a holder that was only suspended.
    """

    def __init__(self, folder: Url, run: str) -> None:
        super().__init__()
        self._claim_url = folder / LOCK
        self._run = run
        self.folder = Url(folder.text, (self._claim_url, run))

    def acquire(self) -> None:
        """Take the lease, or raise if another live run has it. Finding out may take LEASE_SECONDS."""
        try:
            self._claim_url.write_bytes(self._encode_claim(secrets.token_hex(8)), exclusive=True)
        except FileNotFoundError:
            raise DsirError(
                f"{self.folder} is in no bucket that exists. Create it, or check --out."
            ) from None
        except FileExistsError:
            if not self._is_free():
                raise _busy_error(self.folder) from None
            self._claim_url.write_bytes(self._encode_claim(secrets.token_hex(8)))
        self._renewer.start()

    def _is_free(self) -> bool:
        claim = read_lease(self._claim_url)
        if claim.get("run") == self._run or not claim.get("beat"):
            return True
        changed = self._wait_for_change(claim, lambda: read_lease(self._claim_url), self.folder)
        return changed is None or not changed.get("beat")

    def _renew(self, nonce: str | None) -> None:
        (self.folder / LOCK).write_bytes(self._encode_claim(nonce))

    def _encode_claim(self, nonce: str | None) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, "run": self._run, "beat": nonce}).encode()


class DiskLease(_RenewedLease):
    """The lease on the folder that holds `claims_folder`, in which claims are numbered files.

    The highest number is the holder's. Once that claim is released or expired, or its process is gone,
    exactly one process can create the next. A released claim stays, so that its number is not used again.
    """

    def __init__(self, claims_folder: Path) -> None:
        super().__init__()
        self._claims_folder = claims_folder.absolute()
        self.folder = self._claims_folder.parent
        self._number = 0

    def acquire(self) -> bool:
        """Take the lease, or return False if a live process has it. Finding out may take LEASE_SECONDS."""
        self._claims_folder.mkdir(exist_ok=True)
        latest = max(self._claim_numbers(), default=0)
        if latest and not self._is_free(latest):
            return False
        self._number = latest + 1
        try:
            self._renew(secrets.token_hex(8), mode="x")
        except FileExistsError:
            return False
        if self.is_lost():  # the number was free only because a later holder had removed it
            return False
        for number in self._claim_numbers():
            if number < self._number:
                with suppress(OSError):
                    (self._claims_folder / str(number)).unlink()
        self._renewer.start()
        _HELD_LEASES.add(self)
        return True

    def close(self) -> None:
        _HELD_LEASES.discard(self)
        super().close()

    def is_lost(self) -> bool:
        """Whether another process has made a later claim."""
        return any(number > self._number for number in self._claim_numbers())

    def _claim_numbers(self) -> list[int]:
        try:
            return [int(name) for name in os.listdir(self._claims_folder) if name.isdecimal()]
        except FileNotFoundError:  # the user has removed the folder
            return []

    def _is_free(self, number: int) -> bool:
        """Whether the process that made a claim has released it or has died."""
        claim = self._read_claim(number)
        if claim.get("released"):
            return True
        machine = _this_machine()
        if machine is not None and claim.get("machine") == machine:
            return bool(_start_time(claim["pid"]) != claim["started"])
        changed = self._wait_for_change(claim, lambda: self._read_claim(number), self.folder)
        return changed is None or bool(changed.get("released"))

    def _read_claim(self, number: int) -> _Claim:
        """Return a claim's fields. There are none while it is being written, or if a crash cut it short."""
        try:
            return dict(json.loads((self._claims_folder / str(number)).read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}

    def _renew(self, nonce: str | None, mode: str = "w") -> None:
        claim = {
            "format_version": FORMAT_VERSION,
            "released": nonce is None,
            "renewal": nonce,
            "machine": _this_machine(),
            "pid": os.getpid(),
            "started": _start_time(os.getpid()),
        }
        with open(self._claims_folder / str(self._number), mode) as file:
            file.write(json.dumps(claim))


def _this_machine() -> str | None:
    """Return a name shared by the processes that can look each other up by id, or None without /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
    # /proc may hide other users' processes, which would then seem to have ended.
    return f"{socket.gethostname()} {boot} {namespace} {os.getuid()}"


def _start_time(pid: int) -> int | None:
    """Return when a process started, which tells it from a later one with its id, or None if it has ended."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    # See proc_pid_stat(5). These are the fields from the third on, after the program's name in brackets.
    fields = status.rpartition(b")")[2].split()
    is_zombie = fields[0] == b"Z"
    return None if is_zombie else int(fields[19])
