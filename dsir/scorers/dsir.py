"""The `dsir` method of Xie et al. (2023): a score is the sum of a table over all of a document's n-grams."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.features.ngrams import Features
from dsir.reporting.top_ngrams import NgramStrings, top_ngrams
from dsir.runtime.ledger import JsonObject
from dsir.scorers.base import CountedText, Explanation, FitData, Scorer, TargetScorer
from dsir.simd.jit import Floats, Integers


@dataclass(frozen=True)
class DsirScorer(TargetScorer):
    """Scores a document by the log-ratio of its n-grams' probabilities in the target and in the pool."""

    name: ClassVar[str] = "dsir"
    default_buckets: ClassVar[int] = 10_000
    default_min_tokens: ClassVar[int] = 100
    features: Features
    tables: Floats  # targets × buckets

    @classmethod
    def fit(cls, data: FitData) -> "DsirScorer":
        return cls(data.features, log_ratio(data.target_counts, data.pool.counts))

    def score(self, documents: Documents) -> tuple[Floats, Integers]:
        ngrams = self.features.extract(documents.texts, tables=self.tables)
        return ngrams.sums, ngrams.tokens

    def stored(self) -> dict[str, Any]:
        return {"tables": self.tables}

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "DsirScorer":
        return cls(values["features"], stored_tables(values))

    def explain(self, text: str, target: int, temperature: float) -> Explanation:
        buckets = self.features.extract(Batch.of([text]), listing=True).listed.tolist()
        table = self.tables[target]
        return Explanation(ngram_weights(text, self.features, enumerate(buckets), table, 1 / temperature))

    def top_ngrams(self, target: int, wanted: CountedText, pool: CountedText, count: int) -> JsonObject:
        return top_ngrams(self.tables[target], self.features, False, wanted, pool, count)

    def combined(self, other: Scorer) -> "DsirScorer | None":
        if isinstance(other, DsirScorer) and other.features == self.features:
            return DsirScorer(self.features, np.concatenate([self.tables, other.tables]))
        return None


def log_ratio(target_counts: Integers | Floats, pool_counts: Integers) -> Floats:
    """Return the paper's table, log p - log q. Each share has 1e-8 added, so that no bucket is impossible."""
    table: Floats = np.log(shares_of(target_counts) + 1e-8) - np.log(shares_of(pool_counts) + 1e-8)
    return table


def shares_of(counts: Integers | Floats) -> Floats:
    """Return counts scaled to add up to 1 along their last axis."""
    shares: Floats = counts / counts.sum(axis=-1, keepdims=True)
    return shares


def stored_tables(values: Mapping[str, Any]) -> Floats:
    """Return the `tables` of a model file. Raises ValueError unless each target has a usable one."""
    tables: Floats = values["tables"]
    shape = len(values["targets"]), values["features"].buckets
    if tables.shape != shape or tables.dtype != np.float64 or not np.isfinite(tables).all():
        raise ValueError("the tables do not fit the header")
    return tables


def ngram_weights(
    text: str, features: Features, ngrams: Iterable[tuple[int, int]], table: Floats, scale: float
) -> list[JsonObject]:
    """Spell out some n-grams of `text`, given by position and bucket, with their scaled weights."""
    spelled = NgramStrings(text, features)
    counts = Counter((spelled[position], bucket) for position, bucket in ngrams)
    return [
        {"ngram": ngram, "weight": float(count * table[bucket] * scale), "count": count}
        for (ngram, bucket), count in counts.items()
    ]
