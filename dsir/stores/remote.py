"""Reading an object by ranges, each of which can be asked for again."""

import os
from io import RawIOBase
from typing import Any

from dsir.errors import DsirError
from dsir.stores.retries import asked
from dsir.stores.systems import Object, system_of

# A request costs about as much time as this many bytes do, so a shorter gap is read through.
_NEAR = 1 << 20
_LEAST, _MOST = 128 << 10, 16 << 20


class Remote(RawIOBase):
    """Ranges grow while reading goes forward, but not past `stop`. An object that changes is refused."""

    def __init__(self, url: str, name: str, known: Object | None = None, stop: int | None = None) -> None:
        self._url, self._name, self._known = url, name, known
        self._file: Any = None
        self._position = self._start = 0
        self._held, self._ahead = memoryview(b""), _LEAST
        self._size = known.size if known else asked(name, "fetched", self._open).size
        self._stop = self._size if stop is None else stop

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._held):
            near = self._held and 0 <= self._position - self._start - len(self._held) < _NEAR
            self._ahead = min(8 * self._ahead, _MOST) if near else _LEAST
            size = max(len(buffer), min(self._ahead, max(self._stop - self._position, 0) + _LEAST))
            size = min(size, self._size - self._position)
            self._held = memoryview(asked(self._name, "fetched", lambda: self._fetch(size)))
            self._start = self._position
        piece = self._held[self._position - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _open(self) -> Object:
        system, path = system_of(self._url)
        found = Object.of(system.info(path))
        known = self._known = self._known or found
        versions = {known.version, found.version} - {""}
        if found.size != known.size or len(versions) > 1:
            raise DsirError(f"{self._name} changed during the run. Run again once nothing writes to it.")
        self._file = system.open(path, "rb", cache_type="none")
        return found

    def _fetch(self, size: int) -> bytes:
        if self._file is None:
            self._open()
        file, self._file = self._file, None  # after a failure it is opened, and so checked, again
        file.seek(self._position)
        data: bytes = file.read(size)
        if len(data) != size:
            raise ConnectionError(f"{len(data):,} of {size:,} bytes came")
        self._file = file
        return data
