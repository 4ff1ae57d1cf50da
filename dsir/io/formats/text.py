"""Plain text and Markdown: a file is one document."""

from collections.abc import Iterator

import orjson

from dsir.io import stream
from dsir.io.files import in_utf8
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.records import CONVERT, BadRecord, not_a_download, not_utf8


class PlainText(ConvertedFormat):
    def json_lines(self) -> Iterator[NumberedLine]:
        yield self._document()

    def _document(self) -> NumberedLine:
        """Return a record of the file's path and text, or the line that is wrong and why."""
        data = self.opened.data.read(stream.LONGEST_ROW + 1)
        if self.opened.damage:
            return data.count(b"\n") + 1, self.opened.damage
        if len(data) > stream.LONGEST_ROW:
            return 1, stream.TooLong("A text file is one document; split it")
        if data.startswith(b"version ") and (lfs_pointer := not_a_download(data)):
            return 1, lfs_pointer
        try:
            text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            return error.object.count(b"\n", 0, error.start) + 1, not_utf8(error)
        del data
        if "\0" in text[:2]:
            return 1, BadRecord("not UTF-8 text: it has zero bytes.", CONVERT)
        fields = self.reader.fields
        record = {"path": in_utf8(self.opened.file.path), **dict.fromkeys(fields[1:], ""), fields[0]: text}
        return 1, orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
