"""--dry-run: the draw, tried on a sample, and the estimates that follow from it."""

import io
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np
import pyarrow as pa

from dsir.features.hashing import digest_to_uniform
from dsir.filters.base import Filter, apply_filters
from dsir.io.columns import as_strings
from dsir.io.formats import open_span
from dsir.io.reading import JoinedRows
from dsir.io.shards import Span, plan_shards
from dsir.io.sources import Source
from dsir.io.writer import OutputFormat, compressing, parquet_writer
from dsir.logs import Log
from dsir.pipeline import sample as sampling
from dsir.pipeline.budget import UNITS, Budget
from dsir.pipeline.candidates import Draw
from dsir.pipeline.cleaning import cleaned
from dsir.pipeline.config import FitConfig
from dsir.pipeline.expected import ExpectedDraw
from dsir.pipeline.layout import may_spill
from dsir.pipeline.provisional import provisional_cutoffs
from dsir.pipeline.reach import first_reach
from dsir.pipeline.row_fields import WantedFields
from dsir.pipeline.sample import PoolSampler, SamplingJob
from dsir.pipeline.spool import needs_spool
from dsir.reporting import samples
from dsir.reporting.text import OWN_TOKENS, excerpt
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.sampling import lowest_keys
from dsir.scorers import base
from dsir.scorers.base import PoolSample
from dsir.scorers.model import SelectionModel, budget_shares
from dsir.simd.jit import Floats

log = Log(__name__)

FORMAT_VERSION = 1
MAX_READ_BYTES = 2 << 30
_ROWS_SHOWN = 5
_FEW_PER_GROUP = 3
_TIMED_SHARDS = 8
_TIMED_BYTES = 16 << 20
_COMPRESSED_BYTES = 4 << 20
# For each selected document: in the index, and in a spill file besides its record.
_INDEX_BYTES = 16
_SPILL_BYTES = 64
_CHECKING_COST = 4  # the time to check a text, over the time to score it
_SKETCH_SIZE = 24  # about how many hashes a sketch has, besides one for every 16 words
_SKETCH_BYTES = 40  # for each hash, in its block and on its way between tasks


@dataclass(frozen=True)
class TrialDraw:
    """The expected result of a draw from a sample."""

    random_sample: PoolSample
    sample: PoolSample  # that was drawn from: the random one, or the best documents of a larger one
    share: float  # the budget, as a share of the pool
    log_weights: Floats  # targets × the sample's documents
    chances: Floats  # how many copies of each document each target takes, on average
    cutoffs: list[float]  # for each target; under --per, that of the largest group


def try_draw(
    config: FitConfig,
    model: SelectionModel,
    filters: tuple[Filter, ...],
    draw: Draw,
    ledger: Ledger,
    executor: Executor,
    from_heads: bool,
) -> TrialDraw:
    """Sample the pool, and work out what `draw` is expected to take from the sample."""
    reading = replace(SamplingJob.of(model, config.budget.per), filters=filters, min_tokens=draw.min_tokens)
    sampler = PoolSampler(config.pool, reading, ledger, executor, "Sampling", from_heads)
    target_shares = budget_shares(model.targets)
    sample = random_sample = sampler.sample_random(sampling.KEPT_BYTES)
    share = _share_of_pool(config.budget, model, draw, sample)
    pool_ratio = config.budget.token_ratio(sample)
    is_too_small = share * sample.represented_bytes < base.ENOUGH_BYTES and not sample.is_complete
    # The best documents of the whole pool would not stand for each group's.
    if is_too_small and len(sample.kept) and not config.budget.per:
        to_read = (
            min(2 * base.ENOUGH_BYTES / max(share, 1e-12), MAX_READ_BYTES) / sample.pool_totals["memory"]
        )
        max_bytes = [sampling.KEPT_BYTES * part for part in target_shares]
        sample = sampler.sample_best(
            sample, 1.0 if sample.is_whole_pool else to_read, model.scorer, max_bytes
        )
    contamination = model.contamination(config.filters.decontaminate)
    sample = cleaned(sample, config.filters.dedupe, contamination, executor.local)
    log_weights = model.scorer.score(sample.documents())[0] / draw.temperature
    budget = min(share, 1) * sample.read_totals[draw.unit] * sample.kept_share * pool_ratio
    expected = ExpectedDraw.of(draw, sample)
    copies = sample.copies
    tokenizer = config.budget.counting_tokenizer
    chances = []
    cutoffs = []
    for k, part in enumerate(target_shares):
        quotas = budget * part * expected.group_shares
        ratio = pool_ratio
        if tokenizer and len(sample.kept):
            for _ in range(2):  # the ratio decides which documents fit, and they decide the ratio
                taken = expected.filling(log_weights[k], copies, quotas / ratio)[0]
                ratio = tokenizer.ratio(sample.kept.texts, model.features, taken)
        if config.budget.min_score:
            of_groups = np.array([config.min_keys[k]])
            taken = expected.above(log_weights[k], copies, of_groups)
        else:
            taken, of_groups = expected.filling(log_weights[k], copies, quotas / ratio)
        copies = copies - taken
        chances.append(taken)
        cutoffs.append(float(of_groups[expected.group_shares.argmax()]))
    return TrialDraw(random_sample, sample, share, log_weights, np.array(chances), cutoffs)


def _share_of_pool(budget: Budget, model: SelectionModel, draw: Draw, sample: PoolSample) -> float:
    """Return the share of the pool that a budget takes, given a random sample."""
    if budget.min_score is None:
        return budget.share_of(sample)
    expected = ExpectedDraw.of(draw, sample)
    log_weights = model.scorer.score(sample.documents())[0] / draw.temperature
    taken = expected.sizes_above(log_weights, sample.copies, budget.min_score).sum()
    return float(taken / max(sample.copies @ expected.sizes, 1))


def forecast(
    config: FitConfig,
    model: SelectionModel,
    filters: tuple[Filter, ...],
    draw: Draw,
    trial: TrialDraw,
    output: OutputFormat,
    shuffle: bool,
    workers: int,
) -> JsonObject:
    """Return what --dry-run prints. Its `seconds` leave out the fit."""
    sample = trial.sample
    pool = trial.random_sample.pool_totals
    read = trial.random_sample.read_totals
    unit = config.budget.unit
    taken = trial.chances.sum(0) * pool[unit] / (sample.read_totals[unit] * sample.kept_share)
    selected = {name: round((taken * sample.sizes(name)).sum()) for name in UNITS}
    _warn_of_failure(config, trial, selected["documents"])
    record_bytes = compressed_share = seconds_per_byte = 0.0
    if selected["documents"]:
        record_bytes = selected["bytes"] + (taken * sample.kept["extra_bytes"] / sample.kept["copies"]).sum()
        compressed_share, seconds_per_byte = _time_compression(trial, output)
    files = config.pool.files
    pool_bytes = sum(file.size for file in files)
    read_seconds, score_seconds = _time_scoring(config.pool, model, filters)
    share = selected["bytes"] / pool["bytes"]
    checked = min(first_reach(share, pool["documents"], config.filters.dedupe), 1)
    # Checking and writing each read their rows again: from the spool, or by their offsets.
    by_offset = sum(file.size for file in files if not needs_spool(file)) / pool_bytes
    write_seconds = 2 * read_seconds * by_offset * min(4 * share, 1)
    write_seconds += score_seconds * (share + _CHECKING_COST * checked)
    write_seconds += record_bytes * seconds_per_byte
    workers = min(workers, len(plan_shards(files)))
    work_bytes = _ledger_bytes_per_document(config, model) * pool["documents"]
    work_bytes += sum(array.nbytes for array in model.arrays().values())
    work_bytes += sum(min(size, samples.SAMPLE_BYTES) for size in (pool["memory"], selected["bytes"]))
    hashes = min(pool["tokens"], _SKETCH_SIZE * pool["documents"] + pool["tokens"] / 16)
    work_bytes += checked * _SKETCH_BYTES * hashes
    spool_bytes = provisional_cutoffs(config, model, filters, draw, trial.random_sample).spool_bytes
    work_bytes += spool_bytes
    converts = output.format == "parquet" and not all(file.is_table for file in files)
    if shuffle or converts or may_spill(record_bytes / output.part_bytes, pool_bytes, workers):
        work_bytes += record_bytes + _SPILL_BYTES * selected["documents"]
    return {
        "format_version": FORMAT_VERSION,
        "dry_run": True,
        "token_unit": OWN_TOKENS,
        "pool": {name: round(pool[name]) for name in UNITS} | {"exact": trial.random_sample.is_whole_pool},
        "filtered_share": 1 - read["passed_memory"] / read["memory"],
        "selected": selected,
        "output_bytes": round(record_bytes * compressed_share + _INDEX_BYTES * selected["documents"]),
        "work_bytes": round(work_bytes),
        "spool_bytes": round(spool_bytes),
        "seconds": (read_seconds + score_seconds + write_seconds) / workers,
        "workers": workers,
        "per": config.budget.per,
        "targets": [
            {"name": target.name, "cutoff": trial.cutoffs[k], "margin": _rows_near_cutoff(trial, k)}
            for k, target in enumerate(model.targets)
        ],
    }


def _warn_of_failure(config: FitConfig, trial: TrialDraw, selected_documents: int) -> None:
    if trial.share > 1:
        log.warning(f"The budget is about {trial.share:.3g} times the pool, so the run would fail. Lower it.")
    groups = len(np.unique(trial.sample.kept["group"])) if config.budget.per and len(trial.sample.kept) else 0
    if selected_documents < _FEW_PER_GROUP * groups:
        log.warning(
            f"The budget has only a few documents for each of the {groups:,} groups of --per, so expect much "
            "of it to stay unused. Raise it, or name a field with fewer values."
        )
    if not trial.random_sample.read_totals["passed_memory"]:
        log.warning("No sampled document passes the filters, so expect the run to fail. Change the filters.")
    elif not selected_documents:
        if config.budget.min_score:
            log.warning("No sampled document reaches --min-score, so expect the run to fail. Lower it.")
        else:
            log.warning("The budget holds less than one document, so expect the run to fail. Raise it.")


def _ledger_bytes_per_document(config: FitConfig, model: SelectionModel) -> int:
    """Its sizes, offset and digest, each target's score, a chunk's range, a group and a drop reason."""
    optional = ((8, model.chunk), (8, config.budget.per), (1, config.filters.flags))
    return 28 + 8 * len(model.targets) + sum(size for size, is_stored in optional if is_stored)


def _rows_near_cutoff(trial: TrialDraw, target: int) -> list[JsonObject]:
    log_weights = trial.log_weights[target]
    rows = np.argsort(abs(log_weights - trial.cutoffs[target]), kind="stable")[:_ROWS_SHOWN]
    return [
        {"log_weight": float(log_weights[row]), "text": excerpt(trial.sample.kept.texts[row])}
        for row in sorted(rows, key=lambda row: -log_weights[row])
    ]


def _time_compression(trial: TrialDraw, output: OutputFormat) -> tuple[float, float]:
    """Compress a sample of the likely selection. Returns the share that is left, and seconds per byte."""
    kept = trial.sample.kept
    keys = digest_to_uniform(kept["digest"][:, 0]) / np.maximum(trial.chances.sum(0), 1e-100)
    rows = lowest_keys(keys, kept.texts.sizes, _COMPRESSED_BYTES)
    texts = kept.texts.take(rows[: max(np.count_nonzero(keys[rows] < 1), 1)])
    file = io.BytesIO()
    start = perf_counter()
    if output.format == "parquet":
        with parquet_writer(file, compression=output.compression) as add:
            add(pa.record_batch({"text": as_strings(texts)}))
    else:
        with compressing(file, output.compression) as writer:
            writer.write(texts.joined)
    return file.tell() / len(texts.joined), (perf_counter() - start) / len(texts.joined)


def _time_scoring(pool: Source, model: SelectionModel, filters: tuple[Filter, ...]) -> tuple[float, float]:
    """Time the start of a few shards. Returns one worker's seconds to read the pool, and to score it."""
    shards = plan_shards(pool.files)
    ends = np.cumsum([shard.size for shard in shards])
    # Shards are picked in proportion to their size, so that each stands for an equal part of the pool.
    picks = np.searchsorted(ends, (np.arange(_TIMED_SHARDS) + 0.5) / _TIMED_SHARDS * ends[-1])
    fields = WantedFields(model.scorer.fields)
    read_seconds = score_seconds = 0.0
    for pick, times in zip(*np.unique(picks, return_counts=True), strict=True):
        bytes_read: list[int] = []
        left = _TIMED_BYTES
        scoring = 0.0
        start = perf_counter()
        for span in shards[pick].spans:
            # A range of Parquet may hold no row group, or one that is far larger than the range.
            timed = Span(span.file) if span.file.format == "parquet" else span
            with open_span(timed, pool.reader, bytes_read.append, fields.names, verify=False) as file:
                for block in file.rows():
                    block_start = perf_counter()
                    documents, _ = fields.documents([block], JoinedRows.of([block]), pool.reader, model.chunk)
                    apply_filters(filters, documents)
                    model.scorer.score(documents)
                    scoring += perf_counter() - block_start
                    left -= int(block.sizes.sum())
                    if left <= 0:
                        break
            if left <= 0:
                break
        scale = times / _TIMED_SHARDS * ends[-1] / max(sum(bytes_read), 1)
        read_seconds += scale * (perf_counter() - start - scoring)
        score_seconds += scale * scoring
    return float(read_seconds), float(score_seconds)
