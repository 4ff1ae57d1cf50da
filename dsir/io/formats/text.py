"""Plain text and Markdown: a file is one document."""

from collections.abc import Iterator

import orjson

from dsir.io import stream
from dsir.io.decompress import OpenFile
from dsir.io.files import MARK, in_utf8
from dsir.io.formats.base import Converted
from dsir.io.records import CONVERT, BadRecord, Reader, not_a_download, not_utf8, text_of


class Text(Converted):
    def records(self) -> Iterator[tuple[int, bytes | BadRecord]]:
        data = self.stored.data.read(stream.LONGEST_ROW + 1)
        if damage := self.stored.damage:
            yield data.count(b"\n") + 1, damage
            return
        if len(data) > stream.LONGEST_ROW:
            yield 1, stream.TooLong("A text file is one document; split it")
            return
        if data.startswith(b"version ") and (pointer := not_a_download(data)):
            yield 1, pointer
            return
        try:
            text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            yield error.object.count(b"\n", 0, error.start) + 1, not_utf8(error)
            return
        del data
        if "\0" in text[:2]:
            yield 1, BadRecord("not UTF-8 text: it has zero bytes.", CONVERT)
            return
        first, *others = self.reader.fields
        record = {"path": in_utf8(self.stored.file.path), **dict.fromkeys(others, ""), first: text}
        yield 1, orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def holds_records(stored: OpenFile, reader: Reader) -> bool:
    """Whether a file with the name of a text is JSON Lines: its first line is an object with the field."""
    if not stored.data.peek().removeprefix(MARK).lstrip().startswith(b"{"):
        return False
    lines = iter(lambda: stored.data.readline(stream.LONGEST_ROW), b"")
    first = next(filter(bytes.strip, lines))
    stored.rewind()
    try:
        text_of(first, reader.fields[0], reader.flag)
    except BadRecord:
        return False
    return True
