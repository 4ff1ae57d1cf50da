"""Keeping two runs out of one output folder."""

import json
import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from filelock import FileLock, Timeout

from dsir.errors import DsirError
from dsir.stores.url import Url, holder_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LOCK = ".dsir.lock"
BEAT_SECONDS, LEASE_SECONDS = 3.0, 15.0


def _busy(folder: Path | Url) -> DsirError:
    return DsirError(f"Another run is writing to {folder}. Wait for it, or choose another --out.")


class Lock:
    """On a disk. It ends with its process."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, FileLock(folder / LOCK, timeout=0)

    def acquire(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise _busy(self.folder) from None

    def release(self) -> None:
        self._lock.release()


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
