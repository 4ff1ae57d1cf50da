"""What the estimators share: checked data on the way in, and coefficients and predictions on the way out."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dsir.errors import DataError
from dsir.shift.losses import Logistic, Loss, Softmax, Squared
from dsir.simd.jit import Floats

Matrix = Any  # a two-dimensional float64 array, or a CSR array


@dataclass(frozen=True)
class Data:
    """Classes are numbered. A regression's `y` is the user's, less `offset` and divided by `unit`."""

    X: Matrix
    y: Any
    loss: Loss
    offset: float = 0.0
    unit: float = 1.0
    rounding: float = 0.0  # relative, of the entries of X as they were given

    def take(self, rows: Any) -> "Data":
        return replace(self, X=self.X[rows], y=self.y[rows])


def same_length(name: str, length: int, rows: int, of: str = "X") -> None:
    if length != rows:
        raise DataError(f"{name} has {length:,} values, but {of} has {rows:,} rows. Give one for each row.")


def in_pandas(table: Any) -> Any:
    """Arrow's and Polars' tables, so that their columns keep their names and types."""
    return table.to_pandas() if hasattr(table, "to_pandas") else table


class Linear(BaseEstimator):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _data(self, X: Any, y: Any, like: Data | None = None) -> Data:
        """Data to fit, or more of the kind of `like`."""
        raise NotImplementedError

    def _checked(self, X: Any, y: Any, reset: bool, **options: Any) -> tuple[Matrix, Any, float]:
        if reset:  # a refit that fails must not leave the old coefficients with the new classes
            self.__dict__.pop("coef_", None)
        kinds = [np.float64, np.float32, np.float16]
        X, y = validate_data(self, X, y, reset=reset, accept_sparse="csr", dtype=kinds, **options)
        wide = (sparse.csr_array(X) if sparse.issparse(X) else X).astype(np.float64, copy=False)
        return wide, y, float(np.finfo(X.dtype).eps)

    def _store(self, data: Data, coefficients: Floats) -> None:
        """`coefficients` has a column for each score, and the intercepts as its last row."""
        outputs = data.unit * (coefficients @ data.loss.contrasts)
        self.coef_, self.intercept_ = outputs[:-1].T.copy(), outputs[-1] + data.offset

    def _outputs(self, X: Any) -> Floats:
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, accept_sparse=["csr", "csc", "coo"], reset=False)
        outputs: Floats = X @ self.coef_.T + self.intercept_
        return outputs


class Regressor(RegressorMixin, Linear):  # type: ignore[misc]
    def _data(self, X: Any, y: Any, like: Data | None = None) -> Data:
        X, y, rounding = self._checked(X, y, like is None, y_numeric=True)
        y = np.asarray(y, np.float64)
        offset = like.offset if like else float(y.mean()) * bool(self.fit_intercept)
        unit = like.unit if like else float(np.sqrt(np.mean((y - offset) ** 2))) or 1.0
        return Data(X, (y - offset) / unit, Squared(), offset, unit, rounding)

    def _store(self, data: Data, coefficients: Floats) -> None:
        super()._store(data, coefficients)
        self.coef_, self.intercept_ = self.coef_[0], self.intercept_[0]

    def predict(self, X: Any) -> Floats:
        return self._outputs(X)


class Classifier(ClassifierMixin, Linear):  # type: ignore[misc]
    def _data(self, X: Any, y: Any, like: Data | None = None) -> Data:
        X, y, rounding = self._checked(X, y, like is None)
        check_classification_targets(y)
        if like is None:
            self.classes_ = np.unique(y)
        elif len(strangers := np.setdiff1d(y, self.classes_)):
            raise DataError(f"y_val has the class {strangers.tolist()[0]!r}, which y lacks.")
        if (classes := len(self.classes_)) < 2:
            raise DataError(
                f"y has one class, {self.classes_.tolist()[0]!r}. A classifier needs two or more."
            )
        loss: Loss = Logistic() if classes == 2 else Softmax(classes)
        return Data(X, np.searchsorted(self.classes_, y), loss, rounding=rounding)

    def decision_function(self, X: Any) -> Floats:
        """The log-odds of the second class; with more than two classes, a logit for each."""
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict(self, X: Any) -> Any:
        logits = self.decision_function(X)
        return self.classes_[logits.argmax(axis=1) if logits.ndim > 1 else (logits > 0).astype(int)]

    def predict_proba(self, X: Any) -> Any:
        logits = self.decision_function(X)
        return softmax(logits, axis=1) if logits.ndim > 1 else expit(np.outer(logits, [-1, 1]))

    def predict_log_proba(self, X: Any) -> Any:
        logits = self.decision_function(X)
        return log_softmax(logits, axis=1) if logits.ndim > 1 else log_expit(np.outer(logits, [-1, 1]))
