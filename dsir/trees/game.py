"""One sentence's game without smoothing, by double oracle: solve it among a few trees, and add better ones.

The small game is a linear program: with payoffs M > 0, maximise sum(x) subject to M'x <= 1. Its tableau is
kept from round to round, so that a new tree costs a few pivots and not a new solution. Row 0 is the
objective and column 0 the limits. Every other line is labelled by a tree: from 1 up for the predictor's,
from -1 down for the adversary's. Whatever one player does to the tableau, the other does to its transpose,
with the other sign.
"""

import numpy as np

from dsir.errors import UsageError
from dsir.options import whole_number
from dsir.simd.jit import Floats, Integers, helper, kernel
from dsir.trees.oracle import best, differing, total
from dsir.trees.play import Board, adversary_gain, played, predictor_gain

TOLERANCE, ROUNDS = 0.01, 200  # the paper's, for training
_MOST_ROUNDS = 10_000  # the tableau has their square
_TINY = 1e-12
_LEAST_PIVOT = 1e-8


def checked_rounds(rounds: object) -> int:
    if (count := whole_number("rounds", rounds, 1)) > _MOST_ROUNDS:
        raise UsageError(f"rounds must be at most {_MOST_ROUNDS:,}. Raise the tolerance instead.")
    return count


def solved(scores: Floats, board: Board, tolerance: float, rounds: int = ROUNDS) -> Floats:
    """p and q. With smoothing the game is no linear program, so it is played, in turns that cost far less."""
    if board.smoothing:
        return played(scores, board, 5 * rounds)
    return _double_oracle(scores, board, tolerance, rounds)


def _double_oracle(scores: Floats, board: Board, tolerance: float, rounds: int) -> Floats:
    """Until neither player can gain more than the tolerance, or for so many rounds."""
    size, lines = len(scores), rounds + 2
    pair, trees = np.empty((2, size, size)), np.empty((2 * lines, size), np.int64)
    tableau, labels = np.empty((lines, lines)), np.zeros((2, lines), np.int64)
    _rounds(scores, board, tolerance, pair, trees, tableau, labels, np.empty(2 * lines))
    return pair


@kernel
def _rounds(
    scores: Floats,
    board: Board,
    tolerance: float,
    pair: Floats,
    trees: Integers,
    tableau: Floats,
    labels: Integers,
    payoffs: Floats,
) -> None:
    """`trees` and `payoffs` are indexed by label, so the adversary's count from the end."""
    size, p, q = len(scores), pair[0], pair[1]
    # The adversary never adds a tree that is n worse than the best, so the payoffs stay above 0.
    shift = size - best(scores, board.single_root, board.room, board.heads)
    tableau[0, 0], rows, columns = 0.0, 1, 1
    for _ in range(len(tableau) - 1):
        lines = rows + columns
        if rows == 1 or adversary_gain(scores, p, q, board) > tolerance:
            for k in range(1, columns):
                payoffs[k] = differing(trees[k], board.heads) + total(scores, board.heads) + shift
            _copy(board.heads, trees[-rows])
            _join(tableau.T, labels[1], labels[0], columns, rows, payoffs, -1)
            rows += 1
            _mix(tableau, labels, rows, columns, trees, pair)
        if columns == 1 or predictor_gain(p, q, board) > tolerance:
            for k in range(1, rows):
                payoffs[-k] = differing(trees[-k], board.heads) + total(scores, trees[-k]) + shift
            _copy(board.heads, trees[columns])
            _join(tableau, labels[0], labels[1], rows, columns, payoffs, 1)
            columns += 1
            _mix(tableau, labels, rows, columns, trees, pair)
        if rows + columns == lines:
            return


@helper
def _copy(heads: Integers, to: Integers) -> None:
    for word in range(len(heads)):
        to[word] = heads[word]


@kernel
def _join(
    tableau: Floats, down: Integers, across: Integers, rows: int, new: int, payoffs: Floats, sign: int
) -> None:
    """Add a column for a tree with these payoffs against the opponent's, and pivot to the optimum."""
    across[new] = sign * new
    for i in range(rows):
        entry = -sign if i == 0 else payoffs[down[i]] if sign * down[i] < 0 else 0.0
        for j in range(1, new):
            if sign * across[j] < 0:
                entry += sign * payoffs[across[j]] * tableau[i, j]
        tableau[i, new] = entry
    for _ in range(20 * (rows + new)):  # a limit, in case ties make it cycle
        column = _entering(tableau, rows, new + 1)
        row = _leaving(tableau, rows, column, sign) if column else 0
        if not row:
            return
        if sign > 0:
            _pivot(tableau, rows, new + 1, row, column)
        else:  # the same, along the lines that lie together in memory
            _pivot(tableau.T, new + 1, rows, column, row)
        down[row], across[column] = across[column], down[row]


@helper
def _entering(tableau: Floats, rows: int, columns: int) -> int:
    """The steepest edge, which takes fewer pivots than the largest coefficient does."""
    column, steepest = 0, 0.0
    for j in range(1, columns):
        if tableau[0, j] < -_TINY:
            square = 1.0
            for i in range(1, rows):
                square += tableau[i, j] ** 2
            if tableau[0, j] ** 2 > steepest * square:
                column, steepest = j, tableau[0, j] ** 2 / square
    return column


@helper
def _leaving(tableau: Floats, rows: int, column: int, sign: int) -> int:
    """Harris's test: among the rows that bind first, within rounding, the one with the largest pivot."""
    reach, row, largest = np.inf, 0, _LEAST_PIVOT
    for i in range(1, rows):
        if sign * tableau[i, column] > _LEAST_PIVOT:
            reach = min(reach, (max(tableau[i, 0], 0.0) + _TINY) / (sign * tableau[i, column]))
    for i in range(1, rows):
        pivot = sign * tableau[i, column]
        if pivot > largest and tableau[i, 0] <= reach * pivot:
            row, largest = i, pivot
    return row


@kernel
def _pivot(tableau: Floats, rows: int, columns: int, row: int, column: int) -> None:
    scale, chosen = 1 / tableau[row, column], tableau[row]
    for i in range(rows):
        if i != row:
            other, factor = tableau[i], tableau[i, column] * scale
            for j in range(columns):
                other[j] -= factor * chosen[j]
            other[column] = -factor
    for j in range(columns):
        chosen[j] *= scale
    chosen[column] = scale


@kernel
def _mix(tableau: Floats, labels: Integers, rows: int, columns: int, trees: Integers, pair: Floats) -> None:
    """Read each player's marginals off the tableau."""
    size = trees.shape[1]
    for player, (count, sign) in enumerate(((rows, 1), (columns, -1))):
        mass, marginals = _TINY**2, pair[player]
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
