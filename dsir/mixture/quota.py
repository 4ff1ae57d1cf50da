"""Which of a domain's rows make up an amount of tokens, decided in one pass.

Every row is taken a whole number of times, and once more if its lot is low enough. The cut-off lies near the
fraction of an epoch that is left. So rows well below that are taken at once, and only those near it wait.
"""

import math
from dataclasses import dataclass

import numpy as np

from dsir.compiled.jit import Floats, Integers


@dataclass(frozen=True)
class Quota:
    tokens: int
    copies: int
    low: float  # lots from here to `high` are marginal
    high: float

    @classmethod
    def of(cls, tokens: int, available: int, squares: int, longest: int) -> "Quota":
        """For a domain whose rows' lengths have this sum, sum of squares and maximum."""
        copies, rest = divmod(tokens, available)
        # By Bernstein's inequality, the cut-off is outside this less than once in a million times.
        margin = (6 * math.sqrt(rest / available * squares) + 30 * longest) / available if rest else 0
        return cls(tokens, copies, rest / available - margin, rest / available + margin)


def fill(lots: Floats, sizes: Integers, room: int) -> Integers:
    """Rows in order of lot while they fit, then later ones that do, and one more if that comes nearer."""
    order = np.argsort(lots, kind="stable")
    taken = []
    while len(order := order[sizes[order] <= room]):
        count = np.searchsorted(np.cumsum(sizes[order]), room, "right")
        taken.append(order[:count])
        order, room = order[count:], room - int(sizes[taken[-1]].sum())
    rows = np.concatenate([np.empty(0, np.int64), *taken])
    left = np.setdiff1d(np.arange(len(lots)), rows)
    if len(left) and sizes[shortest := left[sizes[left].argmin()]] < 2 * room:
        return np.append(rows, shortest)
    return rows
