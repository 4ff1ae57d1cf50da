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
from dsir.compiled.jit import Floats, Integers
from dsir.corpus import shards
from dsir.corpus.losses import Losses
from dsir.corpus.rows import Rows
from dsir.features.digests import digests
from dsir.features.ngrams import token_counts
from dsir.jobs.domains import NO_DOMAIN, Domains
from dsir.jobs.passes.legs import Mark, finished, head_of, legs
from dsir.jobs.passes.reading import Bounded
from dsir.mixture.lengths import BINS, histograms
from dsir.pile import Lottery, Pile
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.ledger import Facts, Ledger, digest
from dsir.selection.noise import uniform

PIECE_BYTES = 4096

_Entry = tuple[Facts, dict[str, NDArray[Any]]]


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


class Census:
    """Parts add up to the same in any order. The domains share `room` bytes of sample equally."""

    def __init__(self, names: Iterable[str], room: int) -> None:
        self.sizes: dict[str, Size] = {}
        self.lengths: dict[str, Integers] = {}  # each domain's histogram of its rows' tokens
        self.rows, self.losses = 0, Losses()
        self.shard_rows: dict[int, int] = {}  # of a whole pool, by the shard's place in the plan
        self.complete: dict[str, float] = {}  # no piece with a lower lot was passed over
        self._room = room
        self._samples: dict[str, Lottery] = {}
        self.meet(names)

    def meet(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self.sizes and name != NO_DOMAIN]:
            self.sizes |= dict.fromkeys(new, Size())
            self.lengths |= {name: np.zeros((BINS, 2), np.int64) for name in new}
            self._samples |= {name: Lottery(self._room, distinct=True) for name in new}
            for sample in self._samples.values():
                sample.shrink(self._room // len(self._samples))

    @property
    def limits(self) -> dict[str, float]:
        return {name: float(sample.limit) for name, sample in self._samples.items()}

    def count(self, rows: Rows, names: list[str], owners: Integers, limits: Mapping[str, float]) -> None:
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
            arrays |= self._samples[name].drawn().arrays(f"{k}.")
        # One array, of only the bins in use: a domain's number, the bin's, its documents and its tokens.
        lengths = np.array([self.lengths[name] for name in self.complete], np.int64).reshape(-1, BINS, 2)
        used = lengths[:, :, 0] > 0
        arrays["lengths"] = np.hstack([np.argwhere(used), lengths[used]])
        limits = self.limits
        domains = [
            [name, astuple(self.sizes[name]), min(lot, limits[name])] for name, lot in self.complete.items()
        ]
        return {"domains": domains, "rows": self.rows, "losses": self.losses.stored()}, arrays

    def add(self, shard: int, facts: Facts, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.shard_rows[shard] = facts["rows"]
        self.meet(name for name, _, _ in facts["domains"])
        lengths = np.zeros((len(facts["domains"]), BINS, 2), np.int64)
        used = arrays["lengths"]
        lengths[used[:, 0], used[:, 1]] = used[:, 2:]
        for k, (name, size, complete) in enumerate(facts["domains"]):
            self.sizes[name] += Size(*size)
            self.lengths[name] += lengths[k]
            self.complete[name] = min(complete, self.complete.get(name, 1.0))
            self._samples[name].add(Pile.from_arrays(f"{k}.", arrays))
            self._samples[name].drawn()

    def sample(self, name: str) -> Batch:
        """The pieces, by row in a random order. So a cut parts at most one row."""
        pile = self._samples[name].drawn()
        if not len(pile):
            return pile.texts
        return pile.texts.take(np.lexsort(pile["place"].T[::-1]))

    def sample_rows(self, name: str) -> Integers:
        """For each piece of a sample that is not empty, a number that only the pieces of its row have."""
        return np.sort(self._samples[name].drawn()["place"][:, 0])


def take_census(
    domains: Domains, room: int, ledger: Ledger, executor: Executor, label: str = "Counting"
) -> Census:
    domains.refuse_many(domains.names)
    needed: dict[str, float] = {}
    while True:
        total, limits, losses = Census(domains.names, room), dict(needed), []
        plan = [Bounded(shard, limits) for shard in shards.plan(domains.pool.files)]
        for index, part in executor.map(partial(_count_shard, domains, room, ledger, needed), plan, label):
            total.add(index, *part)
            losses.append((index, Losses(**part[0].get("losses", {}))))
            domains.refuse_many(list(total.sizes))
            limits.update(total.limits)
        needed = total.limits
        if all(complete >= needed[name] for name, complete in total.complete.items()):
            break
    total.losses = Losses.of(in_order(losses))
    total.losses.warn(domains.pool.name)
    return total


def _count_shard(
    domains: Domains, room: int, ledger: Ledger, needed: Mapping[str, float], item: Bounded, tick: Tick
) -> _Entry:
    shard, total = item.shard, Census(domains.names, room)
    work = digest("census", domains.identity(shard), room, PIECE_BYTES, BINS)

    def key(mark: Mark) -> str:
        return work if mark == head_of(shard) else digest(work, mark)

    def add(facts: Facts, arrays: dict[str, NDArray[Any]]) -> None:
        total.add(0, facts, arrays)
        total.rows += facts["rows"]
        total.losses.add(Losses(**facts.get("losses", {})))

    def entry_at(mark: Mark) -> tuple[Facts, None] | None:
        entry = ledger.load(key(mark))
        if not entry or any(complete < needed.get(name, 0) for name, _, complete in entry[0]["domains"]):
            return None
        add(*entry)
        return entry[0], None

    for leg in legs(finished(shard, entry_at)[1], partial(domains.read, shard, tick)):
        census, own = Census(domains.names, room), total.limits
        for file, rows, names, owners in leg:
            census.losses.note(file, rows)
            domains.refuse_many(list(dict.fromkeys([*census.sizes, *names])))
            census.count(rows, names, owners, {n: min(own.get(n, 1), item.limits.get(n, 1)) for n in names})
        facts, arrays = census.stored()
        ledger.put(key(leg.start), facts | {"next": leg.next}, **arrays)
        add(facts, arrays)
    return total.stored()


def _pieces(batch: Batch, limits: Floats) -> tuple[Pile, Integers]:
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
    return Pile(text=texts, lot=lots[won], place=places[won]), whose
