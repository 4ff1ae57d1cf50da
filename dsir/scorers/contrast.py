"""The classifier in `match`'s table, which tells passages of the target from passages of the pool.

A ratio of frequencies counts each n-gram in full, so a phrase that many examples share outweighs their topic.
A classifier divides the weight among n-grams that occur together. The pool's passages are cut to the lengths
of the target's, or it would learn only that a question is shorter than a web page.
"""

import numpy as np

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.features.ngrams import Features
from dsir.sampling import uniform
from dsir.scorers.regression import SparseMatrix, SparseRows, fit_logistic
from dsir.simd.jit import Floats, Integers

_PASSAGE_WORDS = 128
_MAX_PASSAGE_BYTES = 2048  # for text whose words are very long
_MAX_TARGET_PASSAGES = 3000
_POOL_PASSAGES = 6000
_PENALTY = 0.1
_TOLERANCE = 1e-3


def classifier_table(features: Features, target: Batch, pool: Batch) -> Floats:
    """Return a logistic model's weight for each bucket, given some documents of the target and of the pool.

    The weights are all 0 if either has no text.
    """
    table = np.zeros(features.buckets)
    if not len(target.joined) or not len(pool.joined):
        return table
    wanted = target_passages(target)
    others = pool_passages(pool, wanted.sizes)
    ngrams = features.extract(Batch.join([wanted, others]), fresh=True, listing=True)
    if not len(ngrams.listed):
        return table
    buckets, columns = np.unique(ngrams.listed, return_inverse=True)
    rows = SparseRows(ngrams.bounds, columns.astype(np.uint32), np.ones(len(columns), np.uint8))
    matrix = _scaled_matrix(rows, len(buckets))
    class_sizes = np.array([len(wanted), len(others)])
    labels = np.repeat([1.0, 0.0], class_sizes)
    weights = np.repeat(class_sizes.mean() / class_sizes, class_sizes)
    model = fit_logistic(matrix, labels, _PENALTY, weights, _TOLERANCE)
    table[buckets] = model.coefficients * matrix.column_scales
    return table


def target_passages(target: Batch) -> Batch:
    """Cut the documents into passages, and return those that are not empty, or a random sample of them."""
    chunks = Documents.of(target, _PASSAGE_WORDS).texts
    filled = np.flatnonzero(chunks.sizes)
    chosen = filled[np.argsort(uniform(filled, "target passages"))[:_MAX_TARGET_PASSAGES]]
    return _excerpts(
        chunks, chosen, np.zeros_like(chosen), np.minimum(chunks.sizes[chosen], _MAX_PASSAGE_BYTES)
    )


def pool_passages(pool: Batch, sizes: Integers) -> Batch:
    """Return passages from random places in evenly spaced documents, with each of the `sizes` in turn."""
    numbers = np.arange(_POOL_PASSAGES)
    documents = numbers * len(pool) // _POOL_PASSAGES
    available = pool.sizes[documents]
    lengths = np.minimum(sizes[numbers % len(sizes)], available)
    starts = uniform(numbers, "pool passages") * (available - lengths + 1)
    return _excerpts(pool, documents, starts.astype(np.int64), lengths)


def _excerpts(texts: Batch, documents: Integers, starts: Integers, sizes: Integers) -> Batch:
    """Return a range of bytes of each of `documents`, without any character that the range cuts."""
    firsts = (texts.offsets[documents] + starts).tolist()
    ranges = (texts.data[first : first + size] for first, size in zip(firsts, sizes.tolist(), strict=True))
    return Batch.of(part.tobytes().decode(errors="ignore") for part in ranges)


def _scaled_matrix(rows: SparseRows, width: int) -> SparseMatrix:
    """Scale each row by its length and each column by its rarity, to a mean squared row norm of about 1.

    Without the columns' scales, the penalty would leave little weight to any but the commonest words.
    """
    matrix = SparseMatrix.of(rows, width)
    row_scales = (np.diff(rows.bounds) + 1.0) ** -0.5
    column_scales = (matrix.transposed_times(row_scales) + 1) ** -0.5
    squares = (matrix.transposed_times(row_scales**2) * column_scales**2).sum()
    column_scales *= np.sqrt(len(row_scales) / squares)
    return SparseMatrix(matrix.block, matrix.first_rows, row_scales, column_scales)
