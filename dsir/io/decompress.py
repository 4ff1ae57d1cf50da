"""An open input file: unpacking it, reporting progress, and telling its damage from the machine's faults."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from io import BufferedReader, RawIOBase, TextIOWrapper
from typing import Any, Self, cast

from dsir.errors import DsirError
from dsir.io.files import compression_named
from dsir.io.records import BadRecord, not_a_download
from dsir.io.shards import Span
from dsir.io.unpack import SIGNATURES, Unpacker

# A chunk is unpacked at once, and is lost if it turns out corrupt. Chunks grow from the first size.
_FIRST_CHUNK_BYTES = 64 << 10
_MAX_CHUNK_BYTES = 4 << 20
_SIGNATURE_BYTES = 10


class Damaged(BadRecord):
    """More is lost than one record: the rest of a file, or of a row group."""

    def __init__(self, problem: str, fix: str = "Copy or download it again") -> None:
        super().__init__(problem, fix)

    @classmethod
    def by(cls, reason: object) -> "Damaged":
        """Return the error for a corrupt file, given the reason or a decoder's exception."""
        return cls(f"the file is damaged or cut short ({' '.join(str(reason).split())[:200].rstrip('.')}).")


class OpenFile:
    """A context manager that opens a span's file: `raw` is the stored bytes, and `data` the unpacked ones.

    `progress` is called with each number of stored bytes that reading gets through. `whole` says that all
    of the span's rows will be read.
    """

    def __init__(
        self, span: Span, progress: Callable[[int], None] = lambda _: None, whole: bool = False
    ) -> None:
        self.span = span
        self.file = span.file
        self.damage: Damaged | None = None  # why the file can be read no further
        self._data: BufferedReader | None = None
        self._corrupt_from: tuple[int, Damaged] | None = None  # an unpacked offset, and what is wrong there
        self._progress = progress
        self._reported = span.start
        self._whole_from = span.start if whole and not span.file.is_table else None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stored = self.file.open(self.span.stop, self._whole_from)
            self.raw = cast(BufferedReader, stack.enter_context(stored))
            self.refuse_change()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def compression(self) -> str | None:
        """The compression that the first bytes show. It must first be asked for while `raw` is at its start.

        The content decides, since browsers and HTTP clients unpack a download and keep its name. A file
        that was cut before the end of its signature goes by its name.
        """
        if self.span.start:  # only a plain file is cut into ranges
            return None
        head = self.raw.peek()
        if not_a_download(head):  # an error page in place of an archive is one bad record, not one a line
            return self.file.compression
        for compression, signature in SIGNATURES.items():
            if signature.match(head):
                return compression
        return self.file.compression if len(head) < _SIGNATURE_BYTES else None

    @property
    def data(self) -> BufferedReader:
        """The unpacked bytes. They end where they can be read no further, and `damage` then says why."""
        if self._data is None and self.compression:
            unpacked = _UnpackedFile(partial(self._unpack, Unpacker(self.raw, self.compression)))
            self.at_close(unpacked.release)
            self._data = BufferedReader(unpacked, _FIRST_CHUNK_BYTES)
        return self._data or self.raw

    def text(self) -> TextIOWrapper:
        """Return `data` as text with LF line ends. A byte that is not UTF-8 fails only its own record."""
        return self._stack.enter_context(TextIOWrapper(self.data, "utf-8-sig", "surrogateescape"))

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
        buffer = memoryview(bytearray(_MAX_CHUNK_BYTES))
        try:
            with self.detecting_damage():
                while unpacker.readinto(buffer):
                    self._progress(0)
        except Damaged as damage:
            if not isinstance(damage.__cause__, EOFError):
                self._corrupt_from = (unpacker.verified, damage)
        self.rewind()

    @contextmanager
    def detecting_damage(self) -> Iterator[None]:
        """Turn a decoder's error into Damaged. Faults of the machine, such as a failing disk, go through."""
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
            error_page = not_a_download(self.raw.read(100))
            damage = Damaged.by(error_page.problem if error_page else error)
            if self.file.is_table and compression_named(self.file.name):
                damage.fix = "Unpack it if the whole table was compressed, or else copy it again"
            raise damage from error

    def report_progress(self, offset: int | None = None) -> None:
        """Report that the stored bytes are read up to `offset`; by default, up to where `raw` stands."""
        offset = self.raw.tell() if offset is None else offset
        self._progress(max(offset - self._reported, 0))
        self._reported = max(offset, self._reported)

    def refuse_change(self) -> None:
        """Raise DsirError if a local file's size or time has changed since the run found it."""
        if not self.file.remote:
            status = os.fstat(self.raw.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.file.size, self.file.modified_ns):
                raise DsirError(
                    f"{self.file.name} changed during the run. Run again once nothing writes to it."
                )

    def at_close(self, release: Callable[[], object]) -> None:
        """Call `release` on closing, to break a reference cycle that would keep a generator's buffers."""
        self._stack.callback(release)

    def _unpack(self, unpacker: Unpacker, buffer: memoryview) -> int:
        """Put the next chunk in `buffer`, and return its size. It is 0 at the end, or at any damage."""
        try:
            if self._corrupt_from and unpacker.unpacked == self._corrupt_from[0]:
                raise self._corrupt_from[1]
            with self.detecting_damage():
                size = unpacker.readinto(
                    buffer[: min(max(unpacker.unpacked, _FIRST_CHUNK_BYTES), _MAX_CHUNK_BYTES)]
                )
        except Damaged as damage:
            self.damage = damage
            return 0
        self.report_progress()
        return size


class _UnpackedFile(RawIOBase):
    """Presents a function that fills buffers, until it gives no bytes, as a file that seeks forward only."""

    def __init__(self, fill: Callable[[memoryview], int]) -> None:
        self._fill: Callable[[memoryview], int] | None = fill
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (self._fill and len(buffer)):
            return 0
        size = self._fill(memoryview(buffer))
        self._position += size
        if not size:
            self.release()
        return size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        passed = memoryview(bytearray(min(max(offset - self._position, 0), _MAX_CHUNK_BYTES)))
        while self._position < offset and self.readinto(passed[: offset - self._position]):
            pass
        return self._position

    def release(self) -> None:
        """Let go of the function, and with it of the decompressor's memory."""
        self._fill = None
