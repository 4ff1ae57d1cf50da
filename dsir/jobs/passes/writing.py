"""Copying the chosen rows out, and counting n-grams for the report on the way."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dsir.compiled.jit import Integers
from dsir.corpus.reader import Reader
from dsir.corpus.stream import Stream
from dsir.corpus.writer import SUFFIXES, compressing
from dsir.features.ngrams import Features
from dsir.jobs.passes.choosing import Choice
from dsir.jobs.passes.scoring import ScoredPool, ScoredShard
from dsir.jobs.passes.tables import AddRows, part_name, row_table
from dsir.runtime.executor import Executor, Tick
from dsir.runtime.files import atomic
from dsir.runtime.ledger import Ledger, digest, sparse
from dsir.selection.cutoff import Cutoff
from dsir.selection.draw import NOT_TAKEN, Draw
from dsir.selection.noise import uniform

# The report's two samples, of the selection and of the pool, are each about this much text at most.
SAMPLE_BYTES = 32 << 20
_FEWEST_SAMPLED = 32


@dataclass(frozen=True)
class Part:
    shard: ScoredShard
    files: tuple[str, ...]  # data and index; none where no row is chosen, though some may be sampled

    @property
    def size(self) -> int:
        return self.shard.size


@dataclass(frozen=True)
class Writing:
    out: Path
    run: str
    ledger: Ledger
    reader: Reader
    compression: str
    judge: Features
    draw: Draw
    cutoffs: list[Cutoff]
    rates: tuple[float, float]  # a chosen row's chance to be in the one sample, and any row's in the other


def plan_parts(pool: ScoredPool, choice: Choice, compression: str) -> list[Part]:
    giving = [any(segment.key in choice.giving for segment in shard.segments) for shard in pool.shards]
    count = sum(giving)
    names = (part_name(number, count) for number in range(count))
    files = ((f"data/{name}{SUFFIXES[compression]}", f"index/{name}.parquet") for name in names)
    return [
        Part(shard, next(files) if gives else ()) for shard, gives in zip(pool.shards, giving, strict=True)
    ]


def sample_rates(pool: ScoredPool, choice: Choice) -> tuple[float, float]:
    """Rates that give the two samples equal tokens, on average."""
    if not choice.total("documents"):
        return 0.0, 0.0
    selected = min(
        max(SAMPLE_BYTES / choice.total("bytes"), _FEWEST_SAMPLED / choice.total("documents")), 1.0
    )
    random = selected * choice.total("tokens") / pool.totals["tokens"]
    return selected, max(random, _FEWEST_SAMPLED / pool.totals["documents"])


def write_parts(writing: Writing, parts: list[Part], executor: Executor) -> Integers:
    """Returns the judge's counts for the sample of the selection and for the random one."""
    total = np.zeros(2 * writing.judge.buckets, np.int64)
    for _, counts in executor.map(partial(_write_part, writing), parts, "Writing"):
        total[counts[0]] += counts[1]
    return total.reshape(2, -1)


def _write_part(writing: Writing, part: Part, tick: Tick) -> Integers:
    key = digest("write", writing.run, writing.rates, part.files, [s.key for s in part.shard.segments])
    paths = [writing.out / name for name in part.files]
    entry = writing.ledger.get(key, "counts")
    if entry and entry[0]["sizes"] == [path.stat().st_size for path in paths if path.exists()]:
        return entry[1][0]
    counts = np.zeros((2, writing.judge.buckets), np.int64)
    with ExitStack() as stack:
        data = index = None
        if paths:
            index = stack.enter_context(row_table(paths[1], part.shard.shard))
            data = stack.enter_context(
                compressing(stack.enter_context(atomic(paths[0])), writing.compression)
            )
        for span, runs in groupby(_wanted_lines(writing, part.shard, index), lambda run: run[0]):
            with Stream(part.shard.shard.spans[span], tick) as stream:
                for _, starts, sizes, uses in runs:
                    for these, lines in stream.lines(starts, sizes):
                        chosen, *samples = uses[:, these]
                        if data is not None:
                            data.write((lines if chosen.all() else lines.take(chosen)).joined)
                        for sampled, into in zip(samples, counts, strict=True):
                            if sampled.any():
                                writing.judge.count(writing.reader.texts(stream, lines.take(sampled)), into)
    found = sparse(counts.ravel())
    writing.ledger.put(key, {"sizes": [path.stat().st_size for path in paths]}, counts=found)
    return found


def _wanted_lines(
    writing: Writing, shard: ScoredShard, index: AddRows | None
) -> Iterator[tuple[int, Integers, Integers, NDArray[np.bool_]]]:
    """Lines of one span, and whether each is chosen or in either sample. Fills in the index as it goes."""
    for segment in shard.segments:
        scores = segment.scores()
        takers = writing.draw.takers(scores, writing.cutoffs)
        chosen = takers != NOT_TAKEN
        lots = [uniform(scores.numbers, "sample", writing.draw.seed, k) < writing.rates[k] for k in range(2)]
        uses = np.stack([chosen, chosen & lots[0], lots[1]])
        (spans, rows), (starts, sizes) = segment.origins(), segment.lines()
        if index is not None and len(at := np.flatnonzero(chosen)):
            columns = {"log_weight": scores.log_weights[takers[at], at], "target": takers[at]}
            index(spans[at], rows[at], columns | {"tokens": scores.tokens[at], "bytes": scores.bytes[at]})
        wanted = np.flatnonzero(uses.any(axis=0))
        for run in np.split(wanted, np.flatnonzero(np.diff(spans[wanted])) + 1):
            if len(run):
                yield int(spans[run[0]]), starts[run], sizes[run], uses[:, run]
