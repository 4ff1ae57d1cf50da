"""A file's format, from its name and its first bytes."""

import re
from dataclasses import replace

from dsir.io.decompress import Damaged, OpenFile
from dsir.io.files import FORMATS, MARK, STDIN, TABLES, File, format_suffix
from dsir.io.shards import SMALL_BYTES, Span

_UNPACK = "Unpack it, and name the folder of its files"
_CONVERT = "Convert it to JSON Lines or Parquet"
# Formats that dsir does not read: a description, the fix, the suffixes, and a pattern for the first bytes.
# Every pattern in this module has a byte that no text has, so that no document can match one by chance.
_FOREIGN = [
    ("a tar archive", _UNPACK, (".tar", ".tgz"), rb"(?s).{257}ustar(  )?\0"),
    ("an Excel workbook", 'Save it as "CSV UTF-8"', (".xlsx", ".xls"), None),
    ("a zip archive", _UNPACK, (".zip",), rb"PK(\x03\x04|\x05\x06)"),
    ("a 7-Zip archive", _UNPACK, (".7z",), rb"7z\xbc\xaf\x27\x1c"),
    ("a RAR archive", _UNPACK, (".rar",), rb"Rar!\x1a\x07"),
    ("an LZ4 file", "Unpack it, or compress it with zstd", (".lz4",), rb"\x04\x22\x4d\x18"),
    ("a file of Hadoop's compression", "Write it with gzip or zstd", (".snappy", ".deflate", ".lzo"), None),
    ("a file that was compressed twice", "Unpack it once", (), rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd"),
    ("a Python pickle", _CONVERT, (".pkl", ".pickle"), rb"\x80[\x02-\x05]"),
    ("a Mosaic MDS shard", _CONVERT, (".mds",), None),
    ("an ORC file", _CONVERT, (".orc",), rb"ORC[\0-\x08\x0e-\x1f]"),
    ("an Avro file", _CONVERT, (".avro",), rb"Obj\x01"),
    ("a TFRecord file", _CONVERT, (".tfrecord", ".tfrecords"), None),
    ("an SQLite database", _CONVERT, (".sqlite",), rb"SQLite format 3\0"),
    ("a NumPy array", _CONVERT, (".npy",), rb"\x93NUMPY"),
    ("a PDF document", "Extract its text first", (".pdf",), None),
]
FOREIGN_SUFFIXES = frozenset(suffix for _, _, suffixes, _ in _FOREIGN for suffix in suffixes)
_TABLE_SIGNATURES = {
    "parquet": re.compile(rb"PAR1[\0-\x08\x0e-\x1f]"),
    "arrow": re.compile(rb"ARROW1\0\0|FEA1\0|\xff\xff\xff\xff[\0-\xff]{3}\0"),  # a file, Feather 1, a stream
}
_BINARY = re.compile(rb"[\0-\x08]")
_WARC = re.compile(rb"WARC/\d\.\d+\r?\n")

_ARRAY_OR_INDENTED = re.compile(rb"\s*(\[|\{[ \t]*[\r\n])")
# Under any name but .json, a bad first line must not make JSON Lines pass for these.
_SURELY_ARRAY_OR_INDENTED = re.compile(rb'\s*(\[\s*[]{"]|\{[ \t]*[\r\n]\s*")')
# An array that ends with its first line and has more after it; or objects on lines without commas between.
_ARRAY_AMONG_LINES = re.compile(rb"\s*\[([^\r\n]*\][ \t]*[\r\n]\s*[^\s,\]]|(?s:.*?)\}[ \t\r]*\n\{)")
_ENDS_IN_CR = re.compile(rb'[}"][ \t]*\r[ \t\r]*(\xef\xbb\xbf)?[{"]')
_SIGNATURE_BYTES = 512
_ARRAY_HEAD = 256 << 10
_LONGEST_HEAD = 16 << 20


def format_of(stored: OpenFile) -> str:
    """The format of an open file that has not been read from yet.

    It is one of FORMATS' values, where "json" is an array or pretty-printed objects; or "jsonl with CR".
    Raises Damaged for a format that dsir knows and does not read.
    """
    file = stored.file
    is_range = stored.span.size < file.size  # `settled` has looked at any file that is cut into ranges
    if file.format in TABLES or file.kind == "jsonl" or is_range:
        return file.format
    head = _head(stored, two_lines=file.format not in ("text", "csv", "tsv"))
    suffix = format_suffix(file.name)
    if not head.startswith(b'{"') and (table := _binary_format(head, suffix)):
        if stored.compression:
            raise Damaged(f"this is {table.title()} inside a compressed file.", "Unpack it")
        return table
    if file.compression and not stored.compression and _BINARY.search(head[:_SIGNATURE_BYTES]):
        raise Damaged.by(f"it does not begin as a .{file.compression} file does")
    if file.format in ("text", "csv", "tsv"):
        return file.format
    if file.format == "wet" or _WARC.match(head):
        return "wet"
    return _json_layout(head.removeprefix(MARK), FORMATS.get(suffix) == "json" or file.path == STDIN)


def _binary_format(head: bytes, suffix: str) -> str | None:
    """The table format that a file's `head` shows, if any. Raises Damaged for a format that is not read."""
    for table, signature in _TABLE_SIGNATURES.items():
        if signature.match(head):
            return table
    for description, fix, suffixes, pattern in _FOREIGN:
        if suffix in suffixes or (pattern and re.match(pattern, head)):
            raise Damaged(f"this is {description}, which dsir does not read.", fix)
    return None


def _json_layout(head: bytes, named_json: bool) -> str:
    if named_json and _ARRAY_OR_INDENTED.match(head):
        return "json"
    if _SURELY_ARRAY_OR_INDENTED.match(head) and not _ARRAY_AMONG_LINES.match(head):
        return "json"
    first_line = head.lstrip().partition(b"\n")[0]
    return "jsonl with CR" if b"\r" in first_line and _ENDS_IN_CR.search(first_line) else "jsonl"


def _head(stored: OpenFile, two_lines: bool) -> bytes:
    """The first unpacked bytes: enough for any signature, and with `two_lines`, some of the second line."""

    def is_enough(head: bytes) -> bool:
        if len(head) < _SIGNATURE_BYTES:
            return False
        inner = head.strip()
        if inner.startswith(b"[") and len(head) < _ARRAY_HEAD:
            return False
        return not two_lines or b"\n" in inner or b"\r" in inner or len(head) >= _LONGEST_HEAD

    head = stored.data.peek()
    if is_enough(head):
        return head
    head = b""
    while not is_enough(head) and (more := stored.data.read(max(3 * len(head), 16 << 10))):
        head += more
    stored.rewind()
    return head


def needs_a_look(file: File) -> bool:
    """Whether work on a file cannot be planned without its first bytes.

    That is so if its name says plain JSON or nothing, since workers would share it by ranges of lines. A
    small object is not worth a request: it is never cut, and its format is found when it is opened.
    """
    if file.format not in ("jsonl", "json") or file.compression:
        return False
    return not (file.remote and file.size < SMALL_BYTES and format_suffix(file.name) in FORMATS)


def settled(file: File) -> File:
    """The file, with the format and compression that its first bytes show."""
    if not needs_a_look(file):
        return file
    with OpenFile(Span(file)) as stored:
        try:
            kind = format_of(stored)
        except Damaged:  # reading will say what it is
            kind = "foreign"
        return replace(file, kind=kind, found_compression=stored.compression)
