"""The kernel of the `fast` features. `twin.py` says the same in plain Python."""

from dsir.features.hashing import hash_tokens
from dsir.features.tally import Results, tally
from dsir.features.tokenizer import Table, tokenize
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get, multiply, put

# Stored models depend on these. They are digits of the golden ratio and e, made odd.
CHAIN, SPREAD = 0x9E3779B1, 0xB7E15163


@helper
def _spread(value: int) -> int:
    """One multiplication alone leaves tokens such as 1, 2, 3 on a lattice, which fills buckets unevenly."""
    return multiply(value ^ value >> 16, SPREAD) & 0xFFFFFFFF


@helper
def _bucket_ngrams(
    hashes: UInt32s, tokens: int, ngrams: int, size: int, chains: UInt32s, buckets: UInt32s
) -> int:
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
def extract(
    data: Bytes,
    offsets: Integers,
    table: Table,
    ngrams: int,
    size: int,
    seed: int,
    scratch: tuple[Bytes, UInt32s, UInt32s, UInt32s, UInt32s],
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
        clock = tally(buckets, grams, clock, document, results)
        lengths[document] = tokens
