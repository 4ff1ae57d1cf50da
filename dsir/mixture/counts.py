"""The one pass over a mixture's pool, which finds each domain's size and a bounded sample of its text.

The sample is made of pieces of rows: see `proxies/pieces.py`.

A shard keeps only the pieces under the key limits that earlier shards have set, so the ledger grows with the
logarithm of the pool. An entry says up to which keys it is complete, since a changed pool may have higher
limits.
"""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.ngrams import token_counts
from dsir.io import shards
from dsir.io.reading import Position, ShardWithLimits, finished_segments, read_segments
from dsir.io.rows import SkippedRecords
from dsir.mixture.domains import NO_DOMAIN, DomainBlock, Domains
from dsir.mixture.weights import LENGTH_BINS, length_histograms
from dsir.proxies.pieces import PIECE_BYTES, pieces_within
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, LedgerEntry
from dsir.sampling import Reservoir, RowSample, lowest_keys
from dsir.simd.jit import Integers

WORD_SAMPLE_BYTES = 8 << 20  # enough to tell which of an example's words are rare in the pool


@dataclass(frozen=True)
class DomainSize:
    documents: int = 0
    tokens: int = 0
    bytes: int = 0  # of the text
    record_bytes: int = 0
    squared_tokens: int = 0  # the sum over the rows
    longest: int = 0  # the tokens of the longest row

    def __add__(self, other: "DomainSize") -> "DomainSize":
        sums = DomainSize(*map(operator.add, astuple(self), astuple(other)))
        return replace(sums, longest=max(self.longest, other.longest))


def sizes_by_domain(
    domains: Integers, domain_count: int, tokens: Integers, text_bytes: Integers, record_bytes: Integers
) -> list[DomainSize]:
    """Return the size of each domain, given each row's domain and sizes."""
    sizes = np.zeros((domain_count, 6), np.int64)  # the fields of DomainSize
    summed = [np.ones_like(tokens), tokens, text_bytes, record_bytes, tokens**2]
    np.add.at(sizes[:, :5], domains, np.stack(summed, 1))
    np.maximum.at(sizes[:, 5], domains, tokens)
    return [DomainSize(*size) for size in sizes.tolist()]


class DomainCounts:
    """The domains' sizes and samples in some part of a pool. Parts add up to the same in any order.

    The domains share `max_bytes` of sample equally.
    """

    def __init__(self, names: Iterable[str], max_bytes: int) -> None:
        self.sizes: dict[str, DomainSize] = {}
        self.lengths: dict[str, Integers] = {}  # each domain's histogram of its rows' tokens
        self.rows = 0
        self.shard_rows: list[int] = []  # for a whole pool, the rows of each shard
        self.skipped = SkippedRecords()
        self.complete_to: dict[str, float] = {}  # no piece with a lower key was left out
        self._max_bytes = max_bytes
        self._samples: dict[str, Reservoir] = {}
        self._add_domains(names)

    @property
    def key_limits(self) -> dict[str, float]:
        """For each domain, the highest key that can still enter its sample."""
        return {name: float(sample.limit) for name, sample in self._samples.items()}

    def count(self, block: DomainBlock, key_limits: Mapping[str, float]) -> None:
        """Add a block's rows to the counts, and its pieces within `key_limits` to the samples."""
        _, rows, names, domains = block
        self._add_domains(names)
        self.rows += len(rows.batch)
        tokens = token_counts(rows.batch)
        sizes = sizes_by_domain(domains, len(names), tokens, rows.batch.sizes, rows.sizes)
        lengths = length_histograms(tokens, domains, len(names))
        limits = np.zeros(len(names))
        for k, name in enumerate(names):
            size = sizes[k]
            if name == NO_DOMAIN:
                self.skipped.count += size.documents
            elif size.documents:
                self.sizes[name] += size
                self.lengths[name] += lengths[k]
                limits[k] = min(key_limits[name], self._samples[name].limit)
                self.complete_to[name] = float(limits[k])
        if self._max_bytes:
            pieces, piece_rows = pieces_within(rows.batch, np.where(tokens, limits[domains], 0), PIECE_BYTES)
            piece_domains = domains[piece_rows]
            for k in np.unique(piece_domains).tolist():
                self._samples[names[k]].add(pieces.take(piece_domains == k))

    def to_entry(self) -> LedgerEntry:
        arrays: dict[str, NDArray[Any]] = {}
        domains = []
        for k, name in enumerate(self.complete_to):
            sample = self._samples[name]
            arrays |= sample.rows().arrays(f"{k}.")
            domains.append(
                [name, astuple(self.sizes[name]), min(self.complete_to[name], float(sample.limit))]
            )
        # One array, of only the bins in use: a domain's number, the bin's, its documents and its tokens.
        lengths = np.array([self.lengths[name] for name in self.complete_to], np.int64)
        lengths = lengths.reshape(-1, LENGTH_BINS, 2)
        used = lengths[:, :, 0] > 0
        arrays["lengths"] = np.hstack([np.argwhere(used), lengths[used]])
        return {"domains": domains, "rows": self.rows, "skipped": self.skipped.stored()}, arrays

    def add_entry(self, metadata: JsonObject, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Add another part of the pool, as `to_entry` gave it."""
        self.rows += metadata["rows"]
        self.skipped.add(SkippedRecords(**metadata["skipped"]))
        self._add_domains(name for name, _, _ in metadata["domains"])
        lengths = np.zeros((len(metadata["domains"]), LENGTH_BINS, 2), np.int64)
        used = arrays["lengths"]
        lengths[used[:, 0], used[:, 1]] = used[:, 2:]
        for k, (name, size, complete_to) in enumerate(metadata["domains"]):
            self.sizes[name] += DomainSize(*size)
            self.lengths[name] += lengths[k]
            self.complete_to[name] = min(complete_to, self.complete_to.get(name, 1.0))
            self._samples[name].add(RowSample.from_arrays(f"{k}.", arrays))
            self._samples[name].rows()  # trims the sample, which lowers its key limit

    def sample(self, name: str) -> Batch:
        """Return a domain's pieces by row, with the rows in a random order, so a cut splits one at most."""
        pieces = self._samples[name].rows()
        if not len(pieces):
            return pieces.texts
        return pieces.texts.take(np.lexsort([pieces["offset"], pieces["row_hash"]]))

    def pieces(self, max_bytes: int) -> RowSample:
        """Return about `max_bytes` of the sample, in equal parts for the domains, with `text` and `key`."""
        parts = []
        for name in sorted(self._samples):
            pieces = self._samples[name].rows()
            if len(pieces):
                share = max_bytes / len(self._samples)
                parts.append(pieces.take(lowest_keys(pieces["key"], pieces.texts.sizes, share)))
        return RowSample.join(parts)

    def sample_row_hashes(self, name: str) -> Integers:
        """Return the hash of the row of each piece of `sample(name)`, which must not be empty."""
        return np.sort(self._samples[name].rows()["row_hash"])

    def _add_domains(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self.sizes and name != NO_DOMAIN]:
            self.sizes |= dict.fromkeys(new, DomainSize())
            self.lengths |= {name: np.zeros((LENGTH_BINS, 2), np.int64) for name in new}
            self._samples |= {name: Reservoir(self._max_bytes, distinct=True) for name in new}
            for sample in self._samples.values():
                sample.shrink(self._max_bytes // len(self._samples))


def count_domains(
    domains: Domains, max_bytes: int, ledger: Ledger, executor: Executor, label: str = "Counting"
) -> DomainCounts:
    """Count the pool's domains, and sample `max_bytes` of their text."""
    domains.refuse_too_many(domains.names)
    needed: dict[str, float] = {}  # the key limits up to which the ledger's entries must be complete
    while True:
        total = DomainCounts(domains.names, max_bytes)
        key_limits = dict(needed)
        tasks = [ShardWithLimits(shard, key_limits) for shard in shards.plan_shards(domains.pool.files)]
        count_shard = partial(_count_shard, domains, max_bytes, ledger, needed)
        by_shard = []
        for index, (metadata, arrays) in executor.map(count_shard, tasks, label):
            total.add_entry(metadata, arrays)
            by_shard.append((index, (metadata["rows"], SkippedRecords(**metadata["skipped"]))))
            domains.refuse_too_many(list(total.sizes))
            key_limits.update(total.key_limits)
        needed = total.key_limits
        if all(complete_to >= needed[name] for name, complete_to in total.complete_to.items()):
            break
    total.shard_rows = [rows for rows, _ in in_order(by_shard)]
    # Line numbers are right only if the shards are added in order.
    total.skipped = SkippedRecords.of(skipped for _, skipped in in_order(by_shard))
    total.skipped.warn(domains.pool.name)
    return total


def _count_shard(
    domains: Domains,
    max_bytes: int,
    ledger: Ledger,
    needed: Mapping[str, float],
    task: ShardWithLimits,
    progress: Progress,
) -> LedgerEntry:
    shard = task.shard
    total = DomainCounts(domains.names, max_bytes)
    shard_key = cache_key("domain counts", domains.shard_key(shard), max_bytes, PIECE_BYTES, LENGTH_BINS)

    def add_cached_segment(start: Position) -> tuple[JsonObject, None] | None:
        entry = ledger.load(cache_key(shard_key, start))
        if not entry or any(limit < needed.get(name, 0) for name, _, limit in entry[0]["domains"]):
            return None
        total.add_entry(*entry)
        return entry[0], None

    _, start = finished_segments(shard, add_cached_segment)
    for segment in read_segments(start, partial(domains.read, shard, progress)):
        counts = DomainCounts(domains.names, max_bytes)
        shard_limits = total.key_limits
        for block in segment:
            counts.skipped.note(block.file, block.rows)
            domains.refuse_too_many(list(dict.fromkeys([*counts.sizes, *block.names])))
            limits = {name: min(shard_limits.get(name, 1), task.limits.get(name, 1)) for name in block.names}
            counts.count(block, limits)
        metadata, arrays = counts.to_entry()
        ledger.put(cache_key(shard_key, segment.start), metadata | {"next": segment.next}, **arrays)
        total.add_entry(metadata, arrays)
    return total.to_entry()
