"""Shuffling a mixture on disk.

Each copy of a row draws a place, whose whole part is the number of its output file. A shard's rows go to an
Arrow file in sorted runs. An output file is then its stretch of every run, sorted once more. Where there
are many output files, a group of them gathers its stretch first, which bounds how often a run is visited.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from dsir.compiled.jit import Floats, Integers
from dsir.corpus.shards import Shard
from dsir.corpus.writer import compressing
from dsir.features.ngrams import token_counts
from dsir.jobs.domains import Domains
from dsir.mixture.quota import Quota, fill
from dsir.pile import Pile
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.files import atomic
from dsir.runtime.ledger import Ledger, digest
from dsir.selection.noise import uniform

PART_BYTES = 128 << 20
RUN_BYTES = 32 << 20
MOST_GROUPS = 256
_SURE = -1.0  # the lot of a copy that is not marginal
_SCHEMA = pa.schema({"place": pa.float64(), "lot": pa.float64(), "line": pa.large_binary()})


@dataclass(frozen=True)
class Blending:
    run: str
    seed: int
    domains: Domains
    quotas: dict[str, Quota]
    parts: dict[str, range]  # the output files that each domain's rows are spread over
    firsts: dict[Shard, int]  # the pool's shards, and the number of each one's first row
    ledger: Ledger
    spills: Path

    def key(self, shard: Shard) -> str:
        return digest("spill", self.run, shard.identity, repr(self.parts))


@dataclass(frozen=True)
class Part:
    number: int
    path: Path
    size: int  # about


@dataclass(frozen=True)
class _Group:
    parts: Sequence[Part]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


@dataclass(frozen=True)
class Chosen:
    sums: Integers  # for each domain: documents, tokens, bytes
    lots: Floats  # of the marginal copies that are taken, and _SURE
    files: list[Path]


def choose(blending: Blending, executor: Executor) -> Chosen:
    plan = list(blending.firsts)
    found = in_order(executor.map(partial(_spill, blending), plan, "Drawing"))
    sums = np.sum([sure for sure, _ in found], axis=0)
    marginal, lots = Pile.join(pile for _, pile in found), [np.array([_SURE])]
    for k, quota in enumerate(blending.quotas.values() if len(marginal) else ()):
        its = marginal.take(marginal["owner"] == k)
        taken = its.take(fill(its["lot"], its["sizes"][:, 1], quota.tokens - sums[k, 1]))
        sums[k] += taken["sizes"].sum(axis=0)
        lots.append(taken["lot"])
    return Chosen(
        sums, np.sort(np.concatenate(lots)), [blending.spills / blending.key(shard) for shard in plan]
    )


def write(
    blending: Blending, chosen: Chosen, parts: Sequence[Part], compression: str, executor: Executor
) -> None:
    each = math.ceil(len(parts) / MOST_GROUPS)
    groups = [_Group(parts[at : at + each]) for at in range(0, len(parts), each)]
    in_order(executor.map(partial(_write_group, blending, chosen, compression), groups, "Writing"))


def _spill(blending: Blending, shard: Shard, tick: Tick) -> tuple[Integers, Pile]:
    """Returns the sums of the copies that are sure, and the marginal ones."""
    key = blending.key(shard)
    path, entry = blending.spills / key, blending.ledger.load(key)
    if entry and path.exists() and path.stat().st_size == entry[0]["size"]:
        return entry[1]["sums"], Pile.from_arrays("marginal.", entry[1])
    sums, marginal = np.zeros((len(blending.quotas), 3), np.int64), []

    def batches() -> Iterator[pa.RecordBatch]:
        for pile, lines in _copies(blending, shard, tick):
            sure = pile["lot"] == _SURE
            np.add.at(sums, pile["owner"][sure], pile["sizes"][sure])
            if not sure.all():
                marginal.append(pile.take(~sure))
            yield pa.record_batch([pile["place"], pile["lot"], lines], _SCHEMA)

    _write_runs(path, batches())
    found = Pile.join(marginal)
    blending.ledger.put(key, {"size": path.stat().st_size}, sums=sums, **found.arrays("marginal."))
    return sums, found


def _copies(blending: Blending, shard: Shard, tick: Tick) -> Iterator[tuple[Pile, pa.Array]]:
    """Rows that are taken or marginal, once for each copy, with their lines."""
    known = {name: k for k, name in enumerate(blending.quotas)}
    # The last line is for rows of any other domain.
    table = [
        (q.copies, q.low, q.high, blending.parts[n].start, len(blending.parts[n]))
        for n, q in blending.quotas.items()
    ]
    rules = np.array([*table, (0, 0, 0, 0, 0)])
    done, stream = blending.firsts[shard], ("blend", blending.seed)
    for rows, names, places in blending.domains.read(shard, tick):
        owners = np.array([known.get(name, -1) for name in names], np.int64)[places]
        copies, low, high, first, count = rules[owners].T
        numbers, done = done + np.arange(len(owners)), done + len(owners)
        lots = uniform(numbers, *stream)
        totals = copies + (lots < high)
        at = np.flatnonzero(totals)
        sizes = np.ones((len(lots), 3), np.int64)
        sizes[at, 1], sizes[:, 2] = token_counts(rows.batch.take(at)), rows.batch.sizes
        at = at[sizes[at, 1] > 0]
        for copy in range(int(totals[at].max(initial=0))):
            at = at[totals[at] > copy]
            # Rounding must not carry a place over into the next domain's files.
            place = first[at] + count[at] * uniform(numbers[at], *stream, copy)
            place = np.minimum(place, np.nextafter(first[at] + count[at], 0))
            lot = np.where((copy == copies[at]) & (lots[at] >= low[at]), lots[at], _SURE)
            lines = rows.lines_at(at)
            buffers = [None, pa.py_buffer(lines.offsets), pa.py_buffer(lines.data)]
            pile = Pile(place=place, lot=lot, owner=owners[at], sizes=sizes[at])
            yield pile, pa.Array.from_buffers(pa.large_binary(), len(at), buffers)
            tick(0)


def _write_runs(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    with atomic(path) as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        waiting: list[pa.RecordBatch] = []
        held = 0

        def flush() -> None:
            writer.write_table(pa.Table.from_batches(waiting, _SCHEMA).sort_by("place").combine_chunks())
            waiting.clear()

        for batch in batches:
            waiting.append(batch)
            if (held := held + batch.nbytes) >= RUN_BYTES:
                flush()
                held = 0
        flush()


def _stretch(
    files: Sequence[Path], taken: Floats, parts: Sequence[Part], tick: Tick
) -> Iterator[pa.RecordBatch]:
    """The copies whose lots are `taken`, from the first of the parts to the last."""
    for path in files:
        with pa.memory_map(bytes(path)) as file:
            runs = pa.ipc.open_file(file)
            for run in map(runs.get_batch, range(runs.num_record_batches)):
                start, stop = np.searchsorted(
                    run["place"].to_numpy(), [parts[0].number, parts[-1].number + 1]
                )
                lots = run["lot"].to_numpy()[start:stop]
                kept = taken[np.searchsorted(taken, lots) % len(taken)] == lots
                yield run.take(start + np.flatnonzero(kept))
                tick(0)


def _write_group(blending: Blending, chosen: Chosen, compression: str, group: _Group, tick: Tick) -> None:
    keys = {part: digest("blend", blending.run, repr(blending.parts), part.number) for part in group.parts}

    def is_written(part: Part) -> bool:
        entry = blending.ledger.get(keys[part])
        return bool(entry and part.path.exists() and part.path.stat().st_size == entry[0]["size"])

    parts, files = [part for part in group.parts if not is_written(part)], chosen.files
    gathered = blending.spills / keys[group.parts[0]]
    if len(parts) > 1:
        _write_runs(gathered, _stretch(files, chosen.lots, parts, tick))
        files = [gathered]
    for part in parts:
        _write_part(part.path, _stretch(files, chosen.lots, [part], tick), compression)
        blending.ledger.put(keys[part], {"size": part.path.stat().st_size})
        tick(part.size)
    gathered.unlink(missing_ok=True)


def _write_part(path: Path, batches: Iterable[pa.RecordBatch], compression: str) -> None:
    table = pa.Table.from_batches(batches, _SCHEMA).combine_chunks()
    order = np.argsort(table["place"].to_numpy(), kind="stable")
    with atomic(path) as file, compressing(file, compression) as data:
        for rows in np.array_split(order, table.nbytes // RUN_BYTES + 1):
            for lines in table["line"].take(rows).chunks:
                data.write(lines.buffers()[2][: lines.total_values_length])
