"""--quality-filter: the rules of Xie et al. (2023), on the tokens of the `fast` features."""

import string
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features import tokenizer
from dsir.features.documents import Documents
from dsir.features.hashing import hash_tokens
from dsir.features.ngrams import scratch_for
from dsir.features.tokenizer import CharacterTable, tokenize
from dsir.filters.base import Filter
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get

# A hash table has two rows of this many slots: the tokens' hashes, and their values, which are 0 in a free
# slot.
_SLOTS = 2048
_UNINFORMATIVE = 1
_DIGIT = 2
_Scratch = tuple[Bytes, UInt32s, UInt32s, UInt32s]


def _token_kinds() -> Integers:
    """Return a hash table that marks stop words and punctuation as uninformative, and digits as digits."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    kinds = np.zeros((2, _SLOTS), np.int64)
    uninformative = sorted({*ENGLISH_STOP_WORDS, *string.punctuation})
    for tokens, kind in ((uninformative, _UNINFORMATIVE), (string.digits, _DIGIT)):
        batch = Batch.of([" ".join(tokens)])
        _add_tokens(batch.data, batch.offsets[1], tokenizer.frozen_table(), scratch_for(batch), kind, kinds)
    return kinds


@dataclass(frozen=True)
class QualityFilter(Filter):
    """Drops documents by their length, repetition, and shares of informative tokens and digits."""

    name: ClassVar[str] = "quality_filter"
    token_kinds: Integers = field(default_factory=_token_kinds)

    def drops(self, documents: Documents) -> NDArray[np.bool_]:
        texts = documents.texts
        passed = np.empty(len(texts), bool)
        counts = np.empty((2, _SLOTS), np.int64)
        _check(
            texts.data,
            texts.offsets,
            tokenizer.frozen_table(),
            scratch_for(texts),
            self.token_kinds,
            counts,
            passed,
        )
        return ~passed


@helper
def _slot(slots: Integers, token: int) -> int:
    """Return the slot of a hash table that holds `token`, or the free slot that would."""
    at = token % _SLOTS
    while slots[1, at] and slots[0, at] != token:
        at = (at + 1) % _SLOTS
    return at


@kernel
def _add_tokens(
    data: Bytes, size: int, table: CharacterTable, scratch: _Scratch, kind: int, kinds: Integers
) -> None:
    text, starts, ends, hashes = scratch
    tokens = tokenize(data, 0, size, table, text, starts, ends)
    hash_tokens(text, starts, ends, tokens, 0, hashes)
    for t in range(tokens):
        at = _slot(kinds, get(hashes, t))
        kinds[0, at] = get(hashes, t)
        kinds[1, at] = kind


@kernel
def _check(
    data: Bytes,
    offsets: Integers,
    table: CharacterTable,
    scratch: _Scratch,
    kinds: Integers,
    counts: Integers,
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
            counts[1, at] = 0
        commonest = informative = digits = 0
        for t in range(tokens):
            token = get(hashes, t)
            at = _slot(counts, token)
            counts[0, at] = token
            counts[1, at] += 1
            commonest = max(commonest, counts[1, at])
            kind = kinds[1, _slot(kinds, token)]
            informative += kind != _UNINFORMATIVE
            digits += kind == _DIGIT
        passed[document] = (
            0.02 < commonest / tokens < 0.2 and 0.3 < informative / tokens < 0.7 and digits / tokens < 0.2
        )
