"""Three ways to fill the cache, from the fastest to the one that calls the user's code for every example."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dsir.compat import workers
from dsir.compat.cache import Array, Cache
from dsir.compat.examples import VirtualShard, by_dataset
from dsir.compat.hashing import Hashing
from dsir.errors import DsirError
from dsir.features.documents import Documents
from dsir.io.files import File
from dsir.io.sources import Source
from dsir.pipeline.score import ScoringJob, log_reuse, score_pool
from dsir.pipeline.scored import Segment
from dsir.runtime.atomic import atomic_write, remove_folder
from dsir.runtime.executor import Progress
from dsir.runtime.ledger import Ledger
from dsir.scorers.dsir import DsirScorer
from dsir.simd.jit import Floats, Integers

# From an example and its text to its log-weights, followed by its metadata if there is any.
WeighFn = Callable[[Any, Any], tuple[Any, ...]]

_MASK_DOCUMENTS = 1 << 12


@dataclass(frozen=True)
class KernelEstimator:
    """data-selection's estimator, the sum of `log_diff` over a text's n-grams, as a dsir scorer."""

    hashing: Hashing
    scorer: DsirScorer
    weight_shape: tuple[int, ...]  # of one example's log-weights: (), or with separate targets (targets,)
    digest: str

    def columns(self, scores: Floats, tokens: Integers) -> tuple[Array, Array]:
        """Convert the scorer's results into the cache's log-weights and lengths."""
        lengths = self.hashing.token_count(self.scorer.features.ngram_count(tokens))
        return scores.T if self.weight_shape else scores[0], lengths


def by_pipeline(
    estimator: KernelEstimator, shards: Sequence[VirtualShard], out: Cache, ledgers: Path, num_proc: int
) -> None:
    """Score as `dsir score` does: all workers share any file, and a killed run resumes from its ledger."""
    for folder in ledgers.glob("*/"):
        if folder.name != estimator.digest:
            remove_folder(folder)
    files = list(dict.fromkeys(shard.dataset.file for shard in shards if shard.dataset.file))
    source = Source([file.name for file in files], files, set(), shards[0].dataset.reader)
    config = ScoringJob(estimator.scorer, len(estimator.scorer.tables))
    with workers.thread_executor(num_proc) as executor:
        (pool,) = score_pool(source, [config], Ledger(ledgers / estimator.digest), executor)
    log_reuse([pool], expected=False)
    # Where each file's scores are: segments, and the rows within them.
    parts: dict[File | None, list[tuple[Segment, slice]]] = defaultdict(list)
    for scored in pool.shards:
        for segment in scored.segments:
            start = 0
            for span, _, count in segment.row_ranges:
                parts[scored.shard.spans[span].file].append((segment, slice(start, start + count)))
                start += count
    for group in by_dataset(shards):
        _write_file_scores(estimator, parts[group[0].dataset.file], group, out)


def _write_file_scores(
    estimator: KernelEstimator,
    parts: Sequence[tuple[Segment, slice]],
    shards: Sequence[VirtualShard],
    out: Cache,
) -> None:
    """Write one file's scores into its virtual shards' .npy files, a segment at a time."""
    total = sum(rows.stop - rows.start for _, rows in parts)
    with ExitStack() as stack:
        outputs = [[stack.enter_context(atomic_write(path)) for path in out.paths(s.number)] for s in shards]
        for shard, files in zip(shards, outputs, strict=True):
            count = len(range(shard.first, total, shard.step))
            for file, shape in zip(files, ((count, *estimator.weight_shape), (count,)), strict=True):
                header = {"descr": np.dtype(float).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
        rows_before = 0
        for segment, rows in parts:
            scored = segment.scores()
            columns = estimator.columns(scored.scores[:, rows], scored.tokens[rows])
            for shard, files in zip(shards, outputs, strict=True):
                for file, column in zip(files, columns, strict=True):
                    file.write(column[(shard.first - rows_before) % shard.step :: shard.step].tobytes())
            rows_before += rows.stop - rows.start


def by_batch(estimator: KernelEstimator, shards: Sequence[VirtualShard], out: Cache, num_proc: int) -> None:
    """Get the texts from the user's callbacks, and score them with the kernel."""
    task = partial(_weigh_batches, estimator, out)
    list(workers.map_items(task, shards, "Scoring", num_proc, in_threads=False))


def _weigh_batches(estimator: KernelEstimator, out: Cache, shard: VirtualShard, progress: Progress) -> None:
    results = (estimator.scorer.score(Documents.of(batch)) for batch in shard.batches(progress))
    _write_blocks(out, shard, (estimator.columns(scores, tokens) for scores, tokens in results))


def by_example(weigh: WeighFn, shards: Sequence[VirtualShard], out: Cache, num_proc: int) -> None:
    """Call `weigh` on every example."""
    list(
        workers.map_items(partial(_weigh_examples, weigh, out), shards, "Scoring", num_proc, in_threads=False)
    )


def _weigh_examples(weigh: WeighFn, out: Cache, shard: VirtualShard, _: Progress) -> None:
    results = shard.map(weigh)
    blocks = iter(lambda: to_columns(islice(results, _MASK_DOCUMENTS)), [])  # until one is empty
    _write_blocks(out, shard, blocks)


def to_columns(results: Iterable[tuple[Any, ...]]) -> list[Array]:
    """Turn the results of a `WeighFn` into an array of log-weights, and one of metadata if there is any."""
    columns = [np.asarray(column) for column in zip(*results, strict=False)]
    for column, method in zip(columns, ("importance_estimator", "get_perexample_metadata"), strict=False):
        if column.dtype.hasobject:
            raise DsirError(
                f"{method} must return a number or an array, not an object such as {column[0]!r}."
            )
    return columns


def _write_blocks(out: Cache, shard: VirtualShard, blocks: Iterable[Sequence[Array]]) -> None:
    columns = [np.concatenate(column) for column in zip(*blocks, strict=False)]
    out.write(shard.number, columns or [np.empty(0), np.empty(0)])
