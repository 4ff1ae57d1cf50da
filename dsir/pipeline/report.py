"""A selection's report: from samples of the selection and of the pool to report.json and report.html.

`dsir select` gathers the samples as it writes. For a selection that is already in files, `sample_files` does.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import digests, indices_in
from dsir.features.ngrams import token_counts
from dsir.filters.base import reason_names
from dsir.io.reading import ShardWithLimits, read_blocks
from dsir.io.records import Reader
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.io.sample_plan import ShardSample, plan_sample
from dsir.io.shards import Shard, estimated_total_bytes, plan_shards
from dsir.io.sources import Source
from dsir.logs import Log, recorded_warnings
from dsir.pipeline import sample
from dsir.pipeline.candidates import NOT_SELECTED
from dsir.pipeline.drop_logs import Tally
from dsir.pipeline.row_origins import RowOrigins, spans_of
from dsir.reporting import kl, samples, validation
from dsir.reporting.kl import Comparison, Measure
from dsir.reporting.page import render
from dsir.reporting.samples import SAMPLE_BYTES, ReportSamples
from dsir.reporting.urls import URL_FIELDS, urls_of
from dsir.runtime.atomic import atomic_write, write_json
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, Threads, in_order
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.sampling import Reservoir, RowSample, uniform
from dsir.scorers.model import HeldoutCounts, SelectionModel, budget_shares
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

log = Log(__name__)

FORMAT_VERSION = 1
REPORT = "report.json"
PAGE = "report.html"
_NGRAMS_SHOWN = 15
_MANY_COPIES = 0.05  # of a selection
_NO_FIGURES = dict.fromkeys(("kl_random", "kl_selected", "kl_reduction", "interval", "paper", "verdict"))


def write_report(folder: AnyPath, report: JsonObject, manifest: JsonObject, template: str = PAGE) -> None:
    """Write report.json, and its page. `manifest` is what the run's manifest is going to say."""
    write_json(folder / REPORT, report)
    with atomic_write(folder / PAGE) as file:
        file.write(render(report, manifest, template).encode())


def build_report(
    model: SelectionModel,
    sampled: ReportSamples,
    tallies: tuple[Tally, Tally],
    cutoffs: Sequence[float | None],
    sources: Sequence[str],
    threads: Threads,
) -> JsonObject:
    """Return the contents of report.json. The `tallies` are of the leaks and of the copies.

    The samples need the columns `log_weights`, `target`, `drop_reason`, `tokens`, `url`, `row`, and `file`,
    which is an index into the paths `sources`. The warnings are those of the open recording.
    """
    selected, pool = threads.call_each(Reservoir.rows, (sampled.selected, sampled.pool))
    texts = [selected.texts, pool.texts]
    equal_samples = kl.trim_long_rows(texts)
    ngrams = min(
        int(model.kl_features.ngram_count(t).sum()) for t in threads.call_each(token_counts, equal_samples)
    )
    judged_on: str | None = "tenth"
    if model.is_quality:
        judged_on = None
    elif any(counts.target is None for counts in model.heldout):
        judged_on = "heldout"
    elif any(target.in_sample for target in model.targets):
        judged_on = "target"
    leaks, copies = tallies
    _warn_of_remaining(leaks.remaining, copies.remaining, sampled.documents)
    report: JsonObject = {
        "format_version": FORMAT_VERSION,
        **_NO_FIGURES,
        "level": kl.LEVEL,
        "in_sample": judged_on == "target",
        "judged_on": judged_on,
        "sample_ngrams": ngrams,
        "sample_documents": {"selected": len(selected), "pool": len(pool)},
        "leaks": {"complete": model.pool_words is not None, **leaks.for_report()},
        "duplicates": {
            "share": copies.remaining / max(sampled.documents, 1),
            "exact": True,
            **copies.for_report(),
        },
        "equal_to_target": sampled.equal_to_target if len(model.target_digests) else None,
        "validation": validation_figures(model, cutoffs[0]),
        "warnings": recorded_warnings(),
        "parts": [],
        "targets": [{"name": t.name, **_NO_FIGURES, "in_sample": t.in_sample} for t in model.targets],
    }
    if not ngrams:
        return report
    if not model.is_quality:
        count_groups = partial(kl.grouped_counts, features=model.kl_features, most=ngrams)
        comparison = Comparison(*threads.call_each(count_groups, equal_samples))
        _add_kl_figures(report, model, comparison, texts, threads)
    report["lengths"] = samples.lengths(selected["tokens"], pool["tokens"])
    report["hosts"] = samples.hosts(selected, pool)
    if "domain" in pool.columns:
        report["domains"] = samples.domains(selected, pool)
        if not any(domain["name"] for domain in report["domains"]):
            log.warning("No sampled row has a value in --domain-field. Check the field's name.")
    by_target = [selected.take(selected["target"] == k) for k in range(len(model.targets))]
    pool_counts, *counts = threads.call_each(partial(_count_ngrams, model), [pool, *by_target])
    scored = pool.take(~np.isnan(pool["log_weights"][:, 0]))
    rejected = scored.take((scored["target"] == NOT_SELECTED) & (scored["tokens"] > 0))
    examples = samples.Examples(sources, reason_names())
    for k, (entry, rows) in enumerate(zip(report["targets"], by_target, strict=True)):
        if len(rows) and len(scored):
            entry["scores"] = samples.scores(
                rows["log_weights"][:, k], scored["log_weights"][:, k], cutoffs[k]
            )
            entry["ngrams"] = model.scorer.top_ngrams(
                k, (counts[k], rows.texts), (pool_counts, pool.texts), _NGRAMS_SHOWN
            )
            entry["examples"] = examples.of(rows, rejected, k, cutoffs[k])
    report["warnings"] = recorded_warnings()
    return report


def validation_figures(model: SelectionModel, cutoff: float | None) -> JsonObject | None:
    """Return how well a model that was fitted to labels predicts held-out ones, or None for another model."""
    if model.validation is None:
        return None
    return validation.figures(model.validation, None if cutoff is None else cutoff * model.temperature)


def _warn_of_remaining(leaks: int, copies: int, documents: int) -> None:
    if leaks:
        log.warning(
            f"Selected documents that contain an example: {leaks:,}. A model trained on them would have "
            "seen its test. `dsir select --decontaminate` drops them."
        )
    if copies >= max(_MANY_COPIES * documents, 1):
        log.warning(
            f"Selected documents that are copies of another: {copies:,} of {documents:,}. "
            "`dsir select --dedupe` drops them."
        )


def _count_ngrams(model: SelectionModel, rows: RowSample) -> Integers:
    counts = model.features.zeros()
    model.features.extract(rows.texts, fresh=model.scorer.counts_fresh_ngrams, counts=counts)
    return counts


def _add_kl_figures(
    report: JsonObject, model: SelectionModel, comparison: Comparison, texts: list[Batch], threads: Threads
) -> None:
    """Add the figures of the whole selection, of each target, and of each pooled input."""
    # A model of format 1 has the target's counts in its own buckets only.
    features = kl.paper_features(model.features, len(model.heldout[0].paper_counts))
    paper_counts = np.zeros((2, features.buckets), np.int64)
    threads.call_each(lambda k: features.count(texts[k], paper_counts[k]), range(2))
    measures = {
        id(counts): comparison.measure(_dense(counts, model.kl_features.buckets)) for counts in model.heldout
    }

    def pooled(inputs: Sequence[HeldoutCounts]) -> Measure:
        return Measure.mix([measures[id(counts)] for counts in inputs], [counts.tokens for counts in inputs])

    def figures(measure: Measure, inputs: Sequence[HeldoutCounts]) -> JsonObject:
        result = comparison.figures(measure)
        low, high = result["interval"]
        verdict = "no better"
        if low > 0 or high < 0:
            verdict = "closer" if low > 0 else "further"
        reductions = [
            kl.paper_reduction(counts.paper_counts, paper_counts[1], paper_counts[0]) for counts in inputs
        ]
        return result | {"paper": float(np.mean(reductions)), "verdict": verdict}

    by_target = [
        [counts for counts in model.heldout if counts.target == k] for k in range(len(model.targets))
    ]
    of_targets = [counts for inputs in by_target for counts in inputs]
    of_heldout = [counts for counts in model.heldout if counts.target is None]
    if of_heldout:
        overall = pooled(of_heldout)
    else:
        overall = Measure.mix([pooled(inputs) for inputs in by_target], budget_shares(model.targets))
    report |= figures(overall, of_targets)
    if len(by_target) == 1:
        report["targets"][0] |= figures(overall, of_targets) | {"in_sample": report["in_sample"]}
    else:
        for entry, inputs in zip(report["targets"], by_target, strict=True):
            entry |= figures(pooled(inputs), inputs)
    if len(of_heldout) > 1 or len(of_targets) > len(by_target):
        for counts in of_heldout if len(of_heldout) > 1 else of_targets:
            in_sample = counts.target is not None and model.targets[counts.target].in_sample
            report["parts"].append(
                {"name": counts.name, **figures(pooled([counts]), [counts]), "in_sample": in_sample}
            )


def _dense(heldout: HeldoutCounts, buckets: int) -> Integers:
    indices, counts = heldout.grouped_counts
    dense = np.zeros(kl.GROUPS * buckets, np.int64)
    dense[indices] = counts
    return dense.reshape(kl.GROUPS, buckets)


def sample_files(
    selected: Source,
    pool: Source,
    domain_field: str | None,
    target_digests: Integers,
    ledger: Ledger,
    executor: Executor,
) -> tuple[ReportSamples, JsonObject]:
    """Read all of a selection, and a sample of its pool. Returns the samples, and the manifest's counts.

    The pool's sample has the column `unselected`, for the rows whose text is not in the selection. The column
    `file` counts the selection's files, and then the pool's.
    """
    sampled = ReportSamples()
    sampled.pool, skipped_in_pool = sample_pool(pool, domain_field, executor)
    pool_rows = sampled.pool.rows()
    pool_digests = digests(pool_rows.texts)[:, 0]
    task = _SelectionTask(selected.reader, domain_field, target_digests, np.unique(pool_digests))
    limits = sampled.limits
    items = [ShardWithLimits(shard, limits) for shard in plan_shards(selected.files)]
    totals = np.zeros(2, np.int64)
    in_selection = np.zeros(len(task.pool_digests), bool)
    skipped_by_shard = []
    # A shard keeps only the rows within `limits`, so its entry depends on the selection's other files too.
    results = executor.map(
        partial(task.run, ledger, cache_key(task, selected)), items, "Reading the selection"
    )
    origins = RowOrigins(selected.files, [item.shard for item in items])
    for index, (shard_samples, shard_totals, found, skipped, span_rows) in results:
        origins.add(index, shard_samples.selected.rows(), span_rows)
        sampled.add(shard_samples)
        limits.update(sampled.limits)
        totals += shard_totals
        in_selection[found] = True
        skipped_by_shard.append((index, skipped))
    tokens, size = totals.tolist()
    skipped = SkippedRecords.of(in_order(skipped_by_shard))
    if not tokens:
        raise selected.empty_error("selection", skipped)
    origins.locate(sampled.selected.rows())
    pool_rows.columns["file"] = pool_rows["file"] + len(selected.files)
    pool_rows.columns["unselected"] = ~np.isin(pool_digests, task.pool_digests[in_selection])
    skipped.lines.clear()  # a file may be in both the selection and the pool
    skipped.add(skipped_in_pool)
    summary: JsonObject = {"documents": {"selected": sampled.documents, "skipped": skipped.count}}
    summary |= {"tokens": {"selected": tokens}, "bytes": {"selected": size}}
    return sampled, summary | skipped.for_manifest()


def sample_pool(
    pool: Source, domain_field: str | None, executor: Executor
) -> tuple[Reservoir, SkippedRecords]:
    """Return random rows of a pool, and the bad records. Only a part of a large pool is read."""
    shards = plan_shards(pool.files)
    items: Sequence[Shard | ShardSample] = shards
    if estimated_total_bytes(pool.files) > sample.WHOLE_BYTES:
        items = plan_sample(shards, sample.SAMPLE_BYTES, from_heads=False)
    reservoir = Reservoir(SAMPLE_BYTES)
    has_text = False
    skipped_by_item = []
    task = partial(_sample_pool_item, pool.reader, domain_field)
    origins = RowOrigins(pool.files, items)
    for index, (rows, item_has_text, skipped, span_rows) in executor.map(task, items, "Sampling the pool"):
        origins.add(index, rows, span_rows)
        reservoir.add(rows)
        has_text |= item_has_text
        skipped_by_item.append((index, skipped if items is shards else SkippedRecords(skipped.count)))
    skipped = SkippedRecords.of(in_order(skipped_by_item))
    if not has_text:
        raise pool.empty_error("pool", skipped)
    origins.locate(reservoir.rows())
    return reservoir, skipped


def _sample_pool_item(
    reader: Reader, domain_field: str | None, item: Shard | ShardSample, progress: Progress
) -> tuple[RowSample, bool, SkippedRecords, Integers]:
    """Return an item's random rows, whether any row has a token, its bad records, and its `span_rows`."""
    reservoir = Reservoir(SAMPLE_BYTES)
    skipped = SkippedRecords()
    has_text = False
    span_rows = np.zeros(len(spans_of(item)), np.int64)
    for block in _read_and_sample(
        "pool", reader, domain_field, item, progress, reservoir, skipped, span_rows
    ):
        has_text = has_text or bool(token_counts(block.batch).any())
    return reservoir.rows(), has_text, skipped, span_rows


@dataclass(frozen=True)
class _SelectionTask:
    """What a worker does with one shard of a selection."""

    reader: Reader
    domain_field: str | None
    target_digests: Integers
    pool_digests: Integers  # of the pool's sample, sorted

    def run(
        self, ledger: Ledger, task_key: str, item: ShardWithLimits, progress: Progress
    ) -> tuple[ReportSamples, Integers, Integers, SkippedRecords, Integers]:
        """Return a shard's samples, totals, which `pool_digests` it has, bad records, and `span_rows`.

        The totals are of tokens and of bytes.
        """
        key = cache_key("selected rows", task_key, item.shard)
        if entry := ledger.load(key):
            metadata, arrays = entry
            return (
                ReportSamples.from_arrays(arrays),
                arrays["totals"],
                arrays["found"],
                SkippedRecords(**metadata),
                arrays["span_rows"],
            )
        sampled = ReportSamples(**item.limits)
        totals = np.zeros(2, np.int64)
        is_found = np.zeros(len(self.pool_digests), bool)
        skipped = SkippedRecords()
        span_rows = np.zeros(len(item.shard.spans), np.int64)
        for block in _read_and_sample(
            "selected",
            self.reader,
            self.domain_field,
            item.shard,
            progress,
            sampled.selected,
            skipped,
            span_rows,
        ):
            block_digests = sampled.count(block.batch, self.target_digests)
            is_found[indices_in(self.pool_digests, block_digests[:, 0])] = True
            totals += token_counts(block.batch).sum(), len(block.batch.joined)
        found = np.flatnonzero(is_found)
        ledger.put(key, skipped.stored(), totals=totals, found=found, span_rows=span_rows, **sampled.arrays())
        return sampled, totals, found, skipped, span_rows


def _read_and_sample(
    label: str,
    reader: Reader,
    domain_field: str | None,
    item: Shard | ShardSample,
    progress: Progress,
    reservoir: Reservoir,
    skipped: SkippedRecords,
    span_rows: Integers,
) -> Iterator[RowBlock]:
    """Yield an item's blocks, adding their rows to `reservoir` and their bad records to `skipped`.

    `label` is hashed into the rows' random keys. `span_rows` counts the rows of each of the item's spans.
    """
    span_indices = {span: index for index, span in enumerate(spans_of(item))}
    keep = [*URL_FIELDS, domain_field] if domain_field else URL_FIELDS
    for span, blocks in read_blocks(item, reader, progress, keep):
        index = span_indices[span]
        for block in blocks:
            keys = uniform(block.row_offsets, label, os.path.basename(span.file.path), span.file.size)
            at = np.flatnonzero(keys <= reservoir.limit)
            records = block.records(at)
            rows = RowSample(text=block.batch.take(at), key=keys[at], url=urls_of(records))
            rows.columns |= {"span": np.full(len(at), index), "row": span_rows[index] + at}
            if domain_field:
                rows.columns["domain"] = records.labels(domain_field)
            span_rows[index] += len(block.batch)
            skipped.note(span.file, block)
            reservoir.add(rows)
            yield block
