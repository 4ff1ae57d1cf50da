"""Telling a file's format from its name and its first bytes."""

import re
from codecs import BOM_UTF8
from dataclasses import replace
from typing import NamedTuple

from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.files import STDIN, File, format_named, format_suffix
from dsir.io.records import BadRecord, Reader, record_of, text_of
from dsir.io.shards import SMALL_BYTES, Span


class _Foreign(NamedTuple):
    """A format that dsir recognises, but does not read."""

    description: str
    fix: str
    suffixes: str = ""
    signature: bytes | None = None  # a pattern for the first bytes


_UNPACK = "Unpack it, and name the folder of its files"
_CONVERT = "Convert it to JSON Lines or Parquet"
# Every signature of a binary format has a byte that no text has, so no document can match one by chance.
_FOREIGN = [
    _Foreign("a tar archive", _UNPACK, ".tar .tgz", rb"(?s).{257}ustar(  )?\0"),
    _Foreign("an Excel workbook", 'Save it as "CSV UTF-8"', ".xlsx .xls"),
    _Foreign("a zip archive", _UNPACK, ".zip", rb"PK(\x03\x04|\x05\x06)"),
    _Foreign("a 7-Zip archive", _UNPACK, ".7z", rb"7z\xbc\xaf\x27\x1c"),
    _Foreign("a RAR archive", _UNPACK, ".rar", rb"Rar!\x1a\x07"),
    _Foreign("an LZ4 file", "Unpack it, or compress it with zstd", ".lz4", rb"\x04\x22\x4d\x18"),
    _Foreign("a file of Hadoop's compression", "Write it with gzip or zstd", ".snappy .deflate .lzo"),
    _Foreign("a file that was compressed twice", "Unpack it once", "", rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd"),
    _Foreign("a Python pickle", _CONVERT, ".pkl .pickle", rb"\x80[\x02-\x05]"),
    _Foreign("a Mosaic MDS shard", _CONVERT, ".mds"),
    _Foreign("an ORC file", _CONVERT, ".orc", rb"ORC[\0-\x08\x0e-\x1f]"),
    _Foreign("an Avro file", _CONVERT, ".avro", rb"Obj\x01"),
    _Foreign("a TFRecord file", _CONVERT, ".tfrecord .tfrecords"),
    _Foreign("an SQLite database", _CONVERT, ".sqlite", rb"SQLite format 3\0"),
    _Foreign("a NumPy array", _CONVERT, ".npy", rb"\x93NUMPY"),
    _Foreign("a PDF document", "Extract its text first", ".pdf"),
]
FOREIGN_SUFFIXES = {suffix: foreign for foreign in _FOREIGN for suffix in foreign.suffixes.split()}
_TABLE_SIGNATURES = {
    "parquet": re.compile(rb"PAR1[\0-\x08\x0e-\x1f]"),
    "arrow": re.compile(rb"ARROW1\0\0|FEA1\0|\xff\xff\xff\xff[\0-\xff]{3}\0"),  # a file, Feather 1, a stream
}
_BINARY = re.compile(rb"[\0-\x08]")
_WARC = re.compile(rb"WARC/\d\.\d+\r?\n")

# For a file listed as one of these formats, the content decides. Any other goes by its name.
_DECIDED_BY_CONTENT = ("jsonl", "json", "jsonl with CR", "foreign")
_ARRAY_OR_INDENTED = re.compile(rb"\s*(\[|\{[ \t]*[\r\n])")
# Stricter, for any name but .json: a bad first line must not make JSON Lines pass for an array.
_SURELY_ARRAY_OR_INDENTED = re.compile(rb'\s*(\[\s*[]{"]|\{[ \t]*[\r\n]\s*")')
# An array that ends with its first line and has more after it; or objects on lines without commas between.
_ARRAY_AMONG_LINES = re.compile(rb"\s*\[([^\r\n]*\][ \t]*[\r\n]\s*[^\s,\]]|(?s:.*?)\}[ \t\r]*\n\{)")
_CR_BETWEEN_RECORDS = re.compile(rb'[}"][ \t]*\r[ \t\r]*(\xef\xbb\xbf)?[{"]')

_SIGNATURE_BYTES = 512
_ARRAY_HEAD_BYTES = 256 << 10
_MAX_HEAD_BYTES = 16 << 20


def format_of(opened: OpenFile) -> str:
    """Return the key in FORMATS of an open file that has not been read from yet.

    Here "json" means one array, or pretty-printed objects. Raises Damaged for a format that is not read.
    """
    file = opened.file
    is_range = opened.span.size < file.size  # a file is detected before it is cut into ranges
    if file.is_table or file.kind == "jsonl" or is_range:
        return file.format
    suffix = format_suffix(file.name)
    if suffix in FOREIGN_SUFFIXES and format_named(file.name):  # a line in FORMATS overrules _FOREIGN
        return file.format
    by_content = file.format in _DECIDED_BY_CONTENT
    head = _read_head(opened, two_lines=by_content)
    if not head.startswith(b'{"') and (table := _binary_format(head, suffix)):
        if opened.compression:
            raise Damaged(f"this is {table.title()} inside a compressed file.", "Unpack it")
        return table
    if file.compression and not opened.compression and _BINARY.search(head[:_SIGNATURE_BYTES]):
        raise Damaged.by(f"it does not begin as a .{file.compression} file does")
    if not by_content:
        return file.format
    if _WARC.match(head):
        return "wet"
    return _json_layout(head.removeprefix(BOM_UTF8), named_json=suffix == ".json" or file.path == STDIN)


def text_is_json_lines(opened: OpenFile, reader: Reader) -> bool:
    """Return whether a file named as plain text begins with a line of JSON that the reader can read."""
    if not opened.data.peek().removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
        return False
    lines = iter(lambda: opened.data.readline(stream.LONGEST_ROW), b"")
    first_line = next(filter(bytes.strip, lines))
    opened.rewind()
    try:
        if reader.all_strings:
            record_of(first_line)
        else:
            text_of(first_line, reader.fields[0], reader.flag)
    except BadRecord:
        return False
    return True


def needs_detection(file: File) -> bool:
    """Return whether work on a file cannot be planned without its first bytes.

    That is so if its name says plain JSON or nothing, since workers would share it by ranges of lines. A
    small object is not worth a request: it is never cut, and its format is found when it is opened.
    """
    if file.format not in ("jsonl", "json") or file.compression:
        return False
    return not (file.remote and file.size < SMALL_BYTES and format_named(file.name))


def with_detected_format(file: File) -> File:
    """Return the file with the format and compression that its first bytes show, if planning needs them."""
    if not needs_detection(file):
        return file
    with OpenFile(Span(file)) as opened:
        try:
            kind = format_of(opened)
        except Damaged:  # reading the file will say what it is
            kind = "foreign"
        return replace(file, kind=kind, found_compression=opened.compression)


def _binary_format(head: bytes, suffix: str) -> str | None:
    """Return the table format that `head` shows, if any. Raises Damaged for a format that is not read."""
    for table, signature in _TABLE_SIGNATURES.items():
        if signature.match(head):
            return table
    named = FOREIGN_SUFFIXES.get(suffix)
    for foreign in _FOREIGN:
        if foreign is named or (foreign.signature and re.match(foreign.signature, head)):
            raise Damaged(f"this is {foreign.description}, which dsir does not read.", foreign.fix)
    return None


def _json_layout(head: bytes, named_json: bool) -> str:
    if named_json and _ARRAY_OR_INDENTED.match(head):
        return "json"
    if _SURELY_ARRAY_OR_INDENTED.match(head) and not _ARRAY_AMONG_LINES.match(head):
        return "json"
    first_line = head.lstrip().partition(b"\n")[0]
    return "jsonl with CR" if b"\r" in first_line and _CR_BETWEEN_RECORDS.search(first_line) else "jsonl"


def _read_head(opened: OpenFile, two_lines: bool) -> bytes:
    """Return the first unpacked bytes: enough for any signature, and with `two_lines`, to reach line 2."""

    def is_enough(head: bytes) -> bool:
        if len(head) < _SIGNATURE_BYTES:
            return False
        stripped = head.strip()
        if stripped.startswith(b"[") and len(head) < _ARRAY_HEAD_BYTES:
            return False
        return not two_lines or b"\n" in stripped or b"\r" in stripped or len(head) >= _MAX_HEAD_BYTES

    head = opened.data.peek()
    if is_enough(head):
        return head
    head = b""
    while not is_enough(head) and (more := opened.data.read(max(3 * len(head), 16 << 10))):
        head += more
    opened.rewind()
    return head
