"""Domains for a pool without labels: k-means on the directions of rows' words, after TF-IDF and an SVD.

All of that is linear in a row's counts, and its length does not change the nearest direction. So each
cluster is one table, and a row belongs to the one whose sum over its words is greatest.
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
_DIMENSIONS, _WORDS = 100, 8


@dataclass(frozen=True)
class Clusters:
    tables: Floats

    @classmethod
    def fit(cls, rows: Batch, count: int) -> "Clusters":
        from scipy.sparse import csr_matrix
        from sklearn.cluster import KMeans
        from sklearn.feature_extraction.text import TfidfTransformer
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd
        from threadpoolctl import threadpool_limits

        walked = FEATURES.extract(rows, fresh=True, listing=True)
        entries = np.ones(len(walked.listed)), walked.listed, walked.bounds
        counts = csr_matrix(entries, (len(rows), FEATURES.buckets))[walked.tokens > 0]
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
            lengths = walked.tokens[walked.tokens > 0]
            means = KMeans(count, n_init=10, random_state=0).fit(points, sample_weight=lengths)
            largest = np.argsort(-np.bincount(means.labels_, lengths, count), kind="stable")
            tables = normalize(means.cluster_centers_[largest]) @ axes * weighting.idf_
        return cls(tables.astype(np.float32).astype(np.float64))

    @property
    def names(self) -> list[str]:
        return [f"cluster-{k:0{len(str(len(self.tables) - 1))}d}" for k in range(len(self.tables))]

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.tables).data).hexdigest()

    def assign(self, rows: Batch) -> Integers:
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


def telling_words(samples: list[Batch]) -> list[list[str]]:
    """For each sample, the words that add most to its KL divergence from the mean of all."""

    def shares_of(sample: Batch) -> Floats:
        counts = FEATURES.zeros()
        FEATURES.extract(sample, fresh=True, counts=counts)
        shares: Floats = counts / max(counts.sum(), 1) + 1e-12
        return shares

    mean, found = sum(map(shares_of, samples)) / len(samples), []
    for sample in samples:
        shares = shares_of(sample)
        best = np.argsort(-shares * np.log(shares / mean), kind="stable")[: 5 * _WORDS].tolist()
        names = top_ngrams.names(best, sample, FEATURES)
        found.append([names[k] for k in best if any(map(str.isalpha, names.get(k, "")))][:_WORDS])
    return found
