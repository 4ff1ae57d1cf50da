"""Domains for a pool without labels: k-means on the directions of rows' words, after TF-IDF and an SVD.

TF-IDF and the SVD are linear in a row's word counts, and a row's length does not change which direction is
nearest. So each cluster is one table of a number for each hashed word, and a row belongs to the cluster
whose table has the greatest sum over the row's words.
"""

import hashlib
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, check_format_version
from dsir.features.ngrams import Features
from dsir.reporting import top_ngrams
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath

FORMAT_VERSION = 1
FEATURES = Features(ngrams=1, buckets=1 << 16)
_DIMENSIONS = 100
_WORDS_SHOWN = 8


@dataclass(frozen=True)
class Clusters:
    tables: Floats  # clusters × buckets, the largest cluster first

    @classmethod
    def fit(cls, rows: Batch, count: int) -> "Clusters":
        """Find `count` clusters in a sample of the pool's rows."""
        from scipy.sparse import csr_matrix
        from sklearn.cluster import KMeans
        from sklearn.feature_extraction.text import TfidfTransformer
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd
        from threadpoolctl import threadpool_limits

        words = FEATURES.extract(rows, fresh=True, listing=True)
        entries = (np.ones(len(words.listed)), words.listed, words.bounds)
        counts = csr_matrix(entries, (len(rows), FEATURES.buckets))[words.tokens > 0]
        counts.sum_duplicates()
        too_few = DsirError(f"The pool has too few different rows for {count:,} clusters. Lower --clusters.")
        if counts.shape[0] < count:
            raise too_few
        with threadpool_limits(1):  # threads would change the rounding, and with it the clusters
            weighting = TfidfTransformer().fit(counts)
            vectors = weighting.transform(counts)
            axes = randomized_svd(vectors, max(_DIMENSIONS, count), n_iter=3, random_state=0)[2]
            points = normalize(vectors @ axes.T)
            if len(np.unique(points.round(6), axis=0)) < count:
                raise too_few
            # Weights are shares of tokens, so a long row counts for more.
            lengths = words.tokens[words.tokens > 0]
            kmeans = KMeans(count, n_init=10, random_state=0).fit(points, sample_weight=lengths)
            by_size = np.argsort(-np.bincount(kmeans.labels_, lengths, count), kind="stable")
            tables = normalize(kmeans.cluster_centers_[by_size]) @ axes * weighting.idf_
        return cls(tables.astype(np.float32).astype(np.float64))

    @property
    def names(self) -> list[str]:
        digits = len(str(len(self.tables) - 1))
        return [f"cluster-{k:0{digits}d}" for k in range(len(self.tables))]

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.tables).data).hexdigest()

    def assign(self, rows: Batch) -> Integers:
        """Return the index of each row's cluster."""
        nearest: Integers = FEATURES.extract(rows, fresh=True, tables=self.tables).sums.argmax(axis=0)
        return nearest

    def write(self, file: BinaryIO) -> None:
        np.savez_compressed(file, format_version=FORMAT_VERSION, tables=self.tables.astype(np.float32))

    @classmethod
    def load(cls, path: AnyPath) -> "Clusters":
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                check_format_version(path, int(stored["format_version"]), FORMAT_VERSION)
                return cls(stored["tables"].astype(np.float64).reshape(-1, FEATURES.buckets))
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DsirError(f"{path} is damaged. `dsir mix --clusters` writes it.") from error


def distinctive_words(samples: list[Batch]) -> list[list[str]]:
    """Return, for each sample, the words that add most to its KL divergence from the mean of all."""

    def shares_of(sample: Batch) -> Floats:
        counts = FEATURES.zeros()
        FEATURES.extract(sample, fresh=True, counts=counts)
        shares: Floats = counts / max(counts.sum(), 1) + 1e-12
        return shares

    mean = sum(map(shares_of, samples)) / len(samples)
    words = []
    for sample in samples:
        shares = shares_of(sample)
        best = np.argsort(-shares * np.log(shares / mean), kind="stable")[: 5 * _WORDS_SHOWN].tolist()
        names = top_ngrams.names(best, sample, FEATURES)
        words.append([names[k] for k in best if any(map(str.isalpha, names.get(k, "")))][:_WORDS_SHOWN])
    return words
