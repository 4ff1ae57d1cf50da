"""However the same rows are stored, the same ones are selected."""

import io
import json
import os
import resource
import sys
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    ASTRONOMY,
    CONTRACTS,
    POOL,
    SMALL_JUDGE,
    cli,
    mix,
    records_in,
    run,
    table_in,
    texts_in,
    write,
)
from storing import read, store

import dsir
from dsir import DsirError
from dsir.io import paths, shards
from dsir.io.reading import read_blocks
from dsir.io.records import Reader
from dsir.io.sample_plan import plan_sample
from dsir.io.sources import Source

RECORDS = [{"id": r["id"], "text": r["text"], "domain": r["meta"]["domain"]} for r in records_in(POOL)[::3]]
FILE_NAMES = [
    "a.JSONL.GZ",
    "a.ndjson.bz2",
    "a.jsonl.xz",
    "a.json",
    "a.array.json",
    "a.pretty.JSON.gz",
    "a.Parquet",
    "a.arrow",
    "a.feather",
    "a.csv",
    "a.semicolons.CSV",
    "a.tsv.zst",
    "*.txt",
    "*.md",
]


def chat(text, role, content_key):
    return [{role: "user", content_key: part} for part in text.split("\n\n")]


# The names of the shards, the text's field, a row from its text, and what lies beside them.
LAYOUTS = {
    "Pile": ("{:02d}.jsonl.zst", "text", lambda t: {"text": t.split("\n\n"), "meta": {}}, ["SHA256SUMS.txt"]),
    "bare strings": ("{:02d}.jsonl.zst", "text", lambda t: t, []),
    "SlimPajama": ("train/chunk{}/example_train_0.jsonl.zst", "text", lambda t: {"text": t}, ["README.md"]),
    "RedPajama 1": (
        "en_head_{:04d}.json.gz.dedup.classifier.jsonl.zst",
        "text",
        lambda t: {"text": t} | ({"meta": {f"k{len(t)}": 1}} if len(t) % 2 else {"pred_label": "x"}),
        ["urls.txt"],
    ),
    "RedPajama 2": (
        "2023-06/{:04d}/en_head.json.gz",
        "raw_content",
        lambda t: {"raw_content": t},
        ["2023-06/0000/en_head.signals.json.gz", "2023-06/0000/en_head.minhash.parquet"],
    ),
    "Dolma": ("documents/cc-{:04d}.json.gz", "text", lambda t: {"text": t}, ["attributes/x/cc-0000.json.gz"]),
    "FineWeb": ("data/CC-MAIN-2024-1{}/000_00000.parquet", "text", lambda t: {"text": t}, [".gitattributes"]),
    "DCLM": ("shard_{}/shard_00000000_processed.jsonl.zstd", "text", lambda t: {"text": t}, ["stats.csv"]),
    "Stack": (
        "data/l{}/train.parquet",
        "content",
        lambda t: {"content": t},
        ["data/_SUCCESS", "counts.json"],
    ),
    "nested": ("{}.parquet", "doc.body", lambda t: {"doc": {"body": t, "n": 1}}, []),
    "messages": ("{}.parquet", "messages", lambda t: {"messages": chat(t, "role", "content")}, []),
    "ShareGPT": (
        "{}.pretty.json",
        "conversations",
        lambda t: {"conversations": chat(t, "from", "value")},
        [],
    ),
}


def selection_in(out):
    """Return the parts of a selection that do not depend on how the rows are stored."""
    index = pq.read_table(out / "index", columns=["log_weight", "tokens", "bytes"]).to_pylist()
    return index, json.loads((out / "report.json").read_text())["kl_reduction"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    with (  # as the fixtures of conftest.py do for each test
        patch("dsir.reporting.kl.KL_FEATURES", SMALL_JUDGE),
        patch("dsir.reporting.top_ngrams.NAMING_BYTES", 5_000),
        patch("dsir.scorers.contrast._POOL_PASSAGES", 600),
    ):
        return run(folder / "out", store(folder / "a.jsonl", RECORDS), docs=60, domain_field="domain")


@pytest.mark.parametrize("name", FILE_NAMES)
def test_every_format_gives_the_same_selection(tmp_path, tiny_units, plain, name):
    result = run(tmp_path / "out", store(tmp_path / "in" / name, RECORDS), docs=60, domain_field="domain")
    assert selection_in(result.out) == selection_in(plain.out)
    texts, records, _ = read(result.out / "data")
    assert texts == texts_in(plain.out / "data")
    if name[0] != "*":
        assert records == records_in(plain.out / "data")
        assert result.report["domains"] == plain.report["domains"]
        assert [RECORDS[row["row"]] for row in table_in(result.out / "index")] == records


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_selection(tmp_path, plain, caplog, layout):
    pattern, field, row_of, others = LAYOUTS[layout]
    for k, (start, stop) in enumerate(pairwise([0, 100, 101, 300, None])):
        store(tmp_path / "in" / pattern.format(k), [row_of(record["text"]) for record in RECORDS[start:stop]])
    for other in others:
        store(tmp_path / "in" / other, [{"id": 1}])
    out = run(tmp_path / "out", tmp_path / "in", docs=60, text_field=field, target_field="text").out
    assert selection_in(out) == selection_in(plain.out)
    assert read(out / "data", field)[0] == texts_in(plain.out / "data")
    assert all(other.partition("/x/")[0] in caplog.text for other in others)


@pytest.mark.parametrize("name", ["t.pretty.json", "t.parquet", "t.csv", "*.md"])
def test_a_target_may_be_in_any_format(tmp_path, plain, name):
    target = store(tmp_path / "t" / name, records_in(CONTRACTS))
    out = run(tmp_path / "out", plain.out.parent / "a.jsonl", target=target, docs=60).out
    assert selection_in(out) == selection_in(plain.out)


@pytest.mark.parametrize("name", ["t.jsonl", "t.pretty.json.gz"])
def test_a_target_may_come_from_standard_input(tmp_path, monkeypatch, plain, name):
    def select(records):
        data = store(tmp_path / name, records).read_bytes()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return run(tmp_path / "out", plain.out.parent / "a.jsonl", target="-=1", docs=60)

    first = select(records_in(CONTRACTS))
    assert selection_in(first.out) == selection_in(plain.out)
    assert select(records_in(CONTRACTS)) == first
    with pytest.raises(DsirError, match="its target differs"):
        select(records_in(CONTRACTS)[1:])
    with pytest.raises(DsirError, match="Nothing came from standard input"):
        run(tmp_path / "other", POOL, target="-", docs=1)
    with pytest.raises(DsirError, match="Standard input can be a target"):
        run(tmp_path / "other", "-", docs=1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_repeated_text_field_joins_its_values(tmp_path, model, name):
    parted = [dict(zip("ab", record["text"].split(" ", 1), strict=True)) for record in RECORDS]
    joined = store(tmp_path / "j.jsonl", [{"text": "{a}\n{b}".format(**record)} for record in parted])
    flags = "--model", model, "--docs", 60, "--chunk", 50, "--out"
    cli("select", joined, *flags, tmp_path / "joined")
    cli(
        "select",
        store(tmp_path / name, parted),
        "--text-field",
        "a",
        "--text-field",
        "b",
        *flags,
        tmp_path / "out",
    )
    assert selection_in(tmp_path / "out") == selection_in(tmp_path / "joined")
    assert read(tmp_path / "out/data", "a")[1] == [
        {"a": t, "b": ""} for t in texts_in(tmp_path / "joined/data")
    ]


def test_scores_reports_mixtures_and_blends_read_alike(tmp_path, model, plain):
    results = []
    for name in ("a.jsonl", "a.parquet", "a.csv"):
        pool = store(tmp_path / name, RECORDS)
        out = tmp_path / name[2:]
        dsir.score(pool, model=model, out=out / "scores", quiet=True)
        scores = pq.read_table(out / "scores/scores").drop_columns("source").to_pylist()
        weights = mix(out / "mix", pool, domain_field="domain", steps=3, repeats=1).weights
        dsir.blend(pool, weights=out / "mix/weights.json", tokens=9000, out=out / "blend", quiet=True)
        report = dsir.report(out / "blend", pool=pool, target=CONTRACTS, out=out / "report", quiet=True)
        results.append((scores, weights, read(out / "blend")[1], report.manifest["tokens"]))
    assert results[0] == results[1] == results[2]
    assert os.listdir(tmp_path / "parquet/blend/data") == ["part-00000.parquet"]


@pytest.mark.parametrize("files", [1, 100])
@pytest.mark.parametrize("name", ["jsonl", "parquet", "arrow", "csv", "pretty.json.gz"])
def test_a_sample_is_spread_over_a_sorted_pool_in_any_format(tmp_path, tiny_units, monkeypatch, name, files):
    monkeypatch.setattr("dsir.io.sample_plan.WINDOW_BYTES", 300)
    rng = np.random.default_rng(0)
    rows = [{"text": f"{k} {rng.bytes(50).hex()}"} for k in range(10_000)]
    for k, part in enumerate(np.array_split(rows, files)):
        store(tmp_path / f"{k:03d}.{name}", part.tolist())
    pool = paths.find([str(tmp_path)])[0]
    items = plan_sample(shards.plan_shards(pool), shards.estimated_total_bytes(pool) // 10, files > 1)
    spans = (span for item in items for span in read_blocks(item, Reader(), lambda _: None))
    blocks = (block for _, span_blocks in spans for block in span_blocks)
    numbers = [int(block.batch[k].split()[0]) for block in blocks for k in range(len(block.batch))]
    assert len(set(numbers)) == len(numbers)
    assert np.bincount(np.array(numbers) // 2000) == pytest.approx([len(numbers) / 5] * 5, rel=0.1)
    if files == 1:
        assert len(numbers) / items[0].rate == pytest.approx(len(rows), rel=0.05)


def test_many_files_need_few_handles(tmp_path, model):
    pool = store(tmp_path / "in/*.txt", RECORDS)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        result = run(tmp_path / "out", pool, model=model, docs=400)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(texts_in(result.out / "data")) == 400


@pytest.mark.parametrize(
    ("data", "others"),
    [
        (
            ["a.txt", "b/c.MD"],
            ["README.md", "LICENSE", "b/figure.png", ".DS_Store", "package.json", "index.csv"],
        ),
        (["books/a.txt", "web/a.jsonl"], ["notes.txt", "web/notes.txt"]),
        (["a.jsonl", "b_with_text.parquet", "with_text.csv"], ["figures.csv", "~$with_text.csv"]),
        (["a.jsonl"], ["docs/notes.md", "stats_2024.csv", "embeddings-0.parquet", "files.array.json"]),
        (["1_with_text.csv", "2.csv", "a.jsonl"], []),
        (["changelog.jsonl", "license.parquet.jsonl", "readme.ndjson"], ["README.zh-CN.md"]),
        (["docs/a.md", "license_acme.txt", "notice_001.txt"], ["NOTICE.txt", "metadata.jsonl"]),
        (["part-00000", "part-00001"], ["notes.txt", "_SUCCESS", "__MACOSX/part-00000"]),
        (["a.jsonl", "broken-07.json"], []),
        (["data/part-00000.jsonl"], ["run.json", "index/part-00000.parquet", "report.html", ".work/a.jsonl"]),
        (["attributes/a.jsonl", "index/a.jsonl"], []),
    ],
)
def test_what_lies_beside_the_data_is_passed_over(tmp_path, caplog, data, others):
    for name in data + others:
        store(tmp_path / name, [{"text" if "with_text" in name else "id": "a"}])
    assert [file.name for file in Source.find(tmp_path, Reader()).files] == [str(tmp_path / n) for n in data]
    assert ("Passed over" in caplog.text) == bool(others)


def test_a_converted_copy_of_a_shard_is_not_read_twice(tmp_path, caplog):
    for name in ("a/0.parquet", "b/0.jsonl", "b/0.csv"):
        store(tmp_path / name, RECORDS[:3])
    store(tmp_path / "c/0.parquet", RECORDS[3:])
    names = [file.name for file in Source.find(tmp_path, Reader()).files]
    assert names == [str(tmp_path / "b/0.jsonl"), str(tmp_path / "c/0.parquet")]
    assert "several formats, and all are read: json, parquet" in caplog.text


def test_a_list_of_names_does_not_stand_in_for_a_folder_of_texts(tmp_path):
    store(tmp_path / "files.array.json", os.listdir(store(tmp_path / "*.txt", RECORDS[:3])))
    assert len(Source.find(tmp_path, Reader()).files) == 3


@pytest.mark.parametrize("name", ["a.array.json", "a.csv", "a.parquet"])
def test_a_note_does_not_stand_in_for_data_whose_field_is_misnamed(tmp_path, name):
    store(tmp_path / "in" / name, RECORDS)
    write(tmp_path / "in/notes.txt", b"words")
    with pytest.raises(DsirError, match="has: id, text, domain"):
        run(tmp_path / "out", tmp_path / "in", docs=1, text_field="body", target_field="text")


def test_a_readme_is_read_when_it_is_asked_for(tmp_path):
    write(tmp_path / "a/README.md", b"words")
    assert read(tmp_path / "a/README.md")[0] == read(tmp_path / "*/README.md")[0] == ["words"]
    with pytest.raises(DsirError, match="holds no data files"):
        read(tmp_path)


def test_a_selection_is_an_input_without_a_warning_of_its_own_files(tmp_path, model, caplog):
    first = run(tmp_path / "first", model=model, docs=20, exclude=ASTRONOMY).out
    assert run(tmp_path / "second", first, model=model, docs=5).manifest["documents"]["read"] == 20
    assert "Passed over" not in caplog.text
    write(first / "download.sh", b"wget")
    run(tmp_path / "third", first, model=model, docs=5)
    assert f"data itself: {first / 'download.sh'}. Name" in caplog.text
