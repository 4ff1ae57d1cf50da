"""Turning texts into token ids, with the fastest library that gives the ids of `tokenizers`.

That is gigatoken for most byte-pair vocabularies. It ignores some settings of a tokenizer.json without an
error, so it is used only if both libraries agree on a set of test texts. They also know different versions of
Unicode. So each character is tried in both when it first occurs, and `tokenizers` encodes the few texts that
have one on which they differ.
"""

import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.simd.jit import Integers

GIGATOKEN = "gigatoken"
TOKENIZERS = "tokenizers"

# gigatoken keeps the tokens of every word that it has seen. A new encoder after this many bounds its memory.
_TOKENS_PER_ENCODER = 1 << 25
_TEST_TEXTS = (
    "The quick brown fox, who's been here since 1987, WON'T jump: it's 3.14159 m high (or 1,234,567 nm).",
    " a leading space,  two,   three,\ta tab,\r\nlines\n\n\nand a trailing one ",
    "\n    def mainLoop(x_1):\n\t\treturn {'key': [x_1**2 // 10]}  # ----------- /path/to/file.txt\n",
    "Café cafe\u0301 ﬁne Ⅻ ½ ＡＢＣ １２３ İstanbul straße ΟΔΟΣ Привет, мир!",
    "▁ \u00a0\u2003\u200b\ufeff\x00\x7f",
    "雨が降る。東京タワー、한국어 문장 ภาษาไทย हिन्दी مرحبا ١٢٣ שלום 😀👩‍👩‍👧 𝔘𝔫𝔦",
    "x",
    " ",
)
# Shows whether a character counts as a letter, a digit or a space, and how it is ordered among accents.
_AROUND_CHARACTER = "{0}'s a{0}\u0323 1{0} {0}\u0334 "
_UNTRIED, _SAME, _DIFFERENT = range(3)


class Encoded(NamedTuple):
    """The tokens of some texts."""

    ids: NDArray[np.uint32]  # end to end
    lengths: Integers  # of each text

    @classmethod
    def of(cls, texts: list[NDArray[np.uint32]]) -> "Encoded":
        """Join the ids of each of some texts."""
        return cls(
            np.concatenate([np.empty(0, np.uint32), *texts]), np.array(list(map(len, texts)), np.int64)
        )

    def split(self) -> list[NDArray[np.uint32]]:
        """Return the ids of each text."""
        return np.split(self.ids, np.cumsum(self.lengths))[:-1]


Encode = Callable[[Batch], Encoded]


def encoder(library: str, definition: str) -> Encode:
    """Return a function that any thread may call, given the text of a tokenizer.json."""
    return _CheckedGigatoken(definition).encode if library == GIGATOKEN else _tokenizers(definition)


class _CheckedGigatoken:
    """gigatoken, with `tokenizers` for the texts that it would encode otherwise."""

    def __init__(self, definition: str) -> None:
        self._definition = definition
        self._reference = _tokenizers(definition)
        self._verdicts = np.full(sys.maxunicode + 1, _UNTRIED, np.uint8)  # by code point
        # An encoder serves one thread at a time. Each has the number of tokens that it has made.
        self._idle: list[tuple[Encode, int]] = []

    def encode(self, texts: Batch) -> Encoded:
        encoded = self._encode_unchecked(texts)
        doubtful = self._with_different_characters(texts)
        if not len(doubtful):
            return encoded
        by_text = encoded.split()
        for k, ids in zip(doubtful.tolist(), self._reference(texts.take(doubtful)).split(), strict=True):
            by_text[k] = ids
        return Encoded.of(by_text)

    def _encode_unchecked(self, texts: Batch) -> Encoded:
        try:
            encode, tokens = self._idle.pop()
        except IndexError:
            encode = _gigatoken(self._definition)
            tokens = 0
        encoded = encode(texts)
        tokens += len(encoded.ids)
        if tokens < _TOKENS_PER_ENCODER:
            self._idle.append((encode, tokens))
        return encoded

    def _with_different_characters(self, texts: Batch) -> Integers:
        """Return the indices of the texts that have a character on which the libraries differ."""
        data = np.asarray(texts.joined)
        is_outside_ascii = data >= 0x80
        characters = data[is_outside_ascii]
        code_points = np.frombuffer(characters.tobytes().decode().encode("utf-32-le"), "<u4")
        untried = np.unique(code_points[self._verdicts[code_points] == _UNTRIED])
        if len(untried):
            tests = Batch.of(_AROUND_CHARACTER.format(chr(code_point)) for code_point in untried.tolist())
            is_same = map(
                np.array_equal, self._encode_unchecked(tests).split(), self._reference(tests).split()
            )
            self._verdicts[untried] = np.where(list(is_same), _SAME, _DIFFERENT)
        is_different = self._verdicts[code_points] == _DIFFERENT
        if not is_different.any():
            return np.empty(0, np.int64)
        starts = np.flatnonzero(is_outside_ascii)[characters >= 0xC0]
        return np.unique(np.searchsorted(texts.offsets, texts.offsets[0] + starts[is_different], "right") - 1)


def fastest_library(definition: str, added_tokens: Iterable[str]) -> str:
    """Return the library to encode with, given a tokenizer.json's text and the added tokens that it has.

    Raises whatever `tokenizers` does if that cannot load the definition.
    """
    around_added = [f"a{token}b {token} \n{token}{token}" for token in added_tokens]
    texts = Batch.of([*_TEST_TEXTS, *around_added])
    expected = _tokenizers(definition)(texts)
    if find_spec(GIGATOKEN) is None:
        return TOKENIZERS
    try:
        found = _gigatoken(definition)(texts)
    except RuntimeError:  # a kind of model that it lacks
        return TOKENIZERS
    is_same = np.array_equal(found.ids, expected.ids) and np.array_equal(found.lengths, expected.lengths)
    return GIGATOKEN if is_same else TOKENIZERS


def _gigatoken(definition: str) -> Encode:
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(definition)

    def encode(texts: Batch) -> Encoded:
        data = texts.data.data
        items = [bytes(data[start:stop]) for start, stop in pairwise(texts.offsets.tolist())]
        layout = tokenizer.encode_batch(items, parallel=False).layout
        return Encoded(np.asarray(layout.content.data), np.diff(np.asarray(layout.offsets.data)))

    return encode


@lru_cache(maxsize=1)  # `fastest_library` has just loaded the one that `encoder` needs
def _tokenizers(definition: str) -> Encode:
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_str(definition)
    # `compile` came with version 1.0, which transformers does not allow yet.
    is_compiled = hasattr(tokenizer, "compile")
    encode_batch = tokenizer.compile().encode_batch if is_compiled else tokenizer.encode_batch_fast

    def encode(texts: Batch) -> Encoded:
        # A batch of one text releases the GIL, and starts no threads beyond --workers.
        return Encoded.of([np.array(encode_batch([texts[k]])[0].ids, np.uint32) for k in range(len(texts))])

    return encode
