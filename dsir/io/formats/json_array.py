"""One JSON array of records, or pretty-printed records one after another."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from dsir.batch import Batch, padded
from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.formats.converting import InputBuffer
from dsir.io.formats.json_kernel import convert_values
from dsir.io.records import BadRecord, TooDeep, not_json
from dsir.io.scanner import scan
from dsir.io.shards import Span
from dsir.simd.jit import Integers

# The decoder is only asked where a value ends, so no number need be converted.
_DECODER = json.JSONDecoder(parse_int=len, parse_float=len)
_BLANK = re.compile("(?:[ \t\r\n]+|\xef\xbb\xbf)*+")  # with byte-order marks
# No token but a string or a number is longer, so more text cannot mend an error further from the end.
_LONGEST_TOKEN = 16
_NO_KEYS = Batch.of([])  # the path to the text of a record that is a bare string
_QUOTED_BYTES = 100  # on each side of an error: more than its message shows


class JsonArray(ConvertedFormat):
    def json_lines(self) -> Iterator[NumberedLine | tuple[Integers, Batch]]:
        buffer = _JsonBuffer(self.opened)
        count_valid = partial(_count_valid, keys=Batch.of(self.reader.fields[0].split(".")))
        objects = partial(convert_values, False)
        items = partial(convert_values, True)
        try:
            while True:
                yield from buffer.convert(objects, count_valid)
                if not (character := buffer.peek()):
                    return
                if character == "{":
                    yield buffer.read_value()
                    continue
                buffer.expect("[", "Extra data")
                while True:
                    yield from buffer.convert(items, count_valid)
                    if buffer.peek() == "]":
                        break
                    yield buffer.read_value()
                    if buffer.peek() != "]":
                        buffer.expect(",", "Expecting ',' or ']'")
                buffer.expect("]", "")
        except BadRecord as bad:  # the rest is lost, as nothing shows where the next record begins
            yield buffer.line, Damaged(bad.problem, bad.fix)


def _count_valid(lines: Batch, keys: Batch) -> int:
    """Return how many of the lines come before the first that is not JSON.

    The scanner passes those that have text at the path `keys`, and Python's parser decides on the others.
    """
    size = int(lines.offsets[-1])
    texts = padded(size)
    arrays = [np.zeros(len(lines) + 1, np.int64) for _ in range(3)]
    row = 0
    while row < len(lines):
        start = int(lines.offsets[row])
        path = _NO_KEYS if lines.data[start] == ord('"') else keys
        row += scan(lines.data, start, size, path.data, path.offsets, 0, texts, *arrays)[1]
        if row < len(lines):
            try:
                _DECODER.decode(str(lines.data.data[lines.offsets[row] : lines.offsets[row + 1]], "latin-1"))
            except json.JSONDecodeError:
                break
            row += 1
    return row


class _JsonBuffer(InputBuffer):
    """Steps through a file's JSON with Python's parser, holding little more than one record at a time."""

    def __init__(self, opened: OpenFile) -> None:
        super().__init__(opened)
        self._decoded: str | None = None

    @property
    def _text(self) -> str:
        """`data` with a character for each byte. One that is not UTF-8 is an error of its record alone."""
        if self._decoded is None:
            self._decoded = str(self.data, "latin-1")
        return self._decoded

    def read_more(self) -> bool:
        self._decoded = None
        return super().read_more()

    def peek(self) -> str:
        """Skip white space, and return the next character, which is empty at the file's end."""
        while True:
            self._move_to(_BLANK.match(self._text, self.position).end())  # type: ignore[union-attr]
            ahead = self._text[self.position : self.position + len(codecs.BOM_UTF8)]
            if ahead not in ("", "\xef", "\xef\xbb") or not self._extend():
                return ahead[:1]

    def expect(self, character: str, error_message: str) -> None:
        if self.peek() != character:
            raise self._invalid(error_message, self.position)
        self.position += 1

    def read_value(self) -> tuple[int, bytes]:
        """Return the number of the line where the next value begins, and the value on one line."""
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self.position)[1]
                is_whole = self._text[self.position] in '{["' or end + _LONGEST_TOKEN < len(self.data)
                if is_whole or not self._extend():
                    break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(self.data)
                if not (is_cut and self._extend()):
                    raise self._invalid(error.msg, error.pos) from None
            except RecursionError:
                raise TooDeep from None
        line = self.line
        value = self._text[self.position : end]
        self._move_to(end)
        if "\n" in value or "\r" in value:
            parts = (part.strip(" \t") for part in value.replace("\r", "\n").split("\n"))
            value = "".join(part + " " if part.endswith(",") else part for part in parts)
        return line, (value + "\n").encode("latin-1")

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def _extend(self) -> bool:
        """Read on, and return whether the file had more. Raises BadRecord if that cannot be read."""
        if self.unused > stream.LONGEST_ROW:
            raise stream.TooLong
        has_more = self.read_more()
        if not has_more and self.opened.damage:
            raise self.opened.damage
        return has_more

    def _invalid(self, message: str, position: int) -> BadRecord:
        """Move to `position`, and return the error for what the parser says of it."""
        self._move_to(position)
        if position == len(self.data) or message.startswith("Unterminated"):
            return Damaged.by("it ends in the middle of the JSON")
        first = max(position - _QUOTED_BYTES, 0)
        before = str(self.data[first:position], "utf-8-sig", "surrogateescape")
        after = str(self.data[position : position + _QUOTED_BYTES], "utf-8", "surrogateescape")
        error = json.JSONDecodeError(message, before + after, len(before))
        column = _column_at(self.opened, self.dropped + position)
        return BadRecord(not_json(error, column).problem, "Mend the JSON there")


def _column_at(opened: OpenFile, offset: int) -> int:
    """Return which character of its line is at this unpacked offset, from 1, by reading the file again."""
    decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    column = 1
    with OpenFile(Span(opened.file)) as again:
        while data := again.data.read(min(offset, stream.BLOCK_BYTES)):
            offset -= len(data)
            last_line = data[max(data.rfind(b"\n"), 0) :]
            _, newline, text = decoder.decode(last_line, final=not offset).rpartition("\n")
            column = len(text) + (1 if newline else column)
            opened.report_progress(0)
    return column
