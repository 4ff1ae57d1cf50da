"""Copying the chosen rows out, and gathering the report's evidence on the way."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Integers
from dsir.corpus.reader import Reader
from dsir.corpus.records import with_pieces
from dsir.corpus.stream import Stream
from dsir.corpus.writer import SUFFIXES, compressing
from dsir.features import chunks
from dsir.jobs.passes.choosing import Choice
from dsir.jobs.passes.copies import Copies
from dsir.jobs.passes.scoring import ScoredPool, ScoredShard
from dsir.jobs.passes.tables import AddRows, part_name, row_table
from dsir.pile import ROW_BYTES, Pile
from dsir.reporting import evidence
from dsir.reporting.evidence import Evidence
from dsir.runtime.executor import Executor, Tick
from dsir.runtime.files import atomic
from dsir.runtime.ledger import Ledger, digest
from dsir.selection.cutoff import Cutoff
from dsir.selection.draw import NOT_TAKEN, Draw
from dsir.selection.noise import uniform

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
    domains: Reader | None
    chunk: int | None
    compression: str
    draw: Draw
    cutoffs: list[Cutoff]
    copies: Copies
    target_digests: Integers
    rates: tuple[float, ...]  # of the samples of the selection, of the pool and of the selection's digests


def plan_parts(pool: ScoredPool, choice: Choice, compression: str) -> list[Part]:
    giving = [any(segment.key in choice.giving for segment in shard.segments) for shard in pool.shards]
    count = sum(giving)
    names = (part_name(number, count) for number in range(count))
    files = ((f"data/{name}{SUFFIXES[compression]}", f"index/{name}.parquet") for name in names)
    return [
        Part(shard, next(files) if gives else ()) for shard, gives in zip(pool.shards, giving, strict=True)
    ]


def sample_rates(pool: ScoredPool, choice: Choice) -> tuple[float, ...]:
    """Rates that fill the report's samples, so that no other row of the pool need be parsed."""

    def rate(documents: int, size: int) -> float:
        return max(
            evidence.SAMPLE_BYTES / max(size + ROW_BYTES * documents, 1), _FEWEST_SAMPLED / max(documents, 1)
        )

    chosen = choice.total("documents")
    rates = rate(chosen, choice.total("bytes")), rate(pool.totals["documents"], pool.totals["bytes"])
    return tuple(min(rate, 1.0) for rate in (*rates, evidence.DIGESTS / max(chosen, 1)))


def write_parts(writing: Writing, parts: list[Part], executor: Executor) -> Evidence:
    total = Evidence(writing.rates[2])
    for _, part in executor.map(partial(_write_part, writing), parts, "Writing"):
        total.add(part)
    return total


def _write_part(writing: Writing, part: Part, tick: Tick) -> Evidence:
    key = digest("part", writing.run, writing.rates, part.files, [s.key for s in part.shard.segments])
    paths = [writing.out / name for name in part.files]
    entry = writing.ledger.load(key)
    if entry and entry[0]["sizes"] == [path.stat().st_size for path in paths if path.exists()]:
        return Evidence.from_arrays(entry[1])
    found = Evidence(writing.rates[2])
    with ExitStack() as stack:
        data = index = None
        if paths:
            index = stack.enter_context(row_table(paths[1], part.shard.shard))
            data = stack.enter_context(
                compressing(stack.enter_context(atomic(paths[0])), writing.compression)
            )
        for span, runs in groupby(_wanted(writing, part.shard, index), lambda run: run[0]):
            with Stream(part.shard.shard.spans[span], tick) as stream:
                for _, wanted in runs:
                    starts, firsts, line_of = np.unique(wanted["line_start"], True, True)
                    bounds = np.append(firsts, len(wanted))
                    for these, lines in stream.lines(starts, wanted["line_size"][firsts]):
                        here = slice(bounds[these.start], bounds[these.stop])
                        _handle(
                            writing,
                            stream,
                            lines,
                            line_of[here] - these.start,
                            wanted.take(here),
                            data,
                            found,
                        )
    writing.ledger.put(key, {"sizes": [path.stat().st_size for path in paths]}, **found.arrays())
    return found


def _handle(
    writing: Writing,
    stream: Stream,
    lines: Batch,
    line_of: Integers,
    wanted: Pile,
    data: BinaryIO | None,
    found: Evidence,
) -> None:
    """Write and sample the wanted documents of some lines."""
    texts, chosen = writing.reader.texts(stream, lines), wanted["taker"] != NOT_TAKEN
    if writing.chunk:
        pieces = chunks.cut(texts, writing.chunk)
        at = np.searchsorted(pieces.rows << 32 | pieces.starts, line_of << 32 | wanted["start"])
        texts = pieces.batch.take(np.minimum(at, len(pieces.rows) - 1))
    if not np.array_equal(texts.sizes, wanted["bytes"]):
        raise stream.not_as_scored()
    if data is not None and writing.chunk:
        stretches = zip(
            *(column[chosen].tolist() for column in (line_of, wanted["start"], wanted["end"])), strict=True
        )
        for line, its in groupby(stretches, lambda stretch: stretch[0]):
            data.write(
                b"".join(with_pieces(lines[line], writing.reader.field, (stretch[1:] for stretch in its)))
            )
    elif data is not None:
        data.write((lines if chosen.all() else lines.take(chosen)).joined)
    found.count(texts if chosen.all() else texts.take(chosen), writing.target_digests)
    for k, (sample, among) in enumerate(((found.selected, chosen), (found.pool, True))):
        if len(at := np.flatnonzero(among & (wanted["lots"][:, k] < writing.rates[k]))):
            pile = Pile(text=texts.take(at), lot=wanted["lots"][at, k])
            pile.columns |= {name: wanted[name][at] for name in ("log_weights", "taker", "verdict")}
            if writing.domains:
                pile.columns["domain"] = writing.domains.labels_of(lines.take(line_of[at]))
            sample.add(pile)


def _wanted(writing: Writing, shard: ScoredShard, index: AddRows | None) -> Iterator[tuple[int, Pile]]:
    """Documents of one span that are chosen or in the pool's sample. Fills in the index as it goes."""
    draw = writing.draw
    for segment in shard.segments:
        scores = writing.copies.scores(segment)
        takers, log_weights = draw.takers(scores, writing.cutoffs), scores.log_weights.T / draw.temperature
        (spans, rows), (starts, sizes), stretches = segment.origins(), segment.lines(), segment.stretches()
        if index is not None and len(at := np.flatnonzero(takers != NOT_TAKEN)):
            columns: dict[str, Any] = {name: column[at] for name, column in stretches.items()}
            columns |= {"log_weight": log_weights[at, takers[at]], "target": takers[at]}
            index(spans[at], rows[at], columns | {"tokens": scores.tokens[at], "bytes": scores.bytes[at]})
        lots = np.stack([uniform(scores.numbers, "sample", draw.seed, k) for k in range(2)], axis=1)
        verdicts = draw.verdicts(scores, takers, writing.cutoffs)
        pile = Pile(line_start=starts, line_size=sizes, bytes=scores.bytes, lots=lots, **stretches)
        pile.columns |= {"log_weights": log_weights, "taker": takers, "verdict": verdicts}
        wanted = np.flatnonzero((takers != NOT_TAKEN) | (lots[:, 1] < writing.rates[1]))
        for run in np.split(wanted, np.flatnonzero(np.diff(spans[wanted])) + 1):
            if len(run):
                yield int(spans[run[0]]), pile.take(run)
