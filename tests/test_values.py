"""Values that other tools store in their own way are read, and written, as what they mean."""

import datetime
import decimal
import json
import struct

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import records_in, run, table_in, write
from hypothesis import example, given, settings
from hypothesis import strategies as st
from storing import read, read_bytes, store, table_bytes

from dsir import DsirError

END_OF_TIME = datetime.datetime(9999, 12, 31, 23, 59, 59, 999_999)


def at_midnight(day):
    return datetime.datetime.combine(day, datetime.time())


def int96(table, with_arrow_schema=False):
    return table_bytes(
        table, "parquet", 2, use_deprecated_int96_timestamps=True, store_schema=with_arrow_schema
    )


@settings(max_examples=30)
@given(
    st.lists(
        st.none() | st.datetimes(datetime.datetime(1970, 1, 1)) | st.dates().map(at_midnight),
        min_size=1,
        max_size=5,
    ),
    st.booleans(),
)
@example([END_OF_TIME, datetime.datetime(1, 1, 1)], True)
def test_int96_times_keep_their_values_at_any_depth(tmp_path_factory, times, with_arrow_schema):
    rows = [{"text": "a", "at": at, "meta": {"n": 1, "seen": [at]}} for at in times]
    data = int96(pa.Table.from_pylist(rows), with_arrow_schema)
    records = read_bytes(tmp_path_factory.mktemp("times"), "a.parquet", data)[1]
    assert records == json.loads(json.dumps(rows, default=datetime.datetime.isoformat))


@pytest.mark.parametrize("nested", [False, True])
def test_int96_times_keep_their_nanoseconds(tmp_path, model, nested):
    times = pa.array([0, 0, 1_700_000_000_123_456_789], pa.timestamp("ns"))
    table = pa.table(
        {"text": ["a", "b", "c"], "at": pa.ListArray.from_arrays([0, 1, 2, 3], times) if nested else times}
    )
    out = run(tmp_path / "out", write(tmp_path / "a.parquet", int96(table)), model=model, docs=3).out
    assert table_in(out / "data") == table.to_pylist()


@pytest.mark.parametrize(
    "as_written", [(86_399 * 10**9, 2_440_587), (-(10**9), 2_440_588)], ids=["Spark", "old Arrow"]
)
def test_int96_times_before_1970_are_read_as_each_writer_means_them(tmp_path, as_written):
    def stored(*others):
        """With the nanoseconds and the Julian day of its first time replaced."""
        table = pa.table({"text": ["a"] * (1 + len(others)), "at": [datetime.datetime(1970, 1, 2), *others]})
        data = table_bytes(table, "parquet", use_deprecated_int96_timestamps=True, compression="none")
        return data.replace(struct.pack("<qi", 0, 2_440_589), struct.pack("<qi", *as_written))

    assert read_bytes(tmp_path, "a.parquet", stored())[1][0]["at"] == "1969-12-31T23:59:59"
    if as_written[0] < 0:
        with pytest.raises(DsirError, match="times before 1970 are malformed"):
            read_bytes(tmp_path, "a.parquet", stored(END_OF_TIME))
    else:
        assert read_bytes(tmp_path, "a.parquet", stored(END_OF_TIME))[1][0]["at"] == "1969-12-31T23:59:59"


def test_files_with_near_and_far_times_share_one_output(tmp_path, model):
    rows = [{"text": "a", "at": datetime.datetime(2024, 1, 1)}, {"text": "b", "at": END_OF_TIME}]
    for k, row in enumerate(rows):
        write(tmp_path / f"pool/{k}.parquet", int96(pa.Table.from_pylist([row])))
    assert table_in(run(tmp_path / "out", tmp_path / "pool", model=model, docs=2).out / "data") == rows


SHAPES = {
    "text": lambda text: {"text": text},
    "doc.body": lambda text: {"doc": {"body": text, "n": 1}},
    "parts": lambda text: {"parts": [text, text]},
    "messages": lambda text: {"messages": [{"role": "user", "content": text}]},
}


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize("first", ["café", "café".encode()], ids=["one file", "every file"])
@pytest.mark.parametrize("field", SHAPES)
def test_text_stored_as_bytes_is_written_as_strings(tmp_path, model, field, first, format):
    row_of = SHAPES[field]
    store(tmp_path / "pool/0.parquet", [row_of(first)])
    store(tmp_path / "pool/1.parquet", [row_of("雨".encode())])
    out = run(tmp_path / "out", tmp_path / "pool", model=model, docs=2, text_field=field, format=format).out
    assert (table_in if format == "parquet" else records_in)(out / "data") == [row_of("café"), row_of("雨")]


def test_other_columns_are_merged_without_changing_a_value(tmp_path, model):
    exact = decimal.Decimal("0.12345678901234567890123")
    store(tmp_path / "pool/0.parquet", [{"text": "a", "meta": {"site": "x"}, "raw": b"\xff", "price": exact}])
    store(tmp_path / "pool/1.parquet", [{"text": "b", "meta": {"site": b"y"}, "raw": b"\0", "price": 0.5}])
    result = run(tmp_path / "out", tmp_path / "pool", model=model, docs=2, domain_field="meta.site")
    rows = table_in(result.out / "data")
    assert [(row["meta"]["site"], row["raw"]) for row in rows] == [("x", b"\xff"), ("y", b"\0")]
    assert str(exact) in rows[0]["price"]
    assert {domain["name"] for domain in result.report["domains"]} == {"x", "y"}


@pytest.mark.parametrize("field", ["messages", "messages.content"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"celsius": 21, "sky": "é"}, '{"celsius": 21, "sky": "é"}'),
        ([{"celsius": 21}], '[{"celsius": 21}]'),
        ([{"type": "hotel", "name": "Ritz"}], '[{"type": "hotel", "name": "Ritz"}]'),
        ([{"type": "text", "text": "warm"}, {"image": "AAAA"}], "warm"),
        (21.5, "21.5"),
        (True, "true"),
        ({"type": "text", "text": "warm"}, "warm"),
        ([{"type": "tool_result", "content": {"celsius": 21}}], '{"celsius": 21}'),
    ],
)
def test_a_tools_result_is_the_json_that_a_model_sees(tmp_path, field, content, words):
    chat = [{"role": "user", "content": "Weather?"}, {"role": "tool", "content": content}]
    assert read(write(tmp_path / "a.jsonl", [{"messages": chat}]), field)[0] == [f"Weather?\n\n{words}"]
    assert read(store(tmp_path / "a.parquet", [{"messages": chat[1:]}]), field)[0] == [words]


def test_a_tools_data_is_not_taken_for_parts_of_a_message(tmp_path):
    content = [{"name": "heat", "value": "high"}]
    for name in ("a.jsonl", "a.parquet"):
        path = store(tmp_path / name, [{"messages": [{"role": "tool", "content": content}]}])
        assert read(path, "messages")[0] == [json.dumps(content)]


def test_bytes_that_are_no_text_in_a_column_of_strings_do_not_stop_the_run(tmp_path, model):
    store(tmp_path / "pool/0.parquet", [{"text": "a", "site": "x"}])
    store(tmp_path / "pool/1.parquet", [{"text": "b", "site": b"y"}, {"text": "c", "site": b"\xff"}])
    rows = table_in(run(tmp_path / "out", tmp_path / "pool", model=model, docs=3).out / "data")
    assert [row["site"] for row in rows] == ["x", "y", "/w=="]


def test_nan_is_a_missing_value(tmp_path, model):
    nan = float("nan")
    rows = [{"text": "a", "title": "t", "n": 0.5}, {"text": nan}, {"text": ["b", nan], "title": nan, "n": 1}]
    assert read(write(tmp_path / "pool/0.jsonl", rows))[0] == ["a", "", "b"]
    pq.write_table(pa.table({"text": [nan, nan]}), tmp_path / "pool/1.parquet")
    pd.DataFrame({"text": [nan]}).to_parquet(tmp_path / "pool/2.parquet")
    result = run(tmp_path / "out", tmp_path / "pool", model=model, docs=5, format="parquet")
    assert result.manifest["filtered"]["empty"] == 4
    assert [row["title"] for row in table_in(result.out / "data")] == ["t", None]
