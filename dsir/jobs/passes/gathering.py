"""The report's evidence for a selection in files: all of it is read, and a sample of its pool."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from dsir.compiled.jit import Integers
from dsir.corpus import sample, shards
from dsir.corpus.reader import Reader, Rows
from dsir.corpus.sample import Sample
from dsir.corpus.shards import Shard
from dsir.features.digests import digests, places_in
from dsir.features.ngrams import token_counts
from dsir.jobs.inputs import Source
from dsir.jobs.passes import survey
from dsir.jobs.passes.reading import blocks_of
from dsir.pile import Lottery, Pile
from dsir.reporting.evidence import SAMPLE_BYTES, Evidence
from dsir.runtime.executor import Executor, Tick
from dsir.runtime.ledger import Facts
from dsir.selection.noise import uniform


def gather(
    selected: Source, pool: Source, domains: Reader | None, target_digests: Integers, executor: Executor
) -> tuple[Evidence, Facts]:
    """The evidence, and the manifest's counts. The pool's sample has the column `unselected`."""
    evidence = Evidence()
    evidence.pool, pool_skipped = sample_pool(pool, domains, executor)
    random = evidence.pool.drawn()
    its_digests = digests(random.texts)[:, 0]
    distinct = np.unique(its_digests)
    task = partial(_read_selected, selected.reader, domains, target_digests, distinct)
    sums, taken = np.zeros(3, np.int64), np.zeros(len(distinct), bool)
    for _, (part, its, found) in executor.map(task, shards.plan(selected.files), "Reading the selection"):
        evidence.add(part)
        sums += its
        taken[found] = True
    tokens, size, skipped = sums.tolist()
    if not tokens:
        raise selected.no_text("selection", skipped)
    random.columns["unselected"] = ~np.isin(its_digests, distinct[taken])
    documents = {"selected": evidence.documents, "skipped": pool_skipped + skipped}
    return evidence, {"documents": documents, "tokens": {"selected": tokens}, "bytes": {"selected": size}}


def sample_pool(pool: Source, domains: Reader | None, executor: Executor) -> tuple[Lottery, int]:
    """Random rows, for which only a part of a large pool is read; and how many records were bad."""
    lottery, plan = Lottery(SAMPLE_BYTES), shards.plan(pool.files)
    items: Sequence[Shard | Sample] = plan
    if sample.likely_total(pool.files) > survey.WHOLE_BYTES:
        items = sample.spread(plan, survey.SAMPLE_BYTES)[0]
    has_text, skipped = False, 0
    sampling = partial(_sample_item, pool.reader, domains)
    for _, (pile, its_text, its_skipped) in executor.map(sampling, items, "Sampling the pool"):
        lottery.add(pile)
        has_text, skipped = has_text or its_text, skipped + its_skipped
    if not has_text:
        raise pool.no_text("pool", skipped)
    return lottery, skipped


def _sample_item(
    reader: Reader, domains: Reader | None, item: Shard | Sample, tick: Tick
) -> tuple[Pile, bool, int]:
    """Also tells whether any row has a token, and how many records were bad."""
    lottery, has_text, skipped = Lottery(SAMPLE_BYTES), False, 0
    for rows in _sampled("pool", reader, domains, item, tick, lottery):
        has_text = has_text or bool(token_counts(rows.batch).any())
        skipped += len(rows.skipped)
    return lottery.drawn(), has_text, skipped


def _read_selected(
    reader: Reader,
    domains: Reader | None,
    target_digests: Integers,
    sampled: Integers,
    shard: Shard,
    tick: Tick,
) -> tuple[Evidence, Integers, Integers]:
    """Also sums the tokens, bytes and bad records, and tells which `sampled` digests of the pool it has."""
    evidence, sums, taken = Evidence(), np.zeros(3, np.int64), np.zeros(len(sampled), bool)
    for rows in _sampled("selected", reader, domains, shard, tick, evidence.selected):
        found = evidence.count(rows.batch, target_digests)
        taken[places_in(sampled, found[:, 0])] = True
        sums += token_counts(rows.batch).sum(), len(rows.batch.joined), len(rows.skipped)
    return evidence, sums, np.flatnonzero(taken)


def _sampled(
    role: str, reader: Reader, domains: Reader | None, item: Shard | Sample, tick: Tick, into: Lottery
) -> Iterator[Rows]:
    """The item's rows, which are sampled on the way."""
    for span, blocks in blocks_of(item, reader, tick):
        for rows in blocks:
            lots = uniform(rows.starts, role, os.path.basename(span.file.path), span.file.size)
            at = np.flatnonzero(lots <= into.limit)
            pile = Pile(text=rows.batch.take(at), lot=lots[at])
            if domains:
                pile.columns["domain"] = domains.labels_of(rows.lines_at(at))
            into.add(pile)
            yield rows
