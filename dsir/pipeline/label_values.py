"""Turning the values of --label-field into numbers, and saying what is wrong with any that are no labels."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dsir.errors import DsirError, some_of
from dsir.io.records import field_names, nearest_name, record_of, why_no_label
from dsir.io.rows import RowBlock
from dsir.io.sources import Source
from dsir.io.values import number_of, shown
from dsir.logs import Log
from dsir.simd.jit import Floats

log = Log(__name__)

_MAX_COUNTED_VALUES = 1_000  # once a shard has this many different values, it counts no new ones
_LISTED_VALUES = 30


@dataclass
class LabelTally:
    """What consecutive rows had in the label field."""

    usable: int = 0  # rows with a label and a text
    unusable: int = 0
    with_value: int = 0
    names: int = 0  # rows whose value is no number, although no --label is given
    values: Counter[str] = field(default_factory=Counter)
    first_unusable: str = ""  # its file, line and problem
    first_name: str = ""  # likewise
    no_such_field: DsirError | None = None  # for the case that no row has a value

    def add(self, later: "LabelTally") -> None:
        """Add the tally of the rows that come next."""
        self.usable += later.usable
        self.unusable += later.unusable
        self.with_value += later.with_value
        self.names += later.names
        self.values += later.values
        self.first_unusable = self.first_unusable or later.first_unusable
        self.first_name = self.first_name or later.first_name
        self.no_such_field = self.no_such_field or later.no_such_field


@dataclass(frozen=True)
class LabelField:
    """The field that holds the labels of `source`. With a `wanted` class, that is 1 and any other is 0."""

    source: Source
    name: str
    wanted: str | None

    def read(self, block: RowBlock, has_text: NDArray[np.bool_], tally: LabelTally) -> Floats:
        """Return each row's label, or NaN if the row is unusable, and add the rows to `tally`."""
        strings = block.strings(self.name)
        values = [strings[row].strip() for row in range(len(strings))]
        numbers = np.array(list(map(number_of, values)), np.float64)
        has_value = ~np.isnan(numbers)
        if self.wanted is None:
            labels = numbers
        else:
            is_wanted = np.array([value == self.wanted.strip() for value in values], bool)
            if math.isfinite(wanted_number := number_of(self.wanted)):
                is_wanted |= numbers == wanted_number
            has_value |= is_wanted
            labels = np.where(has_value, is_wanted, np.nan)
        is_name = np.isinf(labels)
        is_usable = np.isfinite(labels) & has_text

        def problem_of(row: int) -> str:
            if is_name[row]:
                problem = f'the field "{self.name}" is {shown(values[row])}, not a finite number.'
            elif has_value[row]:
                problem = "the text is empty."
            else:
                problem = self._why_missing(block, row)
            return f"{block.where(row)}: {problem}"

        # Whether a name is a mistake or a class can be told only once all the rows are read.
        is_incomplete = ~(has_value & has_text)
        if is_incomplete.any() and not self.source.reader.skips:
            row = int(is_incomplete.argmax())
            flag = self.source.reader.flag if has_value[row] else "--label-field"
            raise DsirError(
                f"{problem_of(row)}\nCheck {flag}, or add --on-error skip to leave such rows out."
            )
        if not is_usable.all() and not tally.first_unusable:
            tally.first_unusable = problem_of(int(is_usable.argmin()))
        if is_name.any() and not tally.first_name:
            tally.first_name = problem_of(int(is_name.argmax()))
        if not has_value.any() and not tally.no_such_field:
            tally.no_such_field = block.no_such_field(self.name, "--label-field")
        tally.usable += int(is_usable.sum())
        tally.unusable += int((~is_usable).sum())
        tally.with_value += int(has_value.sum())
        tally.names += int(is_name.sum())
        for row in np.flatnonzero(has_value).tolist():
            if values[row] in tally.values or len(tally.values) < _MAX_COUNTED_VALUES:
                tally.values[values[row]] += 1
        return np.where(is_usable, labels, np.nan)

    def check(self, tally: LabelTally) -> None:
        """Raise if the values of all the rows are no labels, and warn of any rows that were skipped."""
        if not tally.with_value and tally.no_such_field:
            raise tally.no_such_field
        if 2 * tally.names > tally.with_value:
            raise DsirError(
                f'The field "{self.name}" of {self.source.name} holds classes: {listed_values(tally)}.\n'
                "Name the class that you want with --label NAME."
            )
        if tally.names and not self.source.reader.skips:
            raise DsirError(
                f"{tally.first_name}\nWrite it as in 2.5, or name the class that you want with --label NAME, "
                "or add --on-error skip to leave such rows out."
            )
        if tally.unusable:
            log.warning(
                f"Rows without a label or a text, skipped in {self.source.name}: {tally.unusable:,}. "
                f"The first is {tally.first_unusable}"
            )

    def _why_missing(self, block: RowBlock, row: int) -> str:
        line = block.records(np.array([row])).lines()[0].encode()
        problem = why_no_label(line, self.name)
        names = field_names(record_of(line))
        if self.name not in names and (nearest := nearest_name(self.name, names)):
            problem += f" Did you mean {shown(nearest)}?"
        return problem


def listed_values(tally: LabelTally) -> str:
    """List the commonest values with their numbers of rows, for a message."""
    ranked = sorted(tally.values.items(), key=lambda pair: (-pair[1], pair[0]))
    return some_of([f"{shown(value)} ({count:,})" for value, count in ranked], _LISTED_VALUES)
