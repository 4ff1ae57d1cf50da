"""A histogram of documents' lengths, from which their mean length can be told after a cut at any length."""

from collections.abc import Sequence

import numpy as np

from dsir.compiled.jit import Integers

# Each bin ends at 1.19 times its start. Only the bin that a cut falls in is inexact, by under 5%.
_BINS_PER_DOUBLING = 4
BINS = 1 + 32 * _BINS_PER_DOUBLING


def histograms(tokens: Integers, owners: Integers, domains: int) -> Integers:
    """Count documents by length. Document k has `tokens[k]` tokens and is of the domain `owners[k]`.

    Returns domains × BINS × 2: the number of documents in each bin, and the sum of their tokens.
    """
    bins = np.ceil(_BINS_PER_DOUBLING * np.log2(tokens + 1)).astype(np.int64)
    cells = owners * BINS + np.minimum(bins, BINS - 1)
    documents = np.bincount(cells, minlength=domains * BINS)
    sums = np.bincount(cells, tokens, domains * BINS).astype(np.int64)
    return np.stack([documents, sums], axis=1).reshape(domains, BINS, 2)


def mean_cut_length(bins: Sequence[Sequence[int]], mean: float, cut: float) -> float:
    """The mean of min(length, `cut`) over documents whose mean length is `mean`.

    `bins` are pairs of documents and tokens, as in `histograms`, and give only the shape of the distribution:
    they may count another tokenizer's tokens. Without any, all documents are taken to be equally long.
    """
    documents, tokens = np.array(bins, float).reshape(-1, 2).T
    if not (documents.any() and tokens.any()):
        return min(mean, cut)
    scaled = tokens * mean * documents.sum() / tokens.sum()
    return float(np.minimum(scaled, cut * documents).sum() / documents.sum())
