"""How --exclude reads rows whose fields nobody named."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import records_in, run, write, write_texts

from dsir.errors import DsirError
from dsir.io.reading import read_blocks
from dsir.io.records import BETWEEN_STRINGS, Reader
from dsir.io.shards import plan_shards
from dsir.io.sources import Source
from dsir.pipeline.config import FilterConfig
from dsir.runtime.config import record_of

READER = Reader().or_all_strings()
QUESTION = "Which organ, in a mammal, filters waste out of the blood?"
OTHER = 'Why is the sky "blue"; and when\nis it red?'


def fields_in(given, reader=READER):
    """The fields of each row of an input."""
    source = Source.find(given, reader, which_splits="all")
    rows = []
    for shard in plan_shards(source.files, split=False):
        for _, blocks in read_blocks(shard, reader, lambda _: None):
            for block in blocks:
                rows += [block.batch[row].split(BETWEEN_STRINGS) for row in range(len(block.batch))]
    return rows


def as_csv(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue().encode()


def stored_as(kind, folder, records):
    if kind == "jsonl":
        return write(folder / "a.jsonl.gz", records)
    if kind == "json":
        return write(folder / "a.json", json.dumps(records, indent=2).encode())
    table = pa.Table.from_pylist(records)
    if kind == "parquet":
        pq.write_table(table, folder / "a.parquet")
    elif kind == "arrow":
        with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
            writer.write_table(table)
    else:
        return table
    return folder / f"a.{kind}"


def filters_of(exclude, exclude_field=None, targets=()):
    options = {"exclude": exclude, "exclude_field": exclude_field, "filter_options": {}}
    options |= {"dedupe": False, "decontaminate": True}
    return FilterConfig.from_options(options, Reader(), targets=targets)


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "arrow", "table"])
@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (
            [{"text": text, "question": QUESTION, "n": 1} for text in (OTHER, None, "", " \n")],
            [[OTHER], [QUESTION], [QUESTION], [QUESTION]],
        ),
        (
            [
                {
                    "id": "MC_41",
                    "q": {"stem": QUESTION},
                    "choices": {"text": ["H2O", "a b"], "label": ["A", "B"]},
                }
            ],
            [[QUESTION, "H2O\n\na b"]],
        ),
        (
            [{"chat": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "kidney"}]}],
            [[QUESTION, "kidney"]],
        ),
        (
            [
                {
                    "url": "https://a.org/b",
                    "ids": ["a1", "b2"],
                    "blank": " ",
                    "n": "42",
                    "th": "ไต-1",
                    "w": "no",
                }
            ],
            [["42", "ไต-1", "no"]],
        ),
        ([{"text": 3, "parts": [{"q": QUESTION}, {"q": OTHER}]}], [[QUESTION, OTHER]]),
        ([{"level": 3}, {"level": 4}], [[""], [""]]),
    ],
)
def test_a_row_gives_its_text_or_else_its_strings(tmp_path, kind, records, expected):
    assert fields_in(stored_as(kind, tmp_path, records)) == expected


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_several_text_fields_are_joined_where_they_have_text(tmp_path, kind):
    records = [{"a": "one", "b": "two", "c": "three"}, {"a": None, "b": "", "c": QUESTION}]
    reader = Reader(("a", "b")).or_all_strings()
    assert fields_in(stored_as(kind, tmp_path, records), reader) == [["one\ntwo"], [QUESTION]]


def test_lines_may_differ_in_shape_but_must_be_json(tmp_path):
    deep = json.loads("[" * 490 + '"far down"' + "]" * 490)
    path = write(
        tmp_path / "a.jsonl", [{"q": "half \ud800"}, "id-7", [QUESTION, 1, OTHER], None, {"a": deep}]
    )
    assert fields_in(path) == [["half \ufffd"], ["id-7"], [QUESTION, OTHER], [""], ["far down"]]
    write(path, b'{"q": "a b"}\n{"q": \n{"q": "c d"}\n')
    with pytest.raises(DsirError, match="line 2: not valid JSON"):
        fields_in(path)
    assert fields_in(path, Reader(on_error="skip").or_all_strings()) == [["a b"], ["c d"]]


def test_images_and_times_are_no_strings_but_a_garbled_text_is_an_error():
    far_future = pa.array([2**60], pa.timestamp("us"))
    table = pa.table({"image": [b"\x89PNG\xff"], "q": [QUESTION.encode()], "at": far_future})
    assert fields_in(table) == [[QUESTION]]
    with pytest.raises(DsirError, match="row 2: not UTF-8"):
        fields_in(pa.table({"text": [b"fine", b"caf\xe9"]}))


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("head", [[], [["id", "Question", "Right answer"]], [["Quiz"], [], ["", "q", "a"]]])
@pytest.mark.parametrize("repeats", [1, 15])
def test_a_csv_file_needs_no_header(tmp_path, separator, head, repeats):
    rows = [["q-1", QUESTION, "kidney"], ["q-2", OTHER, "at dusk"]] * repeats
    path = write(tmp_path / "a.csv", as_csv(head + rows, separator))
    assert fields_in(path) == [row[1:] for row in rows]


def test_a_csv_file_may_have_one_column_or_a_text_column_with_gaps(tmp_path):
    path = write(tmp_path / "a.csv", f"question\n{QUESTION}\nWhy not?\nWho else?\n".encode())
    assert fields_in(path) == [[QUESTION], ["Why not?"], ["Who else?"]]
    write(path, as_csv([["q", "Text"], [QUESTION, OTHER], [QUESTION, ""]]))
    assert fields_in(path) == [[OTHER], [QUESTION]]


def test_a_text_file_is_one_document_unless_it_holds_json_objects(tmp_path):
    lines = f'"{QUESTION}"\n"Why not?"\n'
    assert fields_in(write(tmp_path / "a.txt", lines.encode())) == [[lines]]
    assert fields_in(write(tmp_path / "b.txt", [{"q": QUESTION}, {"q": OTHER}])) == [[QUESTION], [OTHER]]


def test_a_folder_gives_every_benchmark_and_split_but_no_side_file(tmp_path):
    write(tmp_path / "a/train.jsonl", [{"text": "from train"}])
    write(tmp_path / "a/test.jsonl", [{"question": "from test"}])
    write(tmp_path / "b.csv", b"problem,level\nfrom csv,1.5\n")
    write(tmp_path / "c.txt", b"from txt")
    write(tmp_path / "metamath.json", b'[{"query": "from json"}]')
    pq.write_table(pa.table({"goal": ["from parquet"]}), tmp_path / "validation-00000-of-00001.parquet")
    for name in ("dataset_info.json", "stats.json", "README.md", "SOURCES.md", "LICENSE.txt", "docs/a.txt"):
        write(tmp_path / name, b'{"description": "a side file"}')
    names = ["test", "train", "csv", "txt", "json", "parquet"]
    assert fields_in(tmp_path) == [[f"from {name}"] for name in names]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_dataset_gives_the_strings_of_every_split(tmp_path, suffix):
    pytest.importorskip("datasets")
    for split in ("train", "test"):
        content = [{"q": f"from {split}"}] if suffix == "jsonl" else f"q\nfrom {split}\n".encode()
        write(tmp_path / f"{split}.{suffix}", content)
    assert fields_in(f"hf:{tmp_path}") == [["from train"], ["from test"]]


def test_only_a_reader_of_all_strings_has_a_new_identity(tmp_path):
    assert Reader().identity == ["text", "fail"] != READER.identity
    path = write_texts(tmp_path / "a.jsonl", [QUESTION])
    assert record_of(filters_of(path)) != record_of(filters_of(path, "text"))


def test_a_named_field_is_required_and_a_targets_fields_are_kept(tmp_path):
    target = write(tmp_path / "a.jsonl", [{"q": QUESTION, "note": "not wanted"}])
    write(tmp_path / "b.jsonl", [{"problem": OTHER}])
    (source,) = filters_of(tmp_path, targets=[Source.find(target, Reader(("q",)))]).exclude
    assert fields_in(tmp_path, source.reader) == [[QUESTION], [OTHER]]
    (source,) = filters_of(tmp_path, "q").exclude
    with pytest.raises(DsirError, match='no field "q"'):
        fields_in(tmp_path, source.reader)


def test_benchmarks_with_different_fields_are_excluded_together(tmp_path):
    texts = [" ".join(f"{topic}{k}" for k in range(60)) for topic in "abc"]
    write(tmp_path / "evals/a.jsonl", [{"question": texts[0]}])
    write(tmp_path / "evals/b.csv", as_csv([["problem", "level"], [texts[2], 3]]))
    pool = write_texts(tmp_path / "pool.jsonl", texts)
    result = run(tmp_path / "out", pool, fraction=1, min_tokens=0, exclude=tmp_path / "evals")
    assert [record["id"] for record in records_in(result.out / "data")] == [1]
