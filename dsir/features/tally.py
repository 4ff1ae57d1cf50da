"""What a kernel does with one document's buckets."""

from dsir.compiled.jit import Floats, Integers, Words, helper
from dsir.compiled.simd import get, put

# An n-gram is fresh unless its bucket came up among this many before it in the document. The unigrams
# come first and then the bigrams, so this is a span of tokens. With few buckets it is shorter, or
# collisions alone would leave little fresh. Stored `match` models depend on both numbers.
WINDOW, BUCKETS_PER_STEP = 4096, 8

# `last_seen`, `counts` and `listed` may each be empty, which leaves out that part of the work.
Results = tuple[Words, Integers, Words, Floats, Floats, Integers]


@helper
def _keep_fresh(buckets: Words, grams: int, clock: int, last_seen: Words) -> int:
    """Move the fresh buckets to the front. `last_seen` holds only times before `clock`."""
    fresh, window = 0, min(WINDOW, len(last_seen) // BUCKETS_PER_STEP)
    for k in range(grams):
        bucket = get(buckets, k)
        put(buckets, fresh, bucket)
        fresh += get(last_seen, bucket) < clock + max(k - window, 0)
        put(last_seen, bucket, clock + k)
    return fresh


@helper
def tally(buckets: Words, grams: int, clock: int, document: int, results: Results) -> None:
    """Count and list the first `grams` buckets, and sum each table over them.

    `clock` is one more than the batch's n-grams so far. `bounds` gets the running total of those tallied.
    """
    last_seen, counts, listed, tables, sums, bounds = results
    if len(last_seen):
        grams = _keep_fresh(buckets, grams, clock, last_seen)
    first = bounds[document]
    bounds[document + 1] = first + grams
    if len(counts):
        for k in range(grams):
            counts[buckets[k]] += 1
    if len(listed):
        for k in range(grams):
            put(listed, first + k, get(buckets, k))
    for t in range(len(tables)):
        # Four sums hide the adder's latency. Their order is fixed, so every processor rounds alike.
        a = b = c = d = 0.0
        for quad in range(grams >> 2):
            a += tables[t, buckets[4 * quad]]
            b += tables[t, buckets[4 * quad + 1]]
            c += tables[t, buckets[4 * quad + 2]]
            d += tables[t, buckets[4 * quad + 3]]
        for k in range(grams & ~3, grams):
            a += tables[t, buckets[k]]
        sums[t, document] = (a + b) + (c + d)
