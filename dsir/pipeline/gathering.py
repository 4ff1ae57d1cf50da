"""The report's evidence for a selection in files: all of it is read, and a sample of its pool."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from dsir.features.hashing import digests, indices_in
from dsir.features.ngrams import token_counts
from dsir.io import shards
from dsir.io.reading import ShardWithLimits, read_blocks
from dsir.io.records import Reader
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.io.shards import Shard, ShardSample
from dsir.io.sources import Source
from dsir.pipeline import sample
from dsir.reporting.samples import SAMPLE_BYTES, ReportSamples
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.sampling import Reservoir, RowSample, uniform
from dsir.simd.jit import Integers


def gather(
    selected: Source,
    pool: Source,
    domain_field: str | None,
    target_digests: Integers,
    run: str,
    ledger: Ledger,
    executor: Executor,
) -> tuple[ReportSamples, JsonObject]:
    """The evidence, and the manifest's counts. The pool's sample has the column `unselected`."""
    evidence = ReportSamples()
    evidence.pool, lost = sample_pool(pool, domain_field, executor)
    random = evidence.pool.rows()
    its_digests = digests(random.texts)[:, 0]
    distinct = np.unique(its_digests)
    task = partial(_read_selected, selected.reader, domain_field, target_digests, distinct, run, ledger)
    sums, taken, parts = np.zeros(2, np.int64), np.zeros(len(distinct), bool), []
    limits = evidence.limits
    plan = [ShardWithLimits(shard, limits) for shard in shards.plan_shards(selected.files)]
    for index, (part, its, found, losses) in executor.map(task, plan, "Reading the selection"):
        evidence.add(part)
        limits.update(evidence.limits)
        sums += its
        taken[found] = True
        parts.append((index, losses))
    (tokens, size), losses = sums.tolist(), SkippedRecords.of(in_order(parts))
    if not tokens:
        raise selected.no_text("selection", losses)
    random.columns["unselected"] = ~np.isin(its_digests, distinct[taken])
    losses.lines.clear()  # a file may be in both
    losses.add(lost)
    sizes = {"tokens": {"selected": tokens}, "bytes": {"selected": size}}
    return evidence, {
        "documents": {"selected": evidence.documents, "skipped": losses.count}
    } | sizes | losses.facts()


def sample_pool(
    pool: Source, domain_field: str | None, executor: Executor
) -> tuple[Reservoir, SkippedRecords]:
    """Random rows, for which only a part of a large pool is read. Bad records there have no line numbers."""
    lottery, plan = Reservoir(SAMPLE_BYTES), shards.plan_shards(pool.files)
    items: Sequence[Shard | ShardSample] = plan
    if shards.estimated_total_bytes(pool.files) > sample.WHOLE_BYTES:
        items = shards.plan_sample(plan, sample.SAMPLE_BYTES)[0]
    has_text, parts = False, []
    sampling = partial(_sample_item, pool.reader, domain_field)
    for index, (pile, its_text, losses) in executor.map(sampling, items, "Sampling the pool"):
        lottery.add(pile)
        has_text = has_text or its_text
        parts.append((index, losses if items is plan else SkippedRecords(losses.count)))
    losses = SkippedRecords.of(in_order(parts))
    if not has_text:
        raise pool.no_text("pool", losses)
    return lottery, losses


def _sample_item(
    reader: Reader, domain_field: str | None, item: Shard | ShardSample, progress: Progress
) -> tuple[RowSample, bool, SkippedRecords]:
    """Also tells whether any row has a token."""
    lottery, has_text, losses = Reservoir(SAMPLE_BYTES), False, SkippedRecords()
    for rows in _sampled("pool", reader, domain_field, item, progress, lottery, losses):
        has_text = has_text or bool(token_counts(rows.batch).any())
    return lottery.rows(), has_text, losses


def _read_selected(
    reader: Reader,
    domain_field: str | None,
    target_digests: Integers,
    sampled: Integers,
    run: str,
    ledger: Ledger,
    item: ShardWithLimits,
    progress: Progress,
) -> tuple[ReportSamples, Integers, Integers, SkippedRecords]:
    """Also sums the tokens and bytes, and tells which `sampled` digests of the pool it has."""
    if entry := ledger.load(key := digest("selected", run, item.shard.identity)):
        facts, arrays = entry
        return (
            ReportSamples.from_arrays(arrays),
            arrays["sums"],
            arrays["taken"],
            SkippedRecords(**facts["losses"]),
        )
    evidence, sums, taken = ReportSamples(**item.limits), np.zeros(2, np.int64), np.zeros(len(sampled), bool)
    losses = SkippedRecords()
    for rows in _sampled("selected", reader, domain_field, item.shard, progress, evidence.selected, losses):
        found = evidence.count(rows.batch, target_digests)
        taken[indices_in(sampled, found[:, 0])] = True
        sums += token_counts(rows.batch).sum(), len(rows.batch.joined)
    ledger.put(key, {"losses": losses.stored()}, sums=sums, taken=np.flatnonzero(taken), **evidence.arrays())
    return evidence, sums, np.flatnonzero(taken), losses


def _sampled(
    role: str,
    reader: Reader,
    domain_field: str | None,
    item: Shard | ShardSample,
    progress: Progress,
    into: Reservoir,
    losses: SkippedRecords,
) -> Iterator[RowBlock]:
    """The item's rows, which are sampled on the way."""
    for span, blocks in read_blocks(item, reader, progress, [domain_field] if domain_field else []):
        for rows in blocks:
            lots = uniform(rows.starts, role, os.path.basename(span.file.path), span.file.size)
            at = np.flatnonzero(lots <= into.limit)
            pile = RowSample(text=rows.batch.take(at), key=lots[at])
            if domain_field:
                pile.columns["domain"] = rows.records(at).labels(domain_field)
            losses.note(span.file, rows)
            into.add(pile)
            yield rows
