"""CSV and TSV. Every cell is a string, and the header names the fields."""

import csv
import re
from collections.abc import Iterator, Sequence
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
_FIRST_READ = 32 << 10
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


class _Lines:
    """Some of a file's lines. The parser goes through them without a call into Python for each."""

    def __init__(self, stored: Stored) -> None:
        self._stored, self._text, self._read = stored, stored.text(), _FIRST_READ
        self.held: list[str] = []
        self.before = 0  # lines no longer held
        self.failure: BadRecord | None = None  # why there are no more

    def more(self, done: int) -> bool:
        """Drops the `done` first, and adds some if there are any."""
        del self.held[:done]
        self.before += done
        if self.failure:
            return False
        left, self._read = sum(map(len, self.held)), min(2 * self._read, stream.BLOCK_BYTES)
        room = stream.LONGEST_ROW + 2 - left
        text = self._text.read(min(max(self._read, left), room))
        text += "" if text.endswith("\n") else self._text.readline(room)
        # Joined files have marks inside.
        *whole, last = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
        if room < 2 or left * (not whole) + len(last) > stream.LONGEST_ROW:
            self.failure, whole = stream.TooLong("Split it, or close its quotes"), whole * (room >= 2)
        elif not text.endswith("\n"):
            self.failure = self._stored.damage
        added = [line + "\n" for line in whole] + ([last] if last and not self.failure else [])
        self.held += added
        return bool(added)


class Delimited(Converted):
    def records(self) -> Iterator[tuple[int, bytes | BadRecord]]:
        csv.field_size_limit(max(csv.field_size_limit(), stream.LONGEST_ROW))
        lines = _Lines(self.stored)
        try:
            while len(lines.held) < _HEAD_LINES and lines.more(0):
                pass
            if any(map(str.strip, lines.held)):
                header = _find_header(lines.held[:_HEAD_LINES], self.reader)
                self.header = _keys(header.names, self.reader)
                yield from self._body(lines, header)
            if lines.failure:
                raise lines.failure
        except BadRecord as bad:
            yield lines.before + 1, bad if isinstance(bad, Damaged) else Damaged(bad.problem, bad.fix)

    def _body(self, lines: _Lines, header: _Header) -> Iterator[tuple[int, bytes | BadRecord]]:
        keys = self.header
        texts = [keys.index(field) for field in self.reader.fields]
        for number, source, cells in self._split(lines, header, max(texts)):
            if isinstance(cells, BadRecord):
                yield number, cells
                continue
            trimmed = [cell.strip() for cell in cells]
            is_blank = not any(trimmed) and source[0].rstrip() != '""'
            if is_blank or (len(keys) > 1 and trimmed[: len(keys)] == header.names):
                continue
            trimmed += [""] * (len(keys) - len(trimmed))
            for at in texts if any(trimmed) else ():
                trimmed[at] = cells[at]
            try:
                line = orjson.dumps(dict(zip(keys, trimmed, strict=False)), option=orjson.OPT_APPEND_NEWLINE)
            except orjson.JSONEncodeError:
                yield next((number + k, bad) for k, its in enumerate(source) if (bad := _undecodable(its)))
            else:
                yield number, line

    def _split(
        self, lines: _Lines, header: _Header, text: int
    ) -> Iterator[tuple[int, list[str], list[str] | BadRecord]]:
        """Each record's line number, lines and cells. A bad record costs its first line alone."""
        held, at, columns, kind = lines.held, header.line + 1, len(header.names), self.stored.file.format
        while True:
            start, rest = at, islice(held, at, None)
            rows = csv.reader(rest, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
            problem = None
            try:
                for cells in rows:
                    source = held[at : start + rows.line_num]
                    if problem := _misfit(cells, columns, text, source[-1]):
                        break
                    yield lines.before + at + 1, source, cells
                    at += len(source)
            except csv.Error as error:
                problem = f"not valid {kind.upper()} ({str(error).replace(_NO_SEPARATOR, ',')})."
            if problem is None or "end of data" in problem:
                more, at = lines.more(at), 0
                if more:
                    continue
                if problem is None or lines.failure:
                    return
            # Many TSV files know no quoting, and a quote in them is just that.
            cells = held[at].removesuffix("\n").split("\t")
            fits = len(cells) == columns and (header.separator == "\t" or (kind, columns) == ("tsv", 1))
            yield lines.before + at + 1, [held[at]], cells if fits else BadRecord(problem, _QUOTE_IT)
            at += 1


def _find_header(head: Sequence[str], reader: Reader) -> _Header:
    hint = _EXCELS_HINT.fullmatch(head[0])
    lines = [""] * bool(hint) + [line[:_LONGEST_HEADER] for line in head[bool(hint) :]]
    found = [_header_among(lines, separator, reader) for separator in (hint[1] if hint else _SEPARATORS)]
    if not any(found):
        raise _no_header(lines, reader)
    header = min(filter(None, found), key=lambda its: (its.line, -len(its.names)))
    if problem := _undecodable(lines[header.line]):
        raise problem
    return header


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
