"""Density ratios from two samples of a table, by a classifier that tells them apart."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import sparse
from scipy.special import logit, logsumexp, ndtri
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, SplineTransformer

from dsir.errors import DataError
from dsir.options import whole_number
from dsir.shift import weights
from dsir.shift.linear import in_pandas
from dsir.simd.jit import Floats

_STRENGTHS = 10.0 ** np.arange(-3, 3.1, 0.5)  # LogisticRegression's C
_KNOTS = 6
_CATEGORIES = ("string", "bytes", "boolean", "categorical", "mixed", "mixed-integer", "unknown-array")
_SUREST = 1e-12
_LEAST_COVERED = 0.5


def table_density_ratio(
    X: Any,
    X_target: Any,
    *,
    classifier: Any = None,
    clip: weights.Clip = "auto",
    cv: int = 5,
    random_state: Any = 0,
) -> Floats:
    """The target's density over the training data's at each row of `X`, with a mean of 1.

    The samples are arrays, sparse matrices or DataFrames with the same columns; the target needs no labels.
    Each row is judged by a clone of `classifier` that was fitted on the other `cv` - 1 folds, and whose
    probabilities must be calibrated. The default is a logistic regression that is smooth in each number
    and takes text as categories. No ratio is above `clip`: "auto" is the root of the number of rows.
    """
    clip, folds = weights.checked_clip(clip), whole_number("cv", cv, 2)
    both, rows = _stacked(in_pandas(X), in_pandas(X_target))
    if not both.shape[1]:
        raise DataError("X and X_target have no columns. Give those that the model will be fitted on.")
    is_target = np.arange(both.shape[0]) >= rows
    for name, count in (("X", rows), ("X_target", is_target.sum())):
        if count < folds:
            raise DataError(f"{name} has {count} rows, too few for cv={folds}. Give more, or lower cv.")
    splits = list(StratifiedKFold(folds, shuffle=True, random_state=random_state).split(both, is_target))
    if classifier is None:
        chances = _by_default(both, is_target, splits)
    else:
        chances = _chances(classifier, both, is_target, splits)
    log_ratios = logit(np.clip(chances[:rows], _SUREST, 1 - _SUREST)) + np.log(rows / is_target.sum())
    # The ratio's mean is the share of the target that lies where the training data does.
    if (covered := np.exp(logsumexp(log_ratios)) / rows) < _LEAST_COVERED:
        warnings.warn(
            f"Only about {covered:.0%} of the target is like any row of X, and no weights make up for the "
            "rest. If a column such as an id or a date gives the samples away, leave it out.",
            weights.DensityRatioWarning,
            stacklevel=2,
        )
    ratios = weights.clipped(log_ratios, clip)
    weights.warn_if_few(ratios, 'Lower clip, or fit with flattening="auto".')
    return ratios


def _stacked(X: Any, target: Any) -> tuple[Any, int]:
    if all(isinstance(its, pd.DataFrame) for its in (X, target)):
        if len(strays := X.columns.symmetric_difference(target.columns, sort=False)):
            raise DataError(f"Only one of X and X_target has the column {strays[0]!r}. Give both the same.")
        return pd.concat([X, target], ignore_index=True), len(X)
    X, target = map(_array, (X, target))
    if X.ndim != 2 or X.shape[1:] != target.shape[1:]:
        raise DataError(
            f"X has the shape {X.shape} and X_target {target.shape}. Give two tables with the same columns."
        )
    if sparse.issparse(X) or sparse.issparse(target):
        numbers = (its.astype(np.float64) if its.dtype == object else its for its in (X, target))
        return sparse.vstack(list(map(sparse.csr_array, numbers)), format="csr"), X.shape[0]
    return np.vstack([X, target]), len(X)


def _array(table: Any) -> Any:
    """NumPy would turn the numbers of a list that also has text into text."""
    kind = object if isinstance(table, list | tuple) else None
    return table if sparse.issparse(table) else np.asarray(table, kind)


def _chances(classifier: Any, both: Any, is_target: Any, splits: list[Any]) -> Floats:
    chances: Floats = cross_val_predict(classifier, both, is_target, cv=splits, method="predict_proba")[:, 1]
    return chances.astype(np.float64)


def _by_default(both: Any, is_target: Any, splits: list[Any]) -> Floats:
    """The penalty is eased for as long as that predicts better, so samples that are alike get ratios of 1."""
    if sparse.issparse(both):
        features = MaxAbsScaler().fit_transform(both)
    else:
        columns = pd.DataFrame(both).items()
        features = sparse.hstack([_encoded(column) for _, column in columns], format="csr")
    tried: list[tuple[float, Floats]] = []
    for strength in _STRENGTHS:
        model = LogisticRegression(C=strength, solver="newton-cg", tol=1e-6)
        chances = _chances(model, features, is_target, splits)
        tried.append((log_loss(is_target, chances), chances))
        if len(tried) > 1 and tried[-1][0] > tried[-2][0]:
            break
    return min(tried, key=lambda its: its[0])[1]


def _encoded(column: Any) -> Any:
    """Numbers and times become splines of their ranks' normal scores, which no scale or outlier affects."""
    distinct, filled = column.nunique(), column.count()
    if distinct <= _KNOTS or infer_dtype(column.dropna()) in _CATEGORIES:
        if distinct > max(filled / 2, _KNOTS):
            warnings.warn(
                f"The column {column.name!r} was taken as categories, and most of them occur once, so it "
                "tells nothing. If it has numbers or dates, convert it with pd.to_numeric or pd.to_datetime.",
                weights.DensityRatioWarning,
                stacklevel=2,
            )
        return OneHotEncoder().fit_transform(pd.factorize(column)[0][:, None])
    places = column.rank().to_numpy(np.float64, na_value=np.nan)[:, None] / (filled + 1)
    splines = SplineTransformer(_KNOTS).fit_transform(np.nan_to_num(ndtri(places)))
    return sparse.csr_array(np.hstack([splines, np.isnan(places)]))
