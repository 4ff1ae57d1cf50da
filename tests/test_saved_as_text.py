"""CSV, JSON arrays and text files, as people and programs save them."""

import codecs
import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from storing import delimited, read, read_bytes, store

from dsir import DsirError

CELLS = st.text("ab ,;\t|\"'\n\\é雨\x00\u2028", max_size=12)
ROWS = [{"id": "1", "text": 'a, "b"; c'}, {"id": "2", "text": "two\nlines é"}]
TABLE = 'id,text\n1,"a, ""b""; c"\n2,"two\nlines é"\n'


@pytest.fixture(autouse=True)
def tiny_reads(monkeypatch):
    monkeypatch.setattr("dsir.io.stream.BLOCK_BYTES", 7)
    monkeypatch.setattr("dsir.io.formats.converting._FIRST_READ", 1)
    monkeypatch.setattr("dsir.io.formats.csv._HEAD_LINES", 4)


@given(
    st.lists(CELLS, min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_what_pythons_csv_writes_is_read_back(tmp_path, texts, delimiter, ending, quoting, first):
    rows = [{"text": t, "id": str(k)} if first else {"id": str(k), "text": t} for k, t in enumerate(texts)]
    data = delimited(rows, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    assert read_bytes(tmp_path, "a.csv", data)[:2] == (texts, rows)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.rstrip(),
        "\n" + TABLE.replace("\n2", "\n  \n,\n2") + ",\n\n",
        TABLE.replace("id,text", "id , TEXT "),
        TABLE.replace("id,text", "id, text").replace(',"', ', "'),
        TABLE.replace("text", "text,").replace('"\n', '",\n'),
        "sep=;\n" + TABLE.replace("id,", "id;").replace(',"', ';"'),
        "Sales by row\n\n" + TABLE,
        "Exported,\nBy,\n" + TABLE,
        TABLE.replace("\n2", "\n\ufeffid,text\n2"),
        TABLE.replace("\n2", "\nID,Text\n2"),
        TABLE.replace("text", "text,"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert read_bytes(tmp_path, "a.csv", saved.encode())[1] == ROWS


@pytest.mark.parametrize(
    ("name", "saved", "rows"),
    [
        (
            "a.csv",
            'text\na, b; c\n""\n"d\ne"\ntext\n',
            [{"text": t} for t in ("a, b; c", "", "d\ne", "text")],
        ),
        ("a.csv", ",text,a,a\n0,x,1,2\n", [{"column_1": "0", "text": "x", "a": "1", "a_4": "2"}]),
        ("a.csv", "Text,text\nx,y\n", [{"Text": "x", "text": "y"}]),
        ("a.csv", "text,a,b\nx,1\n", [{"text": "x", "a": "1", "b": ""}]),
        ("a.tsv", 'id\ttext\n1\t"Go," I said\n2\t"open\n3\t5" tall\n', None),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tb\n', [{"id": "1", "text": '"open'}, {"id": "2", "text": "b"}]),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tb\n3\tshut"\n', None),
        ("a.tsv", 'id\ttext\n1\t"if a:\n\tb"\n', [{"id": "1", "text": "if a:\n\tb"}]),
        ("a.tsv", 'id\ttext\n1\t"a\nb\tc"\n', [{"id": "1", "text": "a\nb\tc"}]),
        ("a.tsv", '"id"\t"text"\n"x"\t"a\nb\tc"\n', [{"id": "x", "text": "a\nb\tc"}]),
        ("a.csv", '"row\nnumber",text\n1,a\n', [{"row\nnumber": "1", "text": "a"}]),
        ("a.csv", "text,,\na,,\nb,,c\n", [{"text": "a"}, {"text": "b", "column_2": "", "column_3": "c"}]),
        ("a.csv", "text,id\na,1,\nb,2,\n", [{"text": "a", "id": "1"}, {"text": "b", "id": "2"}]),
        ("a.csv", "", []),
        ("a.csv", "id,text\n", []),
    ],
)
def test_corners_of_tables(tmp_path, name, saved, rows):
    unquoted = list(csv.DictReader(saved.splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE))
    assert read_bytes(tmp_path, name, saved.encode())[1] == (unquoted if rows is None else rows)


@pytest.mark.parametrize(
    ("name", "saved", "phrase"),
    [
        ("a.csv", TABLE + "3,one, two\n", "line 5: this row has 3 cells, and the header has 2"),
        ("a.csv", "id,text,url\n1,broken\nline,u\n", "line 2: this row has 2 cells"),
        ("a.csv", "id,text,note\n1,Hello, world,\n", "line 2: this row has 4 cells"),
        ("a.csv", "id,text,note\n1,a,\n2,1,000,\n", "line 3: this row has 4 cells"),
        ("a.csv", "id,text\n1,a\ntext,id\nb,2\n", "line 3: the header comes again in another order"),
        ("a.csv", '"row\nnumber",body\n1,a\n', "The header has: row\nnumber, body"),
        ("a.csv", "text,a,b\nx,cut sho", "line 2: this row has 2 cells"),
        ("a.csv", TABLE[:-4], "line 3: not valid CSV"),
        ("a.csv", TABLE.encode("latin-1"), "line 4: not UTF-8 .byte 0xe9"),
        ("a.csv", TABLE.encode("utf-16"), "line 1: not UTF-8.*iconv"),
        ("a.csv", TABLE.encode("utf-16-le").replace(b"\xe9", b"e"), "line 1: .*save the file as UTF-8"),
        ("a.csv", "id;body;kind\n1;a;text\n", 'line 1: no column "text". The header has: id, body, kind'),
        ("a.csv", ",body,kind\n\n1,a,text\n2,b,image\n", 'no column "text"'),
        ("a.csv", "text,text\na,b\n", "more than once"),
        ("a.csv", "<!DOCTYPE html>\n<title>404</title>", "web page"),
        ("a.json", '[\n{"text": "a"},\n{"body": "b"}\n]', 'line 3: no field "text"'),
        (
            "a.json",
            '[{"text": "a"}\n {"text": "b"}]',
            "line 2: not valid JSON .Expecting ',' or ']' at column 2",
        ),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the file is damaged or cut short"),
        ("a.json", '[{"text": "a"},\n{"text": "b', "line 2: the file is damaged or cut short"),
        ("a.json", '[{"text": "a"}]\njunk', "line 2: not valid JSON .Extra data"),
        ("a.json", '[{"text": "a"},,]', "not valid JSON"),
        ("a.json", '[{"text": "a\nb"}]', "Invalid control character"),
        ("a.json", b'[\n{"text": "\xe9"}]', "line 2: not UTF-8"),
        ("a.json", '[{"text": "a"}]'.encode("utf-16-le"), "line 1: not valid JSON"),
        ("a.json", "[" * 100_000, "more than 500 deep"),
        ("a.json", '{\n"data": [{"text": "a"}]}', r"jq -c '.data\[\]'"),
        ("a.jsonl", '[{"text": "a"}]\n[{"text": "b"}]', "line 1: the record is an array"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "--text-field messages,"),
        ("a.jsonl", '{"text": [{"speaker": "a", "said": "b c"}]}', "--text-field text.said,"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl", '{"text": [{"type": "human", "said": "b c d e f"}]}', "--text-field text.said,"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.txt", b"one\ntwo \xe9", "line 2: not UTF-8 .byte 0xe9 at column 5"),
        ("a.txt", "one".encode("utf-16-be"), "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_is_named_with_its_line(tmp_path, name, saved, phrase):
    with pytest.raises(DsirError, match=f"(?s){name}, .*{phrase}"):
        read_bytes(tmp_path, name, saved if isinstance(saved, bytes) else saved.encode())


def test_a_bad_row_of_a_table_costs_no_other(tmp_path):
    data = b'id,text\n1,"open\n2,b\n3,"c"\n4,d,e\n5,"f\n\xe9"\n6,g\n7,"h\ni,j\nk",l\n'
    texts, _, skipped = read_bytes(tmp_path, "a.csv", data, on_error="skip")
    assert (texts, [entry["line"] for entry in skipped.listed]) == (["b", "c", "g"], [2, 5, 7, 9])


def test_two_spellings_of_one_column_are_refused(tmp_path):
    with pytest.raises(DsirError, match="name one column"):
        read_bytes(tmp_path, "a.csv", TABLE.encode(), "text", "Text")


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_json_lines_are_rows_under_the_name_of_a_text(tmp_path, name):
    assert read(store(tmp_path / name, ROWS))[1] == ROWS
    assert read_bytes(tmp_path, "b.txt", b'{"a": 1}\nis JSON')[0] == ['{"a": 1}\nis JSON']


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | CELLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CELLS, inner, max_size=3),
    max_leaves=5,
)


@given(
    st.lists(st.fixed_dictionaries({"other": VALUES, "text": CELLS}), max_size=4),
    st.sampled_from([None, 0, 2, "\t"]),
    st.booleans(),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([b"", codecs.BOM_UTF8]),
)
def test_an_array_gives_the_lines_that_its_records_would_be(tmp_path, records, indent, escaped, ending, bom):
    data = bom + json.dumps(records, indent=indent, ensure_ascii=escaped).replace("\n", ending).encode()
    assert read_bytes(tmp_path, "a.json", data)[:2] == ([record["text"] for record in records], records)


def test_pretty_printed_records_and_joined_arrays_are_read(tmp_path):
    data = json.dumps(ROWS[0], indent=1) + json.dumps(ROWS[1:]) + "\n\ufeff" + json.dumps(["bare"])
    assert read_bytes(tmp_path, "a.json", data.encode())[1] == [*ROWS, "bare"]


@pytest.mark.parametrize("saved", ["é\n\nb\n", "\ufeffé\r\n\r\nb\r\n", "é\r\rb\r"])
def test_a_text_file_is_one_document_whatever_its_line_ends(tmp_path, saved):
    record = {"path": str(tmp_path / "a.md"), "body": "é\n\nb\n"}
    assert read_bytes(tmp_path, "a.md", saved.encode(), "body")[:2] == (["é\n\nb\n"], [record])


def test_a_declared_separator_that_hides_the_text_column_gets_a_clear_error(tmp_path):
    with pytest.raises(DsirError, match=r'no column "text"\. The header has: id,text'):
        read_bytes(tmp_path, "a.csv", b"sep=;\nid,text\n1,the lessee\n")
