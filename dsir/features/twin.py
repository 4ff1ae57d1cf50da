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
    if kind == "reference":
        return re.findall(REFERENCE_TOKEN, text.lower())
    lowered, kinds = "".join(map(_lowered, text)), "".join(map(_kind, text))
    return [lowered[run.start() : run.end()] for run in re.finditer("[wm]+|p[pm]*|sm*", kinds)]


@lru_cache(1 << 14)
def _lowered(char: str) -> str:
    shift = int(tokenizer.frozen()[0][ord(char)]) >> tokenizer.KIND_BITS
    return chr(ord(char) + shift)


@lru_cache(1 << 14)
def _kind(char: str) -> str:
    """The first letter of word, punctuation, single or mark, or a space."""
    return "wps m"[int(tokenizer.frozen()[0][ord(char)]) % (1 << tokenizer.KIND_BITS)]


@lru_cache(1 << 14)
def _token_hash(token: str, seed: int) -> int:
    data, state = token.encode(), START ^ seed
    for at in range(0, len(data), 16):
        high, low = divmod(int.from_bytes(data[at : at + 16].ljust(16, b"\xff"), "little"), 2**64)
        upper, lower = divmod((low ^ STIR) * (high ^ state), 2**64)
        state = upper ^ lower
    return state >> 32


def _bucket(gram: list[str], features: Features) -> int:
    if features.kind == "reference":
        return int.from_bytes(hashlib.sha256(" ".join(gram).encode()).digest()) % features.buckets
    chain = 0
    for token in gram:
        chain = (chain * CHAIN ^ _token_hash(token, features.seed)) % 2**32
        chain = (chain ^ chain >> 16) * SPREAD % 2**32
    return chain * features.buckets >> 32


def buckets(text: str, features: Features) -> list[int]:
    """The bucket of each unigram, then of each bigram, and so on."""
    words = tokens(text, features.kind)
    sizes = range(1, features.ngrams + 1)
    return [_bucket(words[at : at + n], features) for n in sizes for at in range(len(words) - n + 1)]


def is_fresh(row: list[int], features: Features, window: int = NEAR) -> list[bool]:
    """For each of a document's buckets, whether the window before it lacks that bucket."""
    window, last, fresh = min(window, features.buckets // BUCKETS_PER_STEP), dict[int, int](), []
    for at, bucket in enumerate(row):
        fresh.append(bucket not in last or at - last[bucket] > window)
        last[bucket] = at
    return fresh
