"""The quality filter of Xie et al. (2023), on the tokens of the `fast` features."""

import string

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features import tokenizer
from dsir.features.hashing import hash_tokens
from dsir.features.ngrams import scratch_for
from dsir.features.tokenizer import Table, tokenize
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get

_SLOTS = 2048  # of a hash table that holds the known tokens, or one document's
_DULL, _DIGIT = 1, 2


class QualityFilter:
    def __init__(self) -> None:
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        self.dull = sorted({*ENGLISH_STOP_WORDS, *string.punctuation})
        self._known = np.zeros((2, _SLOTS), np.int64)
        for tokens, kind in ((self.dull, _DULL), (string.digits, _DIGIT)):
            batch = Batch.of([" ".join(tokens)])
            _learn(batch.data, batch.offsets[1], tokenizer.frozen(), scratch_for(batch), kind, self._known)

    def passes(self, batch: Batch) -> NDArray[np.bool_]:
        passed, seen = np.empty(len(batch), bool), np.empty((2, _SLOTS), np.int64)
        _judge(batch.data, batch.offsets, tokenizer.frozen(), scratch_for(batch), self._known, seen, passed)
        return passed


@helper
def _slot(slots: Integers, token: int) -> int:
    """Row 0 of `slots` has the tokens' hashes, and row 1 their values, which are 0 where a slot is free."""
    at = token % _SLOTS
    while slots[1, at] and slots[0, at] != token:
        at = (at + 1) % _SLOTS
    return at


@kernel
def _learn(
    data: Bytes,
    size: int,
    table: Table,
    scratch: tuple[Bytes, UInt32s, UInt32s, UInt32s],
    kind: int,
    known: Integers,
) -> None:
    text, starts, ends, hashes = scratch
    tokens = tokenize(data, 0, size, table, text, starts, ends)
    hash_tokens(text, starts, ends, tokens, 0, hashes)
    for t in range(tokens):
        at = _slot(known, get(hashes, t))
        known[0, at], known[1, at] = get(hashes, t), kind


@kernel
def _judge(
    data: Bytes,
    offsets: Integers,
    table: Table,
    scratch: tuple[Bytes, UInt32s, UInt32s, UInt32s],
    known: Integers,
    seen: Integers,
    passed: NDArray[np.bool_],
) -> None:
    text, starts, ends, hashes = scratch
    for document in range(len(passed)):
        tokens = tokenize(data, offsets[document], offsets[document + 1], table, text, starts, ends)
        passed[document] = False
        if not 40 < tokens < 500:
            continue
        hash_tokens(text, starts, ends, tokens, 0, hashes)
        for at in range(_SLOTS):
            seen[1, at] = 0
        commonest = informative = digits = 0
        for t in range(tokens):
            token = get(hashes, t)
            at = _slot(seen, token)
            seen[0, at], seen[1, at] = token, seen[1, at] + 1
            commonest = max(commonest, seen[1, at])
            kind = known[1, _slot(known, token)]
            informative += kind != _DULL
            digits += kind == _DIGIT
        passed[document] = (
            0.02 < commonest / tokens < 0.2 and 0.3 < informative / tokens < 0.7 and digits / tokens < 0.2
        )
