"""The n-grams that do most to raise a score, and to lower it.

A model has weights for buckets only, so each bucket's n-gram is looked up in some text that contains it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.features import tokenizer, twin
from dsir.features.ngrams import Features, scratch_for
from dsir.features.tokenizer import CharacterTable, tokenize
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, kernel

NAMING_BYTES = 1 << 20  # about how much text is searched for the buckets' n-grams
_MAX_LISTED = 50
_MAX_FREQUENCY_RATIO = 10  # an n-gram counts as at most this many times as common as it is in the pool
_VOTES = 12  # occurrences of a bucket that vote for its n-gram
_MAX_NGRAM_CHARS = 60


def top_ngrams(
    table: Floats,
    features: Features,
    mean: bool,
    wanted: tuple[Integers, Batch],
    pool: tuple[Integers, Batch],
    most: int = _MAX_LISTED,
) -> dict[str, Any]:
    """List up to `most` n-grams whose weights in `table` raise the score most, and as many that lower it.

    `wanted` and `pool` are bucket counts and some texts: of the target or the selection, and of the pool.
    Where a score is the `mean` of weights, an n-gram raises it by being above the pool's average. The rank
    goes by the square root of frequency: by frequency itself it would list little but stop words.
    """
    p, q = (counts / max(counts.sum(), 1) for counts, _ in (wanted, pool))
    weights = table - (q * table).sum() if mean else table
    # Under `match` the largest weights are on n-grams too rare for any selection to have.
    lift = np.log1p(np.maximum(weights, 0)) if mean else weights
    raising = np.where(p > q, lift * np.sqrt(np.minimum(p, _MAX_FREQUENCY_RATIO * q)), 0)
    lowering = np.where(p < q, -weights * np.sqrt(q), 0)

    def entries(impact: Floats, texts: Batch) -> list[dict[str, Any]]:
        buckets = [int(bucket) for bucket in np.argsort(-impact, kind="stable")[:most] if impact[bucket] > 0]
        ngrams = names(buckets, thin_texts(texts), features)
        return [
            {
                "ngram": ngrams[b],
                "weight": weights[b],
                "per_million": p[b] * 1e6,
                "pool_per_million": q[b] * 1e6,
            }
            for b in buckets
            if b in ngrams
        ]

    return {"raising": entries(raising, wanted[1]), "lowering": entries(lowering, pool[1])}


def thin_texts(batch: Batch) -> Batch:
    """Return evenly spaced texts of a batch: enough to contain the n-grams of its important buckets."""
    return batch.take(slice(None, None, len(batch.joined) // (2 * NAMING_BYTES) + 1))


def names(buckets: Sequence[int], batch: Batch, features: Features) -> dict[int, str]:
    """Return the commonest n-gram in each of the buckets, for the buckets that occur in the batch."""
    ngrams = features.extract(batch, listing=True)
    is_wanted = np.zeros(features.buckets, bool)
    is_wanted[list(buckets)] = True
    positions = np.flatnonzero(is_wanted[ngrams.listed])
    bucket_at = ngrams.listed[positions]
    sampled = [np.empty(0, np.int64)]
    for bucket in buckets:
        occurrences = positions[bucket_at == bucket]
        sampled.append(occurrences[:: len(occurrences) // _VOTES + 1])
    positions = np.sort(np.concatenate(sampled))
    rows = np.searchsorted(ngrams.bounds, positions, "right") - 1
    votes: Counter[tuple[int, str]] = Counter()
    for row in np.unique(rows).tolist():
        spelled = NgramStrings(batch[row], features)
        votes.update(
            (int(ngrams.listed[at]), spelled[at - ngrams.bounds[row]]) for at in positions[rows == row]
        )
    return dict(pair for pair, _ in reversed(votes.most_common()))


class NgramStrings:
    """One text's n-grams as strings, indexed as `Features.extract` lists them: unigrams, then bigrams, ..."""

    def __init__(self, text: str, features: Features) -> None:
        self._tokens: Sequence[str] = twin.tokens(text, "reference") if features.kind == "reference" else ()
        self._count = len(self._tokens)
        if features.kind == "fast":
            batch = Batch.of([text])
            self._text, self._starts, self._ends, _ = scratch_for(batch)
            outputs = self._text, self._starts, self._ends
            self._count = _tokenize(batch.data, batch.offsets[1], tokenizer.frozen_table(), *outputs)

    def __getitem__(self, index: int) -> str:
        size = 1
        while index > self._count - size:
            index -= self._count - size + 1
            size += 1
        return " ".join(map(self._token, range(index, index + size)))[:_MAX_NGRAM_CHARS]

    def _token(self, index: int) -> str:
        if self._tokens:
            return self._tokens[index]
        return str(self._text.data[self._starts[index] : self._ends[index]], "utf-8")


@kernel
def _tokenize(
    data: Bytes, size: int, table: CharacterTable, text: Bytes, starts: UInt32s, ends: UInt32s
) -> int:
    return tokenize(data, 0, size, table, text, starts, ends)
