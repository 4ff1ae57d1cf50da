"""Choosing a blend's validation rows: those of each domain with the lowest keys, less leaks and copies.

A key follows from the row's text and the seed. So the rows do not depend on the weights or on --tokens.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.errors import some_of
from dsir.features.hashing import digests
from dsir.features.words import Words
from dsir.filters.base import KEPT
from dsir.filters.copies import NO_OWNER, Sketches, find_copies
from dsir.filters.set_aside import SetAside
from dsir.io.reading import start_of
from dsir.io.shards import Shard
from dsir.logs import Log
from dsir.mixture.blending import ValidationRows, first_rows_of
from dsir.mixture.counts import DomainCounts, sizes_by_domain
from dsir.mixture.domains import DomainBlock, Domains
from dsir.pipeline.blend_checks import BlendCheckJob
from dsir.pipeline.reach import first_reach
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order, run_on_idle_workers
from dsir.runtime.ledger import Ledger
from dsir.sampling import RowSample, uniform
from dsir.simd.jit import Floats, Integers

log = Log(__name__)

_MAX_PARTIAL_RATE = 0.4  # above this a domain is read whole, to be sure that half of it is left
_GROWTH = 4

_Candidates = tuple[RowSample, Sketches]  # each row's `number`, `domain`, `key`, `tokens` and `bytes`


def choose_validation(
    rows_wanted: int,
    names: Sequence[str],
    job: BlendCheckJob,
    domains: Domains,
    counts: DomainCounts,
    ledger: Ledger,
    executor: Executor,
) -> tuple[ValidationRows, SetAside | None]:
    """Choose `rows_wanted` rows of each of the domains `names`, but at most half of a domain's."""
    first_rows = first_rows_of(domains, counts)
    documents = [counts.sizes[name].documents for name in names]
    rates = np.array([first_reach(rows_wanted / count, count, False) for count in documents])
    while True:
        rates = np.where(rates > _MAX_PARTIAL_RATE, 1, rates)
        task = _CandidateTask(job, domains, first_rows, names, rates, ledger)
        by_shard = in_order(executor.map(task.run, list(first_rows), "Setting aside"))
        rows, sketches = _joined([candidates for candidates in by_shard if candidates])
        order = np.lexsort([rows["number"], rows["key"]])
        order = order[find_copies(sketches, np.argsort(order))[order] == NO_OWNER] if len(order) else order
        by_domain = [order[rows["domain"][order] == k] for k in range(len(names))]
        found = np.array(list(map(len, by_domain)))
        is_short = (found < rows_wanted) & (rates < 1)
        if not is_short.any():
            break
        rates = np.where(is_short, _GROWTH * rates, rates)

    taken = np.where(rates < 1, rows_wanted, np.minimum(found // 2, rows_wanted)).tolist()
    if small := [
        f"{name} {count:,}" for name, count in zip(names, taken, strict=True) if count < rows_wanted
    ]:
        log.warning(
            "At most half of a domain is set aside, so some have fewer validation rows: %s.", some_of(small)
        )
    is_chosen = np.zeros(len(rows), bool)
    for indices, count in zip(by_domain, taken, strict=True):
        is_chosen[indices[:count]] = True
    if not is_chosen.any():
        return ValidationRows.none(), None
    rows = rows.take(is_chosen)
    used, indices = np.unique(rows["domain"], return_inverse=True)
    sizes = sizes_by_domain(indices, len(used), rows["tokens"], rows["bytes"], rows["bytes"])
    by_name = {names[k]: size for k, size in zip(used.tolist(), sizes, strict=True)}
    return ValidationRows(by_name, rows["number"], indices), SetAside.of(
        rows["number"], sketches.take(is_chosen)
    )


def _joined(parts: Sequence[_Candidates]) -> _Candidates:
    return RowSample.join(rows for rows, _ in parts), Sketches.join([sketches for _, sketches in parts])


@dataclass(frozen=True)
class _CandidateTask:
    """Finds a shard's rows whose keys are under their domain's rate."""

    job: BlendCheckJob
    domains: Domains
    first_rows: Mapping[Shard, int]
    names: Sequence[str]
    rates: Floats
    ledger: Ledger

    def run(self, shard: Shard, progress: Progress) -> _Candidates | None:
        """Return the candidates in input order, with each text once, or None for a shard without rows."""
        first = self.first_rows[shard]
        key = cache_key("validation", self.domains.shard_key(shard), first, self.job, self.names, self.rates)
        if entry := self.ledger.load(key):
            return RowSample.from_arrays("row.", entry[1]), Sketches.from_arrays(entry[1])
        parts = list(run_on_idle_workers(self._calls(shard, progress)))
        if not parts:
            return None
        rows, sketches = _joined(parts)
        self.ledger.put(key, {}, **rows.arrays("row."), **sketches.arrays())
        return rows, sketches

    def _calls(self, shard: Shard, progress: Progress) -> Iterator[Callable[[], _Candidates]]:
        first = self.first_rows[shard]
        seen: set[tuple[int, float]] = set()
        for item in self.domains.read(shard, progress, start_of(shard)):
            block = item.block
            domains = block.indices_among(self.names)
            keys = uniform(digests(block.rows.batch)[:, 0], "blend validation", self.job.seed)
            at = []
            for row in np.flatnonzero(keys < np.append(self.rates, 0)[domains]).tolist():
                if (domains[row], keys[row]) not in seen:
                    seen.add((domains[row], keys[row]))
                    at.append(row)
            rows = RowSample(number=first + np.arange(len(keys)), domain=domains, key=keys)
            yield partial(self._checked, block, rows, np.array(at, np.int64))
            first += len(keys)

    def _checked(self, block: DomainBlock, rows: RowSample, at: Integers) -> _Candidates:
        texts = block.rows.batch.take(at)
        words = Words.of(texts)
        rows = RowSample(**rows.take(at).columns, tokens=self.job.count_tokens(texts), bytes=texts.sizes)
        is_usable = (rows["tokens"] > 0) & (self.job.contamination.drop_reasons(texts, words) == KEPT)
        return rows.take(is_usable), Sketches.of(texts, words).take(is_usable)
