"""Hashed n-gram features: their settings, and the safe way into their kernels."""

import unicodedata
from dataclasses import dataclass

import numpy as np

from dsir.batch import PAD, Batch
from dsir.compiled.jit import Floats, Integers
from dsir.errors import UsageError
from dsir.features import characters, fast, reference, sha256

KINDS = ("fast", "reference")
MOST_NGRAMS = 8
MOST_BUCKETS = 1 << 24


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

    def grams(self, tokens: Integers) -> Integers:
        """How many n-grams documents of these lengths have."""
        grams: Integers = np.maximum(tokens[:, None] - np.arange(self.ngrams), 0).sum(axis=1)
        return grams

    def count(self, batch: Batch, counts: Integers) -> Integers:
        """Add a batch's n-grams to `counts`. Returns each document's number of tokens."""
        if counts.shape != (self.buckets,):
            raise ValueError(f"expected {self.buckets} counts, not {counts.shape}")
        return self._walk(batch, counts, np.empty((0, self.buckets)))[1]

    def score(self, batch: Batch, tables: Floats) -> tuple[Floats, Integers]:
        """Each table's sum over each document's n-grams, and each document's number of tokens."""
        if tables.shape[1:] != (self.buckets,):
            raise ValueError(f"expected tables of {self.buckets} buckets, not {tables.shape}")
        return self._walk(batch, np.empty(0, np.int64), tables)

    def _walk(self, batch: Batch, counts: Integers, tables: Floats) -> tuple[Floats, Integers]:
        sums, lengths = np.empty((len(tables), len(batch))), np.empty(len(batch), np.int64)
        results = counts, tables, sums, lengths
        # Sized for the worst case. Pages that a kernel never touches take no memory.
        room = 2 * int(batch.sizes.max(initial=0)) + PAD
        text, buckets = np.empty(room, np.uint8), np.empty(room * self.ngrams, np.uint32)
        starts, ends = np.empty(room, np.uint32), np.empty(room, np.uint32)
        if self.kind == "fast":
            scratch = text, starts, ends, np.empty(room, np.uint32), buckets
            settings = characters.frozen(), self.ngrams, self.buckets, self.seed
            fast.walk(batch.data, batch.offsets, *settings, scratch, *results)
        else:
            joined, work = np.empty(2 * room, np.uint8), np.zeros(sha256.WORK_SIZE, np.uint32)
            rule = characters.pythons(), self.ngrams, self.buckets, sha256.place_values(self.buckets)
            reference.walk(
                batch.data, batch.offsets, *rule, (text, joined, starts, ends, buckets, work), *results
            )
        return sums, lengths
