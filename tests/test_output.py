"""Parts: their size, order and format, and the tools that read them next."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import POOL, lines_in, records_in, run, snapshot, table_in, write
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, kendalltau
from storing import read, store

from dsir import UsageError
from dsir.io import schemas
from dsir.pipeline.layout import PartGroup
from dsir.pipeline.write import split_evenly

RECORDS = records_in(POOL)


@pytest.fixture
def select(tmp_path, model):
    return lambda out, pool=POOL, **options: (
        run(tmp_path / out, pool, model=model, **{"docs": 500} | options).out
    )


def test_parts_have_a_like_size_however_the_pool_issplit_evenly(tmp_path, tiny_parts, monkeypatch, select):
    wanted = lines_in(select("plain") / "data")
    monkeypatch.setattr("dsir.io.shards.SMALL_BYTES", 0)
    for k in range(0, len(RECORDS), 10):
        store(tmp_path / f"many/{k:04d}.jsonl.gz", RECORDS[k : k + 10])
    for name, pool in {"a": tmp_path / "many", "b": store(tmp_path / "one.jsonl.gz", RECORDS)}.items():
        out = select(name, pool)
        assert records_in(out / "data") == list(map(json.loads, wanted))
        for data, index in zip(*(sorted((out / kind).iterdir()) for kind in ("data", "index")), strict=True):
            assert 20_000 < data.stat().st_size < 60_000
            assert [row["bytes"] for row in table_in(index)] == [len(text.encode()) for text in read(data)[0]]


@given(
    st.lists(st.sampled_from([1, 2, 1000]), min_size=1, max_size=30), st.integers(1, 30), st.integers(1, 9)
)
def test_no_part_is_empty_however_uneven_the_rows(sizes, parts, step):
    group = PartGroup((), (None,) * min(parts, len(sizes)), len(sizes), sum(sizes))
    batches = [pa.record_batch({"size": sizes[k : k + step]}) for k in range(0, len(sizes), step)]
    numbers = [number for number, batch in split_evenly(group, batches) for _ in range(len(batch))]
    assert (len(numbers), sorted(numbers)) == (len(sizes), numbers)
    assert set(numbers) == set(range(len(group.parts)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_shuffle_mixes_the_same_rows_across_parts(tmp_path, tiny_units, tiny_parts, select, name):
    pool = store(tmp_path / name, RECORDS)
    out = select("shuffled", pool, shuffle=True)
    rows = [[row["row"] for row in table_in(part)] for part in sorted((out / "index").iterdir())]
    order = np.concatenate(rows)
    assert read(out / "data")[1] == [RECORDS[row] for row in order]
    assert sorted(order) == [row["row"] for row in table_in(select("plain", pool) / "index")]
    assert len(rows) > 5
    assert kendalltau(order, np.arange(len(order))).pvalue > 0.01
    assert (
        chi2_contingency([np.bincount(part > np.median(order), minlength=2) for part in rows]).pvalue > 0.01
    )
    assert not list(out.glob(".work/spills/*"))


def test_the_order_depends_on_the_seed_alone(tmp_path, tiny_parts, monkeypatch, select):
    options = {"shuffle": True, "top_k": True}
    first = select("first", workers=1, **options)
    monkeypatch.setattr("dsir.io.spills.MAX_GROUPS", 2)
    assert snapshot(select("again", workers=4, **options)) == snapshot(first)
    assert read(select("table", store(tmp_path / "a.arrow", RECORDS), **options))[1] == read(first)[1]
    other = lines_in(select("other", seed=1, **options) / "data")
    assert other != lines_in(first / "data")
    assert sorted(other) == sorted(lines_in(first / "data"))


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"chunk": 10_000}], ids=str)
def test_parquet_keeps_its_schema(tmp_path, tiny_units, select, options):
    texts = [record["text"] for record in RECORDS[:200]]
    columns = {
        "id": pa.array(range(200), pa.uint8()),
        "text": pa.array(texts, pa.large_string()),
        "kind": pa.array(["a", "b", None, "c"] * 50).dictionary_encode(),
        "time": pa.array([datetime.datetime(2024, 1, 2)] * 200, pa.timestamp("ns", "Asia/Tokyo")),
        "meta": [{"tags": ["x"], "price": Decimal("1.10"), "blob": b"\xff"}, None] * 100,
    }
    pool = store(tmp_path / "a.parquet", pa.table(columns, metadata={"origin": "test"}))
    found = pq.read_table(select("out", pool, docs=200, **options) / "data/part-00000.parquet")
    assert found.schema.equals(pq.read_schema(pool), check_metadata=True)
    assert found.sort_by("id").to_pylist() == table_in(pool)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_categories_that_differ_between_files_outgrow_their_codes(tmp_path, select, shuffle, ordered):
    rows = [{"text": record["text"], "site": f"{k:03d}"} for k, record in enumerate(RECORDS[:300])]
    schema = pa.schema({"text": pa.string(), "site": pa.dictionary(pa.int8(), pa.string(), ordered)})
    for k in range(0, 300, 100):
        store(tmp_path / f"in/{k}.parquet", pa.Table.from_pylist(rows[k : k + 100], schema))
    found = table_in(select("out", tmp_path / "in", docs=300, shuffle=shuffle, dedupe=False) / "data")
    assert sorted(found, key=lambda row: row["site"]) == rows


def test_tables_whose_schemas_differ_get_one_that_holds_them_all(tmp_path, select, caplog):
    store(tmp_path / "in/a.parquet", [{"text": "a", "id": 1, "n": None, "meta": {"x": 1}}])
    store(tmp_path / "in/b.parquet", [{"meta": {"y": "z"}, "text": "b", "id": "two", "n": 2, "url": "u"}])
    assert table_in(select("out", tmp_path / "in", docs=2) / "data") == [
        {"text": "a", "id": "1", "n": None, "meta": {"x": 1, "y": None}, "url": None},
        {"text": "b", "id": "two", "n": 2, "meta": {"x": None, "y": "z"}, "url": "u"},
    ]
    assert "written as strings, with JSON for the rest: id." in caplog.text


def test_json_becomes_parquet_with_no_value_changed(tmp_path, select):
    rows = [
        {"text": "a \ud800", "day": "2024-01-02", "hash": 2**63, "n": 2**60, "x": 1, "meta": {}},
        {"text": "b", "hash": 1, "n": 0.5, "x": 0.5, "tags": [{"k": True}], "meta": {}},
        "c",
    ]
    out = select("out", write(tmp_path / "a.jsonl", rows), docs=3, format="parquet", compress="zstd")
    assert pq.read_table(out / "data").to_pydict() == {
        "text": ["a \ufffd", "b", "c"],
        "day": ["2024-01-02", None, None],
        "hash": [str(2**63), "1", None],
        "n": [str(2**60), "0.5", None],
        "x": [1.0, 0.5, None],
        "meta": ["{}", "{}", None],
        "tags": [None, [{"k": True}], None],
    }
    assert pq.read_metadata(out / "data/part-00000.parquet").row_group(0).column(0).compression == "ZSTD"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("xy", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=6,
)


def holds(stored, value):
    if isinstance(stored, str) and not isinstance(value, str):
        return json.loads(stored) == value
    if isinstance(value, dict):
        return all(holds(stored[key], value.get(key)) for key in stored | value)
    if isinstance(value, list):
        return all(holds(ours, theirs) for ours, theirs in zip(stored, value, strict=True))
    return stored == value and isinstance(stored, bool) == isinstance(value, bool)


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_any_json_values_fit_one_parquet_column(tmp_path, values):
    rows, shape = [{"a": value} for value in values], {}
    for row in rows:
        shape = schemas.merge_shapes(shape, schemas.shape_of(row))
    pq.write_table(pa.table(schemas.table_of(rows, shape)), tmp_path / "a.parquet")
    assert holds(table_in(tmp_path / "a.parquet"), rows)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jsonl", {}),
        ("a.csv", {"compress": "gzip", "shuffle": True}),
        ("a.parquet", {"format": "jsonl", "compress": "zstd"}),
        ("a.parquet", {}),
        ("a.jsonl", {"format": "parquet"}),
    ],
    ids=str,
)
def test_datasets_and_datatrove_open_the_data(tmp_path, tiny_parts, select, name, options):
    from datasets import load_dataset

    readers = pytest.importorskip("datatrove.pipeline.readers")
    data = select("out", store(tmp_path / name, RECORDS), docs=150, **options) / "data"
    wanted = [RECORDS[row["row"]]["text"] for row in table_in(tmp_path / "out/index")]
    assert len(list(data.iterdir())) > 1
    assert list(load_dataset(str(data), split="train", cache_dir=str(tmp_path / "cache"))["text"]) == wanted
    reader = readers.ParquetReader if any(data.glob("*.parquet")) else readers.JsonlReader
    assert [document.text for document in reader(str(data))()] == wanted


def test_a_wrong_format_is_refused_before_any_work(select):
    with pytest.raises(UsageError, match="--format must be one of jsonl, parquet"):
        select("out", format="csv")
