"""Damped n-gram counts, which are the features of a model that is fitted to labels.

A document is cut into equal windows of at most WINDOW tokens. A bucket in which c of a window's tokens fall
has the value log(1 + c), so saying a word again adds less each time. Each longer n-gram has a small fixed
value. The document's vector is the mean of its windows, divided by their root-mean-square norm. So no
document gains by being longer than a window.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features import tokenizer
from dsir.features.fast import bucket_ngrams
from dsir.features.hashing import hash_tokens
from dsir.features.ngrams import Features, scratch_for
from dsir.features.tokenizer import CharacterTable, tokenize
from dsir.scorers.regression import SparseRows
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get, put

# Stored models depend on these numbers.
WINDOW = 512
_STEPS = 40  # a value is a whole number of 40ths, which fits in a byte
_LONGER_VALUE = 11  # in steps, of an n-gram of two or more tokens
_ADDED_SQUARES = 30  # to each window's squared norm, so that one lucky word cannot carry a short document
_ADDED_REPEATS = 3  # to each document's, since a few words of prose may repeat none

_VALUES = np.round(_STEPS * np.log1p(np.arange(WINDOW + 1))).astype(np.int64)  # of each count, in steps
# What one more occurrence adds to a value, by the count before it.
_GAINS = np.diff(_VALUES).astype(np.float64)
# The same for the three totals of a window that share one integer: `squares`, `firsts` and `seconds`.
_FIELD = 1 << 21
_TOTAL_GAINS = np.diff(_VALUES**2)
_TOTAL_GAINS[:2] += [_FIELD, _FIELD**2]
_MAX_BASE = 2**16 - 1 - WINDOW


class DampedSizes(NamedTuple):
    """The size of each document of a batch, and the variety of its words."""

    tokens: Integers
    scales: Floats  # these turn sums of values into those of the document's vector
    novelty: Floats  # the share of tokens that are the first of their bucket in their window
    reuse: Floats  # the share that are the second; it is about 0.16 in prose, and near 0 in a list of words


class _Totals(NamedTuple):
    """What the kernels add up for each document, and their scratch space."""

    sums: Floats  # of the values times their weights in the table
    squares: Integers  # of the values of single tokens
    firsts: Integers  # how many tokens are the first of their bucket in their window
    seconds: Integers
    counts: NDArray[np.uint16]  # scratch, for each bucket

    @classmethod
    def zeros(cls, documents: int, buckets: int) -> "_Totals":
        squares, firsts, seconds = np.zeros((3, documents), np.int64)
        return cls(np.zeros(documents), squares, firsts, seconds, np.zeros(buckets, np.uint16))

    def sizes(self, features: Features, tokens: Integers) -> DampedSizes:
        windows = np.maximum(np.ceil(tokens / WINDOW), 1)
        squares = self.squares + _LONGER_VALUE**2 * (features.ngram_count(tokens) - tokens)
        norms = np.sqrt(squares / windows + _ADDED_SQUARES * _STEPS**2)
        novelty = self.firsts / np.maximum(tokens, 1)
        reuse = (self.seconds + _ADDED_REPEATS) / np.maximum(tokens, 1)
        return DampedSizes(tokens, 1 / (windows * norms), novelty, reuse)


def damped_sums(features: Features, texts: Batch, table: Floats) -> tuple[Floats, DampedSizes]:
    """Return the product of `table` with each text's vector, and the texts' sizes."""
    if table.shape != (features.buckets,):
        raise ValueError(f"expected a table of {features.buckets} buckets, not {table.shape}")
    totals = _Totals.zeros(len(texts), features.buckets)
    if features.kind == "fast":
        tokens = np.empty(len(texts), np.int64)
        scratch = scratch_for(texts)
        buckets = np.empty(len(scratch[0]) * features.ngrams, np.uint32)
        settings = tokenizer.frozen_table(), features.ngrams, features.seed
        _sum_texts(texts.data, texts.offsets, *settings, scratch, buckets, table, totals, tokens)
    else:
        ngrams = features.extract(texts, listing=True)
        tokens = ngrams.tokens
        _sum_listed(ngrams.listed, ngrams.bounds, tokens, table, totals)
    sizes = totals.sizes(features, tokens)
    return totals.sums * sizes.scales, sizes


def damped_rows(features: Features, texts: Batch) -> tuple[SparseRows, DampedSizes]:
    """Return a row of values for each text, and the texts' sizes. A row times its scale is the vector."""
    ngrams = features.extract(texts, listing=True)
    totals = _Totals.zeros(len(texts), features.buckets)
    bounds = np.zeros(len(texts) + 1, np.int64)
    columns = np.empty(len(ngrams.listed), np.uint32)
    values = np.empty(len(ngrams.listed), np.uint8)
    _list_values(ngrams.listed, ngrams.bounds, ngrams.tokens, totals, bounds, columns, values)
    rows = SparseRows(bounds, columns[: bounds[-1]], values[: bounds[-1]])
    return rows, totals.sizes(features, ngrams.tokens)


@kernel
def _sum_texts(
    data: Bytes,
    offsets: Integers,
    characters: CharacterTable,
    ngrams: int,
    seed: int,
    scratch: tuple[Bytes, UInt32s, UInt32s, UInt32s],
    buckets: UInt32s,
    table: Floats,
    totals: _Totals,
    lengths: Integers,
) -> None:
    """Sum each document while its `fast` buckets are in the processor's cache."""
    text, starts, ends, hashes = scratch
    base = 0
    for document in range(len(lengths)):
        tokens = tokenize(data, offsets[document], offsets[document + 1], characters, text, starts, ends)
        hash_tokens(text, starts, ends, tokens, seed, hashes)
        count = bucket_ngrams(hashes, tokens, ngrams, len(table), starts, buckets)
        base = _sum_document(buckets[:count], tokens, table, totals, document, base)
        lengths[document] = tokens


@kernel
def _sum_listed(listed: UInt32s, bounds: Integers, lengths: Integers, table: Floats, totals: _Totals) -> None:
    base = 0
    for document in range(len(lengths)):
        buckets = listed[bounds[document] : bounds[document + 1]]
        base = _sum_document(buckets, lengths[document], table, totals, document, base)


@helper
def _sum_document(
    buckets: UInt32s, tokens: int, table: Floats, totals: _Totals, document: int, base: int
) -> int:
    """Add one document to `totals`, and return the next `base`. Its first `tokens` buckets are its tokens'.

    A bucket's count is how far it is above `base`. Raising that after a window spares clearing the counts.
    """
    counts = totals.counts
    total = 0.0
    windows = (tokens + WINDOW - 1) // WINDOW
    for window in range(windows):
        if base > _MAX_BASE:
            counts[:] = 0
            base = 0
        run = buckets[window * tokens // windows : (window + 1) * tokens // windows]
        packed = 0
        for k in range(len(run)):
            bucket = get(run, k)
            before = max(get(counts, bucket) - base, 0)
            put(counts, bucket, base + before + 1)
            total += _GAINS[np.uint64(before)] * table[np.uint64(bucket)]
            packed += get(_TOTAL_GAINS, before)
        totals.squares[document] += packed % _FIELD
        totals.firsts[document] += packed // _FIELD % _FIELD
        totals.seconds[document] += packed // _FIELD**2
        base += len(run)
    totals.sums[document] = total + _LONGER_VALUE * _sum_weights(buckets[tokens:], table)
    return base


@helper
def _sum_weights(buckets: UInt32s, table: Floats) -> float:
    even = odd = 0.0  # two sums hide the adder's latency
    for pair in range(len(buckets) >> 1):
        even += table[buckets[2 * pair]]
        odd += table[buckets[2 * pair + 1]]
    if len(buckets) & 1:
        even += table[buckets[-1]]
    return even + odd


@kernel
def _list_values(
    listed: UInt32s,
    listed_bounds: Integers,
    lengths: Integers,
    totals: _Totals,
    bounds: Integers,
    columns: UInt32s,
    values: Bytes,
) -> None:
    counts = totals.counts
    filled = 0
    for document in range(len(lengths)):
        buckets = listed[listed_bounds[document] : listed_bounds[document + 1]]
        tokens = lengths[document]
        windows = (tokens + WINDOW - 1) // WINDOW
        for window in range(windows):
            run = buckets[window * tokens // windows : (window + 1) * tokens // windows]
            for bucket in run:
                counts[bucket] += 1
            for bucket in run:
                count = get(counts, bucket)
                counts[bucket] = 0  # so the bucket's later occurrences have no value, and are overwritten
                value = get(_VALUES, count)
                put(columns, filled, bucket)
                put(values, filled, value)
                filled += count > 0
                totals.squares[document] += value * value
                totals.firsts[document] += count > 0
                totals.seconds[document] += count > 1
        for bucket in buckets[tokens:]:
            put(columns, filled, bucket)
            put(values, filled, _LONGER_VALUE)
            filled += 1
        bounds[document + 1] = filled
