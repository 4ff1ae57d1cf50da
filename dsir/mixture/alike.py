"""Groups of domains that their text cannot tell apart.

Small samples of one distribution differ by chance. Every method would turn that noise into weight, and the
most unusual of many domains would get much of the weight. So the domains are first arranged in a tree by
their words. A branch stays one group unless a permutation test shows that its documents were not assigned
to its domains at random.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.ngrams import Features
from dsir.simd.jit import Floats, Integers

_FEATURES = Features(ngrams=2, buckets=1 << 18)
_DIMENSIONS = 512
_MAX_DOCUMENTS = 32_000  # of all domains together
_MAX_DOCUMENTS_PER_DOMAIN = 1000
_COMMON = 0.01  # an n-gram in this share of the documents has half the full weight
_MIN_DOCUMENTS = 16  # fewer have too few permutations to show a difference, so they are not called alike
_PERMUTATIONS = 999  # so each of the two statistics separates alike domains once in a thousand tests
# The test ends early once a statistic is this many times the highest of this many permutations.
_CLEAR_FACTOR = 5
_CLEAR_PERMUTATIONS = 20

_Vectors = NDArray[np.float32]


def alike_groups(documents: Sequence[Batch]) -> Integers:
    """Find the domains that are alike.

    `documents` has a batch of independent texts for each of two or more domains, in a random order.
    Returns each domain's group. Groups are numbered from 0, in the order of their first domains.
    """
    from scipy.cluster.hierarchy import linkage, to_tree

    per_domain = min(_MAX_DOCUMENTS // len(documents), _MAX_DOCUMENTS_PER_DOMAIN)
    vectors = _vectors([batch.take(slice(per_domain)) for batch in documents])
    first_of_group = np.arange(len(documents))
    branches = [to_tree(linkage(_distances(vectors), "complete"))]
    while branches:
        branch = branches.pop()
        if branch.is_leaf():
            continue
        domains = sorted(branch.pre_order())
        if _differ([vectors[domain] for domain in domains]):
            branches += [branch.left, branch.right]
        else:
            first_of_group[domains] = domains[0]
    return np.unique(first_of_group, return_inverse=True)[1]


def _vectors(documents: Sequence[Batch]) -> list[_Vectors]:
    """Return, for each domain, a unit vector for each document: its n-grams, hashed with signs."""
    extracted = [_FEATURES.extract(batch, fresh=True, listing=True) for batch in documents]
    frequencies = np.zeros(_FEATURES.buckets)
    for ngrams in extracted:
        frequencies += np.bincount(ngrams.listed, minlength=_FEATURES.buckets)
    # A rare n-gram tells of its document, not of its domain.
    commonness = frequencies / (frequencies + max(_COMMON * sum(map(len, documents)), 2))
    signs = np.where(np.arange(_FEATURES.buckets) // _DIMENSIONS % 2, -1, 1)
    values = commonness * signs
    vectors = []
    for ngrams in extracted:
        count = len(ngrams.tokens)
        rows = np.repeat(np.arange(count), np.diff(ngrams.bounds))
        cells = rows * _DIMENSIONS + ngrams.listed % _DIMENSIONS
        sums = np.bincount(cells, values[ngrams.listed], count * _DIMENSIONS).reshape(count, _DIMENSIONS)
        lengths = np.linalg.norm(sums, axis=1, keepdims=True)
        vectors.append((sums / np.where(lengths, lengths, 1)).astype(np.float32))
    return vectors


def _distances(domains: Sequence[_Vectors]) -> Floats:
    """Return the squared distances between the domains' means, less sampling noise, in `pdist`'s order."""
    from scipy.spatial.distance import pdist

    centres = np.array([vectors.mean(axis=0) for vectors in domains])
    noise = np.array([vectors.var(axis=0).sum() / max(len(vectors) - 1, 1) for vectors in domains])
    left, right = np.triu_indices(len(domains), 1)
    distances: Floats = pdist(centres, "sqeuclidean") - noise[left] - noise[right]
    distances -= distances.min()  # SciPy takes none below 0, and only their order counts
    return distances


def _differ(domains: Sequence[_Vectors]) -> bool:
    """Test whether documents are more similar within their domains than under every random permutation.

    One statistic is the highest similarity within a domain, which finds a few domains that differ much.
    The other is the sum over the domains, which finds many that differ a little.
    """
    from scipy.sparse import csr_matrix

    vectors = np.concatenate(domains)
    if len(vectors) < _MIN_DOCUMENTS:
        return True
    vectors -= vectors.mean(axis=0)
    squares = np.einsum("ij,ij->i", vectors, vectors)
    counts = np.array([len(domain) for domain in domains])
    bounds = np.concatenate([[0], np.cumsum(counts)])
    pairs = counts * (counts - 1.0)
    # Centring makes the mean product of two different documents slightly negative.
    expected = -pairs * squares.mean() / (len(vectors) - 1)

    def statistics(order: Integers) -> Floats:
        members = csr_matrix((np.ones(len(order), np.float32), order, bounds))
        sums = members @ vectors
        products = np.einsum("ij,ij->i", sums, sums) - members @ squares
        similarity = (products - expected) / np.sqrt(np.maximum(pairs, 1))
        return np.array([similarity.max(), similarity.sum()])

    observed = statistics(np.arange(len(vectors)))
    random = np.random.default_rng(0)
    highest = np.zeros(2)
    for done in range(1, _PERMUTATIONS + 1):
        highest = np.maximum(highest, statistics(random.permutation(len(vectors))))
        # The margin is for rounding: a permutation that only reorders each domain must count as a tie.
        if (observed <= highest * 1.001 + 1e-5).all():
            return False
        if done >= _CLEAR_PERMUTATIONS and (observed > _CLEAR_FACTOR * highest).any():
            break
    return True
