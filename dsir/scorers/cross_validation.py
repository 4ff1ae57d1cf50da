"""Fitting a `LabelsScorer`: ridge regression, with the penalty that does best on held-out texts.

Classes are fitted as the labels 0 and 1, which ranks web pages as well as logistic regression does, in less
time. The held-out predictions then calibrate the scores, which changes no text's rank.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.features.ngrams import Features
from dsir.reporting.validation import rank_correlation
from dsir.scorers import validation
from dsir.scorers.calibration import bent_line, logistic_curve
from dsir.scorers.damped import WINDOW, DampedSizes
from dsir.scorers.labels import LabelsScorer
from dsir.scorers.match import usual_novelty
from dsir.scorers.regression import LinearFit, Ridge, SparseMatrix
from dsir.scorers.validation import Validation
from dsir.simd.jit import Floats, Integers

FOLDS = 5
ENOUGH_HELD_OUT = 20_000  # texts; no further fold is held out once there are this many
_PENALTIES = [2.0**power for power in range(5, -7, -1)]  # a text's vector has a squared norm of about 1 to 5
_LOSS_MARGIN = 0.001  # held-out losses that differ by less than this share count as alike
_RARE_SHARE = 1 / 3  # of the texts; with a smaller class, weights that balance the classes are tried too
_FOLD_TOLERANCE = 1e-4
_MAX_GROUP_SHARE = 0.05  # of the texts; a larger group shares boilerplate, and is not kept in one fold
_REUSE_OF_PROSE = 0.08  # over 99% of web pages have more
_KEPT_CORRELATION = 0.8  # a low intercept must keep this much of the held-out rank correlation


class LabelledTexts(NamedTuple):
    """Different texts, in a random order that depends on the texts alone."""

    matrix: SparseMatrix  # of their vectors
    labels: Floats
    groups: Integers  # near copies are likely to have the same number
    sizes: DampedSizes


class _Choice(NamedTuple):
    """The settings of a ridge regression, and how they do on the held-out texts."""

    penalty: float
    weights: Floats  # of the texts
    fixed_intercept: float | None
    loss: float
    predictions: Floats  # of every text; 0 for those that are not held out
    model: LinearFit  # the mean of the folds'


def fit_scorer(features: Features, texts: LabelledTexts, is_classes: bool) -> tuple[LabelsScorer, Validation]:
    """Return the scorer that is fitted to all the texts, and the held-out scores of its cross-validation."""
    rarities = _rarities(texts)
    matrix = replace(texts.matrix, column_scales=rarities)
    unit = float(np.abs(texts.labels).max())  # so that no square overflows
    labels = texts.labels / unit
    folds = _folds(texts)
    held_out_folds = min(FOLDS, math.ceil(FOLDS * ENOUGH_HELD_OUT / len(labels)))
    search = _Search(matrix, labels, is_classes, [folds == fold for fold in range(held_out_folds)])
    is_held_out = search.is_held_out
    is_high = labels >= min(labels.mean(), labels.max())
    baseline = float(labels[labels <= max(labels.mean(), labels.min())].mean())
    choice = search.best(baseline)
    ridge = Ridge(matrix, labels, choice.weights, choice.model.coefficients, choice.fixed_intercept)
    model = ridge.solve(choice.penalty)

    calibrate = logistic_curve if is_classes else bent_line
    slope, shift, knee, top_slope = calibrate(choice.predictions[is_held_out], labels[is_held_out])
    # Wanted texts that are logs or lists set lower limits than prose does.
    novelty = usual_novelty(features, [float(np.median(texts.sizes.novelty[is_high]))])[0]
    reuse = min(_REUSE_OF_PROSE, 0.6 * float(np.median(texts.sizes.reuse[is_high])))
    scorer = LabelsScorer(
        features=features,
        table=unit * slope * model.coefficients * rarities,
        intercept=unit * (slope * model.intercept + shift),
        baseline=unit * (slope * baseline + shift),
        usual_novelty=novelty,
        usual_reuse=reuse,
        knee=unit * knee,
        top_slope=top_slope,
        is_probability=is_classes,
    )
    scores = scorer.scores_of(unit * (slope * choice.predictions + shift), texts.sizes)[is_held_out]
    held_out_labels = texts.labels[is_held_out]
    kept, weights = _bounded_sample(held_out_labels, is_classes)
    return scorer, Validation(
        predictions=scores[kept],
        labels=held_out_labels[kept],
        weights=weights[kept],
        is_classes=is_classes,
        texts=len(labels),
        folds=held_out_folds,
        regularisation=choice.penalty,
    )


def _rarities(texts: LabelledTexts) -> Floats:
    """Return a scale for each bucket, which is larger for a rare one, as in tf-idf."""
    buckets = len(texts.matrix.column_scales)
    entries = np.zeros(buckets, np.int64)
    for k in range(texts.matrix.block_count):
        entries += np.bincount(texts.matrix.block(k).columns, minlength=buckets)
    windows = np.ceil(texts.sizes.tokens / WINDOW).sum()
    rarities: Floats = np.sqrt(np.log1p((windows + 1) / (entries + 1)))
    return rarities


def _folds(texts: LabelledTexts) -> Integers:
    """Return each text's fold. A group stays together, and each fold gets its share of each label."""
    _, groups, sizes = np.unique(texts.groups, return_inverse=True, return_counts=True)
    is_split = sizes[groups] > max(_MAX_GROUP_SHARE * len(groups), 2)
    groups[is_split] = len(sizes) + np.flatnonzero(is_split)
    _, first_texts, groups = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((first_texts, -texts.labels[first_texts]))
    return np.argsort(order)[groups] % FOLDS


@dataclass(frozen=True)
class _Search:
    """Tries the settings of a ridge regression on held-out folds."""

    matrix: SparseMatrix
    labels: Floats
    is_classes: bool
    folds: list[NDArray[np.bool_]]  # the texts of each fold that is held out

    @property
    def is_held_out(self) -> NDArray[np.bool_]:
        is_in_a_fold: NDArray[np.bool_] = np.logical_or.reduce(self.folds)
        return is_in_a_fold

    def best(self, baseline: float) -> _Choice:
        """Choose the texts' weights, the penalty, and whether to hold the intercept down to the baseline.

        A text that the model knows nothing of, as in another language, scores about the intercept. That comes
        out high if the wanted texts are the shorter ones. It stays so only if the fit depends on it.
        """
        choices = [self._best_penalty(weights, None) for weights in self._weightings()]
        free = min(choices, key=lambda choice: choice.loss)
        rows = np.flatnonzero(self.is_held_out)
        labels = self.labels[rows]
        low_rows = rows[labels <= max(self.labels.mean(), labels.min())]
        if free.model.intercept <= max(baseline, np.quantile(free.predictions[low_rows], 0.75)):
            return free
        fixed = self._best_penalty(np.ones(len(self.labels)), baseline)

        def correlation(choice: _Choice) -> float:
            return rank_correlation(choice.predictions[rows], labels, np.ones(len(rows)))

        return fixed if correlation(fixed) >= _KEPT_CORRELATION * correlation(free) else free

    def _weightings(self) -> list[Floats]:
        """Return equal weights, and for a rare class balanced ones too, unless the input is large."""
        equal = np.ones(len(self.labels))
        share = self.labels.mean()
        if not self.is_classes or min(share, 1 - share) > _RARE_SHARE or len(self.folds) < FOLDS:
            return [equal]
        return [equal, 0.5 / np.where(self.labels == 1, share, 1 - share)]

    def _best_penalty(self, weights: Floats, intercept: float | None) -> _Choice:
        """Lower the penalty step by step, until the held-out loss rises or has settled."""
        ridges = [
            Ridge(self.matrix, self.labels, weights * ~fold, intercept=intercept) for fold in self.folds
        ]

        def tried(penalty: float) -> _Choice:
            models = [ridge.solve(penalty, _FOLD_TOLERANCE) for ridge in ridges]
            predictions = np.zeros(len(self.labels))
            for model, fold in zip(models, self.folds, strict=True):
                only_fold = replace(self.matrix, row_scales=self.matrix.row_scales * fold)
                predictions[fold] = model.predict(only_fold)[fold]
            coefficients = np.mean([model.coefficients for model in models], axis=0)
            mean = LinearFit(coefficients, float(np.mean([model.intercept for model in models])))
            return _Choice(penalty, weights, intercept, self._loss(predictions), predictions, mean)

        best = tried(_PENALTIES[0])
        for penalty in _PENALTIES[1:]:
            choice = tried(penalty)
            gain = best.loss - choice.loss
            if gain > 0:
                best = choice
            if gain < -_LOSS_MARGIN * best.loss or (penalty < 1 and gain < _LOSS_MARGIN * best.loss):
                break
        return best

    def _loss(self, predictions: Floats) -> float:
        """Return the mean squared error, or for classes the log-loss, of calibrated held-out predictions."""
        labels = self.labels[self.is_held_out]
        predictions = predictions[self.is_held_out]
        if not self.is_classes:
            return float(((bent_line(predictions, labels).apply(predictions) - labels) ** 2).mean())
        log_odds = logistic_curve(predictions, labels).apply(predictions)
        return float((np.logaddexp(0, log_odds) - labels * log_odds).mean())


def _bounded_sample(labels: Floats, is_classes: bool) -> tuple[NDArray[np.bool_], Floats]:
    """Return which held-out texts to keep, and how many each stands for. A rare class is kept whole."""
    strata = [labels == 0, labels == 1] if is_classes else [np.ones(len(labels), bool)]
    kept = np.zeros(len(labels), bool)
    weights = np.ones(len(labels))
    room = validation.MAX_ROWS
    for done, rows in enumerate(sorted(map(np.flatnonzero, strata), key=len)):
        taken = rows[: room // (len(strata) - done)]
        kept[taken] = True
        weights[taken] = len(rows) / max(len(taken), 1)
        room -= len(taken)
    return kept, weights
