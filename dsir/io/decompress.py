"""A file while it is read: progress, changes, unpacking, and telling its damage from the machine's faults.

Unpacking a compressed file, one stream after another.

A file may hold several streams (gzip's members, zstd's frames), each with its own checksum. The libraries'
file readers do not say where a stream ends, and those of bzip2 and xz ignore what follows the first one that
they cannot read. So this module drives their decompressors itself.
"""

import bz2
import errno
import lzma
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from io import BufferedReader, RawIOBase, TextIOWrapper
from typing import Any, BinaryIO, Protocol, Self, cast

from isal import igzip_lib

from dsir.errors import DsirError
from dsir.io.files import TABLES, compression_named
from dsir.io.records import BadRecord, not_a_download
from dsir.io.shards import Span

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FIRST_CHUNK = 64 << 10
_LARGEST_CHUNK = 1 << 20
_READ_BYTES = 128 << 10
# ISA-L misreads a gzip header with optional fields if it arrives in two pieces.
_HEADER_BYTES = 8 << 10
_MAY_BE_PADDED = ("gz", "xz")  # with zero bytes, after any stream
_SIGNATURES = {
    "gz": re.compile(rb"\x1f\x8b"),
    "zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # a frame, or a skippable one
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0|\x5d\0\0"),  # or its predecessor, LZMA
}
_SIGNATURE_BYTES = 10


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def _zstd_decompressor() -> _Decompressor:
    """One that accepts the largest window, as `zstd --long=31` writes."""
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


_DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    "gz": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "zst": _zstd_decompressor,
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


def compression_of(head: bytes, named: str | None) -> str | None:
    """The compression of a file that begins with `head`, and whose suffix says `named`.

    The content decides, since browsers and HTTP clients unpack a download and keep its name. Only a file
    that was cut before the end of its signature goes by its name.
    """
    for compression, signature in _SIGNATURES.items():
        if signature.match(head):
            return compression
    return named if len(head) < _SIGNATURE_BYTES else None


class Unpacker:
    """The unpacked bytes of an open file, from where it stands."""

    def __init__(self, file: BinaryIO, compression: str) -> None:
        self._file = file
        self._compression = compression
        self.unpacked = 0  # bytes so far
        self.verified = 0  # of those, the bytes of streams that have ended and passed their checks

    def chunks(self) -> Iterator[bytes]:
        """Yield the bytes, in the same steps every time.

        Raises EOFError if the file ends inside a stream, and the decompressor's error if a stream is corrupt.
        """
        packed = self._file.read(_READ_BYTES)
        if not packed:  # an archive of nothing still has a header
            raise EOFError("it has no bytes")
        while packed:
            decompressor = _DECOMPRESSORS[self._compression]()
            yield from self._stream(decompressor, packed)
            self.verified = self.unpacked
            packed = self._next_stream(decompressor.unused_data)
            if packed and not _SIGNATURES[self._compression].match(packed):
                raise ValueError("there is more after the end of the compressed data")

    def _stream(self, decompressor: _Decompressor, packed: bytes) -> Iterator[bytes]:
        while True:
            most = min(max(self.unpacked, FIRST_CHUNK), _LARGEST_CHUNK)
            chunk = decompressor.decompress(packed, most)
            self.unpacked += len(chunk)
            yield chunk
            if decompressor.eof:
                return
            had_input = bool(packed)
            packed = self._file.read(_READ_BYTES) if decompressor.needs_input else b""
            if decompressor.needs_input and not (packed or had_input or chunk):
                raise EOFError("it ends in the middle of the compressed data")

    def _next_stream(self, packed: bytes) -> bytes:
        """The first bytes of the next stream, given those read past the last; none at the file's end."""
        while True:
            if self._compression in _MAY_BE_PADDED:
                packed = packed.lstrip(b"\0")
            if len(packed) >= _HEADER_BYTES or not (more := self._file.read(_READ_BYTES)):
                return packed
            packed += more


class Damaged(BadRecord):
    """More is lost than one record: the rest of a file, or of a row group."""

    def __init__(self, problem: str, fix: str = "Copy or download it again") -> None:
        super().__init__(problem, fix)

    @classmethod
    def by(cls, reason: object) -> "Damaged":
        return cls(f"the file is damaged or cut short ({' '.join(str(reason).split())[:200].rstrip('.')}).")


class OpenFile:
    """`progress` hears of each stored byte that is passed."""

    def __init__(self, span: Span, progress: Callable[[int], None] = lambda _: None) -> None:
        self.span, self.file = span, span.file
        self.damage: Damaged | None = None  # what ended `data` early
        self._data: BufferedReader | None = None
        self._corrupt_from: tuple[int, Damaged] | None = None  # an unpacked offset, and what is wrong there
        self._tick, self._ticked = progress, span.start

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

    def report_progress(self, place: int | None = None) -> None:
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
                self.report_progress()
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
