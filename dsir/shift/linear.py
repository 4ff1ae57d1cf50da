"""The estimators' base classes, which check the data, store the coefficients and predict."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dsir.errors import DataError
from dsir.shift.losses import LogisticLoss, RowLoss, SoftmaxLoss, SquaredLoss
from dsir.simd.jit import Floats

Matrix = Any  # a two-dimensional float64 array, or a CSR array


@dataclass(frozen=True)
class LabelledData:
    """Checked rows, in the form that the solvers take."""

    X: Matrix
    y: Any  # the classes' indices; or the user's values, less `y_offset` and divided by `y_scale`
    loss: RowLoss
    y_offset: float = 0.0
    y_scale: float = 1.0
    rounding: float = 0.0  # the relative precision of X, in the type that the user gave

    def take(self, rows: Any) -> "LabelledData":
        return replace(self, X=self.X[rows], y=self.y[rows])


class LinearModel(BaseEstimator):  # type: ignore[misc]
    """The solvers' `coefficients` have a column for each score, and the intercepts as their last row."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _prepare(self, X: Any, y: Any, training: LabelledData | None = None) -> LabelledData:
        """Check and encode training data; or, given the `training` data, encode validation data alike."""
        raise NotImplementedError

    def _validate(self, X: Any, y: Any, reset: bool, **options: Any) -> tuple[Matrix, Any, float]:
        """Return X as float64, y, and the relative precision that X had."""
        if reset:  # A refit that fails must not leave the old coefficients with the new classes.
            self.__dict__.pop("coef_", None)
        dtypes = [np.float64, np.float32, np.float16]
        X, y = validate_data(self, X, y, reset=reset, accept_sparse="csr", dtype=dtypes, **options)
        matrix = sparse.csr_array(X) if sparse.issparse(X) else X
        return matrix.astype(np.float64, copy=False), y, float(np.finfo(X.dtype).eps)

    def _set_coefficients(self, data: LabelledData, coefficients: Floats) -> None:
        unscaled = data.y_scale * (coefficients @ data.loss.contrasts)
        self.coef_ = unscaled[:-1].T.copy()
        self.intercept_ = unscaled[-1] + data.y_offset

    def _outputs(self, X: Any) -> Floats:
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, accept_sparse=["csr", "csc", "coo"], reset=False)
        outputs: Floats = X @ self.coef_.T + self.intercept_
        return outputs


class Regressor(RegressorMixin, LinearModel):  # type: ignore[misc]
    def _prepare(self, X: Any, y: Any, training: LabelledData | None = None) -> LabelledData:
        X, y, rounding = self._validate(X, y, reset=training is None, y_numeric=True)
        y = np.asarray(y, np.float64)
        if training:
            return replace(training, X=X, y=(y - training.y_offset) / training.y_scale, rounding=rounding)
        offset = float(y.mean()) if self.fit_intercept else 0.0
        scale = float(np.sqrt(np.mean((y - offset) ** 2))) or 1.0
        return LabelledData(X, (y - offset) / scale, SquaredLoss(), offset, scale, rounding)

    def _set_coefficients(self, data: LabelledData, coefficients: Floats) -> None:
        super()._set_coefficients(data, coefficients)
        self.coef_ = self.coef_[0]
        self.intercept_ = self.intercept_[0]

    def predict(self, X: Any) -> Floats:
        """Return the predicted value for each row of the matrix `X`."""
        return self._outputs(X)


class Classifier(ClassifierMixin, LinearModel):  # type: ignore[misc]
    def _prepare(self, X: Any, y: Any, training: LabelledData | None = None) -> LabelledData:
        X, y, rounding = self._validate(X, y, reset=training is None)
        check_classification_targets(y)
        if training is None:
            self.classes_ = np.unique(y)
        else:
            unknown = np.setdiff1d(y, self.classes_).tolist()
            if unknown:
                raise DataError(f"y_val has the class {unknown[0]!r}, which y lacks.")
        classes = self.classes_.tolist()
        if len(classes) < 2:
            raise DataError(f"y has one class, {classes[0]!r}. A classifier needs two or more.")
        loss: RowLoss = LogisticLoss() if len(classes) == 2 else SoftmaxLoss(len(classes))
        return LabelledData(X, np.searchsorted(self.classes_, y), loss, rounding=rounding)

    def decision_function(self, X: Any) -> Floats:
        """Return each row of `X`'s log-odds of the second class; with more classes, a logit for each."""
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict(self, X: Any) -> Any:
        """Return the most probable class for each row of the matrix `X`."""
        logits = self.decision_function(X)
        return self.classes_[logits.argmax(axis=1) if logits.ndim > 1 else (logits > 0).astype(int)]

    def predict_proba(self, X: Any) -> Any:
        """Return probabilities, with a row for each row of `X` and a column for each of `classes_`."""
        logits = self.decision_function(X)
        return softmax(logits, axis=1) if logits.ndim > 1 else expit(np.outer(logits, [-1, 1]))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba(X)`."""
        logits = self.decision_function(X)
        return log_softmax(logits, axis=1) if logits.ndim > 1 else log_expit(np.outer(logits, [-1, 1]))


def linear_scores(X: Matrix, coefficients: Floats) -> Floats:
    """Return the scores of the rows of `X`, under coefficients whose last row is the intercepts."""
    scores: Floats = X @ coefficients[:-1] + coefficients[-1]
    return scores


def check_length(name: str, length: int, rows: int, matrix_name: str = "X") -> None:
    """Raise an error unless the argument `name` has one value for each of the matrix's rows."""
    if length != rows:
        raise DataError(
            f"{name} has {length:,} values, but {matrix_name} has {rows:,} rows. Give one for each row."
        )


def to_pandas(table: Any) -> Any:
    """Convert an Arrow or Polars table, so that its columns keep their names and types. Pass others on."""
    return table.to_pandas() if hasattr(table, "to_pandas") else table
