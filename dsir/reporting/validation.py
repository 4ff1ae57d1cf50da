"""The report's figures about a model that was fitted to labels, from its scores of held-out texts."""

import math
from typing import Any, Protocol

import numpy as np

from dsir.simd.jit import Floats

_Z = 1.96  # for 95% intervals
_Z_OF_CHANCE = 2.33  # labels that have nothing to do with the texts pass this once in 100 times
# Where the bins of the calibration plot end, as shares of the texts. Selections come from the top.
_BIN_ENDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.995)
_MIN_BIN_TEXTS = 10


class HeldOutScores(Protocol):
    """The fields of `dsir.scorers.validation.Validation`, which this package may not import."""

    @property
    def predictions(self) -> Floats: ...
    @property
    def labels(self) -> Floats: ...
    @property
    def weights(self) -> Floats: ...
    @property
    def is_classes(self) -> bool: ...
    @property
    def texts(self) -> int: ...
    @property
    def regularisation(self) -> float: ...


def figures(validation: HeldOutScores, cutoff: float | None) -> dict[str, Any]:
    """Return the figures for report.json and validation.html. `cutoff` is the least score that a run took."""
    scores = validation.predictions
    labels = validation.labels
    weights = validation.weights
    spearman = rank_correlation(scores, labels, weights)
    warning = None
    if rank_correlation(scores, labels, np.ones(len(labels))) * math.sqrt(len(labels) - 1) < _Z_OF_CHANCE:
        warning = (
            "The model predicts held-out labels no better than chance could (Spearman's correlation is "
            f"{spearman:.2f}, on {len(labels):,} texts). Check that the labels belong to their texts, or "
            "add more."
        )
    return {
        "kind": "classes" if validation.is_classes else "numbers",
        "texts": validation.texts,
        "held_out": len(labels),
        "regularisation": validation.regularisation,
        "spearman": spearman,
        "auc": _auc(scores, labels, weights) if validation.is_classes else None,
        "mean_label": _mean(labels, weights),
        "calibration": _calibration(validation),
        "cutoff": None if cutoff is None else _at_cutoff(validation, float(cutoff)),
        "warning": warning,
    }


def _at_cutoff(validation: HeldOutScores, cutoff: float) -> dict[str, Any]:
    """A text is good if it is of the wanted class, or if its numeric label is at least the cut-off."""
    is_good = (validation.labels >= (1 if validation.is_classes else cutoff)).astype(np.float64)
    is_above = validation.predictions >= cutoff
    weights = validation.weights[is_above]
    result: dict[str, Any] = {
        "score": cutoff,
        "texts": len(weights),
        "base_rate": _mean(is_good, validation.weights),
        "precision": None,
        "interval": None,
        "mean_label": None,
    }
    if len(weights):
        result["precision"] = _mean(is_good[is_above], weights)
        result["interval"] = _wilson_interval(result["precision"], _effective_count(weights))
        result["mean_label"] = _mean(validation.labels[is_above], weights)
    return result


def _calibration(validation: HeldOutScores) -> list[dict[str, Any]]:
    """Return the mean score and the mean label of texts in bins of rising score."""
    order = np.argsort(validation.predictions, kind="stable")
    shares = np.cumsum(validation.weights[order]) / validation.weights.sum()
    starts = [0]
    for end in np.searchsorted(shares, _BIN_ENDS, "right").tolist():
        if starts[-1] + _MIN_BIN_TEXTS <= end <= len(order) - _MIN_BIN_TEXTS:
            starts.append(end)
    bins = []
    for rows in np.split(order, starts[1:]):
        weights = validation.weights[rows]
        labels = validation.labels[rows]
        label = _mean(labels, weights)
        count = _effective_count(weights)
        if validation.is_classes:
            interval = _wilson_interval(label, count)
        else:
            spread = math.hypot(*(labels - label) * np.sqrt(weights / weights.sum()))  # this cannot overflow
            error = _Z * spread / math.sqrt(max(count - 1, 1))
            interval = [label - error, label + error]
        score = _mean(validation.predictions[rows], weights)
        bins.append({"texts": len(rows), "score": score, "label": label, "interval": interval})
    return bins


def _ranks(values: Floats, weights: Floats) -> Floats:
    """Return the weight of the values below each one, plus half the weight of those that equal it."""
    levels = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(levels, weights)
    ranks: Floats = (np.cumsum(totals) - totals / 2)[levels]
    return ranks


def rank_correlation(scores: Floats, labels: Floats, weights: Floats) -> float:
    """Return Spearman's correlation of weighted pairs, or 0 if either side has one value only."""
    x, y = (_ranks(values, weights) / weights.sum() - 0.5 for values in (scores, labels))
    spread = math.sqrt(_mean(x * x, weights) * _mean(y * y, weights))
    return _mean(x * y, weights) / spread if spread > 1e-12 else 0.0


def _auc(scores: Floats, labels: Floats, weights: Floats) -> float:
    """Return the chance that a wanted text scores above another, from the rank sum of the wanted ones."""
    is_wanted = labels == 1
    wanted = float(weights[is_wanted].sum())
    others = float(weights[~is_wanted].sum())
    if not (wanted and others):
        return 0.5
    return (_mean(_ranks(scores, weights)[is_wanted], weights[is_wanted]) - wanted / 2) / others


def _wilson_interval(share: float, count: float) -> list[float]:
    added = _Z**2 / count
    middle = (share + added / 2) / (1 + added)
    error = math.sqrt(added * share * (1 - share) + added**2 / 4) / (1 + added)
    return [max(middle - error, 0.0), min(middle + error, 1.0)]


def _effective_count(weights: Floats) -> float:
    """Return the number of equally weighted texts whose mean would be as precise."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _mean(values: Floats, weights: Floats) -> float:
    return float(np.average(values, weights=weights))
