"""A file while it is read: progress, changes, unpacking, and telling its damage from the machine's faults."""

import errno
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader, RawIOBase, TextIOWrapper
from typing import Any, Self, cast

from xopen import xopen

from dsir.corpus.files import TABLES, compression_named
from dsir.corpus.records import BadRecord, not_a_download
from dsir.corpus.shards import Span
from dsir.errors import DsirError

_FIRST_CHUNK, _CHUNK = 64 << 10, 1 << 20


class Damaged(BadRecord):
    """More is lost than one record: the rest of a file, or of a row group."""

    def __init__(self, problem: str, fix: str = "Copy or download it again") -> None:
        super().__init__(problem, fix)
        self.line: int | None = None  # of the unpacked file, if known

    @classmethod
    def by(cls, reason: object) -> "Damaged":
        return cls(f"the file is damaged or cut short ({' '.join(str(reason).split())[:200].rstrip('.')}).")


class Stored:
    """`tick` hears of each stored byte that is passed."""

    def __init__(self, span: Span, tick: Callable[[int], None] = lambda _: None) -> None:
        self.span, self.file = span, span.file
        self.damage: Damaged | None = None  # what ended `data` early
        self._data: BufferedReader | None = None
        self._tick, self._ticked = tick, span.start

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.raw = stack.enter_context(self.file.open(self.span.stop))
            self.refuse_change()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def at_close(self, release: Callable[[], object]) -> None:
        """For a generator that its owner holds: that cycle would keep its buffers until a collection."""
        self._stack.callback(release)

    @property
    def data(self) -> BufferedReader:
        """The unpacked bytes. They end where they can be read no further, and `damage` then says why."""
        if self._data is None:
            self._data = self._xopen()
            if self._data is not self.raw:
                self._stack.callback(self._data.close)
                self._data = BufferedReader(_Forward(chunks := self._chunks(self._data)), _FIRST_CHUNK)
                self.at_close(chunks.close)
        return self._data

    def text(self) -> TextIOWrapper:
        """`data`, with lines ending in LF. A byte that is not UTF-8 is escaped, to fail just its record."""
        return self._stack.enter_context(TextIOWrapper(self.data, "utf-8-sig", "surrogateescape"))

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (BadRecord, DsirError, MemoryError):
            raise
        except Exception as error:  # the decoders' errors have no narrower class in common
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                error.filename = error.filename or self.file.name
                raise
            self.refuse_change()
            self.raw.seek(0)
            page = not_a_download(self.raw.read(100))
            damage = Damaged.by(page.problem if page else error)
            if self.file.format in TABLES and compression_named(self.file.name):
                damage.fix = "Unpack it if the whole table was compressed, or else copy it again"
            raise damage from error

    def passed(self, place: int | None = None) -> None:
        place = self.raw.tell() if place is None else place
        self._tick(max(place - self._ticked, 0))
        self._ticked = max(place, self._ticked)

    def refuse_change(self) -> None:
        if not self.file.remote:
            status = os.fstat(self.raw.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.file.size, self.file.modified_ns):
                raise DsirError(
                    f"{self.file.name} changed during the run. Run again once nothing writes to it."
                )

    def _xopen(self) -> BufferedReader:
        return cast(BufferedReader, xopen(self.raw, "rb", threads=0, format=self.file.compression))

    def _chunks(self, data: BufferedReader) -> Generator[bytes, None, None]:
        """Always in the same steps, so that every pass gets equally far in a damaged file."""
        done = 0
        try:
            while True:
                with self.reading():
                    chunk = data.read(min(max(done, _FIRST_CHUNK), _CHUNK))
                self.passed()
                if not chunk:
                    break
                done += len(chunk)
                yield chunk
            if not self.file.size:  # an archive of nothing still has a header
                raise Damaged.by("it has no bytes")
            if self.raw.read(1):  # bzip2 and xz take a damaged second stream for the end
                raise Damaged.by("there is more after the end of the compressed data")
        except Damaged as damage:
            rest, damage.line = self._up_to_damage(done)
            yield rest
            self.damage = damage

    def _up_to_damage(self, done: int) -> tuple[bytes, int]:
        """A read that fails gives nothing, so go over it byte by byte. Also counts the lines."""
        self.raw.seek(0)
        rest, line = bytearray(), 1
        with suppress(Damaged), self._xopen() as again:
            while len(rest) < _CHUNK:
                with self.reading():
                    piece = again.read1(min(done, _CHUNK))
                    while not done and len(rest) < _CHUNK and (byte := again.read1(1)):
                        rest += byte
                if not piece:
                    break
                done, line = done - len(piece), line + piece.count(b"\n")
                self._tick(0)
        return bytes(rest), line + rest.count(b"\n")


class _Forward(RawIOBase):
    """Chunks as a file that can seek forward."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk, self._position = filter(None, chunks), memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + self._position * (whence == os.SEEK_CUR)
        while self._position < target and self._next(target - self._position):
            pass
        return self._position

    def _next(self, most: int) -> memoryview:
        chunk = self._chunk or memoryview(next(self._chunks, b""))
        piece, self._chunk = chunk[:most], chunk[most:]
        self._position += len(piece)
        return piece
