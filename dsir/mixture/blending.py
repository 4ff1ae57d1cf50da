"""Drawing the rows of a mixture in one pass over the pool.

Every usable row of a domain is taken a whole number of times, and once more if its random key is below a
cut-off. The cut-off lies near the fraction of an epoch that is left. So copies well below that are certain,
and only the marginal ones, whose keys are near it, wait for the end of the pass.

Each copy also gets a shuffle key, whose whole part is the number of its output file. Validation rows
have files of their own, after the others.

Tokens are those of the blend's tokenizer, if it has one.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dsir.errors import DsirError, some_of
from dsir.features.ngrams import token_counts
from dsir.io import schemas, shards, spills
from dsir.io.reading import Position, SegmentReader, finished_segments, read_segments
from dsir.io.shards import Shard
from dsir.io.spills import SpillFolder
from dsir.io.writer import OutputFormat
from dsir.mixture.constraints import refuse_unknown_domains
from dsir.mixture.counts import DomainCounts, DomainSize, count_domains
from dsir.mixture.domains import DomainBlock, Domains
from dsir.mixture.weights import DomainInfo, WeightsFile
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, LedgerEntry
from dsir.sampling import RowSample, is_among, uniform
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

_CERTAIN = -1.0  # the key of a copy that is not marginal
_DOCUMENTS, _TOKENS, _BYTES = range(3)  # the columns of an array of sizes


@dataclass(frozen=True)
class Quota:
    """How much to draw from a domain, and which output files to spread it over."""

    tokens: int
    whole_epochs: int
    low: float  # keys from here to `high` are marginal
    high: float
    first_part: int
    parts: int

    @classmethod
    def of(cls, tokens: int, size: DomainSize, first_part: int, parts: int) -> "Quota":
        whole_epochs, rest = divmod(tokens, size.tokens)
        fraction = rest / size.tokens
        # By Bernstein's inequality, the cut-off is outside this margin less than once in a million times.
        margin = (
            (6 * math.sqrt(fraction * size.squared_tokens) + 30 * size.longest) / size.tokens if rest else 0
        )
        return cls(tokens, whole_epochs, fraction - margin, fraction + margin, first_part, parts)


@dataclass(frozen=True)
class UsableRows:
    """The rows that a blend may draw from, and their tokens. The ledger has an entry for a segment."""

    ledger: Ledger
    firsts: Integers  # the number in the pool of each entry's first row
    keys: list[str]

    @staticmethod
    def arrays(rows: Integers, tokens: Integers) -> dict[str, NDArray[np.uint32]]:
        """Return what an entry stores, given the rising indices of its usable rows, and their tokens."""
        return {"usable": rows.astype(np.uint32), "usable_tokens": tokens.astype(np.uint32)}

    def tokens(self, numbers: Integers) -> Integers:
        """Return each row's tokens, or 0 if it is not usable, given its number in the pool."""
        entries = np.searchsorted(self.firsts, numbers, "right") - 1
        tokens = np.zeros(len(numbers), np.int64)
        for k in np.unique(entries).tolist():
            usable, usable_tokens = self.ledger.arrays(self.keys[k], "usable", "usable_tokens")
            at = np.flatnonzero(entries == k)
            rows = (numbers[at] - self.firsts[k]).astype(np.uint32)
            is_usable = is_among(rows, usable)
            tokens[at[is_usable]] = usable_tokens[np.searchsorted(usable, rows[is_usable])]
        return tokens


@dataclass(frozen=True)
class ValidationRows:
    """The rows that are set aside."""

    sizes: dict[str, DomainSize]  # of the domains that have any
    numbers: Integers  # in the pool, rising
    domains: Integers  # each one's index in `sizes`

    @classmethod
    def none(cls) -> "ValidationRows":
        return cls({}, np.empty(0, np.int64), np.empty(0, np.int64))


@dataclass(frozen=True)
class BlendPlan:
    domains: Domains
    weights: WeightsFile
    quotas: dict[str, Quota]  # of the domains whose weight is above 0
    seed: int
    first_rows: dict[Shard, int]  # the number in the pool of each shard's first row
    usable: UsableRows | None  # None if every row is, and the tokens are dsir's
    validation: ValidationRows
    output: OutputFormat
    spills: SpillFolder

    @property
    def training_parts(self) -> int:
        return max(quota.first_part + quota.parts for quota in self.quotas.values())

    @property
    def parts(self) -> int:
        return self.training_parts + len(self.validation.sizes)

    def segment_key(self, shard: Shard, start: Position) -> str:
        # The run's identity covers all its settings and inputs.
        return cache_key("blend copies", self.spills.run, self.quotas, shard, start)


@dataclass(frozen=True)
class DrawnRows:
    domains: dict[str, DomainInfo]  # how much was drawn of each
    keys: Floats  # sorted: _CERTAIN, and the keys of the marginal copies that are taken
    spill_files: list[AnyPath]
    output: OutputFormat  # with the shape of the records


def count_weighted_domains(
    domains: Domains, weights: WeightsFile, file: str, sample_bytes: int, ledger: Ledger, executor: Executor
) -> DomainCounts:
    """Count and sample the pool, and fail unless it has text for every domain that `file` gives weight to."""
    wanted = [name for name, share in weights.weights.items() if share]
    advice = " Say where the domains are with --domain-field or --domain NAME=PATH."
    if domains.names:  # before the pool is read
        refuse_unknown_domains(file, wanted, domains.names, advice)
    counts = count_domains(domains, sample_bytes, ledger, executor)
    refuse_unknown_domains(file, wanted, sorted(counts.sizes), advice)
    if empty := [name for name in wanted if not counts.sizes[name].tokens]:
        raise DsirError(
            f"{file} gives weight to {some_of(empty)}, where the pool has no text.\n"
            "Check --text-field, or make that weight 0."
        )
    if others := sorted(counts.sizes.keys() - weights.weights.keys()):
        log.warning("Not in %s, and left out: %s.", file, some_of(others))
    return counts


def wanted_tokens(weights: WeightsFile, tokens: int) -> dict[str, int]:
    """Divide `tokens` among the domains whose weight is above 0."""
    return {name: round(share * tokens) for name, share in sorted(weights.weights.items()) if share}


def quotas_of(
    wanted: Mapping[str, int], sizes: Mapping[str, DomainSize], by_domain: bool, part_bytes: int
) -> dict[str, Quota]:
    """Return the quotas, given the `sizes` of the usable rows. They share all files, unless `by_domain`."""
    # The rows and the bytes to expect of each domain.
    expected = {
        name: wanted[name] / sizes[name].tokens * np.array([sizes[name].documents, sizes[name].record_bytes])
        for name in wanted
    }
    total = np.sum(list(expected.values()), axis=0)
    quotas = {}
    first_part = 0
    for name in wanted:
        rows, size = expected[name] if by_domain else total
        parts = spills.shuffled_part_count(rows, size, part_bytes)
        quotas[name] = Quota.of(wanted[name], sizes[name], first_part, parts)
        if by_domain:
            first_part += parts
    return quotas


def first_rows_of(domains: Domains, counts: DomainCounts) -> dict[Shard, int]:
    """Return the pool's shards, each with the number of rows before it."""
    first_rows = accumulate(counts.shard_rows, initial=0)
    return dict(zip(shards.plan_shards(domains.pool.files), first_rows, strict=False))


def draw_rows(plan: BlendPlan, executor: Executor) -> DrawnRows:
    """Spill the certain and the marginal copies to disk, and decide which marginal ones fill each quota."""
    by_shard = in_order(executor.map(partial(_spill_shard, plan), list(plan.first_rows), "Drawing"))
    entries = [entry for segments in by_shard for entry in segments]
    sizes = np.sum([arrays["certain"] for _, arrays in entries], axis=0)
    marginal = RowSample.join(RowSample.from_arrays("marginal.", arrays) for _, arrays in entries)
    keys = [np.array([_CERTAIN])]
    domains = {}
    for k, (name, quota) in enumerate(plan.quotas.items()):
        if len(marginal):
            copies = marginal.take(marginal["domain"] == k)
            missing = quota.tokens - sizes[k, _TOKENS]
            taken = copies.take(fill_quota(copies["key"], copies["sizes"][:, _TOKENS], missing))
            sizes[k] += taken["sizes"].sum(axis=0)
            keys.append(taken["key"])
        documents, tokens, text_bytes = sizes[k].tolist()
        info = plan.weights.domain(name)
        domains[name] = replace(info, documents=documents, tokens=tokens, bytes=text_bytes, paths=[])
    output = replace(
        plan.output, shape=reduce(schemas.merge_shapes, (entry[0]["shape"] for entry in entries), {})
    )
    schemas.warn_of_mixed(output.shape)
    spill_files = [plan.spills.folder / metadata["key"] for metadata, _ in entries]
    return DrawnRows(domains, np.sort(np.concatenate(keys)), spill_files, output)


def fill_quota(keys: Floats, sizes: Integers, quota: int) -> Integers:
    """Take rows in order of key while they fit, then later ones that do, and one more if that is nearer."""
    order = np.argsort(keys, kind="stable")
    order = order[sizes[order] <= quota]
    taken = [np.empty(0, np.int64)]
    while len(order):
        count = np.searchsorted(np.cumsum(sizes[order]), quota, "right")
        taken.append(order[:count])
        quota -= int(sizes[order[:count]].sum())
        order = order[count:][sizes[order[count:]] <= quota]
    rows = np.concatenate(taken)
    left = np.setdiff1d(np.arange(len(keys)), rows)
    if len(left) and sizes[left].min() < 2 * quota:
        return np.append(rows, left[sizes[left].argmin()])
    return rows


def _spill_shard(plan: BlendPlan, shard: Shard, progress: Progress) -> list[LedgerEntry]:
    def entry_at(start: Position) -> LedgerEntry | None:
        key = plan.segment_key(shard, start)
        return plan.spills.ledger.load_written(key, [plan.spills.folder / key])

    entries, start = finished_segments(shard, entry_at)
    read_from = partial(replace(plan.domains, all_columns=True).read, shard, progress)
    for segment in read_segments(start, read_from):
        first_row = entries[-1][0]["next_row"] if entries else plan.first_rows[shard]
        key = plan.segment_key(shard, segment.start)
        entries.append(_spill_segment(plan, key, segment, first_row, progress))
    return entries


def _spill_segment(
    plan: BlendPlan, key: str, segment: SegmentReader[DomainBlock], first_row: int, progress: Progress
) -> LedgerEntry:
    """Spill a segment's copies. The entry has the sizes of the certain ones, and lists the marginal ones."""
    certain = np.zeros((len(plan.quotas), 3), np.int64)
    marginal = []
    metadata: JsonObject = {"key": key, "shape": {}, "next_row": first_row}

    def batches() -> Iterator[pa.RecordBatch]:
        for block in segment:
            for copies, records in _copies(plan, block, metadata["next_row"], progress):
                is_certain = copies["key"] == _CERTAIN
                np.add.at(certain, copies["domain"][is_certain], copies["sizes"][is_certain])
                if not is_certain.all():
                    marginal.append(copies.take(~is_certain))
                metadata["shape"] = schemas.merge_shapes(metadata["shape"], plan.output.shape_of(records))
                yield pa.record_batch(
                    {"shuffle_key": copies["shuffle_key"], "key": copies["key"], "record": records}
                )
            metadata["next_row"] += len(block.rows.batch)

    path = plan.spills.folder / key
    spills.write_shuffled_spill(path, batches(), plan.parts)
    metadata["next"] = segment.next
    arrays = {"certain": certain, **RowSample.join(marginal).arrays("marginal.")}
    plan.spills.ledger.put_written(key, [path], metadata, **arrays)
    return metadata, arrays


def _copies(
    plan: BlendPlan, block: DomainBlock, first_row: int, progress: Progress
) -> Iterator[tuple[RowSample, pa.Array]]:
    """Yield the first copy of a block's rows, then the second, and so on, each time with the records."""
    domains = block.indices_among(list(plan.quotas))
    table = [(q.whole_epochs, q.low, q.high, q.first_part, q.parts) for q in plan.quotas.values()]
    table.append((0, 0, 0, 0, 0))  # for the index -1, of a domain that has no quota
    whole_epochs, low, high, first_part, parts = np.array(table)[domains].T
    row_numbers = first_row + np.arange(len(domains))
    keys = uniform(row_numbers, "blend", plan.seed)
    copy_counts = np.where(keys < high, whole_epochs + 1, whole_epochs)
    yield from _validation_copies(plan, block, row_numbers)
    rows = np.flatnonzero(copy_counts)
    sizes = np.zeros((len(keys), 3), np.int64)
    sizes[:, _DOCUMENTS] = 1
    if plan.usable:
        sizes[rows, _TOKENS] = plan.usable.tokens(row_numbers[rows])
    else:
        sizes[rows, _TOKENS] = token_counts(block.rows.batch.take(rows))
    sizes[:, _BYTES] = block.rows.batch.sizes
    rows = rows[sizes[rows, _TOKENS] > 0]
    for copy in range(int(copy_counts[rows].max(initial=0))):
        rows = rows[copy_counts[rows] > copy]
        shuffle_keys = _shuffle_keys(row_numbers[rows], plan.seed, copy, first_part[rows], parts[rows])
        is_marginal = (copy == whole_epochs[rows]) & (keys[rows] >= low[rows])
        copy_keys = np.where(is_marginal, keys[rows], _CERTAIN)
        copies = RowSample(shuffle_key=shuffle_keys, key=copy_keys, domain=domains[rows], sizes=sizes[rows])
        yield copies, plan.output.column(block.rows.records(rows))
        progress(0)


def _shuffle_keys(
    row_numbers: Integers, seed: int, copy: int, first_part: Integers, parts: Integers | int
) -> Floats:
    """Return a random key for one `copy` of each row, within its `parts` files from `first_part` on."""
    keys = first_part + parts * uniform(row_numbers, "blend", seed, copy)
    # Rounding must not carry a copy over into the next domain's files.
    return np.asarray(np.minimum(keys, np.nextafter(first_part + parts, 0)))


def _validation_copies(
    plan: BlendPlan, block: DomainBlock, row_numbers: Integers
) -> Iterator[tuple[RowSample, pa.Array]]:
    """Yield a block's validation rows as certain copies, which count for no quota."""
    rows = np.flatnonzero(is_among(row_numbers, plan.validation.numbers))
    if len(rows):
        numbers = row_numbers[rows]
        domains = plan.validation.domains[np.searchsorted(plan.validation.numbers, numbers)]
        copies = RowSample(
            shuffle_key=_shuffle_keys(numbers, plan.seed, 0, plan.training_parts + domains, 1),
            key=np.full(len(rows), _CERTAIN),
            domain=np.zeros(len(rows), np.int64),
            sizes=np.zeros((len(rows), 3), np.int64),
        )
        yield copies, plan.output.column(block.rows.records(rows))
