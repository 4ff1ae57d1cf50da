"""The samples that a pass gathers for the report, and their summaries: domains, lengths, scores, examples."""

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
DIGESTS = 1 << 18  # the most distinct texts whose copies are counted
_MAX_DOMAINS = 20
_MAX_NAME_CHARS = 80
_SCORE_BINS = 48
_EXAMPLES = 5


class ReportSamples:
    """Samples of the selection and of the pool, and counts over all of the selection.

    Parts add up to the same in any order, and stay small. Copies are counted for the texts whose digest, as a
    key in [0, 1), is under `rate`, which falls as more texts come. `key` is the limit of `selected`.
    """

    def __init__(self, rate: float = 1.0, key: float = 1.0) -> None:
        self.selected = Reservoir(SAMPLE_BYTES)
        self.selected.limit = key
        self.pool = Reservoir(SAMPLE_BYTES)
        self.documents = 0
        self.equal_to_target = 0
        self.warnings: set[str] = set()  # that the tasks raised
        self._rate = rate
        self._copy_counts = [np.empty((2, 0))]  # each has two rows: texts' keys, and how often each came
        self._keys_held = 0

    @property
    def limits(self) -> dict[str, float]:
        """The constructor's arguments for a further part, so that it gathers nothing that cannot count."""
        return {"rate": self._rate, "key": float(self.selected.limit)}

    def count(self, selected: Batch, target_digests: Integers) -> Integers:
        """Count selected texts, their copies, and those that equal a target text. Returns their digests."""
        text_digests = digests(selected)
        self.documents += len(selected)
        self.equal_to_target += len(indices_in(target_digests, text_digests[:, 0]))
        keys = digest_to_uniform(text_digests[:, 1])
        self._add_copy_counts(np.stack([keys, np.ones(len(keys))])[:, keys < self._rate])
        return text_digests

    def add(self, other: "ReportSamples") -> None:
        """Merge another part into this one."""
        self.selected.add(other.selected.rows())
        self.pool.add(other.pool.rows())
        self.warnings |= other.warnings
        self.documents += other.documents
        self.equal_to_target += other.equal_to_target
        self._add_copy_counts(other._merge_copy_counts())
        self._rate = min(self._rate, other._rate)

    def duplicate_share(self) -> tuple[float, bool]:
        """Return the share of the selection that repeats an earlier row of it, and whether that is exact."""
        counts = self._merge_copy_counts()[1]
        if not len(counts):
            return 0.0, self._rate == 1
        within = 1 - len(counts) / counts.sum()
        # That misses a few texts with very many copies, which show in how many texts there are in all.
        overall = 1 - len(counts) / self._rate / self.documents
        return float(overall if abs(overall - within) > 4 / np.sqrt(len(counts)) else within), self._rate == 1

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return everything as plain arrays, for the ledger."""
        arrays = {
            "texts": self._merge_copy_counts(),
            "counts": np.array([self.documents, self.equal_to_target, self._rate]),
        }
        arrays["warnings"] = np.array(sorted(self.warnings), str)
        return arrays | self.selected.rows().arrays("selected.") | self.pool.rows().arrays("pool.")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "ReportSamples":
        """Rebuild the samples from the result of `arrays`."""
        samples = cls(float(arrays["counts"][2]))
        samples.documents, samples.equal_to_target = map(int, arrays["counts"][:2])
        samples._add_copy_counts(arrays["texts"])
        samples.selected.add(RowSample.from_arrays("selected.", arrays))
        samples.pool.add(RowSample.from_arrays("pool.", arrays))
        samples.warnings.update(arrays["warnings"].tolist())
        return samples

    def _add_copy_counts(self, copy_counts: Floats) -> None:
        self._copy_counts.append(copy_counts)
        self._keys_held += copy_counts.shape[1]
        if self._keys_held > 4 * DIGESTS:
            self._merge_copy_counts()

    def _merge_copy_counts(self) -> Floats:
        """Sum the counts of equal keys, and lower the rate until at most DIGESTS keys are left."""
        keys, counts = np.concatenate(self._copy_counts, axis=1)
        distinct, inverse = np.unique(keys, return_inverse=True)
        if len(distinct) > DIGESTS:
            self._rate = min(self._rate, float(distinct[DIGESTS]))
        merged: Floats = np.stack([distinct, np.bincount(inverse, counts)])[:, distinct < self._rate]
        self._copy_counts = [merged]
        self._keys_held = merged.shape[1]
        return merged


def domains(selected: RowSample, pool: RowSample) -> list[dict[str, Any]]:
    """List each domain's share of the tokens. No domain has the name null, and the smallest are summed."""
    shares = []
    for sample in (pool, selected):
        tokens: Counter[str] = Counter()
        for row, count in enumerate(sample["tokens"].tolist() if len(sample) else ()):
            tokens[sample["domain"][row]] += count
        shares.append({name: count / max(tokens.total(), 1) for name, count in tokens.items()})
    before, after = shares
    names = sorted(before | after, key=lambda name: (-max(after.get(name, 0), before.get(name, 0)), name))
    shown = sorted(names[:_MAX_DOMAINS], key=lambda name: -after.get(name, 0))
    rows = [
        {"name": excerpt(n, _MAX_NAME_CHARS) or None, "pool": before.get(n, 0), "selected": after.get(n, 0)}
        for n in shown
    ]
    if rest := names[_MAX_DOMAINS:]:
        sums = [sum(side.get(name, 0) for name in rest) for side in shares]
        rows.append({"name": f"{len(rest):,} others", "other": True, "pool": sums[0], "selected": sums[1]})
    return rows


def lengths(selected: Integers, pool: Integers) -> dict[str, Any]:
    """Return histograms and quantiles of documents' numbers of tokens. There are two bins to a doubling."""
    both = np.maximum(np.concatenate([selected, pool]), 1)
    edges = 2 ** (np.arange(int(np.log2(both.min())) * 2, int(np.log2(both.max())) * 2 + 3) / 2)

    def summary(tokens: Integers) -> dict[str, Any]:
        low, median, high = np.quantile(tokens, [0.1, 0.5, 0.9]).tolist()
        shares = _shares(np.maximum(tokens, 1), edges)
        return {"mean": float(tokens.mean()), "p10": low, "median": median, "p90": high, "shares": shares}

    return {"edges": edges.tolist(), "pool": summary(pool), "selected": summary(selected)}


def scores(selected: Floats, pool: Floats, cutoff: float | None) -> dict[str, Any]:
    """Return histograms of documents' scores. The outer bins also hold what lies beyond them."""
    covered = [*np.quantile(pool, [0.01, 0.995]), *np.quantile(selected, [0.01, 0.98])]
    if cutoff is not None:
        covered.append(cutoff)
    margin = 0.03 * (max(covered) - min(covered)) or 1
    edges = np.linspace(min(covered) - margin, max(covered) + margin, _SCORE_BINS + 1)
    shares = {"pool": _shares(pool, edges), "selected": _shares(selected, edges)}
    return {"cutoff": cutoff, "edges": edges.tolist(), **shares}


def examples(selected: RowSample, rejected: RowSample, target: int, reasons: Sequence[str]) -> dict[str, Any]:
    """Return the best and the worst selected rows for a target, and rejected ones from best to worst.

    `reasons` names the drop reasons, whose codes count from 1.
    """

    def rows_at(sample: RowSample, ranks: Integers) -> list[dict[str, Any]]:
        entries = []
        row_scores = sample["log_weights"][:, target]
        for row in np.argsort(-row_scores, kind="stable")[np.unique(ranks)]:
            entry: dict[str, Any] = {
                "log_weight": float(row_scores[row]),
                "tokens": int(sample["tokens"][row]),
            }
            entry["text"] = excerpt(sample.texts[row])
            if "domain" in sample.columns:
                entry["domain"] = excerpt(sample["domain"][row], _MAX_NAME_CHARS) or None
            if drop_reason := sample["drop_reason"][row]:
                entry["left_out"] = reasons[drop_reason - 1]
            entries.append(entry)
        return entries

    top = np.arange(min(_EXAMPLES, (len(selected) + 1) // 2))
    bottom = np.arange(max(len(selected) - _EXAMPLES, len(top)), len(selected))
    spread = (np.linspace(0, 1, _EXAMPLES) ** 2 * (len(rejected) - 1)).astype(np.int64)
    return {
        "top": rows_at(selected, top),
        "margin": rows_at(selected, bottom),
        "rejected": rows_at(rejected, spread) if len(rejected) else [],
    }


def _shares(values: Floats | Integers, edges: Floats) -> list[float]:
    counts, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges)
    return [count / len(values) for count in counts.tolist()]
