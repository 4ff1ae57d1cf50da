"""Getting a run's model: fitting a scorer to the targets and a sample of the pool, or taking a stored one."""

import io
from dataclasses import replace

import numpy as np

from dsir.filters.base import Filter
from dsir.logs import Log, recording_warnings
from dsir.pipeline import sample
from dsir.pipeline.config import FitConfig
from dsir.pipeline.sample import PoolSampler, SamplingJob
from dsir.pipeline.targets import TargetReader
from dsir.reporting import kl
from dsir.reporting.top_ngrams import NAMING_BYTES
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Ledger
from dsir.scorers.base import FitData, scorer_class
from dsir.scorers.model import SelectionModel, budget_shares

log = Log(__name__)

STORED_NGRAMS = 50  # for `dsir explain`


def get_model(
    config: FitConfig, filters: tuple[Filter, ...], ledger: Ledger, executor: Executor
) -> SelectionModel:
    """Return the model of --model, or the one that the ledger has for this config, or fit one."""
    if config.model_file:
        return _adapt(config.model_file.model, config, executor)
    # A model holds its inputs' names as they were typed, which the digest leaves out.
    key = cache_key("fit", config.digest(), [source.name for source in (*config.targets, *config.heldout)])
    if entry := ledger.get(key, "file"):
        log.info("The model that was fitted before still holds.")
        log.repeat(entry[0]["warnings"])
        return SelectionModel.read(io.BytesIO(entry[1][0].tobytes()), key)
    with recording_warnings() as warnings:
        model = _fit(config, filters, ledger, executor)
    file = io.BytesIO()
    model.save(file)
    ledger.put(key, {"warnings": warnings}, file=np.frombuffer(file.getbuffer(), np.uint8))
    return model


def _fit(
    config: FitConfig, filters: tuple[Filter, ...], ledger: Ledger, executor: Executor
) -> SelectionModel:
    options = config.scorer
    features = options.features
    method = scorer_class(options.method)
    reader = TargetReader(features, method.counts_fresh_ngrams, options.chunk, executor)
    targets = reader.read_targets(config.targets, config.heldout)
    sampling = SamplingJob(features, method.counts_fresh_ngrams, options.chunk)
    if method.depends_on_budget:
        sampling = replace(sampling, filters=filters, min_tokens=options.min_tokens)
    sampler = PoolSampler(config.pool, sampling, ledger, executor, "Fitting")
    budget_share = None
    if method.depends_on_budget:
        pool = sampler.sample_random(sample.KEPT_BYTES)
        budget_share = min(config.budget.share_of(pool), 1)
    elif features.kind == "reference":
        pool = sampler.sample_heads(NAMING_BYTES)
    else:
        pool = sampler.sample_random(NAMING_BYTES)
    data = FitData(
        features=features,
        temperature=options.temperature,
        target_texts=targets.fit_texts,
        target_counts=targets.counts,
        target_novelty=targets.novelty,
        target_shares=budget_shares(targets.summaries),
        pool=pool,
        budget_share=budget_share or 1.0,
        budget_unit=config.budget.unit,
        dedupe=config.filters.dedupe,
        max_sample_bytes=sample.KEPT_BYTES,
        sample_best=sampler.sample_best,
    )
    scorer = method.fit(data)
    top_ngrams = [
        scorer.top_ngrams(k, wanted, (pool.counts, pool.kept.texts), STORED_NGRAMS)
        for k, wanted in enumerate(zip(targets.counts, targets.texts, strict=True))
    ]
    return SelectionModel(
        scorer=scorer,
        features=features,
        targets=targets.summaries,
        target_counts=targets.counts,
        pool_counts=pool.counts,
        kl_features=kl.KL_FEATURES,
        heldout=targets.heldout,
        target_digests=targets.digests,
        fitted_on=config.digest(),
        pool_skipped=int(pool.read_totals["skipped"]),
        min_tokens=options.min_tokens,
        temperature=options.temperature,
        chunk=options.chunk,
        budget_share=budget_share,
        filter_flags=config.filters.flags if method.depends_on_budget else [],
        top_ngrams=top_ngrams,
    )


def _adapt(model: SelectionModel, config: FitConfig, executor: Executor) -> SelectionModel:
    """Return a stored model with this run's --heldout, if it has any, in place of the model's own."""
    missing = [flag for flag in model.filter_flags if flag not in config.filters.flags]
    if missing:
        log.warning(f"The model was fitted with {' and '.join(missing)}, which this run does not have.")
    if not config.heldout:
        return model
    heldout, digests = TargetReader(model.features, False, model.chunk, executor).read_heldout(config.heldout)
    of_targets = [counts for counts in model.heldout if counts.target is not None]
    all_digests = np.unique(np.concatenate([model.target_digests, *digests]))
    return replace(model, heldout=(*of_targets, *heldout), target_digests=all_digests)
