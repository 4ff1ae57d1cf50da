"""Parquet and Arrow, held to the same rows as JSON Lines."""

import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import read, read_bytes, store, table_bytes

from dsir import DsirError
from dsir.io.files import File
from dsir.io.formats import open_span
from dsir.io.json_lines import LineRecords
from dsir.io.records import Reader
from dsir.io.shards import Span
from dsir.io.tables import TableRecords

TEXT = st.none() | st.text(max_size=8)


def lists(items):
    return st.none() | st.lists(items, max_size=3)


PARTS = lists(st.fixed_dictionaries({"type": st.just("text"), "text": TEXT}))
COLUMNS = {
    "strings": ("a", TEXT),
    "nested": ("a.b", st.fixed_dictionaries({"n": st.integers(0, 9), "b": TEXT})),
    "paragraphs": ("a", lists(TEXT)),
    "sections": ("a", lists(lists(TEXT))),
    "messages": ("a", lists(st.fixed_dictionaries({"role": TEXT, "content": TEXT, "value": TEXT}))),
    "parts": ("a", lists(st.fixed_dictionaries({"content": PARTS}))),
    "through a list": ("a.b", st.lists(st.fixed_dictionaries({"b": TEXT}), max_size=3)),
}


@pytest.mark.parametrize("column", COLUMNS)
@settings(max_examples=40)
@given(data=st.data())
def test_arrows_kernels_give_the_text_that_json_does(tmp_path, monkeypatch, column, data):
    monkeypatch.setattr(
        TableRecords, "_text_at", lambda *_: pytest.fail("a Python object was made for a row")
    )
    field, values = COLUMNS[column]
    rows = data.draw(st.lists(st.fixed_dictionaries({"a": values, "c": TEXT}), min_size=2, max_size=6))
    table = TableRecords(pa.RecordBatch.from_pylist(rows).slice(1), Reader((field, "c")), "a")
    texts, bad = table.texts()
    wanted = read(store(tmp_path / "a.jsonl", rows[1:]), field, "c")[0]
    assert ([texts[k] for k in range(len(texts))], bad) == (wanted, [])


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array(["é", None, "b\n\nc"], pa.large_string()),
        pa.array(["é", None, "b\n\nc"], pa.string_view()),
        pa.array(["é", None, "b\n\nc"], pa.binary()),
        pa.array(["é", None, "b\n\nc"]).dictionary_encode(),
        pa.array([["é"], None, ["b", "c"]], pa.large_list(pa.string_view())),
        pa.array(['"é"', None, '[{"content": "b"}, "c"]'], pa.json_()),
    ],
    ids=lambda column: str(column.type),
)
def test_text_may_have_any_string_type(tmp_path, kind, column):
    texts, records, _ = read_bytes(tmp_path, f"a.{kind}", table_bytes(pa.table({"text": column}), kind, 2))
    assert texts == read(store(tmp_path / "a.jsonl", records))[0] == ["é", "", "b\n\nc"]


@pytest.mark.parametrize("values", [["a", None], [7, None], [True, False], [1.5, None], [["a"], []]])
def test_a_label_is_the_same_as_in_json(values):
    table = TableRecords(pa.RecordBatch.from_pylist([{"m": {"d": value}} for value in values]), Reader(), "a")
    for field in ("m.d", "m.missing", "missing"):
        from_table = table.labels(field)
        from_json = LineRecords(table.lines(), Reader()).labels(field)
        assert [from_table[0], from_table[1]] == [from_json[0], from_json[1]]
    assert table.labels("m.d")[0] == (values[0] if values[0] == "a" else json.dumps(values[0]))


def test_values_that_json_lacks_are_spelled_out(tmp_path):
    columns = {
        "text": ["a"],
        "time": pa.array([1_700_000_000_000_000_001], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2024, 1, 2)],
        "price": [Decimal("1.10")],
        "blob": [b"\xff\x00"],
        "map": pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())),
        "nan": [float("nan")],
    }
    assert list(read(store(tmp_path / "a.parquet", pa.table(columns)))[1][0].values()) == [
        *("a", "2023-11-14T22:13:20.000000001+00:00", "2024-01-02", "1.10", "/wA=", {"1": 2}, None)
    ]


@pytest.mark.parametrize(
    ("columns", "phrase", "kept"),
    [
        ({"id": [1, 2], "body": ["a", "b"]}, r'row 1: no field "text".*id, body.\nUse --text-field body', 0),
        ({"text": [None, 5]}, 'row 2: the field "text" is a number', 1),
        ({"text": pa.array([b"a", b"\xe9"]).view(pa.string())}, "row 2: not UTF-8", 1),
        ({"text": [b"a", b"\xe9"]}, "row 2: not UTF-8", 1),
    ],
)
def test_a_bad_row_is_named_or_counted(tmp_path, columns, phrase, kept):
    path = store(tmp_path / "a.parquet", pa.table(columns))
    with pytest.raises(DsirError, match=f"a.parquet, {phrase}"):
        read(path)
    texts, _, skipped = read(path, on_error="skip")
    assert (len(texts), skipped.count) == (kept, 2 - kept)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_progress_counts_a_block_before_it_is_handed_on(tmp_path, kind):
    """A forecast divides by it, having timed perhaps one block."""
    path = store(tmp_path / f"a.{kind}", [{"text": f"{k}" * 1000} for k in range(10)])
    ticks = []
    with open_span(Span(File.at(str(path))), Reader(), ticks.append) as format:
        assert len(next(format.rows()).batch) == 10
        assert sum(ticks) == pytest.approx(path.stat().st_size, rel=0.05)


def test_rows_that_a_dictionary_holds_still_come_in_small_blocks(tmp_path, tiny_units, monkeypatch):
    sizes = []
    real = TableRecords.texts
    monkeypatch.setattr(TableRecords, "texts", lambda self: sizes.append(len(self)) or real(self))
    data = table_bytes(pa.table({"text": ["a" * 1000] * 500}), "parquet", 500)
    assert len(read_bytes(tmp_path, "a.parquet", data)[0]) == 500
    assert max(sizes) == 36  # four blocks of 9,000 bytes, since the rows are long
