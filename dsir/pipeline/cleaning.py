"""Taking the copies and the leaks out of a sample of the pool, so that a fit sees what could be selected."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dsir.batch import Batch
from dsir.features.words import Words
from dsir.filters.base import KEPT
from dsir.filters.contamination import Contamination
from dsir.filters.copies import NO_OWNER, Sketches, find_copies
from dsir.io import stream
from dsir.runtime.executor import Threads
from dsir.scorers.base import PoolSample
from dsir.simd.jit import Floats, Integers

_FEW_COPIES = 0.01  # of a sample's bytes


def cleaned(sample: PoolSample, dedupe: bool, contamination: Contamination, threads: Threads) -> PoolSample:
    """Return the sample without its leaks, and with `dedupe` without its copies. Its counts do not change."""
    sample = without_leaks(sample, contamination, threads)
    return without_copies(sample, threads) if dedupe else sample


def without_copies(sample: PoolSample, threads: Threads) -> PoolSample:
    """Return the sample with each text once, and without near-copies of documents that have lower keys."""
    if not len(sample.kept):
        return sample
    sketches = threads.call_each(
        lambda texts: Sketches.of(texts, Words.of(texts)), _blocks(sample.kept.texts)
    )
    order = np.argsort(sample.kept["keys"].min(axis=1), kind="stable")
    kept = sample.kept.take(find_copies(Sketches.join(sketches), np.argsort(order)) == NO_OWNER)
    kept.columns |= {"extra_bytes": kept["extra_bytes"] / kept["copies"], "copies": np.ones(len(kept))}
    return replace(sample, kept=kept)


def without_leaks(sample: PoolSample, contamination: Contamination, threads: Threads) -> PoolSample:
    """Return the sample without the documents that `contamination` drops."""
    if not (len(sample.kept) and contamination.drops_rows):
        return sample
    is_kept = (
        np.concatenate(threads.call_each(contamination.drop_reasons, _blocks(sample.kept.texts))) == KEPT
    )
    return sample if is_kept.all() else replace(sample, kept=sample.kept.take(is_kept))


def recounted(clean: PoolSample, sample: PoolSample, fresh: bool) -> PoolSample:
    """Return `clean`, which is what is left of a random `sample`, with n-gram counts to match.

    The counts may be of more text than was kept. They then stay, less what was taken out, if that is little.
    """
    if not len(clean.kept):
        return clean
    left = np.zeros(len(sample.kept))
    left[np.isin(sample.kept["digest"][:, 0], clean.kept["digest"][:, 0])] = clean.kept["copies"]
    removed = sample.kept["copies"] - left
    sizes = sample.kept.texts.sizes
    if (removed * sizes).sum() > _FEW_COPIES * sizes.sum():
        return replace(clean, counts=_counts(sample, left, fresh))
    return replace(clean, counts=sample.counts - _counts(sample, removed, fresh))


def _counts(sample: PoolSample, copies: Floats, fresh: bool) -> Integers:
    """Return the n-gram counts of so many copies of each kept document."""
    counts = sample.features.zeros()
    sample.features.extract(sample.kept.texts.take(copies > 0), fresh=fresh, counts=counts)
    repeated = copies > 1
    ngrams = sample.features.extract(sample.kept.texts.take(repeated), fresh=fresh, listing=True)
    weights = np.repeat(copies[repeated] - 1, np.diff(ngrams.bounds))
    return counts + np.bincount(ngrams.listed, weights, len(counts)).astype(np.int64)


def _blocks(texts: Batch) -> Iterator[Batch]:
    """Yield consecutive texts about a block at a time, without copying them."""
    firsts = np.unique(texts.offsets[:-1] // stream.BLOCK_BYTES, return_index=True)[1]
    for first, stop in zip(firsts, [*firsts[1:], len(texts)], strict=True):
        yield Batch(texts.data, texts.offsets[first : stop + 1])
