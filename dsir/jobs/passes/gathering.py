"""The report's evidence for a selection in files: all of it is read, and a sample of its pool."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from dsir.compiled.jit import Integers
from dsir.corpus import sample, shards
from dsir.corpus.losses import Losses
from dsir.corpus.reader import Reader
from dsir.corpus.rows import Rows
from dsir.corpus.sample import Sample
from dsir.corpus.shards import Shard
from dsir.features.digests import digests, places_in
from dsir.features.ngrams import token_counts
from dsir.jobs.inputs import Source
from dsir.jobs.passes import survey
from dsir.jobs.passes.reading import Bounded, blocks_of
from dsir.pile import Lottery, Pile
from dsir.reporting.evidence import SAMPLE_BYTES, Evidence
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.ledger import Facts, Ledger, digest
from dsir.selection.noise import uniform


def gather(
    selected: Source,
    pool: Source,
    domain_field: str | None,
    target_digests: Integers,
    run: str,
    ledger: Ledger,
    executor: Executor,
) -> tuple[Evidence, Facts]:
    """The evidence, and the manifest's counts. The pool's sample has the column `unselected`."""
    evidence = Evidence()
    evidence.pool, lost = sample_pool(pool, domain_field, executor)
    random = evidence.pool.drawn()
    its_digests = digests(random.texts)[:, 0]
    distinct = np.unique(its_digests)
    task = partial(_read_selected, selected.reader, domain_field, target_digests, distinct, run, ledger)
    sums, taken, parts = np.zeros(2, np.int64), np.zeros(len(distinct), bool), []
    limits = evidence.limits
    plan = [Bounded(shard, limits) for shard in shards.plan(selected.files)]
    for index, (part, its, found, losses) in executor.map(task, plan, "Reading the selection"):
        evidence.add(part)
        limits.update(evidence.limits)
        sums += its
        taken[found] = True
        parts.append((index, losses))
    (tokens, size), losses = sums.tolist(), Losses.of(in_order(parts))
    if not tokens:
        raise selected.no_text("selection", losses)
    random.columns["unselected"] = ~np.isin(its_digests, distinct[taken])
    losses.lines.clear()  # a file may be in both
    losses.add(lost)
    sizes = {"tokens": {"selected": tokens}, "bytes": {"selected": size}}
    return evidence, {
        "documents": {"selected": evidence.documents, "skipped": losses.count}
    } | sizes | losses.facts()


def sample_pool(pool: Source, domain_field: str | None, executor: Executor) -> tuple[Lottery, Losses]:
    """Random rows, for which only a part of a large pool is read. Bad records there have no line numbers."""
    lottery, plan = Lottery(SAMPLE_BYTES), shards.plan(pool.files)
    items: Sequence[Shard | Sample] = plan
    if sample.likely_total(pool.files) > survey.WHOLE_BYTES:
        items = sample.spread(plan, survey.SAMPLE_BYTES)[0]
    has_text, parts = False, []
    sampling = partial(_sample_item, pool.reader, domain_field)
    for index, (pile, its_text, losses) in executor.map(sampling, items, "Sampling the pool"):
        lottery.add(pile)
        has_text = has_text or its_text
        parts.append((index, losses if items is plan else Losses(losses.count)))
    losses = Losses.of(in_order(parts))
    if not has_text:
        raise pool.no_text("pool", losses)
    return lottery, losses


def _sample_item(
    reader: Reader, domain_field: str | None, item: Shard | Sample, tick: Tick
) -> tuple[Pile, bool, Losses]:
    """Also tells whether any row has a token."""
    lottery, has_text, losses = Lottery(SAMPLE_BYTES), False, Losses()
    for rows in _sampled("pool", reader, domain_field, item, tick, lottery, losses):
        has_text = has_text or bool(token_counts(rows.batch).any())
    return lottery.drawn(), has_text, losses


def _read_selected(
    reader: Reader,
    domain_field: str | None,
    target_digests: Integers,
    sampled: Integers,
    run: str,
    ledger: Ledger,
    item: Bounded,
    tick: Tick,
) -> tuple[Evidence, Integers, Integers, Losses]:
    """Also sums the tokens and bytes, and tells which `sampled` digests of the pool it has."""
    if entry := ledger.load(key := digest("selected", run, item.shard.identity)):
        facts, arrays = entry
        return Evidence.from_arrays(arrays), arrays["sums"], arrays["taken"], Losses(**facts["losses"])
    evidence, sums, taken = Evidence(**item.limits), np.zeros(2, np.int64), np.zeros(len(sampled), bool)
    losses = Losses()
    for rows in _sampled("selected", reader, domain_field, item.shard, tick, evidence.selected, losses):
        found = evidence.count(rows.batch, target_digests)
        taken[places_in(sampled, found[:, 0])] = True
        sums += token_counts(rows.batch).sum(), len(rows.batch.joined)
    ledger.put(key, {"losses": losses.stored()}, sums=sums, taken=np.flatnonzero(taken), **evidence.arrays())
    return evidence, sums, np.flatnonzero(taken), losses


def _sampled(
    role: str,
    reader: Reader,
    domain_field: str | None,
    item: Shard | Sample,
    tick: Tick,
    into: Lottery,
    losses: Losses,
) -> Iterator[Rows]:
    """The item's rows, which are sampled on the way."""
    for span, blocks in blocks_of(item, reader, tick, [domain_field] if domain_field else []):
        for rows in blocks:
            lots = uniform(rows.starts, role, os.path.basename(span.file.path), span.file.size)
            at = np.flatnonzero(lots <= into.limit)
            pile = Pile(text=rows.batch.take(at), lot=lots[at])
            if domain_field:
                pile.columns["domain"] = rows.records(at).labels(domain_field)
            losses.note(span.file, rows)
            into.add(pile)
            yield rows
