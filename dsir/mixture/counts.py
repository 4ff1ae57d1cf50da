"""The one whole pass of a mixture: each domain's size, and a bounded sample of its text.

The sample is of pieces of rows, so that a few books cannot fill it: those with the lowest lots, which depend
on the text alone. A shard keeps only pieces under the limits that earlier shards have set, so the ledger
grows with the logarithm of the pool. Its entry says up to which lots it is complete, since a changed pool
may have higher limits.
"""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.features.ngrams import token_counts
from dsir.io import shards
from dsir.io.reading import Position, ShardWithLimits, finished_segments, read_segments, start_of
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.mixture.domains import NO_DOMAIN, Domains
from dsir.mixture.weights import BINS, histograms
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.sampling import Reservoir, RowSample, uniform
from dsir.simd.jit import Floats, Integers

PIECE_BYTES = 4096

_Entry = tuple[JsonObject, dict[str, NDArray[Any]]]


@dataclass(frozen=True)
class Size:
    documents: int = 0
    tokens: int = 0
    bytes: int = 0
    line_bytes: int = 0
    squares: int = 0  # of the rows' tokens, summed
    longest: int = 0

    def __add__(self, other: "Size") -> "Size":
        sums = Size(*map(operator.add, astuple(self), astuple(other)))
        return replace(sums, longest=max(self.longest, other.longest))


class DomainCounts:
    """Parts add up to the same in any order. The domains share `room` bytes of sample equally."""

    def __init__(self, names: Iterable[str], room: int) -> None:
        self.sizes: dict[str, Size] = {}
        self.lengths: dict[str, Integers] = {}  # each domain's histogram of its rows' tokens
        self.rows, self.losses = 0, SkippedRecords()
        self.shard_rows: dict[int, int] = {}  # of a whole pool, by the shard's place in the plan
        self.complete: dict[str, float] = {}  # no piece with a lower lot was passed over
        self._room = room
        self._samples: dict[str, Reservoir] = {}
        self.meet(names)

    def meet(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self.sizes and name != NO_DOMAIN]:
            self.sizes |= dict.fromkeys(new, Size())
            self.lengths |= {name: np.zeros((BINS, 2), np.int64) for name in new}
            self._samples |= {name: Reservoir(self._room, distinct=True) for name in new}
            for sample in self._samples.values():
                sample.shrink(self._room // len(self._samples))

    @property
    def limits(self) -> dict[str, float]:
        return {name: float(sample.limit) for name, sample in self._samples.items()}

    def count(self, rows: RowBlock, names: list[str], owners: Integers, limits: Mapping[str, float]) -> None:
        self.meet(names)
        self.rows += len(rows.batch)
        tokens = token_counts(rows.batch)
        sums = np.zeros((len(names), 6), np.int64)
        np.add.at(
            sums[:, :5],
            owners,
            np.stack([np.ones_like(tokens), tokens, rows.batch.sizes, rows.sizes, tokens**2], 1),
        )
        np.maximum.at(sums[:, 5], owners, tokens)
        lengths = histograms(tokens, owners, len(names))
        bars = np.zeros(len(names))
        for k, (name, its) in enumerate(zip(names, sums.tolist(), strict=True)):
            if name == NO_DOMAIN:
                self.losses.count += its[0]
            elif its[0]:
                self.sizes[name] += Size(*its)
                self.lengths[name] += lengths[k]
                bars[k] = min(limits.get(name, 1.0), self._samples[name].limit)
                self.complete[name] = float(bars[k])
        if self._room:
            pieces, whose = _pieces(rows.batch, bars[owners] * (tokens > 0))
            for k in np.unique(owners[whose]).tolist():
                self._samples[names[k]].add(pieces.take(owners[whose] == k))

    def stored(self) -> _Entry:
        arrays: dict[str, NDArray[Any]] = {}
        for k, name in enumerate(self.complete):
            arrays |= self._samples[name].rows().arrays(f"{k}.")
        # One array, of only the bins in use: a domain's number, the bin's, its documents and its tokens.
        lengths = np.array([self.lengths[name] for name in self.complete], np.int64).reshape(-1, BINS, 2)
        used = lengths[:, :, 0] > 0
        arrays["lengths"] = np.hstack([np.argwhere(used), lengths[used]])
        limits = self.limits
        domains = [
            [name, astuple(self.sizes[name]), min(lot, limits[name])] for name, lot in self.complete.items()
        ]
        return {"domains": domains, "rows": self.rows, "losses": self.losses.stored()}, arrays

    def add(self, shard: int, facts: JsonObject, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.shard_rows[shard] = facts["rows"]
        self.meet(name for name, _, _ in facts["domains"])
        lengths = np.zeros((len(facts["domains"]), BINS, 2), np.int64)
        used = arrays["lengths"]
        lengths[used[:, 0], used[:, 1]] = used[:, 2:]
        for k, (name, size, complete) in enumerate(facts["domains"]):
            self.sizes[name] += Size(*size)
            self.lengths[name] += lengths[k]
            self.complete[name] = min(complete, self.complete.get(name, 1.0))
            self._samples[name].add(RowSample.from_arrays(f"{k}.", arrays))
            self._samples[name].rows()

    def sample(self, name: str) -> Batch:
        """The pieces, by row in a random order. So a cut parts at most one row."""
        pile = self._samples[name].rows()
        if not len(pile):
            return pile.texts
        return pile.texts.take(np.lexsort(pile["place"].T[::-1]))

    def sample_rows(self, name: str) -> Integers:
        """For each piece of a sample that is not empty, a number that only the pieces of its row have."""
        return np.sort(self._samples[name].rows()["place"][:, 0])


def count_domains(
    domains: Domains, room: int, ledger: Ledger, executor: Executor, label: str = "Counting"
) -> DomainCounts:
    domains.refuse_many(domains.names)
    needed: dict[str, float] = {}
    while True:
        total, limits, losses = DomainCounts(domains.names, room), dict(needed), []
        plan = [ShardWithLimits(shard, limits) for shard in shards.plan_shards(domains.pool.files)]
        for index, part in executor.map(partial(_count_shard, domains, room, ledger, needed), plan, label):
            total.add(index, *part)
            losses.append((index, SkippedRecords(**part[0].get("losses", {}))))
            domains.refuse_many(list(total.sizes))
            limits.update(total.limits)
        needed = total.limits
        if all(complete >= needed[name] for name, complete in total.complete.items()):
            break
    total.losses = SkippedRecords.of(in_order(losses))
    total.losses.warn(domains.pool.name)
    return total


def _count_shard(
    domains: Domains,
    room: int,
    ledger: Ledger,
    needed: Mapping[str, float],
    item: ShardWithLimits,
    progress: Progress,
) -> _Entry:
    shard, total = item.shard, DomainCounts(domains.names, room)
    work = digest("census", domains.identity(shard), room, PIECE_BYTES, BINS)

    def key(mark: Position) -> str:
        return work if mark == start_of(shard) else digest(work, mark)

    def add(facts: JsonObject, arrays: dict[str, NDArray[Any]]) -> None:
        total.add(0, facts, arrays)
        total.rows += facts["rows"]
        total.losses.add(SkippedRecords(**facts.get("losses", {})))

    def entry_at(mark: Position) -> tuple[JsonObject, None] | None:
        entry = ledger.load(key(mark))
        if not entry or any(complete < needed.get(name, 0) for name, _, complete in entry[0]["domains"]):
            return None
        add(*entry)
        return entry[0], None

    for leg in read_segments(finished_segments(shard, entry_at)[1], partial(domains.read, shard, progress)):
        census, own = DomainCounts(domains.names, room), total.limits
        for file, rows, names, owners in leg:
            census.losses.note(file, rows)
            domains.refuse_many(list(dict.fromkeys([*census.sizes, *names])))
            census.count(rows, names, owners, {n: min(own.get(n, 1), item.limits.get(n, 1)) for n in names})
        facts, arrays = census.stored()
        ledger.put(key(leg.start), facts | {"next": leg.next}, **arrays)
        add(facts, arrays)
    return total.stored()


def _pieces(batch: Batch, limits: Floats) -> tuple[RowSample, Integers]:
    """The pieces whose lots are within their row's limit, and those rows."""
    counts = -(-batch.sizes // PIECE_BYTES)
    whose = np.repeat(np.arange(len(batch)), counts)
    offsets = (np.arange(len(whose)) - np.searchsorted(whose, whose)) * PIECE_BYTES
    places = np.stack([digests(batch)[whose, 0], offsets], axis=1)
    lots = uniform(places.sum(axis=1), "census")
    won = lots <= limits[whose]
    whose, offsets, ends = whose[won], offsets[won], batch.offsets[whose[won] + 1]
    cuts = np.minimum(batch.offsets[whose] + offsets + [[0], [PIECE_BYTES]], ends)
    for _ in range(3):  # back to the start of a character
        cuts -= (cuts < ends) & (batch.data[cuts] >> 6 == 0b10)
    texts = Batch.gather(batch.data, cuts[0], cuts[1] - cuts[0])
    return RowSample(text=texts, key=lots[won], place=places[won]), whose
