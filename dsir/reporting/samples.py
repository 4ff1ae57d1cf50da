"""What samples of a selection and of its pool look like: domains, lengths, scores and some rows.

What a pass gathers for the report. Parts add up to the same in any order, and stay small.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.hashing import digest_to_uniform, digests, indices_in
from dsir.reporting.text import excerpt
from dsir.sampling import Reservoir, RowSample
from dsir.simd.jit import Floats, Integers

SAMPLE_BYTES = 16 << 20
DIGESTS = 1 << 18


class ReportSamples:
    """Samples of the selection and of the pool, and counts over all of the selection.

    Copies are counted for the texts whose digest's lot is under `rate`, which falls as more texts come.
    """

    def __init__(self, rate: float = 1.0, key: float = 1.0) -> None:
        self.selected, self.pool = Reservoir(SAMPLE_BYTES), Reservoir(SAMPLE_BYTES)
        self.selected.limit = key
        self.documents = self.equal_to_target = 0
        self._rate = rate
        self._texts = [np.empty((2, 0))]  # lots, and how often each came
        self._held = 0

    @property
    def limits(self) -> dict[str, float]:
        """For a part that is yet to be gathered: what lies above them cannot count."""
        return {"rate": self._rate, "key": float(self.selected.limit)}

    def count(self, selected: Batch, target_digests: Integers) -> Integers:
        """Returns the texts' digests."""
        found = digests(selected)
        self.documents += len(found)
        self.equal_to_target += len(indices_in(target_digests, found[:, 0]))
        its_lots = digest_to_uniform(found[:, 1])
        self._add_texts(np.stack([its_lots, np.ones(len(found))])[:, its_lots < self._rate])
        return found

    def add(self, other: "ReportSamples") -> None:
        self.selected.add(other.selected.rows())
        self.pool.add(other.pool.rows())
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
        return arrays | self.selected.rows().arrays("selected.") | self.pool.rows().arrays("pool.")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "ReportSamples":
        evidence = cls(float(arrays["counts"][2]))
        evidence.documents, evidence.equal_to_target = map(int, arrays["counts"][:2])
        evidence._add_texts(arrays["texts"])
        evidence.selected.add(RowSample.from_arrays("selected.", arrays))
        evidence.pool.add(RowSample.from_arrays("pool.", arrays))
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


_DOMAINS, _SCORE_BINS, _EXAMPLES = 20, 48, 5
_NAME = 80


def domains(selected: RowSample, pool: RowSample) -> list[dict[str, Any]]:
    """Each domain's share of the tokens. A row without one has the name null; the smallest are `other`."""
    shares = []
    for pile in (pool, selected):
        tokens: Counter[str] = Counter()
        for row, count in enumerate(pile["tokens"].tolist() if len(pile) else ()):
            tokens[pile["domain"][row]] += count
        shares.append({name: count / max(tokens.total(), 1) for name, count in tokens.items()})
    before, after = shares
    names = sorted(before | after, key=lambda name: (-max(after.get(name, 0), before.get(name, 0)), name))
    shown = sorted(names[:_DOMAINS], key=lambda name: -after.get(name, 0))
    rows = [
        {"name": excerpt(n, _NAME) or None, "pool": before.get(n, 0), "selected": after.get(n, 0)}
        for n in shown
    ]
    if rest := names[_DOMAINS:]:
        sums = [sum(side.get(name, 0) for name in rest) for side in shares]
        rows.append({"name": f"{len(rest):,} others", "other": True, "pool": sums[0], "selected": sums[1]})
    return rows


def lengths(selected: Integers, pool: Integers) -> dict[str, Any]:
    """Of documents, in tokens."""
    both = np.maximum(np.concatenate([selected, pool]), 1)
    edges = 2 ** (np.arange(int(np.log2(both.min())) * 2, int(np.log2(both.max())) * 2 + 3) / 2)

    def side(tokens: Integers) -> dict[str, Any]:
        low, median, high = np.quantile(tokens, [0.1, 0.5, 0.9]).tolist()
        shares = _shares(np.maximum(tokens, 1), edges)
        return {"mean": float(tokens.mean()), "p10": low, "median": median, "p90": high, "shares": shares}

    return {"edges": edges.tolist(), "pool": side(pool), "selected": side(selected)}


def scores(selected: Floats, pool: Floats, cutoff: float | None) -> dict[str, Any]:
    """Shares of documents by log-weight. The outer bins also hold what lies beyond them."""
    marks = [*np.quantile(pool, [0.01, 0.995]), *np.quantile(selected, [0.01, 0.98])]
    marks += [] if cutoff is None else [cutoff]
    margin = 0.03 * (max(marks) - min(marks)) or 1
    edges = np.linspace(min(marks) - margin, max(marks) + margin, _SCORE_BINS + 1)
    return {
        "cutoff": cutoff,
        "edges": edges.tolist(),
        "pool": _shares(pool, edges),
        "selected": _shares(selected, edges),
    }


def examples(selected: RowSample, rejected: RowSample, target: int, reasons: Sequence[str]) -> dict[str, Any]:
    """The best and the last of the selected rows, and rejected ones from the best to the worst."""

    def rows(pile: RowSample, places: Integers) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for row in np.argsort(-pile["log_weights"][:, target], kind="stable")[np.unique(places)]:
            entry = {
                "log_weight": float(pile["log_weights"][row, target]),
                "tokens": int(pile["tokens"][row]),
            }
            found.append(entry | {"text": excerpt(pile.texts[row])})
            if "domain" in pile.columns:
                found[-1]["domain"] = excerpt(pile["domain"][row], _NAME) or None
            if verdict := pile["verdict"][row]:
                found[-1]["left_out"] = reasons[verdict - 1]
        return found

    top = np.arange(min(_EXAMPLES, (len(selected) + 1) // 2))
    margin = np.arange(max(len(selected) - _EXAMPLES, len(top)), len(selected))
    spread = (np.linspace(0, 1, _EXAMPLES) ** 2 * (len(rejected) - 1)).astype(np.int64)[
        : _EXAMPLES * len(rejected)
    ]
    return {"top": rows(selected, top), "margin": rows(selected, margin), "rejected": rows(rejected, spread)}


def _shares(values: Floats | Integers, edges: Floats) -> list[float]:
    shares: list[float] = (
        np.histogram(np.clip(values, edges[0], edges[-1]), edges)[0] / len(values)
    ).tolist()
    return shares
