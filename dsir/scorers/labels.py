"""The scorer of --labels and of --avoid: a linear model of damped n-gram counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.features.ngrams import Features
from dsir.reporting.top_ngrams import top_ngrams
from dsir.runtime.ledger import JsonObject
from dsir.scorers.base import CountedText, Explanation, Scorer
from dsir.scorers.damped import damped_rows, damped_sums
from dsir.scorers.dsir import ngram_weights
from dsir.scorers.regression import sigmoid
from dsir.simd.jit import Floats, Integers

_LEAST_NOVELTY = 0.3  # as a share of the usual novelty; a document with less scores at most the baseline


@dataclass(frozen=True)
class LabelsScorer(Scorer):
    """Scores a document by its predicted label, or by the probability that it is of the wanted class."""

    name: ClassVar[str] = "labels"
    features: Features
    table: Floats  # a weight for each bucket
    intercept: float
    baseline: float  # the prediction for an average labelled row
    usual_novelty: float  # a document with less is penalised for repetition
    is_probability: bool  # whether predictions are log-odds, and scores their probabilities

    def score(self, documents: Documents) -> tuple[Floats, Integers]:
        sums, sizes = damped_sums(self.features, documents.texts, self.table)
        novelty = np.minimum(sizes.novelty, documents.row_novelty(self.features))
        scores = penalised(sums + self.intercept, self.baseline, penalties_of(novelty, self.usual_novelty))
        if self.is_probability:
            scores = sigmoid(scores)
        return scores[None], sizes.tokens

    def stored(self) -> dict[str, Any]:
        return {
            "table": self.table,
            "intercept": self.intercept,
            "baseline": self.baseline,
            "usual_novelty": self.usual_novelty,
            "is_probability": self.is_probability,
        }

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "LabelsScorer":
        features = values["features"]
        table = np.asarray(values["table"])
        if table.shape != (features.buckets,) or table.dtype != np.float64 or not np.isfinite(table).all():
            raise ValueError("the table does not fit the header")
        intercept, baseline, usual = (
            float(values[key]) for key in ("intercept", "baseline", "usual_novelty")
        )
        if not (math.isfinite(intercept + baseline) and 0 < usual <= 1):
            raise ValueError("the header's numbers are out of range")
        if not isinstance(values["is_probability"], bool):
            raise ValueError("is_probability must be true or false")
        return cls(features, table, intercept, baseline, usual, values["is_probability"])

    def explain(self, text: str, target: int, temperature: float) -> Explanation:
        """The weights add up to the prediction less the intercept. For a probability, they are log-odds."""
        texts = Batch.of([text])
        row, sizes = damped_rows(self.features, texts)
        buckets = self.features.extract(texts, listing=True).listed
        # Each occurrence in a bucket gets an equal part of the bucket's value.
        values = np.bincount(row.columns, row.values, self.features.buckets)
        occurrences = np.bincount(buckets, minlength=self.features.buckets)
        table = self.table * values / np.maximum(occurrences, 1)
        scale = sizes.scales[0] / temperature
        return Explanation(
            ngram_weights(text, self.features, enumerate(buckets.tolist()), table, scale),
            float(penalties_of(sizes.novelty, self.usual_novelty)[0]),
        )

    def top_ngrams(self, target: int, wanted: CountedText, pool: CountedText, count: int) -> JsonObject:
        return top_ngrams(self.table, self.features, False, wanted, pool, count)


def penalties_of(novelty: Floats, usual_novelty: float) -> Floats:
    """Return factors that fall from 1 to 0 as novelty falls under the usual."""
    penalties: Floats = np.clip((novelty / usual_novelty - _LEAST_NOVELTY) / (1 - _LEAST_NOVELTY), 0, 1)
    return penalties


def penalised(predictions: Floats, baseline: float, penalties: Floats) -> Floats:
    """Multiply the part of each prediction that is above the baseline by its penalty."""
    lowered: Floats = predictions - np.maximum(predictions - baseline, 0) * (1 - penalties)
    return lowered
