"""What a pass gathers for the report. Parts add up to the same in any order, and stay small."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.compiled.jit import Integers
from dsir.features.digests import digests, lots, places_in
from dsir.pile import Lottery, Pile

SAMPLE_BYTES = 16 << 20
DIGESTS = 1 << 18


class Evidence:
    """Samples of the selection and of the pool, and counts over all of the selection.

    Copies are counted for the texts whose digest's lot is under `rate`, which falls as more texts come.
    """

    def __init__(self, rate: float = 1.0, lot: float = 1.0) -> None:
        self.selected, self.pool = Lottery(SAMPLE_BYTES), Lottery(SAMPLE_BYTES)
        self.selected.limit = lot
        self.documents = self.equal_to_target = 0
        self._rate = rate
        self._texts = [np.empty((2, 0))]  # lots, and how often each came
        self._held = 0

    @property
    def limits(self) -> dict[str, float]:
        """For a part that is yet to be gathered: what lies above them cannot count."""
        return {"rate": self._rate, "lot": float(self.selected.limit)}

    def count(self, selected: Batch, target_digests: Integers) -> Integers:
        """Returns the texts' digests."""
        found = digests(selected)
        self.documents += len(found)
        self.equal_to_target += len(places_in(target_digests, found[:, 0]))
        its_lots = lots(found[:, 1])
        self._add_texts(np.stack([its_lots, np.ones(len(found))])[:, its_lots < self._rate])
        return found

    def add(self, other: "Evidence") -> None:
        self.selected.add(other.selected.drawn())
        self.pool.add(other.pool.drawn())
        self.documents += other.documents
        self.equal_to_target += other.equal_to_target
        self._add_texts(other._distinct())
        self._rate = min(self._rate, other._rate)

    def duplicate_share(self) -> tuple[float, bool]:
        """The share of the selection that repeats an earlier row of it, and whether that is exact."""
        counts = self._distinct()[1]
        if not len(counts):
            return 0.0, self._rate == 1
        within = 1 - len(counts) / counts.sum()
        # That misses a few texts with very many copies, which show in how many texts there are in all.
        overall = 1 - len(counts) / self._rate / self.documents
        return float(overall if abs(overall - within) > 4 / np.sqrt(len(counts)) else within), self._rate == 1

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {
            "texts": self._distinct(),
            "counts": np.array([self.documents, self.equal_to_target, self._rate]),
        }
        return arrays | self.selected.drawn().arrays("selected.") | self.pool.drawn().arrays("pool.")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Evidence":
        evidence = cls(float(arrays["counts"][2]))
        evidence.documents, evidence.equal_to_target = map(int, arrays["counts"][:2])
        evidence._add_texts(arrays["texts"])
        evidence.selected.add(Pile.from_arrays("selected.", arrays))
        evidence.pool.add(Pile.from_arrays("pool.", arrays))
        return evidence

    def _add_texts(self, texts: NDArray[Any]) -> None:
        self._texts.append(texts)
        self._held += texts.shape[1]
        if self._held > 4 * DIGESTS:
            self._distinct()

    def _distinct(self) -> NDArray[Any]:
        all_lots, counts = np.concatenate(self._texts, axis=1)
        distinct, which = np.unique(all_lots, return_inverse=True)
        if len(distinct) > DIGESTS:
            self._rate = min(self._rate, float(distinct[DIGESTS]))
        texts = np.stack([distinct, np.bincount(which, counts)])[:, distinct < self._rate]
        self._texts, self._held = [texts], texts.shape[1]
        return texts
