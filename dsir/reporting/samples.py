"""The samples that a pass gathers for the report, and their summaries: shares, lengths, scores, examples."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.hashing import digests, indices_in
from dsir.reporting.text import counted, excerpt
from dsir.reporting.urls import host_of
from dsir.sampling import Reservoir, RowSample
from dsir.simd.jit import Floats, Integers

SAMPLE_BYTES = 16 << 20
UNKNOWN_ROW = -1  # in the column `row`, for a row of a file that was read only in parts
_MAX_DOMAINS = 20
_HOSTS = 10  # the largest of each sample are listed
_MAX_NAME_CHARS = 80
_SCORE_BINS = 48
_MAX_SCORE = 1e100  # that is plotted; a column may have the largest float for a missing value
_EXAMPLES = 5


class ReportSamples:
    """Samples of the selection and of the pool, and counts over all of the selection.

    Parts add up to the same in any order, and stay small. `key` is the limit of `selected`.
    """

    def __init__(self, key: float = 1.0) -> None:
        self.selected = Reservoir(SAMPLE_BYTES)
        self.selected.limit = key
        self.pool = Reservoir(SAMPLE_BYTES)
        self.documents = 0
        self.equal_to_target = 0
        self.warnings: set[str] = set()  # that the tasks raised

    @property
    def limits(self) -> dict[str, float]:
        """The constructor's arguments for a further part, so that it gathers nothing that cannot count."""
        return {"key": float(self.selected.limit)}

    def count(self, selected: Batch, target_digests: Integers) -> Integers:
        """Count selected texts, and those that equal a target text. Returns their digests."""
        text_digests = digests(selected)
        self.documents += len(selected)
        self.equal_to_target += len(indices_in(target_digests, text_digests[:, 0]))
        return text_digests

    def add(self, other: "ReportSamples") -> None:
        """Merge another part into this one."""
        self.selected.add(other.selected.rows())
        self.pool.add(other.pool.rows())
        self.warnings |= other.warnings
        self.documents += other.documents
        self.equal_to_target += other.equal_to_target

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return everything as plain arrays, for the ledger."""
        arrays = {
            "counts": np.array([self.documents, self.equal_to_target]),
        }
        arrays["warnings"] = np.array(sorted(self.warnings), str)
        return arrays | self.selected.rows().arrays("selected.") | self.pool.rows().arrays("pool.")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "ReportSamples":
        """Rebuild the samples from the result of `arrays`."""
        samples = cls()
        samples.documents, samples.equal_to_target = arrays["counts"].tolist()
        samples.selected.add(RowSample.from_arrays("selected.", arrays))
        samples.pool.add(RowSample.from_arrays("pool.", arrays))
        samples.warnings.update(arrays["warnings"].tolist())
        return samples


class _GroupShares:
    """The shares of named groups of rows, such as domains, in both samples' tokens and documents."""

    def __init__(
        self, selected: RowSample, pool: RowSample, names_of: Callable[[RowSample], list[str]]
    ) -> None:
        self._counts: dict[str, Counter[str]] = {}
        for side, sample in (("pool", pool), ("selected", selected)):
            names = names_of(sample)
            self._counts[side] = Counter()
            self._counts[f"{side}_documents"] = Counter(names)
            for name, tokens in zip(names, sample["tokens"].tolist(), strict=True):
                self._counts[side][name] += tokens
        self._totals = {key: max(counts.total(), 1) for key, counts in self._counts.items()}
        self.names = sorted({*self._counts["pool"], *self._counts["selected"]})

    def share(self, key: str, name: str) -> float:
        """Return a group's share of the tokens in the `pool` or in the `selected`."""
        return self._counts[key][name] / self._totals[key]

    def rows(self, shown: Sequence[str]) -> list[dict[str, Any]]:
        """List the `shown` groups, the most selected first, and then the sum of the others."""
        ranked = sorted(shown, key=lambda name: (-self.share("selected", name), -self.share("pool", name)))
        rows = [{"name": excerpt(name, _MAX_NAME_CHARS) or None, **self._sums([name])} for name in ranked]
        if rest := set(self.names).difference(shown):
            rows.append({"name": counted(len(rest), "other"), "other": True, **self._sums(rest)})
        return rows

    def _sums(self, names: Collection[str]) -> dict[str, float]:
        return {
            key: sum(counts[name] for name in names) / self._totals[key]
            for key, counts in self._counts.items()
        }


def domains(selected: RowSample, pool: RowSample) -> list[dict[str, Any]]:
    """List the largest domains' shares. Rows without a domain have the name null."""
    groups = _GroupShares(selected, pool, lambda sample: _strings(sample["domain"]))
    names = sorted(groups.names, key=lambda n: -max(groups.share("selected", n), groups.share("pool", n)))
    return groups.rows(names[:_MAX_DOMAINS])


def hosts(selected: RowSample, pool: RowSample) -> list[dict[str, Any]]:
    """List the shares of the largest URL hosts of each sample, or nothing if no row has a URL.

    Rows without a URL have the name null.
    """
    if not any(sample["url"].sizes.any() for sample in (selected, pool)):
        return []
    groups = _GroupShares(selected, pool, lambda sample: list(map(host_of, _strings(sample["url"]))))
    shown = {""}.intersection(groups.names)
    for side in ("selected", "pool"):
        present = [name for name in groups.names if name and groups.share(side, name)]
        shown.update(heapq.nlargest(_HOSTS, present, key=partial(groups.share, side)))
    return groups.rows(sorted(shown))


def _strings(batch: Batch) -> list[str]:
    return [batch[row] for row in range(len(batch))]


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
    pool, selected = (np.clip(values, -_MAX_SCORE, _MAX_SCORE) for values in (pool, selected))
    covered = [*np.quantile(pool, [0.01, 0.995]), *np.quantile(selected, [0.01, 0.98])]
    if cutoff is not None:
        covered.append(np.clip(cutoff, -_MAX_SCORE, _MAX_SCORE))
    # The bins of nearly equal scores must still have different edges.
    margin = max(0.03 * (max(covered) - min(covered)) or 1, 1e-9 * abs(covered[0]))
    edges = np.linspace(min(covered) - margin, max(covered) + margin, _SCORE_BINS + 1)
    shares = {"pool": _shares(pool, edges), "selected": _shares(selected, edges)}
    return {"cutoff": cutoff, "edges": edges.tolist(), **shares}


@dataclass(frozen=True)
class Examples:
    """Chooses the rows to show. `sources` are the paths that the column `file` counts in."""

    sources: Sequence[str]
    reasons: Sequence[str]  # the names of the drop reasons, whose codes count from 1

    def of(
        self, selected: RowSample, rejected: RowSample, target: int, cutoff: float | None
    ) -> dict[str, Any]:
        """Return a target's best selected rows, those at the margin, and rejected ones from best to worst.

        The margin is the selected rows whose scores are nearest to `cutoff`, or the lowest if it is None.
        """
        row_scores = selected["log_weights"][:, target]
        ranked = np.argsort(-row_scores, kind="stable")
        top, others = np.split(ranked, [min(_EXAMPLES, (len(selected) + 1) // 2)])
        distances = np.abs(row_scores[others] - (row_scores.min() if cutoff is None else cutoff))
        margin = others[np.sort(np.argsort(distances, kind="stable")[:_EXAMPLES])]
        spread = np.argsort(-rejected["log_weights"][:, target], kind="stable")
        if len(spread):
            spread = spread[np.unique((np.linspace(0, 1, _EXAMPLES) ** 2 * (len(spread) - 1)).astype(int))]
        return {
            "top": [self._entry(selected, row, target) for row in top],
            "margin": [self._entry(selected, row, target) for row in margin],
            "rejected": [self._entry(rejected, row, target) for row in spread],
        }

    def _entry(self, sample: RowSample, at: int, target: int) -> dict[str, Any]:
        row = int(sample["row"][at])
        entry: dict[str, Any] = {
            "log_weight": float(sample["log_weights"][at, target]),
            "tokens": int(sample["tokens"][at]),
            "text": excerpt(sample.texts[at]),
            "source": self.sources[sample["file"][at]],
            "row": None if row == UNKNOWN_ROW else row,
        }
        entry |= {name: int(sample[name][at]) for name in ("start", "end") if name in sample.columns}
        if url := sample["url"][at]:
            entry["url"] = url
        if "domain" in sample.columns:
            entry["domain"] = excerpt(sample["domain"][at], _MAX_NAME_CHARS) or None
        if drop_reason := sample["drop_reason"][at]:
            entry["left_out"] = self.reasons[drop_reason - 1]
        return entry


def _shares(values: Floats | Integers, edges: Floats) -> list[float]:
    counts, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges)
    return [count / len(values) for count in counts.tolist()]
