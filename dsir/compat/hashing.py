"""The package's n-gram counts: by the `reference` kernel where that applies, and in Python otherwise."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError
from dsir.features.ngrams import MOST_BUCKETS, MOST_NGRAMS, Features
from dsir.features.twin import REFERENCE_TOKEN
from dsir.io.in_memory import encoded
from dsir.options import whole_number
from dsir.simd.jit import Integers

Tokenizer = Callable[[str], Sequence[str]]


def wordpunct(text: str) -> list[str]:
    return re.findall(REFERENCE_TOKEN, text)


def word_tokenize(text: str) -> list[str]:
    try:
        from nltk.tokenize import word_tokenize as theirs

        tokens: list[str] = theirs(text)
    except (ImportError, LookupError) as error:
        raise DsirError(
            "The tokenizer word_tokenize needs nltk and its Punkt data.\n"
            "Run `pip install nltk` and `python -m nltk.downloader punkt punkt_tab`."
        ) from error
    return tokens


TOKENIZERS: dict[str, Tokenizer] = {"wordpunct": wordpunct, "word_tokenize": word_tokenize}


def tokenizer_named(name: str) -> Tokenizer:
    if name not in TOKENIZERS:
        raise UsageError(f"tokenizer must be {' or '.join(TOKENIZERS)}, not {name!r}.")
    return TOKENIZERS[name]


@lru_cache(1 << 16)
def hash_buckets(text: str, num_buckets: int = 10_000) -> int:
    """The SHA-256 of `text`, modulo `num_buckets`."""
    return int.from_bytes(hashlib.sha256(encoded(text)).digest()) % int(num_buckets)


def get_ngram_counts(
    line: str,
    n: int = 2,
    num_buckets: int = 10_000,
    counts: NDArray[Any] | None = None,
    tokenizer: Tokenizer = wordpunct,
) -> NDArray[Any]:
    """How often each bucket comes up among the n-grams of up to `n` tokens. Adds to `counts`, if given."""
    hashing = Hashing.of(n, num_buckets, tokenizer)
    found = np.zeros(hashing.buckets, np.int64)
    hashing.count(Batch.of_bytes([encoded(line)]), found)
    if counts is None:
        return found
    counts[: len(found)] += found.astype(counts.dtype)
    return counts


@dataclass(frozen=True)
class Hashing:
    ngrams: int
    buckets: int
    tokenizer: Tokenizer

    @classmethod
    def of(cls, ngrams: int, buckets: int, tokenizer: Tokenizer) -> "Hashing":
        return cls(whole_number("ngrams", ngrams, 1), whole_number("num_buckets", buckets, 1), tokenizer)

    @property
    def features(self) -> Features | None:
        """The same in dsir's terms, if it has any for it."""
        if self.tokenizer is wordpunct and self.ngrams <= MOST_NGRAMS and self.buckets <= MOST_BUCKETS:
            return Features("reference", self.ngrams, self.buckets)
        return None

    def count(self, batch: Batch, counts: Integers) -> Integers:
        """Add a batch's n-grams to `counts`. Returns how many each text has."""
        if features := self.features:
            return np.diff(features.extract(batch, counts=counts).bounds)
        grams = np.zeros(len(batch), np.int64)
        for k in range(len(batch)):
            tokens = self.tokenizer(batch[k].lower())
            stretches = (
                tokens[at : at + n] for n in range(1, self.ngrams + 1) for at in range(len(tokens) - n + 1)
            )
            buckets = np.array([hash_buckets(" ".join(gram), self.buckets) for gram in stretches], np.int64)
            np.add.at(counts, buckets, 1)
            grams[k] = len(buckets)
        return grams

    def length(self, grams: Any) -> Any:
        """The package's length of a text with so many n-grams: its tokens, unless it has fewer than n - 1."""
        return (grams + self.ngrams * (self.ngrams - 1) / 2) // self.ngrams
