"""The kernels for CSV and JSON arrays, held to Python's `csv` and `json`."""

import csv
import gzip
import io
import json
from unittest.mock import patch

import numpy as np
import orjson
import pytest
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import delimited, read_bytes

from dsir import DsirError
from dsir.io.files import File
from dsir.io.formats import open_span
from dsir.io.formats.converting import InputBuffer
from dsir.io.formats.csv_kernel import _MAY_FOLD_TO_ASCII
from dsir.io.records import Reader
from dsir.io.shards import Span

PIECES = [*'a1,;|"\\ \t\n\r\0\x1f\x85\xa0\u3000é雨😀', "\r\n", "\ufeff", "id", "TEXT", "x" * 61]
CELLS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | CELLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CELLS, inner, max_size=3),
    max_leaves=4,
)
RECORDS = st.lists(st.fixed_dictionaries({"other": VALUES, "text": CELLS}), min_size=1, max_size=5)
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
BLOCK_BYTES = st.sampled_from([1, 50, 1 << 20])
JUNK = st.sampled_from([piece.encode() for piece in [*PIECES, *"{}[]:", ""]] + [b"\xff", b"\xe2\x80"])
SURPLUS = st.sampled_from([0, 0, 0, -1, 1, 2])  # of a row's cells
EDITS = st.lists(st.tuples(st.integers(0, 400), st.integers(0, 1), JUNK), max_size=2)


@pytest.fixture(autouse=True)
def kernels_for_every_row(monkeypatch):
    monkeypatch.setattr("dsir.io.formats.converting._WORTH_A_CALL", 0)
    monkeypatch.setattr("dsir.io.formats.converting._FIRST_READ", 1)
    monkeypatch.setattr("dsir.io.formats.csv._HEAD_LINES", 1)


def blocks_of(path, block_bytes=1 << 20):
    """All that a pass learns from a file's blocks."""
    with (
        patch("dsir.io.stream.BLOCK_BYTES", block_bytes),
        open_span(Span(File.at(str(path))), Reader(on_error="skip")) as cursor,
    ):
        return [
            {
                "lines": bytes(rows.records(np.arange(len(rows.batch))).lines().joined),
                "places": [rows.where(row) for row in range(len(rows.batch))],
                "offsets": [*rows.row_offsets, rows.stop, rows.lines],
                "skipped": rows.skipped_records,
            }
            for rows in cursor.rows()
        ]


def assert_as_without_kernels(path, block_bytes=1 << 20):
    found = blocks_of(path, block_bytes)
    with patch.object(InputBuffer, "convert", lambda *_: iter(())):
        assert found == blocks_of(path, block_bytes)


def edited(data, edits):
    for place, removed, added in edits:
        at = place % (len(data) + 1)
        data = data[:at] + added + data[at + removed :]
    return data


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t|"), LINE_ENDS, BLOCK_BYTES)
def test_rows_become_the_json_of_what_pythons_csv_reads(tmp_path, cells, separator, ending, block_bytes):
    rows = [{"id": k, "text": text, "note": note} for k, (text, note) in enumerate(cells)]
    data = delimited(rows, delimiter=separator, lineterminator=ending, quoting=csv.QUOTE_NONNUMERIC)
    lines = (line.removeprefix("\ufeff") for line in io.StringIO(data.decode(), newline=None))
    records = (row | {"note": row["note"].strip()} for row in csv.DictReader(lines, delimiter=separator))
    blocks = blocks_of(write(tmp_path / "a.csv", data), block_bytes)
    assert b"".join(block["lines"] for block in blocks) == b"".join(orjson.dumps(r) + b"\n" for r in records)


@settings(max_examples=150)
@given(
    st.sampled_from(["text", "id,text", "Text,id,a", "id, text", "id,text,", "a,a_3,a,text"]),
    st.lists(st.tuples(st.lists(CELLS, min_size=4, max_size=4), SURPLUS), max_size=5),
    st.sampled_from(",\t"),
    LINE_ENDS,
    EDITS,
    BLOCK_BYTES,
)
def test_a_table_with_mistakes_reads_as_without_the_kernel(
    tmp_path, header, rows, separator, ending, edits, block_bytes
):
    file = io.StringIO(newline="")
    writer = csv.writer(file, delimiter=separator, lineterminator=ending)
    width = header.count(",") + 1
    writer.writerows([*cells[:width], "", ""][: width + surplus] for cells, surplus in rows)
    data = (header.replace(",", separator) + ending).encode() + edited(file.getvalue().encode(), edits)
    assert_as_without_kernels(write(tmp_path / "a.tsv", data), block_bytes)


@pytest.mark.parametrize(
    "rows",
    [
        " ID ,Text\n",
        "text,id\n",
        "\u3000,\xa0\n",
        "\n\r\r\n",
        '1,"a\n\ufeffb"\n',
        "\ufeff1,a\n",
        '1,"a"b\n',
        "1,a,\n",
        '1\t"open\n2\tshut"\n',
        "1," + "".join(chr(byte) for byte in range(128) if chr(byte) not in ",\r\n") + "\n",
    ],
)
def test_unusual_rows_read_as_without_the_kernel(tmp_path, rows):
    table = "id,text\n0,a\n{}9,z\n9,z\n"
    if rows.startswith("1\t"):
        table = table.replace(",", "\t")
    assert_as_without_kernels(write(tmp_path / "a.csv", table.format(rows).encode()))


@pytest.mark.parametrize("rows", ["a,1,,\nb,2\nc,3,,\n", "a,1,\nb,2,,\nc,3,,\n", "a, 1,,\nb\nc,3,,,\n"])
def test_surplus_cells_are_judged_by_the_rows_before_them(tmp_path, rows):
    assert_as_without_kernels(write(tmp_path / "a.csv", f"text,id,note\n{rows}z,9,\n".encode()))


def test_a_header_is_known_again_in_any_letters_that_fold_to_its_own():
    for letter in map(chr, range(0x80, 0x20000)):
        if letter.casefold()[0].isascii():
            assert letter.encode()[0] in _MAY_FOLD_TO_ASCII


def test_every_space_that_python_knows_is_trimmed(tmp_path):
    spaces = "".join(filter(str.isspace, map(chr, range(0x110000))))
    rows = [{"id": f"{spaces}1{spaces}", "text": "a"}] * 2
    assert read_bytes(tmp_path, "a.csv", delimited(rows))[1] == [{"id": "1", "text": "a"}] * 2


@given(RECORDS, st.sampled_from([None, 0, 2, "\t"]), st.booleans(), LINE_ENDS, BLOCK_BYTES)
def test_items_become_the_lines_that_pythons_json_writes(
    tmp_path, records, indent, escaped, ending, block_bytes
):
    data = json.dumps(records, indent=indent, ensure_ascii=escaped).replace("\n", ending).encode()
    blocks = blocks_of(write(tmp_path / "a.json", data), block_bytes)
    expected = "".join(json.dumps(record, ensure_ascii=escaped) + "\n" for record in records)
    assert b"".join(block["lines"] for block in blocks).decode() == expected


@given(RECORDS, st.sampled_from([None, 1]), st.booleans(), EDITS)
def test_json_with_mistakes_reads_as_without_the_kernel(
    tmp_path, monkeypatch, records, indent, is_array, edits
):
    monkeypatch.setattr("dsir.io.formats.converting._FIRST_READ", 1 << 16)  # an error quotes what was read
    text = "".join(json.dumps(value, indent=indent) for value in ([records] if is_array else records))
    assert_as_without_kernels(write(tmp_path / "a.json", b"[]" + edited(text.encode(), edits)))


@pytest.mark.parametrize("value", ["1\n2", "tr\nue", "-\r1", '"a\nb"', "[1}", "[1,\n]", '"\\\n"'])
def test_joining_a_records_lines_mends_no_mistake(tmp_path, value):
    data = f'[{{"text": "a"}}, {{"text": "b", "n": {value}}}, {{"text": "c"}}, {{"text": "d"}}]'.encode()
    texts, _, skipped = read_bytes(tmp_path, "a.json", data, on_error="skip")
    assert texts == ["a"]
    assert len(skipped.listed) == 1


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_an_errors_column_counts_characters(tmp_path, monkeypatch, name):
    monkeypatch.setattr("dsir.io.stream.BLOCK_BYTES", 7)
    text = "[\n" + '{"text": "雨é"}, ' * 20 + '{"text": "雨" é}]'
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads(text)
    data = write(tmp_path / name, text.encode()).read_bytes()
    with pytest.raises(DsirError, match=f'line 2: .* at column {caught.value.colno}, in .*"雨" é'):
        read_bytes(tmp_path, name, data)


ROWS = [{"id": str(k), "text": f'row {k}, "é"\n' * (k % 40)} for k in range(200)]
FILES = {"a.csv": delimited(ROWS), "a.json": json.dumps(ROWS, indent=1).encode()}


@pytest.mark.parametrize("name", FILES)
def test_python_reads_hardly_any_row_of_an_ordinary_file(tmp_path, monkeypatch, name):
    convert = InputBuffer.convert
    rows = []

    def counted(*arguments):
        for numbers, lines in convert(*arguments):
            rows.append(len(lines))
            yield numbers, lines

    monkeypatch.setattr(InputBuffer, "convert", counted)
    assert read_bytes(tmp_path, name, FILES[name])[1] == ROWS
    assert sum(rows) == len(ROWS) - 1


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("limit", "value"), [("_OUTPUT_BYTES", 500), ("_OUTPUT_ROWS", 3), ("_WORTH_A_CALL", 2000)]
)
def test_the_kernels_limits_change_no_result(tmp_path, monkeypatch, name, limit, value):
    monkeypatch.setattr(f"dsir.io.formats.converting.{limit}", value)
    assert_as_without_kernels(write(tmp_path / name, FILES[name]), 300)


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_reads_as_without_the_kernel(tmp_path, name):
    packed = gzip.compress(FILES[name])
    path = tmp_path / f"{name}.gz"
    for size in range(100, len(packed), len(packed) // 7):
        path.write_bytes(packed[:size])
        assert_as_without_kernels(path, 3000)
