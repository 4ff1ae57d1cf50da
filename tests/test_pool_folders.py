"""Which files of a real data folder are the pool, and which columns their folders give them."""

import json
import os
from urllib.parse import quote

import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from helpers import CONTRACTS, POOL, cli, mix, records_in, run, table_in, write
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import read, store

import dsir
from dsir import DsirError
from dsir.io import paths
from dsir.io.records import Reader
from dsir.io.sources import Source

RECORDS = [{"id": record["id"], "text": record["text"]} for record in records_in(POOL)[::10]]


def lay_out(folder, names):
    for name in names:
        store(folder / name, [{"text": name}])


def pool_of(folder, *names):
    pool = Source.find_pool([f"{folder}/{name}" for name in names or [""]], Reader())
    return sorted(os.path.relpath(file.name, folder) for file in pool.files)


SPLITS = [
    (["train-00000-of-00001.parquet"], ["test-00000-of-00001.parquet", "validation-00000-of-00001.parquet"]),
    (["data/train-00000-of-00001.parquet"], ["data/challenge-00000-of-00001.parquet"]),
    (["train/chunk1/0.jsonl"], ["test/chunk1/0.jsonl", "validation/chunk1/0.jsonl"]),
    (["en/c4-train.00000-of-01024.json.gz"], ["en/c4-validation.00000-of-00008.json.gz"]),
    (["a/train.jsonl"], ["a/dev.jsonl", "b/test.jsonl"]),
    (["training_data/0.jsonl"], ["eval_data/0.jsonl"]),
    (["train1.csv"], ["val1.csv"]),
]
SPLITS_BEYOND_DATASETS = [
    (["train/00.jsonl.zst"], ["val.jsonl.zst", "test.jsonl.zst"]),
    (["00.jsonl.zst", "01.jsonl.zst"], ["val.jsonl.zst", "test.jsonl.zst"]),
    (["split=train/0.parquet"], ["split=test/0.parquet"]),
    (["Train.jsonl", "extra.jsonl"], ["TEST.jsonl"]),
    (["train/train-0.jsonl"], ["test/train-0.jsonl"]),
    (["wiki.train.txt"], ["wiki.test.txt", "wiki.valid.txt"]),
    (["dev/train-0.jsonl", "web/train-0.jsonl"], []),
    (["dev.jsonl", "software-testing.jsonl", "latest.jsonl", "web.jsonl"], []),
    (["blood-test.txt", "test-cricket.md", "train-times.txt", "test/notes.md"], []),
    (["train_test_split/0.jsonl", "other/0.jsonl"], []),
    (["test-0.jsonl", "test-1.jsonl"], []),
    (["Stories-train.txt"], ["Stories-valid.txt"]),
    (["TrainData.jsonl"], ["TestData.jsonl"]),
    (["pretrain.jsonl"], ["pretrain_val.jsonl"]),
    (["imdb_train.jsonl"], ["sst_test.jsonl"]),
    (["c4/c4-train.0.json.gz", "mail/python-dev/0.jsonl", "dev/0.jsonl", "qa/unit-testing.jsonl"], []),
    (["topic=personal-training/0.jsonl", "topic=web-dev/0.jsonl", "topic=blood-test/0.jsonl"], []),
]


@pytest.mark.parametrize("name", ["", "**", "**/*.*"])
@pytest.mark.parametrize(
    ("training", "others"), SPLITS + SPLITS_BEYOND_DATASETS, ids=lambda names: "".join(names[:1])
)
def test_a_pool_is_its_training_split(tmp_path, training, others, name):
    lay_out(tmp_path / "test", training + others)  # the folder that is named does not count
    assert pool_of(tmp_path / "test", name) == sorted(training)


@pytest.mark.parametrize(("training", "others"), SPLITS, ids=lambda names: names[0])
def test_the_training_split_is_that_of_datasets(tmp_path, training, others):
    lay_out(tmp_path, training + others)
    by_datasets = paths.find([f"hf:{tmp_path}"]).files
    assert pool_of(tmp_path) == sorted(os.path.relpath(file.path, tmp_path) for file in by_datasets)


def test_another_split_is_read_when_it_is_named_or_is_no_pool(tmp_path):
    lay_out(tmp_path, names := ["a/test.jsonl", "a/train.jsonl", "b/test.jsonl", "b/val.jsonl"])
    assert pool_of(tmp_path, "a", "a/test.jsonl") == names[:2]
    assert not Source.find_pool([tmp_path / "a", tmp_path / "a/test.jsonl"], Reader()).other_splits
    assert pool_of(tmp_path, "*/test.*") == [names[0], names[2]]
    assert len(Source.find(tmp_path, Reader()).files) == 4
    with pytest.raises(DsirError, match=r"has no training split\. It has: test, validation"):
        pool_of(tmp_path, "b")


def test_every_command_reads_the_training_split_and_says_so(tmp_path, model):
    pool = tmp_path / "pool"
    write(pool / "a/train.jsonl", RECORDS[:40])
    write(pool / "b/train.jsonl", RECORDS[40:80])
    write(pool / "a/test.jsonl", RECORDS[80:])
    commands = {
        "select": ["--model", model, "--fraction", 1],
        "score": ["--model", model],
        "mix": ["--steps", 1, "--repeats", 1],
        "blend": ["--weights", tmp_path / "mix/weights.json", "--tokens", 9000],
    }
    for command, flags in commands.items():
        printed = cli(command, pool, *flags, "--out", tmp_path / command).stdout
        assert "the test split (1 file)" in printed, command
        assert json.loads((tmp_path / command / "manifest.json").read_text())["documents"]["read"] == 80
    assert records_in(tmp_path / "select/data") == RECORDS[:80]
    flags = "--pool", pool, "--target", CONTRACTS, "--out", tmp_path / "report"
    assert "2 files of the training split" in cli("report", tmp_path / "select", *flags).stdout


def test_the_paths_of_a_domain_find_the_very_files_that_were_named(tmp_path):
    lay_out(tmp_path, names := ["_temporary/0.jsonl", "test.jsonl", "train.jsonl"])
    files = paths.find([str(tmp_path / name) for name in names]).files
    assert paths.find(paths.patterns(files), which_splits="training").files == files


SIDECARS = [
    (["a/part-0.jsonl"], ["_temporary/0/part-1.jsonl", "a/_temporary/0/part-2.jsonl"]),
    (["documents/x/0.jsonl.gz"], ["attributes/quality/x/0.jsonl.gz"]),
    (["0.jsonl"], ["_spark_metadata/0.jsonl", "_started_123"]),
    (["0.jsonl"], ["_tmp.-ext-10000/0.jsonl", "_impala_insert_staging/0.jsonl", "_logs/history/job_1"]),
    (["snapshots/abc/0.jsonl"], ["blobs/0a1b.jsonl"]),
    (["data/0.jsonl"], ["run.json", "index/0.jsonl"]),
    (["output/00000.jsonl.gz"], ["removed/1_url/00000.jsonl.gz"]),
    (
        ["00000.jsonl.gz"],
        ["executor.json", "stats.json", "stats/00000.json", "stats/00001.json", "completions/00000"],
    ),
]


@pytest.mark.parametrize("name", ["", "*", "**", "**/*.json*"])
@pytest.mark.parametrize(("data", "others"), SIDECARS, ids=lambda names: names[0])
def test_a_pattern_passes_over_what_a_folder_does(tmp_path, data, others, name):
    lay_out(tmp_path, data + others)
    assert pool_of(tmp_path, name) == data


def test_files_that_databricks_removed_or_never_committed_are_passed_over(tmp_path):
    old, new, unfinished = (f"part-0-tid-{number}-ab-c000.json" for number in (11, 22, 33))
    lay_out(tmp_path, [old, new, unfinished, "_started_22", "_started_33"])
    write(tmp_path / "_committed_11", [{"added": [old], "removed": []}])
    write(tmp_path / "_committed_22", [{"added": [new], "removed": [old]}])
    assert pool_of(tmp_path) == pool_of(tmp_path, "*.json") == [new]


@pytest.mark.parametrize("name", ["saved", "saved/*", "saved/*/*.arrow", "hf:saved", "files", "hf:files"])
def test_every_split_of_an_exclusion_is_excluded(tmp_path, model, monkeypatch, name):
    from datasets import Dataset, DatasetDict

    monkeypatch.chdir(tmp_path)
    parts = {"train": RECORDS[:2], "test": RECORDS[2:4]}
    DatasetDict({split: Dataset.from_list(rows) for split, rows in parts.items()}).save_to_disk("saved")
    for split, rows in parts.items():
        write(tmp_path / f"files/{split}.jsonl", rows)
    result = run("out", write(tmp_path / "a.jsonl", RECORDS), model=model, fraction=1, exclude=name)
    assert read(result.out)[1]
    assert not any(row in RECORDS[:4] for row in records_in(tmp_path / "out/data"))
    assert len(Source.find_pool(name, Reader()).files) == 1


def test_a_pattern_reads_what_it_spells_out(tmp_path):
    lay_out(tmp_path, ["a/documents/0.jsonl", "a/attributes/0.jsonl", "b/_temporary/0.jsonl"])
    assert pool_of(tmp_path, "*/attributes/*") == ["a/attributes/0.jsonl"]
    assert pool_of(tmp_path, "b/_temporary") == ["b/_temporary/0.jsonl"]
    with pytest.raises(DsirError, match="holds no data files"):
        pool_of(tmp_path, "b/*/*.jsonl")


def test_a_folder_that_exists_is_no_pattern(tmp_path):
    lay_out(tmp_path, ["w[1]/a.jsonl", "w1/b.jsonl"])
    assert pool_of(tmp_path, "w[1]/*.jsonl") == pool_of(tmp_path, "w[[]1]/*.jsonl") == ["w[1]/a.jsonl"]
    assert pool_of(tmp_path, "w[12]/*.jsonl") == ["w1/b.jsonl"]


def test_the_output_of_datatrove_is_read_without_its_logs(tmp_path):
    pytest.importorskip("datatrove")
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    write(tmp_path / "in/0.jsonl", RECORDS[:5])
    write(tmp_path / "in/1.jsonl", RECORDS[5:9])
    steps = [JsonlReader(str(tmp_path / "in")), JsonlWriter(str(tmp_path / "out/output"))]
    LocalPipelineExecutor(steps, tasks=2, workers=1, logging_dir=str(tmp_path / "out/logs")).run()
    assert read(tmp_path / "out")[0] == [record["text"] for record in RECORDS[:9]]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.none() | st.text("aé /=%.", min_size=1, max_size=4).map("x{}".format), st.integers(-3, 3000)
        ),
        min_size=1,
        max_size=4,
    )
)
def test_partition_columns_come_back_as_arrow_wrote_them(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("hive")
    rows = [{"text": f"row {k}", "lang": lang, "year": year} for k, (lang, year) in enumerate(values)]
    table = pa.Table.from_pylist(
        rows, pa.schema({"text": pa.string(), "lang": pa.string(), "year": pa.int64()})
    )
    ds.write_dataset(
        table, folder, format="parquet", partitioning=["lang", "year"], partitioning_flavor="hive"
    )
    assert sorted(read(folder)[1], key=lambda row: row["text"]) == rows


@pytest.mark.parametrize("name", ["0.parquet", "0.jsonl", "0.jsonl.gz", "0.csv", "0.arrow"])
def test_a_partition_column_serves_as_a_domain_and_reaches_the_output(tmp_path, tiny_units, model, name):
    wanted = []
    for lang, records in (("de", RECORDS[:60]), ("en/x", RECORDS[60:])):
        store(tmp_path / f"pool/lang={quote(lang, safe='')}/month=01" / name, records)
        wanted += [record | {"lang": lang, "month": "01"} for record in records]
    pool = tmp_path / "pool"
    result = run(tmp_path / "out", pool, model=model, fraction=1, domain_field="lang", format="parquet")
    assert table_in(result.out / "data") == wanted
    assert {domain["name"] for domain in result.report["domains"]} == {"de", "en/x"}
    weights = mix(tmp_path / "mix", pool, domain_field="lang", steps=1, repeats=1).out / "weights.json"
    blended = read(dsir.blend(pool, weights=weights, tokens=9000, out=tmp_path / "blend", quiet=True).out)[1]
    assert {row["lang"] for row in blended} == {"de", "en/x"}
    assert all(row in wanted for row in blended)


def test_partitions_are_those_below_the_pool_or_next_to_its_files(tmp_path):
    pool = tmp_path / "user=ann/pool"
    write(pool / "year=2024/deep/lang=en/0.jsonl", [{"text": "a"}])
    assert read(write(tmp_path / "source type=web/0.jsonl", ["a"]))[1] == [
        {"text": "a", "source type": "web"}
    ]
    assert read(pool)[1] == read(pool / "**/*.jsonl")[1] == [{"text": "a", "year": 2024, "lang": "en"}]
    assert read(pool / "year=2024/deep/lang=en/0.jsonl")[1] == [{"text": "a", "lang": "en"}]


def test_a_rows_own_field_wins_over_its_folder_and_its_bytes_stay(tmp_path, model):
    lines = b'{"text":"a",  "lang":"fr"}\n{"text": "\\"lang\\"", "meta": {"lang": 1.50}} \r\n"bare"\n'
    write(tmp_path / "pool/lang=en/0.jsonl", lines)
    out = run(tmp_path / "out", tmp_path / "pool", model=model, docs=3).out
    assert (out / "data/part-00000.jsonl").read_bytes().split(b"\n") == [
        b'{"text":"a",  "lang":"fr"}',
        b'{"text": "\\"lang\\"", "meta": {"lang": 1.50}, "lang": "en"} \r',
        b'{"text": "bare", "lang": "en"}',
        b"",
    ]
