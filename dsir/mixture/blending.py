"""Drawing a mixture's rows, each copy with a random place, and writing them in that order.

Which of a domain's rows make up an amount of tokens, decided in one pass.

Every row is taken a whole number of times, and once more if its lot is low enough. The cut-off lies near the
fraction of an epoch that is left. So rows well below that are taken at once, and only those near it wait.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dsir.features.ngrams import token_counts
from dsir.io import schemas, spills
from dsir.io.reading import Position, SegmentReader, finished_segments, read_segments
from dsir.io.schemas import Shape
from dsir.io.shards import Shard
from dsir.io.spills import Batches, Part, SpillFolder
from dsir.io.writer import OutputFormat
from dsir.mixture.domains import Block, Domains
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, digest
from dsir.sampling import RowSample, uniform
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath


@dataclass(frozen=True)
class Quota:
    tokens: int
    copies: int
    low: float  # lots from here to `high` are marginal
    high: float

    @classmethod
    def of(cls, tokens: int, available: int, squares: int, longest: int) -> "Quota":
        """For a domain whose rows' lengths have this sum, sum of squares and maximum."""
        copies, rest = divmod(tokens, available)
        # By Bernstein's inequality, the cut-off is outside this less than once in a million times.
        margin = (6 * math.sqrt(rest / available * squares) + 30 * longest) / available if rest else 0
        return cls(tokens, copies, rest / available - margin, rest / available + margin)


def fill(lots: Floats, sizes: Integers, room: int) -> Integers:
    """Rows in order of lot while they fit, then later ones that do, and one more if that comes nearer."""
    order = np.argsort(lots, kind="stable")
    taken = []
    while len(order := order[sizes[order] <= room]):
        count = np.searchsorted(np.cumsum(sizes[order]), room, "right")
        taken.append(order[:count])
        order, room = order[count:], room - int(sizes[taken[-1]].sum())
    rows = np.concatenate([np.empty(0, np.int64), *taken])
    left = np.setdiff1d(np.arange(len(lots)), rows)
    if len(left) and sizes[shortest := left[sizes[left].argmin()]] < 2 * room:
        return np.append(rows, shortest)
    return rows


_SURE = -1.0  # the lot of a copy that is not marginal

_Entry = tuple[JsonObject, dict[str, NDArray[Any]]]


@dataclass(frozen=True)
class Blending:
    seed: int
    domains: Domains
    quotas: dict[str, Quota]
    parts: dict[str, range]  # the output files that each domain's rows are spread over
    firsts: dict[Shard, int]  # the pool's shards, and the number of each one's first row
    output: OutputFormat
    spills: SpillFolder

    @property
    def count(self) -> int:
        """Of all the parts."""
        return max(its.stop for its in self.parts.values())

    def key(self, shard: Shard, mark: Position) -> str:
        return digest("copies", self.spills.run, shard.identity, repr(self.parts), mark)


@dataclass(frozen=True)
class Chosen:
    sums: Integers  # for each domain: documents, tokens, bytes
    lots: Floats  # of the marginal copies that are taken, and _SURE
    files: list[AnyPath]
    output: OutputFormat


def choose(blending: Blending, executor: Executor) -> Chosen:
    each = in_order(executor.map(partial(_spill_shard, blending), list(blending.firsts), "Drawing"))
    found = [entry for entries in each for entry in entries]
    sums = np.sum([arrays["sums"] for _, arrays in found], axis=0)
    marginal, lots = (
        RowSample.join(RowSample.from_arrays("marginal.", arrays) for _, arrays in found),
        [np.array([_SURE])],
    )
    for k, quota in enumerate(blending.quotas.values() if len(marginal) else ()):
        its = marginal.take(marginal["owner"] == k)
        taken = its.take(fill(its["key"], its["sizes"][:, 1], quota.tokens - sums[k, 1]))
        sums[k] += taken["sizes"].sum(axis=0)
        lots.append(taken["key"])
    output = replace(
        blending.output, shape=reduce(schemas.merged, (facts["shape"] for facts, _ in found), {})
    )
    schemas.warn_of_mixed(output.shape)
    files = [blending.spills.folder / facts["key"] for facts, _ in found]
    return Chosen(sums, np.sort(np.concatenate(lots)), files, output)


def write(blending: Blending, chosen: Chosen, parts: Sequence[Part], executor: Executor) -> None:
    spills.write_shuffled_parts(
        blending.spills, chosen.files, parts, blending.count, partial(_write_part, chosen), executor
    )


def _spill_shard(blending: Blending, shard: Shard, progress: Progress) -> list[_Entry]:
    def entry_at(mark: Position) -> _Entry | None:
        key = blending.key(shard, mark)
        return blending.spills.ledger.load_written(key, [blending.spills.folder / key])

    entries, start = finished_segments(shard, entry_at)
    for leg in read_segments(start, partial(replace(blending.domains, whole=True).read, shard, progress)):
        first = entries[-1][0]["following"] if entries else blending.firsts[shard]
        entries.append(_spill(blending, blending.key(shard, leg.start), leg, first, progress))
    return entries


def _spill(blending: Blending, key: str, leg: SegmentReader[Block], first: int, progress: Progress) -> _Entry:
    """Enters the `sums` of the copies that are sure, the `marginal` ones, and the `shape` of them all."""
    sums, marginal = np.zeros((len(blending.quotas), 3), np.int64), []
    shape: dict[str, Shape] = {}

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal shape, first
        for block in leg:
            for pile, records in _copies(blending, block, first, progress):
                sure = pile["key"] == _SURE
                np.add.at(sums, pile["owner"][sure], pile["sizes"][sure])
                if not sure.all():
                    marginal.append(pile.take(~sure))
                shape = schemas.merged(shape, blending.output.shape_of(records))
                yield pa.record_batch(
                    {"shuffle_key": pile["shuffle_key"], "key": pile["key"], "record": records}
                )
            first += len(block[1].batch)

    spills.write_shuffled_spill(path := blending.spills.folder / key, batches(), blending.count)
    facts = {"key": key, "shape": shape, "next": leg.next, "following": first}
    arrays = {"sums": sums, **RowSample.join(marginal).arrays("marginal.")}
    blending.spills.ledger.put_written(key, [path], facts, **arrays)
    return facts, arrays


def _copies(
    blending: Blending, block: Block, done: int, progress: Progress
) -> Iterator[tuple[RowSample, pa.Array]]:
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
        pile = RowSample(shuffle_key=place, key=lot, owner=owners[at], sizes=sizes[at])
        yield pile, blending.output.column(rows.records(at))
        progress(0)


def _write_part(chosen: Chosen, part: Part, batches: Batches) -> None:
    with atomic_write(part.paths[0]) as file, chosen.output.writing(file) as write:
        for batch in batches:
            lots = batch["key"].to_numpy()
            taken = chosen.lots[np.searchsorted(chosen.lots, lots) % len(chosen.lots)] == lots
            write(batch["record"].filter(taken))
