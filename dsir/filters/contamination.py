"""Finding texts that share a run of 13 words with some others, as Brown et al. (2020) did for GPT-3.

A word is what lies between white space, less its case and punctuation, or one character of a script
that is written without spaces. A shorter text is one run, so it matches a text of just those words.
A run is known by a 64-bit hash.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from dsir.batch import Batch
from dsir.features import tokenizer
from dsir.features.hashing import STIR, hash_tokens
from dsir.features.ngrams import scratch_for
from dsir.features.tokenizer import PUNCTUATION, SINGLE, Table, kind_of, tokenize
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get, multiply, put

RUN = 13
_Scratch = tuple[Bytes, UInt32s, UInt32s, UInt32s]


def runs_of(batch: Batch) -> tuple[Integers, Integers, int]:
    """The hash of every run, how many runs each text has, and how many texts are too short for a full one."""
    found, counts = np.empty(len(batch.joined) // 2 + len(batch), np.int64), np.empty(len(batch), np.int64)
    short = _list(batch.data, batch.offsets, tokenizer.frozen(), scratch_for(batch), found, counts)
    return found[: counts.sum()].copy(), counts, short


@dataclass(frozen=True)
class Matches:
    rows: Integers
    owners: Integers
    words: Batch  # the first shared run of each row, in lower case


class Runs:
    """A set of runs, each with the number of the first text that had it."""

    def __init__(self, hashes: Integers, owners: Integers) -> None:
        self.hashes, first = np.unique(hashes, return_index=True)
        self.owners = owners[first]
        self.identity = hashlib.sha256(np.stack([self.hashes, self.owners]).tobytes()).hexdigest()
        # Most runs are in no text, and one bit says so without a search.
        self._bits = max(len(self.hashes).bit_length() + 5, 16)
        places = self.hashes.view(np.uint64) >> np.uint64(64 - self._bits)
        self._sieve = np.zeros(1 << self._bits - 3, np.uint8)
        np.bitwise_or.at(self._sieve, places >> 3, (1 << (places & 7)).astype(np.uint8))

    def matches(self, batch: Batch) -> Matches:
        which, sizes = np.empty(len(batch), np.int64), np.empty(len(batch), np.int64)
        words = np.empty(2 * len(batch.joined), np.uint8)
        known, out = (self.hashes, self._sieve, self._bits), (which, sizes, words)
        used = _search(batch.data, batch.offsets, tokenizer.frozen(), scratch_for(batch), known, out)
        rows = np.flatnonzero(which >= 0)
        return Matches(rows, self.owners[which[rows]], Batch.from_sizes([words[:used]], sizes[rows]))


@helper
def _words(data: Bytes, at: int, stop: int, table: Table, scratch: _Scratch) -> int:
    """Leave each word's bounds and hash in the scratch arrays, and return how many there are."""
    text, starts, ends, hashes = scratch
    tokens = tokenize(data, at, stop, table, text, starts, ends)
    hash_tokens(text, starts, ends, tokens, 0, hashes)
    words, end, unfinished = 0, -1, False
    for t in range(tokens):
        start, kind = get(starts, t), kind_of(text, get(starts, t), table)[0]
        unfinished, end = unfinished and start == end, get(ends, t)
        if kind == PUNCTUATION:
            continue
        if unfinished and kind != SINGLE:
            put(hashes, words - 1, multiply(get(hashes, words - 1), STIR) ^ get(hashes, t))
        else:
            put(hashes, words, get(hashes, t))
            put(starts, words, start)
            words += 1
        put(ends, words - 1, end)
        unfinished = kind != SINGLE
    return words


@helper
def _runs_in(words: int) -> int:
    return max(words - RUN + 1, min(words, 1))


@helper
def _run_at(hashes: UInt32s, first: int, words: int) -> int:
    run = 0
    for k in range(min(words, RUN)):
        run = multiply(run ^ get(hashes, first + k), STIR)
    return run


@kernel
def _list(
    data: Bytes, offsets: Integers, table: Table, scratch: _Scratch, found: Integers, counts: Integers
) -> int:
    to = short = 0
    for item in range(len(counts)):
        words = _words(data, offsets[item], offsets[item + 1], table, scratch)
        counts[item], short = _runs_in(words), short + (words < RUN)
        for first in range(counts[item]):
            found[to + first] = _run_at(scratch[3], first, words)
        to += counts[item]
    return short


@helper
def _place(hashes: Integers, run: int) -> int:
    low, high = 0, len(hashes)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if hashes[middle] < run else (low, middle)
    return low if low < len(hashes) and hashes[low] == run else -1


@kernel
def _search(
    data: Bytes,
    offsets: Integers,
    table: Table,
    scratch: _Scratch,
    known: tuple[Integers, Bytes, int],
    out: tuple[Integers, Integers, Bytes],
) -> int:
    text, starts, ends, hashes = scratch
    runs, sieve, bits = known
    which, sizes, words = out
    used = 0
    for item in range(len(which)):
        which[item], count = -1, _words(data, offsets[item], offsets[item + 1], table, scratch)
        for first in range(_runs_in(count)):
            run = _run_at(hashes, first, count)
            bit = run >> 64 - bits & (1 << bits) - 1
            if get(sieve, bit >> 3) >> (bit & 7) & 1 and _place(runs, run) >= 0:
                which[item] = _place(runs, run)
                sizes[item] = get(ends, first + min(count, RUN) - 1) - get(starts, first)
                for k in range(sizes[item]):
                    put(words, used + k, get(text, get(starts, first) + k))
                used += sizes[item]
                break
    return used
