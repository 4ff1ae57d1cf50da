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
from dsir.shift.linear import Data
from dsir.shift.problem import Problem, Watcher, scores
from dsir.simd.jit import Floats, Integers

_STEPS, _FEWEST_EPOCHS = 3_000, 5  # by default
_RATE, _GROUP_RATE = 0.05, 0.02
_DIVERGED = 1e9  # a mean loss, which starts at about 1


def _usual_batch_size(data: Data) -> int:
    """A step touches every coefficient, so a batch of sparse rows should have several entries for each."""
    rows, columns = data.X.shape
    filling = 4 * columns * rows // max(data.X.nnz, 1) if sparse.issparse(data.X) else 0
    return int(max(min(rows // 100, max(filling, 1024)), 64))


class _Adam:
    """On scaled columns, so that their units do not matter."""

    def __init__(self, problem: Problem) -> None:
        centre, _, fourth = problem.moments()
        # By its variance, a rare or heavy-tailed column would be scaled up so far that single rows upset it.
        self._scaling = Scaling(centre, inverse_root(np.sqrt(fourth)))
        self._mean, self._square, self._steps = problem.zeros(), problem.zeros(), 0

    def step(self, gradient: Floats, pace: float) -> Floats:
        gradient = self._scaling.gradient(gradient)
        self._steps += 1
        self._mean += (gradient - self._mean) * (0.1 / (1 - 0.9**self._steps))
        self._square += (gradient**2 - self._square) * (0.001 / (1 - 0.999**self._steps))
        return self._scaling.coefficients(_RATE * pace * self._mean / (np.sqrt(self._square) + 1e-12))


class _Paced:
    """The worst-group rule, in steps that follow the size of the losses."""

    def __init__(self, rule: GroupDro) -> None:
        self._rule, self._level, self._steps = rule, 0.0, 0

    def update(self, losses: Floats, pace: float) -> Floats:
        self._steps += 1
        self._level += (losses.max() - self._level) * max(0.02, 1 / self._steps)
        return self._rule.update(losses * (_GROUP_RATE * pace / (self._level or 1.0)))


@dataclass(frozen=True)
class Online:
    """Settings that are None are chosen here. Such rates fall to zero by the last step."""

    random: np.random.RandomState
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    group_step_size: float | None = None

    def solve(self, problem: Problem, watcher: Watcher) -> bool:
        sizes, margins = problem.groups.sizes, problem.margins()
        codes, batches = self._batches(problem)
        counts, steps = np.bincount(codes), math.ceil(len(problem.data.y) / len(codes))
        epochs = self.epochs or max(math.ceil(_STEPS / steps), _FEWEST_EPOCHS)
        rule = problem.objective.rule(sizes, self.group_step_size or 1.0)
        paced = _Paced(rule) if isinstance(rule, GroupDro) and not self.group_step_size else None
        descend = self._descent(problem)
        coefficients = problem.zeros()
        for epoch in range(epochs):
            total = np.zeros(len(sizes))
            with np.errstate(over="ignore", invalid="ignore"):
                for step in range(epoch * steps, (epoch + 1) * steps):
                    batch, pace = next(batches), 1 - step / (epochs * steps)
                    losses, slopes = batch.loss(scores(batch.X, coefficients), batch.y)
                    means = np.bincount(codes, losses) / counts + margins
                    weights = paced.update(means, pace) if paced else rule.update(means)
                    slopes *= (weights / counts)[codes, None]
                    coefficients = coefficients - descend(
                        problem.gradient(batch.X, slopes, coefficients), pace
                    )
                    total += weights
            if self.learning_rate and not (np.isfinite(coefficients).all() and losses.mean() < _DIVERGED):
                raise DataError(f'The fit diverged in epoch {epoch + 1}. Lower learning_rate, or use "auto".')
            if watcher(coefficients, total / steps):
                break
        return True

    def _descent(self, problem: Problem) -> Callable[[Floats, float], Floats]:
        rate = self.learning_rate
        return _Adam(problem).step if rate is None else lambda gradient, _: rate * gradient

    def _batches(self, problem: Problem) -> tuple[Integers, Iterator[Data]]:
        """The group of each place in a batch; and the batches, drawn with replacement from each group."""
        data, sizes = problem.data, problem.groups.sizes
        if (size := self.batch_size or _usual_batch_size(data)) >= len(data.y):
            return problem.groups.codes, repeat(data)
        counts = np.ceil(size * problem.objective.first_weights(sizes)).astype(np.int64)
        codes, order = np.repeat(np.arange(len(sizes)), counts), np.concatenate(problem.groups.members())
        firsts, spans = (np.cumsum(sizes) - sizes)[codes], sizes[codes]
        draws = ((self.random.random(len(codes)) * spans).astype(np.int64) for _ in repeat(None))
        return codes, (data.take(order[firsts + drawn]) for drawn in draws)
