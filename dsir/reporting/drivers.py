"""The n-grams that do most to raise a score, and to lower it."""

from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Floats, Integers
from dsir.features.ngrams import Features
from dsir.features.spelling import names

NAMING_BYTES = 1 << 20
MOST = 50
_RAREST = 10  # an n-gram counts as at most this many times as common as it is in the pool


def thinned(batch: Batch) -> Batch:
    """Enough of some texts, from all over them, to spell out their weighty buckets."""
    return batch.take(slice(None, None, len(batch.joined) // (2 * NAMING_BYTES) + 1))


def drivers(
    table: Floats,
    features: Features,
    mean: bool,
    wanted: tuple[Integers, Batch],
    pool: tuple[Integers, Batch],
    most: int = MOST,
) -> dict[str, Any]:
    """From the counts and some text of what is wanted, and of the pool.

    Where a score is a `mean`, an n-gram raises it by being above the pool's average. The rank goes by the
    root of frequency: by frequency itself it would list little but stop words.
    """
    p, q = (counts / max(counts.sum(), 1) for counts, _ in (wanted, pool))
    weights = table - mean * (q * table).sum()
    # Under `match` the largest weights are on n-grams too rare for any selection to have.
    lift = np.log1p(np.maximum(weights, 0)) if mean else weights
    found = {}
    for name, impact, texts in (
        ("raising", lift * np.sqrt(np.minimum(p, _RAREST * q)) * (p > q), wanted[1]),
        ("lowering", -weights * np.sqrt(q) * (p < q), pool[1]),
    ):
        buckets = [int(bucket) for bucket in np.argsort(-impact, kind="stable")[:most] if impact[bucket] > 0]
        spelled = names(buckets, thinned(texts), features)
        found[name] = [
            {
                "ngram": spelled[b],
                "weight": weights[b],
                "per_million": p[b] * 1e6,
                "pool_per_million": q[b] * 1e6,
            }
            for b in buckets
            if b in spelled
        ]
    return found
