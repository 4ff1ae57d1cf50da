"""Plain text and Markdown: a file is one document."""

import os
from collections.abc import Iterator

import orjson

from dsir.corpus import stream
from dsir.corpus.formats.decoded import Converted
from dsir.corpus.records import UTF_16, BadRecord, not_utf8


class Text(Converted):
    def records(self) -> Iterator[tuple[int, bytes | BadRecord]]:
        data = self.stored.data.read(stream.LONGEST_ROW + 1)
        if damage := self.stored.damage:
            yield damage.line or 1, damage
            return
        if len(data) > stream.LONGEST_ROW:
            yield 1, stream.TooLong("A text file is one document; split it")
            return
        try:
            text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            yield error.object.count(b"\n", 0, error.start) + 1, not_utf8(error)
            return
        del data
        first, *others = self.reader.fields
        path = os.fsencode(self.stored.file.path).decode(errors="backslashreplace")
        record = {"path": path, **dict.fromkeys(others, ""), first: text}
        yield (
            1,
            BadRecord(*UTF_16)
            if "\0" in text[:2]
            else orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE),
        )
