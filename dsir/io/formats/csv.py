"""CSV and TSV. Every cell is a string, and the header names the fields.

The header, and with it the separator, is looked for in the first lines, since a title may come before it.
A kernel converts the ordinary rows, and the rules here read all others.
"""

import csv
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import orjson

from dsir.batch import Batch
from dsir.errors import some_of
from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.formats.converting import InputBuffer, Kernel
from dsir.io.formats.csv_kernel import CsvColumns, convert_rows
from dsir.io.formats.csv_layout import NO_SEPARATOR, guess_layout
from dsir.io.json_fields import columns_named
from dsir.io.records import BadRecord, Reader, not_a_download, not_utf8
from dsir.simd.jit import Integers

_SEPARATORS = ",;\t|"
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE | re.DOTALL)
_HEAD_LINES = 20
_LONGEST_HEADER = 1 << 20
_MOST_BLANK_LINES = 32 << 10  # a file that begins with as many counts as empty
_LINE = re.compile(rb"([^\r\n]*+)(\r?\n|\r|)")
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
    def json_lines(self) -> Iterator[NumberedLine | tuple[Integers, Batch]]:
        csv.field_size_limit(max(csv.field_size_limit(), stream.LONGEST_ROW))
        buffer = _LineBuffer(self.opened)
        try:
            if buffer.take_head():
                header = _find_header(buffer.taken[:_HEAD_LINES], self.reader)
                self.header = _json_keys(header.names, self.reader)
                buffer.finish(header.lines.stop)
                yield from self._convert_rows(buffer, header)
            if buffer.failure:
                raise buffer.failure
        except BadRecord as bad:
            yield buffer.row_line, Damaged(bad.problem, bad.fix)

    def _convert_rows(
        self, buffer: "_LineBuffer", header: _CsvHeader
    ) -> Iterator[NumberedLine | tuple[Integers, Batch]]:
        """Yield the rows as JSON, less blank ones and repeats of the header. Only the text is not trimmed."""
        keys = self.header
        width = header.named_columns
        text_columns = [keys.index(field) for field in self.reader.fields if field in keys]
        checker = _RowChecker(header, max(text_columns, default=0))
        first_text_column = min(text_columns, default=0)
        names = [name.casefold() for name in header.names[:width]]
        longest_name = max(map(len, header.names))
        kernel = self._kernel_for(header, checker)
        while True:
            if kernel and not (buffer.waiting or buffer.failure):
                yield from buffer.convert(kernel)
            number = buffer.row_line
            source, cells = self._split_row(buffer, header, checker)
            if not source:
                return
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

    def _kernel_for(self, header: _CsvHeader, checker: "_RowChecker") -> Kernel | None:
        """Return the kernel for the rows under `header`, if it can convert them."""
        keys = self.header[: header.named_columns]
        if header.separator not in _SEPARATORS + NO_SEPARATOR or len(set(keys)) < len(keys):
            return None
        columns = CsvColumns.of(header.names, keys, self.reader.fields, header.separator, header.spaced)
        return partial(convert_rows, columns, checker.all_padded)

    def _split_row(
        self, buffer: "_LineBuffer", header: _CsvHeader, checker: "_RowChecker"
    ) -> tuple[list[str], list[str] | BadRecord]:
        """Return the next row's lines, if there is one, and cells. Wrong quotes cost only its first line."""
        format = self.opened.file.format
        is_tabbed = header.separator == "\t"
        source = buffer.taken
        lines = iter(buffer.take_line, "")
        rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
        problem: str | None
        bad_lines = 1
        try:
            cells = next(rows, [])
        except csv.Error as error:
            problem = f"not valid {format.upper()} ({str(error).replace(NO_SEPARATOR, ',')})."
            if buffer.failure and "end of data" in problem:
                return [], []
        else:
            if not source:
                return [], []
            if is_tabbed and len(source) > 1 and checker.are_separate_rows(source):
                problem = "a quote that opens one row is closed in another."
            elif problem := checker.problem_with(cells, source[-1]):
                bad_lines = len(source)
            else:
                return buffer.finish(len(source)), cells
        # Many TSV files know no quoting, and a quote in them is an ordinary character.
        may_be_unquoted = is_tabbed or (format == "tsv" and checker.columns == 1)
        cells = source[0].removesuffix("\n").split("\t")
        if may_be_unquoted and len(cells) == checker.columns:
            return buffer.finish(1), cells
        return buffer.finish(bad_lines), BadRecord(problem, _QUOTE_IT)


class _LineBuffer(InputBuffer):
    """Gives Python's parser the lines of one row at a time, and takes back those that prove not to be its."""

    def __init__(self, opened: OpenFile) -> None:
        super().__init__(opened)
        self.taken: list[str] = []  # the lines of the row that is being read
        self.waiting: deque[str] = deque()  # lines that were taken back, and come before `position`
        self.failure: BadRecord | None = None  # why the file can be read no further
        self._taken_size = 0

    @property
    def row_line(self) -> int:
        """The number of the line where the row that is being read begins."""
        return self.line - len(self.waiting) - len(self.taken)

    def take_head(self) -> bool:
        """Take the file's first lines, and return whether any of them is not blank."""
        has_text = False
        while len(self.taken) < (_HEAD_LINES if has_text else _MOST_BLANK_LINES) and (
            line := self.take_line()
        ):
            has_text = has_text or not line.isspace()
        return has_text

    def take_line(self) -> str:
        """Add the next line to `taken` and return it, with LF as its end. After the last, return ""."""
        line = self.waiting.popleft() if self.waiting else self._read_line()
        if line:
            self.taken.append(line)
            self._taken_size += len(line)
        return line

    def finish(self, count: int) -> list[str]:
        """End the row after `count` of the lines taken, and return those."""
        lines = self.taken[:count]
        self.waiting.extendleft(reversed(self.taken[count:]))
        self.taken = []
        self._taken_size = 0
        return lines

    def _read_line(self) -> str:
        """Return the line at `position`, or "" if there is none or `failure` says why it cannot be read."""
        if self.failure:
            return ""
        while True:
            match = _LINE.match(self.data, self.position)
            assert match  # it may be empty
            is_whole = match.end() < len(self.data) or match[2].endswith(b"\n")
            if is_whole or not self.read_more():
                break
        if self._taken_size + match.end(1) - self.position > stream.LONGEST_ROW:
            self.failure = stream.TooLong("Split it, or close its quotes")
        elif not match[2]:
            self.failure = self.opened.damage
        if self.failure:
            return ""
        content = match[1].removeprefix(BOM_UTF8) if self.line == 1 else match[1]
        # Files that were joined have byte-order marks inside. A byte that is not UTF-8 fails only its row.
        line = content.removeprefix(BOM_UTF8).decode(errors="surrogateescape") + ("\n" if match[2] else "")
        self.position = match.end()
        self.line += bool(line)
        return line


class _RowChecker:
    """Checks how many cells a row has. A wrong count may mean that a separator or line break cut the text."""

    def __init__(self, header: _CsvHeader, text_column: int) -> None:
        self.columns = len(header.names)
        self._named_columns = header.named_columns
        self._spaced = header.spaced
        self._text_column = text_column
        # Whether every row so far has ended in surplus empty cells. It is an array so that the kernel can set
        # it.
        self.all_padded = np.ones(1, np.uint8)

    def problem_with(self, cells: Sequence[str], last_line: str) -> str | None:
        """Return what is wrong with the number of `cells`, or None if the text cannot have been cut."""
        count = len(cells)
        if count in (self.columns, self._named_columns):
            if any(cells):
                self.all_padded[0] = False
            return None
        after_text = self._text_column + 1
        if not "".join(cells).strip() or (after_text < count < self.columns and last_line.endswith("\n")):
            return None
        if count > self.columns and not "".join(cells[self.columns :]).strip():
            looks_cut = cells[after_text].startswith(" ") and not self._spaced
            if after_text == self.columns or (self.all_padded[0] and not looks_cut):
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
