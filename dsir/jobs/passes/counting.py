"""Counting the n-grams of targets and of a sample of the pool."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from dsir.compiled.jit import Integers
from dsir.corpus import sample, shards
from dsir.corpus.reader import Reader, Rows
from dsir.corpus.sample import Sample
from dsir.corpus.shards import Shard, Span
from dsir.corpus.stream import Stream
from dsir.features.ngrams import Features
from dsir.jobs.inputs import Source
from dsir.runtime.executor import Executor, Tick
from dsir.runtime.ledger import Ledger, digest, sparse

# A pool with less text than this is counted whole, so that how it is stored cannot change the model.
WHOLE_BYTES = 256 << 20
SAMPLE_BYTES = 64 << 20
_SAMPLE_BYTES_PER_BUCKET = 256
_REFERENCE_NGRAMS_PER_BUCKET = 100_000  # where the paper's package stops counting


@dataclass
class PoolCounts:
    counts: Integers
    text_bytes: int = 0
    skipped: int = 0


@dataclass
class TargetCounts:
    """Row 0 of each array is the text to fit on, and row 1 the tenth that may be held out."""

    counts: Integers
    judged: Integers
    documents: int = 0
    tokens: int = 0
    skipped: int = 0


def count_pool(pool: Source, features: Features, ledger: Ledger, executor: Executor) -> PoolCounts:
    def count(items: Iterable[Shard | Sample], most: int | None = None) -> PoolCounts:
        total = PoolCounts(features.zeros())
        task = partial(_count_pool_part, pool.reader, features, most, ledger)
        for _, (counts, text_bytes, skipped) in executor.map(task, list(items), "Fitting"):
            total.counts[counts[0]] += counts[1]
            total.text_bytes += text_bytes
            total.skipped += skipped
        return total

    if features.kind == "reference":
        each_file = _REFERENCE_NGRAMS_PER_BUCKET * features.buckets // len(pool.files)
        return count(shards.plan(pool.files, split=False), each_file)
    plan = shards.plan(pool.files)
    if sum(sample.likely_bytes(Span(file)) for file in pool.files) > WHOLE_BYTES:
        samples, share = sample.spread(plan, max(SAMPLE_BYTES, _SAMPLE_BYTES_PER_BUCKET * features.buckets))
        sampled = count(samples)
        if sampled.text_bytes / share > 1.25 * WHOLE_BYTES:  # the margin is for the estimate's error
            return sampled
    return count(plan)


def count_target(target: Source, features: Features, judge: Features, executor: Executor) -> TargetCounts:
    total = _no_target_counts(features, judge)
    task = partial(_count_target_shard, target.reader, features, judge)
    for _, part in executor.map(task, shards.plan(target.files), "Reading the target", brief=True):
        total = add(total, part)
    return total


def add(a: TargetCounts, b: TargetCounts) -> TargetCounts:
    return TargetCounts(**{name: value + getattr(b, name) for name, value in vars(a).items()})


def _files(item: Shard | Sample, reader: Reader, tick: Tick) -> Iterator[Iterator[Rows]]:
    """For each of the item's files in turn, its rows."""

    def rows(stream: Stream, stretches: Iterable[tuple[int, int | None]]) -> Iterator[Rows]:
        for start, stop in stretches:
            yield from reader.read(stream, start, stop)
            if stream.exhausted:
                return

    spans = item.stretches() if isinstance(item, Sample) else ((s, [(s.start, s.stop)]) for s in item.spans)
    for span, stretches in spans:
        with Stream(span, tick) as stream:
            yield rows(stream, stretches)


def _count_pool_part(
    reader: Reader, features: Features, most: int | None, ledger: Ledger, item: Shard | Sample, tick: Tick
) -> tuple[Integers, int, int]:
    """With `most`, a file is counted up to and including the row that brings it past that many n-grams."""
    key = digest("count", item.identity, reader.identity, features.identity, most)
    if entry := ledger.get(key, "counts"):
        return entry[1][0], entry[0]["text_bytes"], entry[0]["skipped"]
    total = PoolCounts(features.zeros())
    for file in _files(item, reader, tick):
        grams = 0
        for rows in file:
            tokens = features.count(rows.batch, total.counts)
            total.text_bytes += len(rows.batch.joined)
            total.skipped += len(rows.skipped)
            if most is not None:
                running = grams + np.cumsum(features.grams(tokens))
                grams = int(running.max(initial=grams))
                if grams > most:
                    surplus = features.zeros()
                    features.count(rows.batch.take(slice(np.argmax(running > most) + 1, None)), surplus)
                    total.counts -= surplus
                    break
    counts = sparse(total.counts)
    ledger.put(key, {"text_bytes": total.text_bytes, "skipped": total.skipped}, counts=counts)
    return counts, total.text_bytes, total.skipped


def _no_target_counts(features: Features, judge: Features) -> TargetCounts:
    return TargetCounts(np.zeros((2, features.buckets), np.int64), np.zeros((2, judge.buckets), np.int64))


def _count_target_shard(
    reader: Reader, features: Features, judge: Features, shard: Shard, tick: Tick
) -> TargetCounts:
    total = _no_target_counts(features, judge)
    for file in _files(shard, reader, tick):
        for rows in file:
            # Going by the text keeps copies on one side, however the target is cut into files.
            text = rows.batch.data.data
            checksums = [
                zlib.crc32(text[start:stop]) for start, stop in pairwise(rows.batch.offsets.tolist())
            ]
            held_out = np.array(checksums, np.int64) % 10 == 0
            for side, batch in enumerate((rows.batch.take(~held_out), rows.batch.take(held_out))):
                tokens = features.count(batch, total.counts[side])
                judge.count(batch, total.judged[side])
                total.documents += int(np.count_nonzero(tokens))
                total.tokens += int(tokens.sum())
            total.skipped += len(rows.skipped)
    return total
