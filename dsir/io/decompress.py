"""An open input file: unpacking it, reporting progress, and telling its damage from the machine's faults.

A compressed file may hold several streams (gzip's members, zstd's frames), each with its own checksum. The
libraries' file readers do not say where a stream ends, and those of bzip2 and xz ignore what follows the
first one that they cannot read. So this module drives their decompressors itself.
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
from typing import Any, BinaryIO, Self, cast

from isal import igzip_lib

from dsir.errors import DsirError
from dsir.io.files import compression_named
from dsir.io.records import BadRecord, not_a_download
from dsir.io.shards import Span

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FIRST_CHUNK_BYTES = 64 << 10
_MAX_CHUNK_BYTES = 1 << 20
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
_ZSTD_WINDOW = zstd.DecompressionParameter.window_log_max  # raised to its limit, for `zstd --long=31`
# All four have the interface of bz2.BZ2Decompressor.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gz": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "zst": lambda: zstd.ZstdDecompressor(options={_ZSTD_WINDOW: _ZSTD_WINDOW.bounds()[1]}),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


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

    `progress` is called with each number of stored bytes that reading gets through.
    """

    def __init__(self, span: Span, progress: Callable[[int], None] = lambda _: None) -> None:
        self.span = span
        self.file = span.file
        self.damage: Damaged | None = None  # why the file can be read no further
        self._data: BufferedReader | None = None
        self._corrupt_from: tuple[int, Damaged] | None = None  # an unpacked offset, and what is wrong there
        self._progress = progress
        self._reported = span.start

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.raw = cast(BufferedReader, stack.enter_context(self.file.open(self.span.stop)))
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
        for compression, signature in _SIGNATURES.items():
            if signature.match(head):
                return compression
        return self.file.compression if len(head) < _SIGNATURE_BYTES else None

    @property
    def data(self) -> BufferedReader:
        """The unpacked bytes. They end where they can be read no further, and `damage` then says why."""
        if self._data is None and self.compression:
            chunks = self._chunks(Unpacker(self.raw, self.compression))
            self.at_close(chunks.close)
            self._data = BufferedReader(_ChunkFile(chunks), _FIRST_CHUNK_BYTES)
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
        try:
            with self.detecting_damage():
                for _ in unpacker.chunks():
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

    def _chunks(self, unpacker: "Unpacker") -> Generator[bytes, None, None]:
        chunks = unpacker.chunks()
        try:
            while True:
                if self._corrupt_from and unpacker.unpacked == self._corrupt_from[0]:
                    raise self._corrupt_from[1]
                with self.detecting_damage():
                    chunk = next(chunks, None)
                self.report_progress()
                if chunk is None:
                    return
                yield chunk
        except Damaged as damage:
            self.damage = damage


class Unpacker:
    """Unpacks a compressed file from its current position, one stream after another."""

    def __init__(self, file: BinaryIO, compression: str) -> None:
        self._file = file
        self._compression = compression
        self.unpacked = 0  # bytes so far
        self.verified = 0  # of those, the bytes of streams that have ended and passed their checks

    def chunks(self) -> Iterator[bytes]:
        """Yield the unpacked bytes, in the same chunks every time.

        Raises EOFError if the file ends inside a stream, and the decompressor's error if a stream is corrupt.
        """
        packed = self._file.read(_READ_BYTES)
        if not packed:  # an archive of nothing still has a header
            raise EOFError("it has no bytes")
        while packed:
            decompressor = _DECOMPRESSORS[self._compression]()
            yield from self._unpack_stream(decompressor, packed)
            self.verified = self.unpacked
            packed = self._next_stream(decompressor.unused_data)
            if packed and not _SIGNATURES[self._compression].match(packed):
                raise ValueError("there is more after the end of the compressed data")

    def _unpack_stream(self, decompressor: Any, packed: bytes) -> Iterator[bytes]:
        while True:
            max_bytes = min(max(self.unpacked, _FIRST_CHUNK_BYTES), _MAX_CHUNK_BYTES)
            chunk = decompressor.decompress(packed, max_bytes)
            self.unpacked += len(chunk)
            yield chunk
            if decompressor.eof:
                return
            had_input = bool(packed)
            packed = self._file.read(_READ_BYTES) if decompressor.needs_input else b""
            if decompressor.needs_input and not (packed or had_input or chunk):
                raise EOFError("it ends in the middle of the compressed data")

    def _next_stream(self, packed: bytes) -> bytes:
        """Return the next stream's first bytes, given those read past the last; none at the file's end."""
        while True:
            if self._compression in _MAY_BE_PADDED:
                packed = packed.lstrip(b"\0")
            more = self._file.read(_READ_BYTES) if len(packed) < _HEADER_BYTES else b""
            if not more:
                return packed
            packed += more


class _ChunkFile(RawIOBase):
    """Presents chunks of bytes as a file that can seek forward only."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")  # of the current chunk
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        while self._position < offset and self._take(offset - self._position):
            pass
        return self._position

    def _take(self, max_bytes: int) -> memoryview:
        chunk = self._unread or memoryview(next(self._chunks, b""))
        piece = chunk[:max_bytes]
        self._unread = chunk[max_bytes:]
        self._position += len(piece)
        return piece
