"""The budgets that `dsir sweep` tries, each half of the one before, and a sample of the text of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from dsir.errors import DsirError
from dsir.pipeline.candidates import NOT_SELECTED, DocumentScores
from dsir.pipeline.checks import CheckJob
from dsir.pipeline.cutoffs import Cutoff
from dsir.pipeline.fetch import RowFetcher
from dsir.pipeline.heldout_leaks import HeldoutLeaks
from dsir.pipeline.scored import ScoredShard
from dsir.pipeline.spool import Spool
from dsir.pipeline.threshold import Selection, SelectionFinder
from dsir.proxies.pieces import LONG_PIECE_BYTES, piece_keys, pieces_within
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger
from dsir.sampling import RowSample
from dsir.simd.jit import Floats

MAX_EPOCHS = 16  # the smallest budget is repeated up to this often
CHECKED_RUNS = 2  # leaks and copies are looked for in the best rows, up to this many times the run's tokens
_MIN_BUDGETS = 3
_MAX_BUDGETS = 10


def fractions_to_try(pool_tokens: int, train_tokens: int) -> list[Fraction]:
    """Return 1, 1/2, 1/4 and so on, as far as a run of `train_tokens` could use.

    If those are many, the ones just below 1 are left out, since the run would read little of any of them.
    """
    halvings = max(math.floor(math.log2(MAX_EPOCHS * pool_tokens / train_tokens)), _MIN_BUDGETS - 1)
    smaller = [Fraction(1, 2**k) for k in range(1, halvings + 1)]
    return [Fraction(1), *smaller[1 - _MAX_BUDGETS :]]


def nested_selections(
    finder: SelectionFinder, pool_tokens: int, train_tokens: int, shares: Sequence[float]
) -> dict[Fraction, Selection]:
    """Return the selection of each fraction to try, from all of the pool down.

    One that takes nothing, or no less than the one before, is left out.
    """
    if train_tokens > MAX_EPOCHS * pool_tokens > 0:
        raise DsirError(
            f"The run would read even the whole pool {train_tokens / pool_tokens:,.0f} times, "
            f"and a sweep goes up to {MAX_EPOCHS}.\nKeep all of the pool, add text, or lower --train-tokens."
        )
    checked = finder.filling(min(CHECKED_RUNS * train_tokens, pool_tokens), shares)
    whole, *fractions = fractions_to_try(pool_tokens, train_tokens)
    selections = {whole: finder.also_filling(checked, pool_tokens, shares)}
    for fraction in fractions:
        selection = finder.also_filling(checked, int(fraction * pool_tokens), shares)
        if 0 < selection.total("documents") < selections[min(selections)].total("documents"):
            selections[fraction] = selection
    return selections


def sample_selections(
    by_fraction: Mapping[Fraction, Selection],
    max_bytes: int,
    job: CheckJob,
    leaks: HeldoutLeaks,
    spool: Spool,
    ledger: Ledger,
    executor: Executor,
) -> dict[Fraction, RowSample]:
    """Return random pieces of each selection that has any: about `max_bytes`, less the leaks.

    A text that several have is in all of their samples or in none, as far as their sizes allow.
    """
    selections = list(by_fraction.values())
    rates = np.array([min(max_bytes / selection.total("bytes"), 1) for selection in selections])
    task = _NestedSampleTask(
        job, [selection.cutoffs for selection in selections], rates, leaks, spool, ledger
    )
    shards = selections[0].pool.shards
    key = cache_key("budget samples", selections[0].checked.key, job, task.cutoffs, rates, leaks)
    pieces = RowSample.join(in_order(executor.map(partial(task.run, key), shards, "Sampling the budgets")))
    samples = {}
    for k, fraction in enumerate(by_fraction if len(pieces) else ()):
        sample = pieces.take(pieces["in_sample"][:, k])
        if job.draw.dedupe:  # the largest budgets reach below the rows that were checked for copies
            sample = sample.take(np.unique(sample["key"], return_index=True)[1])
        if len(sample):
            samples[fraction] = sample
    return samples


@dataclass(frozen=True)
class _NestedSampleTask:
    """What a worker does with one shard."""

    job: CheckJob
    cutoffs: list[list[Cutoff]]  # of each selection
    rates: Floats  # the highest key of each one's sample
    leaks: HeldoutLeaks
    spool: Spool
    ledger: Ledger

    def run(self, task_key: str, shard: ScoredShard, progress: Progress) -> RowSample:
        key = cache_key(task_key, [segment.ledger_key for segment in shard.segments])
        if entry := self.ledger.load(key):
            return RowSample.from_arrays("", entry[1])
        samples = []
        with RowFetcher(self.job.reader, self.job.chunk, self.spool, progress) as fetcher:
            for segment in shard.segments:
                scores = segment.scores()
                # Documents × selections: the highest key that is wanted of each one's pieces.
                limits = np.stack([self._limits(scores, k) for k in range(len(self.rates))], axis=1)
                keys, owners, _ = piece_keys(scores.digests, scores.bytes, LONG_PIECE_BYTES)
                at = np.unique(owners[keys <= limits.max(axis=1)[owners]])
                columns = RowSample(limits=limits[at])
                for fetched in fetcher.documents(shard, segment, scores, at, columns, whole_records=False):
                    is_leak = self.leaks.find(fetched.row_texts)[fetched.rows]
                    of_fetched = fetched.columns["limits"] * ~is_leak[:, None]
                    pieces, owners = pieces_within(fetched.texts, of_fetched.max(axis=1), LONG_PIECE_BYTES)
                    pieces.columns["in_sample"] = pieces["key"][:, None] <= of_fetched[owners]
                    samples.append(pieces)
        sample = RowSample.join(samples)
        self.ledger.put(key, {}, **sample.arrays(""))
        return sample

    def _limits(self, scores: DocumentScores, k: int) -> Floats:
        is_selected = self.job.draw.selected_by(scores, self.cutoffs[k]) != NOT_SELECTED
        return np.where(is_selected, self.rates[k], 0)
