"""Density ratios from two samples of a table, by a classifier that tells the samples apart."""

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
from dsir.shift.linear import to_pandas
from dsir.simd.jit import Floats

_C_GRID = 10.0 ** np.arange(-3, 3.1, 0.5)  # LogisticRegression's inverse penalty
_KNOTS = 6
_CATEGORY_DTYPES = ("string", "bytes", "boolean", "categorical", "mixed", "mixed-integer", "unknown-array")
_MIN_PROBABILITY = 1e-12
_MIN_COVERAGE = 0.5


def table_density_ratio(
    X: Any,
    X_target: Any,
    *,
    classifier: Any = None,
    clip: weights.Clip = "auto",
    cv: int = 5,
    random_state: Any = 0,
) -> Floats:
    """Estimate the target's density over the training data's, at each training row.

    Args:
        X: The training rows: an array, a sparse matrix or a DataFrame.
        X_target: A sample of the target, with the same columns. It needs no labels.
        classifier: A classifier with calibrated probabilities, which is cloned. The default is a logistic
            regression that is smooth in each numeric column, and takes text as categories.
        clip: The highest ratio allowed. "auto" is the square root of the number of rows; None is no limit.
        cv: The number of folds. Each row is judged by a classifier that was fitted on the other folds.
        random_state: Seeds the division into folds.

    Returns:
        A ratio for each row of `X`, scaled to a mean of 1.
    """
    weights.check_clip(clip)
    folds = whole_number("cv", cv, 2)
    both, rows = _stack(to_pandas(X), to_pandas(X_target))
    if not both.shape[1]:
        raise DataError("X and X_target have no columns. Give those that the model will be fitted on.")
    is_target = np.arange(both.shape[0]) >= rows
    for name, count in (("X", rows), ("X_target", is_target.sum())):
        if count < folds:
            raise DataError(f"{name} has {count} rows, too few for cv={folds}. Give more, or lower cv.")
    splits = list(StratifiedKFold(folds, shuffle=True, random_state=random_state).split(both, is_target))
    if classifier is None:
        probabilities = _default_probabilities(both, is_target, splits)
    else:
        probabilities = _probabilities(classifier, both, is_target, splits)
    log_odds = logit(np.clip(probabilities[:rows], _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    log_ratios = log_odds + np.log(rows / is_target.sum())
    # The ratios' mean is the share of the target that lies where the training data does.
    coverage = np.exp(logsumexp(log_ratios)) / rows
    if coverage < _MIN_COVERAGE:
        warnings.warn(
            f"Only about {coverage:.0%} of the target is like any row of X, and no weights make up for the "
            "rest. If a column such as an id or a date gives the samples away, leave it out.",
            weights.DensityRatioWarning,
            stacklevel=2,
        )
    ratios = weights.clipped_ratios(log_ratios, clip)
    weights.warn_if_concentrated(ratios, 'Lower clip, or fit with flattening="auto".')
    return ratios


def _stack(X: Any, target: Any) -> tuple[Any, int]:
    """Return one table of the rows of `X` and then those of `target`, and the number of rows in `X`."""
    if isinstance(X, pd.DataFrame) and isinstance(target, pd.DataFrame):
        unshared = X.columns.symmetric_difference(target.columns, sort=False)
        if len(unshared):
            raise DataError(f"Only one of X and X_target has the column {unshared[0]!r}. Give both the same.")
        return pd.concat([X, target], ignore_index=True), len(X)
    X, target = map(_to_array, (X, target))
    if X.ndim != 2 or X.shape[1:] != target.shape[1:]:
        raise DataError(
            f"X has the shape {X.shape} and X_target {target.shape}. Give two tables with the same columns."
        )
    if sparse.issparse(X) or sparse.issparse(target):
        numeric = (table.astype(np.float64) if table.dtype == object else table for table in (X, target))
        return sparse.vstack(list(map(sparse.csr_array, numeric)), format="csr"), X.shape[0]
    return np.vstack([X, target]), len(X)


def _to_array(table: Any) -> Any:
    # Left to itself, NumPy would turn the numbers of a list that also has text into text.
    dtype = object if isinstance(table, list | tuple) else None
    return table if sparse.issparse(table) else np.asarray(table, dtype)


def _probabilities(classifier: Any, both: Any, is_target: Any, splits: list[Any]) -> Floats:
    """Return each row's out-of-fold probability of coming from the target."""
    by_class: Floats = cross_val_predict(classifier, both, is_target, cv=splits, method="predict_proba")
    return by_class[:, 1].astype(np.float64)


def _default_probabilities(both: Any, is_target: Any, splits: list[Any]) -> Floats:
    """The penalty is eased for as long as that predicts better, so samples that are alike get ratios of 1."""
    if sparse.issparse(both):
        features = MaxAbsScaler().fit_transform(both)
    else:
        features = sparse.hstack([_encode(column) for _, column in pd.DataFrame(both).items()], format="csr")
    best_loss = np.inf
    for C in _C_GRID:
        model = LogisticRegression(C=C, solver="newton-cg", tol=1e-6)
        probabilities = _probabilities(model, features, is_target, splits)
        loss = log_loss(is_target, probabilities)
        if loss > best_loss:
            break
        if loss < best_loss:
            best_loss = loss
            best = probabilities
    return best


def _encode(column: Any) -> Any:
    """Numbers and times become splines of their ranks' normal scores, which no scale or outlier affects."""
    distinct = column.nunique()
    filled = column.count()
    if distinct <= _KNOTS or infer_dtype(column.dropna()) in _CATEGORY_DTYPES:
        if distinct > max(filled / 2, _KNOTS):
            warnings.warn(
                f"The column {column.name!r} was taken as categories, and most of them occur once, so it "
                "tells nothing. If it has numbers or dates, convert it with pd.to_numeric or pd.to_datetime.",
                weights.DensityRatioWarning,
                stacklevel=2,
            )
        return OneHotEncoder().fit_transform(pd.factorize(column)[0][:, None])
    quantiles = column.rank().to_numpy(np.float64, na_value=np.nan)[:, None] / (filled + 1)
    splines = SplineTransformer(_KNOTS).fit_transform(np.nan_to_num(ndtri(quantiles)))
    return sparse.csr_array(np.hstack([splines, np.isnan(quantiles)]))
