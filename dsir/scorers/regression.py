"""Ridge and logistic regression on sparse rows, which need not fit in memory.

Both minimise a sum over rows plus `penalty` / 2 times the squared norm of the coefficients. The intercept has
no penalty. Conjugate gradients need one pass over the rows for each step. Nothing here calls BLAS, whose
rounding depends on its number of threads.

    matrix = SparseMatrix.of(SparseRows(ngrams.bounds, ngrams.listed, values), features.buckets)
    model = fit_logistic(matrix, is_good, penalty=0.1)
    log_odds = model.predict(matrix)
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers, kernel
from dsir.simd.vectors import get

TOLERANCE = 1e-5  # a solver stops once its steps gain less than this share of a constant model's loss
_MAX_STEPS = 1000
_MAX_NEWTON_STEPS = 100
_JUDGED_STEPS = 3  # one step of conjugate gradients may gain little by chance
_STRIPES = 8  # groups of blocks that threads may sum at once; the rounding depends on this number alone


class SparseRows(NamedTuple):
    """Rows in CSR layout. A column may occur several times in a row, and its values then add up."""

    bounds: Integers  # row k has the entries from `bounds[k]` up to `bounds[k + 1]`
    columns: NDArray[np.unsignedinteger]
    values: NDArray[Any]  # of any type of number


@dataclass(frozen=True)
class SparseMatrix:
    """Consecutive blocks of rows. Each value is multiplied by the scales of its row and of its column."""

    block: Callable[[int], SparseRows]  # gives a block by its number, perhaps from a file
    first_rows: Integers  # of each block, and last the number of rows
    row_scales: Floats
    column_scales: Floats
    # Calls a function on each argument and gives the results in order, as `Threads.call_each` does.
    call_each: Callable[[Callable[[int], Floats], Iterable[int]], Iterable[Floats]] = map

    @classmethod
    def of(cls, rows: SparseRows, width: int) -> "SparseMatrix":
        """Return the matrix of some rows in memory, with `width` columns and scales of 1."""
        if rows.columns.max(initial=0) >= width:
            raise ValueError(f"expected columns below {width}")
        height = len(rows.bounds) - 1
        return cls(lambda _: rows, np.array([0, height]), np.ones(height), np.ones(width))

    @property
    def block_count(self) -> int:
        return len(self.first_rows) - 1

    def times(self, vector: Floats) -> Floats:
        """Return X v: a number for each row."""
        scaled = vector * self.column_scales
        products = np.zeros(len(self.row_scales))

        def multiply(block: SparseRows, rows: slice, _: Floats) -> None:
            _multiply_rows(*block, self.row_scales[rows], scaled, products[rows])

        self._sum_over_blocks(multiply)
        return products

    def transposed_times(self, vector: Floats) -> Floats:
        """Return X' v: a number for each column."""
        scaled = vector * self.row_scales

        def add(block: SparseRows, rows: slice, total: Floats) -> None:
            _add_rows(*block, scaled[rows], total)

        return self._sum_over_blocks(add) * self.column_scales

    def normal_times(self, vector: Floats, offset: float, weights: Floats) -> Floats:
        """Return X' W (X v + offset), in one pass. W has the rows' `weights` on its diagonal."""
        scaled = vector * self.column_scales

        def multiply_and_add(block: SparseRows, rows: slice, total: Floats) -> None:
            factors = weights[rows] * self.row_scales[rows]
            products = np.zeros(len(factors))
            _multiply_rows(*block, factors * self.row_scales[rows], scaled, products)
            _add_rows(*block, products + offset * factors, total)

        return self._sum_over_blocks(multiply_and_add) * self.column_scales

    def _sum_over_blocks(self, add: Callable[[SparseRows, slice, Floats], None]) -> Floats:
        """Call `add` with each block, its rows and some totals of the columns. Returns the totals' sum."""

        def sum_stripe(stripe: int) -> Floats:
            total = np.zeros(len(self.column_scales))
            for k in range(stripe, self.block_count, _STRIPES):
                add(self.block(k), slice(self.first_rows[k], self.first_rows[k + 1]), total)
            return total

        if self.block_count == 1:
            return sum_stripe(0)
        stripes = range(min(self.block_count, _STRIPES))
        return sum(self.call_each(sum_stripe, stripes), np.zeros(len(self.column_scales)))


class LinearFit(NamedTuple):
    """A fitted model. For logistic regression it predicts log-odds."""

    coefficients: Floats
    intercept: float

    def predict(self, matrix: SparseMatrix) -> Floats:
        """Return the prediction for each row."""
        return matrix.times(self.coefficients) + self.intercept


class Ridge:
    """Weighted least squares, to be solved for one penalty after another. A weight of 0 leaves a row out.

    Each solution starts from the one before, and the first from the coefficients `start`. The
    intercept is fitted unless it is given.
    """

    def __init__(
        self,
        matrix: SparseMatrix,
        labels: Floats,
        weights: Floats,
        start: Floats | None = None,
        intercept: float | None = None,
    ) -> None:
        self._matrix = matrix
        self._weights = weights
        self._coefficients = np.zeros(len(matrix.column_scales))
        mean_label = float(np.average(labels, weights=weights))
        self._constant_loss = _dot(weights, (labels - mean_label) ** 2)
        # The model goes through one known point: the mean row with its label, or the origin.
        if intercept is None:
            self._centre = matrix.transposed_times(weights / weights.sum())
            self._centre_label = mean_label
        else:
            self._centre = np.zeros(len(matrix.column_scales))
            self._centre_label = intercept
        centred = labels - self._centre_label
        # Minus the gradient of the loss, without the penalty.
        self._descent = matrix.transposed_times(weights * centred)
        if start is not None:
            self._coefficients = start
            self._descent -= self._curvature_times(start)

    def solve(self, penalty: float, tolerance: float = TOLERANCE) -> LinearFit:
        """Return the model that minimises the weighted squared errors plus `penalty` times its squares."""
        coefficients = self._coefficients.copy()
        residual = self._descent - penalty * coefficients
        direction = residual.copy()
        size = _dot(residual, residual)
        gains: deque[float] = deque([np.inf], _JUDGED_STEPS)
        for _ in range(_MAX_STEPS):
            # The loss is within size / penalty of its least value.
            if min(size / penalty, sum(gains)) <= tolerance * self._constant_loss + 1e-300:
                break
            image = self._curvature_times(direction) + penalty * direction
            step = size / _dot(direction, image)
            coefficients += step * direction
            residual -= step * image
            gains.append(step * size)
            previous_size = size
            size = _dot(residual, residual)
            direction = residual + size / previous_size * direction
        self._coefficients = coefficients
        self._descent = residual + penalty * coefficients
        return LinearFit(coefficients, self._centre_label - _dot(self._centre, coefficients))

    def _curvature_times(self, vector: Floats) -> Floats:
        """Return X' W X v for the rows less the centre, which takes the intercept out of the problem."""
        return self._matrix.normal_times(vector, -_dot(self._centre, vector), self._weights)


def fit_logistic(
    matrix: SparseMatrix,
    labels: Floats,
    penalty: float,
    weights: Floats | None = None,
    tolerance: float = TOLERANCE,
) -> LinearFit:
    """Return the model with the least weighted log-loss plus penalty, for `labels` from 0 to 1.

    Each of Newton's steps is a ridge regression, and is halved until it lowers the loss.
    """
    row_weights = np.ones(len(labels)) if weights is None else weights

    def loss_of(model: LinearFit, log_odds: Floats) -> float:
        row_losses = np.logaddexp(0, log_odds) - labels * log_odds
        return _dot(row_weights, row_losses) + penalty / 2 * _dot(model.coefficients, model.coefficients)

    rate = np.average(labels, weights=row_weights)
    model = LinearFit(np.zeros(len(matrix.column_scales)), float(np.log(rate / (1 - rate))))
    log_odds = np.full(len(labels), model.intercept)
    loss = loss_of(model, log_odds)
    least_gain = tolerance * loss
    for _ in range(_MAX_NEWTON_STEPS):
        chances = sigmoid(log_odds)
        variances = np.maximum(chances * (1 - chances), 1e-6)
        working_labels = log_odds + (labels - chances) / variances
        ridge = Ridge(matrix, working_labels, row_weights * variances, model.coefficients)
        proposal = ridge.solve(penalty, tolerance / 10)
        proposed_odds = proposal.predict(matrix)
        while (gain := loss - loss_of(proposal, proposed_odds)) < -least_gain:
            coefficients = (proposal.coefficients + model.coefficients) / 2
            proposal = LinearFit(coefficients, (proposal.intercept + model.intercept) / 2)
            proposed_odds = (proposed_odds + log_odds) / 2
        model = proposal
        log_odds = proposed_odds
        loss -= gain
        if gain <= least_gain:
            break
    return model


def sigmoid(log_odds: Floats) -> Floats:
    """Return the probabilities that have these log-odds."""
    chances: Floats = np.exp(-np.logaddexp(0, -log_odds))
    return chances


def _dot(left: Floats, right: Floats) -> float:
    return float(np.einsum("i,i", left, right))


@kernel
def _multiply_rows(
    bounds: Integers,
    columns: NDArray[Any],
    values: NDArray[Any],
    factors: Floats,
    vector: Floats,
    out: Floats,
) -> None:
    """Put each row's product with `vector`, times its factor, in `out`. Rows whose factor is 0 are left."""
    for row in range(len(factors)):
        if factors[row] == 0:
            continue
        stop = bounds[row + 1]
        even = odd = 0.0
        for at in range(bounds[row], stop - 1, 2):
            even += values[np.uint64(at)] * vector[np.uint32(get(columns, at))]
            odd += values[np.uint64(at + 1)] * vector[np.uint32(get(columns, at + 1))]
        if (stop - bounds[row]) & 1:
            even += values[stop - 1] * vector[columns[stop - 1]]
        out[row] = (even + odd) * factors[row]


@kernel
def _add_rows(
    bounds: Integers, columns: NDArray[Any], values: NDArray[Any], factors: Floats, total: Floats
) -> None:
    """Add each row, times its factor, to `total`."""
    for row in range(len(factors)):
        factor = factors[row]
        if factor != 0:
            for at in range(bounds[row], bounds[row + 1]):
                total[np.uint32(get(columns, at))] += factor * values[np.uint64(at)]
