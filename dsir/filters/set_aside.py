"""Validation rows, and which other documents are near-copies of them. Arrays in, arrays out.

The rule is stricter than that of `copies.py`, which lets a long document keep a short one that it contains.
"""

from dataclasses import dataclass

import numpy as np

from dsir.filters.copies import NO_OWNER, Sketches, shares_of
from dsir.sampling import is_among
from dsir.simd.jit import Integers

_NEAR_SHARE = 0.5  # of either document's sketch


@dataclass(frozen=True)
class SetAside:
    """The sketches of some rows."""

    numbers: Integers  # the rows' own, rising
    levels: Integers
    counts: Integers
    hashes: Integers  # of all rows, sorted and distinct
    owners: Integers  # for each hash, the index of the first row that has it

    @classmethod
    def of(cls, numbers: Integers, sketches: Sketches) -> "SetAside":
        hashes, firsts = np.unique(sketches.hashes, return_index=True)
        return cls(
            numbers, sketches.levels, sketches.counts, hashes, _document_of_each_hash(sketches)[firsts]
        )

    def originals(self, sketches: Sketches) -> Integers:
        """Return the number of the row that each document is a near-copy of, or NO_OWNER.

        It is one if these rows have half of its text, or if it has half of one of them.
        """
        is_shared = is_among(sketches.hashes, self.hashes)
        owners = self.owners[np.searchsorted(self.hashes, sketches.hashes[is_shared])]
        pairs = _document_of_each_hash(sketches)[is_shared] * len(self.numbers) + owners
        pairs, shared = np.unique(pairs, return_counts=True)
        documents, owners = np.divmod(pairs, len(self.numbers))
        of_document = shares_of(shared, sketches.counts[documents], self.levels[owners])
        of_owner = shares_of(shared, self.counts[owners], sketches.levels[documents])
        is_covered = np.bincount(documents, of_document)[documents] >= _NEAR_SHARE
        near = np.flatnonzero(is_covered | (of_owner >= _NEAR_SHARE))
        near = near[np.argsort(-shared[near], kind="stable")]
        copies, closest = np.unique(documents[near], return_index=True)
        originals = np.full(len(sketches.levels), NO_OWNER)
        originals[copies] = self.numbers[owners[near[closest]]]
        return originals


def _document_of_each_hash(sketches: Sketches) -> Integers:
    return np.repeat(np.arange(len(sketches.levels)), sketches.counts[:, 0])
