"""Finding the rows that a proxy must not train on, because they have the text that it is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.words import Words
from dsir.filters.base import KEPT
from dsir.filters.contamination import Contamination
from dsir.filters.copies import COPY_SHARE, RUN_WORDS, Sketches
from dsir.filters.examples import ExampleIndex
from dsir.simd.jit import Integers


@dataclass(frozen=True)
class HeldoutLeaks:
    """A row is a leak if it contains an example, or if it is mostly scored text, as an example's chunk is."""

    contamination: Contamination
    runs: Integers  # sorted hashes of the scored text's runs of words

    @classmethod
    def of(cls, examples: Sequence[ExampleIndex], scored: Sequence[str]) -> "HeldoutLeaks":
        runs = Words.of(Batch.of(scored)).runs(RUN_WORDS)
        return cls(Contamination(tuple(examples), decontaminate=True), np.unique(np.append(runs, 0)))

    def find(self, texts: Batch) -> NDArray[np.bool_]:
        """Return whether each text is a leak."""
        words = Words.of(texts)
        return self.find_sketched(texts, words, Sketches.of(texts, words))

    def find_sketched(self, texts: Batch, words: Words, sketches: Sketches) -> NDArray[np.bool_]:
        """Do as `find` does, given the texts' words and sketches."""
        sizes = sketches.counts[:, 0]
        is_scored = self.runs[np.searchsorted(self.runs, sketches.hashes) % len(self.runs)] == sketches.hashes
        scored = np.bincount(np.repeat(np.arange(len(texts)), sizes), is_scored, len(texts))
        is_leak = (scored >= COPY_SHARE * sizes) | (self.contamination.drop_reasons(texts, words) != KEPT)
        return np.asarray(is_leak & (words.counts > 0))
