"""A file while it is read: progress, changes, unpacking, and telling its damage from the machine's faults."""

import errno
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from io import BufferedReader, RawIOBase, TextIOWrapper
from typing import Any, Self, cast

from dsir.corpus.compression import FIRST_CHUNK, Unpacker, compression_of
from dsir.corpus.files import TABLES, compression_named
from dsir.corpus.records import BadRecord, not_a_download
from dsir.corpus.shards import Span
from dsir.errors import DsirError


class Damaged(BadRecord):
    """More is lost than one record: the rest of a file, or of a row group."""

    def __init__(self, problem: str, fix: str = "Copy or download it again") -> None:
        super().__init__(problem, fix)

    @classmethod
    def by(cls, reason: object) -> "Damaged":
        return cls(f"the file is damaged or cut short ({' '.join(str(reason).split())[:200].rstrip('.')}).")


class Stored:
    """`tick` hears of each stored byte that is passed."""

    def __init__(self, span: Span, tick: Callable[[int], None] = lambda _: None) -> None:
        self.span, self.file = span, span.file
        self.damage: Damaged | None = None  # what ended `data` early
        self._data: BufferedReader | None = None
        self._corrupt_from: tuple[int, Damaged] | None = None  # an unpacked offset, and what is wrong there
        self._tick, self._ticked = tick, span.start

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.raw = cast(BufferedReader, stack.enter_context(self.file.open(self.span.stop)))
            self.refuse_change()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def at_close(self, release: Callable[[], object]) -> None:
        """For a generator that its owner holds: that cycle would keep its buffers until a collection."""
        self._stack.callback(release)

    @cached_property
    def compression(self) -> str | None:
        """As the file's first bytes show it. Must first be asked for while `raw` is at its start."""
        if self.span.start:  # only a plain file is cut into ranges
            return None
        head = self.raw.peek()
        if not_a_download(head):  # an error page in place of an archive is one loss, not a bad record a line
            return self.file.compression
        return compression_of(head, self.file.compression)

    @property
    def data(self) -> BufferedReader:
        """The unpacked bytes. They end where they can be read no further, and `damage` then says why."""
        if self._data is None and self.compression:
            chunks = self._chunks(Unpacker(self.raw, self.compression))
            self.at_close(chunks.close)
            self._data = BufferedReader(_Forward(chunks), FIRST_CHUNK)
        return self._data or self.raw

    def rewind(self) -> None:
        """Begin `data` again at the file's start."""
        self.raw.seek(0)
        self._data = None
        self.damage = None

    def verify(self) -> None:
        """Unpack the whole file once, so that `data` will end before any stream that is corrupt.

        A stream's checksum comes at its end, long after its altered rows. A stream that is only cut short
        has no checksum to fail, and is kept up to the cut.
        """
        if not self.compression:
            return
        unpacker = Unpacker(self.raw, self.compression)
        try:
            with self.reading():
                for _ in unpacker.chunks():
                    self._tick(0)
        except Damaged as damage:
            if not isinstance(damage.__cause__, EOFError):
                self._corrupt_from = (unpacker.verified, damage)
        self.rewind()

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

    def _chunks(self, unpacker: Unpacker) -> Generator[bytes, None, None]:
        chunks = unpacker.chunks()
        try:
            while True:
                if self._corrupt_from and unpacker.unpacked == self._corrupt_from[0]:
                    raise self._corrupt_from[1]
                with self.reading():
                    chunk = next(chunks, None)
                self.passed()
                if chunk is None:
                    return
                yield chunk
        except Damaged as damage:
            self.damage = damage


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
