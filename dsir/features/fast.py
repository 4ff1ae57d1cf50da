"""The kernel of the `fast` features. `twin.py` says the same in plain Python."""

import numpy as np

from dsir.compiled.jit import Bytes, Integers, Words, helper, kernel
from dsir.compiled.simd import fold_multiply, get, load8, multiply, put
from dsir.features.characters import Table
from dsir.features.tally import Results, tally
from dsir.features.tokenizer import tokenize

# Stored models depend on these. They are digits of pi, e and the golden ratio, made odd.
START, STIR = 0x243F6A8885A308D3, 0x2B7E151628AED2A7
CHAIN, SPREAD = 0x9E3779B1, 0xB7E15163

# Row n sets the bytes after the first n of 16 to 0xFF. UTF-8 never has that byte, so tokens that are
# filled up with it stay distinct.
_FILL = np.frombuffer(b"".join(bytes(n).ljust(16, b"\xff") for n in range(17)), np.int64)


@helper
def last_words(text: Bytes, at: int, left: int) -> tuple[int, int]:
    """The `left` bytes at `at`, filled up to 16."""
    return load8(text, at) | get(_FILL, 2 * left), load8(text, at + 8) | get(_FILL, 2 * left + 1)


@helper
def hash_tokens(text: Bytes, starts: Words, ends: Words, tokens: int, seed: int, hashes: Words) -> None:
    """Hash 16 bytes a step, so that few words take a branch."""
    for t in range(tokens):
        at, state = get(starts, t), START ^ seed
        left = get(ends, t) - at
        while left > 16:
            state = fold_multiply(load8(text, at) ^ STIR, load8(text, at + 8) ^ state)
            at, left = at + 16, left - 16
        low, high = last_words(text, at, left)
        put(hashes, t, fold_multiply(low ^ STIR, high ^ state) >> 32)


@helper
def _spread(value: int) -> int:
    """One multiplication alone leaves tokens such as 1, 2, 3 on a lattice, which fills buckets unevenly."""
    return multiply(value ^ value >> 16, SPREAD) & 0xFFFFFFFF


@helper
def _bucket_ngrams(hashes: Words, tokens: int, ngrams: int, size: int, chains: Words, buckets: Words) -> int:
    """Bucket the unigrams, then the bigrams, and so on. All is 32 bits wide, which LLVM vectorises."""
    size &= 0xFFFFFFFF
    for t in range(tokens):
        chain = _spread(get(hashes, t))
        put(chains, t, chain)
        put(buckets, t, chain * size >> 32)
    grams = tokens
    for extra in range(1, min(ngrams, tokens)):
        for t in range(tokens - extra):
            chain = _spread((multiply(get(chains, t), CHAIN) ^ get(hashes, t + extra)) & 0xFFFFFFFF)
            put(chains, t, chain)
            put(buckets, grams + t, chain * size >> 32)
        grams += tokens - extra
    return grams


@kernel
def walk(
    data: Bytes,
    offsets: Integers,
    table: Table,
    ngrams: int,
    size: int,
    seed: int,
    scratch: tuple[Bytes, Words, Words, Words, Words],
    results: Results,
    lengths: Integers,
) -> None:
    """Tally each document of a batch, and put its number of tokens in `lengths`."""
    text, starts, ends, hashes, buckets = scratch
    clock = 1
    for document in range(len(lengths)):
        tokens = tokenize(data, offsets[document], offsets[document + 1], table, text, starts, ends)
        hash_tokens(text, starts, ends, tokens, seed, hashes)
        grams = _bucket_ngrams(hashes, tokens, ngrams, size, starts, buckets)
        tally(buckets, grams, clock, document, results)
        clock += grams
        lengths[document] = tokens
