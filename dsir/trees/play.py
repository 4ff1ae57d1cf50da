"""One sentence's zero-sum game, and its approximate solution by turns of Frank-Wolfe.

The predictor picks arc marginals p and the adversary picks q, both in the convex hull of the trees. An array
of `strategies` holds p and then q. The adversary is paid

    n - <p, q> + <scores, q> + smoothing / 2 (|p|² - |q|²).

The robust loss is the value of this game less the gold tree's score.
"""

from typing import NamedTuple, Self

import numpy as np

from dsir.simd.jit import Floats, Integers, helper, kernel
from dsir.trees.oracle import (
    TreeWorkspace,
    arc_matrix,
    best_heads,
    decode,
    inner,
    move_towards,
    new_workspace,
)


class SentenceGame(NamedTuple):
    """The game's settings, and working memory for sentences of one length."""

    single_root: bool
    smoothing: float
    workspace: TreeWorkspace
    gradient: Floats
    heads: Integers  # the best response that was found last

    @classmethod
    def allocate(cls, nodes: int, single_root: bool, smoothing: float) -> Self:
        """Return a game for sentences of so many nodes, the root included."""
        gradient = np.empty((nodes, nodes))
        return cls(single_root, smoothing, new_workspace(nodes), gradient, np.zeros(nodes, np.int64))


def play(scores: Floats, game: SentenceGame, turns: int) -> Floats:
    """Return p and q after `turns`. Both start at the best tree, which is the solution if it wins clearly."""
    strategies = np.stack([arc_matrix(best_heads(scores, game.single_root))] * 2)
    low, _, high = value_bounds(scores, strategies, game)
    if high - low > 1e-12:
        _play_turns(scores, strategies, turns, game)
    return strategies


@kernel
def _play_turns(scores: Floats, strategies: Floats, turns: int, game: SentenceGame) -> None:
    for turn in range(turns):
        step = 2 / (turn + 2)
        play_turn(scores, strategies, step, game)
        move_towards(strategies[1], game.heads, step)


@kernel
def play_turn(scores: Floats, strategies: Floats, step: float, game: SentenceGame) -> float:
    """Move p towards its best response. Then find the adversary's best response, and return its gain.

    The adversary responds to the running mean p. Responding to the latest tree stalls without smoothing.
    """
    predictor_gain(strategies[0], strategies[1], game)
    move_towards(strategies[0], game.heads, step)
    return adversary_gain(scores, strategies[0], strategies[1], game)


@kernel
def value_bounds(scores: Floats, strategies: Floats, game: SentenceGame) -> tuple[float, float, float]:
    """Return a lower bound on the game's value, the payoff at these strategies, and an upper bound."""
    p = strategies[0]
    q = strategies[1]
    payoff = len(q) - 1 - inner(p, q) + inner(scores, q) + game.smoothing / 2 * (inner(p, p) - inner(q, q))
    return payoff - predictor_gain(p, q, game), payoff, payoff + adversary_gain(scores, p, q, game)


@helper
def predictor_gain(p: Floats, q: Floats, game: SentenceGame) -> float:
    """Write the predictor's best response to `game.heads`, and return its first-order gain over p."""
    for head in range(len(q)):
        for word in range(len(q)):
            game.gradient[head, word] = q[head, word] - game.smoothing * p[head, word]
    return decode(game.gradient, game.single_root, game.workspace, game.heads) - inner(game.gradient, p)


@helper
def adversary_gain(scores: Floats, p: Floats, q: Floats, game: SentenceGame) -> float:
    """Write the adversary's best response to `game.heads`, and return its first-order gain over q."""
    for head in range(len(q)):
        for word in range(len(q)):
            game.gradient[head, word] = scores[head, word] - p[head, word] - game.smoothing * q[head, word]
    return decode(game.gradient, game.single_root, game.workspace, game.heads) - inner(game.gradient, q)
