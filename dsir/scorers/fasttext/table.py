"""A fastText model's words and buckets, each with a row of weights, and the checked way into the kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import indices_in
from dsir.scorers.fasttext import kernel
from dsir.scorers.fasttext.file import Float32s
from dsir.scorers.fasttext.kernel import (
    CHAIN,
    END_OF_LINE,
    FNV_START,
    LABEL_PREFIX,
    MAX_ENTRIES,
    SLOT_GROUP,
    FeatureScratch,
    FeatureTables,
)
from dsir.scorers.fasttext.vectors import FNV_PRIME
from dsir.simd.jit import Floats, Integers, UInt32s

_INT32_LIMIT = 1 << 31


@dataclass(frozen=True, eq=False)
class FastTextTable:
    """Turns a text into the sum of its features' rows. `kernel.py` says what the features are.

    Raises ValueError unless its fields fit each other, since the kernel checks no bounds.
    """

    dictionary: Batch  # the words, and then the labels; they need not be valid UTF-8
    word_features: (
        UInt32s  # how many features each word's row is the sum of: itself and its character n-grams
    )
    weights: Float32s  # a row for each word, and then for each bucket that is kept
    buckets: int
    kept_buckets: Integers | None  # in rising order; None if all are kept
    word_ngrams: int
    min_chars: int
    max_chars: int  # 0 if there are no character n-grams

    def __post_init__(self) -> None:
        for setting in (self.buckets, self.word_ngrams, self.min_chars, self.max_chars):
            if type(setting) is not int or not 0 <= setting < _INT32_LIMIT:
                raise ValueError("a setting is out of range")
        if self.word_ngrams < 1 or (not self.buckets and (self.word_ngrams > 1 or self.max_chars)):
            raise ValueError("the n-grams do not fit the buckets")
        check_array(self.dictionary.data, np.uint8, 1)
        check_array(self.dictionary.offsets, np.int64, 1)
        check_array(self.word_features, np.uint32, 1)
        check_array(self.weights, np.float32, 2)
        bucket_rows = self.buckets
        if self.kept_buckets is not None:
            check_array(self.kept_buckets, np.int64, 1)
            bounded = np.concatenate([[-1], self.kept_buckets, [self.buckets]])
            if (bounded[1:] <= bounded[:-1]).any():
                raise ValueError("the kept buckets are out of order or of range")
            bucket_rows = len(self.kept_buckets)
        if not self.word_count <= len(self.dictionary) <= MAX_ENTRIES:
            raise ValueError("the dictionary does not fit the words")
        if len(self.weights) != self.word_count + bucket_rows:
            raise ValueError("the weights do not fit the words and buckets")

    def __getstate__(self) -> dict[str, Any]:
        """Leave the hash table out of a pickle. It is quicker to build than to send."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def word_count(self) -> int:
        """The number of words, which is also the first bucket's row."""
        return len(self.word_features)

    def spelled(self, entry: int) -> str:
        """Return a word or a label as text."""
        start, stop = self.dictionary.offsets[entry : entry + 2]
        return self.dictionary.data[start:stop].tobytes().decode(errors="replace")

    def sums(self, texts: Batch, skips_label_prefix: bool = True) -> tuple[Floats, Integers]:
        """Return the sums of the texts' rows, as texts × columns, and each text's number of features."""
        columns = self.weights.shape[1]
        sums = np.zeros((len(texts), columns))
        counts = np.empty(len(texts), np.int64)
        scratch = FeatureScratch.allocate(int(texts.sizes.max(initial=0)), columns, self.max_chars > 0)
        tables = self._kernel_tables._replace(skips_label_prefix=skips_label_prefix)
        kernel.sum_features(texts.data, texts.offsets, tables, scratch, sums, counts)
        return sums, counts

    def listed_features(self, text: str) -> Iterator[tuple[str, list[int]]]:
        """Yield each token and each n-gram of tokens, with its rows. This is the kernel in plain Python."""
        offsets = self.dictionary.offsets.tolist()
        data = self.dictionary.data.tobytes()
        entries = {data[start:stop]: entry for entry, (start, stop) in enumerate(pairwise(offsets))}
        tokens = [*text.encode().replace(b"\0", b" ").split(), END_OF_LINE]
        words = []
        for token in tokens[: tokens.index(END_OF_LINE) + 1]:
            if token not in entries and not token.startswith(LABEL_PREFIX):
                words.append(token)
                yield token.decode(), self._rows_of(self._character_hashes(token))
            elif token in entries and entries[token] < self.word_count:
                words.append(token)
                yield token.decode(), [entries[token]]
        hashes = [(_hash(word) ^ _INT32_LIMIT) - _INT32_LIMIT for word in words]  # as signed numbers
        for first, chain in enumerate(hashes):
            for last in range(first + 1, min(first + self.word_ngrams, len(words))):
                chain = (chain * CHAIN + hashes[last]) % 2**64
                yield b" ".join(words[first : last + 1]).decode(), self._rows_of([chain])

    def _character_hashes(self, token: bytes) -> list[int]:
        if token == END_OF_LINE:
            return []
        marked = f"<{token.decode()}>"
        hashes = []
        for length in range(max(self.min_chars, 1), min(self.max_chars, len(marked)) + 1):
            ngrams = [marked[at : at + length] for at in range(len(marked) - length + 1)]
            if length == 1:
                ngrams = ngrams[1:-1]
            hashes += [_hash(ngram.encode()) for ngram in ngrams]
        return hashes

    def _rows_of(self, hashes: list[int]) -> list[int]:
        buckets = np.array([value % self.buckets for value in hashes], np.int64)
        if self.kept_buckets is not None:
            buckets = indices_in(self.kept_buckets, buckets)
        rows: list[int] = (self.word_count + buckets).tolist()
        return rows

    @cached_property
    def _kernel_tables(self) -> FeatureTables:
        slots = _empty_slots(groups=3 * len(self.dictionary) // SLOT_GROUP + 1)
        kernel.index_words(self.dictionary.data, self.dictionary.offsets, slots)
        return FeatureTables(
            slots=slots,
            word_count=self.word_count,
            word_features=self.word_features,
            weights=self.weights.reshape(-1),
            buckets=self.buckets,
            bucket_ranks=self._bucket_ranks(),
            word_ngrams=self.word_ngrams,
            min_chars=self.min_chars,
            max_chars=self.max_chars,
            skips_label_prefix=True,
        )

    def _bucket_ranks(self) -> Integers:
        if self.kept_buckets is None:
            return np.empty(0, np.int64)
        masks = np.zeros(self.buckets // 32 + 1, np.int64)
        np.bitwise_or.at(masks, self.kept_buckets // 32, 1 << self.kept_buckets % 32)
        earlier = np.searchsorted(self.kept_buckets, 32 * np.arange(len(masks)))
        return earlier << 32 | masks


def check_array(array: Any, dtype: type, dimensions: int) -> None:
    """Raise ValueError unless `array` is contiguous and finite, with this type and number of dimensions."""
    is_right = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == dimensions
    if not (is_right and array.flags.c_contiguous):
        raise ValueError(f"expected a contiguous {dimensions}-dimensional array of {dtype.__name__}")
    if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        raise ValueError("a weight is not finite")


def _empty_slots(groups: int) -> Integers:
    """Allocate a hash table in which no group lies across two cache lines."""
    spare = np.zeros((groups + 1) * SLOT_GROUP, np.int64)
    first = -(spare.ctypes.data // spare.itemsize) % SLOT_GROUP
    return spare[first : first + groups * SLOT_GROUP]


def _hash(data: bytes) -> int:
    state = FNV_START
    for signed_byte in memoryview(data).cast("b"):
        state = (state ^ signed_byte) * FNV_PRIME % 2**32
    return state
