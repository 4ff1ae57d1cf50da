"""The tree algorithms, for one sentence's scores.

An array for n words is (n + 1) × (n + 1), as [head, dependent] with the root at 0. Its diagonal and its first
column are not read. Heads are a list for words 1 to n, as in CoNLL-U.
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from dsir.errors import DataError, UsageError
from dsir.options import number_up_to, one_of, whole_number
from dsir.simd.jit import Floats, Integers
from dsir.trees import admm, frank_wolfe, game, oracle
from dsir.trees.matrix_tree import log_sum_and_marginals
from dsir.trees.play import Board, bounds

# Beyond this a sum of scores could overflow.
_LARGEST = 1e100
# Each projection, with its default tolerance and steps. Both end about 1e-6 from the answer.
_PROJECTIONS = {"frank-wolfe": (frank_wolfe.project, 1e-12, 20_000), "admm": (admm.project, 1e-7, 1000)}


def best_tree(scores: ArrayLike, *, single_root: bool = True) -> Integers:
    """The heads of the tree with the highest sum of scores. A score of -inf forbids its arc."""
    arcs = checked(scores, forbidding=True)
    heads = np.empty(len(arcs), np.int64)
    if oracle.best(arcs, bool(single_root), oracle.room_for(len(arcs)), heads) == -np.inf:
        raise DataError("Every tree has an arc whose score is -inf. Forbid fewer arcs.")
    return heads[1:]


def best_labelled_tree(scores: ArrayLike, *, single_root: bool = True) -> tuple[Integers, Integers]:
    """The heads and the labels, from scores of [head, dependent, label]."""
    arcs = np.asarray(scores, np.float64)
    if arcs.ndim != 3 or not arcs.shape[2]:
        raise DataError(f"The scores have the shape {arcs.shape}. Give them as [head, dependent, label].")
    heads = best_tree(arcs.max(axis=2), single_root=single_root)
    return heads, arcs[heads, np.arange(1, len(arcs))].argmax(axis=1)


def best_spanning_tree(scores: ArrayLike) -> Integers:
    """The best undirected tree over all nodes, as the neighbour of each from 1 on that leads to node 0.

    An edge's score is read above the diagonal.
    """
    edges = np.triu(checked(np.triu(_square(scores)), forbidding=True))
    edges, nearest = edges + edges.T, np.empty(len(edges), np.int64)
    oracle.prim(edges, nearest, np.empty(len(edges)))
    if edges[nearest, np.arange(len(edges))].min() == -np.inf:
        raise DataError("Every tree has an edge whose score is -inf. Forbid fewer edges.")
    return nearest[1:]


def project(
    point: ArrayLike,
    method: str = "frank-wolfe",
    *,
    single_root: bool = True,
    tolerance: float | None = None,
    steps: int | None = None,
) -> Floats:
    """The arc marginals, of any distribution over trees, that are nearest to a point.

    "frank-wolfe" always returns such marginals, and its tolerance bounds their squared error. "admm"
    reaches them in the limit, and its tolerance is for its residuals. It warns if the steps run out first.
    """
    run, own_tolerance, own_steps = _PROJECTIONS[one_of("method", method, _PROJECTIONS)]
    tolerance = own_tolerance if tolerance is None else number_up_to("tolerance", tolerance)
    steps = own_steps if steps is None else whole_number("steps", steps, 1)
    arcs = checked(point)
    if method == "admm" and len(arcs) - 1 > admm.MOST_WORDS:
        raise UsageError(f'"admm" takes at most {admm.MOST_WORDS} words. Use "frank-wolfe".')
    near, done = run(centred(arcs), bool(single_root), tolerance, steps)
    if not done:
        warnings.warn(f"The projection did not converge in {steps:,} steps. Allow more.", RuntimeWarning, 2)
    return near.clip(0, 1)


def tree_marginals(scores: ArrayLike, *, single_root: bool = True) -> tuple[float, Floats]:
    """log Z and each arc's probability, where a tree has the probability exp(its score) / Z."""
    best_tree(scores, single_root=single_root)  # there must be one
    return log_sum_and_marginals(checked(scores, forbidding=True), bool(single_root))


def solve_game(
    scores: ArrayLike, *, single_root: bool = True, tolerance: float = 1e-6, rounds: int = 1000
) -> tuple[float, Floats, Floats]:
    """The value of max_q min_p n - <p, q> + <scores, q>, with the predictor's p and the adversary's q.

    The value less the gold tree's score is the robust loss. It warns if the rounds run out first.
    """
    arcs, tolerance = checked(scores), number_up_to("tolerance", tolerance)
    near, board = centred(arcs), Board.of(len(arcs), bool(single_root), 0.0)
    pair = game.solved(near, board, tolerance, game.checked_rounds(rounds))
    low, _, high = bounds(near, pair, board)
    if high - low > 2 * tolerance + 1e-9:
        warnings.warn(
            f"The game's value is known only to within {high - low:.2g}. Allow more rounds.",
            RuntimeWarning,
            2,
        )
    return bounds(arcs, pair, board)[1], pair[0], pair[1]


def _square(scores: ArrayLike) -> Floats:
    arcs = np.asarray(scores, np.float64).copy()
    if arcs.ndim != 2 or not 2 <= len(arcs) == arcs.shape[1]:
        raise DataError(f"The array has the shape {arcs.shape}. For n words it must be (n + 1, n + 1).")
    return arcs


def checked(scores: ArrayLike, forbidding: bool = False) -> Floats:
    """A copy, with 0 where there is no arc."""
    arcs = _square(scores)
    arcs[:, 0] = arcs.flat[:: len(arcs) + 1] = 0
    if not np.abs(arcs).max() <= _LARGEST:
        bad = ~(np.abs(arcs) <= _LARGEST) & ~(forbidding & (arcs == -np.inf))
        for head, word in np.argwhere(bad)[:1]:
            raise DataError(
                f"The arc from {head} to {word} has the score {arcs[head, word]}. "
                f"Give numbers within ±{_LARGEST:g}."
            )
    return arcs


def centred(arcs: Floats) -> Floats:
    """Each word has one head, so its scores can all move alike. Near 0 they lose least to rounding."""
    legal = ~np.eye(len(arcs), dtype=bool)
    near: Floats = (arcs - arcs.max(axis=0, where=legal, initial=-np.inf)) * legal
    return near
