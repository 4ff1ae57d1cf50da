"""Common Crawl's WET files: WARC records that each hold the text of one page. warcio parses them."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any

import orjson
from warcio.exceptions import ArchiveLoadFailed
from warcio.recordloader import ArcWarcRecordLoader

from dsir.io import stream
from dsir.io.decompress import Damaged
from dsir.io.formats.base import ConvertedFormat, NumberedLine
from dsir.io.records import BadRecord, not_a_download, not_utf8

_HEADER_OF_FIELD = {
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "id": "WARC-Record-ID",
    "language": "WARC-Identified-Content-Language",
}
_RECORD_START = re.compile(rb"^WARC/\d\.\d+[ \t\r]*$", re.MULTILINE)


class Wet(ConvertedFormat):
    """Gives each page as a record of its text, URL, date, id and language."""

    unit = "record"

    def json_lines(self) -> Iterator[NumberedLine]:
        # warcio's own iterator would pass over a cut file, and print its warnings to standard error.
        loader = ArcWarcRecordLoader()
        number = 1
        try:
            line = self._read_line().removeprefix(BOM_UTF8)
            if b"\rWARC-" in line:
                raise Damaged("its lines end in CR alone, which WARC forbids.", "Convert them to LF")
            while line:
                if not line.strip():
                    line = self._read_line()
                    continue
                try:
                    record = loader.parse_record_stream(self.opened.data, line, "warc", no_record_parse=True)
                except ArchiveLoadFailed:
                    error_page = not_a_download(line)
                    problem = error_page.problem if error_page else "no WARC record begins here"
                    raise Damaged.by(problem) from None
                if record.rec_type == "warcinfo":
                    info, line = self._read_to_next_record()
                    if b"WARC-Type:" in info:
                        raise Damaged.by("the next record does not begin with a WARC version")
                elif record.rec_type == "conversion":
                    body, line = self._read_body(record)
                    yield number, _json_line(record, body)
                else:
                    raise _not_text(record)
                number += 1
            if self.opened.damage:
                raise self.opened.damage
        except BadRecord as bad:
            yield number, self.opened.damage or Damaged(bad.problem, bad.fix)

    def _read_line(self) -> bytes:
        return self.opened.data.readline(stream.BLOCK_BYTES)

    def _read_body(self, record: Any) -> tuple[bytes, bytes]:
        """Return a record's text, and the line after it.

        The text is as long as Content-Length says. An edited file may understate that length, and the text
        then runs on to the next record.
        """
        if not record.rec_headers.get_header("Content-Length", "").isdecimal():
            raise Damaged.by("the record has no Content-Length")
        if record.length > stream.LONGEST_ROW:
            raise stream.TooLong
        body = self.opened.data.read(record.length)
        after = self._read_line()
        if not after.strip():
            after += self._read_line()
        if len(body) == record.length and not after.strip():
            return body, self._read_line()
        if start := _RECORD_START.search(after):  # with fewer than two line ends before it
            return body, after[start.start() :]
        rest, line = self._read_to_next_record()
        whole = body + after + rest
        if len(body) < record.length or _RECORD_START.search(whole) or not whole.endswith(b"\n"):
            raise Damaged.by("the record is shorter than its Content-Length says")
        return whole.replace(b"\r\n", b"\n").rstrip(), line

    def _read_to_next_record(self) -> tuple[bytes, bytes]:
        """Return the bytes before the next record, and its first line, which is empty at the file's end."""
        skipped = bytearray()
        while (line := self._read_line()) and not _RECORD_START.match(line):
            skipped += line
            if len(skipped) > stream.LONGEST_ROW:
                raise stream.TooLong
        return bytes(skipped), line


def _not_text(record: Any) -> Damaged:
    if record.rec_type not in ("request", "response", "metadata", "revisit", "resource"):
        return Damaged.by("the record has no known WARC-Type")
    return Damaged(
        f"this WARC file has {record.rec_type} records, not the extracted text of pages.",
        "Use the crawl's WET files, or extract the text first",
    )


def _json_line(record: Any, body: bytes) -> bytes | BadRecord:
    try:
        row = {"text": body.decode()}
    except UnicodeDecodeError as error:
        return not_utf8(error)
    for name, header in _HEADER_OF_FIELD.items():
        row[name] = record.rec_headers.get_header(header)
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
