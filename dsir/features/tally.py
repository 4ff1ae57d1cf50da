"""What a kernel does with one document's buckets."""

from dsir.compiled.jit import Floats, Integers, Words, helper


@helper
def tally(buckets: Words, grams: int, counts: Integers, tables: Floats, sums: Floats, document: int) -> None:
    """Add the first `grams` buckets to `counts`, unless it is empty, and sum each table over them."""
    if len(counts):
        for k in range(grams):
            counts[buckets[k]] += 1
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
