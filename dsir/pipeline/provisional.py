"""The provisional cut-offs, from a sample of the pool. Scoring keeps the rows above them in the spool."""

from typing import NamedTuple

import numpy as np

from dsir.filters.base import KEPT, Filter, apply_filters, with_length_reasons
from dsir.io.shards import estimated_total_bytes
from dsir.logs import Log
from dsir.pipeline.candidates import Draw
from dsir.pipeline.config import FitConfig
from dsir.pipeline.cutoffs import ONE_GROUP
from dsir.pipeline.expected import ExpectedDraw
from dsir.pipeline.fit import Fitted
from dsir.pipeline.reach import first_reach
from dsir.pipeline.report_samples import sample_rate
from dsir.pipeline.sample import PoolSampler, SamplingJob
from dsir.pipeline.spool import Spool, needs_spool
from dsir.pipeline.spooling import Spooling
from dsir.runtime.atomic import remove_folder
from dsir.runtime.config import cache_key, record_of
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Ledger
from dsir.scorers.base import PoolSample
from dsir.scorers.model import SelectionModel, budget_shares
from dsir.simd.jit import Floats

log = Log(__name__)

WHOLE_BYTES = 64 << 20  # a smaller pool is spooled whole, which costs less than a sample
SAMPLE_BYTES = 24 << 20  # for a model that this run did not fit
# The spool holds this many times the expected candidates, and then enough for the sample's chance errors.
MARGIN = 1.02
_SIZE_MARGIN = 1.15  # for a budget whose share depends on the pool's estimated size
_REMOTE_MARGIN = 1.6  # a second download costs money, so this allows for half of the rows being copies
_STANDARD_ERRORS = 3
_SPARE_DOCUMENTS = 10
_RATE_MARGIN = 2


class Provisional(NamedTuple):
    """The fields of a `Spooling`, as the ledger stores them, and the spool's expected size."""

    cutoffs: list[list[float]]
    groups: list[int]
    pool_rate: float
    spool_bytes: float

    @classmethod
    def of_all(cls, model: SelectionModel, pool_rate: float, spool_bytes: float) -> "Provisional":
        """Return the plan that keeps every row."""
        return cls([[-np.inf]] * len(model.targets), ONE_GROUP.tolist(), pool_rate, spool_bytes)

    def scaled(self, factor: float) -> "Provisional":
        """Return the plan for another pool of the same kind, which is `factor` times as large."""
        return self._replace(pool_rate=self.pool_rate / factor, spool_bytes=self.spool_bytes * factor)


def plan_spooling(
    config: FitConfig,
    filters: tuple[Filter, ...],
    draw: Draw,
    spool: Spool,
    ledger: Ledger,
    executor: Executor,
    fitted: Fitted,
) -> Spooling | None:
    """Return which rows to keep while scoring, or None if no file needs a spool or the disk has no room."""
    model = fitted.model
    if not any(map(needs_spool, config.pool.files)):
        return None
    rules_key = cache_key(
        "provisional", config.pool.reader, record_of(config.budget), model.scorer, filters, draw
    )
    key = cache_key(rules_key, config.pool)
    size = estimated_total_bytes(config.pool.files)
    plan = Provisional.of_all(model, 1.0, size)
    if entry := spool.ledger.get(key):
        plan = Provisional(**entry[0])
    elif size > WHOLE_BYTES and (entry := ledger.get(rules_key)):
        plan = Provisional(**entry[0]["plan"]).scaled(size / entry[0]["size"])
    elif size > WHOLE_BYTES:
        job = SamplingJob.of(model, config.budget.per)
        sampler = PoolSampler(config.pool, job, ledger, executor, "Sampling", fitted.from_heads)
        sample = fitted.sample or sampler.sample_part(SAMPLE_BYTES, SAMPLE_BYTES)
        plan = provisional_cutoffs(config, model, filters, draw, sample)
        if config.budget.min_score:  # the shards of an update then need no sample of their own
            ledger.put(rules_key, {"plan": plan._asdict(), "size": size})
    if not spool.has_room(plan.spool_bytes):
        log.info(
            f"The work folder's disk has too little room to keep {plan.spool_bytes / 1e9:.3g} GB of "
            "candidates, so the pool will be read again instead. --work-dir chooses another disk."
        )
        remove_folder(spool.folder)
        return None
    spool.ledger.put(key, plan._asdict())
    return Spooling(spool, draw, np.array(plan.cutoffs), np.array(plan.groups), plan.pool_rate)


def provisional_cutoffs(
    config: FitConfig, model: SelectionModel, filters: tuple[Filter, ...], draw: Draw, sample: PoolSample
) -> Provisional:
    """Return cut-offs that are very likely below those of the candidates, given a random `sample`."""
    totals = sample.pool_totals
    pool_rate = _RATE_MARGIN * sample_rate(round(totals["documents"]), round(totals["bytes"]))
    if not len(sample.kept):
        return Provisional.of_all(model, pool_rate, totals["bytes"])
    documents = sample.documents()
    scores, tokens = model.scorer.score(documents)
    passed = with_length_reasons(apply_filters(filters, documents), tokens, draw.min_tokens) == KEPT
    expected = ExpectedDraw.of(draw, sample)
    copies = sample.copies * passed
    spooled = min(pool_rate, 1) * sample.copies
    sampled = sample.read_totals[draw.unit] * sample.kept_share
    share = config.budget.share_of(sample)
    parts = budget_shares(model.targets)
    if config.budget.min_score:
        sizes = expected.sizes_above(scores / draw.temperature, copies, config.min_keys)
        share = sizes.sum() / max(sampled, 1)
        parts = (sizes / max(sizes.sum(), 1e-300)).tolist()
    quotas = _reach(config, share, draw, sample, expected) * sampled
    all_cutoffs = []
    for k, part in enumerate(parts):
        log_weights = scores[k] / draw.temperature
        taken, cutoffs = _for_quotas(quotas * part, log_weights, copies, expected)
        if config.budget.min_score:
            looks_below = draw.dedupe and not draw.top_k  # for near-copies, as under any other budget
            cutoffs = np.minimum(cutoffs if looks_below else np.inf, [config.min_keys[k]])
        all_cutoffs.append(cutoffs.tolist())
        spooled += expected.above(log_weights, copies, cutoffs) * (1 - spooled / sample.copies)
        copies = copies - taken

    files = config.pool.files
    chunks = sample.kept["row_documents"]
    if model.chunk:  # a row is kept whole if any of its chunks is
        spooled = sample.copies * np.minimum(spooled.sum() / sample.copies.sum() * chunks, 1)
    record_sizes = sample.kept.texts.sizes + sample.kept["extra_bytes"] / sample.copies / chunks
    stands_for = totals["memory"] / sample.represented_bytes
    in_spool = sum(file.size for file in files if needs_spool(file)) / sum(file.size for file in files)
    spool_bytes = float((spooled * record_sizes).sum() * stands_for * in_spool)
    return Provisional(all_cutoffs, expected.groups.tolist(), pool_rate, spool_bytes)


def _for_quotas(
    quotas: Floats, log_weights: Floats, copies: Floats, expected: ExpectedDraw
) -> tuple[Floats, Floats]:
    """Return what a target's candidates take of the sample, and its provisional cut-off in each group."""
    taken = expected.filling(log_weights, copies, quotas)[0]
    generous = _with_error(quotas, taken, expected)
    cutoffs = expected.filling(log_weights, copies, generous)[1]
    cutoffs[generous >= expected.totals(copies * expected.sizes)] = -np.inf
    return taken, cutoffs


def _reach(config: FitConfig, share: float, draw: Draw, sample: PoolSample, expected: ExpectedDraw) -> Floats:
    """Return the share of the pool that each group's candidates may take up, for a budget of this `share`."""
    documents = sample.pool_totals["documents"] * expected.totals(sample.copies) / sample.copies.sum()
    reach = np.array([first_reach(share, count, draw.dedupe and not draw.top_k) for count in documents])
    margin = MARGIN
    if not (config.budget.fraction or config.budget.min_score):
        margin *= _SIZE_MARGIN
    if any(file.remote for file in config.pool.files):
        margin *= _REMOTE_MARGIN
    return np.asarray(margin * reach * expected.group_shares)


def _with_error(quotas: Floats, taken: Floats, expected: ExpectedDraw) -> Floats:
    """Return the groups' `quotas`, and as much again as chance may have added to what is `taken` of each."""
    sizes = expected.sizes
    typical = expected.totals(taken * sizes**2) / np.maximum(expected.totals(taken * sizes), 1e-300)
    return np.asarray(quotas + _STANDARD_ERRORS * np.sqrt(quotas * typical) + _SPARE_DOCUMENTS * typical)
