"""The features in plain Python: slow, short, and the standard that the kernels are tested against."""

import hashlib
import re
from functools import lru_cache

from dsir.features import tokenizer
from dsir.features.fast import CHAIN, SPREAD
from dsir.features.hashing import START, STIR
from dsir.features.ngrams import Features
from dsir.features.tally import BUCKETS_PER_STEP, NEAR

REFERENCE_TOKEN = r"\w+|[^\w\s]+"


def tokens(text: str, kind: str) -> list[str]:
    """Split a text into the lower-case tokens of the `fast` or the `reference` features."""
    if kind == "reference":
        return re.findall(REFERENCE_TOKEN, text.lower())
    lowered = "".join(map(_lowered, text))
    kinds = "".join(map(_kind, text))
    return [lowered[run.start() : run.end()] for run in re.finditer("[wm]+|p[pm]*|sm*", kinds)]


def buckets(text: str, features: Features) -> list[int]:
    """Return the bucket of each unigram of a text, then of each bigram, and so on."""
    words = tokens(text, features.kind)
    sizes = range(1, features.ngrams + 1)
    return [_bucket(words[at : at + n], features) for n in sizes for at in range(len(words) - n + 1)]


def is_fresh(row: list[int], features: Features, window: int = NEAR) -> list[bool]:
    """Say for each of a document's buckets whether the `window` buckets before it lack that bucket."""
    window = min(window, features.buckets // BUCKETS_PER_STEP)
    last_seen: dict[int, int] = {}
    fresh = []
    for at, bucket in enumerate(row):
        fresh.append(bucket not in last_seen or at - last_seen[bucket] > window)
        last_seen[bucket] = at
    return fresh


def _bucket(ngram: list[str], features: Features) -> int:
    if features.kind == "reference":
        return int.from_bytes(hashlib.sha256(" ".join(ngram).encode()).digest()) % features.buckets
    chain = 0
    for token in ngram:
        chain = (chain * CHAIN ^ _token_hash(token, features.seed)) % 2**32
        chain = (chain ^ chain >> 16) * SPREAD % 2**32
    return chain * features.buckets >> 32


@lru_cache(1 << 14)
def _token_hash(token: str, seed: int) -> int:
    data = token.encode()
    state = START ^ seed
    for at in range(0, len(data), 16):
        high, low = divmod(int.from_bytes(data[at : at + 16].ljust(16, b"\xff"), "little"), 2**64)
        upper, lower = divmod((low ^ STIR) * (high ^ state), 2**64)
        state = upper ^ lower
    return state >> 32


@lru_cache(1 << 14)
def _lowered(char: str) -> str:
    shift = int(tokenizer.frozen_table()[0][ord(char)]) >> tokenizer.KIND_BITS
    return chr(ord(char) + shift)


@lru_cache(1 << 14)
def _kind(char: str) -> str:
    """Return the first letter of the character's kind (WORD, PUNCTUATION, SINGLE or MARK), or a space."""
    return "wps m"[int(tokenizer.frozen_table()[0][ord(char)]) % (1 << tokenizer.KIND_BITS)]
