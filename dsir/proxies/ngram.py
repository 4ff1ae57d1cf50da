"""The default proxy: an interpolated Kneser-Ney model that learns online from weighted counts.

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
from dsir.proxies.training import Baseline, Proxy, ProxySpec, ProxyState
from dsir.proxies.windows import PADDING, Windows, predicted_tokens
from dsir.simd.jit import Floats, Integers, helper, kernel
from dsir.simd.vectors import fold_multiply

ORDER = 3
DISCOUNT = 0.8
STRENGTH = 1.0

# A slot of the hash table has an n-gram's key and four counts: c and f as an event, C and F as a context.
_COUNT, _FIRST, _CONTEXT_COUNT, _CONTEXT_FIRST = range(4)
_EMPTY = 0  # the slot of the empty n-gram
_UNSEEN = 1  # a slot that stays blank, and stands for any n-gram that was never seen
_Counts = NDArray[np.float32]


class NgramProxy:
    """A `Proxy` whose hash table is large enough to learn from `max_tokens` tokens."""

    def __init__(self, vocabulary_size: int, max_tokens: int, order: int = ORDER) -> None:
        self._vocabulary_size = vocabulary_size
        self._order = order
        self._tokens_left = max_tokens
        max_ngrams = min(2 * max_tokens, vocabulary_size)
        max_ngrams += sum(min(max_tokens, vocabulary_size**n) for n in range(2, order + 1))
        self._keys = np.zeros(max_ngrams + max_ngrams // 4 + 3, np.int64)
        self._counts = np.zeros((len(self._keys), 4), np.float32)

    def losses(self, windows: Tokens) -> Floats:
        losses = np.zeros((len(windows), windows.shape[1] - 1))
        slots = np.zeros(self._order + 1, np.int64)
        _score(self._keys, self._counts, slots, self._vocabulary_size, windows, losses)
        return losses

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        self._tokens_left -= int(predicted_tokens(windows).sum())
        if self._tokens_left < 0:
            raise ValueError("the model was given more tokens than its table was made for")
        _learn(self._keys, self._counts, np.zeros(self._order + 1, np.int64), windows, weights)

    def state(self) -> ProxyState:
        return {"keys": self._keys, "counts": self._counts, "tokens_left": np.array(self._tokens_left)}

    def restore(self, state: ProxyState) -> None:
        self._keys[:] = state["keys"]
        self._counts[:] = state["counts"]
        self._tokens_left = int(state["tokens_left"])


def new_ngram_proxy(spec: ProxySpec, vocabulary_size: int, seed: int) -> Proxy:
    """Make a proxy for one run of `spec`. This is a `ProxyFactory`, though counting needs no seed."""
    return NgramProxy(vocabulary_size, spec.tokens)


def bigram_baseline(texts: Windows, vocabulary_size: int) -> Baseline:
    """Return a baseline that scores each domain by a bigram model of its text, to estimate its entropy."""
    models = []
    for text in texts.by_text():
        model = NgramProxy(vocabulary_size, text.size, order=2)
        model.step(text, np.ones(len(text)), 0)
        models.append(model)
    return lambda windows, domains: np.concatenate(
        [models[domain].losses(windows[domains == domain]) for domain in np.unique(domains)]
    )


@helper
def _slot_of(keys: Integers, context: int, token: int, add: bool) -> int:
    """Find the slot of the n-gram that is the one in slot `context`, followed by `token`."""
    key = fold_multiply((context << 32 | token) ^ START, STIR) | 1
    slot = 2 + ((key >> 32 & 0x7FFFFFFF) * (len(keys) - 2) >> 31)
    while keys[slot] != key and keys[slot] != 0:
        slot = slot + 1 if slot + 1 < len(keys) else 2
    if add:
        keys[slot] = key
    return slot if keys[slot] else _UNSEEN


@kernel
def _score(
    keys: Integers, counts: _Counts, slots: Integers, vocabulary_size: int, windows: Tokens, losses: Floats
) -> None:
    """Fill in `losses`. Here and in `_learn`, `slots[n]` is the slot of the last n tokens."""
    for row in range(len(windows)):
        slots[1] = _slot_of(keys, _EMPTY, windows[row, 0], False)
        for column in range(1, windows.shape[1]):
            token = windows[row, column]
            if token == PADDING:
                break
            probability = 0.0
            backoff = 1.0
            for n in range(min(column + 1, len(slots) - 1), 0, -1):
                context = slots[n - 1]
                slots[n] = _UNSEEN if context == _UNSEEN else _slot_of(keys, context, token, False)
                backoff /= counts[context, _CONTEXT_COUNT] + STRENGTH
                probability += backoff * (counts[slots[n], _COUNT] - DISCOUNT * counts[slots[n], _FIRST])
                backoff *= DISCOUNT * counts[context, _CONTEXT_FIRST] + STRENGTH
            losses[row, column - 1] = -math.log(probability + backoff / vocabulary_size)


@kernel
def _learn(keys: Integers, counts: _Counts, slots: Integers, windows: Tokens, weights: Floats) -> None:
    for row in range(len(windows)):
        slots[1] = _slot_of(keys, _EMPTY, windows[row, 0], True)
        for column in range(1, windows.shape[1]):
            if windows[row, column] == PADDING:
                break
            weight = weights[row]
            for n in range(min(column + 1, len(slots) - 1), 0, -1):
                context = slots[n - 1]
                slots[n] = _slot_of(keys, context, windows[row, column], True)
                first = weight if counts[slots[n], _COUNT] == 0 else 0.0
                counts[slots[n], _COUNT] += weight
                counts[slots[n], _FIRST] += first
                counts[context, _CONTEXT_COUNT] += weight
                counts[context, _CONTEXT_FIRST] += first
                weight = first
