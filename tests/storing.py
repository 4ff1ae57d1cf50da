"""Records in each format, written by the usual library for it; and read back by dsir."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from xopen import xopen

from dsir.io import paths, shards
from dsir.io.reading import read_blocks
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords


def delimited(records, **dialect):
    file = io.StringIO(newline="")
    writer = csv.DictWriter(file, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue().encode()


def table_bytes(table, kind, rows=50, **options):
    file = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, file, row_group_size=rows, **options)
    else:
        with (pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file)(file, table.schema) as writer:
            writer.write_table(table, rows)
    return file.getvalue()


def store(path, records):
    """Write records in the format that the name says. A folder is given as `folder/*.txt`."""
    kinds = path.name.lower().split(".")
    path.parent.mkdir(parents=True, exist_ok=True)
    if kinds[0] == "*":
        for k, record in enumerate(records):
            path.with_stem(f"{k:05d}").write_bytes(record["text"].encode())
        return path.parent
    if kinds[-1] in ("parquet", "arrow", "feather"):
        data = table_bytes(
            records if isinstance(records, pa.Table) else pa.Table.from_pylist(records), kinds[-1]
        )
    elif {"csv", "tsv"} & set(kinds):
        separator = ";" if "semicolons" in kinds else ","
        data = delimited(records, delimiter="\t" if "tsv" in kinds else separator)
    elif {"array", "pretty"} & set(kinds):
        data = json.dumps(records, indent=2 if "pretty" in kinds else None, ensure_ascii=False).encode()
    else:
        data = "".join(json.dumps(record) + "\n" for record in records).encode()
    with xopen(path, "wb", threads=0, format={"zstd": "zst", "gz": "gz"}.get(kinds[-1])) as file:
        file.write(data)
    return path


def read(path, *fields, on_error="fail"):
    """Return the texts at `path`, the records as JSON has them, and what was skipped."""
    reader = Reader(fields or ("text",), on_error)
    texts = []
    records = []
    skipped = SkippedRecords()
    for shard in shards.plan_shards(paths.find([str(path)])[0]):
        for span, blocks in read_blocks(shard, reader, lambda _: None, None):
            for rows in blocks:
                texts += [rows.batch[k] for k in range(len(rows.batch))]
                lines = rows.records(rows.row_offsets.argsort()).lines()
                records += [json.loads(lines[k]) for k in range(len(lines))]
                skipped.note(span.file, rows)
    return texts, records, skipped


def read_bytes(folder, name, data, *fields, **options):
    Path(folder, name).write_bytes(data)
    return read(Path(folder, name), *fields, **options)
