"""Counting datasets' n-grams as data-selection does, and making a dsir model of the counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.compat import workers
from dsir.compat.examples import InputDataset, VirtualShard, virtual_shards
from dsir.compat.hashing import Hashing
from dsir.errors import DsirError, some_of
from dsir.reporting import kl
from dsir.reporting.top_ngrams import top_ngrams
from dsir.runtime.executor import Progress
from dsir.runtime.ledger import digest, sparse
from dsir.sampling import Reservoir, RowSample
from dsir.scorers.dsir import DsirScorer
from dsir.scorers.model import HeldoutCounts, SelectionModel, TargetSummary
from dsir.simd.jit import Integers

_SAMPLE_BYTES = 2 << 20  # of text, for a saved model's report and for the names of its n-grams


@dataclass
class DatasetCounts:
    name: str
    counts: Integers  # of each bucket
    documents: int = 0
    sample: Reservoir = field(default_factory=lambda: Reservoir(_SAMPLE_BYTES))


class FittedCounts(NamedTuple):
    pool: DatasetCounts
    targets: list[DatasetCounts]


def count_ngrams(
    datasets: Sequence[InputDataset], hashing: Hashing, max_ngrams: int | None, num_proc: int
) -> DatasetCounts:
    """Count the datasets together. A shard stops after the text that takes it past its part of the limit."""
    shards = virtual_shards(datasets, num_proc)
    role = datasets[0].role
    task = partial(_count_shard, hashing, math.inf if max_ngrams is None else max_ngrams // len(shards))
    in_threads = bool(hashing.features and datasets[0].file_dsir_parses)
    name = some_of([dataset.name for dataset in datasets])
    total = DatasetCounts(name, np.zeros(hashing.buckets, np.int64))
    for part in workers.map_items(task, shards, f"Counting the {role} data", num_proc, in_threads):
        total.counts += part.counts
        total.documents += part.documents
        total.sample.add(part.sample.rows())
    if not total.counts.any():
        raise DsirError(
            f"The {role} dataset {name} is empty: it has no text.\n"
            f"Check {role}_datasets and {role}_parse_example_fn."
        )
    total.sample.rows()  # trims the sample to its size
    return total


def _count_shard(
    hashing: Hashing, max_ngrams: float, shard: VirtualShard, progress: Progress
) -> DatasetCounts:
    result = DatasetCounts(shard.name, np.zeros(hashing.buckets, np.int64))
    random = np.random.default_rng(shard.number)
    counted = 0
    for batch in shard.batches(progress):
        ngrams = hashing.count(batch, result.counts)  # of each text
        is_last = counted + ngrams.sum() > max_ngrams
        if is_last:
            past_limit = counted + np.cumsum(ngrams) - ngrams > max_ngrams
            surplus = np.zeros_like(result.counts)
            hashing.count(batch.take(past_limit), surplus)
            result.counts -= surplus
            ngrams[past_limit] = 0
        counted += int(ngrams.sum())
        result.documents += int(np.count_nonzero(ngrams))
        keys = random.random(len(batch))
        result.sample.add(RowSample(text=batch, key=keys).take((ngrams > 0) & (keys < result.sample.limit)))
        if is_last:
            break
    result.sample.rows()  # trims the sample before it is sent to another process
    return result


def model_from_counts(scorer: DsirScorer, fitted: FittedCounts) -> SelectionModel:
    """Return a model of the scorer, with what reports and `dsir explain` need from the counts and samples."""
    features = scorer.features
    pool = fitted.pool
    summaries = []
    heldout = []
    top = []
    for index, (target, table) in enumerate(zip(fitted.targets, scorer.tables, strict=True)):
        texts = target.sample.rows().texts
        # A text has one n-gram fewer of each greater length.
        missing = target.documents * (features.ngrams * (features.ngrams - 1) // 2)
        tokens = (int(target.counts.sum()) + missing) // features.ngrams
        summaries.append(TargetSummary(target.name, 1.0, target.documents, tokens, skipped=0, in_sample=True))
        grouped_counts = sparse(kl.grouped_counts(texts, kl.KL_FEATURES).ravel())
        heldout.append(HeldoutCounts(target.name, index, tokens, grouped_counts, target.counts))
        pool_texts = pool.sample.rows().texts
        top.append(top_ngrams(table, features, False, (target.counts, texts), (pool.counts, pool_texts)))
    return SelectionModel(
        scorer=scorer,
        features=features,
        targets=tuple(summaries),
        target_counts=np.array([target.counts for target in fitted.targets]),
        pool_counts=pool.counts,
        kl_features=kl.KL_FEATURES,
        fitted_on=digest("compat", pool.name, [target.name for target in fitted.targets]),
        heldout=tuple(heldout),
        target_digests=np.empty(0, np.int64),
        top_ngrams=top,
    )
