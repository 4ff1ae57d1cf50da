"""Random samples that do not depend on the order of work.

A document's random number is a function of its digest, or of its number in the pool. A sample is the rows
with the lowest such keys, so samples of parts can be gathered in any order, and merge into the sample of the
whole.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch, RowIndex
from dsir.simd.jit import Floats, Integers

ROW_BYTES = 64  # the memory that a document takes besides its text
_CUTOFF_TOLERANCE = 1e-4
_SIZES = ".sizes"  # the suffix of the stored array that holds a text column's sizes


def uniform(numbers: Integers, *labels: int | str) -> Floats:
    """Return a random number in (0, 1) for each of `numbers`. Other `labels` give independent ones.

    This is SplitMix64 (Steele, Lea and Flood 2014), whose state is a counter. The labels are hashed through
    `repr`, so they must be plain ints and strs. Selections depend on the results: neither this function
    nor the labels that a caller passes may ever change.
    """
    start = int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:8])
    state = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return ((state >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def gumbel(numbers: Integers, seed: int, target: int) -> Floats:
    """Return standard Gumbel noise for each of `numbers`, independent between seeds and between targets."""
    noise: Floats = -np.log(-np.log(uniform(numbers, "gumbel", seed, target)))
    return noise


def gumbel_of_copies(
    digests: Integers, indices: Integers, counts: Integers, seed: int, target: int
) -> Floats:
    """Return independent Gumbel noise for copies, given each one's index among the `counts` of its text.

    Gumbel noise is minus the log of an exponential variable. The least of c such variables is one of them
    divided by c, and each of the others is that plus a new one. The first is the one that `gumbel` gives the
    text, so no copy's noise is more than log c above it, and a text without copies keeps its noise.
    """
    least = -np.log(uniform(digests, "gumbel", seed, target)) / counts
    is_least = indices == (uniform(digests, "least copy", seed, target) * counts).astype(np.int64)
    excess = -np.log(uniform(digests + indices, "other copies", seed, target))
    noise: Floats = -np.log(np.where(is_least, least, least + excess))
    return noise


def inclusion_probabilities(
    logits: Floats, sizes: Floats, available: Floats, budget: float
) -> tuple[Floats, float]:
    """Return how many of each row's `available` copies a Gumbel top-k draw takes on average, and the cut-off.

    The cut-off is the one at which the `sizes` of the drawn rows are expected to add up to `budget`.
    """

    def expected_copies(cutoff: float) -> Floats:
        copies: Floats = -np.expm1(-np.exp(np.clip(logits - cutoff, -200, 5))) * available
        return copies

    def excess(cutoff: float) -> float:
        return float((expected_copies(cutoff) * sizes).sum() - budget)

    low = logits.min(initial=0) - 5
    high = logits.max(initial=0) + 100
    if excess(low) <= 0:
        return expected_copies(low), float(low)
    # By bisection, since importing SciPy's solvers takes longer than all of a run's calls.
    for _ in range(int(np.log2((high - low) / _CUTOFF_TOLERANCE))):
        middle = (low + high) / 2
        if excess(middle) > 0:
            low = middle
        else:
            high = middle
    cutoff = (low + high) / 2
    return expected_copies(cutoff), float(cutoff)


def lowest_keys(keys: Floats, sizes: Integers, max_bytes: float) -> Integers:
    """Return the indices of the rows with the lowest keys, in order, up to the one that reaches `max_bytes`.

    A row that is kept of a whole is also kept of any part, so parts can be trimmed before they are joined.
    """
    order = np.argsort(keys, kind="stable")
    return order[: np.searchsorted(np.cumsum(sizes[order] + ROW_BYTES), max_bytes) + 1]


class RowSample:
    """Documents in memory, as named columns of equal length. A column is an array or a batch of text."""

    def __init__(self, **columns: NDArray[Any] | Batch) -> None:
        self.columns = columns

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def texts(self) -> Batch:
        """The column `text`, or no texts if the sample has no columns."""
        return self["text"] if self.columns else Batch.of([])

    @property
    def cost(self) -> int:
        """The bytes that the sample counts for against a limit."""
        return len(self.texts.joined) + ROW_BYTES * len(self)

    def take(self, which: RowIndex) -> "RowSample":
        """Return the rows that a mask, indices or a slice choose."""
        taken = (c.take(which) if isinstance(c, Batch) else c[which] for c in self.columns.values())
        return RowSample(**dict(zip(self.columns, taken, strict=True)))

    @classmethod
    def join(cls, samples: Iterable["RowSample"]) -> "RowSample":
        """Concatenate samples that have the same columns, or none."""
        samples = [sample for sample in samples if sample.columns]
        if len(samples) == 1:
            return cls(**samples[0].columns)
        columns: dict[str, NDArray[Any] | Batch] = {}
        for name in samples[0].columns if samples else ():
            parts = [sample[name] for sample in samples]
            columns[name] = Batch.join(parts) if isinstance(parts[0], Batch) else np.concatenate(parts)
        return cls(**columns)

    def arrays(self, prefix: str) -> dict[str, NDArray[Any]]:
        """Return the columns as plain arrays for storing, under names that begin with `prefix`."""
        arrays: dict[str, NDArray[Any]] = {}
        for name, column in self.columns.items():
            if isinstance(column, Batch):
                arrays[prefix + name + _SIZES] = column.sizes
                column = np.asarray(column.joined)
            arrays[prefix + name] = column
        return arrays

    @classmethod
    def from_arrays(cls, prefix: str, arrays: Mapping[str, NDArray[Any]]) -> "RowSample":
        """Rebuild a sample from the result of `arrays`. Names without `prefix` are ignored."""
        columns: dict[str, NDArray[Any] | Batch] = {}
        for name, array in arrays.items():
            if name.startswith(prefix) and not name.removeprefix(prefix).endswith(_SIZES):
                sizes = arrays.get(name + _SIZES)
                columns[name[len(prefix) :]] = array if sizes is None else Batch.from_sizes([array], sizes)
        return cls(**columns)


class Reservoir:
    """A random sample of about `max_bytes`: of the documents added, those whose column `key` is lowest.

    With `distinct`, documents with the same key are copies, of which one is kept.
    """

    def __init__(self, max_bytes: int, distinct: bool = False) -> None:
        self._max_bytes = max_bytes
        self._distinct = distinct
        self._parts: list[RowSample] = []
        self._cost = 0
        self._trimmed: RowSample | None = None
        self.limit = 1.0  # no document with a higher key can enter the sample

    def add(self, sample: RowSample) -> None:
        """Offer documents to the sample."""
        self._parts.append(sample)
        self._cost += sample.cost
        self._trimmed = None
        if self._cost > 2 * self._max_bytes:
            self.rows()

    def shrink(self, max_bytes: int) -> None:
        """Lower the size of the sample to `max_bytes`, unless it is lower already."""
        if max_bytes < self._max_bytes:
            self._max_bytes = max_bytes
            self.add(RowSample())

    def rows(self) -> RowSample:
        """Return the sample in order of key, so that its first rows are a random sample too."""
        if self._trimmed is not None:
            return self._trimmed
        sample = RowSample.join(self._parts)
        if len(sample):
            keys = sample["key"]
            rows = np.unique(keys, return_index=True)[1] if self._distinct else np.arange(len(sample))
            sample = sample.take(rows[lowest_keys(keys[rows], sample.texts.sizes[rows], self._max_bytes)])
            if sample.cost >= self._max_bytes:
                self.limit = sample["key"][-1]
        self._parts = [sample]
        self._cost = min(sample.cost, self._max_bytes)
        self._trimmed = sample
        return sample


def is_among(values: NDArray[Any], in_order: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each of the `values` is in the sorted array `in_order`."""
    if not len(in_order):
        return np.zeros(len(values), bool)
    return np.asarray(in_order.take(np.searchsorted(in_order, values), mode="clip") == values)
