"""What every solver minimises: the mean of a loss over m sentences, plus l2 / 2m times |weights|²."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dsir.simd.jit import Floats, Integers
from dsir.trees.design import ArcFeatures
from dsir.trees.game import TOLERANCE, solve
from dsir.trees.oracle import arc_matrix
from dsir.trees.play import SentenceGame, value_bounds


@dataclass(frozen=True)
class Iterate:
    """The weights at one step, with the objective and the duality gap if the solver knows them."""

    step: int
    weights: Floats
    objective: float | None = None
    gap: float | None = None


# A solver calls this after each step: with an iterate at the last step and at some others, or else with None.
OnStep = Callable[[Iterate | None], None]


class TrainingProblem:
    """The features, gold trees and games of the training sentences."""

    def __init__(
        self, features: ArcFeatures, trees: Sequence[Integers], l2: float, single_root: bool, smoothing: float
    ) -> None:
        self.features = features
        self.l2 = l2
        self.single_root = single_root
        self.gold = [arc_matrix(heads) for heads in trees]
        sizes = [len(gold) for gold in self.gold]
        game_of_size = {size: SentenceGame.allocate(size, single_root, smoothing) for size in set(sizes)}
        self.games = [game_of_size[size] for size in sizes]

    def __len__(self) -> int:
        return len(self.gold)

    def excess_features(self, marginals: Iterable[tuple[int, Floats]]) -> Floats:
        """Sum the expected features less the gold features, over pairs of a sentence index and marginals."""
        excess = np.zeros(self.features.size)
        for index, arcs in marginals:
            self.features.add(index, arcs - self.gold[index], 1.0, excess)
        return excess

    def bounds(self, weights: Floats, strategies_of: Callable[[int, Floats], Floats]) -> Floats:
        """Return a lower bound, an estimate and an upper bound of the robust objective at `weights`.

        `strategies_of` returns a sentence's p and q, given its index and its scores.
        """
        sums: Floats = np.full(3, self.l2 / 2 * float(weights @ weights))
        for index, (gold, game) in enumerate(zip(self.gold, self.games, strict=True)):
            scores = self.features.scores(index, weights)
            values = value_bounds(scores, strategies_of(index, scores), game)
            sums += np.subtract(values, np.vdot(scores, gold))
        return sums / len(self)

    def solve_game(self, index: int, scores: Floats) -> Floats:
        """Return p and q for the sentence at `index`, given its scores."""
        return solve(scores, self.games[index], TOLERANCE)

    def objective(self, weights: Floats) -> float:
        """Return an upper bound on the robust objective at `weights`."""
        return float(self.bounds(weights, self.solve_game)[2])
