"""A Delta table gives its live rows, and tables of other formats are refused by name."""

import datetime
import json
import os
import struct
import sys
import uuid
import zlib

import pyarrow as pa
import pytest
from helpers import POOL, mix, records_in, run, table_in, write
from storing import read, store

import dsir
from dsir import DsirError

RECORDS = [{"id": k, "text": record["text"]} for k, record in enumerate(records_in(POOL)[::10])]


@pytest.fixture
def deltalake():
    return pytest.importorskip("deltalake")


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def test_a_delta_table_gives_the_rows_that_its_library_reads(tmp_path, deltalake, model, caplog):
    path = tmp_path / "lake/t [1]"
    day = datetime.date(2024, 1, 2)
    rows = [row | {"lang": ["e n/%41", "007", None][row["id"] % 3], "day": day} for row in RECORDS]
    deltalake.write_deltalake(tmp_path / "t", pa.Table.from_pylist(rows), partition_by=["lang", "day"])
    table = deltalake.DeltaTable(tmp_path / "t")
    table.delete("id < 20")
    table.create_checkpoint()
    table.update(new_values={"text": "replaced"}, predicate="id = 50")
    wanted = by_id(table.to_pyarrow_table().to_pylist())
    assert len(wanted) == len(RECORDS) - 20
    path.parent.mkdir()
    (tmp_path / "t").rename(path)
    store(path / "lang=007/day=2024-01-02/uncommitted.parquet", RECORDS)
    for k, name in enumerate([path, path.parent, path / "**/*.parquet", path / "lang=*"]):
        assert (
            by_id(table_in(run(tmp_path / f"out{k}", name, model=model, fraction=1).out / "data")) == wanted
        )
    assert len(read(f"hf:{path}")[0]) == len(wanted)
    assert {row["id"] for row in read(path / "lang=007")[1]} == set(range(22, len(RECORDS), 3))
    assert len(read(path / "lang=007/day=2024-01-02/uncommitted.parquet")[0]) == len(RECORDS)
    assert "uncommitted.parquet is no longer in its Delta table" in caplog.text


def delete_by_vector(path, rows):
    """Commit a deletion vector for the table's one file, as the Delta protocol lays it out."""
    log = sorted((path / "_delta_log").glob("*.json"))
    add = [action["add"] for file in log for action in records_in_log(file) if "add" in action][-1]
    # A 64-bit Roaring bitmap of one array container.
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + struct.pack("<IIHHI", 12346, 1, 0, len(rows) - 1, 16)
    bitmap += struct.pack(f"<{len(rows)}H", *rows)
    file = path / f"deletion_vector_{uuid.UUID(int=len(log))}.bin"
    file.write_bytes(b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)))
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1, "sizeInBytes": len(bitmap)}
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    actions = [
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": add["path"], "dataChange": True, "deletionVector": add.get("deletionVector")}},
        {"add": add | {"deletionVector": vector | {"cardinality": len(rows)}}},
    ]
    write(path / f"_delta_log/{len(log):020d}.json", actions)


def records_in_log(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_rows_that_a_deletion_vector_lists_stay_deleted(tmp_path, deltalake, model, tiny_units):
    path = tmp_path / "t"
    small_groups = deltalake.WriterProperties(max_row_group_size=37)
    deltalake.write_deltalake(path, pa.Table.from_pylist(RECORDS), writer_properties=small_groups)
    for deleted in ([0, 7, 8], [0, 7, 8, *range(30, 80), len(RECORDS) - 1]):
        delete_by_vector(path, deleted)
        out = run(tmp_path / "out", path, model=model, fraction=1, overwrite=True).out
        assert table_in(out / "data") == [row for row in RECORDS if row["id"] not in deleted]
    other = write(tmp_path / "other.jsonl", [{"id": -1, "text": row["text"]} for row in RECORDS])
    weights = (
        mix(tmp_path / "mix", None, domain={"a": path, "b": other}, steps=1, repeats=1).out / "weights.json"
    )
    blended = read(dsir.blend(weights=weights, tokens="99K", out=tmp_path / "blend", quiet=True).out)[1]
    assert {row["id"] for row in blended} == {-1, *range(len(RECORDS))} - set(deleted)


def test_a_delta_table_that_cannot_be_read_rightly_is_refused(tmp_path, deltalake, monkeypatch):
    deltalake.write_deltalake(tmp_path, pa.Table.from_pylist(RECORDS))
    log = tmp_path / f"_delta_log/{0:020d}.json"
    actions = records_in_log(log)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deltalake", None)
        with pytest.raises(DsirError, match=r"is a Delta table.*pip install '.\[delta\]'"):
            read(tmp_path)
    unknown = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": ["new"],
        "writerFeatures": ["new"],
    }
    write(log, [{"protocol": unknown} if "protocol" in action else action for action in actions])
    with pytest.raises(DsirError, match="is a Delta table whose log could not be read"):
        read(tmp_path)
    write(log, actions)
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(FileNotFoundError):
        read(tmp_path)


def test_a_delta_table_with_column_mapping_is_refused(tmp_path, deltalake):
    mapped = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path, pa.Table.from_pylist(RECORDS), configuration=mapped)
    with pytest.raises(DsirError, match="with column mapping"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["..", ".", "data", "data/day=1", "**/*.parquet", "data/*/*"])
@pytest.mark.parametrize(
    ("format", "marker"),
    [
        ("Iceberg", "metadata/00001-5e1f6c2a-77aa.metadata.json"),
        ("Iceberg", "metadata/v2.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_other_tables_are_refused_by_name(tmp_path, format, marker, name):
    write(tmp_path / "t" / marker, b"{}")
    file = store(tmp_path / "t/data/day=1/0.parquet", RECORDS)
    with pytest.raises(DsirError, match=f"is a table of {format}"):
        read(tmp_path / "t" / name)
    assert len(read(file)[0]) == len(RECORDS)


def test_a_folder_named_metadata_makes_no_table(tmp_path):
    store(tmp_path / "data/0.parquet", RECORDS)
    store(tmp_path / "metadata/README.md", [])
    assert len(read(tmp_path)[0]) == len(RECORDS)


def test_a_pool_is_read_below_a_folder_that_may_not_be_listed(tmp_path, monkeypatch):
    def refusing(folder, listdir=os.listdir):
        if os.fspath(folder) == str(tmp_path):
            raise PermissionError(folder)
        return listdir(folder)

    files = [store(tmp_path / name, RECORDS) for name in ("data/0.parquet", "1.parquet")]
    monkeypatch.setattr(os, "listdir", refusing)
    assert read(files[0].parent)[1] == read(files[1])[1] == RECORDS
