"""Choosing among models by IC_w."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from dsir.errors import DataError, UsageError
from dsir.shift.weighted import Shifted


@dataclass(frozen=True)
class Choice:
    """The fitted `estimator` that has the least IC_w, its `name`, and the `criteria` of all, by name."""

    name: Hashable
    estimator: Any
    criteria: dict[Hashable, float]


def choose_model(
    candidates: Mapping[Any, Any] | Iterable[Any], X: Any, y: Any, density_ratio: Any = None
) -> Choice:
    """Fit a clone of each candidate, and choose by IC_w; of equals, the first.

    A candidate is a `ShiftedLinearRegression`, a `ShiftedLogisticRegression` or a Pipeline that ends in
    one. Those in a list are named by their places in it.
    """
    named = dict(candidates if isinstance(candidates, Mapping) else enumerate(candidates))
    for name, candidate in named.items():
        if not isinstance(_last(candidate), Shifted):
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
            if math.isnan((last := _last(fitted[name])).criterion_):
                raise DataError(f"IC_w is undefined: {last._unbounded}")
        except DataError as error:
            raise DataError(f"Candidate {name!r}: {error}") from None
    criteria = {name: _last(model).criterion_ for name, model in fitted.items()}
    best = min(criteria, key=criteria.__getitem__)
    return Choice(best, fitted[best], criteria)


def _last(model: Any) -> Any:
    return _last(model[-1]) if isinstance(model, Pipeline) else model
