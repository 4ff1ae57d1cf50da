"""Leaks: reading the examples that no selected row may contain, and checking rows against all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.features.words import Words, quote
from dsir.filters.base import KEPT, reason_code
from dsir.filters.examples import NO_MATCH, SEED_WORDS, ExampleIndex
from dsir.filters.passages import PassageJoiner, contained_passages, shared_run_passages
from dsir.filters.rarity import PoolCounts
from dsir.io.reading import read_blocks
from dsir.io.records import BETWEEN_STRINGS, without_surrogates
from dsir.io.rows import SkippedRecords
from dsir.io.shards import plan_shards
from dsir.io.sources import Source
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject
from dsir.sampling import RowSample
from dsir.simd.jit import Bytes, Integers

CONTAMINATED = "contaminated"  # the drop reason for an example of a target or of --heldout
EXCLUDED = "excluded"  # and for one of --exclude
# Examples are indexed this much at a time, which bounds the memory. Boilerplate is found within a group.
GROUP_BYTES = 2 << 20
_MIN_QUESTION_LINES = 0.3  # a target's text file with this share of questions has one example a line
_MAX_QUOTED_WORDS = 80


@dataclass(frozen=True)
class Contamination:
    """The examples of a run. The rule of 13 words always drops a row, and the others with `decontaminate`."""

    indexes: tuple[ExampleIndex, ...]
    decontaminate: bool
    # For a model that has no index: the sorted digests of its targets' rows, which find exact copies.
    target_digests: Integers | None = None

    @property
    def drops_rows(self) -> bool:
        """Whether any row could be dropped."""
        return any(map(self._drops, self.indexes)) or (self.decontaminate and self.target_digests is not None)

    def check(self, texts: Batch, words: Words) -> RowSample:
        """Return the texts that contain an example, given their words.

        Each has its `text_index`, its drop `reason` (KEPT if it is only counted), the number of the `index`
        and of the `example` that it matches, and the range from `first` to `stop` of the words that do.
        """
        reasons = np.full(len(texts), KEPT, np.uint8)
        found = np.full((4, len(texts)), NO_MATCH)
        is_leak = np.zeros(len(texts), bool)
        for k, index in sorted(enumerate(self.indexes), key=lambda pair: self._precedence(pair[1])):
            matches = index.find(words)
            is_new = (matches.examples != NO_MATCH) & ~is_leak
            found[0, is_new] = k
            found[1:, is_new] = np.array(matches)[:, is_new]
            reasons[is_new] = reason_code(index.reason) if self._drops(index) else KEPT
            is_leak |= is_new
        if self.target_digests is not None:
            is_new = np.isin(digests(texts)[:, 0], self.target_digests) & ~is_leak
            found[2, is_new] = 0
            found[3, is_new] = words.counts[is_new]
            reasons[is_new] = reason_code(CONTAMINATED) if self.decontaminate else KEPT
            is_leak |= is_new
        at = np.flatnonzero(is_leak)
        indexes, examples, firsts, stops = found[:, at]
        return RowSample(
            text_index=at, reason=reasons[at], index=indexes, example=examples, first=firsts, stop=stops
        )

    def drop_reasons(self, texts: Batch, words: Words | None = None) -> Bytes:
        """Return each text's drop reason, or KEPT. `words` are the texts', if they are at hand."""
        reasons = np.full(len(texts), KEPT, np.uint8)
        leaks = self.check(texts, words or Words.of(texts))
        reasons[leaks["text_index"]] = leaks["reason"]
        return reasons

    def reason(self, index: int) -> str:
        """Return the name of the drop reason for an `index` that `check` gave."""
        return CONTAMINATED if index == NO_MATCH else self.indexes[index].reason

    def origin(self, index: int, example: int) -> JsonObject | None:
        """Return the file and the row of an example that `check` gave, if they are known."""
        return None if index == NO_MATCH else self.indexes[index].origin(example)

    def _drops(self, index: ExampleIndex) -> bool:
        return self.decontaminate or index.by_shared_run

    def _precedence(self, index: ExampleIndex) -> tuple[bool, int]:
        return not self._drops(index), reason_code(index.reason)


def matching_words(texts: Batch, leaks: RowSample) -> Batch:
    """Return the words that match in each of the `leaks`, which `Contamination.check` found in `texts`."""
    stops = np.minimum(leaks["stop"], leaks["first"] + _MAX_QUOTED_WORDS)
    return quote(texts.take(leaks["text_index"]), np.ascontiguousarray(leaks["first"]), stops)


def digest_of(sources: Sequence[Source]) -> str:
    """Return the digest by which an index knows the inputs that it was read from."""
    return cache_key([(source.identity, source.reader) for source in sources])


def read_examples(
    sources: Sequence[Source], reason: str, pool: PoolCounts, executor: Executor
) -> tuple[ExampleIndex, ...]:
    """Index the rows of some inputs. Under the reason EXCLUDED, a second index has the rule of 13 words."""
    if not sources:
        return ()
    reading = _Reading(sources, reason)
    # One task, since a group may span files.
    (indexes,) = in_order(
        executor.local.map(partial(_index, pool), [reading], "Reading the examples", brief=True)
    )
    for source, skipped in zip(sources, reading.skipped, strict=True):
        if reason == EXCLUDED:  # a target's bad records have had their warning
            skipped.warn(f"--exclude {source.name}")
    return indexes


class _Reading:
    """One pass over the examples of some inputs. It notes each file's first example, and the bad records."""

    def __init__(self, sources: Sequence[Source], reason: str) -> None:
        self.sources = sources
        self.reason = reason
        self.name = sources[0].name
        self.size = sum(file.size for source in sources for file in source.files)
        self.paths: list[str] = []
        self.firsts: list[int] = []
        self.skipped: list[SkippedRecords] = []

    def blocks(self, progress: Progress) -> Iterator[RowSample]:
        """Yield the examples' `text` and `number`, a block at a time."""
        count = 0
        for source in self.sources:
            self.skipped.append(SkippedRecords())
            reader = replace(source.reader, between_fields=BETWEEN_STRINGS)
            has_text = False
            for shard in plan_shards(source.files, split=False):
                for span, blocks in read_blocks(shard, reader, progress):
                    self.paths.append(without_surrogates(span.file.path))
                    self.firsts.append(count)
                    for block in blocks:
                        self.skipped[-1].note(span.file, block)
                        texts = block.batch
                        numbers = np.arange(len(texts))
                        if span.file.format == "text" and len(texts) == 1:
                            texts, numbers = self._with_lines(texts[0])
                        has_text = has_text or bool(Words.of(texts).counts.any())
                        yield RowSample(text=texts, number=count + numbers)
                        count += int(numbers.max(initial=-1)) + 1
            if not has_text and self.reason == EXCLUDED:
                raise source.empty_error("--exclude", self.skipped[-1])

    def _with_lines(self, text: str) -> tuple[Batch, Integers]:
        """Return a text file's lines, if they are examples, and then the whole, which counts as the first."""
        lines = [line for line in text.replace(BETWEEN_STRINGS, "\n").split("\n") if line.strip()]
        questions = sum("?" in line or "\uff1f" in line for line in lines)
        if self.reason != EXCLUDED and questions < _MIN_QUESTION_LINES * len(lines):
            lines = []
        return Batch.of([*lines, text]), np.append(np.arange(len(lines)), 0)


def _index(pool: PoolCounts, reading: _Reading, progress: Progress) -> tuple[ExampleIndex, ...]:
    contained = PassageJoiner()
    by_shared_run = PassageJoiner()
    seed_lengths: set[int] = set()
    wholes = []
    for group in _groups(reading.blocks(progress)):
        passages, lengths = contained_passages(group.texts, group["number"], pool)
        contained.add(passages)
        seed_lengths |= lengths
        words = Words.of(group.texts)
        wholes.append(np.stack([words.whole_hashes, group["number"]])[:, words.counts > 0])
        if reading.reason == EXCLUDED:
            by_shared_run.add(shared_run_passages(words, group["number"]))
    all_wholes = np.concatenate(wholes, axis=1)
    index = partial(
        ExampleIndex,
        reason=reading.reason,
        inputs_digest=digest_of(reading.sources),
        paths=reading.paths,
        firsts=np.array(reading.firsts),
        wholes=all_wholes[:, np.unique(all_wholes[0], return_index=True)[1]],
    )
    indexes = [index(by_shared_run=False, seed_lengths=sorted(seed_lengths), passages=contained.finish())]
    if reading.reason == EXCLUDED:
        indexes.append(index(by_shared_run=True, seed_lengths=[SEED_WORDS], passages=by_shared_run.finish()))
    return tuple(indexes)


def _groups(blocks: Iterator[RowSample]) -> Iterator[RowSample]:
    """Yield groups of about GROUP_BYTES. Where they end depends on the texts alone, and not on the blocks."""

    def pieces() -> Iterator[tuple[int, RowSample]]:
        before = 0
        for block in blocks:
            sizes = block.texts.sizes
            numbers = (before + np.cumsum(sizes) - sizes) // GROUP_BYTES
            before += int(sizes.sum())
            for number in np.unique(numbers).tolist():
                yield number, block.take(numbers == number)

    for _, group in groupby(pieces(), lambda piece: piece[0]):
        yield RowSample.join(piece for _, piece in group)
