"""Which documents a budget takes: Gumbel top-k sampling. Arrays in, arrays out.

A document's key is its log-weight plus Gumbel noise. Taking the highest keys draws documents without
replacement, in proportion to their weights. `cutoffs.py` finds how far down the budget reaches.

Without noise, keys are often equal, as in a column of whole numbers. A hash of the text then breaks the tie,
so that the first files have no advantage. The hash takes in the group of --per. Between
copies of a text in one group, the earlier one comes first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.filters.base import KEPT, with_length_reasons
from dsir.pipeline.budget import SUBWORDS
from dsir.pipeline.cutoffs import Cutoff, Prefix, Ranks, key_ranks
from dsir.sampling import gumbel, gumbel_of_copies, uniform
from dsir.simd.jit import Bytes, Floats, Integers

NOT_SELECTED = -1
_NUMBER_BITS = 40  # of the half of a rank that breaks ties; the hash has the others
_SLICE_DOCUMENTS = 1 << 16  # few enough that the steps from a score to a digit stay in the processor's cache


@dataclass(frozen=True)
class DocumentScores:
    """The scores and sizes of consecutive documents of a pool."""

    numbers: Integers  # in the whole pool
    scores: Floats  # targets × documents; a log-weight is a score divided by the temperature
    tokens: Integers
    bytes: Integers
    digests: Integers  # of the texts; the noise follows from them
    drop_reasons: Bytes | None = None  # from the filters
    check_reasons: Bytes | None = None  # from the checks for leaks and copies
    # Under --no-dedupe, two rows: each document's index among the exact copies of its text, and their count.
    copies: Integers | None = None
    groups: Integers | None = None  # under --per, the id of each document's group
    subwords: Integers | None = None  # each candidate's tokens of --tokenizer, and 0 for the other documents

    def sizes(self, unit: str) -> Integers:
        """Return each document's size in documents, tokens, bytes or SUBWORDS."""
        if unit == SUBWORDS:
            return np.zeros_like(self.tokens) if self.subwords is None else self.subwords
        return np.ones_like(self.tokens) if unit == "documents" else getattr(self, unit)

    def slices(self) -> Iterator[tuple[slice, "DocumentScores"]]:
        """Yield small slices of the documents, each with its position among them."""
        for first in range(0, len(self.numbers) or 1, _SLICE_DOCUMENTS):
            at = slice(first, first + _SLICE_DOCUMENTS)
            columns = {name: column[..., at] for name, column in vars(self).items() if column is not None}
            yield at, DocumentScores(**columns)


@dataclass(frozen=True)
class Draw:
    """How documents are drawn. Targets draw in turn, each with its own noise, from what is left."""

    unit: str
    seed: int = 0
    top_k: bool = False
    min_tokens: int = 0
    temperature: float = 1.0
    dedupe: bool = False  # whether copies are dropped

    def candidates(self, scores: DocumentScores, selected_by: Integers | None = None) -> NDArray[np.intp]:
        """Return the indices of the documents that are not dropped, and that no target has selected."""
        free = with_length_reasons(scores.drop_reasons, scores.tokens, self.min_tokens) == KEPT
        if selected_by is not None:
            free &= selected_by == NOT_SELECTED
        if scores.check_reasons is not None:
            free &= scores.check_reasons == KEPT
        return np.flatnonzero(free)

    def selected_by(self, scores: DocumentScores, cutoffs: Sequence[Cutoff]) -> Integers:
        """Return the target that selects each document, or NOT_SELECTED."""
        targets = np.full(len(scores.numbers), NOT_SELECTED, np.int64)
        for at, part in scores.slices():
            for target, cutoff in enumerate(cutoffs):
                indices = self.candidates(part, targets[at])
                targets[at][indices[cutoff.takes(self.ranks(part, indices, target))]] = target
        return targets

    def histogram(self, scores: DocumentScores, cutoffs: Sequence[Cutoff], prefix: Prefix) -> Integers:
        """Return these documents' histogram for the cut-off of the target that comes after `cutoffs`."""
        bins, sizes = [], []
        for _, part in scores.slices():
            indices = self.candidates(part, self.selected_by(part, cutoffs))
            with_prefix, part_bins = prefix.next_bins(self.ranks(part, indices, len(cutoffs)))
            bins.append(part_bins)
            sizes.append(part.sizes(self.unit)[indices[with_prefix]])
        return prefix.histogram(np.concatenate(bins), np.concatenate(sizes))

    def drop_reasons(self, scores: DocumentScores, cutoffs: Sequence[Cutoff]) -> Bytes:
        """Return each document's drop reason. A leak or a copy counts only if its key is above a cut-off."""
        reasons = with_length_reasons(scores.drop_reasons, scores.tokens, self.min_tokens)
        if scores.check_reasons is not None:
            indices = np.flatnonzero(scores.check_reasons != KEPT)
            for target, cutoff in enumerate(cutoffs):
                above = indices[cutoff.takes(self.ranks(scores, indices, target))]
                reasons[above] = scores.check_reasons[above]
        return reasons

    def keys(self, scores: DocumentScores, indices: NDArray[np.intp], target: int) -> Floats:
        """Return some documents' keys for a target."""
        log_weights: Floats = scores.scores[target][indices] / self.temperature
        if self.top_k:
            return log_weights
        digests = scores.digests[indices]
        noise = gumbel(digests, self.seed, target)
        if scores.copies is not None:
            at = np.flatnonzero(scores.copies[1, indices] > 1)
            copy_indices, counts = scores.copies[:, indices[at]]
            noise[at] = gumbel_of_copies(digests[at], copy_indices, counts, self.seed, target)
        return log_weights + noise

    def has_ties(self, scores: DocumentScores) -> bool:
        """Return whether documents may have equal keys although it matters which of them comes first."""
        return self.top_k or scores.groups is not None

    def ranks(self, scores: DocumentScores, indices: NDArray[np.intp], target: int) -> Ranks:
        """Return some documents' ranks for a target."""
        low = scores.numbers[indices].astype(np.uint64)
        groups = None if scores.groups is None else scores.groups[indices]
        if self.has_ties(scores):
            digests = scores.digests[indices] if groups is None else scores.digests[indices] ^ groups
            hashes = uniform(digests, "ties", self.seed) * 2 ** (64 - _NUMBER_BITS)
            low |= hashes.astype(np.uint64) << np.uint64(_NUMBER_BITS)
        return Ranks(key_ranks(self.keys(scores, indices, target)), low, groups)
