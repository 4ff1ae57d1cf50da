"""CSV and TSV. Every cell is a string, and the header names the fields."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import orjson

from dsir.corpus import stream
from dsir.corpus.formats.decoded import Converted
from dsir.corpus.lines import columns_named
from dsir.corpus.paths import some_of
from dsir.corpus.reader import Reader
from dsir.corpus.records import UTF_16, BadRecord, not_a_download, not_utf8
from dsir.corpus.stored import Damaged, Stored

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # no decoded text has it, so a table of one column may have commas in its cells
_HEAD_LINES, _LONGEST_HEADER = 20, 1 << 20
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE | re.DOTALL)
_QUOTE_IT = 'Put "quotes" around a cell that has the separator, a line break or a quote, and double its own'


class NoColumn(Damaged):
    pass


class _Header(NamedTuple):
    line: int  # from 0
    names: list[str]
    separator: str
    spaced: bool  # a space follows each separator


class Delimited(Converted):
    def records(self) -> Iterator[tuple[int, bytes | BadRecord]]:
        csv.field_size_limit(max(csv.field_size_limit(), stream.LONGEST_ROW))
        source = _Source(self.stored)
        try:
            if header := self._find_header(source):
                yield from self._body(source, header)
        except BadRecord as bad:
            yield source.number + 1, bad if isinstance(bad, Damaged) else Damaged(bad.problem, bad.fix)

    def _find_header(self, source: "_Source") -> _Header | None:
        head: list[str] = []
        with suppress(BadRecord):  # which comes again, in its turn
            head += islice(source, _HEAD_LINES)
        source.put_back(len(head))
        if not "".join(head).strip() and not source.failure:
            return None
        if not head and source.failure:
            raise source.failure
        hint = _EXCELS_HINT.fullmatch(head[0])
        lines = [""] * bool(hint) + [line[:_LONGEST_HEADER] for line in head[bool(hint) :]]
        found = [
            _header_among(lines, separator, self.reader) for separator in (hint[1] if hint else _SEPARATORS)
        ]
        if not any(found):
            raise _no_header(lines, self.reader)
        header = min(filter(None, found), key=lambda its: (its.line, -len(its.names)))
        if problem := _undecodable(lines[header.line]):
            raise problem
        deque(islice(source, header.line + 1), 0)
        return header

    def _body(self, source: "_Source", header: _Header) -> Iterator[tuple[int, bytes | BadRecord]]:
        keys = self.header = _keys(header.names, self.reader)
        texts = [keys.index(field) for field in self.reader.fields]
        rows = csv.reader(source, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
        while True:
            source.begin()
            number = source.number + 1
            try:
                if (cells := next(rows, None)) is None:
                    return
                problem = _misfit(cells, len(keys), max(texts), source.taken[-1])
            except csv.Error as error:
                problem = (
                    f"not valid {self.stored.file.format.upper()} ({str(error).replace(_NO_SEPARATOR, '')})."
                )
            if problem:
                source.put_back(len(source.taken) - 1)
                # Many TSV files know no quoting, and a quote in them is just that.
                cells = source.taken[0].removesuffix("\n").split("\t")
                if not (self._may_be_unquoted(header) and len(cells) == len(keys)):
                    yield number, BadRecord(problem, _QUOTE_IT)
                    continue
            assert cells is not None
            trimmed = [cell.strip() for cell in cells]
            if (any(trimmed) or source.taken[0].rstrip() == '""') and (
                len(keys) == 1 or trimmed != header.names
            ):
                for at in texts:
                    trimmed[at : at + 1] = cells[at : at + 1] or [""]
                trimmed += [""] * (len(keys) - len(trimmed))
                try:
                    yield (
                        number,
                        orjson.dumps(
                            dict(zip(keys, trimmed, strict=False)), option=orjson.OPT_APPEND_NEWLINE
                        ),
                    )
                except orjson.JSONEncodeError:
                    yield next(
                        (number + k, bad)
                        for k, line in enumerate(source.taken)
                        if (bad := _undecodable(line))
                    )

    def _may_be_unquoted(self, header: _Header) -> bool:
        return header.separator == "\t" or (len(header.names) == 1 and self.stored.file.format == "tsv")


class _Source:
    """A file's lines, of which those of the current record can be put back."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._text = stored.text()
        self._waiting: deque[str] = deque()
        self.taken: list[str] = []
        self.failure: BadRecord | None = None
        self.number = self._size = 0

    def __iter__(self) -> "_Source":
        return self

    def __next__(self) -> str:
        line = self._waiting.popleft() if self._waiting else self._read()
        if not self.taken:
            line = line.removeprefix("\ufeff")  # joined files have marks inside
        self.taken.append(line)
        self.number, self._size = self.number + 1, self._size + len(line)
        return line

    def begin(self) -> None:
        self.taken, self._size = [], 0

    def put_back(self, count: int) -> None:
        for _ in range(count):
            self._waiting.appendleft(self.taken.pop())
        self.number -= count

    def _read(self) -> str:
        line = "" if self.failure else self._text.readline(max(stream.LONGEST_ROW - self._size, 0) + 2)
        if self._size + len(line) > stream.LONGEST_ROW + 1:
            self.failure = stream.TooLong("Split it, or close its quotes")
        if not line.endswith("\n") and (failure := self.failure or self._stored.damage):
            self.failure = failure
            raise failure
        if not line:
            raise StopIteration
        return line


def _cells(line: str, separator: str) -> list[str]:
    cells = [
        cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _header_among(lines: Sequence[str], separator: str, reader: Reader) -> _Header | None:
    """The first line that names the fields, if what is above it is a title and not a table of its own."""
    above: list[list[str]] = []
    for number, line in enumerate(lines):
        names = _cells(line, separator)
        if all(columns_named(field, names) for field in reader.fields):
            titles = all(sum(map(bool, cells)) <= 1 for cells in above)
            narrower, apart = all(len(cells) < len(names) for cells in above), above[-1:] == [[]]
            if titles + narrower + apart >= 2:
                spaced = line.count(separator) == line.count(separator + " ") > 0
                return _Header(number, names, separator if separator in line else _NO_SEPARATOR, spaced)
        above.append(names)
    return None


def _no_header(lines: Sequence[str], reader: Reader) -> BadRecord:
    first = next((line for line in lines if line.strip()), "")
    if bad := _undecodable(first) or not_a_download(first.encode()):
        return bad
    if "\0" in first[:2]:
        return BadRecord(*UTF_16)
    names = max((_cells(first, separator) for separator in _SEPARATORS), key=len)
    missing = next(field for field in reader.fields if not columns_named(field, names))
    return NoColumn(
        f'no column "{missing}". The header has: {some_of([name[:60] for name in names], 12)}.',
        f"Name the column with {reader.flag}, or make the first line a header that has it",
    )


def _keys(names: Sequence[str], reader: Reader) -> list[str]:
    """Distinct, and with the text's columns spelled as they were asked for."""
    keys = list(names)
    for field in reader.fields:
        first, *others = columns_named(field, names)
        if others:
            raise BadRecord(
                f'the header has "{field}" more than once.', "Rename all but one of those columns"
            )
        keys[names.index(first)] = field
    return [
        key if key and key not in keys[:k] else f"{key or 'column'}_{k + 1}" for k, key in enumerate(keys)
    ]


def _misfit(cells: Sequence[str], columns: int, text: int, line: str) -> str | None:
    """Empty cells may be left off the end of a whole line, as long as one shows where the text ends."""
    if len(cells) == columns or not "".join(cells[columns * (len(cells) > columns) :]).strip():
        return None
    if text + 1 < len(cells) < columns and line.endswith("\n"):
        return None
    return f"this row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {columns}."


def _undecodable(line: str) -> BadRecord | None:
    try:
        line.encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    return None
