"""Reading fields other than the text, as numbers and as strings, in every format."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.io.formats import open_span
from dsir.io.json_lines import LineRecords
from dsir.io.records import Reader, as_label, find_field
from dsir.io.rows import RowBlock
from dsir.io.shards import Span
from dsir.io.sources import Source
from dsir.io.values import number_of

FORMATS = ["jsonl", "json", "csv", "parquet", "arrow", "memory"]


def saved(rows: list[dict] | pa.Table, format: str, folder: Path):
    """Return a pool of these rows in a format: its path, or a table."""
    path = folder / f"pool.{format}"
    folder.mkdir(parents=True, exist_ok=True)
    if format == "jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    elif format == "json":
        path.write_text(json.dumps(rows, indent=1, default=str))
    elif format == "csv":
        flat = pa.Table.from_struct_array(pa.array(rows)).flatten()
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, flat.column_names)
            writer.writeheader()
            writer.writerows(flat.to_pylist())
    else:
        table = rows if isinstance(rows, pa.Table) else pa.Table.from_struct_array(pa.array(rows))
        if format == "memory":
            return table
        if format == "arrow":
            feather.write_feather(table, path)
        else:
            pq.write_table(table, path, row_group_size=3)
    return path


def blocks_of(pool, keep=(), reader=Reader()) -> list[RowBlock]:  # noqa: B008
    blocks = []
    for file in Source.find(pool, reader).files:
        with open_span(Span(file), reader, keep=keep) as cursor:
            blocks += cursor.rows()
    return blocks


def numbers(pool, field):
    return np.concatenate([block.numbers(field, "--flag") for block in blocks_of(pool, [field])])


def strings(pool, field):
    batches = [block.strings(field) for block in blocks_of(pool, [field])]
    return [batch[row] for batch in batches for row in range(len(batch))]


ROWS = [
    {"text": "a", "n": 3, "meta": {"score": 0.25, "good": True}, "spelt": " 1e3", "name": "é"},
    {"text": "b", "n": None, "meta": {"score": float("nan"), "good": False}, "spelt": "", "name": None},
    {"text": "c", "meta": None, "spelt": "-.5", "name": 'a"b'},
    {"text": "d", "n": -7, "meta": {"score": 1e-7}, "spelt": "NaN", "name": "x"},
]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_numbers_and_strings(tmp_path, format):
    pool = saved(ROWS, format, tmp_path / "year=2024")
    nan = np.nan
    np.testing.assert_array_equal(numbers(pool, "n"), [3, nan, nan, -7])
    np.testing.assert_array_equal(numbers(pool, "meta.score"), [0.25, nan, nan, 1e-7])
    np.testing.assert_array_equal(numbers(pool, "meta.good"), [1, 0, nan, nan])
    np.testing.assert_array_equal(numbers(pool, "spelt"), [1000, nan, -0.5, nan])
    np.testing.assert_array_equal(numbers(pool, "absent"), [nan] * 4)
    assert strings(pool, "n") == ["3", "", "", "-7"]
    assert strings(pool, "name") == ["é", "", 'a"b', "x"]
    if format != "memory":
        np.testing.assert_array_equal(numbers(tmp_path, "year"), [2024] * 4)
        assert strings(tmp_path, "year") == ["2024"] * 4


@pytest.mark.parametrize(
    "value", ['"high"', '"1,5"', "[1]", '{"a": 1}', "Infinity", "1e999", '"inf"', '"1_0"']
)
def test_a_value_that_is_no_finite_number_is_an_error_at_its_line(tmp_path, value):
    path = tmp_path / "a.jsonl"
    path.write_text(f'{{"text": "a", "n": 1}}\n\n{{"text": "b", "n": {value}}}\n')
    (block,) = blocks_of(path)
    with pytest.raises(DsirError, match=r'a.jsonl, line 3: the field "n" is .*\n.*--flag'):
        block.numbers("n", "--flag")
    assert block.numbers("n", "--flag", np.array([0])).tolist() == [1]


@pytest.mark.parametrize("format", FORMATS)
def test_the_error_for_a_misspelt_field_suggests_the_nearest(tmp_path, format):
    block = blocks_of(saved(ROWS, format, tmp_path), ["scor"])[0]
    message = str(block.no_such_field("scor", "--flag"))
    assert "text, n, meta.score, meta.good, spelt, name" in message
    assert 'Did you mean "meta.score"?' in message


KEYS = st.sampled_from(["a", "b", "a.b", "é", 'a"', ""])
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a1\\"{]:,\n\ud800😀', max_size=70)
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.tuples(KEYS, VALUES), max_size=4), max_size=4), st.sampled_from(["", " \t"]))
def test_the_kernel_finds_what_pythons_parser_finds(records, space):
    lines = []
    for members in records:  # whose keys may repeat
        written = (f"{json.dumps(key)}{space}:{space}{json.dumps(value)}" for key, value in members)
        lines.append(space.join(["", "{", f"{space},{space}".join(written), "}", "\n"]))
    fields = LineRecords(Batch.of(lines), Reader())
    for field in ["a", "a.b", "é", 'a"', "b.a.b"]:
        found = [find_field(json.loads(line), field) for line in lines]
        values = fields.values(field)
        labels = fields.labels(field)
        assert values.absent.tolist() == [not keys for keys, _ in found]
        assert [labels[row] for row in range(len(lines))] == [as_label(value) for _, value in found]
        np.testing.assert_array_equal(values.numbers(), [number_of(value) for _, value in found])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text('a\\",:né\ud800', max_size=80), min_size=1, max_size=2), st.booleans())
def test_a_field_after_the_text_is_found_whatever_the_text_has(tmp_path_factory, texts, in_list):
    members = [f'"text": {json.dumps([text] if in_list else text)}' for text in texts]  # the last counts
    path = tmp_path_factory.getbasetemp() / "after.jsonl"
    path.write_text("{" + ', "n": 1, '.join(members) + ', "m": {"text": "", "n": 3}, "n": 2}\n')
    assert numbers(path, "n").tolist() == [2]
    assert numbers(path, "m.n").tolist() == [3]
