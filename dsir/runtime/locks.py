"""Keeping two runs out of one folder.

A lock for file systems on which `flock` is missing, or does not reach other machines.

The lease is a folder of numbered claims, and the highest is the holder's. The holder rewrites its claim every
few seconds. Another process may create the next claim once that one is released, its process is gone, or it
has stopped changing. Only one can create it, and no machine's clock is compared with another's.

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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from threading import Event, Thread
from typing import Any

from filelock import FileLock, Timeout

from dsir.errors import DsirError
from dsir.runtime.resources import file_system_of
from dsir.stores.url import AnyPath, Url, holder_of

log = logging.getLogger(__name__)

DISK_LEASE_VERSION = 1
RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 15.0

_HELD: set["DiskLease"] = set()


def check_leases(path: AnyPath) -> None:
    """Raise if `path` is under a folder whose lease this process lost, as it may while suspended."""
    if not isinstance(path, Path):
        return
    for lease in list(_HELD):
        if path.absolute().is_relative_to(lease.guarded) and lease.lost():
            raise DsirError(
                f"Another run has taken over {lease.guarded}. Wait for it, or use another folder."
            )


class DiskLease:
    """Keeps its claims in `folder`, and guards the folder which holds that one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.guarded = self._folder.parent
        self._number = 0

    def acquire(self) -> bool:
        """Take the lease, or return False if a live process has it. Finding out may take EXPIRY_SECONDS."""
        self._folder.mkdir(exist_ok=True)
        latest = max(self._numbers(), default=0)
        if latest and not self._is_free(latest):
            return False
        self._number = latest + 1
        try:
            self._write_claim("x", secrets.token_hex(8))
        except FileExistsError:
            return False
        if self.lost():  # the number was free only because a later holder had removed it
            return False
        for number in self._numbers():
            if number < self._number:
                with suppress(OSError):
                    (self._folder / str(number)).unlink()
        self._released = Event()
        self._renewer = Thread(target=self._renew, daemon=True)
        self._renewer.start()
        _HELD.add(self)
        return True

    def release(self) -> None:
        """Give the lease up. The claim stays, so that its number is not used again."""
        _HELD.discard(self)
        self._released.set()
        self._renewer.join()
        with suppress(OSError):
            self._write_claim("w", None)

    def lost(self) -> bool:
        """Whether another process has made a later claim."""
        return any(number > self._number for number in self._numbers())

    def _numbers(self) -> list[int]:
        try:
            return [int(name) for name in os.listdir(self._folder) if name.isdecimal()]
        except FileNotFoundError:  # the user has removed the guarded folder
            return []

    def _is_free(self, number: int) -> bool:
        """Whether the process that made a claim has released it or has died."""
        first = self._read_claim(number)
        if first.get("released"):
            return True
        if first.get("machine") == (machine := _this_machine()) and machine is not None:
            return bool(_start_time(first["pid"]) != first["started"])
        log.info(
            "Waiting up to %.0f s to see whether the last run in %s lives.", EXPIRY_SECONDS, self.guarded
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 3)
            if (claim := self._read_claim(number)) != first:
                return bool(claim.get("released"))
        return True

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):  # the run's own next write meets the same trouble
                self._write_claim("w", secrets.token_hex(8))

    def _read_claim(self, number: int) -> dict[str, Any]:
        """A claim's fields. There are none while it is being written, or if a crash cut it short."""
        try:
            return dict(json.loads((self._folder / str(number)).read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}

    def _write_claim(self, mode: str, renewal: str | None) -> None:
        """Write this process's claim. `renewal` differs each time, and None releases the lease."""
        claim = {
            "format_version": DISK_LEASE_VERSION,
            "released": renewal is None,
            "renewal": renewal,
            "machine": _this_machine(),
            "pid": os.getpid(),
            "started": _start_time(os.getpid()),
        }
        with open(self._folder / str(self._number), mode) as file:
            file.write(json.dumps(claim))


def _this_machine() -> str | None:
    """A name shared by the processes that can look each other up by id. None without Linux's /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
    # /proc may hide other users' processes, which would then seem to have ended.
    return f"{socket.gethostname()} {boot} {namespace} {os.getuid()}"


def _start_time(pid: int) -> int | None:
    """When a process started, which tells it from a later one with its id. None if it has ended."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    # See proc_pid_stat(5). These are the fields from the third on, after the program's name in brackets.
    fields = status.rpartition(b")")[2].split()
    is_zombie = fields[0] == b"Z"
    return None if is_zombie else int(fields[19])


FORMAT_VERSION = 1
LOCK = ".dsir.lock"
LEASE_SUFFIX = ".lease"  # of the folder beside a lock file, where `flock` is not enough
BEAT_SECONDS = 3.0
LEASE_SECONDS = 15.0
_RETRY_SECONDS = 0.1

# What `flock` fails with where it is missing. 524 is Linux's ENOTSUPP, which has no name in Python.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524}
# On these, `flock` may succeed and yet bind one machine only, as with NFS's nolock or Lustre's localflock.
_SHARED_FILE_SYSTEMS = ("9p", "beegfs", "cifs", "fuse", "gpfs", "lustre", "nfs", "smb", "virtiofs")

_TURNS: ContextVar[frozenset[Path]] = ContextVar("turns", default=frozenset())


def _busy(folder: Path | Url) -> DsirError:
    return DsirError(f"Another run is writing to {folder}. Wait for it, or choose another --out.")


def _try_lock(path: Path) -> ExitStack | None:
    """Lock a file. Returns the stack whose closing unlocks it, or None if a live process has the lock."""
    with ExitStack() as held:
        needs_lease = file_system_of(path).startswith(_SHARED_FILE_SYSTEMS)
        # filelock's fallback is a file that names its holder, and no other machine ever removes it.
        flock = FileLock(path, timeout=0, fallback_to_soft=False)
        try:
            held.enter_context(flock)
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
            held.callback(lease.release)
        return held.pop_all()


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Hold the lock on a file, after waiting for any other holder. A thread may nest these contexts."""
    resolved = path.resolve()
    if resolved in _TURNS.get():
        yield
        return
    while (held := _try_lock(path)) is None:
        time.sleep(_RETRY_SECONDS)
    with held:
        held.callback(_TURNS.reset, _TURNS.set(_TURNS.get() | {resolved}))
        yield


class Lock:
    """On an output folder on a disk. A killed run does not keep it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def acquire(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        held = _try_lock(self.folder / LOCK)
        if held is None:
            raise _busy(self.folder)
        self._held = held

    def release(self) -> None:
        self._held.close()


class Lease:
    """In a store, which has no locks: an object that names a run, and changes while that run lives.

    Copies of one run share it, since they write the same bytes, so a restart never waits. Another run takes
    it once it has stood still, and `folder` then refuses the writes of a holder that was only asleep.
    """

    def __init__(self, folder: Url, run: str) -> None:
        self._lease, self._run = folder / LOCK, run
        self.folder = Url(folder.text, (self._lease, run))
        self._released = Event()
        self._heart = Thread(target=self._beat, daemon=True)

    def acquire(self) -> None:
        try:
            self._lease.write_bytes(self._words(secrets.token_hex(8)), exclusive=True)
        except FileNotFoundError:
            raise DsirError(
                f"{self.folder} is in no bucket that exists. Create it, or check --out."
            ) from None
        except FileExistsError:
            self._outwait()
            self._lease.write_bytes(self._words(secrets.token_hex(8)))
        self._heart.start()

    def release(self) -> None:
        self._released.set()
        self._heart.join()

    def _outwait(self) -> None:
        held, end = holder_of(self._lease), time.monotonic() + LEASE_SECONDS
        if held.get("run") == self._run or not held.get("beat"):
            return
        log.info("Waiting up to %.0f s to see whether the last run in %s lives.", LEASE_SECONDS, self.folder)
        while time.monotonic() < end:
            time.sleep(BEAT_SECONDS / 3)
            if not (now := holder_of(self._lease)).get("beat"):
                return
            if now != held:
                raise _busy(self.folder)

    def _beat(self) -> None:
        over = False
        while not over:
            over = self._released.wait(BEAT_SECONDS)
            with suppress(DsirError, OSError):  # the run's own next write meets the same trouble
                (self.folder / LOCK).write_bytes(self._words(None if over else secrets.token_hex(8)))

    def _words(self, beat: str | None) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, "run": self._run, "beat": beat}).encode()
