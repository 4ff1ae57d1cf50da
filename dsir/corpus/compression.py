"""Unpacking a compressed file, one stream after another.

A file may hold several streams (gzip's members, zstd's frames), each with its own checksum. The libraries'
file readers do not say where a stream ends, and those of bzip2 and xz ignore what follows the first one that
they cannot read. So this module drives their decompressors itself.
"""

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, Protocol

from isal import igzip_lib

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
