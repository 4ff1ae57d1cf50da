"""Fetching the chosen rows from their shards, and gathering the report's evidence on the way."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.compiled.jit import Integers
from dsir.corpus.formats import opened
from dsir.corpus.formats.cursor import Cursor
from dsir.corpus.reader import Reader
from dsir.corpus.rows import Records
from dsir.corpus.writer import Output
from dsir.features import chunks
from dsir.jobs.passes.choosing import Choice
from dsir.jobs.passes.copies import Copies
from dsir.jobs.passes.scoring import ScoredPool, ScoredShard
from dsir.pile import ROW_BYTES, Pile
from dsir.reporting import evidence
from dsir.reporting.evidence import Evidence
from dsir.runtime.executor import Tick
from dsir.selection.cutoff import Cutoff
from dsir.selection.draw import NOT_TAKEN, Draw
from dsir.selection.noise import uniform

_FEWEST_SAMPLED = 32
INDEX = ("start", "end", "log_weight", "target", "tokens", "bytes")  # the first two for chunks


@dataclass(frozen=True)
class Copying:
    reader: Reader
    domain_field: str | None
    chunk: int | None
    output: Output
    draw: Draw
    cutoffs: list[Cutoff]
    copies: Copies
    target_digests: Integers
    rates: tuple[float, ...]  # of the samples of the selection, of the pool and of the selection's digests


def sample_rates(pool: ScoredPool, choice: Choice) -> tuple[float, ...]:
    """Rates that fill the report's samples, so that no other row of the pool need be parsed."""

    def rate(documents: int, size: int) -> float:
        return max(
            evidence.SAMPLE_BYTES / max(size + ROW_BYTES * documents, 1), _FEWEST_SAMPLED / max(documents, 1)
        )

    chosen = choice.total("documents")
    rates = rate(chosen, choice.total("bytes")), rate(pool.totals["documents"], pool.totals["bytes"])
    return tuple(min(rate, 1.0) for rate in (*rates, evidence.DIGESTS / max(chosen, 1)))


def chosen_rows(
    copying: Copying, shard: ScoredShard, found: Evidence, tick: Tick
) -> Iterator[pa.RecordBatch]:
    """Each one's `number` in the pool, `size`, `file`, `row`, further columns of the index, and `record`."""
    for span, runs in groupby(_wanted(copying, shard), lambda run: run[0]):
        with opened(shard.shard.spans[span], copying.reader, tick, None) as cursor:
            for _, wanted in runs:
                starts, firsts, row_of = np.unique(wanted["line_start"], True, True)
                bounds = np.append(firsts, len(wanted))
                for these, records in cursor.fetch(starts, wanted["line_size"][firsts]):
                    here = slice(bounds[these.start], bounds[these.stop])
                    its, rows = wanted.take(here), row_of[here] - these.start
                    texts = _texts(copying, cursor, records, rows, its)
                    _sample(copying, records, rows, its, texts, found)
                    if (chosen := its["target"] != NOT_TAKEN).any():
                        yield _packed(copying, records, rows[chosen], its.take(chosen), texts.take(chosen))


def _texts(copying: Copying, cursor: Cursor, records: Records, rows: Integers, wanted: Pile) -> Batch:
    texts, bad = records.texts()
    if copying.chunk and not bad:
        pieces = chunks.cut(texts, copying.chunk)
        at = np.searchsorted(pieces.rows << 32 | pieces.starts, rows << 32 | wanted["start"])
        texts = pieces.batch.take(np.minimum(at, len(pieces.rows) - 1))
    if bad or not np.array_equal(texts.sizes, wanted["bytes"]):
        raise cursor.stored.not_as_scored()
    return texts


def _packed(copying: Copying, records: Records, rows: Integers, chosen: Pile, texts: Batch) -> pa.RecordBatch:
    if copying.chunk:
        records = records.with_pieces(rows, texts, chosen["start"], chosen["end"])
    elif len(rows) < len(records):
        records = records.take(rows)
    names = [name for name in ("number", "size", "file", "row", *INDEX) if name in chosen.columns]
    return pa.record_batch(
        {name: chosen[name] for name in names} | {"record": copying.output.column(records)}
    )


def _sample(
    copying: Copying, records: Records, rows: Integers, wanted: Pile, texts: Batch, found: Evidence
) -> None:
    chosen = wanted["target"] != NOT_TAKEN
    found.count(texts if chosen.all() else texts.take(chosen), copying.target_digests)
    for k, (sample, among) in enumerate(((found.selected, chosen), (found.pool, True))):
        if len(at := np.flatnonzero(among & (wanted["lots"][:, k] < copying.rates[k]))):
            pile = Pile(text=texts.take(at), lot=wanted["lots"][at, k], log_weights=wanted["log_weights"][at])
            pile.columns |= {"taker": wanted["target"][at], "verdict": wanted["verdict"][at]}
            if copying.domain_field:
                distinct, which = np.unique(rows[at], return_inverse=True)
                pile.columns["domain"] = records.take(distinct).labels(copying.domain_field).take(which)
            sample.add(pile)


def _wanted(copying: Copying, shard: ScoredShard) -> Iterator[tuple[int, Pile]]:
    """Documents of one span that are chosen or in the pool's sample."""
    draw = copying.draw
    for segment in shard.segments:
        scores = copying.copies.scores(segment)
        takers, log_weights = draw.takers(scores, copying.cutoffs), scores.log_weights.T / draw.temperature
        (spans, rows), (starts, sizes) = segment.origins(), segment.lines()
        lots = np.stack([uniform(scores.numbers, "sample", draw.seed, k) for k in range(2)], axis=1)
        pile = Pile(
            line_start=starts, line_size=sizes, lots=lots, log_weights=log_weights, **segment.stretches()
        )
        pile.columns |= {
            "number": scores.numbers,
            "size": segment.whole_sizes(),
            "row": rows,
            "target": takers,
        }
        pile.columns |= {"tokens": scores.tokens, "bytes": scores.bytes}
        pile.columns["verdict"] = draw.verdicts(scores, takers, copying.cutoffs)
        wanted = np.flatnonzero((takers != NOT_TAKEN) | (lots[:, 1] < copying.rates[1]))
        for run in np.split(wanted, np.flatnonzero(np.diff(spans[wanted])) + 1):
            if len(run):
                span, its = int(spans[run[0]]), pile.take(run)
                its.columns["file"] = np.full(len(run), shard.files[span])
                its.columns["log_weight"] = log_weights[run, np.maximum(takers[run], 0)]
                yield span, its
