"""--exclude: drops rows that share a run of 13 words with some texts, as Brown et al. (2020) did for GPT-3.

A word is what lies between white space, without its case and punctuation, or one character of a script that
is written without spaces. A shorter text is one run, so it matches only a text of just those words. Runs are
compared by their 64-bit hashes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features import tokenizer
from dsir.features.documents import Documents
from dsir.features.hashing import STIR, hash_tokens
from dsir.features.ngrams import scratch_for
from dsir.features.tokenizer import PUNCTUATION, SINGLE, CharacterTable, kind_of, tokenize
from dsir.filters.base import Filter
from dsir.io.reading import read_blocks
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Shard, plan_shards
from dsir.io.sources import Source
from dsir.logs import Log
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject
from dsir.sampling import RowSample
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import get, multiply, put

log = Log(__name__)

RUN_WORDS = 13
_Scratch = tuple[Bytes, UInt32s, UInt32s, UInt32s]


class WordRuns(NamedTuple):
    """The runs of words in some texts."""

    hashes: Integers
    counts: Integers  # how many runs each text has
    short_texts: int  # how many texts have under RUN_WORDS words

    @classmethod
    def of(cls, texts: Batch) -> "WordRuns":
        hashes = np.empty(len(texts.joined) // 2 + len(texts), np.int64)
        counts = np.empty(len(texts), np.int64)
        short_texts = _list_runs(
            texts.data, texts.offsets, tokenizer.frozen_table(), scratch_for(texts), hashes, counts
        )
        return cls(hashes[: counts.sum()].copy(), counts, short_texts)

    @classmethod
    def join(cls, parts: Sequence["WordRuns"]) -> "WordRuns":
        hashes, counts, short_texts = zip(cls.of(Batch.of([])), *parts, strict=True)
        return cls(np.concatenate(hashes), np.concatenate(counts), sum(short_texts))


@dataclass(frozen=True)
class ContaminationFilter(Filter):
    """Drops every document of a row that shares a run of words with an example: a row of --exclude."""

    name: ClassVar[str] = "excluded"
    hashes: Integers  # of the examples' runs, sorted
    examples: Integers  # for each hash, the number of the first example that has the run
    bitmap: Bytes  # a bit for the leading bits of each hash, which rules out most runs without a search

    @classmethod
    def of(cls, runs: WordRuns) -> "ContaminationFilter":
        hashes, firsts = np.unique(runs.hashes, return_index=True)
        examples = np.repeat(np.arange(len(runs.counts)), runs.counts)[firsts]
        bits = max(len(hashes).bit_length() + 5, 16)
        indices = hashes.view(np.uint64) >> np.uint64(64 - bits)
        bitmap = np.zeros(2**bits // 8, np.uint8)
        np.bitwise_or.at(bitmap, indices >> 3, (1 << (indices & 7)).astype(np.uint8))
        return cls(hashes, examples, bitmap)

    def drops(self, documents: Documents) -> NDArray[np.bool_]:
        # Whole rows are searched, since a shared run may lie across two chunks.
        return np.isin(documents.rows, self.matches(documents.row_texts)["row"])

    def matches(self, texts: Batch) -> RowSample:
        """Return the texts that share a run: each one's `row`, first shared `words`, and their `example`."""
        indices, sizes = np.empty((2, len(texts)), np.int64)
        words = np.empty(2 * len(texts.joined), np.uint8)
        known = self.hashes, self.bitmap, (8 * len(self.bitmap) - 1).bit_length()
        results = indices, sizes, words
        used = _search(
            texts.data, texts.offsets, tokenizer.frozen_table(), scratch_for(texts), known, results
        )
        rows = np.flatnonzero(indices >= 0)
        shared = Batch.from_sizes([words[:used]], sizes[rows])
        return RowSample(row=rows, words=shared, example=self.examples[indices[rows]])


class ExampleFiles(NamedTuple):
    """The files of --exclude, whose rows are numbered from 0 across all of them."""

    paths: list[str]
    firsts: Integers  # the number of each file's first row

    def origin(self, example: int) -> JsonObject:
        """Return an example's file and row, as excluded.log stores them."""
        file = int(np.searchsorted(self.firsts, example, "right")) - 1
        return {"source": self.paths[file], "row": example - int(self.firsts[file])}


def read_examples(sources: Sequence[Source], executor: Executor) -> tuple[ContaminationFilter, ExampleFiles]:
    """Read the inputs of --exclude. Returns the filter, and the files that its examples are from."""
    file_runs: list[WordRuns] = []
    for source in sources:
        shards = plan_shards(source.files, split=False)
        task = partial(_read_shard, source.reader)
        results = in_order(executor.local.map(task, shards, "Reading --exclude", brief=True))
        source_runs = [runs for shard_runs, _ in results for runs in shard_runs]
        skipped = SkippedRecords.of(skipped for _, skipped in results)
        examples = sum(len(runs.counts) for runs in source_runs)
        short_texts = sum(runs.short_texts for runs in source_runs)
        if not examples:
            raise source.empty_error("--exclude", skipped)
        if short_texts:
            log.warning(
                f"{short_texts:,} of the {examples:,} rows of --exclude {source.name} have under {RUN_WORDS} "
                "words, and exclude only rows of just those words. "
                "Repeat --exclude-field to join several fields."
            )
        skipped.warn(f"--exclude {source.name}")
        file_runs += source_runs
    paths = [file.path for source in sources for file in source.files]
    firsts = np.cumsum([0, *(len(runs.counts) for runs in file_runs[:-1])])
    return ContaminationFilter.of(WordRuns.join(file_runs)), ExampleFiles(paths, firsts)


def _read_shard(reader: Reader, shard: Shard, progress: Progress) -> tuple[list[WordRuns], SkippedRecords]:
    """Return the runs of each file of a shard, and the bad records that were skipped."""
    file_runs = []
    skipped = SkippedRecords()
    for span, blocks in read_blocks(shard, reader, progress):
        block_runs = []
        for block in blocks:
            block_runs.append(WordRuns.of(block.batch))
            skipped.note(span.file, block)
        file_runs.append(WordRuns.join(block_runs))
    return file_runs, skipped


@helper
def _find_words(data: Bytes, at: int, stop: int, table: CharacterTable, scratch: _Scratch) -> int:
    """Leave each word's bounds and hash in the scratch arrays, and return how many words there are."""
    text, starts, ends, hashes = scratch
    tokens = tokenize(data, at, stop, table, text, starts, ends)
    hash_tokens(text, starts, ends, tokens, 0, hashes)
    words = 0
    end = -1
    in_word = False
    for t in range(tokens):
        start = get(starts, t)
        kind = kind_of(text, start, table)[0]
        in_word = in_word and start == end
        end = get(ends, t)
        if kind == PUNCTUATION:
            continue
        if in_word and kind != SINGLE:
            put(hashes, words - 1, multiply(get(hashes, words - 1), STIR) ^ get(hashes, t))
        else:
            put(hashes, words, get(hashes, t))
            put(starts, words, start)
            words += 1
        put(ends, words - 1, end)
        in_word = kind != SINGLE
    return words


@helper
def _run_count(words: int) -> int:
    return max(words - RUN_WORDS + 1, min(words, 1))


@helper
def _hash_run(hashes: UInt32s, first: int, words: int) -> int:
    run = 0
    for k in range(min(words, RUN_WORDS)):
        run = multiply(run ^ get(hashes, first + k), STIR)
    return run


@kernel
def _list_runs(
    data: Bytes, offsets: Integers, table: CharacterTable, scratch: _Scratch, runs: Integers, counts: Integers
) -> int:
    used = short_texts = 0
    for item in range(len(counts)):
        words = _find_words(data, offsets[item], offsets[item + 1], table, scratch)
        counts[item] = _run_count(words)
        short_texts += words < RUN_WORDS
        for first in range(counts[item]):
            runs[used + first] = _hash_run(scratch[3], first, words)
        used += counts[item]
    return short_texts


@helper
def _index_of(hashes: Integers, run: int) -> int:
    """Return the index of `run` in the sorted `hashes`, or -1."""
    low = 0
    high = len(hashes)
    while low < high:
        middle = (low + high) >> 1
        if hashes[middle] < run:
            low = middle + 1
        else:
            high = middle
    return low if low < len(hashes) and hashes[low] == run else -1


@kernel
def _search(
    data: Bytes,
    offsets: Integers,
    table: CharacterTable,
    scratch: _Scratch,
    known: tuple[Integers, Bytes, int],
    out: tuple[Integers, Integers, Bytes],
) -> int:
    """Find each text's first known run: its index or -1, its size and its words. Returns the bytes used."""
    text, starts, ends, hashes = scratch
    runs, bitmap, bits = known
    indices, sizes, words = out
    used = 0
    for item in range(len(indices)):
        indices[item] = -1
        count = _find_words(data, offsets[item], offsets[item + 1], table, scratch)
        for first in range(_run_count(count)):
            run = _hash_run(hashes, first, count)
            bit = run >> 64 - bits & (1 << bits) - 1
            if get(bitmap, bit >> 3) >> (bit & 7) & 1 and _index_of(runs, run) >= 0:
                indices[item] = _index_of(runs, run)
                sizes[item] = get(ends, first + min(count, RUN_WORDS) - 1) - get(starts, first)
                for k in range(sizes[item]):
                    put(words, used + k, get(text, get(starts, first) + k))
                used += sizes[item]
                break
    return used
