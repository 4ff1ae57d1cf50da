"""The n-grams that do most to raise a score, and to lower it.

From buckets back to n-grams, which takes some text that has them.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.features import tokenizer, twin
from dsir.features.ngrams import Features, scratch_for
from dsir.features.tokenizer import Table, tokenize
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, kernel

_LOOKS = 12  # occurrences of a bucket that vote for its name
_LONGEST = 60  # characters


class Spelled:
    """One text's n-grams by their place in its listing: the unigrams, then the bigrams, and so on."""

    def __init__(self, text: str, features: Features) -> None:
        self._tokens: Sequence[str] = twin.tokens(text, "reference") if features.kind == "reference" else ()
        self._count = len(self._tokens)
        if features.kind == "fast":
            batch = Batch.of([text])
            self._text, self._starts, self._ends, _ = scratch_for(batch)
            bounds = self._text, self._starts, self._ends
            self._count = _tokenize(batch.data, batch.offsets[1], tokenizer.frozen(), *bounds)

    def __getitem__(self, place: int) -> str:
        size = 1
        while place > self._count - size:
            place, size = place - (self._count - size + 1), size + 1
        return " ".join(map(self._token, range(place, place + size)))[:_LONGEST]

    def _token(self, at: int) -> str:
        if self._tokens:
            return self._tokens[at]
        return str(self._text.data[self._starts[at] : self._ends[at]], "utf-8")


def names(buckets: Sequence[int], batch: Batch, features: Features) -> dict[int, str]:
    """The commonest n-gram in each of the buckets that the texts have."""
    walked = features.extract(batch, listing=True)
    wanted = np.zeros(features.buckets, bool)
    wanted[list(buckets)] = True
    places = np.flatnonzero(wanted[walked.listed])
    found = walked.listed[places]
    looks = [np.empty(0, np.int64)]
    for bucket in buckets:
        its = places[found == bucket]
        looks.append(its[:: len(its) // _LOOKS + 1])
    places = np.sort(np.concatenate(looks))
    rows = np.searchsorted(walked.bounds, places, "right") - 1
    votes: Counter[tuple[int, str]] = Counter()
    for row in np.unique(rows).tolist():
        spelled = Spelled(batch[row], features)
        votes.update((int(walked.listed[at]), spelled[at - walked.bounds[row]]) for at in places[rows == row])
    return dict(pair for pair, _ in reversed(votes.most_common()))


@kernel
def _tokenize(data: Bytes, size: int, table: Table, text: Bytes, starts: UInt32s, ends: UInt32s) -> int:
    return tokenize(data, 0, size, table, text, starts, ends)


NAMING_BYTES = 1 << 20
MOST = 50
_RAREST = 10  # an n-gram counts as at most this many times as common as it is in the pool


def thin_texts(batch: Batch) -> Batch:
    """Enough of some texts, from all over them, to spell out their weighty buckets."""
    return batch.take(slice(None, None, len(batch.joined) // (2 * NAMING_BYTES) + 1))


def top_ngrams(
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
        spelled = names(buckets, thin_texts(texts), features)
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
