"""The n-grams that do most to raise a score, and to lower it.

A model has weights for buckets only, so each bucket's n-gram is looked up in some text that contains it.
Its frequency is counted in text too: a bucket's count includes other n-grams, and may leave out repeats.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.features import tokenizer, twin
from dsir.features.ngrams import MAX_BUCKETS, Features, scratch_for
from dsir.features.tokenizer import CharacterTable, tokenize
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, kernel

NAMING_BYTES = 1 << 20  # about how much text is searched for the buckets' n-grams
_MAX_LISTED = 50
_MAX_FREQUENCY_RATIO = 10  # an n-gram counts as at most this many times as common as it is in the pool
_CANDIDATES = 10  # buckets that are looked up for each n-gram that is listed
_MIN_CONTRAST = 2  # a listed n-gram is at least this many times as frequent on one side as on the other
_COMMON_WORD = 0.002  # as a share of the pool's tokens; about 50 words of English are more common
_COUNTING_BYTES = 20 << 20  # at most about this much text is counted, which is all of a report's sample
_COUNTING_SEED = 0xC0_0417
_SLICE_BYTES = 1 << 20
_VOTES = 5  # occurrences of a bucket that vote for its n-gram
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
    Where a score is the `mean` of weights, an n-gram raises it by being above the pool's average.

    The candidates are the buckets with the most weight and frequency. Those that are listed are telling: they
    have no punctuation and none of the pool's commonest words, and are ranked by the log-ratio of their
    frequencies in the two texts, times the square root of the higher one.
    """
    p, q = (counts / max(counts.sum(), 1) for counts, _ in (wanted, pool))
    weights = table - (q * table).sum() if mean else table
    # Under `match` the largest weights are on n-grams too rare for any selection to have.
    lift = np.log1p(np.maximum(weights, 0)) if mean else weights
    raising = np.where(p > q, lift * np.sqrt(np.minimum(p, _MAX_FREQUENCY_RATIO * q)), 0)
    lowering = np.where(p < q, -weights * np.sqrt(q), 0)

    raising_ngrams = _candidates(raising, wanted[1], features, _CANDIDATES * most)
    lowering_ngrams = _candidates(lowering, pool[1], features, _CANDIDATES * most)
    ngrams = [*raising_ngrams.values(), *lowering_ngrams.values()]
    words = [word for ngram in ngrams for word in ngram.split(" ")]
    in_wanted = _Occurrences(ngrams, wanted[1], features)
    in_pool = _Occurrences([*ngrams, *words], pool[1], features)

    def entries(candidates: dict[int, str], more: _Occurrences, fewer: _Occurrences) -> list[dict[str, Any]]:
        ranked = []
        for bucket, ngram in candidates.items():
            frequency = more.per_million(ngram)
            # Half an occurrence is added, since a short text lacks most n-grams by chance.
            contrast = frequency / fewer.per_million(ngram, added=0.5)
            if contrast >= _MIN_CONTRAST and not any(map(in_pool.is_common, ngram.split(" "))):
                ranked.append((-math.log(contrast) * math.sqrt(frequency), ngram, bucket))
        return [
            {
                "ngram": ngram,
                "weight": weights[bucket],
                "occurrences": in_wanted.counts[ngram],
                "per_million": in_wanted.per_million(ngram),
                "pool_per_million": in_pool.per_million(ngram),
            }
            for _, ngram, bucket in sorted(ranked)[:most]
        ]

    return {
        "raising": entries(raising_ngrams, in_wanted, in_pool),
        "lowering": entries(lowering_ngrams, in_pool, in_wanted),
    }


def _candidates(impact: Floats, texts: Batch, features: Features, most: int) -> dict[int, str]:
    """Return the n-grams of the `most` buckets of highest `impact`, in order, if they are made of words."""
    positive = np.flatnonzero(impact > 0)
    buckets = positive[np.argsort(-impact[positive], kind="stable")[:most]].tolist()
    ngrams = names(buckets, thin_texts(texts), features)
    return {bucket: ngrams[bucket] for bucket in buckets if _is_words(ngrams.get(bucket, ""))}


def _is_words(ngram: str) -> bool:
    """Return whether an n-gram has a letter and no token of punctuation, and was not cut short."""
    has_punctuation = not all(any(map(str.isalnum, token)) for token in ngram.split(" "))
    return any(map(str.isalpha, ngram)) and not has_punctuation and len(ngram) < _MAX_NGRAM_CHARS


class _Occurrences:
    """How often each of some n-grams occurs in some texts, repeats included."""

    def __init__(self, ngrams: Iterable[str], texts: Batch, features: Features) -> None:
        # With so many buckets, collisions add 0.06 per million to an n-gram on average.
        features = replace(features, buckets=MAX_BUCKETS, seed=_COUNTING_SEED)
        distinct = sorted(set(ngrams))
        spelled = features.extract(Batch.of(distinct), listing=True)
        buckets = spelled.listed[spelled.bounds[1:] - 1]  # a text's longest n-gram comes last
        # A table of the buckets' low 16 bits stays in the processor's cache, and lets few others through.
        may_be_wanted = np.zeros(1 << 16, bool)
        may_be_wanted[buckets.astype(np.uint16)] = True
        self._tokens = 0
        self._ngrams = 0
        found = np.zeros(len(buckets), np.int64)
        rows = np.arange(0, len(texts), len(texts.joined) // _COUNTING_BYTES + 1)
        for part in np.array_split(rows, int(texts.sizes[rows].sum()) // _SLICE_BYTES + 1):
            counted = features.extract(texts.take(part), listing=True)
            self._tokens += int(counted.tokens.sum())
            self._ngrams += len(counted.listed)
            hits = np.sort(counted.listed.compress(may_be_wanted.take(counted.listed.astype(np.uint16))))
            found += np.searchsorted(hits, buckets, "right") - np.searchsorted(hits, buckets, "left")
        self.counts: dict[str, int] = dict(zip(distinct, found.tolist(), strict=True))

    def per_million(self, ngram: str, added: float = 0) -> float:
        """Return an n-gram's occurrences, with `added` more, for each million n-grams of all lengths."""
        return 1e6 * (self.counts[ngram] + added) / max(self._ngrams, 1)

    def is_common(self, word: str) -> bool:
        """Return whether a word is among the commonest in the texts, as "the" is in English."""
        return self.counts[word] > _COMMON_WORD * self._tokens


def thin_texts(batch: Batch) -> Batch:
    """Return evenly spaced texts of a batch: enough to contain the n-grams of its important buckets."""
    return batch.take(slice(None, None, len(batch.joined) // (2 * NAMING_BYTES) + 1))


def names(buckets: Sequence[int], batch: Batch, features: Features) -> dict[int, str]:
    """Return the commonest n-gram in each of the buckets, for the buckets that occur in the batch."""
    ngrams = features.extract(batch, listing=True)
    is_wanted = np.zeros(features.buckets, bool)
    is_wanted[list(buckets)] = True
    positions = np.flatnonzero(is_wanted.take(ngrams.listed))
    bucket_at = ngrams.listed[positions]
    order = np.argsort(bucket_at, kind="stable")
    positions = positions[order]
    firsts = np.searchsorted(bucket_at[order], buckets, "left")
    stops = np.searchsorted(bucket_at[order], buckets, "right")
    sampled = [np.empty(0, np.int64)]
    for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
        sampled.append(positions[first : stop : (stop - first) // _VOTES + 1])
    positions = np.sort(np.concatenate(sampled))
    rows = np.searchsorted(ngrams.bounds, positions, "right") - 1
    votes: Counter[tuple[int, str]] = Counter()
    indices = positions - ngrams.bounds[rows]
    voters = zip(rows.tolist(), indices.tolist(), ngrams.listed[positions].tolist(), strict=True)
    for row, in_row in groupby(voters, itemgetter(0)):
        spelled = NgramStrings(batch[row], features)
        votes.update([(bucket, spelled[index]) for _, index, bucket in in_row])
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
