"""Drawing a mixture's rows, each copy with a random place, and writing them in that order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dsir.compiled.jit import Floats, Integers
from dsir.corpus import shapes
from dsir.corpus.shapes import Shape
from dsir.corpus.shards import Shard
from dsir.corpus.writer import Output
from dsir.features.ngrams import token_counts
from dsir.jobs.domains import Block, Domains
from dsir.jobs.passes import shuffling
from dsir.jobs.passes.legs import Leg, Mark, finished, legs
from dsir.jobs.passes.shuffling import Batches, Part, Spills
from dsir.mixture.quota import Quota, fill
from dsir.pile import Pile
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.files import atomic
from dsir.runtime.ledger import Facts, digest
from dsir.selection.noise import uniform
from dsir.stores.url import Place

_SURE = -1.0  # the lot of a copy that is not marginal

_Entry = tuple[Facts, dict[str, NDArray[Any]]]


@dataclass(frozen=True)
class Blending:
    seed: int
    domains: Domains
    quotas: dict[str, Quota]
    parts: dict[str, range]  # the output files that each domain's rows are spread over
    firsts: dict[Shard, int]  # the pool's shards, and the number of each one's first row
    output: Output
    spills: Spills

    @property
    def count(self) -> int:
        """Of all the parts."""
        return max(its.stop for its in self.parts.values())

    def key(self, shard: Shard, mark: Mark) -> str:
        return digest("copies", self.spills.run, shard.identity, repr(self.parts), mark)


@dataclass(frozen=True)
class Chosen:
    sums: Integers  # for each domain: documents, tokens, bytes
    lots: Floats  # of the marginal copies that are taken, and _SURE
    files: list[Place]
    output: Output


def choose(blending: Blending, executor: Executor) -> Chosen:
    each = in_order(executor.map(partial(_spill_shard, blending), list(blending.firsts), "Drawing"))
    found = [entry for entries in each for entry in entries]
    sums = np.sum([arrays["sums"] for _, arrays in found], axis=0)
    marginal, lots = (
        Pile.join(Pile.from_arrays("marginal.", arrays) for _, arrays in found),
        [np.array([_SURE])],
    )
    for k, quota in enumerate(blending.quotas.values() if len(marginal) else ()):
        its = marginal.take(marginal["owner"] == k)
        taken = its.take(fill(its["lot"], its["sizes"][:, 1], quota.tokens - sums[k, 1]))
        sums[k] += taken["sizes"].sum(axis=0)
        lots.append(taken["lot"])
    output = replace(blending.output, shape=reduce(shapes.merged, (facts["shape"] for facts, _ in found), {}))
    shapes.warn_of_mixed(output.shape)
    files = [blending.spills.folder / facts["key"] for facts, _ in found]
    return Chosen(sums, np.sort(np.concatenate(lots)), files, output)


def write(blending: Blending, chosen: Chosen, parts: Sequence[Part], executor: Executor) -> None:
    shuffling.deal(
        blending.spills, chosen.files, parts, blending.count, partial(_write_part, chosen), executor
    )


def _spill_shard(blending: Blending, shard: Shard, tick: Tick) -> list[_Entry]:
    def entry_at(mark: Mark) -> _Entry | None:
        key = blending.key(shard, mark)
        return blending.spills.ledger.load_written(key, [blending.spills.folder / key])

    entries, start = finished(shard, entry_at)
    for leg in legs(start, partial(replace(blending.domains, whole=True).read, shard, tick)):
        first = entries[-1][0]["following"] if entries else blending.firsts[shard]
        entries.append(_spill(blending, blending.key(shard, leg.start), leg, first, tick))
    return entries


def _spill(blending: Blending, key: str, leg: Leg[Block], first: int, tick: Tick) -> _Entry:
    """Enters the `sums` of the copies that are sure, the `marginal` ones, and the `shape` of them all."""
    sums, marginal = np.zeros((len(blending.quotas), 3), np.int64), []
    shape: dict[str, Shape] = {}

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal shape, first
        for block in leg:
            for pile, records in _copies(blending, block, first, tick):
                sure = pile["lot"] == _SURE
                np.add.at(sums, pile["owner"][sure], pile["sizes"][sure])
                if not sure.all():
                    marginal.append(pile.take(~sure))
                shape = shapes.merged(shape, blending.output.shape_of(records))
                yield pa.record_batch({"place": pile["place"], "lot": pile["lot"], "record": records})
            first += len(block[1].batch)

    shuffling.spill_shuffled(path := blending.spills.folder / key, batches(), blending.count)
    facts = {"key": key, "shape": shape, "next": leg.next, "following": first}
    arrays = {"sums": sums, **Pile.join(marginal).arrays("marginal.")}
    blending.spills.ledger.put_written(key, [path], facts, **arrays)
    return facts, arrays


def _copies(blending: Blending, block: Block, done: int, tick: Tick) -> Iterator[tuple[Pile, pa.Array]]:
    """Rows that are taken or marginal, once for each copy, with their records. `done` rows came before."""
    known = {name: k for k, name in enumerate(blending.quotas)}
    # The last line is for rows of any other domain.
    table = [
        (q.copies, q.low, q.high, blending.parts[n].start, len(blending.parts[n]))
        for n, q in blending.quotas.items()
    ]
    rules = np.array([*table, (0, 0, 0, 0, 0)])
    (_, rows, names, places), stream = block, ("blend", blending.seed)
    owners = np.array([known.get(name, -1) for name in names], np.int64)[places]
    copies, low, high, first, count = rules[owners].T
    numbers = done + np.arange(len(owners))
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
