"""Users' group labels, as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dsir.errors import DataError
from dsir.shift.linear import in_pandas, same_length
from dsir.simd.jit import Floats, Integers


@dataclass(frozen=True)
class Groups:
    labels: Sequence[Any]  # sorted; tuples, if several columns were crossed
    codes: Integers  # each row's place among the labels

    @classmethod
    def of(cls, given: Any, rows: int, name: str = "groups", of: str = "X") -> "Groups":
        """From a label for each row, or a table whose columns are crossed."""
        try:
            table = pd.DataFrame(list(given) if isinstance(given, tuple) else in_pandas(given)).reset_index(
                drop=True
            )
        except (TypeError, ValueError):
            table = pd.DataFrame()
        if not table.shape[1]:
            raise DataError(f"{name} must have a label for each row of {of}, or be a table of such columns.")
        same_length(name, len(table), rows, of)
        if (missing := table.isna().any(axis=1).to_numpy()).any():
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
        """NaN for a group without rows."""
        sizes = self.sizes
        means: Floats = np.bincount(self.codes, values, len(sizes)) / np.where(sizes, sizes, np.nan)
        return means

    def take(self, rows: Any) -> "Groups":
        return Groups(self.labels, self.codes[rows])

    def members(self) -> list[Integers]:
        return np.split(np.argsort(self.codes, kind="stable"), np.cumsum(self.sizes)[:-1])


def refuse_empty(groups: Groups, wanted: Any, fix: str) -> None:
    present = set(groups.labels)
    for label in wanted:
        if label not in present:
            raise DataError(f"The group {label!r} is empty: it has no training rows. {fix}")
