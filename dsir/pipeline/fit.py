"""Getting a run's model: fitting a scorer to a signal and a sample of the pool, or taking a stored one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dsir.filters import rarity
from dsir.filters.base import Filter
from dsir.filters.contamination import CONTAMINATED, EXCLUDED, Contamination
from dsir.filters.examples import ExampleIndex
from dsir.filters.indexing import digest_of, read_examples
from dsir.filters.rarity import PoolCounts
from dsir.io.shards import estimated_total_bytes
from dsir.io.sources import Source
from dsir.logs import Log, recording_warnings
from dsir.pipeline import sample
from dsir.pipeline.cleaning import cleaned, recounted, without_copies, without_leaks
from dsir.pipeline.config import FilterConfig, FitConfig
from dsir.pipeline.labelled import fit_to_examples, fit_to_labels
from dsir.pipeline.sample import PoolSampler, SamplingJob
from dsir.pipeline.targets import TargetReader
from dsir.reporting import kl
from dsir.reporting.top_ngrams import thin_texts
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Ledger
from dsir.scorers.base import FitData, PoolSample, Scorer, scorer_class
from dsir.scorers.column import ColumnScorer
from dsir.scorers.model import (
    FORMAT_VERSION,
    NO_NGRAMS,
    STORED_NGRAMS,
    SelectionModel,
    TargetSummary,
    budget_shares,
)

log = Log(__name__)

MAX_COUNTED_BYTES = 256 << 20  # under --no-decontaminate, larger targets are not indexed just for the report


class Fitted(NamedTuple):
    """A run's model, and how it was fitted."""

    model: SelectionModel
    from_heads: bool  # as `sample_plan` explains it
    head_share: float = 0.0  # of the pool, if a sample from heads is to stand for all of it
    sample: PoolSample | None = None  # the random sample, cleaned, if the model was fitted just now


def get_model(
    config: FitConfig, filters: tuple[Filter, ...], ledger: Ledger, executor: Executor, from_heads: bool
) -> Fitted:
    """Return the model of --model, or the one that the ledger has for this config, or fit one."""
    if config.model_file:
        return Fitted(_adapt(config.model_file.model, config, ledger, executor), from_heads)
    # A model holds its inputs' names as they were typed, which the digest leaves out.
    inputs = [*config.targets, *config.heldout, *config.quality.avoid, config.quality.labels]
    names = [source.name for source in inputs if source]
    key = cache_key("model arrays", FORMAT_VERSION, config.digest(), names, from_heads)
    if entry := ledger.load(key):
        if from_heads:
            log.info("The model that was fitted before still holds.")
        log.repeat(entry[0]["warnings"])
        return Fitted(SelectionModel.from_arrays(entry[1], key), from_heads, entry[0]["head_share"])
    with recording_warnings() as warnings:
        if config.scorer.is_quality:
            fitted = _fit_quality(config, ledger, executor, from_heads)
        else:
            fitted = _fit_target(config, filters, ledger, executor, from_heads)
    ledger.put(key, {"warnings": warnings, "head_share": fitted.head_share}, **fitted.model.arrays())
    return fitted


def _fit_quality(config: FitConfig, ledger: Ledger, executor: Executor, from_heads: bool) -> Fitted:
    """Fit to a quality signal. The scorer does not depend on the pool, so the sample need not be fair."""
    model = config.scorer.applied_to(_quality_model(config, executor))
    job = SamplingJob.of(model, config.budget.per)
    sampler = PoolSampler(config.pool, job, ledger, executor, "Sampling", from_heads)
    pool = sampler.sample_random(sample.KEPT_BYTES)
    if config.filters.dedupe:
        pool = without_copies(pool, executor.local)
    examples, pool_words = _index_examples(config, pool, executor)
    model = replace(
        model,
        fitted_on=config.digest(),
        pool_skipped=int(pool.read_totals["skipped"]),
        examples=examples,
        pool_words=pool_words,
    )
    return Fitted(model, from_heads, sample=pool)


def _quality_model(config: FitConfig, executor: Executor) -> SelectionModel:
    signal = config.quality
    features = config.scorer.features
    if signal.score_field:
        target = TargetSummary.named(f"the field {signal.score_field}")
        model = SelectionModel.of_quality(ColumnScorer(signal.score_field), target)
        return replace(model, top_ngrams=[{"raising": [], "lowering": []}])
    if signal.labels and signal.label_field:
        fit = fit_to_labels(signal.labels, signal.label_field, signal.label, features, executor)
        wanted = "" if signal.label is None else f" = {signal.label}"
        name = f"{signal.label_field}{wanted} in {signal.labels.name}"
    else:
        fit = fit_to_examples(config.targets, signal.avoid, features, executor)
        good, bad = (" + ".join(source.name for source in side) for side in (config.targets, signal.avoid))
        name = f"{good}, against {bad}"
    target = TargetSummary(name, 1.0, fit.documents, fit.tokens, fit.skipped.count, False, fit.skipped.listed)
    model = SelectionModel.of_quality(fit.scorer, target, features)
    return replace(model, top_ngrams=[fit.top_ngrams], validation=fit.validation)


def _fit_target(
    config: FitConfig, filters: tuple[Filter, ...], ledger: Ledger, executor: Executor, from_heads: bool
) -> Fitted:
    options = config.scorer
    features = options.features
    method = scorer_class(options.method)
    reader = TargetReader(features, method.counts_fresh_ngrams, options.chunk, executor)
    targets = reader.read_targets(config.targets, config.heldout)
    sampling = SamplingJob(features, method.counts_fresh_ngrams, options.chunk, fields=config.fields)
    if method.depends_on_budget:
        sampling = replace(sampling, filters=filters, min_tokens=options.min_tokens)
    sampler = PoolSampler(config.pool, sampling, ledger, executor, "Fitting", from_heads)
    uses_texts = method.depends_on_budget or config.filters.dedupe
    kept_bytes = sample.KEPT_BYTES if uses_texts else rarity.SAMPLE_BYTES
    as_in_paper = features.kind == "reference" and not method.depends_on_budget
    draw_sample = sampler.sample_heads if as_in_paper else sampler.sample_random
    drawn = draw_sample(kept_bytes)
    pa.default_memory_pool().release_unused()  # or the fit's memory would come on top of Arrow's
    budget_share = min(config.budget.share_of(drawn), 1) if method.depends_on_budget else None

    # The fit must not see what cannot be selected.
    pool = without_copies(drawn, executor.local) if config.filters.dedupe else drawn
    examples, pool_words = _index_examples(config, pool, executor)
    contamination = Contamination(examples, config.filters.decontaminate)
    if method.depends_on_budget:
        pool = without_leaks(pool, contamination, executor.local)
    pool = recounted(pool, drawn, method.counts_fresh_ngrams)

    def sample_best(
        previous: PoolSample, share: float, scorer: Scorer, max_bytes: Sequence[float]
    ) -> PoolSample:
        best = sampler.sample_best(previous, share, scorer, max_bytes)
        return cleaned(best, config.filters.dedupe, contamination, executor.local)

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
        max_sample_bytes=sample.KEPT_BYTES,
        sample_best=sample_best,
    )
    scorer = method.fit(data)
    top_ngrams = [
        scorer.top_ngrams(k, wanted, (pool.counts, thin_texts(pool.kept.texts)), STORED_NGRAMS)
        for k, wanted in enumerate(zip(targets.counts, targets.texts, strict=True))
    ]
    model = SelectionModel(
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
        filter_flags=config.filter_flags if method.depends_on_budget else [],
        top_ngrams=top_ngrams,
        examples=examples,
        pool_words=pool_words,
    )
    if as_in_paper:  # that sample is not a random one
        return Fitted(model, from_heads)
    head_share = 0.0
    if from_heads and not drawn.is_whole_pool:
        head_share = drawn.read_totals["documents"] / drawn.pool_totals["documents"]
    return Fitted(model, from_heads, head_share, pool)


def _index_examples(
    config: FitConfig, pool: PoolSample, executor: Executor
) -> tuple[tuple[ExampleIndex, ...], PoolCounts | None]:
    """Return the examples' indexes, and the counts that weigh their words if the targets are indexed."""
    pool_words = _word_counts(pool)
    excluded = read_examples(config.filters.exclude, EXCLUDED, pool_words, executor)
    sources = [*config.targets, *config.heldout]
    size = estimated_total_bytes([file for source in sources for file in source.files])
    if size > MAX_COUNTED_BYTES and not config.filters.decontaminate:
        return excluded, None
    return (*read_examples(sources, CONTAMINATED, pool_words, executor), *excluded), pool_words


def _word_counts(pool: PoolSample) -> PoolCounts:
    if not len(pool.kept):
        return PoolCounts.unknown()
    return PoolCounts.of(pool.kept.texts, pool.kept["keys"][:, 0])


def with_examples(
    model: SelectionModel,
    pool: Source,
    filters: FilterConfig,
    heldout: Sequence[Source],
    ledger: Ledger,
    executor: Executor,
) -> SelectionModel:
    """Return a stored model with the examples that a run checks for: the model's own, and the run's."""
    has_no_counts = model.is_quality and not (model.pool_words and model.pool_words.rows)
    if has_no_counts and (heldout or filters.exclude):  # as a converted model has none
        sampler = PoolSampler(pool, SamplingJob(NO_NGRAMS, False, None), ledger, executor, "Sampling", True)
        drawn = without_copies(sampler.sample_random(rarity.SAMPLE_BYTES), executor.local)
        model = replace(model, pool_words=_word_counts(drawn))
    examples = model.examples
    if not filters.decontaminate:  # only the run's own --exclude drops rows then
        examples = tuple(index for index in examples if not index.by_shared_run)
    for sources, reason in ((heldout, CONTAMINATED), (filters.exclude, EXCLUDED)):
        inputs = reason, digest_of(sources)
        stored = [index for index in model.examples if (index.reason, index.inputs_digest) == inputs]
        others = [index for index in examples if (index.reason, index.inputs_digest) != inputs]
        if len(stored) < (2 if reason == EXCLUDED else 1):  # --exclude has a second index, for its 13 words
            stored = list(read_examples(sources, reason, model.pool_words or PoolCounts.unknown(), executor))
        examples = (*others, *stored)
    if filters.decontaminate and model.pool_words is None:
        log.warning(
            "The model has no hashes of its targets' examples, so only rows that equal one are kept out. "
            "Fit it again, or give the targets as --exclude."
        )
    return replace(model, examples=examples)


def _adapt(model: SelectionModel, config: FitConfig, ledger: Ledger, executor: Executor) -> SelectionModel:
    """Return a stored model with this run's examples, and any --heldout in place of the model's own."""
    model = with_examples(model, config.pool, config.filters, config.heldout, ledger, executor)
    # Models of format 2 list --dedupe and --exclude too. Turning the first off takes a flag, so is no
    # oversight.
    in_use = ["--dedupe", *config.filter_flags]
    if any(index.by_shared_run for index in model.examples):
        in_use.append("--exclude")
    if missing := [flag for flag in model.filter_flags if flag not in in_use]:
        log.warning(f"The model was fitted with {' and '.join(missing)}, which this run does not have.")
    if model.is_quality or not config.heldout:
        return model
    heldout, digests = TargetReader(model.features, False, model.chunk, executor).read_heldout(config.heldout)
    of_targets = [counts for counts in model.heldout if counts.target is not None]
    all_digests = np.unique(np.concatenate([model.target_digests, *digests]))
    return replace(model, heldout=(*of_targets, *heldout), target_digests=all_digests)
