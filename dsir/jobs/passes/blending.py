"""Drawing a mixture's rows, each copy with a random place, and writing them in that order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa

from dsir.compiled.jit import Floats, Integers
from dsir.corpus import schemas
from dsir.corpus.schemas import Shape
from dsir.corpus.shards import Shard
from dsir.corpus.writer import Output
from dsir.features.ngrams import token_counts
from dsir.jobs.domains import Domains
from dsir.jobs.passes import shuffling
from dsir.jobs.passes.shuffling import Batches, Part, Spills
from dsir.mixture.quota import Quota, fill
from dsir.pile import Pile
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.files import atomic
from dsir.runtime.ledger import digest
from dsir.selection.noise import uniform

_SURE = -1.0  # the lot of a copy that is not marginal


@dataclass(frozen=True)
class Blending:
    seed: int
    domains: Domains
    quotas: dict[str, Quota]
    parts: dict[str, range]  # the output files that each domain's rows are spread over
    firsts: dict[Shard, int]  # the pool's shards, and the number of each one's first row
    output: Output
    spills: Spills

    def key(self, shard: Shard) -> str:
        return digest("copies", self.spills.run, shard.identity, repr(self.parts))


@dataclass(frozen=True)
class Chosen:
    sums: Integers  # for each domain: documents, tokens, bytes
    lots: Floats  # of the marginal copies that are taken, and _SURE
    files: list[Path]
    output: Output


def choose(blending: Blending, executor: Executor) -> Chosen:
    plan = list(blending.firsts)
    found = in_order(executor.map(partial(_spill, blending), plan, "Drawing"))
    sums = np.sum([sure for sure, _, _ in found], axis=0)
    marginal, lots = Pile.join(pile for _, pile, _ in found), [np.array([_SURE])]
    for k, quota in enumerate(blending.quotas.values() if len(marginal) else ()):
        its = marginal.take(marginal["owner"] == k)
        taken = its.take(fill(its["lot"], its["sizes"][:, 1], quota.tokens - sums[k, 1]))
        sums[k] += taken["sizes"].sum(axis=0)
        lots.append(taken["lot"])
    output = replace(blending.output, shape=reduce(schemas.merged, (shape for _, _, shape in found), {}))
    schemas.warn_of_mixed(output.shape)
    files = [blending.spills.folder / blending.key(shard) for shard in plan]
    return Chosen(sums, np.sort(np.concatenate(lots)), files, output)


def write(blending: Blending, chosen: Chosen, parts: Sequence[Part], executor: Executor) -> None:
    shuffling.deal(blending.spills, chosen.files, parts, partial(_write_part, chosen), executor)


def _spill(blending: Blending, shard: Shard, tick: Tick) -> tuple[Integers, Pile, dict[str, Shape]]:
    """Returns the sums of the copies that are sure, the marginal ones, and the shape of them all."""
    key, ledger = blending.key(shard), blending.spills.ledger
    path = blending.spills.folder / key
    if entry := ledger.load_written(key, [path]):
        return entry[1]["sums"], Pile.from_arrays("marginal.", entry[1]), entry[0]["shape"]
    sums, marginal = np.zeros((len(blending.quotas), 3), np.int64), []
    shape: dict[str, Shape] = {}

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal shape
        for pile, records in _copies(blending, shard, tick):
            sure = pile["lot"] == _SURE
            np.add.at(sums, pile["owner"][sure], pile["sizes"][sure])
            if not sure.all():
                marginal.append(pile.take(~sure))
            shape = schemas.merged(shape, blending.output.shape_of(records))
            yield pa.record_batch({"place": pile["place"], "lot": pile["lot"], "record": records})

    shuffling.spill(path, shuffling.sorted_runs(batches()))
    found = Pile.join(marginal)
    ledger.put_written(key, [path], {"shape": shape}, sums=sums, **found.arrays("marginal."))
    return sums, found, shape


def _copies(blending: Blending, shard: Shard, tick: Tick) -> Iterator[tuple[Pile, pa.Array]]:
    """Rows that are taken or marginal, once for each copy, with their records."""
    known = {name: k for k, name in enumerate(blending.quotas)}
    # The last line is for rows of any other domain.
    table = [
        (q.copies, q.low, q.high, blending.parts[n].start, len(blending.parts[n]))
        for n, q in blending.quotas.items()
    ]
    rules = np.array([*table, (0, 0, 0, 0, 0)])
    done, stream = blending.firsts[shard], ("blend", blending.seed)
    for _, rows, names, places in replace(blending.domains, whole=True).read(shard, tick):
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
            pile = Pile(place=place, lot=lot, owner=owners[at], sizes=sizes[at])
            yield pile, blending.output.column(rows.records(at))
            tick(0)


def _write_part(chosen: Chosen, part: Part, batches: Batches) -> None:
    with atomic(part.paths[0]) as file, chosen.output.writing(file) as write:
        for batch in batches:
            lots = batch["lot"].to_numpy()
            taken = chosen.lots[np.searchsorted(chosen.lots, lots) % len(chosen.lots)] == lots
            write(batch["record"].filter(taken))
