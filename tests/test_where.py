"""--where: how conditions are written, which rows meet them in each format, and what is left unread."""

import json
import operator
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_fields import FORMATS, blocks_of, saved

from dsir.errors import DsirError, UsageError
from dsir.io import condition_check
from dsir.io.columns import FieldValues
from dsir.io.condition_check import check_conditions
from dsir.io.conditions import ORDERS, Condition
from dsir.io.formats import open_span
from dsir.io.formats.parquet import Parquet
from dsir.io.matching import outcome, outcomes
from dsir.io.reading import JoinedRows
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Span
from dsir.io.sources import Source
from dsir.runtime.config import cache_key

BIG = 2**60
OPERATORS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}
OPERATORS[">="] = operator.ge


def matched(pool, *where, on_error="fail"):
    """Return the numbers of the rows that meet the conditions."""
    rows = JoinedRows.of(blocks_of(pool, reader=Reader(on_error=on_error).with_where(where)))
    assert (rows.matches == (rows.batch.sizes > 0)).all()
    return np.flatnonzero(rows.matches).tolist()


def check(pool, *where, on_error="fail"):
    check_conditions(Source.find(pool, Reader(on_error=on_error).with_where(where)))


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ('lang = "en"', ["lang=en", " lang == 'en' ", 'lang= "en"', "`lang` = “en”"]),
        ('lang != "no"', ["lang!=no", "lang <> no"]),
        ('lang in ["en", "de"]', ["lang in en,de", "lang IN (en, de)", "lang in['en','de',]"]),
        ('a.b not in ["x,y", "3", null]', ["a.b not  in ('x,y', 3, NULL)"]),
        ("score >= -1e-3", ["score>=-1e-3", 'score >= "-1e-3"']),
        ("ok = true", ["ok=True"]),
        ("x != null", ["x is not null", 'x != ""']),
        (
            '"page title" = "It\'s in and out"',
            ["page title = It's in and out", "'page title'='It''s in and out'"],
        ),
        ("date < 2024-01-31 12:00", ["date<'2024-01-31 12:00'"]),
        ('url ~ "\\bx=(a|b)\\.com$"', ["url~\\bx=(a|b)\\.com$", "url =~ '\\bx=(a|b)\\.com$'"]),
        ('url = "http://a.b/?q=1"', ["url=http://a.b/?q=1"]),
    ],
)
def test_every_spelling_of_a_condition_has_one_canonical_form(canonical, spellings):
    conditions = set(map(Condition.parse, [canonical, *spellings]))
    assert list(map(str, conditions)) == [canonical]


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("lang", "FIELD OP VALUE"),
        ("= en", "FIELD OP VALUE"),
        ("lang like en", "FIELD OP VALUE"),
        ("year => 3", "=> is no operator"),
        ("lang =", "must follow"),
        ("lang != en,de", "Use in"),
        ("lang not in en de", "commas"),
        ("lang in (en, de", "not closed"),
        ("lang in []", "empty"),
        ("lang = 'en", "quotes"),
        ("lang != en and year > 3", "Repeat --where"),
        ("1 < year < 3", "Repeat --where"),
        ("url ~ *.edu", "regular expression"),
        ("year > null", "no order"),
        ("date > 2024-13-01", "2024-01-31"),
        ("date > 01/02/2024", "2024-01-31"),
        (3, "must be a string"),
    ],
)
def test_a_malformed_condition_is_a_usage_error(expression, advice):
    with pytest.raises(UsageError, match=re.escape(advice)):
        Reader().with_where(expression)


def test_conditions_are_part_of_a_readers_identity_and_not_of_the_targets():
    reader = Reader().with_where(["a = 1", "b=2"])
    assert Reader().with_where(None).identity == Reader().with_where([]).identity == ["text", "fail"]
    assert cache_key(reader) == cache_key(Reader().with_where(["b = 2", "a=1"]))
    assert len({cache_key(reader), cache_key(Reader()), cache_key(Reader().with_where("a = 1"))}) == 3
    assert reader.on(None, "--target-field").where == ()


COLUMNS = {
    "text": list("abcdef"),
    "lang": ["en", "de", None, "nan", "", "en"],
    "year": [2019, 2020, 2021, None, 999, 2024],
    "id": [BIG, BIG + 1, BIG + 2, 5, None, -BIG - 1],
    "score": [0.1, 0.7, float("nan"), 2.0, None, -1.5],
    "ok": [True, False, None, True, False, True],
    "day": [date(2024, 1, day) for day in range(1, 6)] + [None],
    "time": [datetime(2024, 1, 1, 22, tzinfo=UTC) + timedelta(hours=hours) for hours in range(6)],
    "tags": [["a", "b"], ["b"], [], None, ["c", "it's"], ["a"]],
    "meta": [{"host": "a.edu"}, {"host": "b.com"}, None, {"host": None}, {"host": "é.edu"}, {"host": "1"}],
}
EXPECTED = {
    "lang = en": [0, 5],
    "lang != en": [1, 3],
    "lang = null": [2, 4],
    "lang in de,null": [1, 2, 4],
    "lang not in (de, nan)": [0, 5],
    "lang < en": [1],
    "year >= 2020": [1, 2, 5],
    "year < '1000'": [4],
    "year = '2020'": [1],
    "year in 2019.0,2024": [0, 5],
    "year != null": [0, 1, 2, 4, 5],
    f"id = {BIG + 1}": [1],
    f"id > {BIG}": [1, 2],
    f"id < {-BIG}": [5],
    f"id < {10**400}": [0, 1, 2, 3, 5],
    "score = 0.1": [0],
    "score = '0.1'": [0],
    "score >= 0.7": [1, 3],
    "score != 2": [0, 1, 5],
    "ok = true": [0, 3, 5],
    "ok != true": [1, 4],
    "ok = 0": [1, 4],
    "day >= 2024-01-04": [3, 4],
    "day = '2024-01-02 00:00'": [1],
    "time < 2024-01-02": [0, 1],
    "time >= 2024-01-02T03:00+02:00": [3, 4, 5],
    "time ~ ^2024-01-01": [0, 1],
    "tags = a": [0, 5],
    "tags in (b, it's)": [0, 1, 4],
    "tags != b": [2, 4, 5],
    "tags = null": [3],
    r"meta.host ~ ^\w\.edu$": [0, 4],
    "meta.host !~ edu": [1, 5],
    "meta.host = null": [2, 3],
    "absent != x": [],
}


@pytest.mark.parametrize("format", [*FORMATS, "narrow"])
def test_the_same_rows_match_in_every_format(tmp_path, format):
    table = pa.table(COLUMNS)
    if format == "narrow":
        kinds = {
            "lang": pa.dictionary(pa.int8(), pa.string()),
            "score": pa.float32(),
            "year": pa.decimal128(22, 2),
            "time": pa.timestamp("ns", "Asia/Tokyo"),
        }
        columns = {name: table[name].cast(kinds.get(name, table[name].type)) for name in COLUMNS}
        pool = saved(pa.table(columns), "parquet", tmp_path)
    else:
        pool = saved(table.to_pylist(), format, tmp_path)
    assert {where: matched(pool, where) for where in EXPECTED} == EXPECTED
    assert matched(pool, "lang = en", "year > 2020") == [5]
    check(pool, *list(EXPECTED)[:-1])


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_misspelt_field_or_a_wrong_type_is_found_before_any_work(tmp_path, format, on_error):
    pool = saved(pa.table(COLUMNS).to_pylist(), format, tmp_path)
    wrong_types = [
        "year > abc",
        "year != abc",
        "day < 3",
        "day > soon",
        "year = true",
        "ok = yes",
        "tags > 1",
    ]
    for where in [*wrong_types, "year > 2024-01-01", "year in 2020,abc", "lang < 3"]:
        with pytest.raises(DsirError, match=r"(line|row) \d+: the field .* cannot compare.\n\w+"):
            check(pool, where, on_error=on_error)
    for where, nearest in {"lnag != en": "lang", "meta.hots = null": "meta.host"}.items():
        with pytest.raises(DsirError, match=f'No row has .*\nDid you mean "{nearest}"'):
            check(pool, "year > 1", where, on_error=on_error)


def test_a_field_of_one_late_row_is_not_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(condition_check, "_FILES_TRIED_FIRST", 1)
    saved([{"text": "a"}], "parquet", tmp_path / "a")
    saved([{"text": "b"}] * 9 + [{"text": "c", "rare": 1}], "jsonl", tmp_path / "b")
    check(tmp_path, "rare = 1")
    assert matched(tmp_path, "rare = 1") == [10]


def test_a_row_of_the_wrong_type_is_a_bad_record_unless_another_condition_excludes_it(tmp_path):
    path = tmp_path / "a.jsonl"
    rows = [{"text": str(k), "year": year, "k": k} for k, year in enumerate([1, "n/a", 5, 2])]
    path.write_text("\n\n".join(map(json.dumps, rows)))
    with pytest.raises(DsirError, match=r'a.jsonl, line 3: the field "year" is "n/a".*\n.*--on-error skip'):
        matched(path, "year > 1")
    assert matched(path, "year > 1", "k != 1") == [2, 3]
    reader = Reader(on_error="skip").with_where("year > 1")
    (block,) = blocks_of(path, reader=reader)
    skipped = SkippedRecords()
    skipped.note(Source.find(path, reader).files[0], block)
    assert [entry["line"] for entry in skipped.listed] == [3]
    assert [block.batch[row] for row in range(3)] == ["", "2", "3"]
    np.testing.assert_array_equal(block.numbers("k", ""), [np.nan, 2, 3])
    assert json.loads(block.records(np.array([1])).lines()[0]) == rows[2]
    assert block.where(1).endswith("line 5")


@pytest.fixture
def groups_read(monkeypatch):
    numbers = []
    read = Parquet._read

    def noting(self, group):
        numbers.append(group.number)
        return read(self, group)

    monkeypatch.setattr(Parquet, "_read", noting)
    return numbers


@pytest.mark.parametrize(
    "where",
    [
        "n in 3,5",
        "m.s = s4",
        "x = 0.4",
        "day = 2024-04-02",
        "iso = 2024-04-02",
        "time = 2024-04-02",
        "gap = null",
    ],
)
def test_parquet_reads_only_the_row_groups_that_may_match(tmp_path, groups_read, where):
    days = [date(2024, k, 2) for k in range(1, 10)]
    columns = {
        "text": list("abcdefghi"),
        "n": range(9),
        "m": [{"s": f"s{k}"} for k in range(9)],
        "x": np.arange(9, dtype=np.float32) / 10,
        "day": days,
        "iso": list(map(str, days)),
        "time": pa.array(days).cast(pa.timestamp("ms")),
        "gap": [1, 1, 1, 1, None, 1, 1, 1, 1],
    }
    pool = saved(pa.table(columns), "parquet", tmp_path)
    assert matched(pool, where) == matched(pa.table(columns), where) != []
    assert groups_read == [1]


def test_rows_that_were_not_read_keep_their_offsets_and_can_still_be_fetched(tmp_path, groups_read):
    for lang in ("de", "en"):
        saved([{"text": f"{lang}{k}", "k": k} for k in range(4)], "parquet", tmp_path / f"lang={lang}")
    reader = Reader().with_where("lang = en")
    file = Source.find(tmp_path, reader).files[0]
    groups_read.clear()
    blocks = blocks_of(tmp_path, ["k"], reader)
    assert groups_read == [0, 1]
    rows = JoinedRows.of(blocks)
    assert rows.matches.tolist() == [False] * 4 + [True] * 4
    assert rows.row_offsets.tolist() == JoinedRows.of(blocks_of(tmp_path)).row_offsets.tolist()
    assert blocks[0].records(np.array([2, 0])).texts()[0][0] == "de2"
    assert blocks[0].records(np.arange(0)).batch.schema == blocks[-1].records(np.arange(0)).batch.schema
    with open_span(Span(file), reader, keep=None) as cursor:
        ((_, records),) = cursor.fetch(rows.row_offsets[1:2], rows.sizes[1:2])
    assert json.loads(records.lines()[0]) == {"text": "de1", "k": 1, "lang": "de"}


def test_a_rows_own_field_comes_before_its_partitions(tmp_path):
    saved(
        [{"text": "a", "lang": "de"}, {"text": "b"}, {"text": "c", "lang": None}],
        "jsonl",
        tmp_path / "lang=en",
    )
    assert matched(tmp_path, "lang = en") == [1]


TIMES = st.datetimes(datetime(1969, 12, 30), datetime(1970, 1, 3))
TYPED_VALUES = [
    (pa.int64(), st.integers(-2, 2) | st.integers(BIG, BIG + 2)),
    (pa.uint64(), st.integers(0, 1) | st.integers(2**64 - 2, 2**64 - 1)),
    (pa.float64(), st.sampled_from([0.0, -0.0, 0.1, 1e300, float("nan")])),
    (pa.decimal128(9, 2), st.integers(-20, 20).map(lambda number: Decimal(number) / 10)),
    (pa.string(), st.text("abé", max_size=2) | st.just("b" * 5000)),
    (pa.timestamp("us"), TIMES),
    (pa.date32(), TIMES.map(datetime.date)),
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_statistics_never_change_which_rows_match(tmp_path_factory, data):
    kind, strategy = data.draw(st.sampled_from(TYPED_VALUES))
    values = data.draw(st.lists(st.none() | strategy, min_size=1, max_size=8))
    operand = data.draw(strategy.filter(lambda value: value == value and value != ""))
    name = data.draw(st.sampled_from(list(OPERATORS)))
    path = tmp_path_factory.getbasetemp() / "statistics.parquet"
    pq.write_table(
        pa.table({"text": ["a"] * len(values), "v": pa.array(values, kind)}), path, row_group_size=2
    )
    present = [row for row, value in enumerate(values) if value not in (None, "") and value == value]
    assert matched(path, f"v {name} {operand}") == [k for k in present if OPERATORS[name](values[k], operand)]
    assert matched(path, "v != null") == present
    assert len(matched(path, "v = null")) == len(values) - len(present)


SPELLINGS = [
    "",
    "1",
    "+1",
    "1.",
    ".5",
    " 1",
    "1e400",
    "0x1",
    "1_0",
    "nan(1)",
    "-Infinity",
    "nan",
    "inf",
    "True",
    "a",
    "é",
    str(BIG + 1),
    "2024-01-01",
]
SPELLINGS += [
    "2024-01-01T00:00Z",
    "2024-01-01 01:00+01:00",
    "2024-01-01T05",
    "2024-02-30",
    "2024-01-01 00:00 UTC",
]


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.lists(st.none() | st.sampled_from(SPELLINGS), max_size=3),
    st.sampled_from([*OPERATORS, "~", "!~"]),
    st.sampled_from(["1", "0.5", str(BIG), "b", "2024-01-01", "'2024-01-01'", "'1'", "null"]),
)
def test_arrow_decides_as_the_plain_code_does(strings, name, operand):
    assume(name not in ORDERS or operand != "null")
    condition = Condition.parse(f"v {name} {operand}")
    values = FieldValues.of_array(pa.array(strings, pa.string()))
    assert outcomes(condition, values).tolist() == [outcome(condition, value) for value in strings]
    lists = [["cut off"], strings, None, [], strings[:1]]
    values = FieldValues.of_array(pa.array(lists)[1:])
    assert outcomes(condition, values).tolist() == [outcome(condition, value) for value in lists[1:]]


@pytest.mark.parametrize("format", ["jsonl", "csv", "memory"])
def test_the_matching_rows_keep_their_text_and_every_row_its_record(tmp_path, format):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abé"), size)) for size in rng.choice([1, 5, 63, 64, 200], 100)]
    keep = rng.random(100) < 0.9
    pool = saved(
        [{"text": text, "keep": bool(flag)} for text, flag in zip(texts, keep, strict=True)], format, tmp_path
    )
    (block,) = blocks_of(pool, reader=Reader().with_where("keep = true"))
    assert [block.batch[row] for row in range(100)] == np.where(keep, texts, "").tolist()
    whole = block.records(np.arange(100)).texts()[0]
    assert [whole[row] for row in range(100)] == texts
