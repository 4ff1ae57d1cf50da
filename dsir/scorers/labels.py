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
from dsir.scorers.damped import DampedSizes, damped_rows, damped_sums
from dsir.scorers.dsir import ngram_weights
from dsir.scorers.regression import sigmoid
from dsir.simd.jit import Floats, Integers

_LEAST_SHARE = 0.3  # of the usual novelty or reuse; a document with less scores at most the baseline
_NUMBERS = ("intercept", "baseline", "usual_novelty", "usual_reuse", "knee", "top_slope")


@dataclass(frozen=True)
class LabelsScorer(Scorer):
    """Scores a document by its predicted label, or by the probability that it is of the wanted class."""

    name: ClassVar[str] = "labels"
    features: Features
    table: Floats  # a weight for each bucket
    intercept: float
    baseline: float  # the prediction for a typical text whose label is under the mean
    usual_novelty: float  # a document with less is penalised for repetition
    usual_reuse: float  # a document with less is penalised as a list of words
    knee: float  # above this prediction, scores rise `top_slope` times as fast
    top_slope: float
    is_probability: bool  # whether predictions are log-odds, and scores their probabilities

    def score(self, documents: Documents) -> tuple[Floats, Integers]:
        sums, sizes = damped_sums(self.features, documents.texts, self.table)
        novelty = np.minimum(sizes.novelty, documents.row_novelty(self.features))
        scores = self.scores_of(sums + self.intercept, sizes._replace(novelty=novelty))
        return scores[None], sizes.tokens

    def scores_of(self, predictions: Floats, sizes: DampedSizes) -> Floats:
        """Return the scores of some linear predictions. A penalty lowers only what is above the baseline."""
        above_baseline = np.maximum(predictions - self.baseline, 0)
        scores: Floats = predictions - above_baseline * (1 - self._penalties(sizes))
        scores += (self.top_slope - 1) * np.maximum(scores - self.knee, 0)
        return sigmoid(scores) if self.is_probability else scores

    def stored(self) -> dict[str, Any]:
        return {
            "table": self.table,
            "intercept": self.intercept,
            "baseline": self.baseline,
            "usual_novelty": self.usual_novelty,
            "usual_reuse": self.usual_reuse,
            "knee": self.knee,
            "top_slope": self.top_slope,
            "is_probability": self.is_probability,
        }

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "LabelsScorer":
        features = values["features"]
        table = np.asarray(values["table"])
        if table.shape != (features.buckets,) or table.dtype != np.float64 or not np.isfinite(table).all():
            raise ValueError("the table does not fit the header")
        intercept, baseline, novelty, reuse, knee, top_slope = (float(values[name]) for name in _NUMBERS)
        is_probability = values["is_probability"]
        are_finite = math.isfinite(intercept + baseline + novelty + reuse + knee + top_slope)
        if not (are_finite and min(novelty, reuse, top_slope) > 0 and isinstance(is_probability, bool)):
            raise ValueError("the header's values are out of range")
        return cls(features, table, intercept, baseline, novelty, reuse, knee, top_slope, is_probability)

    def explain(self, text: str, target: int, temperature: float) -> Explanation:
        """The weights add up to the linear prediction less the intercept. For classes they are log-odds."""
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
            float(self._penalties(sizes)[0]),
        )

    def top_ngrams(self, target: int, wanted: CountedText, pool: CountedText, count: int) -> JsonObject:
        return top_ngrams(self.table, self.features, False, wanted, pool, count)

    def _penalties(self, sizes: DampedSizes) -> Floats:
        """Return factors that fall from 1 to 0 as novelty or reuse falls under the usual."""
        relative = np.minimum(sizes.novelty / self.usual_novelty, sizes.reuse / self.usual_reuse)
        penalties: Floats = np.clip((relative - _LEAST_SHARE) / (1 - _LEAST_SHARE), 0, 1)
        return penalties
