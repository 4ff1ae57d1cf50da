"""Finding the rows that a proxy must not train on, because they have text that is held out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.words import MAX_RUN_WORDS, Words
from dsir.filters.base import KEPT
from dsir.filters.contamination import Contamination
from dsir.filters.copies import COPY_SHARE, RUN_WORDS, Sketches
from dsir.filters.examples import ExampleIndex
from dsir.sampling import is_among
from dsir.simd.jit import Integers

_SAMPLING_BITS = 3  # one long run in eight is sampled, by its hash
_QUOTED_RUNS = 4  # so many sampled runs make a quotation of about 50 words
_BOILERPLATE_COUNT = 3  # a held-out set has a run this often only if it is stock text, such as a licence


def sampled_long_runs(words: Words) -> tuple[Integers, Integers]:
    """Return a sample of the hashes of the texts' long runs of words, and the number of each one's text."""
    runs = words.runs(MAX_RUN_WORDS)
    starts = np.flatnonzero((runs >> (64 - _SAMPLING_BITS) == 0) & (runs != 0))
    return runs[starts], np.searchsorted(words.bounds, starts, "right") - 1


@dataclass(frozen=True)
class HeldoutLeaks:
    """A row is a leak if it contains an example, if it quotes one at length, or if it is mostly scored text.

    The last rule finds the chunks of an example that are too short for the second.
    """

    contamination: Contamination
    long_runs: Integers  # the sorted `sampled_long_runs` of the held-out text, without boilerplate
    scored_runs: Integers  # the sorted hashes of all short runs of the part of it that is scored

    @classmethod
    def of(
        cls, examples: Sequence[ExampleIndex], long_runs: Sequence[Integers], scored: Sequence[str]
    ) -> "HeldoutLeaks":
        """Index held-out sets, given their `examples`, each one's `long_runs`, and the `scored` texts."""
        counted = [np.unique(runs, return_counts=True) for runs in long_runs]
        own_runs = np.concatenate([runs[counts < _BOILERPLATE_COUNT] for runs, counts in counted])
        scored_runs = Words.of(Batch.of(scored)).runs(RUN_WORDS)
        contamination = Contamination(tuple(examples), decontaminate=True)
        return cls(contamination, np.unique(own_runs), np.unique(scored_runs))

    def find(self, texts: Batch) -> NDArray[np.bool_]:
        """Return whether each text is a leak."""
        words = Words.of(texts)
        return self.find_sketched(texts, words, Sketches.of(texts, words))

    def find_sketched(self, texts: Batch, words: Words, sketches: Sketches) -> NDArray[np.bool_]:
        """Do as `find` does, given the texts' words and sketches."""
        runs, owners = sampled_long_runs(words)
        quoted = np.bincount(owners, is_among(runs, self.long_runs), len(texts))
        sizes = sketches.counts[:, 0]
        owners = np.repeat(np.arange(len(texts)), sizes)
        scored = np.bincount(owners, is_among(sketches.hashes, self.scored_runs), len(texts))
        has_example = self.contamination.drop_reasons(texts, words) != KEPT
        is_leak = has_example | (quoted >= _QUOTED_RUNS) | (scored >= COPY_SHARE * sizes)
        return np.asarray(is_leak & (words.counts > 0))
