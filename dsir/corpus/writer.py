"""Compressing output. The same lines always give the same bytes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO

from xopen import xopen

SUFFIXES = {"none": ".jsonl", "gzip": ".jsonl.gz", "zstd": ".jsonl.zst"}


def compressing(file: BinaryIO, compression: str) -> AbstractContextManager[Any]:
    """A writer into `file`, which stays open."""
    if compression == "gzip":
        return xopen(file, "wb", threads=0, format="gz")
    if compression == "zstd":
        import zstandard

        return zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)
    return nullcontext(file)
