"""Model selection by IC_w, Shimodaira's information criterion for importance-weighted fits."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from dsir.errors import DataError, UsageError
from dsir.shift.weighted import ShiftedModel


@dataclass(frozen=True)
class Choice:
    """The result of `choose_model`.

    Attributes:
        name: The name of the candidate that has the least IC_w.
        estimator: That candidate, fitted.
        criteria: The IC_w of every candidate, by name.
    """

    name: Hashable
    estimator: Any
    criteria: dict[Hashable, float]


def choose_model(
    candidates: Mapping[Any, Any] | Iterable[Any], X: Any, y: Any, density_ratio: Any = None
) -> Choice:
    """Fit a clone of each candidate, and choose the one with the least IC_w. A tie goes to the first.

    Args:
        candidates: Estimators by name, or a list of them, whose names are then their indices. Each is a
            `ShiftedLinearRegression`, a `ShiftedLogisticRegression` or a Pipeline that ends in one.
        X: The training rows.
        y: The value or class of each row.
        density_ratio: The target's density over the training data's, at each row. None means no shift.

    Returns:
        The best candidate, and the IC_w of all.
    """
    named = dict(candidates if isinstance(candidates, Mapping) else enumerate(candidates))
    for name, candidate in named.items():
        if not isinstance(_final_step(candidate), ShiftedModel):
            raise UsageError(
                f"Candidate {name!r} has no IC_w. Give a ShiftedLinearRegression, a "
                "ShiftedLogisticRegression, or a Pipeline that ends in one."
            )
    if len({is_classifier(candidate) for candidate in named.values()}) != 1:
        raise UsageError("Give one or more candidates: all regressions, or all classifiers.")
    fitted = {}
    for name, candidate in named.items():
        try:
            with config_context(enable_metadata_routing=True):
                fitted[name] = clone(candidate).fit(X, y, density_ratio=density_ratio)
            estimator = _final_step(fitted[name])
            if math.isnan(estimator.criterion_):
                raise DataError(f"IC_w is undefined: {estimator._why_unbounded}")
        except DataError as error:
            raise DataError(f"Candidate {name!r}: {error}") from None
    criteria = {name: _final_step(model).criterion_ for name, model in fitted.items()}
    best = min(criteria, key=criteria.__getitem__)
    return Choice(best, fitted[best], criteria)


def _final_step(model: Any) -> Any:
    return _final_step(model[-1]) if isinstance(model, Pipeline) else model
