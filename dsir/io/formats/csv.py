"""CSV and TSV. Every cell is a string, and the header names the fields.

Finds a table's header among its first lines, and with it the separator.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import orjson

from dsir.errors import some_of
from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.json_lines import columns_named
from dsir.io.records import BadRecord, Reader, not_a_download, not_utf8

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


_FIRST_READ = 32 << 10
_HEAD_LINES = 20
_QUOTE_IT = 'Put "quotes" around a cell that has the separator, a line break or a quote, and double its own'


class _Shape:
    """How many cells a row may have. With others, a separator or a line break may have cut the text."""

    def __init__(self, header: Header, text: int) -> None:
        self.columns, self._named, self._text = len(header.names), header.named, text
        self._spaced, self._padded = header.spaced, True  # so far, every row has ended in empty cells

    def misfit(self, cells: Sequence[str], line: str) -> str | None:
        count, after = len(cells), self._text + 1
        if count in (self.columns, self._named):
            self._padded = self._padded and not any(cells)
            return None
        if not "".join(cells).strip() or (after < count < self.columns and line.endswith("\n")):
            return None
        if count > self.columns and not "".join(cells[self.columns :]).strip():
            looks_cut = cells[after].startswith(" ") and not self._spaced
            if after == self.columns or (self._padded and not looks_cut):
                return None
        return f"this row has {count} cell{'s' * (count > 1)}, and the header has {self.columns}."

    def are_rows(self, lines: Sequence[str]) -> bool:
        """Whether lines of TSV are rows, and not one text with tabs: they begin and end alike, unindented."""
        if any(line.count("\t") != self.columns - 1 or line.startswith("\t") for line in lines):
            return False
        if sum(line.count('"') for line in lines) > 2:  # a writer that quotes has been at work
            return False
        other = 0 if self._text else -1
        return len({line.split("\t")[other].strip().isdigit() for line in lines}) == 1


class _Lines:
    """Some of a file's lines. The parser goes through them without a call into Python for each."""

    def __init__(self, opened: OpenFile) -> None:
        self._stored, self._text, self._read = opened, opened.text(), _FIRST_READ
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


class Csv(ConvertedFormat):
    def json_lines(self) -> Iterator[NumberedLine]:
        csv.field_size_limit(max(csv.field_size_limit(), stream.LONGEST_ROW))
        lines = _Lines(self.opened)
        try:
            while len(lines.held) < _HEAD_LINES and lines.more(0):
                pass
            if any(map(str.strip, lines.held)):
                header = find_header(lines.held[:_HEAD_LINES], self.reader)
                self.header = keys_of(header.names, self.reader)
                yield from self._body(lines, header)
            if lines.failure:
                raise lines.failure
        except BadRecord as bad:
            yield lines.before + 1, bad if isinstance(bad, Damaged) else Damaged(bad.problem, bad.fix)

    def _body(self, lines: _Lines, header: Header) -> Iterator[tuple[int, bytes | BadRecord]]:
        keys, named = self.header, header.named
        texts = [keys.index(field) for field in self.reader.fields]
        names, longest = [name.casefold() for name in header.names[:named]], max(map(len, header.names))
        for number, source, cells in self._split(lines, header, _Shape(header, max(texts))):
            if isinstance(cells, BadRecord):
                yield number, cells
                continue
            trimmed = [cell.strip() for cell in cells]
            if not any(trimmed) and source[0].rstrip() != '""':
                continue
            trimmed += [""] * (named - len(trimmed))
            if named > 1 and len(trimmed[texts[0]]) <= longest:
                if (folded := [cell.casefold() for cell in trimmed[:named]]) == names:
                    continue
                if sorted(folded) == sorted(names):
                    yield number, Damaged("the header comes again in another order.", "Split the file there")
                    return
            for at in texts if any(trimmed) else ():
                trimmed[at] = cells[at]
            while len(trimmed) > named and not trimmed[-1]:
                trimmed.pop()
            try:
                line = orjson.dumps(dict(zip(keys, trimmed, strict=False)), option=orjson.OPT_APPEND_NEWLINE)
            except orjson.JSONEncodeError:
                yield next((number + k, bad) for k, its in enumerate(source) if (bad := undecodable(its)))
            else:
                yield number, line

    def _split(
        self, lines: _Lines, header: Header, shape: _Shape
    ) -> Iterator[tuple[int, list[str], list[str] | BadRecord]]:
        """Each record's line number, lines and cells. Where its quotes are wrong, its first line is lost."""
        held, at, kind = lines.held, header.lines.stop, self.opened.file.format
        tabbed = header.separator == "\t"
        while True:
            start, rest = at, islice(held, at, None)
            rows = csv.reader(rest, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
            problem, lost = None, 1
            try:
                for cells in rows:
                    source = held[at : start + rows.line_num]
                    if tabbed and len(source) > 1 and shape.are_rows(source):
                        problem = "a quote that opens one row is closed in another."
                        break
                    if problem := shape.misfit(cells, source[-1]):
                        lost = len(source)
                        break
                    yield lines.before + at + 1, source, cells
                    at += len(source)
            except csv.Error as error:
                problem = f"not valid {kind.upper()} ({str(error).replace(NO_SEPARATOR, ',')})."
            if problem is None or "end of data" in problem:
                more, at = lines.more(at), 0
                if more:
                    continue
                if problem is None or lines.failure:
                    return
            # Many TSV files know no quoting, and a quote in them is just that.
            cells = held[at].removesuffix("\n").split("\t")
            fits = len(cells) == shape.columns and (tabbed or (kind, shape.columns) == ("tsv", 1))
            yield lines.before + at + 1, [held[at]], cells if fits else BadRecord(problem, _QUOTE_IT)
            at += 1 if fits else lost
