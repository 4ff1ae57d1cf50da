"""The report's evidence for a selection in files: all of it is read, and a sample of its pool."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Integers
from dsir.corpus import sample, shards
from dsir.corpus.reader import Reader
from dsir.corpus.sample import Sample
from dsir.corpus.shards import Shard, Span
from dsir.features.digests import digests
from dsir.features.ngrams import Features
from dsir.jobs.inputs import Source
from dsir.jobs.passes import survey
from dsir.jobs.passes.reading import blocks_of
from dsir.pile import Pile
from dsir.reporting.evidence import Evidence, Lottery
from dsir.runtime.executor import Executor, Tick
from dsir.runtime.ledger import Facts
from dsir.selection.noise import uniform

_TOKENS = Features(ngrams=1, buckets=1)


def gather(
    selected: Source, pool: Source, domains: Reader | None, target_digests: Integers, executor: Executor
) -> tuple[Evidence, Facts]:
    """The evidence, and the manifest's counts. The pool's sample has the column `unselected`."""
    evidence, sums = Evidence(), np.zeros(3, np.int64)
    items: Sequence[Shard | Sample] = shards.plan(pool.files)
    if sum(sample.likely_bytes(Span(file)) for file in pool.files) > survey.WHOLE_BYTES:
        items = sample.spread(shards.plan(pool.files), survey.SAMPLE_BYTES)[0]
    tokens = 0
    for _, (pile, its) in executor.map(
        partial(_sample_pool, pool.reader, domains), items, "Sampling the pool"
    ):
        evidence.pool.add(pile)
        tokens, sums[2] = tokens + its[0], sums[2] + its[2]
    if not tokens:
        raise pool.no_text("pool", int(sums[2]))
    random = evidence.pool.drawn()
    its_digests = digests(random.texts)[:, 0]
    distinct, skipped = np.unique(its_digests), int(sums[2])
    task = partial(_read_selected, selected.reader, domains, target_digests, distinct)
    taken = np.zeros(len(distinct), bool)
    for _, (part, its, found) in executor.map(task, shards.plan(selected.files), "Reading the selection"):
        evidence.add(part)
        sums += its
        taken[found] = True
    if not sums[0]:
        raise selected.no_text("selection", int(sums[2]) - skipped)
    random.columns["unselected"] = ~np.isin(its_digests, distinct[taken])
    documents = {"selected": evidence.documents, "skipped": int(sums[2])}
    return evidence, {
        "documents": documents,
        "tokens": {"selected": int(sums[0])},
        "bytes": {"selected": int(sums[1])},
    }


def _sample_pool(
    reader: Reader, domains: Reader | None, item: Shard | Sample, tick: Tick
) -> tuple[Pile, Integers]:
    lottery, sums = Lottery(), np.zeros(3, np.int64)
    for _ in _batches("pool", reader, domains, item, tick, lottery, sums):
        pass
    return lottery.drawn(), sums


def _read_selected(
    reader: Reader,
    domains: Reader | None,
    target_digests: Integers,
    sampled: Integers,
    shard: Shard,
    tick: Tick,
) -> tuple[Evidence, Integers, Integers]:
    """Also tells which of the `sampled` digests of the pool are in the selection."""
    evidence, sums, taken = Evidence(), np.zeros(3, np.int64), np.zeros(len(sampled), bool)
    for batch in _batches("selected", reader, domains, shard, tick, evidence.selected, sums):
        evidence.count(batch, target_digests)
        found = digests(batch)[:, 0]
        nearest = np.searchsorted(sampled, found) % len(sampled)
        taken[nearest[sampled[nearest] == found]] = True
    return evidence, sums, np.flatnonzero(taken)


def _batches(
    role: str,
    reader: Reader,
    domains: Reader | None,
    item: Shard | Sample,
    tick: Tick,
    into: Lottery,
    sums: Integers,
) -> Iterator[Batch]:
    """Samples the rows on the way, and adds their tokens, bytes and bad records to `sums`."""
    for span, blocks in blocks_of(item, reader, tick):
        for rows in blocks:
            lots = uniform(rows.starts, role, os.path.basename(span.file.path), span.file.size)
            at = np.flatnonzero(lots <= into.limit)
            pile = Pile(text=rows.batch.take(at), lot=lots[at])
            if domains:
                pile.columns["domain"] = domains.labels_of(rows.lines_at(at))
            into.add(pile)
            sums += _TOKENS.walk(rows.batch).tokens.sum(), len(rows.batch.joined), len(rows.skipped)
            yield rows.batch
