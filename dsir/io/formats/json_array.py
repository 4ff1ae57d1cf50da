"""One JSON array of records, or pretty-printed records one after another."""

import codecs
import json
import re
from collections.abc import Iterator

from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.records import BadRecord, TooDeep, not_json

# The decoder is only asked where a value ends, so no number need be converted.
_DECODER = json.JSONDecoder(parse_int=len, parse_float=len)
_BLANK = re.compile("[ \t\r\n\ufeff]*")
_FIRST_READ = 64 << 10
# No token but a string or a number is longer, so more text cannot mend an error further from the end.
_LONGEST_TOKEN = 16


class JsonArray(ConvertedFormat):
    def json_lines(self) -> Iterator[NumberedLine]:
        buffer = _JsonBuffer(self.opened)
        try:
            while character := buffer.peek():
                if character == "{":
                    yield buffer.read_value()
                    continue
                buffer.expect("[", "Extra data")
                while buffer.peek() != "]":
                    yield buffer.read_value()
                    if buffer.peek() != "]":
                        buffer.expect(",", "Expecting ',' or ']'")
                buffer.expect("]", "")
        except BadRecord as bad:  # the rest is lost, as nothing shows where the next record begins
            yield buffer.line, Damaged(bad.problem, bad.fix)


class _JsonBuffer:
    """Steps through a file's JSON, holding little more than one record at a time."""

    def __init__(self, opened: OpenFile) -> None:
        self._opened = opened
        # A byte that is not UTF-8 comes back as it was, and is then an error of its own record alone.
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
        self._read_size = _FIRST_READ
        self._text = ""
        self._first_column = 0  # where `_text` begins in its line
        self._position = 0  # in `_text`
        self.line = 1  # the line of the file that `_position` is in

    def peek(self) -> str:
        """Skip white space, and return the next character, which is empty at the file's end."""
        while True:
            self._move_to(_BLANK.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def expect(self, character: str, error_message: str) -> None:
        if self.peek() != character:
            raise self._invalid(json.JSONDecodeError(error_message, self._text, self._position))
        self._position += 1

    def read_value(self) -> tuple[int, bytes]:
        """Return the number of the line where the next value begins, and the value on one line."""
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self._position)[1]
                is_whole = self._text[self._position] in '{["' or end + _LONGEST_TOKEN < len(self._text)
                if is_whole or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(self._text)
                if not (is_cut and self._read_more()):
                    raise self._invalid(error) from None
            except RecursionError:
                raise TooDeep from None
        line = self.line
        value = self._text[self._position : end]
        self._move_to(end)
        if "\n" in value or "\r" in value:
            parts = (part.strip(" \t") for part in value.replace("\r", "\n").split("\n"))
            value = "".join(part + " " if part.endswith(",") else part for part in parts)
        return line, (value + "\n").encode(errors="surrogateescape")

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop the text before the position, read on, and return whether the file had more."""
        unused = len(self._text) - self._position
        if unused > stream.LONGEST_ROW:
            raise stream.TooLong
        data = self._opened.data.read(min(max(self._read_size, 3 * unused), stream.LONGEST_ROW + 1 - unused))
        self._read_size = min(2 * self._read_size, stream.BLOCK_BYTES)
        self._opened.report_progress()
        if not data and self._opened.damage:
            raise self._opened.damage
        more = self._decoder.decode(data, final=not data)
        if more:
            self._first_column = self._column_at(self._position)
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(data or more)

    def _column_at(self, position: int) -> int:
        newline = self._text.rfind("\n", 0, position)
        return position + self._first_column if newline < 0 else position - newline - 1

    def _invalid(self, error: json.JSONDecodeError) -> BadRecord:
        self._move_to(error.pos)
        if error.pos == len(self._text) or error.msg.startswith("Unterminated"):
            return Damaged.by("it ends in the middle of the JSON")
        return BadRecord(not_json(error, self._column_at(error.pos) + 1).problem, "Mend the JSON there")
