"""The `match` method: documents that are each like the target, in a selection that is like it as a whole.

An n-gram is fresh unless it repeats a recent one in its document. With p, q and s the shares of fresh n-grams
in the target, the pool and the selection,

    table = 2 log(0.8 p/q + 0.2) + 3 c + 3 p/s

and a document's score is about the table's mean over its fresh n-grams. c is a classifier of the target
against the pool. The last term is the slope of KL(p || s). Since s is what the table selects, the table is
found as a fixed point.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dsir.batch import Batch
from dsir.features import twin
from dsir.features.documents import Documents, novelty_of
from dsir.features.ngrams import Features, NgramResult
from dsir.reporting.top_ngrams import top_ngrams
from dsir.runtime.ledger import JsonObject
from dsir.sampling import inclusion_probabilities
from dsir.scorers import base
from dsir.scorers.base import CountedText, Explanation, FitData, PoolSample, Scorer, TargetScorer
from dsir.scorers.contrast import classifier_table
from dsir.scorers.dsir import ngram_weights, stored_tables
from dsir.simd.jit import Floats, Integers, UInt32s, kernel
from dsir.simd.vectors import get

TEMPERATURE = 0.03
_RELEVANCE_WEIGHT = 2.0
_CLASSIFIER_WEIGHT = 3.0  # once its scores have been given the spread of the relevance's
# On web text the spread is under this. In a pool of distinct domains it can be far larger, and a classifier
# that had it too would outweigh the last term, and select one part of a mixed target.
_MAX_SPREAD = 0.15
_SLOPE_WEIGHT = 3.0
# Each document is scored as if it had some average n-grams too, so that a lucky word cannot carry a short
# one.
_NEUTRAL_SHARE = 0.4  # their number, as a share of the median document's
_FEWEST_NEUTRAL = 30  # models of formats 2 and 3 have this many, each with the value 0
_MOST_NEUTRAL = 300
_SPREAD_BYTES = 4 << 20  # of the pool's sample, on which that median and those spreads are measured
_TARGET_WEIGHT = 0.8  # of p in the first term; the rest is q, so no n-gram counts much against a document
_PRIOR = 0.1  # s is smoothed with this much random text for each unit that is selected
_PSEUDO_COUNT = 0.5
_LEAST_NOVELTY = 0.3  # as a share of the usual novelty; a document with less keeps none of a positive score
_GROWTH = 16  # each round reads at most this many times as much of the pool as the last
_WARM_UP_STEPS = 12
_MAX_STEPS = 60
_ANDERSON_MEMORY = 8
_ANDERSON_DAMPING = 0.15
_TOLERANCE = 0.05  # in log-weight, whose noise has a standard deviation of 1.3
_FAR_BELOW = 12.0  # this far under the cut-off, a document's chance is 6 in a million


@dataclass(frozen=True)
class MatchScorer(TargetScorer):
    """Scores a document by the table's mean over its fresh n-grams, with a penalty for repetition."""

    name: ClassVar[str] = "match"
    default_temperature: ClassVar[float] = TEMPERATURE
    counts_fresh_ngrams: ClassVar[bool] = True
    depends_on_budget: ClassVar[bool] = True
    features: Features
    tables: Floats  # targets × buckets
    usual_novelty: list[float]  # for each target, the novelty under which a document is penalised
    neutral_ngrams: int = _FEWEST_NEUTRAL
    neutral_values: list[float] | None = None  # for each target, the value of those n-grams, unless it is 0

    @property
    def identity(self) -> list[Any]:
        """What cache keys and digests depend on. A model of format 2 or 3 keeps the digest that it had."""
        return [self.name, self.features, *self.stored().values()]

    @classmethod
    def fit(cls, data: FitData) -> "MatchScorer":
        """Fit in rounds, so that a sample of bounded size always holds enough of the selection.

        The first round fits a random sample, for a budget that is large enough to select ENOUGH_BYTES of it.
        Each later round reads more of the pool, keeps the best documents so far, and fits for a smaller
        budget.
        """
        usual = usual_novelty(data.features, data.target_novelty)
        terms = _fixed_terms(data)
        share = data.budget_share
        enough = base.ENOUGH_BYTES
        sample = data.pool
        # A small pool is cheap to read again. That helps if a sample can hold the selection and the next best
        # too.
        cheap = sample.is_whole_pool and share * sample.read_totals["memory"] < data.max_sample_bytes / 3

        def scorer_of(tables: Floats) -> MatchScorer:
            values = [_pool_mean(table, data.pool.counts) for table in tables]
            repeats = len(tables) // len(usual)
            return cls(data.features, tables, usual * repeats, terms.neutral_ngrams, values)

        recent_tables: list[Floats] = []  # of the last two rounds, the latest first
        while True:
            represented = sample.represented_bytes
            has_enough = share * represented >= enough and not cheap
            is_last = has_enough or sample.is_complete or not len(sample.kept)
            round_share = share if is_last else max(share, min(enough / represented, 0.25))
            tables = _fit_round(data, sample, terms, usual, round_share)
            if is_last:
                return scorer_of(tables)
            to_read = min(_GROWTH * represented, 2 * enough / share) / sample.pool_totals["memory"]
            # The tables of the round before keep some documents too, in case the latest ones undervalue them.
            recent_tables = [tables, *recent_tables[:1]]
            ages = range(len(recent_tables))
            max_bytes = [data.max_sample_bytes * part / 2**age for age in ages for part in data.target_shares]
            so_far = scorer_of(np.concatenate(recent_tables))
            sample = data.sample_best(sample, 1.0 if data.pool.is_whole_pool else to_read, so_far, max_bytes)
            if not len(sample.kept) or sample.represented_bytes <= represented:
                return scorer_of(tables)

    def score(self, documents: Documents) -> tuple[Floats, Integers]:
        ngrams = self.features.extract(documents.texts, fresh=True, tables=self.tables)
        penalties = _repetition_penalties(self.features, documents, ngrams, self.usual_novelty)
        sums = ngrams.sums + self.neutral_ngrams * np.array(self._neutral_values())[:, None]
        return _penalised_means(sums, np.diff(ngrams.bounds) + self.neutral_ngrams, penalties), ngrams.tokens

    def _neutral_values(self) -> list[float]:
        return self.neutral_values or [0.0] * len(self.tables)

    def stored(self) -> dict[str, Any]:
        values: dict[str, Any] = {"tables": self.tables, "usual_novelty": self.usual_novelty}
        if self.neutral_values is not None:
            values |= {"neutral_ngrams": self.neutral_ngrams, "neutral_values": self.neutral_values}
        return values

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "MatchScorer":
        if len(values["usual_novelty"]) != len(values["targets"]):
            raise ValueError("each target needs a usual novelty")
        scorer = cls(values["features"], stored_tables(values), values["usual_novelty"])
        if "neutral_values" not in values:
            return scorer
        count = int(values["neutral_ngrams"])
        neutral_values = [float(value) for value in values["neutral_values"]]
        if (
            count < 1
            or len(neutral_values) != len(values["targets"])
            or not np.isfinite(neutral_values).all()
        ):
            raise ValueError("each target needs some neutral n-grams, with a finite value")
        return replace(scorer, neutral_ngrams=count, neutral_values=neutral_values)

    def explain(self, text: str, target: int, temperature: float) -> Explanation:
        documents = Documents.of(Batch.of([text]))
        buckets = self.features.extract(documents.texts, listing=True).listed.tolist()
        fresh = [(k, buckets[k]) for k in np.flatnonzero(twin.is_fresh(buckets, self.features)).tolist()]
        scale = 1 / temperature / (len(fresh) + self.neutral_ngrams)
        # The text's n-grams share the neutral ones' sum, so that the weights add up to the log-weight.
        table = self.tables[target] + self.neutral_ngrams * self._neutral_values()[target] / max(
            len(fresh), 1
        )
        ngrams = self.features.extract(documents.texts, fresh=True)
        penalty = _repetition_penalties(self.features, documents, ngrams, self.usual_novelty)[target, 0]
        return Explanation(ngram_weights(text, self.features, fresh, table, scale), float(penalty))

    def top_ngrams(self, target: int, wanted: CountedText, pool: CountedText, count: int) -> JsonObject:
        return top_ngrams(self.tables[target], self.features, True, wanted, pool, count)

    def combined(self, other: Scorer) -> "MatchScorer | None":
        if not isinstance(other, MatchScorer):
            return None
        if (other.features, other.neutral_ngrams) != (self.features, self.neutral_ngrams):
            return None
        return MatchScorer(
            self.features,
            np.concatenate([self.tables, other.tables]),
            self.usual_novelty + other.usual_novelty,
            self.neutral_ngrams,
            [*self._neutral_values(), *other._neutral_values()],
        )


def usual_novelty(features: Features, target_novelty: Sequence[float]) -> list[float]:
    """Return, for each target, the novelty under which a document counts as repetitive.

    Prose and code stay above a third, or a sixth in unigrams. A target of logs or tables sets a lower limit.
    """
    of_prose = 1 / 3 if features.ngrams > 1 else 1 / 6
    return [min(of_prose, 0.6 * novelty) for novelty in target_novelty]


def relevance(target_counts: Integers, pool_counts: Integers) -> Floats:
    """Return the table's first term: how much more the target uses each bucket than the pool does."""
    p = target_counts / target_counts.sum()
    q = pool_counts + _PSEUDO_COUNT
    table: Floats = np.log(_TARGET_WEIGHT * p / (q / q.sum()) + 1 - _TARGET_WEIGHT)
    return table


class _FixedTerms(NamedTuple):
    """What is fitted once, on the random sample, because it does not depend on the selection."""

    similarities: list[Floats]  # for each target, the sum of the table's first two terms
    neutral_ngrams: int


def _fixed_terms(data: FitData) -> _FixedTerms:
    pool = data.pool.kept.texts
    texts = pool.take(slice(None, None, len(pool.joined) // _SPREAD_BYTES + 1))
    counts = np.diff(data.features.extract(texts, fresh=True).bounds)
    median = np.median(counts) if len(counts) else 0
    neutral_ngrams = int(np.clip(_NEUTRAL_SHARE * median, _FEWEST_NEUTRAL, _MOST_NEUTRAL))
    similarities = []
    for target_counts, target_texts in zip(data.target_counts, data.target_texts, strict=True):
        ratios = relevance(target_counts, data.pool.counts)
        classifier = classifier_table(data.features, target_texts, pool)
        classifier -= _pool_mean(classifier, data.pool.counts)
        centred = np.array([ratios - _pool_mean(ratios, data.pool.counts), classifier])
        means = data.features.extract(texts, fresh=True, tables=centred).sums / (counts + _FEWEST_NEUTRAL)
        of_ratios, of_classifier = np.sqrt((means**2).sum(axis=1) / max(len(texts), 1))
        if of_classifier > 0:
            classifier *= min(of_ratios, _MAX_SPREAD) / of_classifier
        similarities.append(_RELEVANCE_WEIGHT * ratios + _CLASSIFIER_WEIGHT * classifier)
    return _FixedTerms(similarities, neutral_ngrams)


def _pool_mean(table: Floats, pool_counts: Integers) -> float:
    """Return the table's mean over the pool's n-grams."""
    return float((table * pool_counts).sum() / max(pool_counts.sum(), 1))


def _repetition_penalties(
    features: Features, documents: Documents, ngrams: NgramResult, usual: Sequence[float]
) -> Floats:
    """Return targets × documents: factors that fall from 1 to 0 as novelty falls under `usual`."""
    novelty = np.minimum(novelty_of(features, ngrams), documents.row_novelty(features))
    relative = novelty / np.array(usual)[:, None]
    penalties: Floats = np.clip((relative - _LEAST_NOVELTY) / (1 - _LEAST_NOVELTY), 0, 1)
    return penalties


def _penalised_means(sums: Floats, counts: Integers, penalties: Floats) -> Floats:
    """Return scores from a table's sums over so many n-grams. Repetition only ever lowers a score."""
    means = sums / counts
    return np.where(means > 0, means * penalties, means)


@dataclass(frozen=True)
class _Candidates:
    """The documents of a sample, as lists of their fresh n-grams' buckets."""

    buckets: UInt32s
    bounds: Integers  # document k has `buckets[bounds[k]:bounds[k + 1]]`
    penalties: Floats
    sizes: Floats  # in the budget's unit
    copies: Floats  # how many times each can still be selected
    neutral_ngrams: int

    def scores(self, table: Floats, neutral_value: float, rows: Integers) -> Floats:
        sums = np.empty(len(rows))
        _sum_rows(self.buckets, self.bounds, rows, table, sums)
        counts = self.bounds[rows + 1] - self.bounds[rows] + self.neutral_ngrams
        return _penalised_means(sums + self.neutral_ngrams * neutral_value, counts, self.penalties[rows])


class _SolverStep(NamedTuple):
    """The expected draw under the table for some s."""

    shares: Floats  # the s of that draw
    chances: Floats  # how many copies of each row it takes, on average
    near_rows: Integers  # the rows that are not far under its cut-off
    error: float  # how far plain iteration would still move a selected row's log-weight


def _fit_round(
    data: FitData, sample: PoolSample, terms: _FixedTerms, usual: list[float], share: float
) -> Floats:
    """Return a table for each target. Together they select `share` of the sample, target after target."""
    documents = sample.documents()
    ngrams = data.features.extract(documents.texts, fresh=True, listing=True)
    penalties = _repetition_penalties(data.features, documents, ngrams, usual)
    budget = share * sample.read_totals[data.budget_unit] * sample.kept_share
    # A colder draw is nearly top-k, which has no fixed point to find. The table serves such a draw as well.
    temperature = max(data.temperature, TEMPERATURE)
    sizes = sample.sizes(data.budget_unit)
    copies = sample.copies
    tables = []
    for k, target_counts in enumerate(data.target_counts):
        candidates = _Candidates(
            ngrams.listed, ngrams.bounds, penalties[k], sizes, copies, terms.neutral_ngrams
        )
        quota = budget * data.target_shares[k]
        table, chances = _solve(
            candidates, terms.similarities[k], target_counts, data.pool.counts, quota, temperature
        )
        copies = copies - chances
        tables.append(table)
    return np.array(tables)


def _solve(
    candidates: _Candidates,
    similarity: Floats,
    target: Integers,
    pool: Integers,
    budget: float,
    temperature: float,
) -> tuple[Floats, Floats]:
    """Return the table for a draw of `budget` from the candidates, and the copies of each that it takes.

    Plain iteration swings between the parts of a target. So the first steps average their selections, and
    Anderson acceleration (Walker and Ni 2011) of log s finishes.
    """
    wanted = target / target.sum()
    copies = candidates.copies
    all_rows = np.flatnonzero(copies > 0)
    supply = max(float((copies * candidates.sizes).sum()), budget, 1e-9)
    random_counts = (copies * np.diff(candidates.bounds)).sum() * budget / supply * pool / max(pool.sum(), 1)

    def smoothed_shares(counts: Floats) -> Floats:
        smoothed: Floats = counts + _PRIOR * random_counts + _PSEUDO_COUNT
        return smoothed / float(smoothed.sum())

    def table_for(shares: Floats) -> Floats:
        table: Floats = similarity + _SLOPE_WEIGHT * wanted / shares
        return table

    def log_weights(shares: Floats, rows: Integers) -> Floats:
        table = table_for(shares)
        return candidates.scores(table, _pool_mean(table, pool), rows) / temperature

    def step_from(shares: Floats, rows: Integers) -> _SolverStep:
        before = log_weights(shares, rows)
        chances, cutoff = inclusion_probabilities(before, candidates.sizes[rows], copies[rows], budget)
        likely = chances > 1e-4 * chances.max(initial=0)
        counts = np.zeros(len(pool))
        _add_rows(candidates.buckets, candidates.bounds, rows[likely], chances[likely], counts)
        drawn = smoothed_shares(counts)
        moved = (log_weights(drawn, rows[likely]) - before[likely]) ** 2 * chances[likely]
        error = np.sqrt(moved.sum() / max(chances.sum(), 1e-300))
        return _SolverStep(drawn, chances, rows[before > cutoff - _FAR_BELOW], float(error))

    shares = smoothed_shares(random_counts)
    for done in range(_WARM_UP_STEPS):
        step = step_from(shares, all_rows)
        shares += 2 / (done + 3) * (step.shares - shares)
    rows = step.near_rows
    best_error = np.inf
    best_shares = shares
    accelerator = _Anderson(np.sqrt(wanted))
    for _ in range(_MAX_STEPS):
        step = step_from(shares, rows)
        if step.error < _TOLERANCE:  # this must hold with the far rows too
            step = step_from(shares, all_rows)
            rows = np.union1d(rows, step.near_rows)
        if step.error < best_error:
            best_error = step.error
            best_shares = shares
        if step.error < _TOLERANCE:
            break
        shares = np.exp(accelerator.next(np.log(shares), np.log(step.shares)))
    chances = np.zeros(len(copies))
    chances[all_rows] = step_from(best_shares, all_rows).chances
    return table_for(best_shares), chances


class _Anderson:
    """Mixes the last steps of a fixed-point iteration so that their residuals cancel, in a weighted norm."""

    def __init__(self, weights: Floats) -> None:
        self._used = weights > 0
        self._weights = weights[self._used]
        self._steps: deque[tuple[Floats, Floats]] = deque(maxlen=_ANDERSON_MEMORY)

    def next(self, point: Floats, image: Floats) -> Floats:
        """Return the next point to try, given the last one and what plain iteration made of it."""
        self._steps.append((point[self._used], (image - point)[self._used]))
        points, residuals = map(np.array, zip(*self._steps, strict=True))
        # Not `@`: how BLAS rounds depends on its number of threads.
        gram = np.einsum("ib,jb->ij", residuals * self._weights**2, residuals)
        mix = np.linalg.solve(gram + 1e-6 * gram.trace() * np.eye(len(gram)), np.ones(len(gram)))
        mixed = image.copy()
        mixed[self._used] = np.einsum("i,ib->b", mix / mix.sum(), points + _ANDERSON_DAMPING * residuals)
        return np.clip(mixed, image.min() - 1, 0)


@kernel
def _sum_rows(buckets: UInt32s, bounds: Integers, rows: Integers, table: Floats, sums: Floats) -> None:
    for k in range(len(rows)):
        first = bounds[rows[k]]
        stop = bounds[rows[k] + 1]
        even = odd = 0.0
        for at in range(first, stop - 1, 2):
            even += table[np.uint32(get(buckets, at))]
            odd += table[np.uint32(get(buckets, at + 1))]
        if (stop - first) & 1:
            even += table[get(buckets, stop - 1)]
        sums[k] = even + odd


@kernel
def _add_rows(buckets: UInt32s, bounds: Integers, rows: Integers, weights: Floats, counts: Floats) -> None:
    for k in range(len(rows)):
        for at in range(bounds[rows[k]], bounds[rows[k] + 1]):
            counts[np.uint32(get(buckets, at))] += weights[k]
