"""What a kernel does with one document's buckets."""

from dsir.compiled.jit import Floats, Integers, Words, helper
from dsir.compiled.simd import get, put

# An n-gram is fresh unless its bucket came up among the NEAR before it in the document, and novel unless
# among the FAR. The unigrams come first and then the bigrams, so these are spans of tokens. With few buckets
# they are shorter, or collisions alone would leave little. Stored `match` models depend on these numbers.
NEAR, FAR, BUCKETS_PER_STEP = 256, 4096, 8

# `last_seen`, `counts` and `listed` may each be empty, which leaves out that part of the work.
Results = tuple[Words, Integers, Words, Floats, Floats, Integers, Integers]


@helper
def _keep_fresh(buckets: Words, grams: int, clock: int, last_seen: Words) -> tuple[int, int]:
    """Move the fresh buckets to the front; count them and the novel. All of `last_seen` is before `clock`."""
    fresh, novel, far = 0, 0, min(FAR, len(last_seen) // BUCKETS_PER_STEP)
    near = min(NEAR, far)
    for k in range(grams):
        bucket = get(buckets, k)
        seen = get(last_seen, bucket)
        put(buckets, fresh, bucket)
        fresh += seen < clock + max(k - near, 0)
        novel += seen < clock + max(k - far, 0)
        put(last_seen, bucket, clock + k)
    return fresh, novel


@helper
def tally(buckets: Words, grams: int, clock: int, document: int, results: Results) -> None:
    """Count and list the first `grams` buckets, and sum each table over them.

    `clock` is one more than the batch's n-grams so far. `bounds` gets the running total of those tallied.
    """
    last_seen, counts, listed, tables, sums, bounds, novel = results
    if len(last_seen):
        grams, novel[document] = _keep_fresh(buckets, grams, clock, last_seen)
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
