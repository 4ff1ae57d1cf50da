"""A weighted design matrix, in coordinates in which Newton's method is well conditioned."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import qr

from dsir.errors import DataError
from dsir.shift.columns import Scaling, inverse_root, moments
from dsir.shift.linear import LabelledData
from dsir.simd.jit import Floats

_MAX_UNPENALISED_COLUMNS = 5_000  # Their rank is checked in a dense square matrix.
# A singular value under this fraction of the largest counts as zero.
_DENSE_RANK_TOLERANCE = 1e-10
_SPARSE_RANK_TOLERANCE = 1e-6  # A sparse matrix is not factorised but squared, which costs digits.
_MAX_NAMED_COLUMNS = 8  # in an error message


class RankDeficient(DataError):
    """The columns are linearly dependent, so a fit without a penalty is not unique."""


class Design:
    """The model's scores are `matrix @ theta`, and `penalty` is the L2 weight of each row of `theta`.

    Columns are scaled, and centred where that keeps them sparse. Without a penalty their rank is checked,
    and dense ones are made orthonormal. The last column is the intercept's, and is zero without one.
    """

    def __init__(
        self, data: LabelledData, shares: Floats, l2: float, intercept: bool, names: Sequence[str]
    ) -> None:
        X = data.X
        rows, columns = X.shape
        self._intercept = intercept
        self._names = names
        self._weighted = bool(np.ptp(shares))
        self._whitening = None  # makes the scaled columns orthonormal
        centre, variance, _ = moments(X, shares, intercept)
        scale = inverse_root(variance + l2)
        self._rounding = data.rounding * np.hypot(1, centre * scale)  # of each scaled column
        self.penalty = np.append(l2 * scale**2, 0)
        ones = np.full((rows, 1), float(intercept))
        if not l2:
            self._check_shape(int(np.count_nonzero(shares)), columns)
        if sparse.issparse(X):
            centre = np.where(np.bincount(X.indices, minlength=columns) > rows / 2, centre, 0)
            centred = X - sparse.csr_array(np.ones((rows, 1))) @ sparse.csr_array(centre[None])
            self.matrix = sparse.hstack([centred * scale, ones], format="csr")
            if not l2:
                used = slice(columns + intercept)
                values, vectors = np.linalg.eigh(self.gram(shares)[used, used])
                self._check_rank(np.sqrt(np.abs(values)), vectors[:columns].T, _SPARSE_RANK_TOLERANCE)
        else:
            scaled = (X - centre) * scale
            if not l2:
                _, values, vectors = np.linalg.svd(np.linalg.qr(scaled * np.sqrt(shares)[:, None], mode="r"))
                self._check_rank(values, vectors, _DENSE_RANK_TOLERANCE)
                self._whitening = vectors.T / values
                scaled = scaled @ self._whitening
            self.matrix = np.hstack([scaled, ones])
        self._scaling = Scaling(centre, scale)

    def gram(self, weights: Floats) -> Floats:
        """Return the dense matrix of the columns' inner products, with a weight for each row."""
        product = self.matrix.T @ (self.matrix * weights[:, None])
        return np.asarray(product.toarray() if sparse.issparse(product) else product)

    def coefficients(self, theta: Floats) -> Floats:
        """Convert `theta` into coefficients of the user's columns, with the intercepts last."""
        if self._whitening is not None:
            theta = np.vstack([self._whitening @ theta[:-1], theta[-1]])
        return self._scaling.coefficients(theta)

    def theta(self, coefficients: Floats) -> Floats:
        """Convert coefficients of the user's columns into those of `matrix`."""
        theta = self._scaling.theta(coefficients)
        if self._whitening is not None:
            theta[:-1] = np.linalg.solve(self._whitening, theta[:-1])
        return theta

    def _check_shape(self, rows: int, columns: int) -> None:
        if rows < columns + self._intercept:
            raise RankDeficient(
                f"X is rank-deficient: {columns + self._intercept:,} coefficients cannot be fitted to "
                f"{rows:,} sample{'s' if rows > 1 else ''}{' with any weight' if self._weighted else ''}. "
                "Use fewer columns, or set l2 above 0."
            )
        if columns > _MAX_UNPENALISED_COLUMNS:
            raise DataError(
                f"X has {columns:,} columns. With over {_MAX_UNPENALISED_COLUMNS:,}, set l2 above 0."
            )

    def _check_rank(self, values: Floats, vectors: Floats, tolerance: float) -> None:
        """Name the smallest set of dependent columns, if these singular values and vectors show any."""
        rounding = np.sqrt(vectors**2 @ self._rounding**2)
        null_space = vectors[values <= np.maximum(tolerance * values.max(), rounding)]
        if not len(null_space):
            return
        # In echelon form, no row mixes two dependencies.
        pivots = qr(null_space, mode="r", pivoting=True)[1][: len(null_space)]
        echelon = np.abs(np.linalg.solve(null_space[:, pivots], null_space))
        involved = min(echelon > 1e-3 * echelon.max(axis=1, keepdims=True), key=np.count_nonzero)
        names = [self._names[column] for column in np.flatnonzero(involved).tolist()]
        listed = ", ".join(names[:_MAX_NAMED_COLUMNS])
        if len(names) > _MAX_NAMED_COLUMNS:
            listed += f" and {len(names) - _MAX_NAMED_COLUMNS} more"
        degenerate = "constant" if self._intercept else "zero"
        fault = (
            f"a combination of the columns {listed} is {degenerate}. Drop one of them "
            '(OneHotEncoder has drop="first")'
            if len(names) > 1
            else f"the column {listed} is {degenerate}. Drop it"
        )
        where = " in the rows that carry the weight" if self._weighted else ""
        total = f" In all, {len(null_space):,} columns must go." if len(null_space) > 1 else ""
        raise RankDeficient(f"X is rank-deficient{where}: {fault}, or set l2 above 0.{total}")
