"""Hashed n-gram features: their settings, and the checked way into their kernels."""

import unicodedata
from dataclasses import dataclass

import numpy as np

from dsir.batch import PAD, Batch
from dsir.errors import UsageError
from dsir.features import fast, reference, tokenizer
from dsir.features.tally import TallyBuffers, window_for
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s

KINDS = ("fast", "reference")
MAX_NGRAMS = 8
MAX_BUCKETS = 1 << 24


@dataclass(frozen=True)
class NgramResult:
    """What `Features.extract` gives for a batch. `tally.py` defines fresh and novel n-grams."""

    tokens: Integers  # each document's number of tokens
    sums: Floats  # tables × documents
    bounds: Integers  # document k has the n-grams from `bounds[k]` up to `bounds[k + 1]`
    listed: UInt32s  # the buckets of those n-grams, with `listing`
    novel: Integers  # each document's number of novel n-grams with `fresh`, and otherwise zero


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
        for flag, most in (("ngrams", MAX_NGRAMS), ("buckets", MAX_BUCKETS)):
            value = getattr(self, flag)
            if not isinstance(value, int) or not 1 <= value <= most:
                raise UsageError(f"--{flag} must be a whole number from 1 to {most:,}, not {value!r}.")

    @property
    def identity(self) -> list[str | int]:
        """All that a document's buckets depend on."""
        unicode = unicodedata.unidata_version if self.kind == "reference" else "frozen"
        return [self.kind, self.ngrams, self.buckets, self.seed, unicode]

    def zeros(self) -> Integers:
        """Return a count of zero for each bucket."""
        return np.zeros(self.buckets, np.int64)

    def ngram_count(self, tokens: Integers) -> Integers:
        """Return the numbers of n-grams in documents that have these numbers of tokens."""
        longest = np.minimum(tokens, self.ngrams)
        counts: Integers = longest * tokens - longest * (longest - 1) // 2
        return counts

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
        """Go once through a batch's n-grams, or with `fresh` through those that are no recent repeats.

        They are added to `counts`, each row of `tables` is summed over them, and `listing` lists them.
        """
        if counts is not None and counts.shape != (self.buckets,):
            raise ValueError(f"expected {self.buckets} counts, not {counts.shape}")
        tables = np.empty((0, self.buckets)) if tables is None else tables
        if tables.shape[1:] != (self.buckets,):
            raise ValueError(f"expected tables of {self.buckets} buckets, not {tables.shape}")
        out = TallyBuffers(
            window=window_for(self.buckets if fresh else 0),
            counts=np.empty(0, np.int64) if counts is None else counts,
            # Sized for the worst case. Pages that a kernel never touches take no memory.
            listed=np.empty(len(batch.joined) * self.ngrams if listing else 0, np.uint32),
            tables=tables,
            sums=np.empty((len(tables), len(batch))),
            bounds=np.zeros(len(batch) + 1, np.int64),
            novel=np.zeros(len(batch), np.int64),
        )
        lengths = np.empty(len(batch), np.int64)
        scratch = scratch_for(batch)
        buckets = np.empty(len(scratch[0]) * self.ngrams, np.uint32)  # of one document
        if self.kind == "fast":
            settings = tokenizer.frozen_table(), self.ngrams, self.buckets, self.seed
            fast.extract(batch.data, batch.offsets, *settings, scratch, buckets, out, lengths)
        else:
            reference.extract(batch, self.ngrams, self.buckets, scratch, buckets, out, lengths)
        return NgramResult(lengths, out.sums, out.bounds, out.listed[: out.bounds[-1]], out.novel)


def token_counts(batch: Batch) -> Integers:
    """Return each document's number of tokens, as the `fast` features count them."""
    return Features(ngrams=1, buckets=1).extract(batch).tokens


def scratch_for(batch: Batch) -> tuple[Bytes, UInt32s, UInt32s, UInt32s]:
    """Allocate buffers for any one document's lower-cased text, and its tokens' starts, ends and hashes."""
    size = 2 * int(batch.sizes.max(initial=0)) + PAD
    starts, ends, hashes = (np.empty(size, np.uint32) for _ in range(3))
    return np.empty(size, np.uint8), starts, ends, hashes
