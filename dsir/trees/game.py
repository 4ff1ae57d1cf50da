"""Solves one sentence's game by double oracle: solve it among a few trees, add better ones, and repeat.

The restricted game is a linear program: with payoffs M > 0, maximise sum(x) subject to M'x <= 1. Its simplex
tableau is kept from round to round, so a new tree costs a few pivots and not a new solution. Row 0 is the
objective and column 0 the right-hand side. Every other row and column is labelled by a tree: from 1 up for
the predictor's trees, and from -1 down for the adversary's. Whatever one player does to the tableau, the
other does to its transpose, with the opposite sign.
"""

import numpy as np

from dsir.errors import UsageError
from dsir.options import whole_number
from dsir.simd.jit import Floats, Integers, helper, kernel
from dsir.trees.oracle import decode, hamming, tree_score
from dsir.trees.play import SentenceGame, adversary_gain, play, predictor_gain

# The paper's tolerance and rounds for training.
TOLERANCE = 0.01
ROUNDS = 200
_MAX_ROUNDS = 10_000  # the tableau's memory is quadratic in the rounds
_EPSILON = 1e-12
_MIN_PIVOT = 1e-8


def solve(scores: Floats, game: SentenceGame, tolerance: float, rounds: int = ROUNDS) -> Floats:
    """Return the strategies p and q, once neither player can gain more than `tolerance` or after `rounds`."""
    if game.smoothing:
        # The smoothed game is not a linear program, so it is played in turns, which cost far less.
        return play(scores, game, 5 * rounds)
    size = len(scores)
    capacity = rounds + 2
    strategies = np.empty((2, size, size))
    trees = np.empty((2 * capacity, size), np.int64)
    tableau = np.empty((capacity, capacity))
    labels = np.zeros((2, capacity), np.int64)
    _double_oracle(scores, game, tolerance, strategies, trees, tableau, labels, np.empty(2 * capacity))
    return strategies


def checked_rounds(rounds: object) -> int:
    """Return a user's `rounds` as an int, or raise a UsageError."""
    count = whole_number("rounds", rounds, 1)
    if count > _MAX_ROUNDS:
        raise UsageError(f"rounds must be at most {_MAX_ROUNDS:,}. Raise the tolerance instead.")
    return count


@kernel
def _double_oracle(
    scores: Floats,
    game: SentenceGame,
    tolerance: float,
    strategies: Floats,
    trees: Integers,
    tableau: Floats,
    labels: Integers,
    payoffs: Floats,
) -> None:
    """`trees` and `payoffs` are indexed by label, so the adversary's entries count from the end."""
    p = strategies[0]
    q = strategies[1]
    # The adversary never adds a tree that is n worse than the best, so the shifted payoffs stay above 0.
    shift = len(scores) - decode(scores, game.single_root, game.workspace, game.heads)
    tableau[0, 0] = 0.0
    rows = columns = 1
    for _ in range(len(tableau) - 1):
        previous_size = rows + columns
        if rows == 1 or adversary_gain(scores, p, q, game) > tolerance:
            for k in range(1, columns):
                payoffs[k] = hamming(trees[k], game.heads) + tree_score(scores, game.heads) + shift
            _copy(game.heads, trees[-rows])
            _add_column(tableau.T, labels[1], labels[0], columns, rows, payoffs, -1)
            rows += 1
            _read_strategies(tableau, labels, rows, columns, trees, strategies)
        if columns == 1 or predictor_gain(p, q, game) > tolerance:
            for k in range(1, rows):
                payoffs[-k] = hamming(trees[-k], game.heads) + tree_score(scores, trees[-k]) + shift
            _copy(game.heads, trees[columns])
            _add_column(tableau, labels[0], labels[1], rows, columns, payoffs, 1)
            columns += 1
            _read_strategies(tableau, labels, rows, columns, trees, strategies)
        if rows + columns == previous_size:
            return


@helper
def _copy(heads: Integers, destination: Integers) -> None:
    for word in range(len(heads)):
        destination[word] = heads[word]


@kernel
def _add_column(
    tableau: Floats,
    row_labels: Integers,
    column_labels: Integers,
    rows: int,
    new: int,
    payoffs: Floats,
    sign: int,
) -> None:
    """Add column `new` for a tree with these payoffs against the opponent's, and pivot to the optimum."""
    column_labels[new] = sign * new
    for i in range(rows):
        entry = 0.0
        if i == 0:
            entry = -sign
        elif sign * row_labels[i] < 0:
            entry = payoffs[row_labels[i]]
        for j in range(1, new):
            if sign * column_labels[j] < 0:
                entry += sign * payoffs[column_labels[j]] * tableau[i, j]
        tableau[i, new] = entry
    for _ in range(20 * (rows + new)):  # a limit, in case ties make the pivots cycle
        column = _entering_column(tableau, rows, new + 1)
        row = _leaving_row(tableau, rows, column, sign) if column else 0
        if not row:
            return
        if sign > 0:
            _pivot(tableau, rows, new + 1, row, column)
        else:  # the same pivot, along the axis that is contiguous in memory
            _pivot(tableau.T, new + 1, rows, column, row)
        row_labels[row], column_labels[column] = column_labels[column], row_labels[row]


@helper
def _entering_column(tableau: Floats, rows: int, columns: int) -> int:
    """Choose the steepest edge, which takes fewer pivots than the largest coefficient. 0 means optimal."""
    column = 0
    steepest = 0.0
    for j in range(1, columns):
        if tableau[0, j] < -_EPSILON:
            squared_norm = 1.0
            for i in range(1, rows):
                squared_norm += tableau[i, j] ** 2
            if tableau[0, j] ** 2 > steepest * squared_norm:
                column = j
                steepest = tableau[0, j] ** 2 / squared_norm
    return column


@helper
def _leaving_row(tableau: Floats, rows: int, column: int, sign: int) -> int:
    """Apply Harris's ratio test: of the rows that bind first, within rounding, choose the largest pivot."""
    min_ratio = np.inf
    for i in range(1, rows):
        if sign * tableau[i, column] > _MIN_PIVOT:
            min_ratio = min(min_ratio, (max(tableau[i, 0], 0.0) + _EPSILON) / (sign * tableau[i, column]))
    row = 0
    largest = _MIN_PIVOT
    for i in range(1, rows):
        pivot = sign * tableau[i, column]
        if pivot > largest and tableau[i, 0] <= min_ratio * pivot:
            row = i
            largest = pivot
    return row


@kernel
def _pivot(tableau: Floats, rows: int, columns: int, row: int, column: int) -> None:
    scale = 1 / tableau[row, column]
    pivot_row = tableau[row]
    for i in range(rows):
        if i != row:
            other_row = tableau[i]
            factor = tableau[i, column] * scale
            for j in range(columns):
                other_row[j] -= factor * pivot_row[j]
            other_row[column] = -factor
    for j in range(columns):
        pivot_row[j] *= scale
    pivot_row[column] = scale


@kernel
def _read_strategies(
    tableau: Floats, labels: Integers, rows: int, columns: int, trees: Integers, strategies: Floats
) -> None:
    """Read each player's arc marginals off the tableau."""
    size = trees.shape[1]
    for player, (count, sign) in enumerate(((rows, 1), (columns, -1))):
        mass = _EPSILON**2
        marginals = strategies[player]
        marginals.fill(0.0)
        for k in range(1, count):
            weight = tableau[0, k] if player else tableau[k, 0]
            if sign * labels[player, k] > 0 and weight > 0:
                mass += weight
                for word in range(1, size):
                    marginals[trees[labels[player, k], word], word] += weight
        for head in range(size):
            for word in range(size):
                marginals[head, word] /= mass
