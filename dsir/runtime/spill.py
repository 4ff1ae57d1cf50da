"""Sorting more records than fit in memory into partitions that do."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dsir.runtime.files import scratch
from dsir.stores.url import Place

BUFFER_BYTES = 32 << 20


class Spill:
    def __init__(self, folder: Place, dtype: np.dtype[Any], partitions: int) -> None:
        self._folder, self._dtype, self._partitions = folder, dtype, partitions
        self._waiting: list[tuple[NDArray[Any], NDArray[np.int64]]] = []
        self._held = 0
        self._bounds: list[NDArray[np.int64]] = []  # for each flush, where each partition's records begin

    def __enter__(self) -> Self:
        self._file = scratch(self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, records: NDArray[Any], partitions: NDArray[np.int64]) -> None:
        self._waiting.append((records, partitions))
        self._held += records.nbytes
        if self._held >= BUFFER_BYTES:
            self._flush()

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Each partition's records, once all have been added."""
        self._flush()
        for partition in range(self._partitions):
            data = bytearray()
            for bounds in self._bounds:
                self._file.seek(bounds[partition])
                data += self._file.read(bounds[partition + 1] - bounds[partition])
            yield np.frombuffer(data, self._dtype)

    def _flush(self) -> None:
        if self._waiting:
            records, partitions = map(np.concatenate, zip(*self._waiting, strict=True))
            sizes = np.bincount(partitions, minlength=self._partitions) * self._dtype.itemsize
            self._bounds.append(self._file.tell() + np.append(0, np.cumsum(sizes)))
            self._file.write(records[np.argsort(partitions, kind="stable")].tobytes())
            self._waiting, self._held = [], 0
