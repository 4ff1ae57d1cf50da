"""Input and output: from paths to files, shards and batches of text, and from rows back to files.

This package knows nothing of n-grams. `FORMATS` lists the file formats that it reads. To add one, subclass
`formats.base.SimpleFormat` and give the class a line in that table.
"""

from typing import NamedTuple


class FormatSpec(NamedTuple):
    """What is known of a format before any file is opened."""

    suffixes: str  # in lower case, with spaces between them
    class_path: str  # "module:Class" of a `Format`, imported when the first such file is opened
    seeks: bool = False  # whether reading can begin mid-file, so that workers can share an uncompressed file
    table: bool = False  # whether rows come as Arrow columns, from a file that does its own compression


FORMATS = {
    "jsonl": FormatSpec(".jsonl .ndjson .jsonlines", "dsir.io.formats.jsonl:JsonLines", seeks=True),
    "json": FormatSpec(".json", "dsir.io.formats.json_array:JsonArray"),  # unless it proves to be JSON Lines
    "parquet": FormatSpec(".parquet .parq .pq", "dsir.io.formats.parquet:Parquet", seeks=True, table=True),
    "arrow": FormatSpec(".arrow .feather", "dsir.io.formats.arrow:Arrow", table=True),
    "wet": FormatSpec(".wet", "dsir.io.formats.wet:Wet"),
    "csv": FormatSpec(".csv", "dsir.io.formats.csv:Csv"),
    "tsv": FormatSpec(".tsv", "dsir.io.formats.csv:Csv"),
    "text": FormatSpec(".txt .text .md .markdown", "dsir.io.formats.text:PlainText"),
    # The rest have no suffix: a file's first bytes or its source decide.
    "jsonl with CR": FormatSpec("", "dsir.io.formats.jsonl:CarriageReturnLines"),
    "dataset": FormatSpec("", "dsir.io.formats.arrow:Arrow", table=True),  # read by a Hugging Face loader
    "in memory": FormatSpec("", "dsir.io.formats.arrow:InMemory", seeks=True, table=True),
    "foreign": FormatSpec("", "dsir.io.formats.base:Unreadable"),  # such as a zip archive
}
