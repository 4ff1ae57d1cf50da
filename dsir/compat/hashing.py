"""data-selection's n-gram counts: by the `reference` kernel where that applies, and otherwise in Python."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.features.ngrams import MAX_BUCKETS, MAX_NGRAMS, Features
from dsir.features.twin import REFERENCE_TOKEN
from dsir.io.in_memory import encode_text
from dsir.options import whole_number
from dsir.simd.jit import Integers

TokenizeFn = Callable[[str], Sequence[str]]


def wordpunct(text: str) -> list[str]:
    """Split `text` into words and runs of punctuation."""
    return re.findall(REFERENCE_TOKEN, text)


def word_tokenize(text: str) -> list[str]:
    """Split `text` with nltk's function of this name."""
    try:
        from nltk.tokenize import word_tokenize as nltk_word_tokenize

        tokens: list[str] = nltk_word_tokenize(text)
    except (ImportError, LookupError) as error:
        raise DsirError(
            "The tokenizer word_tokenize needs nltk and its Punkt data.\n"
            "Run `pip install nltk` and `python -m nltk.downloader punkt punkt_tab`."
        ) from error
    return tokens


TOKENIZERS: dict[str, TokenizeFn] = {"wordpunct": wordpunct, "word_tokenize": word_tokenize}


@lru_cache(1 << 16)
def hash_buckets(text: str, num_buckets: int = 10_000) -> int:
    """Return the SHA-256 of `text`, modulo `num_buckets`."""
    return int.from_bytes(hashlib.sha256(encode_text(text)).digest()) % int(num_buckets)


def get_ngram_counts(
    line: str,
    n: int = 2,
    num_buckets: int = 10_000,
    counts: NDArray[Any] | None = None,
    tokenizer: TokenizeFn = wordpunct,
) -> NDArray[Any]:
    """Count a text's hashed n-grams.

    Args:
        line: The text, which is lower-cased.
        n: The greatest length of an n-gram, in tokens.
        num_buckets: The number of buckets that n-grams are hashed into.
        counts: An array to add the counts to, in place.
        tokenizer: A function that splits a text into tokens.

    Returns:
        The count of each bucket: `counts`, if it was given.
    """
    hashing = Hashing.checked(n, num_buckets, tokenizer)
    line_counts = np.zeros(hashing.buckets, np.int64)
    hashing.count(Batch.of_bytes([encode_text(line)]), line_counts)
    if counts is None:
        return line_counts
    counts[: len(line_counts)] += line_counts.astype(counts.dtype)
    return counts


@dataclass(frozen=True)
class Hashing:
    """How a selector turns text into buckets."""

    ngrams: int
    buckets: int
    tokenizer: TokenizeFn

    @classmethod
    def checked(cls, ngrams: int, buckets: int, tokenizer: TokenizeFn) -> "Hashing":
        return cls(whole_number("ngrams", ngrams, 1), whole_number("num_buckets", buckets, 1), tokenizer)

    @property
    def features(self) -> Features | None:
        """The kernel's features that give the same buckets, or None if there are none."""
        if self.tokenizer is wordpunct and self.ngrams <= MAX_NGRAMS and self.buckets <= MAX_BUCKETS:
            return Features("reference", self.ngrams, self.buckets)
        return None

    def count(self, batch: Batch, counts: Integers) -> Integers:
        """Add a batch's n-grams to `counts`, and return how many n-grams each text has."""
        features = self.features
        if features:
            return np.diff(features.extract(batch, counts=counts).bounds)
        totals = np.zeros(len(batch), np.int64)
        for row in range(len(batch)):
            tokens = self.tokenizer(batch[row].lower())
            ngrams = (
                tokens[i : i + n] for n in range(1, self.ngrams + 1) for i in range(len(tokens) - n + 1)
            )
            buckets = np.array([hash_buckets(" ".join(ngram), self.buckets) for ngram in ngrams], np.int64)
            np.add.at(counts, buckets, 1)
            totals[row] = len(buckets)
        return totals

    def token_count(self, ngram_count: Any) -> Any:
        """Return a text's length as data-selection infers it, which is exact from n - 1 tokens up."""
        return (ngram_count + self.ngrams * (self.ngrams - 1) / 2) // self.ngrams
