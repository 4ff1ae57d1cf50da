"""Reading the examples of some inputs, a group at a time, into an index."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from dsir.batch import Batch
from dsir.features.words import Words
from dsir.filters.contamination import EXCLUDED
from dsir.filters.examples import SEED_WORDS, ExampleIndex
from dsir.filters.passages import PassageJoiner, contained_passages, shared_run_passages
from dsir.filters.rarity import PoolCounts
from dsir.io.reading import read_blocks
from dsir.io.records import BETWEEN_STRINGS, without_surrogates
from dsir.io.rows import SkippedRecords
from dsir.io.shards import plan_shards
from dsir.io.sources import Source
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.sampling import RowSample
from dsir.simd.jit import Integers

# Examples are indexed this much at a time, which bounds the memory. Boilerplate is found within a group,
# so no group spans two inputs, of which the smaller's would seem rare.
GROUP_BYTES = 2 << 20
_MIN_QUESTION_LINES = 0.3  # a target's text file with this share of questions has one example a line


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
        self._count = 0

    def groups(self, progress: Progress) -> Iterator[RowSample]:
        """Yield the examples' `text` and `number`, a group at a time."""
        for source in self.sources:
            yield from _groups(self._blocks(source, progress))

    def _blocks(self, source: Source, progress: Progress) -> Iterator[RowSample]:
        skipped = SkippedRecords()
        self.skipped.append(skipped)
        reader = replace(source.reader, between_fields=BETWEEN_STRINGS)
        has_text = False
        for shard in plan_shards(source.files, split=False):
            for span, blocks in read_blocks(shard, reader, progress):
                self.paths.append(without_surrogates(span.file.path))
                self.firsts.append(self._count)
                for block in blocks:
                    skipped.note(span.file, block)
                    texts = block.batch
                    numbers = np.arange(len(texts))
                    if span.file.format == "text" and len(texts) == 1:
                        texts, numbers = self._with_lines(texts[0])
                    has_text = has_text or bool(Words.of(texts).counts.any())
                    yield RowSample(text=texts, number=self._count + numbers)
                    self._count += int(numbers.max(initial=-1)) + 1
        if not has_text and self.reason == EXCLUDED:
            raise source.empty_error("--exclude", skipped)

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
    for group in reading.groups(progress):
        words = Words.of(group.texts)
        passages, lengths = contained_passages(group.texts, words, group["number"], pool)
        contained.add(passages)
        seed_lengths |= lengths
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
