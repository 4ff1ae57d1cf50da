"""The separator and header of a CSV file in which no column's name is known.

Such a file may have no header at all, as MMLU's have none, so its first row must not be taken for one.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# A row of data whose cells all match this is too short to be an example, so nothing is lost by a mistake.
_COLUMN_NAME = re.compile(r"[\w.:#/()-]{0,40}( [\w.:#/()-]{1,20}){0,2}")
_LONGEST_OTHER_NAME = 8  # characters, of a name that is not ASCII: its script may have no spaces
NO_SEPARATOR = "\ud800"  # no decoded text has it, so a table of one column may have commas in its cells


class Layout(NamedTuple):
    separator: str  # NO_SEPARATOR for a single column
    header_lines: range  # from 0; empty if there is no header
    names: list[str]


class _Row(NamedTuple):
    lines: range
    cells: list[str]


def guess_layout(lines: Sequence[str], separators: str, is_whole: bool) -> Layout:
    """Return the layout of a file that begins with `lines`, which are all of it if `is_whole`.

    The separator is the one that gives the most rows of one width. Columns without a header are numbered.
    """
    best_share = 0.0
    separator = NO_SEPARATOR
    width = 1
    for candidate in separators:
        widths = Counter(len(row.cells) for row in _rows(lines, candidate, is_whole))
        for columns, rows in widths.items():
            share = rows / widths.total()
            # On a tie the later separator wins, since text seldom has it.
            if columns > 1 and share >= max(best_share, 0.5):
                best_share = share
                separator = candidate
                width = columns
    for row in _rows(lines, separator, is_whole):
        if width > 1 and sum(map(bool, row.cells)) == 1 and row.cells[0]:  # a title
            continue
        if len(row.cells) == width and all(map(_is_column_name, row.cells)):
            return Layout(separator, row.lines, row.cells)
        if len(row.cells) >= width:
            break
    return Layout(separator, range(0), [f"column_{k + 1}" for k in range(width)])


def _rows(lines: Sequence[str], separator: str, is_whole: bool) -> list[_Row]:
    """Return the rows that are not blank, less a last one that may go on beyond `lines`."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    start = 0
    for cells in reader:
        trimmed = [cell.strip() for cell in cells]
        if any(trimmed):
            rows.append(_Row(range(start, reader.line_num), trimmed))
        start = reader.line_num
    return rows if is_whole or len(rows) == 1 else rows[:-1]


def _is_column_name(cell: str) -> bool:
    is_short = cell.isascii() or " " in cell or len(cell) <= _LONGEST_OTHER_NAME
    return is_short and _COLUMN_NAME.fullmatch(cell) is not None
