"""The kernel of the `fast` features, which hashes each token once and combines the hashes into n-grams.

`twin.py` computes the same in plain Python.
"""

from dsir.features.hashing import hash_tokens
from dsir.features.tally import TallyBuffers, tally
from dsir.features.tokenizer import CharacterTable, tokenize
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get, multiply, put

# Stored models depend on these multipliers. They are digits of the golden ratio and e, made odd.
CHAIN = 0x9E3779B1
SPREAD = 0xB7E15163


@kernel
def extract(
    data: Bytes,
    offsets: Integers,
    table: CharacterTable,
    ngrams: int,
    n_buckets: int,
    seed: int,
    scratch: tuple[Bytes, UInt32s, UInt32s, UInt32s],
    buckets: UInt32s,
    buffers: TallyBuffers,
    lengths: Integers,
) -> None:
    """Tally each document of a batch into `buffers`, and put its number of tokens in `lengths`."""
    text, starts, ends, hashes = scratch
    clock = 1
    for document in range(len(lengths)):
        tokens = tokenize(data, offsets[document], offsets[document + 1], table, text, starts, ends)
        hash_tokens(text, starts, ends, tokens, seed, hashes)
        count = bucket_ngrams(hashes, tokens, ngrams, n_buckets, starts, buckets)  # `starts` is free again
        clock = tally(buckets, count, clock, document, buffers)
        lengths[document] = tokens


@helper
def bucket_ngrams(
    hashes: UInt32s, tokens: int, ngrams: int, n_buckets: int, chains: UInt32s, buckets: UInt32s
) -> int:
    """Bucket the unigrams, then the bigrams, and so on, and return how many n-grams there are.

    `chains[t]` is the hash of the latest n-gram from token t. All is 32 bits wide, which LLVM vectorises.
    """
    n_buckets &= 0xFFFFFFFF
    for t in range(tokens):
        chain = _spread(get(hashes, t))
        put(chains, t, chain)
        put(buckets, t, chain * n_buckets >> 32)
    count = tokens
    for extra in range(1, min(ngrams, tokens)):
        for t in range(tokens - extra):
            chain = _spread((multiply(get(chains, t), CHAIN) ^ get(hashes, t + extra)) & 0xFFFFFFFF)
            put(chains, t, chain)
            put(buckets, count + t, chain * n_buckets >> 32)
        count += tokens - extra
    return count


@helper
def _spread(value: int) -> int:
    """Mix a hash. A product alone leaves tokens such as 1, 2, 3 on a lattice, and fills buckets unevenly."""
    return multiply(value ^ value >> 16, SPREAD) & 0xFFFFFFFF
