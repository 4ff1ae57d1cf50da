"""The embedded proxy: an interpolated Kneser-Ney model that learns online from weighted counts.

With c the summed weights of an n-gram, f the weight that it first came with, and C and F the sums of these
over its context,

    p(token | context) = (c - d f + (d F + s) p(token | shorter context)) / (C + s)

A shorter n-gram is counted only when the longer one is new. With weights of 1 and no strength s, that is
Kneser and Ney's model with the discount d.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dsir.features.hashing import START, STIR
from dsir.features.subwords import Tokens
from dsir.proxies.training import Baseline, State
from dsir.proxies.windows import PADDING, Windows, predicted
from dsir.simd.jit import Floats, Integers, helper, kernel
from dsir.simd.vectors import fold_multiply

ORDER, DISCOUNT, STRENGTH = 3, 0.8, 1.0

# A slot of the table is an n-gram's hash, with its c and f as an event and its C and F as a context.
# Slot 0 is the empty n-gram. Slot 1 stays blank, and stands for any n-gram that was never seen.
_COUNT, _FIRST, _COUNTS, _FIRSTS = range(4)
_EMPTY, _UNSEEN = 0, 1
_Numbers = NDArray[np.float32]


class Ngrams:
    def __init__(self, vocabulary: int, tokens: int, order: int = ORDER) -> None:
        """A model with room to learn from `tokens` tokens."""
        self._vocabulary, self._order, self._room = vocabulary, order, tokens
        most = min(2 * tokens, vocabulary) + sum(min(tokens, vocabulary**n) for n in range(2, order + 1))
        self._keys = np.zeros(most + most // 4 + 3, np.int64)
        self._numbers = np.zeros((len(self._keys), 4), np.float32)

    def losses(self, windows: Tokens) -> Floats:
        losses, slots = np.zeros((len(windows), windows.shape[1] - 1)), np.zeros(self._order + 1, np.int64)
        _score(self._keys, self._numbers, slots, self._vocabulary, windows, losses)
        return losses

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        self._room -= int(predicted(windows).sum())
        if self._room < 0:
            raise ValueError("the model was given more tokens than it has room for")
        _learn(self._keys, self._numbers, np.zeros(self._order + 1, np.int64), windows, weights)

    def state(self) -> State:
        return {"keys": self._keys, "numbers": self._numbers, "room": np.array(self._room)}

    def restore(self, state: State) -> None:
        self._keys[:], self._numbers[:], self._room = state["keys"], state["numbers"], int(state["room"])


def bigram_baseline(texts: Windows, vocabulary: int) -> Baseline:
    """Scores each domain by a bigram model of its own text, which estimates its entropy."""
    models = []
    for part in texts.each():
        models.append(Ngrams(vocabulary, part.size, order=2))
        models[-1].step(part, np.ones(len(part)), 0)
    return lambda windows, owners: np.concatenate(
        [models[owner].losses(windows[owners == owner]) for owner in np.unique(owners)]
    )


@helper
def _extended(keys: Integers, slot: int, token: int, add: bool) -> int:
    """The slot of the n-gram in `slot` followed by `token`."""
    key = fold_multiply((slot << 32 | token) ^ START, STIR) | 1
    at = 2 + ((key >> 32 & 0x7FFFFFFF) * (len(keys) - 2) >> 31)
    while keys[at] != key and keys[at] != 0:
        at = at + 1 if at + 1 < len(keys) else 2
    if add:
        keys[at] = key
    return at if keys[at] else _UNSEEN


@kernel
def _score(
    keys: Integers, numbers: _Numbers, slots: Integers, vocabulary: int, windows: Tokens, losses: Floats
) -> None:
    """`slots[n]` follows the last n tokens."""
    for row in range(len(windows)):
        slots[1] = _extended(keys, _EMPTY, windows[row, 0], False)
        for at in range(1, windows.shape[1]):
            if windows[row, at] == PADDING:
                break
            chance, left = 0.0, 1.0
            for n in range(min(at + 1, len(slots) - 1), 0, -1):
                context = slots[n - 1]
                slots[n] = (
                    _UNSEEN if context == _UNSEEN else _extended(keys, context, windows[row, at], False)
                )
                left /= numbers[context, _COUNTS] + STRENGTH
                chance += left * (numbers[slots[n], _COUNT] - DISCOUNT * numbers[slots[n], _FIRST])
                left *= DISCOUNT * numbers[context, _FIRSTS] + STRENGTH
            losses[row, at - 1] = -math.log(chance + left / vocabulary)


@kernel
def _learn(keys: Integers, numbers: _Numbers, slots: Integers, windows: Tokens, weights: Floats) -> None:
    for row in range(len(windows)):
        slots[1] = _extended(keys, _EMPTY, windows[row, 0], True)
        for at in range(1, windows.shape[1]):
            if windows[row, at] == PADDING:
                break
            weight = weights[row]
            for n in range(min(at + 1, len(slots) - 1), 0, -1):
                context = slots[n - 1]
                slots[n] = _extended(keys, context, windows[row, at], True)
                first = weight if numbers[slots[n], _COUNT] == 0 else 0.0
                numbers[slots[n], _COUNT] += weight
                numbers[slots[n], _FIRST] += first
                numbers[context, _COUNTS] += weight
                numbers[context, _FIRSTS] += first
                weight = first
