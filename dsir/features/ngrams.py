"""Hashed n-gram features: their settings, and the safe way into their kernels."""

import unicodedata
from dataclasses import dataclass

import numpy as np

from dsir.batch import PAD, Batch
from dsir.errors import UsageError
from dsir.features import fast, reference, tokenizer
from dsir.features.tally import window_for
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s

KINDS = ("fast", "reference")
MOST_NGRAMS = 8
MOST_BUCKETS = 1 << 24


@dataclass(frozen=True)
class NgramResult:
    tokens: Integers
    sums: Floats  # tables × documents
    bounds: Integers  # document k has the n-grams from `bounds[k]` up to `bounds[k + 1]`
    listed: UInt32s  # their buckets, if asked for
    novel: Integers  # how many of a document's n-grams are; zero unless the fresh ones were asked for


@dataclass(frozen=True)
class Features:
    """All n-grams of up to `ngrams` tokens, each hashed to one of `buckets`. `seed` varies the fast hash."""

    kind: str = "fast"
    ngrams: int = 2
    buckets: int = 10_000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UsageError(f"--features must be {' or '.join(KINDS)}, not {self.kind!r}.")
        for flag, value, most in (
            ("ngrams", self.ngrams, MOST_NGRAMS),
            ("buckets", self.buckets, MOST_BUCKETS),
        ):
            if not isinstance(value, int) or not 1 <= value <= most:
                raise UsageError(f"--{flag} must be a whole number from 1 to {most:,}, not {value!r}.")

    @property
    def identity(self) -> list[str | int]:
        """All that a document's buckets depend on."""
        unicode = unicodedata.unidata_version if self.kind == "reference" else "frozen"
        return [self.kind, self.ngrams, self.buckets, self.seed, unicode]

    def zeros(self) -> Integers:
        return np.zeros(self.buckets, np.int64)

    def ngram_count(self, tokens: Integers) -> Integers:
        """How many n-grams documents of these lengths have."""
        sizes = np.minimum(tokens, self.ngrams)
        grams: Integers = sizes * tokens - sizes * (sizes - 1) // 2
        return grams

    def count(self, batch: Batch, counts: Integers) -> Integers:
        """Add a batch's n-grams to `counts`. Returns each document's number of tokens."""
        return self.extract(batch, counts=counts).tokens

    def extract(
        self,
        batch: Batch,
        *,
        fresh: bool = False,
        counts: Integers | None = None,
        tables: Floats | None = None,
        listing: bool = False,
    ) -> NgramResult:
        """Go through a batch's n-grams, or its `fresh` ones: add to `counts`, sum `tables`, or list them."""
        if counts is not None and counts.shape != (self.buckets,):
            raise ValueError(f"expected {self.buckets} counts, not {counts.shape}")
        tables = np.empty((0, self.buckets)) if tables is None else tables
        if tables.shape[1:] != (self.buckets,):
            raise ValueError(f"expected tables of {self.buckets} buckets, not {tables.shape}")
        sums, lengths = np.empty((len(tables), len(batch))), np.empty(len(batch), np.int64)
        bounds, novel = np.zeros(len(batch) + 1, np.int64), np.zeros(len(batch), np.int64)
        # Sized for the worst case. Pages that a kernel never touches take no memory.
        listed = np.empty(len(batch.joined) * self.ngrams * listing, np.uint32)
        counts = np.empty(0, np.int64) if counts is None else counts
        results = window_for(self.buckets * fresh), counts, listed, tables, sums, bounds, novel
        text, starts, ends, hashes = scratch_for(batch)
        buckets = np.empty(len(text) * self.ngrams, np.uint32)
        if self.kind == "fast":
            settings = tokenizer.frozen(), self.ngrams, self.buckets, self.seed
            scratch = text, starts, ends, hashes, buckets
            fast.extract(batch.data, batch.offsets, *settings, scratch, results, lengths)
        else:
            rule = self.ngrams, self.buckets, reference.place_values(self.buckets)
            room = text, np.empty(2 * len(text), np.uint8), starts, ends, buckets
            space = reference.space_for(self.buckets)
            reference.extract(
                batch.data, batch.offsets, tokenizer.pythons(), rule, room, space, results, lengths
            )
        return NgramResult(lengths, sums, bounds, listed[: bounds[-1]], novel)


def token_counts(batch: Batch) -> Integers:
    return Features(ngrams=1, buckets=1).extract(batch).tokens


def scratch_for(batch: Batch) -> tuple[Bytes, UInt32s, UInt32s, UInt32s]:
    """Room for any one document's lowered text, and for its tokens' starts, ends and hashes."""
    room = 2 * int(batch.sizes.max(initial=0)) + PAD
    starts, ends, hashes = (np.empty(room, np.uint32) for _ in range(3))
    return np.empty(room, np.uint8), starts, ends, hashes
