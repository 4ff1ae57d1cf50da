"""Density ratios for texts, from the n-gram counts of a dsir model."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from dsir.errors import DataError, UsageError, plain_os_errors
from dsir.options import positive_number
from dsir.shift import weights
from dsir.simd.jit import Floats, Integers

_EMPTY_TEXT_PENALTY = 1000.0  # nats, which is enough for the ratio to underflow to 0


def text_density_ratio(
    model: Any, texts: Iterable[Any], *, clip: weights.Clip = "auto", temperature: float = 1.0
) -> Floats:
    """Estimate the target's density over the pool's, at each text.

    Args:
        model: A `dsir.Model` or its path, of either method.
        texts: The texts, in any form that `Model.score` takes.
        clip: The highest ratio allowed. "auto" is the square root of the number of texts; None is no limit.
        temperature: Divides the log-ratios, which are overstated because n-grams are taken as independent.

    Returns:
        A ratio for each text, scaled to a mean of 1.
    """
    # Imported here, so that users of the estimators alone need not wait for them.
    from dsir.io import in_memory
    from dsir.pipeline.model_file import ModelFile

    weights.check_clip(clip)
    temperature = positive_number("temperature", temperature)
    with plain_os_errors():
        fitted = ModelFile.load(model, {}, "The model").model
    if fitted.is_quality:
        raise UsageError(
            f"The model {os.fspath(model)} has a quality signal, which gives no density ratio. Fit one to a "
            "target alone."
        )
    tables = np.array([_log_ratios(counts, fitted.pool_counts) for counts in fitted.target_counts])
    # If the scorer counted only fresh n-grams, its counts can judge only those.
    fresh = fitted.scorer.counts_fresh_ngrams
    batches = [
        fitted.features.extract(batch, fresh=fresh, tables=tables)
        for batch in in_memory.column_batches(texts)
    ]
    if not any(batch.tokens.any() for batch in batches):
        raise DataError("There are no texts, or all are empty. Give the rows that are to be weighted.")
    log_ratios = np.concatenate([batch.sums for batch in batches], axis=1) / temperature
    # An empty text's sum is 0, which is higher than most texts' sums.
    is_empty = np.concatenate([batch.tokens for batch in batches]) == 0
    log_ratios[:, is_empty] = log_ratios.min() - _EMPTY_TEXT_PENALTY
    # Each target is scaled alone, or the most distinctive would take all the weight whatever its share.
    by_target = [weights.clipped_ratios(row, clip) for row in log_ratios]
    ratios: Floats = np.average(by_target, axis=0, weights=[target.share for target in fitted.targets])
    fix = "Lower clip or raise temperature, or select the rows with dsir.select."
    weights.warn_if_concentrated(ratios, fix)
    return ratios


def _log_ratios(target: Integers, pool: Integers) -> Floats:
    """Return log(target / pool) by bucket, with the target smoothed towards the pool by Witten-Bell."""
    pool_probabilities = (pool + 0.5) / (pool + 0.5).sum()
    filled = np.count_nonzero(target)
    table: Floats = np.log((target / pool_probabilities + filled) / (target.sum() + filled))
    return table
