"""Checking, flattening and clipping density ratios, and warning when a few rows carry all the weight."""

import math
import warnings
from typing import Any

import numpy as np

from dsir.errors import DataError, UsageError
from dsir.options import positive_number
from dsir.robust.rules import capped_log_softmax
from dsir.shift.linear import check_length
from dsir.simd.jit import Floats

Clip = float | str | None  # the highest ratio, "auto" for the square root of the rows, or None for no limit


class DensityRatioWarning(UserWarning):
    """The ratios can be used, but a fit that is weighted by them deserves little trust."""


def checked_ratios(density_ratio: Any, rows: int) -> Floats:
    """Return the user's `density_ratio` as an array with a usable number for each row. None gives ones."""
    if density_ratio is None:
        return np.ones(rows)
    try:
        ratios = np.asarray(density_ratio, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"density_ratio must be numbers: {error}.") from None
    if ratios.shape[1:] not in ((), (1,)) or not ratios.ndim:
        raise DataError(f"density_ratio has the shape {ratios.shape}. Give one number for each row of X.")
    ratios = ratios.ravel()
    check_length("density_ratio", len(ratios), rows)
    for is_bad, fault, fix in (
        (np.isnan(ratios), "NaN", "Give each row a ratio, or drop those that have none."),
        (ratios < 0, "negative", "Give the ratios themselves, not their logarithms or a model's scores."),
        (np.isinf(ratios), "infinite", "Subtract the largest log-ratio from each before exponentiating."),
    ):
        if is_bad.any():
            more = f" and {is_bad.sum() - 1:,} more" if is_bad.sum() > 1 else ""
            raise DataError(f"density_ratio is {fault} in row {is_bad.argmax():,}{more}. {fix}")
    if not ratios.any():
        raise DataError(
            "density_ratio is zero in every row, which leaves nothing to fit. If it is the exponential of "
            "log-ratios, subtract the largest of them first."
        )
    return ratios


def row_shares(ratios: Floats, flattening: float) -> Floats:
    """Return the ratios to the power `flattening`, scaled to sum to 1."""
    weights = (ratios / ratios.max()) ** flattening
    shares: Floats = weights / weights.sum()
    return shares


def effective_sample_size(weights: Floats) -> float:
    """Return how many rows of equal weight would give a mean as precise as these `weights` do (Kish)."""
    return float(weights.sum() ** 2 / (weights @ weights))


def warn_if_concentrated(weights: Floats, fix: str) -> None:
    """Warn, with the advice `fix`, if the effective sample size is a small part of the rows."""
    rows = len(weights)
    size = effective_sample_size(weights)
    if size < max(rows / 10, min(rows / 4, 20)):
        message = f"Few rows carry the weight: the effective sample size is {size:,.1f} of {rows:,}. {fix}"
        warnings.warn(message, DensityRatioWarning, stacklevel=3)


def check_clip(clip: Clip) -> None:
    """Raise an error unless `clip` is None, "auto", or a number from 1 up."""
    if clip not in (None, "auto") and positive_number("clip", clip) < 1:
        raise UsageError(f"clip must be 1 or more, not {clip!r}: it is a multiple of the mean ratio.")


def clipped_ratios(log_ratios: Floats, clip: Clip) -> Floats:
    """Return ratios with a mean of 1 and none above `clip`. Those under the limit keep their proportions."""
    rows = len(log_ratios)
    limit = math.sqrt(rows) if clip == "auto" else float(clip or rows)
    return rows * np.exp(capped_log_softmax(log_ratios, np.full(rows, limit / rows)))
