"""The reader of fastText's model files, .bin and .ftz. It reads a matrix a few rows at a time.

A file has, in this order: the settings, the dictionary, the input matrix and the output matrix. The input
matrix has a row for each word, and then one for each bucket of hashed n-grams. All numbers are little-endian.
"""

import os
import re
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.errors import DsirError
from dsir.simd.jit import Integers

MAGIC = struct.pack("<i", 793712314)
Float32s = NDArray[np.float32]

_VERSIONS = (11, 12)
_SUPERVISED = 3
LOSSES = {1: "hs", 2: "ns", 3: "softmax", 4: "ova"}
_CENTROIDS = 256  # for each group of columns of a quantised matrix
_PIECE_BYTES = 1 << 20
_ENTRY = re.compile(rb"([^\0]*+)\0(.{8})(.)", re.DOTALL)  # a word or label, its count, and which it is


class FastTextSettings(NamedTuple):
    """The training options that prediction depends on."""

    dimensions: int
    loss: str
    buckets: int
    word_ngrams: int
    min_chars: int  # fastText's minn
    max_chars: int  # and its maxn


class _Reader:
    """An open file, whose reads fail with a clear message if it is too short."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.file = file
        self.name = name
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise DsirError(f"{self.name} is a damaged fastText model: {problem}. Download or save it again.")

    def require_bytes(self, size: int) -> None:
        self.require(size >= 0, "it has a negative size in it")
        self.require(self.file.tell() + size <= self.size, f"it is cut short, at {self.size:,} bytes")

    def read(self, size: int) -> bytes:
        self.require_bytes(size)
        return self.file.read(size)

    def skip(self, size: int) -> int:
        """Move past `size` bytes, and return where they begin."""
        self.require_bytes(size)
        return self.file.seek(size, os.SEEK_CUR) - size

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.read(struct.calcsize(f"<{layout}")))

    def array(self, dtype: str, *shape: int) -> NDArray[Any]:
        size = np.dtype(dtype).itemsize * int(np.prod(shape, dtype=object))
        return np.frombuffer(self.read(size), dtype).reshape(shape)


@dataclass(frozen=True)
class DenseRows:
    """A matrix of float32 in a file."""

    reader: _Reader
    start: int
    shape: tuple[int, int]

    def rows(self, first: int, stop: int) -> Float32s:
        """Read the rows from `first` up to `stop`."""
        self.reader.file.seek(self.start + 4 * first * self.shape[1])
        return self.reader.array("<f4", stop - first, self.shape[1])


@dataclass(frozen=True)
class QuantisedRows:
    """A matrix in a file, in which one byte picks a centroid for each group of a row's columns."""

    reader: _Reader
    start: int
    shape: tuple[int, int]
    centroids: list[Float32s]  # for each group, as centroids × columns
    norms: Float32s  # a factor for each row

    def rows(self, first: int, stop: int) -> Float32s:
        """Read and decode the rows from `first` up to `stop`."""
        self.reader.file.seek(self.start + first * len(self.centroids))
        codes = self.reader.array("u1", stop - first, len(self.centroids))
        groups = [centroids[code] for centroids, code in zip(self.centroids, codes.T, strict=True)]
        decoded: Float32s = np.hstack(groups) * self.norms[first:stop, None]
        return decoded


@dataclass(frozen=True)
class FastTextFile:
    """A classifier in an open file. Its matrices stay there until their rows are asked for."""

    settings: FastTextSettings
    words: list[bytes]
    labels: list[bytes]
    label_counts: list[int]  # in the training text
    # If the model is pruned, the buckets that still have a row, in the order of those rows.
    kept_buckets: Integers | None
    input: DenseRows | QuantisedRows
    output: DenseRows | QuantisedRows

    @classmethod
    def read(cls, file: BinaryIO, name: str) -> "FastTextFile":
        """Read all but the matrices' rows. Raises DsirError about `name` unless it is a whole classifier."""
        reader = _Reader(file, name)
        settings = _read_settings(reader)
        entries, word_count, label_count, _, kept_count = reader.numbers("iiiqq")
        adds_up = word_count >= 0 and label_count >= 0 and word_count + label_count == entries
        reader.require(adds_up, "its numbers of words and labels do not add up")
        if not label_count:
            raise DsirError(f"{name} has no labels. Train it on lines that have one, such as __label__good.")
        words, labels, label_counts = _read_dictionary(reader, entries)
        reader.require(len(words) == word_count, "its dictionary does not fit its header")
        kept_buckets = _read_kept_buckets(reader, kept_count, settings.buckets)
        bucket_rows = settings.buckets if kept_buckets is None else len(kept_buckets)

        (is_quantised,) = reader.numbers("?")
        reader.require(is_quantised or kept_buckets is None, "it is pruned but not quantised")
        input_rows = _read_matrix(reader, is_quantised, (word_count + bucket_rows, settings.dimensions))
        (quantises_output,) = reader.numbers("?")
        output_rows = _read_matrix(
            reader, is_quantised and quantises_output, (label_count, settings.dimensions)
        )
        return cls(settings, words, labels, label_counts, kept_buckets, input_rows, output_rows)


def _read_settings(reader: _Reader) -> FastTextSettings:
    if reader.file.read(len(MAGIC)) != MAGIC:
        raise DsirError(
            f"{reader.name} is not a fastText model. Give a .bin or .ftz file, as fastText saved it."
        )
    (version,) = reader.numbers("i")
    if version not in _VERSIONS:
        raise DsirError(
            f"{reader.name} has fastText's file format {version}, and dsir reads 11 and 12. "
            "Save it with fastText 0.9."
        )
    dimensions, _, _, _, _, word_ngrams, loss, kind, buckets, min_chars, max_chars, _, _ = reader.numbers(
        "12id"
    )
    if kind != _SUPERVISED:
        raise DsirError(
            f"{reader.name} holds fastText word vectors, and has no labels to score by. "
            "Give a classifier, as `fasttext supervised` trains."
        )
    is_valid = loss in LOSSES and dimensions > 0 and min(buckets, min_chars, max_chars) >= 0
    reader.require(is_valid, "its settings are impossible")
    if version == 11:  # classifiers had no character n-grams then, whatever their settings said
        max_chars = 0
    return FastTextSettings(dimensions, LOSSES[loss], buckets, max(word_ngrams, 1), min_chars, max_chars)


def _read_dictionary(reader: _Reader, entries: int) -> tuple[list[bytes], list[bytes], list[int]]:
    """Return the words, the labels, and the labels' counts."""
    words: list[bytes] = []
    labels: list[bytes] = []
    label_counts = []
    piece = b""
    at = 0
    for _ in range(entries):
        while not (entry := _ENTRY.match(piece, at)):
            reader.require_bytes(1)
            piece = piece[at:] + reader.file.read(max(_PIECE_BYTES, len(piece) - at))
            at = 0
        at = entry.end()
        if entry[3] == b"\0" and not labels:
            words.append(entry[1])
            continue
        reader.require(entry[3] == b"\1", "its dictionary is out of order")
        labels.append(entry[1])
        label_counts.append(int.from_bytes(entry[2], "little"))
    reader.file.seek(at - len(piece), os.SEEK_CUR)
    return words, labels, label_counts


def _read_kept_buckets(reader: _Reader, count: int, buckets: int) -> Integers | None:
    if count < 0:
        return None
    pairs = reader.array("<i4", count, 2).astype(np.int64)
    kept, rows = pairs[np.argsort(pairs[:, 1])].T
    is_one_to_one = np.array_equal(rows, np.arange(count)) and len(np.unique(kept)) == count
    reader.require(is_one_to_one and ((kept >= 0) & (kept < buckets)).all(), "its pruned buckets are wrong")
    return np.array(kept)


def _read_matrix(reader: _Reader, is_quantised: bool, shape: tuple[int, int]) -> DenseRows | QuantisedRows:
    """Check a matrix's header against `shape`, and move past the matrix."""
    rows, columns = shape
    has_norms = is_quantised and reader.numbers("?")[0]
    reader.require(reader.numbers("qq") == shape, "a matrix does not fit its dictionary")
    if not is_quantised:
        return DenseRows(reader, reader.skip(4 * rows * columns), shape)
    (code_bytes,) = reader.numbers("i")
    start = reader.skip(code_bytes)
    centroids = _read_centroids(reader, columns)
    reader.require(code_bytes == rows * len(centroids), "a matrix does not fit its quantiser")
    norms = np.ones(rows, np.float32)
    if has_norms:
        norm_codes = reader.array("u1", rows)
        norms = _read_centroids(reader, 1)[0][norm_codes, 0]
    return QuantisedRows(reader, start, shape, centroids, norms)


def _read_centroids(reader: _Reader, columns: int) -> list[Float32s]:
    stored_columns, groups, width, last_width = reader.numbers("4i")
    fits = (
        min(groups, width, last_width) > 0 and (groups - 1) * width + last_width == columns == stored_columns
    )
    reader.require(fits, "a matrix does not fit its quantiser")
    centroids = [reader.array("<f4", _CENTROIDS, width) for _ in range(groups - 1)]
    return [*centroids, reader.array("<f4", _CENTROIDS, last_width)]
