"""Fitting on a fair sample at the least cost: on the files' heads, and again if they prove to be sorted."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import NamedTuple

from dsir.errors import DsirError
from dsir.filters.base import Filter
from dsir.io.files import File
from dsir.logs import Log
from dsir.pipeline.config import FitConfig
from dsir.pipeline.fit import Fitted, get_model
from dsir.pipeline.score import ScoringJob, score_pool
from dsir.pipeline.scored import ScoredPool
from dsir.pipeline.sorted_files import Probes
from dsir.pipeline.spooling import Spooling
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Ledger
from dsir.scorers.model import SelectionModel

log = Log(__name__)


class FairFit(NamedTuple):
    model: SelectionModel
    spooling: Spooling | None
    heads_are_fair: bool = False  # whether that was shown
    probed_documents: int = 0  # that were scored just now with this model, and are in the ledger
    probe_seconds: float = 0.0  # that this took


def fit_fairly(
    config: FitConfig,
    filters: tuple[Filter, ...],
    ledger: Ledger,
    executor: Executor,
    plan_spooling: Callable[[Fitted], Spooling | None] | None = None,
) -> FairFit:
    """Return a run's model. `plan_spooling` says, for a model, which rows to keep while scoring by it."""
    config.fields.check(config.pool, executor)
    fitted = get_model(config, filters, ledger, executor, from_heads=True)
    model = fitted.model
    probes = Probes.of(config.pool.files if fitted.head_share else [], fitted.head_share)
    spooling = plan_spooling(fitted) if plan_spooling else None
    del fitted  # its sample is large
    if not probes.shards:
        return FairFit(model, spooling)

    start = perf_counter()
    job = ScoringJob.of(model, filters, config.budget.per)
    (scored,) = score_pool(
        config.pool, [job], ledger, executor, None, spooling, probes.shards, probes.settles_it
    )
    if probes.heads_are_typical(scored, executor):
        return FairFit(
            model, spooling, True, scored.totals["documents"] - scored.reused, perf_counter() - start
        )

    log.info("The pool's files are sorted, so their heads are no fair sample. Fitting on all parts of them.")
    if spooling:
        spooling.spool.remove(scored.segment_keys)
    fitted = get_model(config, filters, ledger, executor, from_heads=False)
    return FairFit(fitted.model, plan_spooling(fitted) if plan_spooling else None)


def score_fitted(
    config: FitConfig,
    filters: tuple[Filter, ...],
    fitted: FairFit,
    caches: Mapping[File, Ledger],
    ledger: Ledger,
    executor: Executor,
    may_be_empty: bool = False,
) -> ScoredPool:
    """Score the rest of the pool by a run's model. Fail if the pool has no text, or no groups for --per."""
    per = config.budget.per
    job = ScoringJob.of(fitted.model, filters, per)
    (scored,) = score_pool(config.pool, [job], ledger, executor, caches, fitted.spooling)
    scored.reused -= fitted.probed_documents
    if not (scored.totals["tokens"] or may_be_empty):
        raise config.pool.empty_error("pool", scored.skipped)
    if per and scored.group_sizes().names == [""]:
        raise DsirError(f'No row has a value in the field "{per}" of --per. Name another field.')
    return scored
