"""CSV and TSV. Every cell is a string, and the header names the fields.

The header, and with it the separator, is looked for in the first lines, since a title may come before it.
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
from dsir.io.formats.csv_layout import NO_SEPARATOR, guess_layout
from dsir.io.json_lines import columns_named
from dsir.io.records import BadRecord, Reader, not_a_download, not_utf8

_SEPARATORS = ",;\t|"
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE | re.DOTALL)
_HEAD_LINES = 20
_LONGEST_HEADER = 1 << 20
_FIRST_READ = 32 << 10
_QUOTE_IT = 'Put "quotes" around a cell that has the separator, a line break or a quote, and double its own'


class _CsvHeader(NamedTuple):
    lines: range  # the lines that it takes up, from 0
    names: list[str]  # any at the end may be empty
    separator: str
    spaced: bool  # whether a space follows each separator

    @property
    def named_columns(self) -> int:
        """How many columns there are, up to the last that has a name."""
        return len(_without_padding(self.names))


class Csv(ConvertedFormat):
    def json_lines(self) -> Iterator[NumberedLine]:
        csv.field_size_limit(max(csv.field_size_limit(), stream.LONGEST_ROW))
        buffer = _LineBuffer(self.opened)
        try:
            while len(buffer.lines) < _HEAD_LINES and buffer.read_more(0):
                pass
            if any(map(str.strip, buffer.lines)):
                header = _find_header(buffer.lines[:_HEAD_LINES], self.reader)
                self.header = _json_keys(header.names, self.reader)
                yield from self._convert_rows(buffer, header)
            if buffer.failure:
                raise buffer.failure
        except BadRecord as bad:
            yield buffer.dropped + 1, Damaged(bad.problem, bad.fix)

    def _convert_rows(self, buffer: "_LineBuffer", header: _CsvHeader) -> Iterator[NumberedLine]:
        """Yield the rows as JSON, less blank ones and repeats of the header. Only the text is not trimmed."""
        keys = self.header
        width = header.named_columns
        text_columns = [keys.index(field) for field in self.reader.fields if field in keys]
        checker = _RowChecker(header, max(text_columns, default=0))
        first_text_column = min(text_columns, default=0)
        names = [name.casefold() for name in header.names[:width]]
        longest_name = max(map(len, header.names))
        for number, source, cells in self._split_rows(buffer, header, checker):
            if isinstance(cells, BadRecord):
                yield number, cells
                continue
            values = [cell.strip() for cell in cells]
            if not any(values) and source[0].rstrip() != '""':
                continue
            values += [""] * (width - len(values))
            if width > 1 and len(values[first_text_column]) <= longest_name:  # it may be the header again
                folded = [value.casefold() for value in values[:width]]
                if folded == names:
                    continue
                if sorted(folded) == sorted(names):
                    yield number, Damaged("the header comes again in another order.", "Split the file there")
                    return
            if any(values):
                for column in text_columns:
                    values[column] = cells[column]
            while len(values) > width and not values[-1]:
                values.pop()
            try:
                line = orjson.dumps(dict(zip(keys, values, strict=False)), option=orjson.OPT_APPEND_NEWLINE)
            except orjson.JSONEncodeError:
                yield next((k, bad) for k, bad in enumerate(map(_undecodable, source), number) if bad)
            else:
                yield number, line

    def _split_rows(
        self, buffer: "_LineBuffer", header: _CsvHeader, checker: "_RowChecker"
    ) -> Iterator[tuple[int, list[str], list[str] | BadRecord]]:
        """Yield each row's line number, lines and cells. Wrong quotes cost only the row's first line."""
        lines = buffer.lines
        index = header.lines.stop
        format = self.opened.file.format
        is_tabbed = header.separator == "\t"
        # Many TSV files know no quoting, and a quote in them is an ordinary character.
        may_be_unquoted = is_tabbed or (format == "tsv" and checker.columns == 1)
        while True:
            start = index
            rest = islice(lines, index, None)
            rows = csv.reader(rest, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
            problem = None
            bad_lines = 1
            try:
                for cells in rows:
                    source = lines[index : start + rows.line_num]
                    if is_tabbed and len(source) > 1 and checker.are_separate_rows(source):
                        problem = "a quote that opens one row is closed in another."
                        break
                    if problem := checker.problem_with(cells, source[-1]):
                        bad_lines = len(source)
                        break
                    yield buffer.dropped + index + 1, source, cells
                    index += len(source)
            except csv.Error as error:
                problem = f"not valid {format.upper()} ({str(error).replace(NO_SEPARATOR, ',')})."
            if problem is None or "end of data" in problem:
                has_more = buffer.read_more(index)
                index = 0
                if has_more:
                    continue
                if problem is None or buffer.failure:
                    return
            cells = lines[index].removesuffix("\n").split("\t")
            fits = may_be_unquoted and len(cells) == checker.columns
            yield buffer.dropped + index + 1, [lines[index]], cells if fits else BadRecord(problem, _QUOTE_IT)
            index += 1 if fits else bad_lines


class _LineBuffer:
    """Some of a file's lines in a list, which the CSV parser goes through without calling into Python."""

    def __init__(self, opened: OpenFile) -> None:
        self._opened = opened
        self._text = opened.text()
        self._read_size = _FIRST_READ
        self.lines: list[str] = []
        self.dropped = 0  # how many of the file's lines come before `lines`
        self.failure: BadRecord | None = None  # why the file can be read no further

    def read_more(self, done: int) -> bool:
        """Drop the first `done` lines, read on, and return whether that added any."""
        del self.lines[:done]
        self.dropped += done
        if self.failure:
            return False
        held = sum(map(len, self.lines))
        self._read_size = min(2 * self._read_size, stream.BLOCK_BYTES)
        limit = stream.LONGEST_ROW + 2 - held
        text = self._text.read(min(max(self._read_size, held), limit))
        if not text.endswith("\n"):
            text += self._text.readline(limit)
        # Files that were joined have byte-order marks inside.
        *whole, unended = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
        if limit < 2 or len(unended) + (0 if whole else held) > stream.LONGEST_ROW:
            self.failure = stream.TooLong("Split it, or close its quotes")
        elif not text.endswith("\n"):
            self.failure = self._opened.damage
        added = [line + "\n" for line in whole] if limit >= 2 else []
        if unended and not self.failure:
            added.append(unended)
        self.lines += added
        return bool(added)


class _RowChecker:
    """Checks how many cells a row has. A wrong count may mean that a separator or line break cut the text."""

    def __init__(self, header: _CsvHeader, text_column: int) -> None:
        self.columns = len(header.names)
        self._named_columns = header.named_columns
        self._spaced = header.spaced
        self._text_column = text_column
        self._all_padded = True  # so far, every row has ended in surplus empty cells

    def problem_with(self, cells: Sequence[str], last_line: str) -> str | None:
        """Return what is wrong with the number of `cells`, or None if the text cannot have been cut."""
        count = len(cells)
        if count in (self.columns, self._named_columns):
            self._all_padded = self._all_padded and not any(cells)
            return None
        after_text = self._text_column + 1
        if not "".join(cells).strip() or (after_text < count < self.columns and last_line.endswith("\n")):
            return None
        if count > self.columns and not "".join(cells[self.columns :]).strip():
            looks_cut = cells[after_text].startswith(" ") and not self._spaced
            if after_text == self.columns or (self._all_padded and not looks_cut):
                return None
        return f"this row has {count} {'cells' if count > 1 else 'cell'}, and the header has {self.columns}."

    def are_separate_rows(self, lines: Sequence[str]) -> bool:
        """Return whether lines of TSV are rows, not one text with tabs: unindented, and alike in shape."""
        if any(line.count("\t") != self.columns - 1 or line.startswith("\t") for line in lines):
            return False
        if sum(line.count('"') for line in lines) > 2:  # the writer does quote its cells
            return False
        other_column = 0 if self._text_column else -1
        return len({line.split("\t")[other_column].strip().isdigit() for line in lines}) == 1


def _find_header(head: Sequence[str], reader: Reader) -> _CsvHeader:
    """Return the earliest header, and of those the widest, that any separator gives in the first lines."""
    lines = [line[:_LONGEST_HEADER] for line in head]
    separators = _SEPARATORS
    if declared := _EXCEL_SEPARATOR_LINE.fullmatch(head[0]):
        separators = declared[1]
        lines[0] = ""
    headers = [_header_with(separator, lines, reader) for separator in separators]
    if not any(headers) and reader.all_strings:
        headers = [_guessed_header(lines, separators, first_line=1 if declared else 0)]
    if not any(headers):
        raise _why_no_header(lines, separators, reader)
    header = min(filter(None, headers), key=lambda header: (header.lines.start, -header.named_columns))
    if bad := _undecodable("".join(lines[k] for k in header.lines)):
        raise bad
    return header


def _header_with(separator: str, lines: Sequence[str], reader: Reader) -> _CsvHeader | None:
    """Return the first row that names the fields, if what is above it is a title and not another table."""
    above: list[list[str]] = []
    for numbers, names in _row_at_each_line(lines, separator):
        if all(columns_named(field, names) for field in reader.fields):
            only_titles = all(sum(map(bool, cells)) <= 1 for cells in above)
            all_narrower = all(len(cells) < len(_without_padding(names)) for cells in above)
            set_apart = above[-1:] == [[]]
            if only_titles + all_narrower + set_apart >= 2:
                line = "".join(lines[numbers.start : numbers.stop])
                spaced = _is_spaced(line, separator)
                return _CsvHeader(numbers, names, separator if separator in line else NO_SEPARATOR, spaced)
        above.append(_without_padding(names))
    return None


def _guessed_header(lines: Sequence[str], separators: str, first_line: int) -> _CsvHeader:
    """Return the header of a file without the fields. If it has none, its rows begin at `first_line`."""
    separator, numbers, names = guess_layout(lines, separators, is_whole=len(lines) < _HEAD_LINES)
    spaced = _is_spaced("".join(lines[k] for k in numbers), separator)
    return _CsvHeader(numbers or range(first_line), names, separator, spaced)


def _is_spaced(header: str, separator: str) -> bool:
    return header.count(separator) == header.count(separator + " ") > 0


def _why_no_header(lines: Sequence[str], separators: Sequence[str], reader: Reader) -> BadRecord:
    first_line = next((line for line in lines if line.strip()), "")
    if bad := _undecodable(first_line) or not_a_download(first_line.encode()):
        return bad
    tables = (_row_at_each_line(lines, separator) for separator in separators)
    first_rows = (next((cells for _, cells in rows if any(cells)), []) for rows in tables)
    names = max(map(_without_padding, first_rows), key=len)
    missing = next(field for field in reader.fields if not columns_named(field, names))
    return Damaged(
        f'no column "{missing}". The header has: {some_of([name[:60] for name in names], 12)}.',
        f"Name the column with {reader.flag}, or save the file as UTF-8 with a header that has it",
    )


def _row_at_each_line(lines: Sequence[str], separator: str) -> Iterator[tuple[range, list[str]]]:
    """Yield the lines and cells of the row that would begin at each line. An open quote makes one cell."""
    for number in range(len(lines)):
        rows = csv.reader([*lines[number:], ""], delimiter=separator, skipinitialspace=True)
        cells = [cell.strip() for cell in next(rows)]
        quotes_close = number + rows.line_num <= len(lines)
        yield range(number, number + rows.line_num), cells if quotes_close else [lines[number].strip()]


def _json_keys(names: Sequence[str], reader: Reader) -> list[str]:
    """Return a distinct key for each column, with the text's columns spelled as the user gave them."""
    keys = list(names)
    fields = [field for field in reader.fields if columns_named(field, names)]
    for field in fields:
        name, *others = columns_named(field, names)
        if others:
            raise BadRecord(
                f'the header has "{field}" more than once.', "Rename all but one of those columns"
            )
        keys[names.index(name)] = field
    for field in fields:
        if field not in keys:
            raise BadRecord(
                f'"{field}" and another field name one column.', f"Give {reader.flag} once for it"
            )
    return [
        key if key and key not in keys[:k] else f"{key or 'column'}_{k + 1}" for k, key in enumerate(keys)
    ]


def _without_padding(cells: list[str]) -> list[str]:
    """Drop the empty cells at the end of a row."""
    return cells[: max((k + 1 for k, cell in enumerate(cells) if cell), default=0)]


def _undecodable(line: str) -> BadRecord | None:
    """Return the error for a line that had bytes which are not UTF-8, if it had any."""
    try:
        line.encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    return None
