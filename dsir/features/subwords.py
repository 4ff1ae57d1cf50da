"""Subword tokenizers: the one that the user's trainer has, and a small one that dsir learns from a sample.

Both are far too slow for the pool, and encode samples only.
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

_RATIO_SAMPLE_BYTES = 4 << 20
_MAX_TEXT_CHARS = 100_000  # that the trainer's tokenizer is given in one piece
_TRAINING_CHARS = 4 << 20  # from which byte pairs are learned
_MIN_PAIR_COUNT = 8  # occurrences that earn a pair a token
# A learned token holds letters (1), digits (2), white space (3) or other bytes (0), after one space at most.
_KIND_TESTS = (str.isalpha, str.isdigit, str.isspace)
_ASCII_KINDS = np.select([[test(chr(byte)) for byte in range(128)] for test in _KIND_TESTS], [1, 2, 3])


class Vocabulary(Protocol):
    """A tokenizer whose tokens are the numbers below `size`."""

    @property
    def size(self) -> int: ...

    def encode(self, text: str) -> Tokens: ...


class Tokenizer:
    """A trainer's tokenizer, from a tokenizer.json, a folder with one, or a model on the Hugging Face Hub."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        try:
            from tokenizers import Tokenizer as HubTokenizer
        except ImportError:
            raise DsirError(needs_extra("--tokenizer", "tokenizers")) from None
        path = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
        local = os.path.exists(name) or path.suffix == ".json"
        try:
            loaded = HubTokenizer.from_file(str(path)) if local else HubTokenizer.from_pretrained(self.name)
            self._loaded, self._encode = _without_limits(loaded)
        except Exception as error:  # the library and the hub's client have no narrower class in common
            raise DsirError(
                f"--tokenizer {self.name} could not be loaded: {str(error).strip().splitlines()[0]}\n"
                "Name a tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."
            ) from error
        self.identity = hashlib.sha256(path.read_bytes()).hexdigest() if local else self.name

    @cached_property
    def size(self) -> int:
        return int(max(self._loaded.get_vocab().values())) + 1

    def encode(self, text: str) -> Tokens:
        pieces = self._encode(
            [text[at : at + _MAX_TEXT_CHARS] for at in range(0, len(text), _MAX_TEXT_CHARS)]
        )
        return np.concatenate([np.array(piece.ids, np.int32) for piece in pieces])

    def ratio(self, batch: Batch, features: Features, weights: Floats | None = None) -> float:
        """Estimate the subwords for each token of `features` in weighted texts, from a priority sample."""
        weights = np.ones(len(batch)) if weights is None else weights
        keys = digest_to_uniform(digests(batch)[:, 0]) / np.maximum(weights, 1e-100)
        rows = lowest_keys(keys, np.minimum(batch.sizes, _MAX_TEXT_CHARS), _RATIO_SAMPLE_BYTES)
        if len(rows) < len(batch):
            weights = np.maximum(weights, 1 / keys[rows[-1]])
        texts = [batch[row][:_MAX_TEXT_CHARS] for row in rows]
        tokens = features.extract(Batch.of(texts)).tokens
        scale = weights[rows] * batch.sizes[rows] / np.maximum(Batch.of(texts).sizes, 1)
        subwords = float((scale * list(map(len, self._encode(texts)))).sum())
        return subwords / float((scale * tokens).sum()) if subwords and tokens.any() else 1.0


def _without_limits(loaded: Any) -> tuple[Any, Callable[[list[str]], Any]]:
    """Return the tokenizer, and a function that encodes texts without padding or truncation."""
    limits = {}
    if hasattr(loaded, "compile"):  # `tokenizers` 1.0 or later; transformers requires an earlier version
        loaded = loaded.compile()
        limits = dict.fromkeys(["padding", "truncation"])
    else:
        loaded.no_padding()
        loaded.no_truncation()
    return loaded, partial(loaded.encode_batch, add_special_tokens=False, **limits)


class BytePairs:
    """A byte-pair vocabulary, learned from equally much of each text, so that the proxies need no download.

    It loses nothing of a text, so a loss in its tokens is a true number of bits. Many pairs are merged in
    each round, which makes learning and encoding a few dozen passes.
    """

    size = 2048

    def __init__(self, texts: Sequence[str]) -> None:
        tokens = _bytes_of("\n".join(text[: _TRAINING_CHARS // len(texts)] for text in texts))
        self._merged = np.zeros((self.size, self.size), np.int16)  # the token for each pair, or 0
        self._rounds: list[int] = []  # how many tokens there are after each
        # The kinds of each token's first and last byte. Bytes outside ASCII count as letters.
        first = np.resize(np.pad(_ASCII_KINDS, (0, 128), constant_values=_ASCII_KINDS[ord("a")]), self.size)
        last = first.copy()
        known = 256
        while known < self.size:
            counts = np.bincount(tokens[:-1] * known + tokens[1:])
            pairs = np.flatnonzero(counts >= _MIN_PAIR_COUNT)
            left, right = np.divmod(pairs[np.argsort(-counts[pairs], kind="stable")], known)
            allowed = (last[left] == first[right]) | (left == ord(" "))
            chosen = _disjoint_pairs(left[allowed], right[allowed], min(known // 8, self.size - known))
            if not chosen:
                break
            for a, b in chosen:
                self._merged[a, b] = known
                first[known] = first[a]
                last[known] = last[b]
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


def _disjoint_pairs(left: Integers, right: Integers, most: int) -> list[tuple[int, int]]:
    """Return those of the first `most` pairs that cannot overlap an earlier one in a text."""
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
        at = at + 1 + joins
        length += 1
    return length
