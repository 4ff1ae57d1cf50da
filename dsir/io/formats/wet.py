"""Common Crawl's WET files: WARC records that each hold the text of one page. warcio parses them."""

import re
from collections.abc import Iterator
from typing import Any

import orjson
from warcio.exceptions import ArchiveLoadFailed
from warcio.recordloader import ArcWarcRecordLoader

from dsir.io import stream
from dsir.io.decompress import Damaged
from dsir.io.files import MARK
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.records import BadRecord, not_a_download, not_utf8

_HEADERS = {
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "id": "WARC-Record-ID",
    "language": "WARC-Identified-Content-Language",
}
_RECORD_START = re.compile(rb"^WARC/\d\.\d+[ \t\r]*$", re.MULTILINE)


class Wet(ConvertedFormat):
    unit = "record"

    def json_lines(self) -> Iterator[NumberedLine]:
        # warcio's own iterator would pass over a cut file, and print its warnings to standard error.
        loader = ArcWarcRecordLoader()
        number = 1
        try:
            line = self._line().removeprefix(MARK)
            if b"\rWARC-" in line:
                raise Damaged("its lines end in CR alone, which WARC forbids.", "Convert them to LF")
            while line:
                if not line.strip():
                    line = self._line()
                    continue
                try:
                    record = loader.parse_record_stream(self.opened.data, line, "warc", no_record_parse=True)
                except ArchiveLoadFailed:
                    page = not_a_download(line)
                    raise Damaged.by(page.problem if page else "no WARC record begins here") from None
                if record.rec_type == "warcinfo":
                    info, line = self._up_to_next_record()
                    if b"WARC-Type:" in info:
                        raise Damaged.by("the next record does not begin with a WARC version")
                elif record.rec_type == "conversion":
                    body, line = self._body(record)
                    yield number, _row(record, body)
                else:
                    raise _not_text(record)
                number += 1
            if self.opened.damage:
                raise self.opened.damage
        except Damaged as damage:
            yield number, self.opened.damage or damage

    def _line(self) -> bytes:
        return self.opened.data.readline(stream.BLOCK_BYTES)

    def _body(self, record: Any) -> tuple[bytes, bytes]:
        """A record's text, and the line after it.

        The text is as long as Content-Length says. An edited file may understate that, and its record then
        goes on to the next one.
        """
        if not record.rec_headers.get_header("Content-Length", "").isdecimal():
            raise Damaged.by("the record has no Content-Length")
        if record.length > stream.LONGEST_ROW:
            raise _too_long()
        body = self.opened.data.read(record.length)
        after = self._line()
        if not after.strip():
            after += self._line()
        if len(body) == record.length and not after.strip():
            return body, self._line()
        if start := _RECORD_START.search(after):  # with fewer than two line ends before it
            return body, after[start.start() :]
        rest, line = self._up_to_next_record()
        whole = body + after + rest
        if len(body) < record.length or _RECORD_START.search(whole) or not whole.endswith(b"\n"):
            raise Damaged.by("the record is shorter than its Content-Length says")
        return whole.replace(b"\r\n", b"\n").rstrip(), line

    def _up_to_next_record(self) -> tuple[bytes, bytes]:
        """The bytes before the next record, and that record's first line; empty at the file's end."""
        passed = bytearray()
        while (line := self._line()) and not _RECORD_START.match(line):
            passed += line
            if len(passed) > stream.LONGEST_ROW:
                raise _too_long()
        return bytes(passed), line


def _too_long() -> Damaged:
    why = stream.TooLong()
    return Damaged(why.problem, why.fix)


def _not_text(record: Any) -> Damaged:
    if record.rec_type not in ("request", "response", "metadata", "revisit", "resource"):
        return Damaged.by("the record has no known WARC-Type")
    return Damaged(
        f"this WARC file has {record.rec_type} records, not the extracted text of pages.",
        "Use the crawl's WET files, or extract the text first",
    )


def _row(record: Any, body: bytes) -> bytes | BadRecord:
    try:
        row = {"text": body.decode()}
    except UnicodeDecodeError as error:
        return not_utf8(error)
    for name, header in _HEADERS.items():
        row[name] = record.rec_headers.get_header(header)
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
