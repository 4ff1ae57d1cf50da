"""Unpacking a compressed file into the caller's buffer.

A compressed file may hold several streams (gzip's members, zstd's frames), each with its own checksum. The
libraries' file readers do not say where a stream ends, and those of bzip2 and xz ignore what follows the
first one that they cannot read. So this module drives their decompressors itself.
"""

import bz2
import lzma
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import zstandard
from isal import igzip_lib

SIGNATURES = {
    "gz": re.compile(rb"\x1f\x8b"),
    "zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # a frame, or a skippable one
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0|\x5d\0\0"),  # or its predecessor, LZMA
}
_READ_BYTES = 128 << 10
_MAX_COPIED_BYTES = 1 << 20  # few enough to be in the processor's cache still
# ISA-L misreads a gzip header with optional fields if it arrives in two pieces.
_HEADER_BYTES = 8 << 10
_MAY_BE_PADDED = ("gz", "xz")  # with zero bytes, after any stream
# All three have the interface of bz2.BZ2Decompressor.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gz": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
_CUT_SHORT = "it ends in the middle of the compressed data"

_ZSTD_MAX_WINDOW = 1 << 31  # for `zstd --long=31`
_ZSTD_FIRST_BYTES = 5  # of a frame: its signature, and the byte that tells the size of its header
_ZSTD_BLOCK_HEADER_BYTES = 3
_ZSTD_REPEATED_BYTE = 1  # the type of a block that stores one byte, whatever its size


class Unpacker:
    """Unpacks a compressed file from its current position, one stream after another."""

    def __init__(self, file: BinaryIO, compression: str) -> None:
        self._file = file
        self._compression = compression
        self._zstd = zstandard.ZstdDecompressor(max_window_size=_ZSTD_MAX_WINDOW)
        self._stream: _Stream | _ZstdFrame | None = None
        self._has_begun = False
        self._unused = b""  # read past the end of the last stream
        self.unpacked = 0  # bytes so far
        self.verified = 0  # of those, the bytes of streams that have ended and passed their checks

    def readinto(self, buffer: memoryview) -> int:
        """Put some bytes of one stream in a buffer that is not empty. Returns their number; 0 at the end.

        Raises EOFError if the file ends inside a stream, and the decompressor's error if a stream is corrupt.
        """
        while stream := self._stream or self._next_stream():
            self._stream = stream
            if size := stream.readinto(buffer):
                self.unpacked += size
                return size
            self.verified = self.unpacked
            self._unused = stream.unused
            self._stream = None
        return 0

    def _next_stream(self) -> "_Stream | _ZstdFrame | None":
        packed = self._first_bytes()
        if not packed:
            if not self._has_begun:  # an archive of nothing still has a header
                raise EOFError("it has no bytes")
            return None
        if self._has_begun and not SIGNATURES[self._compression].match(packed):
            raise ValueError("there is more after the end of the compressed data")
        self._has_begun = True
        if self._compression == "zst":
            return _ZstdFrame(self._file, packed, self._zstd)
        return _Stream(self._file, packed, _DECOMPRESSORS[self._compression]())

    def _first_bytes(self) -> bytes:
        if self._compression == "zst":
            return self._file.read(_ZSTD_FIRST_BYTES)
        packed = self._unused
        self._unused = b""
        while True:
            if self._has_begun and self._compression in _MAY_BE_PADDED:
                packed = packed.lstrip(b"\0")
            more = self._file.read(_READ_BYTES) if len(packed) < _HEADER_BYTES else b""
            if not more:
                return packed
            packed += more


class _Stream:
    """One stream of gzip, bzip2 or xz, of which the bytes `packed` have been read."""

    def __init__(self, file: BinaryIO, packed: bytes, decompressor: Any) -> None:
        self._file = file
        self._packed = packed
        self._decompressor = decompressor

    @property
    def unused(self) -> bytes:
        return bytes(self._decompressor.unused_data)

    def readinto(self, buffer: memoryview) -> int:
        decompressor = self._decompressor
        while not decompressor.eof:
            packed = self._packed or (self._file.read(_READ_BYTES) if decompressor.needs_input else b"")
            self._packed = b""
            at_file_end = decompressor.needs_input and not packed
            if chunk := decompressor.decompress(packed, min(len(buffer), _MAX_COPIED_BYTES)):
                buffer[: len(chunk)] = chunk
                return len(chunk)
            if at_file_end and not decompressor.eof:
                raise EOFError(_CUT_SHORT)
        return 0


class _ZstdFrame:
    """One frame of zstd, of which the bytes `first` have been read.

    Only zstandard's reader unpacks straight into a buffer, which saves a quarter of the time. But it takes a
    cut for the end of the data. So it is given whole blocks, whose headers tell where the frame ends.
    """

    unused = b""

    def __init__(self, file: BinaryIO, first: bytes, decompressor: zstandard.ZstdDecompressor) -> None:
        self._source = _ZstdBlocks(file, first)
        self._reader = decompressor.stream_reader(cast(BinaryIO, self._source), closefd=False)

    def readinto(self, buffer: memoryview) -> int:
        size: int = self._reader.readinto(buffer)
        if not size and self._source.is_cut_short:
            raise EOFError(_CUT_SHORT)
        return size


class _ZstdBlocks:
    """The input of zstandard's reader: one frame, a block at a time."""

    def __init__(self, file: BinaryIO, first: bytes) -> None:
        self._blocks = _zstd_blocks(file, first)
        self.is_cut_short = False
        self._has_begun = False

    def read(self, _: int) -> bytes:
        try:
            block = next(self._blocks, b"")
        except EOFError:
            self.is_cut_short = True
            # One byte is too little for a block, but the reader gives what it holds only if it has input.
            return b"\0" if self._has_begun else b""
        self._has_begun = True
        return block


def _zstd_blocks(file: BinaryIO, first: bytes) -> Iterator[bytes]:
    """Yield a frame's header, each block with its header, and its checksum. See RFC 8878."""
    first += _exactly(file, _ZSTD_FIRST_BYTES - len(first))
    if not first.startswith(zstandard.FRAME_HEADER):
        if not SIGNATURES["zst"].match(first):
            raise ValueError("it does not begin as zstd does")
        left = int.from_bytes(first[4:] + _exactly(file, 3), "little")  # of a frame that is to be skipped
        while left:
            left -= len(_exactly(file, min(left, _READ_BYTES)))
        return
    header = first + _exactly(file, zstandard.frame_header_size(first) - len(first))
    yield header
    is_last = False
    while not is_last:
        block_header = _exactly(file, _ZSTD_BLOCK_HEADER_BYTES)
        bits = int.from_bytes(block_header, "little")
        is_last = bool(bits & 1)
        size = 1 if bits >> 1 & 3 == _ZSTD_REPEATED_BYTE else bits >> 3
        if size > zstandard.BLOCKSIZE_MAX:
            raise ValueError("a block is longer than zstd allows")
        yield block_header + _exactly(file, size)
    if zstandard.get_frame_parameters(header).has_checksum:
        yield _exactly(file, 4)


def _exactly(file: BinaryIO, size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError
    return data
