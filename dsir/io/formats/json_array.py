"""One JSON array of records, or pretty-printed records one after another."""

import codecs
import json
import re
from collections.abc import Iterator

from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.records import BadRecord, TooDeep, not_json

# Values are only passed over here, so no number need be converted.
_DECODER = json.JSONDecoder(parse_int=len, parse_float=len)
_BLANK = re.compile("[ \t\r\n\ufeff]*")
_FIRST_READ = 64 << 10
_LONGEST_TOKEN = 16  # but for strings and numbers: an error further from the end is not for want of text


class JsonArray(ConvertedFormat):
    def json_lines(self) -> Iterator[NumberedLine]:
        text = _Text(self.opened)
        try:
            while mark := text.next_mark():
                if mark == "{":
                    yield text.value()
                    continue
                text.expect("[", "Extra data")
                while text.next_mark() != "]":
                    yield text.value()
                    if text.next_mark() != "]":
                        text.expect(",", "Expecting ',' or ']'")
                text.expect("]", "")
        except BadRecord as bad:  # nothing shows where the next record begins
            yield text.line, bad if isinstance(bad, Damaged) else Damaged(bad.problem, bad.fix)


class _Text:
    """A file's characters, of which little more than one record is held."""

    def __init__(self, opened: OpenFile) -> None:
        self._stored = opened
        # A byte that is not UTF-8 comes back as it was, and is then an error of its own record alone.
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
        self._held, self._at, self._column, self._read = "", 0, 0, _FIRST_READ
        self.line = 1

    def next_mark(self) -> str:
        """The next character that is not white space, if any."""
        while True:
            self._go(_BLANK.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._more():
                return self._held[self._at : self._at + 1]

    def expect(self, mark: str, otherwise: str) -> None:
        if self.next_mark() != mark:
            raise self._invalid(json.JSONDecodeError(otherwise, self._held, self._at))
        self._at += 1

    def value(self) -> tuple[int, bytes]:
        """Its line, and itself on one line."""
        while True:
            try:
                end = _DECODER.raw_decode(self._held, self._at)[1]
                if (
                    self._held[self._at] in '{["'
                    or end + _LONGEST_TOKEN < len(self._held)
                    or not self._more()
                ):
                    break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(self._held)
                if not (cut and self._more()):
                    raise self._invalid(error) from None
            except RecursionError:
                raise TooDeep from None
        line, value = self.line, self._held[self._at : end]
        self._go(end)
        if "\n" in value or "\r" in value:
            parts = (part.strip(" \t") for part in value.replace("\r", "\n").split("\n"))
            value = "".join(part + " " * part.endswith(",") for part in parts)
        return line, (value + "\n").encode(errors="surrogateescape")

    def _go(self, to: int) -> None:
        self.line += self._held.count("\n", self._at, to)
        self._at = to

    def _more(self) -> bool:
        left = len(self._held) - self._at
        if left > stream.LONGEST_ROW:
            raise stream.TooLong
        wanted = min(max(self._read, 3 * left), stream.LONGEST_ROW + 1 - left)
        self._read = min(2 * self._read, stream.BLOCK_BYTES)
        data = self._stored.data.read(wanted)
        self._stored.report_progress()
        if not data and self._stored.damage:
            raise self._stored.damage
        if not (more := self._decoder.decode(data, not data)):
            return bool(data)
        self._held, self._at, self._column = self._held[self._at :] + more, 0, self._column_at(self._at)
        return True

    def _column_at(self, at: int) -> int:
        newline = self._held.rfind("\n", 0, at)
        return at + self._column if newline < 0 else at - newline - 1

    def _invalid(self, error: json.JSONDecodeError) -> BadRecord:
        self._go(error.pos)
        if error.pos == len(self._held) or error.msg.startswith("Unterminated"):
            return Damaged.by("it ends in the middle of the JSON")
        return BadRecord(not_json(error, self._column_at(error.pos) + 1).problem, "Mend the JSON there")
