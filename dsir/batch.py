"""A batch: many strings in one buffer, so that no Python object is made for a document."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from dsir.simd.jit import Bytes, Integers, kernel
from dsir.simd.vectors import WIDTH, copy64

# Kernels load and store whole vectors, so a buffer goes on this far past its last byte. What the
# spare bytes hold never affects a result.
PAD = 2 * WIDTH

RowIndex = np.typing.NDArray[np.bool_] | Integers | slice  # a choice of items: a mask, indices or a slice


def padded(size: int) -> Bytes:
    """Allocate a buffer in which kernels can work on `size` bytes."""
    return np.empty(size + PAD, np.uint8)


@dataclass(frozen=True)
class Batch:
    """Arrow's string layout: item k is the UTF-8 in `data[offsets[k]:offsets[k + 1]]`."""

    data: Bytes
    offsets: Integers

    def __post_init__(self) -> None:
        if self.offsets[0] < 0 or (self.sizes < 0).any() or self.offsets[-1] + PAD > len(self.data):
            raise ValueError(f"offsets must rise, and end {PAD} bytes before the buffer does")

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Batch":
        """Make a batch of strings."""
        return cls.of_bytes([text.encode() for text in texts])

    @classmethod
    def of_bytes(cls, encoded: Sequence[bytes]) -> "Batch":
        """Make a batch of strings that are already encoded."""
        data = np.frombuffer(bytearray().join([*encoded, bytes(PAD)]), np.uint8)
        return cls(data, np.fromiter(accumulate(map(len, encoded), initial=0), np.int64))

    @classmethod
    def gather(cls, data: Bytes, starts: Integers, sizes: Integers) -> "Batch":
        """Copy the byte ranges at `starts` of a padded buffer into a batch."""
        if (starts < 0).any() or (sizes < 0).any() or (starts + sizes + PAD > len(data)).any():
            raise ValueError("a byte range lies outside the buffer")
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        out = padded(offsets[-1])
        _gather(data, np.ascontiguousarray(starts), offsets, out)
        return cls(out, offsets)

    @classmethod
    def from_sizes(cls, parts: Sequence[Bytes | memoryview], sizes: Integers) -> "Batch":
        """Make a batch of items with the given sizes, which lie end to end in the parts."""
        data = np.concatenate([*parts, np.zeros(PAD, np.uint8)])
        return cls(data, np.concatenate([[0], np.cumsum(sizes)]))

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Concatenate batches."""
        sizes = np.concatenate([batch.sizes for batch in batches])
        return cls.from_sizes([batch.joined for batch in batches], sizes)

    @classmethod
    def side_by_side(cls, batches: Sequence["Batch"], between: str) -> "Batch":
        """Make a batch whose item k is item k of every batch, joined with the separator `between`."""
        if len(batches) == 1:
            return batches[0]
        separators = cls.of([between] * len(batches[0]))
        parts = [part for batch in batches for part in (separators, batch)][1:]
        whole = cls.join(parts)
        interleaved = whole.take(np.arange(len(whole)).reshape(len(parts), -1).T.ravel())
        return cls(interleaved.data, interleaved.offsets[:: len(parts)].copy())

    def __getitem__(self, item: int) -> str:
        return str(self.data.data[self.offsets[item] : self.offsets[item + 1]], "utf-8")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Integers:
        """The number of bytes in each item."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def joined(self) -> memoryview:
        """All the items, end to end."""
        return self.data.data[self.offsets[0] : self.offsets[-1]]

    def emptied(self, which: np.typing.NDArray[np.bool_]) -> "Batch":
        """Return the batch with an empty string in place of each item in the mask `which`."""
        if not which.any():
            return self
        return Batch.gather(self.data, self.offsets[:-1], np.where(which, 0, self.sizes))

    def take(self, which: RowIndex) -> "Batch":
        """Copy the chosen items into a new batch."""
        return Batch.gather(self.data, self.offsets[:-1][which], self.sizes[which])


@kernel
def _gather(data: Bytes, starts: Integers, offsets: Integers, out: Bytes) -> None:
    for item in range(len(starts)):
        for done in range(0, offsets[item + 1] - offsets[item], WIDTH):
            copy64(data, starts[item] + done, out, offsets[item] + done)
