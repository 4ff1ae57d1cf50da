"""Density ratios for texts, from the n-gram counts of a dsir model."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dsir.errors import DataError, plain_os_errors
from dsir.options import positive_number
from dsir.shift import weights
from dsir.simd.jit import Floats, Integers

_NOTHING = 1000.0  # nats, whose exponential no float holds


def text_density_ratio(
    model: Any, texts: Iterable[Any], *, clip: weights.Clip = "auto", temperature: float = 1.0
) -> Floats:
    """The target's density over the pool's at each text, with a mean of 1.

    `model` is a `dsir.Model` or its path, of either method, and `texts` are as for `Model.score`. N-grams
    are taken to be independent, which overstates the ratio; a `temperature` above 1 divides its logarithm.
    No ratio is above `clip`: "auto" is the root of the number of texts.
    """
    # Users of the estimators alone need not wait for these.
    from dsir.io import in_memory
    from dsir.pipeline.config import ModelFile

    weights.check_clip(clip)
    temperature = positive_number("temperature", temperature)
    with plain_os_errors():
        loaded = ModelFile.load(model, {}, "The model").model
    tables = np.array([_log_ratios(counts, loaded.pool_counts) for counts in loaded.target_counts])
    # `match` counted fresh n-grams alone, so those are what its counts can judge.
    fresh = loaded.scorer.counts_fresh_ngrams
    walks = [loaded.features.extract(batch, fresh=fresh, tables=tables) for batch in in_memory.column(texts)]
    if not any(walk.tokens.any() for walk in walks):
        raise DataError("There are no texts, or all are empty. Give the rows that are to be weighted.")
    logs = np.concatenate([walk.sums for walk in walks], axis=1) / temperature
    # An empty sum is 0, which is more than most texts have.
    logs[:, np.concatenate([walk.tokens for walk in walks]) == 0] = logs.min() - _NOTHING
    # Each target is scaled alone, or the most distinctive would take all the weight whatever its share.
    each = [weights.clipped_ratios(its, clip) for its in logs]
    ratios: Floats = np.average(each, axis=0, weights=[target.share for target in loaded.targets])
    weights.warn_if_concentrated(
        ratios, "Lower clip or raise temperature, or select the rows with dsir.select."
    )
    return ratios


def _log_ratios(target: Integers, pool: Integers) -> Floats:
    """Witten-Bell smoothing towards the pool: the more kinds a target has shown, the more it has yet to."""
    expected, new = (pool + 0.5) / (pool + 0.5).sum(), np.count_nonzero(target)
    table: Floats = np.log((target / expected + new) / (target.sum() + new))
    return table
