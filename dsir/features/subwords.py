"""A trainer's tokenizer: far too slow for the pool, it encodes samples, and tells its rate against ours.

A small byte-pair vocabulary, learned from the sample so that the proxies need no download.

It loses nothing of the text, so a loss in its tokens is a true number of bits. Many pairs are merged in each
round, which makes learning and encoding a few dozen passes.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError, needs_extra
from dsir.features.hashing import digest_to_uniform, digests
from dsir.features.ngrams import Features
from dsir.sampling import lowest_keys
from dsir.simd.jit import Floats, Integers, kernel

Tokens = NDArray[np.int32]

SIZE = 2048
LEARNED_FROM = 4 << 20  # characters
_FEWEST = 8  # occurrences that earn a pair a token
_SPACE = ord(" ")
# A token holds letters, digits, white space or other marks, after one space at most.
_KINDS = np.array([c.isalpha() + 2 * c.isdigit() + 3 * c.isspace() for c in map(chr, range(128))])


class Vocabulary(Protocol):
    @property
    def size(self) -> int: ...

    def encode(self, text: str) -> Tokens: ...


class BytePairs:
    size = SIZE

    def __init__(self, texts: Sequence[str]) -> None:
        """Learn from equally much of each text."""
        tokens = _bytes_of("\n".join(text[: LEARNED_FROM // len(texts)] for text in texts))
        self._merged = np.zeros((SIZE, SIZE), np.int16)  # the token for each pair, or 0
        self._rounds: list[int] = []  # how many tokens there are after each
        first = np.resize(np.pad(_KINDS, (0, 128), constant_values=_KINDS[ord("a")]), SIZE)
        last, known = first.copy(), 256
        while known < SIZE:
            counts = np.bincount(tokens[:-1] * known + tokens[1:])
            pairs = np.flatnonzero(counts >= _FEWEST)
            left, right = np.divmod(pairs[np.argsort(-counts[pairs], kind="stable")], known)
            fit = (last[left] == first[right]) | (left == _SPACE)
            chosen = _apart(left[fit], right[fit], min(known // 8, SIZE - known))
            if not chosen:
                break
            for a, b in chosen:
                self._merged[a, b], first[known], last[known] = known, first[a], last[b]
                known += 1
            self._rounds.append(known)
            tokens = tokens[: _merge(tokens, self._merged, known)]

    def encode(self, text: str) -> Tokens:
        tokens = _bytes_of(text)
        for known in self._rounds:
            tokens = tokens[: _merge(tokens, self._merged, known)]
        return tokens.copy()


def _bytes_of(text: str) -> Tokens:
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


def _apart(left: Integers, right: Integers, most: int) -> list[tuple[int, int]]:
    """Those of the first `most` pairs that cannot overlap an earlier one in a text."""
    chosen: list[tuple[int, int]] = []
    for a, b in zip(left[:most].tolist(), right[:most].tolist(), strict=True):
        if not any(a == d or b == c for c, d in chosen):
            chosen.append((a, b))
    return chosen


@kernel
def _merge(tokens: Tokens, merged: NDArray[np.int16], known: int) -> int:
    """Replace each pair whose token is below `known`, in place. Returns the new length."""
    at = length = 0
    while at < len(tokens):
        pair = merged[tokens[at], tokens[at + 1]] if at + 1 < len(tokens) else 0
        joins = 0 < pair < known
        tokens[length] = pair if joins else tokens[at]
        at, length = at + 1 + joins, length + 1
    return length


SAMPLE_BYTES = 4 << 20
_LONGEST = 100_000  # characters of one document


def _whole_texts(loaded: Any) -> tuple[Any, Callable[[list[str]], Any]]:
    """The tokenizer, and how it encodes without limits. transformers holds `tokenizers` below 1.0."""
    if hasattr(loaded, "compile"):
        loaded, limits = loaded.compile(), {"padding": None, "truncation": None}
    else:
        loaded.no_padding()
        loaded.no_truncation()
        limits = {}
    return loaded, partial(loaded.encode_batch, add_special_tokens=False, **limits)


class Tokenizer:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        """`name` is a tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."""
        self.name = os.fspath(name)
        try:
            from tokenizers import Tokenizer as Theirs
        except ImportError:
            raise DsirError(needs_extra("--tokenizer", "tokenizers")) from None
        path = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
        local = os.path.exists(name) or path.suffix == ".json"
        try:
            loaded = Theirs.from_file(str(path)) if local else Theirs.from_pretrained(self.name)
            self._theirs, self._encode = _whole_texts(loaded)
        except Exception as error:  # the library and the hub's client have no narrower class in common
            raise DsirError(
                f"--tokenizer {self.name} could not be loaded: {str(error).strip().splitlines()[0]}\n"
                "Name a tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."
            ) from error
        self.identity = hashlib.sha256(path.read_bytes()).hexdigest() if local else self.name

    @cached_property
    def size(self) -> int:
        return int(max(self._theirs.get_vocab().values())) + 1

    def encode(self, text: str) -> Tokens:
        pieces = self._encode([text[at : at + _LONGEST] for at in range(0, len(text), _LONGEST)])
        return np.concatenate([np.array(piece.ids, np.int32) for piece in pieces])

    def ratio(self, batch: Batch, features: Features, weights: Floats | None = None) -> float:
        """Its tokens for each of ours in texts of these weights, from a priority sample of them."""
        weights = np.ones(len(batch)) if weights is None else weights
        keys = digest_to_uniform(digests(batch)[:, 0]) / np.maximum(weights, 1e-100)
        rows = lowest_keys(keys, np.minimum(batch.sizes, _LONGEST), SAMPLE_BYTES)
        if len(rows) < len(batch):
            weights = np.maximum(weights, 1 / keys[rows[-1]])
        texts = [batch[row][:_LONGEST] for row in rows]
        ours = features.extract(Batch.of(texts)).tokens
        scale = weights[rows] * batch.sizes[rows] / np.maximum(Batch.of(texts).sizes, 1)
        theirs = float((scale * list(map(len, self._encode(texts)))).sum())
        return theirs / float((scale * ours).sum()) if theirs and ours.any() else 1.0
