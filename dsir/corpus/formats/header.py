"""Finds a table's header among its first lines, and with it the separator."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsir.corpus.lines import columns_named
from dsir.corpus.reader import Reader
from dsir.corpus.records import BadRecord, not_a_download, not_utf8
from dsir.corpus.stored import Damaged
from dsir.errors import some_of

NO_SEPARATOR = "\ud800"  # no decoded text has it, so a table of one column may have commas in its cells
_SEPARATORS = ",;\t|"
_LONGEST_HEADER = 1 << 20
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE | re.DOTALL)


class Header(NamedTuple):
    lines: range  # from 0
    names: list[str]  # any at the end may be empty
    separator: str
    spaced: bool  # a space follows each separator

    @property
    def named(self) -> int:
        """How many columns there are, up to the last that has a name."""
        return len(_unpadded(self.names))


def find_header(head: Sequence[str], reader: Reader) -> Header:
    hint = _EXCELS_HINT.fullmatch(head[0])
    lines = [""] * bool(hint) + [line[:_LONGEST_HEADER] for line in head[bool(hint) :]]
    found = [_header_among(lines, separator, reader) for separator in (hint[1] if hint else _SEPARATORS)]
    if not any(found):
        raise _no_header(lines, reader)
    header = min(filter(None, found), key=lambda its: (its.lines.start, -its.named))
    if problem := undecodable("".join(lines[k] for k in header.lines)):
        raise problem
    return header


def _parsed(lines: Sequence[str], separator: str) -> Iterator[tuple[range, list[str]]]:
    """The record that would begin at each line, if its quotes close."""
    for number in range(len(lines)):
        rows = csv.reader([*lines[number:], ""], delimiter=separator, skipinitialspace=True)
        cells = [cell.strip() for cell in next(rows)]
        closes = number + rows.line_num <= len(lines)
        yield range(number, number + rows.line_num), cells if closes else [lines[number].strip()]


def _unpadded(cells: list[str]) -> list[str]:
    return cells[: max((k + 1 for k, cell in enumerate(cells) if cell), default=0)]


def _header_among(lines: Sequence[str], separator: str, reader: Reader) -> Header | None:
    """The first record that names the fields, if what is above it is a title and not a table of its own."""
    above: list[list[str]] = []
    for place, names in _parsed(lines, separator):
        if all(columns_named(field, names) for field in reader.fields):
            titles = all(sum(map(bool, cells)) <= 1 for cells in above)
            narrower, apart = all(len(cells) < len(_unpadded(names)) for cells in above), above[-1:] == [[]]
            if titles + narrower + apart >= 2:
                line = "".join(lines[place.start : place.stop])
                spaced = line.count(separator) == line.count(separator + " ") > 0
                return Header(place, names, separator if separator in line else NO_SEPARATOR, spaced)
        above.append(_unpadded(names))
    return None


def _no_header(lines: Sequence[str], reader: Reader) -> BadRecord:
    first = next((line for line in lines if line.strip()), "")
    if bad := undecodable(first) or not_a_download(first.encode()):
        return bad
    tables = (_parsed(lines, separator) for separator in _SEPARATORS)
    names = max((next((_unpadded(cells) for _, cells in its if any(cells)), []) for its in tables), key=len)
    missing = next(field for field in reader.fields if not columns_named(field, names))
    return Damaged(
        f'no column "{missing}". The header has: {some_of([name[:60] for name in names], 12)}.',
        f"Name the column with {reader.flag}, or save the file as UTF-8 with a header that has it",
    )


def keys_of(names: Sequence[str], reader: Reader) -> list[str]:
    """Distinct, and with the text's columns spelled as they were asked for."""
    keys = list(names)
    for field in reader.fields:
        first, *others = columns_named(field, names)
        if others:
            raise BadRecord(
                f'the header has "{field}" more than once.', "Rename all but one of those columns"
            )
        keys[names.index(first)] = field
    if lost := [field for field in reader.fields if field not in keys]:
        raise BadRecord(f'"{lost[0]}" and another field name one column.', f"Give {reader.flag} once for it")
    return [
        key if key and key not in keys[:k] else f"{key or 'column'}_{k + 1}" for k, key in enumerate(keys)
    ]


def undecodable(line: str) -> BadRecord | None:
    try:
        line.encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    return None
