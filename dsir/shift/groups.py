"""The groups of a data set's rows, numbered from the user's labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dsir.errors import DataError
from dsir.shift.linear import check_length, to_pandas
from dsir.simd.jit import Floats, Integers


@dataclass(frozen=True)
class Groups:
    labels: Sequence[Any]  # sorted; tuples, if the groups were given as several columns
    codes: Integers  # each row's index into `labels`

    @classmethod
    def from_labels(cls, labels: Any, rows: int, name: str = "groups", matrix_name: str = "X") -> "Groups":
        """Number a label for each row, or a table's combinations of values. The names are for errors."""
        try:
            table = pd.DataFrame(list(labels) if isinstance(labels, tuple) else to_pandas(labels))
        except (TypeError, ValueError):
            table = pd.DataFrame()
        if not table.shape[1]:
            raise DataError(
                f"{name} must have a label for each row of {matrix_name}, or be a table of such columns."
            )
        check_length(name, len(table), rows, matrix_name)
        table = table.reset_index(drop=True)
        missing = table.isna().any(axis=1).to_numpy()
        if missing.any():
            raise DataError(
                f"{name} has no label in row {missing.argmax():,}. Give such rows a group, or drop them."
            )
        table.columns = range(table.shape[1])
        grouped = table.groupby(list(table.columns), observed=True)
        return cls(grouped.size().index.tolist(), grouped.ngroup().to_numpy(np.int64))

    @cached_property
    def sizes(self) -> Integers:
        return np.bincount(self.codes, minlength=len(self.labels))

    def means(self, values: Floats) -> Floats:
        """Return each group's mean of the rows' `values`, or NaN for a group without rows."""
        sizes = self.sizes
        means: Floats = np.bincount(self.codes, values, len(sizes)) / np.where(sizes, sizes, np.nan)
        return means

    def take(self, rows: Any) -> "Groups":
        """Return the groups of these rows, numbered as before."""
        return Groups(self.labels, self.codes[rows])

    def members(self) -> list[Integers]:
        """Return the indices of each group's rows."""
        return np.split(np.argsort(self.codes, kind="stable"), np.cumsum(self.sizes)[:-1])

    def require(self, labels: Iterable[Any], fix: str) -> None:
        """Raise an error that ends with the advice `fix`, unless all of `labels` are among the groups."""
        present = set(self.labels)
        for label in labels:
            if label not in present:
                raise DataError(f"The group {label!r} is empty: it has no training rows. {fix}")
