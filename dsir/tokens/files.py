"""The files in which trainers read tokens. Each format has the ids end to end, and files that index them."""

import gzip
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from dsir.simd.jit import Integers
from dsir.tokens.tokenizer import DEFINITION_FILE

_MEGATRON_HEADER = b"MMIDIDX\0\0"
_MEGATRON_VERSION = 1
_MEGATRON_TYPES = {"uint16": 8, "int32": 4}
_LINES_PER_WRITE = 1 << 16


class TokenLayout(NamedTuple):
    """What an index says of one part."""

    lengths: Integers  # of each document, with its end-of-text token
    dtype: str
    tokenizer: str


@dataclass(frozen=True)
class TokenFormat:
    suffix: str  # of the file with the ids
    wide_dtype: str  # for a vocabulary that does not fit in 16 bits
    indexes: dict[str, Callable[[BinaryIO, TokenLayout], None]]  # by suffix, what writes each other file

    @property
    def suffixes(self) -> list[str]:
        return [self.suffix, *self.indexes]

    def dtype(self, vocabulary_size: int) -> str:
        """Return NumPy's name for the type of the ids."""
        return "uint16" if vocabulary_size <= 1 << 16 else self.wide_dtype


def pretrained_name(tokenizer: str) -> str:
    """Return a tokenizer's name as `AutoTokenizer.from_pretrained` takes it: a Hub model, or a folder."""
    folder, name = os.path.split(tokenizer)
    return folder if name == DEFINITION_FILE else tokenizer


def _megatron_index(file: BinaryIO, layout: TokenLayout) -> None:
    """Each document is one of Megatron's sequences."""
    lengths = layout.lengths
    count = len(lengths)
    file.write(_MEGATRON_HEADER)
    file.write(struct.pack("<QBQQ", _MEGATRON_VERSION, _MEGATRON_TYPES[layout.dtype], count, count + 1))
    file.write(lengths.astype("<i4").data)
    byte_offsets = (np.cumsum(lengths) - lengths) * np.dtype(layout.dtype).itemsize
    file.write(byte_offsets.astype("<i8").data)
    file.write(np.arange(count + 1, dtype="<i8").data)


def _datatrove_index(file: BinaryIO, layout: TokenLayout) -> None:
    file.write(np.cumsum(layout.lengths).astype("<u8").data)


def _datatrove_metadata(file: BinaryIO, layout: TokenLayout) -> None:
    """nanotron takes the tokenizer and the width of an id from the first line."""
    width = np.dtype(layout.dtype).itemsize
    file.write(os.fsencode(f"{pretrained_name(layout.tokenizer)}|{width}\n{layout.lengths.sum()}\n"))


def _olmo_index(file: BinaryIO, layout: TokenLayout) -> None:
    """Each document's start and end. OLMo needs them to find documents in a file that is not on its disk."""
    bounds = np.append(0, np.cumsum(layout.lengths))
    with gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as packed:
        for first in range(0, len(layout.lengths), _LINES_PER_WRITE):
            ends = bounds[first + 1 : first + 1 + _LINES_PER_WRITE].tolist()
            starts = bounds[first : first + len(ends)].tolist()
            packed.write("".join(map("{},{}\n".format, starts, ends)).encode())


TOKEN_FORMATS = {
    "megatron": TokenFormat(".bin", "int32", {".idx": _megatron_index}),
    "nanotron": TokenFormat(
        ".ds", "uint32", {".ds.index": _datatrove_index, ".ds.metadata": _datatrove_metadata}
    ),
    # OLMo maps the whole file to an array, so it must not begin with NumPy's header.
    "npy": TokenFormat(".npy", "uint32", {".csv.gz": _olmo_index}),
}
