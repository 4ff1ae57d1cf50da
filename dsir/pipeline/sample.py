"""Reading a part of the pool, or all of it, to count its n-grams and keep some of its documents in memory."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np

from dsir.features.hashing import digest_to_uniform, digests
from dsir.filters.base import Screen
from dsir.io import shards
from dsir.io.reading import JoinedRows, group_small, read_blocks, size_correction
from dsir.io.records import Reader
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.io.shards import Shard, ShardSample, Span
from dsir.io.sources import Source
from dsir.pipeline.candidates import PASSED, verdicts
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import Ledger, digest, sparse
from dsir.sampling import ROW_BYTES, RowSample, lowest_keys
from dsir.scorers.model import Scorer
from dsir.simd.jit import Floats, Integers

# A pool with less text than this is read whole, so that how it is stored cannot change the model.
WHOLE_BYTES = 256 << 20
SAMPLE_BYTES = 64 << 20
ROOM_BYTES = 32 << 20  # of documents in memory
_SAMPLE_BYTES_PER_BUCKET = 256
REFERENCE_NGRAMS_PER_BUCKET = 100_000  # where the paper's package stops counting
_WORTH_STORING = 64  # a result this many times smaller than its shard goes in the ledger
_SUMS = ("documents", "tokens", "bytes", "cost", "passed_cost", "skipped")


@dataclass(frozen=True)
class Keep:
    """The best documents by each table, as many as fill its room; without tables, random ones.

    A key is minus the log-weight. `limits` are keys above which nothing will be wanted.
    """

    rooms: Sequence[float]
    tables: Floats | None = None
    limits: Sequence[float] = ()

    @property
    def identity(self) -> list[object]:
        tables = None if self.tables is None else hashlib.sha256(self.tables.tobytes()).hexdigest()
        return [self.rooms, tables, self.limits]

    def trim(self, piles: Sequence[RowSample]) -> tuple[RowSample, Floats]:
        """What is wanted of the piles, with each text once, and the limits that now hold."""
        pile, limits = RowSample.join(piles), np.array(self.limits or [np.inf] * len(self.rooms))
        if not len(pile):
            return pile, limits
        # Equal chunks may be from unequal rows. The best speaks for them, whichever came first.
        order = np.argsort(-pile["novelty"], kind="stable")
        firsts = order[np.unique(pile["digest"][order, 0], return_index=True)[1]]
        kinds = np.searchsorted(pile["digest"][firsts, 0], pile["digest"][:, 0])
        keys, sizes, wanted = pile["keys"][firsts], pile.texts.sizes[firsts], np.zeros(len(firsts), bool)
        for k, room in enumerate(self.rooms):
            best = lowest_keys(keys[:, k], sizes, room)
            wanted[best[keys[best, k] <= limits[k]]] = True
            if (sizes[best] + ROW_BYTES).sum() >= room:
                limits[k] = min(limits[k], keys[best[-1], k])
        kept = pile.take(firsts[wanted])
        for name in ("copies", "extra_bytes"):
            kept.columns[name] = np.bincount(kinds, pile[name])[wanted]
        return kept, limits


@dataclass
class Survey:
    """`pile` has each text once: `tokens`, `digest`, `keys`, `novelty`, `copies` and `extra_bytes`."""

    counts: Integers
    pile: RowSample = field(default_factory=RowSample)
    read: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_SUMS, 0.0))
    pool: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_SUMS, 0.0))  # the same, estimated
    whole: bool = True
    kept_share: float = 1.0  # of what was read, that the pile can speak for

    @property
    def complete(self) -> bool:
        """Whether reading more could tell nothing new."""
        return self.whole and self.kept_share > 0.999

    @property
    def seen(self) -> float:
        """How much text the pile speaks for."""
        return self.read["cost"] * self.kept_share

    @property
    def novelty(self) -> Floats:
        """Of the rows that the pile's texts are from."""
        novelty: Floats = self.pile["novelty"] if len(self.pile) else np.ones(0)
        return novelty

    def scores(self, scorer: Scorer, tables: Floats) -> Floats:
        return scorer.score(self.pile.texts, tables, novelty=self.novelty)[0]


@dataclass(frozen=True)
class Surveyor:
    pool: Source
    scorer: Scorer
    screen: Screen
    min_tokens: int
    ledger: Ledger
    executor: Executor
    label: str = "Fitting"

    def first(self, keep: Keep) -> Survey:
        """The fit sample, which is all of a small pool."""
        plan = shards.plan_shards(self.pool.files)
        if shards.estimated_total_bytes(self.pool.files) > WHOLE_BYTES:
            wanted = max(SAMPLE_BYTES, _SAMPLE_BYTES_PER_BUCKET * self.scorer.features.buckets)
            samples, share = shards.plan_sample(plan, wanted)
            survey = self._survey(samples, keep)
            if survey.read["bytes"] / share > 1.25 * WHOLE_BYTES:  # the margin is for the estimate's error
                return self._with_text(survey)
        return self._with_text(self._survey(plan, keep))

    def as_the_paper_does(self, keep: Keep) -> Survey:
        most = REFERENCE_NGRAMS_PER_BUCKET * self.scorer.features.buckets // len(self.pool.files)
        return self._with_text(self._survey(shards.plan_shards(self.pool.files, split=False), keep, most))

    def again(self, last: Survey, share: float, tables: Floats, rooms: Sequence[float]) -> Survey:
        """The best documents in a `share` of the pool. The last survey tells how good they must be."""
        plan, share = shards.plan_shards(self.pool.files), share if share < 0.5 else 1.0
        keys, sizes = -last.scores(self.scorer, tables), last.pile.texts.sizes
        limits = []
        for its_keys, room in zip(keys, rooms, strict=True):
            # Three times as many as should be needed, and enough that chance has little say.
            rows = lowest_keys(its_keys, sizes, 3 * room * last.seen / (share * last.pool["cost"]))
            count = max(len(rows), 32)
            limits.append(float(np.sort(its_keys)[count]) if count < len(its_keys) else np.inf)
        size = shards.estimated_total_bytes(self.pool.files)
        items = plan if share == 1 else shards.plan_sample(plan, max(int(share * size), 1))[0]
        return self._survey(items, Keep(rooms, tables, limits))

    def _with_text(self, survey: Survey) -> Survey:
        if not survey.read["tokens"]:
            raise self.pool.no_text("pool", SkippedRecords(int(survey.read["skipped"])))
        return survey

    def _survey(self, items: Sequence[Shard | ShardSample], keep: Keep, most: int | None = None) -> Survey:
        survey = Survey(self.scorer.features.zeros())
        task = partial(
            _read, self.pool.reader, self.scorer, self.screen, self.min_tokens, keep, most, self.ledger
        )
        piles, sums = [], np.zeros((2, len(_SUMS)), np.int64)
        for _, (counts, its_sums, pile) in self.executor.map(task, items, self.label):
            survey.counts[counts[0]] += counts[1]
            sums += its_sums
            piles.append(pile)
            if sum(pile.cost for pile in piles[1:]) > ROOM_BYTES:
                piles = [keep.trim(piles)[0]]
        survey.pile, survey.read = keep.trim(piles)[0], dict(zip(_SUMS, sums.sum(0).tolist(), strict=True))
        survey.pool = survey.read
        if items and isinstance(items[0], ShardSample):
            scale = size_correction(self.pool.files, self.pool.reader) if sums[1].any() else 1
            estimate = (sums[0] + scale * sums[1]) / items[0].rate
            survey = replace(survey, pool=dict(zip(_SUMS, estimate.tolist(), strict=True)), whole=False)
        if keep.tables is None and len(survey.pile):
            kept = ((survey.pile.texts.sizes + ROW_BYTES) * survey.pile["copies"]).sum()
            survey.kept_share = kept / survey.read["passed_cost"]
        return survey


def _read(
    reader: Reader,
    scorer: Scorer,
    screen: Screen,
    min_tokens: int,
    keep: Keep,
    most: int | None,
    ledger: Ledger,
    item: Shard | ShardSample,
    progress: Progress,
) -> tuple[Integers, Integers, RowSample]:
    """Counts, sums and documents. Row 1 of the sums is of the files whose unpacked size is a guess.

    With `most`, a file is counted up to and including the document that brings it past that many n-grams.
    """
    settings = reader.identity, scorer.features.identity, scorer.usual, screen.identity, min_tokens
    key = digest("survey", item.identity, settings, keep.identity, most)
    if entry := ledger.load(key):
        return entry[1]["counts"], entry[1]["sums"], RowSample.from_arrays("pile.", entry[1])
    counts, sums = scorer.features.zeros(), np.zeros((2, len(_SUMS)), np.int64)
    piles, limits, held = [], keep.trim([])[1], 0
    for guess, blocks in _runs(item, reader, progress, most is not None):
        left = most
        for group in group_small(blocks, lambda rows: int(rows.sizes.sum())):
            rows = JoinedRows.of(group)
            pile, its_sums, left = _look(rows, scorer, screen, min_tokens, keep.tables, limits, left, counts)
            sums[int(guess)] += its_sums
            piles.append(pile)
            if (held := held + pile.cost) > max(keep.rooms):
                pile, limits = keep.trim(piles)
                piles, held = [pile], 0
            if left is not None and left < 0:
                break
    found, pile = sparse(counts), keep.trim(piles)[0]
    if pile.cost * _WORTH_STORING < item.size:
        ledger.put(key, {}, counts=found, sums=sums, **pile.arrays("pile."))
    return found, sums, pile


def _runs(
    item: Shard | ShardSample, reader: Reader, progress: Progress, by_file: bool
) -> Iterator[tuple[bool, Iterator[RowBlock]]]:
    """The blocks of files that can be counted as one, and whether their unpacked size is a guess."""

    def kind(pair: tuple[Span, Iterator[RowBlock]]) -> tuple[bool, Span | None]:
        return isinstance(item, ShardSample) and item.is_guess(pair[0]), pair[0] if by_file else None

    for (guess, _), files in groupby(read_blocks(item, reader, progress), kind):
        yield guess, (rows for _, blocks in files for rows in blocks)


def _look(
    rows: JoinedRows,
    scorer: Scorer,
    screen: Screen,
    min_tokens: int,
    tables: Floats | None,
    limits: Floats,
    left: int | None,
    counts: Integers,
) -> tuple[RowSample, list[int], int | None]:
    """Count one block, unless there are tables to score it by, and pick the documents within the limits."""
    documents, no_tables = screen.apply(rows.batch), np.empty((0, len(counts)))
    batch, novelty = documents.batch, documents.novelty(scorer)
    log_weights, tokens = (
        scorer.score(batch, no_tables, counts)
        if tables is None
        else scorer.score(batch, tables, None, novelty)
    )
    passed = verdicts(tokens, min_tokens, documents.screened) == PASSED
    if left is not None:
        grams = scorer.features.ngram_count(tokens)
        passed &= np.cumsum(grams) - grams <= left
        left -= int(grams.sum())
    if tables is None and (dropped := ~passed & (tokens > 0)).any():
        surplus = np.zeros_like(counts)
        scorer.score(batch.take(dropped), no_tables, surplus)
        counts -= surplus
    keys = digest_to_uniform(digests(batch)[:, 1:]) if tables is None else -log_weights.T
    at = np.flatnonzero(passed & (keys <= limits).any(axis=1))
    texts, extra = batch.take(at), (rows.sizes - rows.batch.sizes)[documents.rows[at]]
    columns = {"tokens": tokens[at], "digest": digests(texts), "keys": keys[at], "extra_bytes": extra * 1.0}
    costs = batch.sizes + ROW_BYTES
    sums = [len(batch), tokens.sum(), batch.sizes.sum(), costs.sum(), costs[passed].sum(), rows.skipped]
    return RowSample(text=texts, copies=np.ones(len(at)), novelty=novelty[at], **columns), sums, left
