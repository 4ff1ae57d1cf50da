"""A weighted design matrix, in coordinates in which Newton's method is well conditioned."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import qr

from dsir.errors import DataError
from dsir.shift.columns import Scaling, inverse_root, moments
from dsir.shift.linear import Data
from dsir.simd.jit import Floats

MOST_UNPENALISED = 5_000  # columns; their rank is checked in a dense square matrix
# A smaller singular value counts as none. A sparse matrix is not factorised but squared, which costs digits.
_LEAST_DENSE, _LEAST_SPARSE = 1e-10, 1e-6
_MOST_NAMED = 8


class RankDeficient(DataError):
    pass


class Design:
    """`matrix @ theta` are the scores, and `penalty` is the L2 weight of each row of `theta`.

    Columns are scaled, and centred where that keeps them sparse. Without a penalty their rank is checked,
    and dense ones are made orthonormal. The last column is the intercept's, and is zero without one.
    """

    def __init__(self, data: Data, shares: Floats, l2: float, intercept: bool, names: Sequence[str]) -> None:
        X, (rows, columns) = data.X, data.X.shape
        self._intercept, self._names = intercept, names
        self._weighted = bool(np.ptp(shares))
        centre, second, _ = moments(X, shares, intercept)
        scale, self._turn = inverse_root(second + l2), None
        self._noise = data.rounding * np.hypot(1, centre * scale)  # in each scaled column
        self.penalty = np.append(l2 * scale**2, 0)
        ones = np.full((rows, 1), float(intercept))
        if not l2:
            self._check_shape(int(np.count_nonzero(shares)), columns)
        if sparse.issparse(X):
            centre = centre * (np.bincount(X.indices, minlength=columns) > rows / 2)
            self._scaling = Scaling(centre, scale)
            shifted = X - sparse.csr_array(np.ones((rows, 1))) @ sparse.csr_array(centre[None])
            self.matrix = sparse.hstack([shifted * scale, ones], format="csr")
            if not l2:
                used = slice(columns + intercept)
                values, vectors = np.linalg.eigh(self.gram(shares)[used, used])
                self._check_rank(np.sqrt(np.abs(values)), vectors[:columns].T, _LEAST_SPARSE)
            return
        self._scaling, scaled = Scaling(centre, scale), (X - centre) * scale
        if not l2:
            _, values, vectors = np.linalg.svd(np.linalg.qr(scaled * np.sqrt(shares)[:, None], mode="r"))
            self._check_rank(values, vectors, _LEAST_DENSE)
            self._turn = vectors.T / values
            scaled = scaled @ self._turn
        self.matrix = np.hstack([scaled, ones])

    def gram(self, weights: Floats) -> Floats:
        product = self.matrix.T @ (self.matrix * weights[:, None])
        return np.asarray(product.toarray() if sparse.issparse(product) else product)

    def coefficients(self, theta: Floats) -> Floats:
        """Of the user's columns, with the intercepts last."""
        turned = theta if self._turn is None else np.vstack([self._turn @ theta[:-1], theta[-1]])
        return self._scaling.coefficients(turned)

    def theta(self, coefficients: Floats) -> Floats:
        theta = self._scaling.theta(coefficients)
        if self._turn is not None:
            theta[:-1] = np.linalg.solve(self._turn, theta[:-1])
        return theta

    def _check_shape(self, rows: int, columns: int) -> None:
        if rows < columns + self._intercept:
            raise RankDeficient(
                f"X is rank-deficient: {columns + self._intercept:,} coefficients cannot be fitted to "
                f"{rows:,} sample{'s' * (rows > 1)}{' with any weight' * self._weighted}. "
                "Use fewer columns, or set l2 above 0."
            )
        if columns > MOST_UNPENALISED:
            raise DataError(f"X has {columns:,} columns. With over {MOST_UNPENALISED:,}, set l2 above 0.")

    def _check_rank(self, values: Floats, vectors: Floats, least: float) -> None:
        null = vectors[values <= np.maximum(least * values.max(), np.sqrt(vectors**2 @ self._noise**2))]
        if not len(null):
            return
        # In echelon form, no row mixes two dependencies.
        parts = np.abs(np.linalg.solve(null[:, qr(null, mode="r", pivoting=True)[1][: len(null)]], null))
        involved = min(parts > 1e-3 * parts.max(axis=1, keepdims=True), key=np.count_nonzero)
        names = [self._names[k] for k in np.flatnonzero(involved).tolist()]
        more = len(names) - _MOST_NAMED
        listed = ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
        nothing = "constant" if self._intercept else "zero"
        fault = (
            f"a combination of the columns {listed} is {nothing}. Drop one of them "
            '(OneHotEncoder has drop="first")'
            if len(names) > 1
            else f"the column {listed} is {nothing}. Drop it"
        )
        where = " in the rows that carry the weight" * self._weighted
        others = f" In all, {len(null):,} columns must go." * (len(null) > 1)
        raise RankDeficient(f"X is rank-deficient{where}: {fault}, or set l2 above 0.{others}")
