"""A pool's size in the tokens of --tokenizer, before any candidate has been counted.

It gives the amount that a --fraction stands for, each group's part of a budget, and how many candidates to
check. A small pool is counted, and a large one is estimated from a sample.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.errors import DsirError
from dsir.io.reading import JoinedRows, read_blocks
from dsir.io.records import Reader
from dsir.io.shards import Shard
from dsir.pipeline import sample as sampling
from dsir.pipeline.budget import Budget
from dsir.pipeline.candidates import Draw
from dsir.pipeline.config import FitConfig
from dsir.pipeline.expected import ExpectedDraw
from dsir.pipeline.groups import group_ids
from dsir.pipeline.row_fields import WantedFields
from dsir.pipeline.sample import PoolSampler, SamplingJob
from dsir.pipeline.scored import ScoredPool
from dsir.pipeline.sorted_files import Probes
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import Ledger
from dsir.sampling import is_among
from dsir.scorers.base import PoolSample
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats, Integers
from dsir.tokens.tokenizer import Tokenizer

_SMALL_SAMPLE_BYTES = 4 << 20  # where the pool's size decides nothing but how much is checked
_NEARLY_ALL = 0.5  # a budget above this share of the estimate may be more than the pool has
_MIN_TRIED_SHARE = 0.05  # of the sample, so that enough documents show the best ones' ratio


@dataclass(frozen=True)
class SubwordSizes:
    of_groups: Integers  # the groups of --per, or the whole pool
    is_exact: bool
    # Targets × groups: the tokenizer's tokens for each of dsir's, in what the target is expected to take.
    ratios: Floats

    def amount(self, budget: Budget) -> int:
        """Return a --tokens or a --fraction as a number of the tokenizer's tokens."""
        total = int(self.of_groups.sum())
        amount = int(budget.fraction * total if budget.fraction else budget.amount)
        if amount > total:
            raise DsirError(
                f"The budget of {amount:,} tokens is larger than the pool, which has "
                f"{'' if self.is_exact else 'about '}{total:,} of --tokenizer's.\n"
                "Lower --tokens; the scores are kept for the next run."
            )
        return amount


def subword_sizes(
    config: FitConfig,
    tokenizer: Tokenizer,
    model: SelectionModel,
    draw: Draw,
    scored: ScoredPool,
    ledger: Ledger,
    executor: Executor,
) -> SubwordSizes:
    """Count or estimate the `tokenizer`'s tokens in a pool that has been scored."""
    budget = config.budget
    groups = scored.group_sizes()
    own_sizes = groups.in_unit("tokens")
    is_small = scored.totals["bytes"] <= sampling.WHOLE_BYTES
    needs_total = bool(budget.fraction or budget.per)

    from_heads = Probes.of(config.pool.files, 0).heads_are_typical(scored, executor)
    sampler = PoolSampler(
        config.pool, SamplingJob.of(model, budget.per), ledger, executor, "Sampling", from_heads
    )
    sample = sampler.sample_random(
        sampling.KEPT_BYTES if needs_total and not is_small else _SMALL_SAMPLE_BYTES
    )
    slices = np.array_split(np.arange(len(sample.kept)), 4 * executor.local.workers)
    subwords = np.concatenate(executor.local.call_each(tokenizer.count, map(sample.kept.texts.take, slices)))
    tokens = sample.sizes("tokens")
    ids = sample.kept["group"] if budget.per else np.zeros(len(subwords), np.int64)
    sampled = [_by_group(groups.ids, ids, sample.copies * sizes) for sizes in (subwords, tokens)]
    overall = max(sampled[0].sum(), 1) / max(sampled[1].sum(), 1)
    sizes = own_sizes * np.where(sampled[0] * sampled[1] > 0, sampled[0] / np.maximum(sampled[1], 1), overall)

    is_exact = is_small and (needs_total or float(budget.amount) > _NEARLY_ALL * float(sizes.sum()))
    if is_exact:
        task = partial(_count_shard, tokenizer, config.pool.reader, budget.per, model.chunk, groups.ids)
        shards = [shard.shard for shard in scored.shards]
        sizes = np.sum(
            [counts for _, counts in executor.map(task, shards, "Counting tokens", brief=True)], axis=0
        )
    sizes = np.maximum(np.rint(sizes), 1)
    share = float(budget.fraction or budget.amount / int(sizes.sum()))
    factors = _factors_of_best(model, draw, sample, subwords, share)
    return SubwordSizes(sizes.astype(np.int64), is_exact, np.outer(factors, sizes / own_sizes))


def _factors_of_best(
    model: SelectionModel, draw: Draw, sample: PoolSample, subwords: Integers, share: float
) -> Floats:
    """Return, for each target, the ratio of tokens in its best `share` over that in the whole sample."""
    expected = ExpectedDraw.of(draw, sample)
    copies = sample.copies
    quotas = max(share, _MIN_TRIED_SHARE) * expected.totals(copies * expected.sizes)

    def ratio(weights: Floats) -> float:
        return max(float(weights @ subwords), 1) / max(float(weights @ expected.sizes), 1)

    log_weights = np.nan_to_num(model.scorer.score(sample.documents())[0] / draw.temperature, nan=-1e300)
    overall = ratio(copies)
    return np.array([ratio(expected.filling(row, copies, quotas)[0]) / overall for row in log_weights])


def _count_shard(
    tokenizer: Tokenizer,
    reader: Reader,
    per: str | None,
    chunk: int | None,
    groups: Integers,
    shard: Shard,
    progress: Progress,
) -> Floats:
    """Return a shard's tokens in each of the `groups`."""
    fields = WantedFields((), per)
    totals = np.zeros(len(groups))
    for _, blocks in read_blocks(shard, reader, progress, fields.names):
        for block in blocks:
            documents, names = fields.documents([block], JoinedRows.of([block]), reader, chunk)
            ids = np.zeros(len(documents), np.int64) if names is None else group_ids(names)
            totals += _by_group(groups, ids, tokenizer.count(documents.texts))
    return totals


def _by_group(groups: Integers, ids: Integers, sizes: Floats | Integers) -> Floats:
    """Add up the `sizes` of documents by their groups' `ids`. An empty one may be in none of `groups`."""
    is_known = is_among(ids, groups)
    return np.bincount(np.searchsorted(groups, ids[is_known]), sizes[is_known], len(groups)).astype(
        np.float64
    )
