"""Keeping two runs out of one folder."""

import errno
import json
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from threading import Event, Thread

from filelock import FileLock, Timeout

from dsir.errors import DsirError
from dsir.runtime.disk_lease import DiskLease
from dsir.runtime.mounts import file_system_of
from dsir.stores.url import Url, holder_of

log = logging.getLogger(__name__)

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
