"""The held-out text that `compare` and `sweep` score their proxies on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.features.words import Words
from dsir.filters.contamination import CONTAMINATED
from dsir.filters.indexing import read_examples
from dsir.filters.rarity import PoolCounts
from dsir.io.reading import read_blocks
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Shard, plan_shards
from dsir.io.sources import Source
from dsir.logs import Log
from dsir.pipeline.heldout_leaks import HeldoutLeaks, sampled_long_runs
from dsir.proxies.pieces import PIECE_BYTES, pieces_within, shuffled_text
from dsir.reporting.differences import MIN_HELDOUT_BYTES
from dsir.runtime.executor import Executor, Progress, ordered
from dsir.sampling import Reservoir, RowSample
from dsir.simd.jit import Integers

log = Log(__name__)

# Every run is scored on all of the sample, so a larger one would take longer than the training does.
_MAX_BYTES = 512 << 10  # of one held-out set
_MAX_TOTAL_BYTES = 2 << 20

RowChoice = Callable[[Batch], NDArray[np.bool_]]


@dataclass(frozen=True)
class HeldoutText:
    """A random sample of each held-out set, and the rules that keep those sets out of training."""

    texts: list[str]
    leaks: HeldoutLeaks
    skipped: SkippedRecords

    @classmethod
    def read(
        cls,
        sources: Sequence[Source],
        pool_words: PoolCounts,
        executor: Executor,
        only: RowChoice | None = None,
    ) -> "HeldoutText":
        """Read the `sources`, on this machine. If given, `only` says which of their rows to score on."""
        max_bytes = min(_MAX_BYTES, _MAX_TOTAL_BYTES // len(sources))
        texts = []
        long_runs = []
        all_skipped = SkippedRecords()
        for source in sources:
            sample = Reservoir(max_bytes, distinct=True)
            skipped = SkippedRecords()
            task = partial(_sample_shard, source.reader, only, max_bytes)
            results = executor.local.map(task, plan_shards(source.files), "Reading held-out text", brief=True)
            runs = []
            for pieces, shard_runs, shard_skipped in ordered(results):
                sample.add(pieces)
                runs += shard_runs
                skipped.add(shard_skipped)
            text = shuffled_text(sample.rows(), seed=0)
            if not text.strip():
                raise source.empty_error("held-out text", skipped)
            if len(text.encode()) < MIN_HELDOUT_BYTES:
                log.warning(
                    f"Only {len(text.encode()):,} bytes of {source.name} are held out, "
                    "so its losses say little. Give more text as --heldout."
                )
            skipped.warn(f"the held-out text {source.name}")
            skipped.lines.clear()  # a file may be in several sets
            all_skipped.add(skipped)
            texts.append(text)
            long_runs.append(np.concatenate(runs))
        examples = read_examples(sources, CONTAMINATED, pool_words, executor)
        return cls(texts, HeldoutLeaks.of(examples, long_runs, texts), all_skipped)


def distinct_names(sources: Sequence[Source], role: str) -> list[str]:
    """Return the name that the user gave each of the `sources`. Fail if two have the same."""
    names = [source.name for source in sources]
    for name in names:
        if names.count(name) > 1:
            raise DsirError(f"The {role} {name} is given twice. Give each one once.")
    return names


def _sample_shard(
    reader: Reader, only: RowChoice | None, max_bytes: int, shard: Shard, progress: Progress
) -> tuple[RowSample, list[Integers], SkippedRecords]:
    """Return a sample of a shard's text, the `sampled_long_runs` of each block, and what was skipped."""
    runs = []
    sample = Reservoir(max_bytes, distinct=True)
    skipped = SkippedRecords()
    for span, blocks in read_blocks(shard, reader, progress):
        for block in blocks:
            skipped.note(span.file, block)
            rows = block.batch.take(only(block.batch)) if only else block.batch
            sample.add(pieces_within(rows, sample.limit, PIECE_BYTES)[0])
            runs.append(sampled_long_runs(Words.of(rows))[0])
    return sample.rows(), runs, skipped
