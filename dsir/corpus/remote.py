"""A file behind a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import RawIOBase
from typing import Any

import fsspec

from dsir.errors import DsirError

_AHEAD = 1 << 20


class Remote(RawIOBase):
    """Its failures are the network's, and must not pass for damage to the file, which may be skipped."""

    def __init__(self, url: str, name: str) -> None:
        self._name = name
        with self._fetching():
            system, path = fsspec.url_to_fs(url)
            self._file = system.open(path, "rb", block_size=_AHEAD)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._fetching():
            return int(self._file.readinto(buffer))

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file system has errors of its own
            raise DsirError(
                f"{self._name} could not be fetched: {error}\nRun the same command again to carry on."
            ) from error
