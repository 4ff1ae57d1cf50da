"""One sentence's game, played in arc marginals.

The predictor picks p and the adversary q, both in the hull of the trees, and the adversary is paid

    n - <p, q> + <scores, q> + smoothing / 2 (|p|² - |q|²).

The robust loss is the value of this game less the gold tree's score.
"""

from typing import NamedTuple, Self

import numpy as np

from dsir.simd.jit import Floats, Integers, helper, kernel
from dsir.trees.oracle import Room, arcs_of, best, best_heads, inner, move, room_for


class Board(NamedTuple):
    """The rules, and working memory for sentences of one length."""

    single_root: bool
    smoothing: float
    room: Room
    slope: Floats
    heads: Integers

    @classmethod
    def of(cls, nodes: int, single_root: bool, smoothing: float) -> Self:
        return cls(
            single_root, smoothing, room_for(nodes), np.empty((nodes, nodes)), np.zeros(nodes, np.int64)
        )


def played(scores: Floats, board: Board, turns: int) -> Floats:
    """p and q after so many turns. Both start at the best tree, which is the solution if it wins clearly."""
    pair = np.stack([arcs_of(best_heads(scores, board.single_root))] * 2)
    low, _, high = bounds(scores, pair, board)
    if high - low > 1e-12:
        _play(scores, pair, turns, board)
    return pair


@helper
def predictor_gain(p: Floats, q: Floats, board: Board) -> float:
    """Leaves that player's best tree in `board.heads`. So does the next."""
    for head in range(len(q)):
        for word in range(len(q)):
            board.slope[head, word] = q[head, word] - board.smoothing * p[head, word]
    return best(board.slope, board.single_root, board.room, board.heads) - inner(board.slope, p)


@helper
def adversary_gain(scores: Floats, p: Floats, q: Floats, board: Board) -> float:
    for head in range(len(q)):
        for word in range(len(q)):
            board.slope[head, word] = scores[head, word] - p[head, word] - board.smoothing * q[head, word]
    return best(board.slope, board.single_root, board.room, board.heads) - inner(board.slope, q)


@kernel
def bounds(scores: Floats, pair: Floats, board: Board) -> tuple[float, float, float]:
    """A lower bound on the game's value, the payoff at this p and q, and an upper bound."""
    p, q = pair[0], pair[1]
    paid = len(q) - 1 - inner(p, q) + inner(scores, q) + board.smoothing / 2 * (inner(p, p) - inner(q, q))
    return paid - predictor_gain(p, q, board), paid, paid + adversary_gain(scores, p, q, board)


@kernel
def turn(scores: Floats, pair: Floats, step: float, board: Board) -> float:
    """Move p towards its best reply. Then find the adversary's best tree, and return what it would gain.

    To answer that reply itself, and not the running mean p, stalls without smoothing.
    """
    predictor_gain(pair[0], pair[1], board)
    move(pair[0], board.heads, step)
    return adversary_gain(scores, pair[0], pair[1], board)


@kernel
def _play(scores: Floats, pair: Floats, turns: int, board: Board) -> None:
    for number in range(turns):
        step = 2 / (number + 2)
        turn(scores, pair, step, board)
        move(pair[1], board.heads, step)
