"""Group DRO by stochastic steps (Sagawa et al. 2020), with the update rules of `dsir mix`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from scipy import sparse

from dsir.errors import DataError
from dsir.robust.rules import GroupDro
from dsir.shift.columns import Scaling, inverse_root
from dsir.shift.linear import LabelledData, linear_scores
from dsir.shift.problem import IterateCallback, Problem
from dsir.simd.jit import Floats, Integers

# What the settings that are None stand for.
_AUTO_STEPS = 3_000
_AUTO_MIN_EPOCHS = 5
_AUTO_LEARNING_RATE = 0.05
_AUTO_GROUP_STEP = 0.02
_DIVERGED_LOSS = 1e9  # The mean loss starts at about 1.


@dataclass(frozen=True)
class OnlineSolver:
    """Settings that are None are chosen automatically. Automatic rates decay to zero by the last step."""

    random: np.random.RandomState
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    group_step_size: float | None = None

    def solve(self, problem: Problem, callback: IterateCallback) -> bool:
        """Train, and report each epoch to the callback. Always returns True: convergence is not checked."""
        margins = problem.margins()
        codes, batches = self._batches(problem)
        counts = np.bincount(codes)  # of each group in a batch
        epoch_steps = math.ceil(len(problem.data.y) / len(codes))
        epochs = self.epochs or max(math.ceil(_AUTO_STEPS / epoch_steps), _AUTO_MIN_EPOCHS)
        rule = problem.objective.update_rule(problem.groups.sizes, self.group_step_size or 1.0)
        auto_rule = _AutoGroupStep(rule) if isinstance(rule, GroupDro) and not self.group_step_size else None
        descent_step = self._optimiser(problem)
        coefficients = problem.zero_coefficients()
        for epoch in range(epochs):
            weight_sums = np.zeros(len(counts))
            with np.errstate(over="ignore", invalid="ignore"):
                for step in range(epoch * epoch_steps, (epoch + 1) * epoch_steps):
                    decay = 1 - step / (epochs * epoch_steps)
                    batch = next(batches)
                    losses, slopes = batch.loss(linear_scores(batch.X, coefficients), batch.y)
                    means = np.bincount(codes, losses) / counts + margins
                    weights = auto_rule.update(means, decay) if auto_rule else rule.update(means)
                    slopes *= (weights / counts)[codes, None]
                    gradient = problem.gradient(batch.X, slopes, coefficients)
                    coefficients = coefficients - descent_step(gradient, decay)
                    weight_sums += weights
            if self.learning_rate and not (
                np.isfinite(coefficients).all() and losses.mean() < _DIVERGED_LOSS
            ):
                raise DataError(f'The fit diverged in epoch {epoch + 1}. Lower learning_rate, or use "auto".')
            if callback(coefficients, weight_sums / epoch_steps):
                break
        return True

    def _optimiser(self, problem: Problem) -> Callable[[Floats, float], Floats]:
        """Return a function from a gradient and the rate's decay to the step that is subtracted."""
        rate = self.learning_rate
        return _Adam(problem).step if rate is None else lambda gradient, _: rate * gradient

    def _batches(self, problem: Problem) -> tuple[Integers, Iterator[LabelledData]]:
        """Return the group at each position of a batch, and batches drawn from each with replacement."""
        data = problem.data
        sizes = problem.groups.sizes
        batch_size = self.batch_size or _auto_batch_size(data)
        if batch_size >= len(data.y):
            return problem.groups.codes, repeat(data)
        counts = np.ceil(batch_size * problem.objective.initial_weights(sizes)).astype(np.int64)
        codes = np.repeat(np.arange(len(sizes)), counts)
        rows_by_group = np.concatenate(problem.groups.members())
        starts = (np.cumsum(sizes) - sizes)[codes]
        lengths = sizes[codes]
        draws = ((self.random.random(len(codes)) * lengths).astype(np.int64) for _ in repeat(None))
        return codes, (data.take(rows_by_group[starts + offsets]) for offsets in draws)


def _auto_batch_size(data: LabelledData) -> int:
    """A step touches every coefficient, so a batch of sparse rows should have several entries a column."""
    rows, columns = data.X.shape
    enough_rows = 4 * columns * rows // max(data.X.nnz, 1) if sparse.issparse(data.X) else 0
    return int(max(min(rows // 100, max(enough_rows, 1024)), 64))


class _Adam:
    """Adam on scaled columns, so that the columns' units do not matter."""

    def __init__(self, problem: Problem) -> None:
        centre, _, fourth = problem.moments()
        # By its variance, a rare or heavy-tailed column would be scaled up so far that single rows upset it.
        self._scaling = Scaling(centre, inverse_root(np.sqrt(fourth)))
        self._mean = problem.zero_coefficients()
        self._mean_square = problem.zero_coefficients()
        self._steps = 0

    def step(self, gradient: Floats, decay: float) -> Floats:
        gradient = self._scaling.theta_gradient(gradient)
        self._steps += 1
        self._mean += (gradient - self._mean) * (0.1 / (1 - 0.9**self._steps))
        self._mean_square += (gradient**2 - self._mean_square) * (0.001 / (1 - 0.999**self._steps))
        step = _AUTO_LEARNING_RATE * decay * self._mean / (np.sqrt(self._mean_square) + 1e-12)
        return self._scaling.coefficients(step)


@dataclass
class _AutoGroupStep:
    """The worst-group rule, with a step that is divided by a moving average of the worst loss."""

    rule: GroupDro
    worst_loss: float = 0.0
    steps: int = 0

    def update(self, losses: Floats, decay: float) -> Floats:
        self.steps += 1
        self.worst_loss += (losses.max() - self.worst_loss) * max(0.02, 1 / self.steps)
        return self.rule.update(losses * (_AUTO_GROUP_STEP * decay / (self.worst_loss or 1.0)))
