"""What every solver minimises: the mean over m sentences of a loss, plus l2 / 2m times |weights|²."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dsir.simd.jit import Floats, Integers
from dsir.trees.design import Design
from dsir.trees.game import TOLERANCE, solved
from dsir.trees.oracle import arcs_of
from dsir.trees.play import Board, bounds


@dataclass(frozen=True)
class Iterate:
    """Weights along the way, with the objective and the duality gap if the solver knows them."""

    step: int
    weights: Floats
    objective: float | None = None
    gap: float | None = None


# Hears of each step, with an iterate at the last and at some of the others.
Watch = Callable[[Iterate | None], None]


class Problem:
    def __init__(
        self, design: Design, heads: Sequence[Integers], l2: float, single_root: bool, smoothing: float
    ) -> None:
        self.design, self.l2, self.single_root = design, l2, single_root
        self.gold = [arcs_of(its) for its in heads]
        boards = {size: Board.of(size, single_root, smoothing) for size in set(map(len, self.gold))}
        self.boards = [boards[len(gold)] for gold in self.gold]

    def __len__(self) -> int:
        return len(self.gold)

    def excess(self, marginals: Iterable[tuple[int, Floats]]) -> Floats:
        """The features that these sentences have under the marginals, less those of their gold trees."""
        features = np.zeros(self.design.size)
        for k, arcs in marginals:
            self.design.add(k, arcs - self.gold[k], 1.0, features)
        return features

    def bounds(self, weights: Floats, pair_of: Callable[[int, Floats], Floats]) -> Floats:
        """The robust objective at these weights: a lower bound, an estimate and an upper bound.

        `pair_of` gives a sentence's p and q, from its number and its scores.
        """
        sums: Floats = np.full(3, self.l2 / 2 * float(weights @ weights))
        for k, (gold, board) in enumerate(zip(self.gold, self.boards, strict=True)):
            scores = self.design.scores(k, weights)
            sums += np.subtract(bounds(scores, pair_of(k, scores), board), np.vdot(scores, gold))
        return sums / len(self)

    def solved(self, k: int, scores: Floats) -> Floats:
        return solved(scores, self.boards[k], TOLERANCE)

    def objective(self, weights: Floats) -> float:
        """The robust objective, from above."""
        return float(self.bounds(weights, self.solved)[2])
