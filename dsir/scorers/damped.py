"""Damped n-gram counts, which are the features of a model that is fitted to labels.

A document is cut into equal windows of at most WINDOW tokens. In each window, and for each length of n-gram,
a bucket that occurs c times has the value log(1 + c). N-grams of two or more tokens count half. The
document's vector is the mean of its windows, divided by their root-mean-square norm. So no document gains by
being longer than a window, and saying a word again adds less each time.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.ngrams import Features, NgramResult
from dsir.scorers.regression import SparseRows
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get, put

# Stored models depend on these numbers.
WINDOW = 512
_ADDED_SQUARES = 30  # to each window's squared norm, so that one lucky word cannot carry a short document
_STEPS = 40  # a value is a whole number of 40ths, which fits in a byte
# The value of each count in steps: for unigrams, and for longer n-grams.
_LEVELS = np.round(np.outer([_STEPS, _STEPS / 2], np.log1p(np.arange(WINDOW + 1))))


class DampedSizes(NamedTuple):
    """The size of each document of a batch."""

    tokens: Integers
    scales: Floats  # these turn sums of values into those of the document's vector
    novelty: Floats  # the share of n-grams that are the first of their bucket in their window


class _Tally(NamedTuple):
    """What both kernels are given, and what both give."""

    tokens: Integers
    bounds: Integers
    listed: UInt32s
    ngrams: int
    levels: Floats
    counts: NDArray[np.uint16]  # scratch: of each bucket in the current window, and zero between windows
    squares: Floats  # each document's sum of squared values
    entries: Integers  # each document's number of values


def damped_sums(features: Features, texts: Batch, table: Floats) -> tuple[Floats, DampedSizes]:
    """Return the product of `table` with each text's vector, and the texts' sizes."""
    if table.shape != (features.buckets,):
        raise ValueError(f"expected a table of {features.buckets} buckets, not {table.shape}")
    tally = _new_tally(features, features.extract(texts, listing=True))
    sums = np.empty(len(texts))
    _sum_table(tally, table, sums)
    sizes = _sizes(tally)
    return sums * sizes.scales, sizes


def damped_rows(features: Features, texts: Batch) -> tuple[SparseRows, DampedSizes]:
    """Return a row of values for each text, and the texts' sizes. A row times its scale is the vector."""
    tally = _new_tally(features, features.extract(texts, listing=True))
    columns = np.empty(len(tally.listed), np.uint32)
    values = np.empty(len(tally.listed), np.uint8)
    _list_values(tally, columns, values)
    bounds = np.concatenate([[0], np.cumsum(tally.entries)])
    return SparseRows(bounds, columns[: bounds[-1]], values[: bounds[-1]]), _sizes(tally)


def _new_tally(features: Features, ngrams: NgramResult) -> _Tally:
    return _Tally(
        tokens=ngrams.tokens,
        bounds=ngrams.bounds,
        listed=ngrams.listed,
        ngrams=features.ngrams,
        levels=_LEVELS,
        counts=np.zeros(features.buckets, np.uint16),
        squares=np.empty(len(ngrams.tokens)),
        entries=np.empty(len(ngrams.tokens), np.int64),
    )


def _sizes(tally: _Tally) -> DampedSizes:
    windows = np.maximum(np.ceil(tally.tokens / WINDOW), 1)
    norms = np.sqrt(tally.squares / windows + _ADDED_SQUARES * _STEPS**2)
    novelty = tally.entries / np.maximum(np.diff(tally.bounds), 1)
    return DampedSizes(tally.tokens, 1 / (windows * norms), novelty)


@helper
def _count_window(tally: _Tally, document: int, extra: int, window: int, windows: int) -> tuple[int, int]:
    """Count the n-grams of `extra` + 1 tokens that begin in one window. Returns their range in `listed`."""
    tokens = tally.tokens[document]
    first = tally.bounds[document] + extra * tokens - extra * (extra - 1) // 2
    start = first + min(window * tokens // windows, tokens - extra)
    stop = first + min((window + 1) * tokens // windows, tokens - extra)
    for at in range(start, stop):
        bucket = get(tally.listed, at)
        put(tally.counts, bucket, get(tally.counts, bucket) + 1)
    return start, stop


@helper
def _take_count(tally: _Tally, bucket: int) -> int:
    """Return a bucket's count and clear it, so that the bucket's later occurrences count for nothing."""
    count = get(tally.counts, bucket)
    put(tally.counts, bucket, 0)
    return count


@kernel
def _sum_table(tally: _Tally, table: Floats, sums: Floats) -> None:
    for document in range(len(sums)):
        windows = (tally.tokens[document] + WINDOW - 1) // WINDOW
        total = squares = 0.0
        entries = 0
        for extra in range(min(tally.ngrams, tally.tokens[document])):
            levels = tally.levels[min(extra, 1)]
            for window in range(windows):
                start, stop = _count_window(tally, document, extra, window, windows)
                for at in range(start, stop):
                    bucket = get(tally.listed, at)
                    count = _take_count(tally, bucket)
                    value = levels[np.uint32(count)]
                    total += value * table[np.uint32(bucket)]
                    squares += value * value
                    entries += count > 0
        sums[document] = total
        tally.squares[document] = squares
        tally.entries[document] = entries


@kernel
def _list_values(tally: _Tally, columns: UInt32s, values: Bytes) -> None:
    filled = 0
    for document in range(len(tally.tokens)):
        windows = (tally.tokens[document] + WINDOW - 1) // WINDOW
        squares = 0.0
        first = filled
        for extra in range(min(tally.ngrams, tally.tokens[document])):
            levels = tally.levels[min(extra, 1)]
            for window in range(windows):
                start, stop = _count_window(tally, document, extra, window, windows)
                for at in range(start, stop):
                    bucket = get(tally.listed, at)
                    count = _take_count(tally, bucket)
                    value = levels[np.uint32(count)]
                    put(columns, filled, bucket)
                    put(values, filled, int(value))
                    squares += value * value
                    filled += count > 0
        tally.squares[document] = squares
        tally.entries[document] = filled - first
