"""Counting datasets as the package does, and the dsir model that such counts make."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.compat.examples import Input, Strand, strands_of
from dsir.compat.hashing import Hashing
from dsir.compat.workers import results
from dsir.errors import DsirError, some_of
from dsir.features.ngrams import Features
from dsir.reporting import kl
from dsir.reporting.top_ngrams import top_ngrams
from dsir.runtime.executor import Progress
from dsir.runtime.ledger import digest, sparse
from dsir.sampling import Reservoir, RowSample
from dsir.scorers.dsir import DsirScorer
from dsir.scorers.model import HeldoutCounts, SelectionModel, TargetSummary
from dsir.simd.jit import Floats, Integers

_SAMPLE_BYTES = 2 << 20  # for a saved model's report, and for the names of its n-grams


@dataclass
class Counted:
    name: str
    counts: Integers
    documents: int = 0
    sample: Reservoir = field(default_factory=lambda: Reservoir(_SAMPLE_BYTES))


class Fit(NamedTuple):
    pool: Counted
    targets: list[Counted]


def count(inputs: Sequence[Input], hashing: Hashing, most: int | None, num_proc: int) -> Counted:
    """Each strand stops after the text that brings it past its part of `most` n-grams."""
    strands, role = strands_of(inputs, num_proc), inputs[0].role
    task = partial(_count, hashing, None if most is None else most // len(strands))
    in_threads = bool(hashing.features and inputs[0].texts_in)
    total = _nothing(some_of([its.name for its in inputs]), hashing)
    for part in results(task, strands, f"Counting the {role} data", num_proc, in_threads):
        total.counts += part.counts
        total.documents += part.documents
        total.sample.add(part.sample.rows())
    if not total.counts.any():
        raise DsirError(
            f"The {role} dataset {total.name} is empty: it has no text.\n"
            f"Check {role}_datasets and {role}_parse_example_fn."
        )
    total.sample.rows()
    return total


def _nothing(name: str, hashing: Hashing) -> Counted:
    return Counted(name, np.zeros(hashing.buckets, np.int64))


def _count(hashing: Hashing, most: int | None, strand: Strand, progress: Progress) -> Counted:
    found, total, rng = _nothing(strand.name, hashing), 0, np.random.default_rng(strand.number)
    for batch in strand.batches(progress):
        grams = hashing.count(batch, found.counts)
        if full := most is not None and total + grams.sum() > most:
            wanted, surplus = np.cumsum(grams) - grams <= most - total, np.zeros_like(found.counts)
            hashing.count(batch.take(~wanted), surplus)
            found.counts -= surplus
            grams *= wanted
        total, lots = total + int(grams.sum()), rng.random(len(batch))
        found.documents += int(np.count_nonzero(grams))
        found.sample.add(RowSample(text=batch, key=lots).take((grams > 0) & (lots < found.sample.limit)))
        if full:
            break
    found.sample.rows()
    return found


def model_of(features: Features, fit: Fit, tables: Floats) -> SelectionModel:
    pool, targets = fit
    judged = [kl.grouped_counts(its.sample.rows().texts, kl.KL_FEATURES) for its in targets]
    # A text has one n-gram fewer of each greater length.
    surplus = features.ngrams * (features.ngrams - 1) // 2
    tokens = [(int(its.counts.sum()) + surplus * its.documents) // features.ngrams for its in targets]
    pools = pool.counts, pool.sample.rows().texts
    return SelectionModel(
        scorer=DsirScorer(features, tables),
        features=features,
        targets=tuple(
            TargetSummary(its.name, 1.0, its.documents, n, 0, True)
            for its, n in zip(targets, tokens, strict=True)
        ),
        target_counts=np.array([its.counts for its in targets]),
        pool_counts=pool.counts,
        kl_features=kl.KL_FEATURES,
        fitted_on=digest("compat", pool.name, [its.name for its in targets]),
        heldout=tuple(
            HeldoutCounts(its.name, k, tokens[k], sparse(judged[k].ravel()), its.counts)
            for k, its in enumerate(targets)
        ),
        target_digests=np.empty(0, np.int64),
        top_ngrams=[
            top_ngrams(table, features, False, (its.counts, its.sample.rows().texts), pools)
            for table, its in zip(tables, targets, strict=True)
        ],
    )
