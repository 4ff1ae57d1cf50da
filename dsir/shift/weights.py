"""Density ratios: checking, flattening and clipping them, and saying when they leave too few rows."""

import math
import warnings
from typing import Any

import numpy as np

from dsir.errors import DataError, UsageError
from dsir.options import positive_number
from dsir.robust.rules import capped_log_softmax
from dsir.shift.linear import same_length
from dsir.simd.jit import Floats

Clip = float | str | None


class DensityRatioWarning(UserWarning):
    """The ratios can be used, but a fit that is weighted by them deserves little trust."""


def checked(density_ratio: Any, rows: int) -> Floats:
    if density_ratio is None:
        return np.ones(rows)
    try:
        ratios = np.asarray(density_ratio, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"density_ratio must be numbers: {error}.") from None
    if ratios.shape[1:] not in ((), (1,)) or not ratios.ndim:
        raise DataError(f"density_ratio has the shape {ratios.shape}. Give one number for each row of X.")
    ratios = ratios.ravel()
    same_length("density_ratio", len(ratios), rows)
    for wrong, what, fix in (
        (np.isnan(ratios), "NaN", "Give each row a ratio, or drop those that have none."),
        (ratios < 0, "negative", "Give the ratios themselves, not their logarithms or a model's scores."),
        (np.isinf(ratios), "infinite", "Subtract the largest log-ratio from each before exponentiating."),
    ):
        if wrong.any():
            more = f" and {wrong.sum() - 1:,} more" * bool(wrong.sum() > 1)
            raise DataError(f"density_ratio is {what} in row {wrong.argmax():,}{more}. {fix}")
    if not ratios.any():
        raise DataError(
            "density_ratio is zero in every row, which leaves nothing to fit. If it is the exponential of "
            "log-ratios, subtract the largest of them first."
        )
    return ratios


def flattened(ratios: Floats, flattening: float) -> Floats:
    """Each row's share of the weight."""
    weights = (ratios / ratios.max()) ** flattening
    shares: Floats = weights / weights.sum()
    return shares


def effective_size(weights: Floats) -> float:
    """Kish's: so many rows of equal weight would give a mean that is as precise."""
    return float(weights.sum() ** 2 / (weights @ weights))


def warn_if_few(weights: Floats, fix: str) -> None:
    rows, size = len(weights), effective_size(weights)
    if size < max(rows / 10, min(rows / 4, 20)):
        warnings.warn(
            f"Few rows carry the weight: the effective sample size is {size:,.1f} of {rows:,}. {fix}",
            DensityRatioWarning,
            stacklevel=3,
        )


def checked_clip(clip: Clip) -> Clip:
    if clip in (None, "auto") or positive_number("clip", clip) >= 1:
        return clip
    raise UsageError(f"clip must be 1 or more, not {clip!r}: it is a multiple of the mean ratio.")


def clipped(log_ratios: Floats, clip: Clip) -> Floats:
    """Ratios with a mean of 1, and none above `clip`. The others keep their proportions."""
    rows = len(log_ratios)
    most = math.sqrt(rows) if clip == "auto" else float(clip or rows)
    return rows * np.exp(capped_log_softmax(log_ratios, np.full(rows, most / rows)))
