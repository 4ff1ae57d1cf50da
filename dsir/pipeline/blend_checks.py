"""Checking the rows that a blend could write for leaks and copies.

Each row has a random key, and the *candidates* are the rows whose keys are under their domain's *rate*. One
pass searches the candidates for the examples and stores their sketches, and `dedupe.py` finds the copies. If
too few candidates are left of some domain, its rate is raised and the checks start again.

The same pass counts the candidates' tokens, and drops the near-copies of validation rows. The blend then
draws from the candidates that are left, with other keys.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError, some_of
from dsir.features.hashing import digests
from dsir.features.ngrams import token_counts
from dsir.features.words import Words
from dsir.filters.contamination import CONTAMINATED, EXCLUDED, Contamination, matching_words
from dsir.filters.copies import NO_OWNER, Ranking, Sketches
from dsir.filters.set_aside import SetAside
from dsir.io.reading import Position, SegmentBlock, SegmentReader, finished_segments, read_segments
from dsir.io.shards import Shard
from dsir.mixture.blending import UsableRows, first_rows_of
from dsir.mixture.counts import DomainCounts, DomainSize, sizes_by_domain
from dsir.mixture.domains import DomainBlock, Domains
from dsir.pipeline.dedupe import find_duplicates
from dsir.pipeline.findings import LEAK_COLUMNS, load_leaks
from dsir.pipeline.reach import first_reach, growth
from dsir.pipeline.sketch_blocks import BlockCopies, SketchBlock, SketchWriter, remove_entries
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order, run_on_idle_workers
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.sampling import RowSample, is_among, uniform
from dsir.simd.jit import Floats, Integers
from dsir.tokens.tokenizer import Tokenizer

_CAUSES_AND_FIXES = {
    EXCLUDED: ("matches --exclude", "change --exclude"),
    CONTAMINATED: ("contains an example of the weights' target", "add --no-decontaminate"),
    "duplicate": (
        "is a copy of another domain's text or of a validation row",
        "add --no-dedupe, or lower any --validation",
    ),
}
_CANDIDATE_COLUMNS = ("pool_row", "domain", "tokens", "bytes", "record_bytes", "passes_second_draw")


@dataclass(frozen=True)
class BlendCheckJob:
    """All that a blend's checks depend on, besides the pool and the quotas."""

    contamination: Contamination
    dedupe: bool
    seed: int
    tokenizer: Tokenizer | None
    set_aside: SetAside | None

    def count_tokens(self, texts: Batch) -> Integers:
        """Return each text's tokens. One that has only white space has none, under any tokenizer."""
        tokens = token_counts(texts)
        return np.where(tokens > 0, self.tokenizer.count(texts), 0) if self.tokenizer else tokens


@dataclass(frozen=True)
class CheckedSegment:
    """Consecutive rows of the pool, and the ledger entries that say what was found among them."""

    first: int  # the number in the pool of its first row
    size: int  # in rows
    key: str  # of the entry that `UsableRows` reads, which also has the leaks
    leaks: dict[str, int]  # how many, by drop reason
    copies_keys: list[str]  # each of a `BlockCopies`, whose `original_rows` are numbers in the pool

    @property
    def name(self) -> str:
        return f"the checks from row {self.first:,} of the pool"


@dataclass(frozen=True)
class CheckedDomain:
    """What the checks left of one domain."""

    rate: float
    usable: DomainSize  # of the candidates that the blend may draw from
    dropped: DomainSize  # of those that are leaks or copies

    def tokens_left(self, whole: float) -> float:
        """Return how many of the domain's `whole` tokens are usable: an estimate, below a rate of 1."""
        if self.rate == 1:
            return self.usable.tokens
        return max(min(self.usable.tokens / self.rate, whole - self.dropped.tokens), self.usable.tokens)


@dataclass(frozen=True)
class CheckedRows:
    """The result of a round of checks."""

    domains: dict[str, CheckedDomain]
    segments: list[CheckedSegment]
    file_firsts: dict[str, int]  # by path, the number in the pool of each file's first row

    @property
    def dropped_by_reason(self) -> dict[str, int]:
        """How many rows are dropped, by the stored name of each reason."""
        leaks = {
            reason: sum(segment.leaks.get(reason, 0) for segment in self.segments)
            for reason in (EXCLUDED, CONTAMINATED)
        }
        dropped = sum(domain.dropped.documents for domain in self.domains.values())
        return leaks | {"duplicate": dropped - sum(leaks.values())}

    def usable_rows(self, ledger: Ledger) -> UsableRows:
        """Return the rows that the blend may draw from, given the ledger that the checks wrote to."""
        firsts = np.array([segment.first for segment in self.segments])
        return UsableRows(ledger, firsts, [segment.key for segment in self.segments])

    def stored(self) -> JsonObject:
        domains = {name: astuple(domain) for name, domain in self.domains.items()}
        return {"domains": domains, "segments": list(map(astuple, self.segments)), "files": self.file_firsts}

    @classmethod
    def from_stored(cls, stored: JsonObject) -> "CheckedRows":
        domains = {
            name: CheckedDomain(rate, DomainSize(*usable), DomainSize(*dropped))
            for name, (rate, usable, dropped) in stored["domains"].items()
        }
        return cls(domains, [CheckedSegment(*segment) for segment in stored["segments"]], stored["files"])


def check_rows(
    job: BlendCheckJob,
    domains: Domains,
    counts: DomainCounts,
    wanted: Mapping[str, int],
    available: Mapping[str, float],
    ledger: Ledger,
    executor: Executor,
) -> CheckedRows:
    """Check each domain's rows until more than its `wanted` tokens are left, or all have been checked.

    `available` has about how many tokens each domain has.
    """
    first_rows = first_rows_of(domains, counts)
    pool_key = cache_key([domains.shard_key(shard) for shard in first_rows], job)
    # The domain with the most epochs comes first, and keeps a text that others have too.
    names = sorted(wanted, key=lambda name: (-wanted[name] / available[name], name))
    sizes = [counts.sizes[name] for name in names]
    quotas = np.array([wanted[name] for name in names])
    shares = quotas / [available[name] for name in names]
    rates = np.minimum(
        [first_reach(share, size.documents, job.dedupe) for share, size in zip(shares, sizes, strict=True)], 1
    )
    ranking = _DomainRanking(counts.rows, len(names).bit_length())
    while True:
        key = cache_key("blend checks", pool_key, names, rates)
        checks = _CheckRound(job, domains, first_rows, names, rates, ranking, ledger, key)
        checked = _check_once(checks, executor)
        left = np.array([checked.domains[name].usable.tokens for name in names])
        is_short = (left <= quotas) & (rates < 1)
        if not is_short.any():
            _refuse_emptied_domains(checked)
            return checked
        rates = np.where(is_short, np.minimum(rates * growth(quotas, left), 1), rates)


def _refuse_emptied_domains(checked: CheckedRows) -> None:
    names = sorted(name for name, domain in checked.domains.items() if not domain.usable.tokens)
    if not names:
        return
    reasons = [reason for reason, count in checked.dropped_by_reason.items() if count]
    causes = " or ".join(_CAUSES_AND_FIXES[reason][0] for reason in reasons)
    fixes = ", or ".join(_CAUSES_AND_FIXES[reason][1] for reason in reasons)
    raise DsirError(
        f"Nothing is left of {some_of(names)}: every row {causes}.\nMake that weight 0, or {fixes}."
    )


def _check_once(checks: "_CheckRound", executor: Executor) -> CheckedRows:
    """Run a round of checks, unless the ledger has its result."""
    ledger = checks.ledger
    if entry := ledger.get(checks.key):
        checked = CheckedRows.from_stored(entry[0])
        if all(
            in_order(executor.map(checks.is_stored, checked.segments, "Checking", brief=True, unit="row"))
        ):
            return checked

    by_shard = in_order(executor.map(checks.check_shard, list(checks.first_rows), "Checking"))
    entries = [metadata for shard in by_shard for metadata in shard]
    blocks = [SketchBlock(*block) for metadata in entries for block in metadata["blocks"]]
    copies_keys = find_duplicates(blocks, checks.ranking, ledger, checks.key, executor)
    segments = [_segment_of(metadata, copies_keys) for metadata in entries if metadata["rows"]]
    usable = dict.fromkeys(checks.names, DomainSize())
    dropped = dict.fromkeys(checks.names, DomainSize())
    for _, sizes in executor.map(checks.mark_usable, segments, "Counting", brief=True, unit="row"):
        for name, (segment_usable, segment_dropped) in zip(checks.names, sizes, strict=True):
            usable[name] += segment_usable
            dropped[name] += segment_dropped
    rates = zip(checks.names, checks.rates.tolist(), strict=True)
    domains = {name: CheckedDomain(rate, usable[name], dropped[name]) for name, rate in rates}
    # A file may lie in several segments, of which the first counts.
    file_firsts = {path: first for metadata in reversed(entries) for path, first in metadata["files"].items()}
    checked = CheckedRows(domains, segments, file_firsts)
    ledger.put(checks.key, checked.stored())
    candidates_keys = [_candidates_key(metadata["key"]) for metadata in entries]
    remove_entries([*candidates_keys, *(block.key for block in blocks)], ledger, executor)
    return checked


def _segment_of(metadata: JsonObject, copies_keys: Mapping[str, str]) -> CheckedSegment:
    """Return a segment, given what `check_shard` and `find_duplicates` returned."""
    block_keys = [SketchBlock(*block).key for block in metadata["blocks"]]
    keys = [copies_keys[key] for key in block_keys if key in copies_keys]
    keys += [metadata["validation_copies"]] if metadata["validation_copies"] else []
    return CheckedSegment(metadata["first"], metadata["rows"], metadata["key"], metadata["leaks"], keys)


def _candidates_key(segment_key: str) -> str:
    """Return the key of the entry that has a segment's candidates and leaks until the round ends."""
    return cache_key("candidates", segment_key)


@dataclass(frozen=True)
class _DomainRanking(Ranking):
    """Ranks rows by their domain, and then by their key."""

    domain_bits: int

    def orders(self, domains: Integers, keys: Floats) -> NDArray[np.uint64]:
        """Return the rows' orders, given their domains' numbers and keys between 0 and 1."""
        shift = 64 - self.domain_bits
        orders: NDArray[np.uint64] = domains.astype(np.uint64) << np.uint64(shift)
        return orders | (keys * 2.0**shift).astype(np.uint64)

    def have_equal_orders(self, ranks: Integers, others: Integers) -> NDArray[np.bool_]:
        """Rows of different domains count as equal, since it is not the lower key that wins between them."""
        domains_differ: NDArray[np.bool_] = (ranks ^ others) >> (63 - self.domain_bits) != 0
        return domains_differ | super().have_equal_orders(ranks, others)


class _BlockResult(NamedTuple):
    candidates: RowSample
    leaks: RowSample
    validation_copies: RowSample  # each with its `number`, and that of its `original`
    sketches: Sketches | None
    sketched: RowSample  # the columns that `SketchWriter.add` takes


@dataclass(frozen=True)
class _CheckRound:
    """The checks at one set of rates. The public methods run on workers."""

    job: BlendCheckJob
    domains: Domains
    first_rows: Mapping[Shard, int]
    names: Sequence[str]  # of the domains that have a quota; a domain's number is its index here
    rates: Floats
    ranking: _DomainRanking
    ledger: Ledger
    key: str

    def check_shard(self, shard: Shard, progress: Progress) -> list[JsonObject]:
        """Store the candidates, leaks and sketches of each segment. Returns the entries' metadata."""

        def entry_at(start: Position) -> tuple[JsonObject, None] | None:
            entry = self.ledger.load(_candidates_key(cache_key(self.key, shard, start)))
            if entry is None:
                return None
            keys = [entry[0]["validation_copies"], *(SketchBlock(*block).key for block in entry[0]["blocks"])]
            return (entry[0], None) if self.ledger.has_all(*keys) else None

        def read_from(start: Position) -> Iterator[SegmentBlock[DomainBlock]]:
            for item in self.domains.read(shard, progress, start):
                yield item._replace(rows=len(item.block.domains))  # which bounds a segment's candidates

        entries, start = finished_segments(shard, entry_at)
        segments = [metadata for metadata, _ in entries]
        for segment in read_segments(start, read_from):
            first = self.first_rows[shard] + sum(metadata["rows"] for metadata in segments)
            segments.append(self._check_segment(cache_key(self.key, shard, segment.start), segment, first))
        return segments

    def mark_usable(self, segment: CheckedSegment, _: Progress) -> list[tuple[DomainSize, DomainSize]]:
        """Store which of a segment's rows are usable. Returns each domain's usable and dropped sizes."""
        arrays = self.ledger.arrays(_candidates_key(segment.key), *_CANDIDATE_COLUMNS)
        candidates = RowSample(**dict(zip(_CANDIDATE_COLUMNS, arrays, strict=True)))
        leaks = load_leaks(self.ledger, _candidates_key(segment.key)) if segment.leaks else RowSample()
        is_dropped = np.zeros(segment.size, bool)
        has_versions = np.zeros(segment.size, bool)
        if len(leaks):
            is_dropped[leaks["number"] - segment.first] = True
        for key in segment.copies_keys:
            found = BlockCopies.load(self.ledger, key)
            is_dropped[found.numbers - segment.first] = True
            has_versions[found.with_versions - segment.first] = True
        rows = candidates["pool_row"] - segment.first
        # A text with several versions has had several keys, so it draws once more to stay a candidate.
        is_usable = ~is_dropped[rows] & (candidates["passes_second_draw"] | ~has_versions[rows])
        usable_arrays = UsableRows.arrays(rows[is_usable], candidates["tokens"][is_usable])
        self.ledger.put(segment.key, {}, **usable_arrays, **leaks.arrays(""))
        usable = self._sizes(candidates.take(is_usable))
        dropped = self._sizes(candidates.take(is_dropped[rows]))
        return list(zip(usable, dropped, strict=True))

    def is_stored(self, segment: CheckedSegment, _: Progress) -> bool:
        """Return whether the ledger still has all of a segment's results."""
        return self.ledger.has_all(segment.key, *segment.copies_keys)

    def _sizes(self, rows: RowSample) -> list[DomainSize]:
        return sizes_by_domain(
            rows["domain"], len(self.names), rows["tokens"], rows["bytes"], rows["record_bytes"]
        )

    def _check_segment(self, key: str, segment: SegmentReader[DomainBlock], first: int) -> JsonObject:
        metadata: JsonObject = {"key": key, "first": first, "rows": 0, "files": {}}

        def calls() -> Iterator[Callable[[], _BlockResult]]:
            for block in segment:
                if len(block.domains):
                    metadata["files"].setdefault(block.file.path, first + metadata["rows"])
                    yield partial(self._check_block, block, first + metadata["rows"])
                    metadata["rows"] += len(block.domains)

        writer = SketchWriter(self.ledger, key, self.ranking)
        candidates = []
        leaks = []
        validation_copies = []
        for result in run_on_idle_workers(calls()):
            candidates.append(result.candidates)
            leaks.append(result.leaks)
            validation_copies.append(result.validation_copies)
            if result.sketches is not None:
                writer.add(result.sketches, result.sketched)
        all_leaks = RowSample.join(leaks)
        indexes = all_leaks["index"].tolist() if len(all_leaks) else []
        by_reason = Counter(map(self.job.contamination.reason, indexes))
        metadata |= {"next": segment.next, "blocks": writer.finish(), "leaks": dict(by_reason)}
        metadata["validation_copies"] = self._store_copies(key, RowSample.join(validation_copies))
        arrays = RowSample.join(candidates).arrays("") | all_leaks.arrays("")
        self.ledger.put(_candidates_key(key), metadata, **arrays)
        return metadata

    def _store_copies(self, segment_key: str, copies: RowSample) -> str | None:
        """Store a segment's copies of validation rows as the search would. Returns their key, if any."""
        if not len(copies):
            return None
        key = cache_key("validation copies", segment_key)
        found = BlockCopies.load(self.ledger, None)._replace(
            numbers=copies["number"],
            original_files=np.zeros(len(copies), np.int64),
            original_rows=copies["original"],
        )
        self.ledger.put(key, {}, **found._asdict())
        return key

    def _check_block(self, block: DomainBlock, first: int) -> _BlockResult:
        candidates, texts, orders = self._candidates(block, first)
        words = Words.of(texts)
        leaks = self.job.contamination.check(texts, words)
        is_clean = np.ones(len(texts), bool)
        is_clean[leaks["text_index"]] = False
        if len(leaks):
            leaks.columns["words"] = matching_words(texts, leaks)
            leaks.columns["number"] = candidates["pool_row"][leaks["text_index"]]
            leaks = RowSample(**{name: leaks[name] for name in LEAK_COLUMNS})
        else:
            leaks = RowSample()
        sketches = Sketches.of(texts, words) if self.job.dedupe or self.job.set_aside else None
        validation_copies = RowSample()
        if self.job.set_aside and sketches:
            originals = self.job.set_aside.originals(sketches)
            is_copy = is_clean & (originals != NO_OWNER)
            validation_copies = RowSample(number=candidates["pool_row"][is_copy], original=originals[is_copy])
            is_clean &= ~is_copy
        numbers = candidates["pool_row"][is_clean]
        # An origin is given as a number in the pool, since a task does not know where its file begins.
        sketched = RowSample(number=numbers, order=orders[is_clean], file=np.zeros_like(numbers), row=numbers)
        sketches = sketches.take(is_clean) if sketches and self.job.dedupe else None
        return _BlockResult(candidates, leaks, validation_copies, sketches, sketched)

    def _candidates(self, block: DomainBlock, first: int) -> tuple[RowSample, Batch, NDArray[np.uint64]]:
        """Return the columns, the texts and the orders of a block's candidates. Its first row is `first`."""
        batch = block.rows.batch
        domains = block.indices_among(self.names)
        rates = np.append(self.rates, 0)[domains]  # the index -1 is of a domain that has no quota
        numbers = first + np.arange(len(batch))
        key_ids = digests(batch)[:, 0] if self.job.dedupe else numbers
        keys = uniform(key_ids, "blend candidate", self.job.seed)
        rows = np.flatnonzero(keys < rates)
        if self.job.set_aside:
            rows = rows[~is_among(numbers[rows], self.job.set_aside.numbers)]
        texts = batch.take(rows)
        tokens = self.job.count_tokens(texts)
        if not tokens.all():
            texts = texts.take(tokens > 0)
            rows = rows[tokens > 0]
            tokens = tokens[tokens > 0]
        candidates = RowSample(
            pool_row=numbers[rows],
            domain=domains[rows],
            tokens=tokens,
            bytes=texts.sizes,
            record_bytes=block.rows.sizes[rows],
            passes_second_draw=uniform(key_ids[rows], "blend version", self.job.seed) < rates[rows],
        )
        return candidates, texts, self.ranking.orders(domains[rows], keys[rows] / rates[rows])
