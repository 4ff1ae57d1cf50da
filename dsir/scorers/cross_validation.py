"""Fitting a `LabelsScorer`: ridge regression, with the penalty that does best on held-out texts.

Classes are fitted as the labels 0 and 1, which ranks web pages as well as logistic regression does in less
time. A logistic curve through the held-out predictions then turns them into probabilities (Platt 1999).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.features.ngrams import Features
from dsir.scorers import validation
from dsir.scorers.damped import WINDOW, DampedSizes
from dsir.scorers.labels import LabelsScorer, penalised, penalties_of
from dsir.scorers.match import usual_novelty
from dsir.scorers.regression import Ridge, SparseMatrix, SparseRows, fit_logistic, sigmoid
from dsir.scorers.validation import Validation
from dsir.simd.jit import Floats, Integers

FOLDS = 5
ENOUGH_HELD_OUT = 20_000  # texts; no further fold is held out once there are this many
_PENALTIES = [3.0**power for power in range(4, -5, -1)]  # a text's vector has a squared norm of about 1 to 5
_LEAST_GAIN = 0.001  # in held-out loss, for which a penalty under 1 is lowered further
_FOLD_TOLERANCE = 1e-4
_MAX_GROUP_SHARE = 0.05  # of the texts; a larger group shares boilerplate, and is not kept in one fold
_LEAST_SLOPE = 1e-3  # in log-odds for each standard deviation; with no slope, all scores would be equal


class LabelledTexts(NamedTuple):
    """Different texts, in a random order that depends on the texts alone."""

    matrix: SparseMatrix  # of their vectors
    labels: Floats
    groups: Integers  # near copies are likely to have the same number
    sizes: DampedSizes


class _Choice(NamedTuple):
    """A penalty, and how it does on the held-out texts."""

    penalty: float
    loss: float
    predictions: Floats  # of every text; 0 for those that are not held out
    coefficients: Floats  # the mean of the folds'


def fit_scorer(features: Features, texts: LabelledTexts, is_classes: bool) -> tuple[LabelsScorer, Validation]:
    """Return the scorer that is fitted to all the texts, and the held-out scores of its cross-validation."""
    rarities = _rarities(texts)
    matrix = replace(texts.matrix, column_scales=rarities)
    unit = float(np.abs(texts.labels).max())  # so that no square overflows
    labels = texts.labels / unit
    folds = _folds(texts)
    held_out_folds = min(FOLDS, math.ceil(FOLDS * ENOUGH_HELD_OUT / len(labels)))
    is_held_out = folds < held_out_folds
    choice = _choose_penalty(matrix, labels, folds, held_out_folds)
    model = Ridge(matrix, labels, np.ones(len(labels)), choice.coefficients).solve(choice.penalty)

    baseline = float(labels.mean())
    usual = usual_novelty(features, [float(np.median(texts.sizes.novelty[labels >= baseline]))])[0]
    predictions = penalised(choice.predictions, baseline, penalties_of(texts.sizes.novelty, usual))
    predictions = predictions[is_held_out]
    slope, shift = _calibration(predictions, labels[is_held_out]) if is_classes else (unit, 0.0)
    scorer = LabelsScorer(
        features=features,
        table=slope * model.coefficients * rarities,
        intercept=slope * model.intercept + shift,
        baseline=slope * baseline + shift,
        usual_novelty=usual,
        is_probability=is_classes,
    )
    scores = slope * predictions + shift
    if is_classes:
        scores = sigmoid(scores)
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
    """Return a scale for each bucket: the square root of its inverse frequency in windows, as in tf-idf."""
    buckets = len(texts.matrix.column_scales)
    windows_with = np.zeros(buckets, np.int64)
    for k in range(texts.matrix.block_count):
        windows_with += np.bincount(texts.matrix.block(k).columns, minlength=buckets)
    windows = np.ceil(texts.sizes.tokens / WINDOW).sum()
    rarities: Floats = np.sqrt(np.log1p((windows + 1) / (windows_with + 1)))
    return rarities


def _folds(texts: LabelledTexts) -> Integers:
    """Return each text's fold. A group stays together, and each fold gets its share of each label."""
    _, groups, sizes = np.unique(texts.groups, return_inverse=True, return_counts=True)
    is_split = sizes[groups] > max(_MAX_GROUP_SHARE * len(groups), 2)
    groups[is_split] = len(sizes) + np.flatnonzero(is_split)
    _, first_texts, groups = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((first_texts, -texts.labels[first_texts]))
    return np.argsort(order)[groups] % FOLDS


def _choose_penalty(matrix: SparseMatrix, labels: Floats, folds: Integers, held_out_folds: int) -> _Choice:
    """Lower the penalty step by step, for as long as that lowers the squared error on held-out texts."""
    masks = [folds == fold for fold in range(held_out_folds)]
    ridges = [Ridge(matrix, labels, np.where(mask, 0.0, 1.0)) for mask in masks]
    held_out = [replace(matrix, row_scales=matrix.row_scales * mask) for mask in masks]

    def tried(penalty: float) -> _Choice:
        models = [ridge.solve(penalty, _FOLD_TOLERANCE) for ridge in ridges]
        predictions = np.zeros(len(labels))
        for model, rows, mask in zip(models, held_out, masks, strict=True):
            predictions[mask] = model.predict(rows)[mask]
        loss = float(((predictions - labels)[folds < held_out_folds] ** 2).mean())
        return _Choice(penalty, loss, predictions, np.mean([model.coefficients for model in models], axis=0))

    best = tried(_PENALTIES[0])
    for penalty in _PENALTIES[1:]:
        choice = tried(penalty)
        least_gain = _LEAST_GAIN if penalty < 1 else 0
        if choice.loss >= (1 - least_gain) * best.loss:
            break
        best = choice
    return best


def _calibration(predictions: Floats, labels: Floats) -> tuple[float, float]:
    """Return the slope and the shift that turn predictions into the log-odds of the label 1."""
    ones = labels.sum()
    zeros = len(labels) - ones
    # Labels short of 0 and 1 keep the slope finite if the classes do not overlap.
    softened = np.where(labels == 1, (ones + 1) / (ones + 2), 1 / (zeros + 2))
    mean = float(predictions.mean())
    spread = max(float(predictions.std()), 1e-9)
    column = SparseRows(np.arange(len(labels) + 1), np.zeros(len(labels), np.uint32), predictions - mean)
    curve = fit_logistic(SparseMatrix.of(column, 1), softened, penalty=0.01 * spread**2)
    slope = max(float(curve.coefficients[0]), _LEAST_SLOPE / spread)
    return slope, curve.intercept - slope * mean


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
