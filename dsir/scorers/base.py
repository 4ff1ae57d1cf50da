"""The `Scorer` interface, and the data that a scorer is fitted on."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import numpy as np

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.features.ngrams import Features
from dsir.runtime.ledger import JsonObject
from dsir.sampling import RowSample
from dsir.scorers import QUALITY_SCORERS, SCORERS
from dsir.simd.jit import Floats, Integers

# A draw from a sample stands for the real draw if it selects at least this much text.
ENOUGH_BYTES = 3 << 19
FIELD_PREFIX = "field:"  # of a sample's columns that hold the numbers in `Scorer.fields`

# The n-gram counts of some text, and a sample of that text.
CountedText = tuple[Integers, Batch]


class Explanation(NamedTuple):
    """Why one text has its score."""

    ngrams: list[JsonObject]  # each `ngram`, its `weight` in the log-weight, and its `count` in the text
    repetition_penalty: float = 1.0  # the factor by which a positive score is multiplied


class Scorer(Protocol):
    """Gives each document a score for each target. The higher its score, the likelier a document is selected.

    A scorer is a frozen dataclass, whose fields are part of the cache key and of a stored model's digest.
    """

    name: ClassVar[str]  # as a model file and a manifest store it
    # Whether the counts that it is fitted on leave out an n-gram that repeats a recent one in its document.
    counts_fresh_ngrams: ClassVar[bool] = False

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields of a row, besides its text, whose numbers `score` needs in `documents.fields`."""
        return ()

    @abstractmethod
    def score(self, documents: Documents) -> tuple[Floats, Integers]:
        """Return the scores, as targets × documents, and each document's number of tokens.

        The tokens fill the budget, and a document with none is dropped. They are
        `token_counts(documents.texts)`.
        """

    @abstractmethod
    def stored(self) -> dict[str, Any]:
        """Return what a model file keeps of this scorer: arrays and JSON values, under names of its own."""

    @classmethod
    @abstractmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Return the scorer that `stored` describes. `values` also has `features` and `targets`."""

    def explain(self, text: str, target: int, temperature: float) -> Explanation:
        """Return the n-grams that make up the log-weight of `text` for one target, if any do."""
        return Explanation([])

    def top_ngrams(self, target: int, wanted: CountedText, pool: CountedText, count: int) -> JsonObject:
        """Return the `count` n-grams that do most for `raising` a score, and for `lowering` it, if any do."""
        return {"raising": [], "lowering": []}

    def combined(self, other: "Scorer") -> Self | None:
        """Return a scorer that gives this one's scores and then the other's, if that saves work."""
        return None


class TargetScorer(Scorer, Protocol):
    """A scorer that is fitted to --target and a sample of the pool. Its `name` is its value of --method."""

    default_buckets: ClassVar[int] = 1 << 16
    default_min_tokens: ClassVar[int] = 0
    default_temperature: ClassVar[float] = 1.0
    # Whether it is fitted for one budget, on the documents that pass the filters, and not on the pool as it
    # is.
    depends_on_budget: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def fit(cls, data: "FitData") -> Self:
        """Return a scorer for the targets and the pool that `data` describes."""


def scorer_class(name: str) -> type[TargetScorer]:
    """Return the class that SCORERS lists under `name`."""
    return cast(type[TargetScorer], resolve_name(SCORERS[name]))


def stored_scorer(name: str, values: Mapping[str, Any]) -> Scorer:
    """Return the scorer of either table that has this `name`, from the values that it stored."""
    return cast(type[Scorer], resolve_name((SCORERS | QUALITY_SCORERS)[name])).from_stored(values)


@dataclass(frozen=True)
class PoolSample:
    """What was learned by reading a part of the pool, or all of it.

    The totals are of `documents`, `tokens`, `bytes`, `skipped` records, the `memory` that the documents would
    take in a sample, and the `passed_memory` of those that pass the filters.
    """

    features: Features
    counts: Integers  # of the n-grams of the documents that were read and pass the filters
    # Some of those documents, each text once, with its `tokens`, `digest`, `keys`, its row's `novelty` and
    # `row_documents`, its number of `copies`, and the `extra_bytes` of those copies' other fields. It may
    # also have the id of its `group`, and the scorer's fields, each after FIELD_PREFIX.
    kept: RowSample
    read_totals: dict[str, float]
    pool_totals: dict[str, float]  # estimated
    is_whole_pool: bool  # whether all of the pool was read
    kept_share: float  # the share of what was read that `kept` stands for

    @property
    def is_complete(self) -> bool:
        """Whether reading more could tell nothing new."""
        return self.is_whole_pool and self.kept_share > 0.999

    @property
    def represented_bytes(self) -> float:
        """How much of the pool `kept` stands for."""
        return self.read_totals["memory"] * self.kept_share

    def documents(self) -> Documents:
        """Return the kept documents, ready to be scored."""
        known_novelty = {self.features: self.kept["novelty"]} if len(self.kept) else {}
        fields = {
            name.removeprefix(FIELD_PREFIX): self.kept[name]
            for name in self.kept.columns
            if name.startswith(FIELD_PREFIX)
        }
        return replace(Documents.of(self.kept.texts), known_novelty=known_novelty, fields=fields)

    @property
    def copies(self) -> Floats:
        """How many times each kept text could be selected."""
        return self.kept["copies"] if len(self.kept) else np.ones(0)

    def sizes(self, unit: str) -> Floats:
        """Return each kept document's size in documents, tokens or bytes."""
        if unit == "documents" or not len(self.kept):
            return np.ones(len(self.kept))
        return np.array(self.kept["tokens"] if unit == "tokens" else self.kept.texts.sizes, np.float64)


@dataclass(frozen=True)
class FitData:
    """All that a scorer may be fitted on. Targets without shares are pooled, and count as one target."""

    features: Features
    temperature: float
    target_texts: list[Batch]  # up to about 2 MB of each target's documents, none of them held out
    target_counts: Integers  # of n-grams, as targets × buckets
    target_novelty: list[float]  # each target's share of n-grams that do not repeat an earlier one
    target_shares: list[float]  # of the budget; they add up to 1
    pool: PoolSample  # of random documents; unless `depends_on_budget`, only copies are taken out of it
    budget_share: float  # of the pool; 1 unless `depends_on_budget`
    budget_unit: str
    max_sample_bytes: int  # how much text a sample may keep in memory
    # `PoolSampler.sample_best`, which reads more of the pool and keeps the documents that a scorer ranks
    # highest. It takes the previous sample, the share of the pool to read, the scorer, and the bytes to keep
    # per target.
    sample_best: Callable[[PoolSample, float, Scorer, Sequence[float]], PoolSample]
