"""The public tree algorithms, each of which takes one sentence's arc scores.

The scores of n words are an (n + 1) × (n + 1) array of [head, dependent], with the root at 0. The diagonal
and the first column are not read. Heads are listed for words 1 to n, as in CoNLL-U.
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from dsir.errors import DataError, UsageError
from dsir.options import number_up_to, one_of, whole_number
from dsir.simd.jit import Floats, Integers
from dsir.trees import admm, frank_wolfe, game, oracle
from dsir.trees.matrix_tree import log_sum_and_marginals
from dsir.trees.play import SentenceGame, value_bounds

_MAX_SCORE = 1e100  # beyond this, a sum of scores could overflow
# Each projection, with its default tolerance and steps. Both end about 1e-6 from the exact answer.
_PROJECTIONS = {"frank-wolfe": (frank_wolfe.project, 1e-12, 20_000), "admm": (admm.project, 1e-7, 1000)}


def best_tree(scores: ArrayLike, *, single_root: bool = True) -> Integers:
    """Find the tree with the highest sum of arc scores.

    Args:
        scores: An (n + 1, n + 1) array of [head, dependent], with the root at 0. -inf forbids an arc.
        single_root: Whether exactly one word must have the head 0.

    Returns:
        The head of each of the n words.
    """
    arcs = checked_scores(scores, allow_forbidden=True)
    heads = np.empty(len(arcs), np.int64)
    if oracle.decode(arcs, bool(single_root), oracle.new_workspace(len(arcs)), heads) == -np.inf:
        raise DataError("Every tree has an arc whose score is -inf. Forbid fewer arcs.")
    return heads[1:]


def best_labelled_tree(scores: ArrayLike, *, single_root: bool = True) -> tuple[Integers, Integers]:
    """Find the labelled tree with the highest sum of arc scores.

    Args:
        scores: An (n + 1, n + 1, labels) array of [head, dependent, label], with the root at 0.
        single_root: Whether exactly one word must have the head 0.

    Returns:
        The head of each of the n words, and the index of each word's label.
    """
    arcs = np.asarray(scores, np.float64)
    if arcs.ndim != 3 or not arcs.shape[2]:
        raise DataError(f"The scores have the shape {arcs.shape}. Give them as [head, dependent, label].")
    heads = best_tree(arcs.max(axis=2), single_root=single_root)
    return heads, arcs[heads, np.arange(1, len(arcs))].argmax(axis=1)


def best_spanning_tree(scores: ArrayLike) -> Integers:
    """Find the undirected spanning tree with the highest sum of edge scores.

    Args:
        scores: A square array with each edge's score above the diagonal. -inf forbids an edge.

    Returns:
        For each node from 1 on, its neighbour on the path to node 0.
    """
    upper = np.triu(checked_scores(np.triu(_square_copy(scores)), allow_forbidden=True))
    edges = upper + upper.T
    parents = np.empty(len(edges), np.int64)
    oracle.prim(edges, parents, np.empty(len(edges)))
    if edges[parents, np.arange(len(edges))].min() == -np.inf:
        raise DataError("Every tree has an edge whose score is -inf. Forbid fewer edges.")
    return parents[1:]


def project(
    point: ArrayLike,
    method: str = "frank-wolfe",
    *,
    single_root: bool = True,
    tolerance: float | None = None,
    steps: int | None = None,
) -> Floats:
    """Find the arc marginals, of any distribution over trees, that are nearest to a point.

    Args:
        point: An (n + 1, n + 1) array of [head, dependent], with the root at 0.
        method: "frank-wolfe" always returns valid marginals. "admm" reaches them in the limit.
        single_root: Whether exactly one word of each tree has the head 0.
        tolerance: The largest squared error of Frank-Wolfe (1e-12), or residual of ADMM (1e-7).
        steps: The most steps, by default 20,000 and 1,000. A RuntimeWarning says if they run out.

    Returns:
        The marginals, in the shape of `point`.
    """
    projection, default_tolerance, default_steps = _PROJECTIONS[one_of("method", method, _PROJECTIONS)]
    tolerance = default_tolerance if tolerance is None else number_up_to("tolerance", tolerance)
    steps = default_steps if steps is None else whole_number("steps", steps, 1)
    arcs = checked_scores(point)
    if method == "admm" and len(arcs) - 1 > admm.MAX_WORDS:
        raise UsageError(f'"admm" takes at most {admm.MAX_WORDS} words. Use "frank-wolfe".')
    marginals, converged = projection(centred(arcs), bool(single_root), tolerance, steps)
    if not converged:
        warnings.warn(f"The projection did not converge in {steps:,} steps. Allow more.", RuntimeWarning, 2)
    return marginals.clip(0, 1)


def tree_marginals(scores: ArrayLike, *, single_root: bool = True) -> tuple[float, Floats]:
    """Compute each arc's probability, where a tree has the probability exp(its score) / Z.

    Args:
        scores: An (n + 1, n + 1) array of [head, dependent], with the root at 0. -inf forbids an arc.
        single_root: Whether exactly one word of each tree has the head 0.

    Returns:
        log Z, and the arc marginals in the shape of `scores`.
    """
    best_tree(scores, single_root=single_root)  # raises if every tree is forbidden
    return log_sum_and_marginals(checked_scores(scores, allow_forbidden=True), bool(single_root))


def solve_game(
    scores: ArrayLike, *, single_root: bool = True, tolerance: float = 1e-6, rounds: int = 1000
) -> tuple[float, Floats, Floats]:
    """Solve max_q min_p n - <p, q> + <scores, q>, whose value less the gold tree's score is the robust loss.

    Args:
        scores: An (n + 1, n + 1) array of [head, dependent], with the root at 0.
        single_root: Whether exactly one word of each tree has the head 0.
        tolerance: Stop when neither player can gain more than this.
        rounds: The most rounds of the double oracle. A RuntimeWarning says if they run out.

    Returns:
        The game's value, the predictor's arc marginals p, and the adversary's q.
    """
    arcs = checked_scores(scores)
    tolerance = number_up_to("tolerance", tolerance)
    centred_arcs = centred(arcs)
    sentence_game = SentenceGame.allocate(len(arcs), bool(single_root), 0.0)
    strategies = game.solve(centred_arcs, sentence_game, tolerance, game.checked_rounds(rounds))
    low, _, high = value_bounds(centred_arcs, strategies, sentence_game)
    if high - low > 2 * tolerance + 1e-9:
        message = f"The game's value is known only to within {high - low:.2g}. Allow more rounds."
        warnings.warn(message, RuntimeWarning, 2)
    return value_bounds(arcs, strategies, sentence_game)[1], strategies[0], strategies[1]


def checked_scores(scores: ArrayLike, allow_forbidden: bool = False) -> Floats:
    """Return a validated copy of `scores`, with 0 where there is no arc. `allow_forbidden` admits -inf."""
    arcs = _square_copy(scores)
    arcs[:, 0] = arcs.flat[:: len(arcs) + 1] = 0  # the first column and the diagonal
    if not np.abs(arcs).max() <= _MAX_SCORE:
        invalid = ~(np.abs(arcs) <= _MAX_SCORE) & ~(allow_forbidden & (arcs == -np.inf))
        if invalid.any():
            head, word = np.argwhere(invalid)[0]
            raise DataError(
                f"The arc from {head} to {word} has the score {arcs[head, word]}. "
                f"Give numbers within ±{_MAX_SCORE:g}."
            )
    return arcs


def centred(arcs: Floats) -> Floats:
    """Shift each word's scores so that the best is 0. Every tree shifts alike, and rounding costs least."""
    off_diagonal = ~np.eye(len(arcs), dtype=bool)
    return np.where(off_diagonal, arcs - arcs.max(axis=0, where=off_diagonal, initial=-np.inf), 0.0)


def _square_copy(scores: ArrayLike) -> Floats:
    arcs = np.asarray(scores, np.float64).copy()
    if arcs.ndim != 2 or not 2 <= len(arcs) == arcs.shape[1]:
        raise DataError(f"The array has the shape {arcs.shape}. For n words it must be (n + 1, n + 1).")
    return arcs
