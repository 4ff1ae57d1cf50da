"""`dsir sample`: a fair sample of whole records, which depends on the texts and the seed alone."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import cli, lines_in, records_in, snapshot, table_in, texts_in, write
from scipy import stats
from test_fields import saved

import dsir
from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.io import decompress, shards, spills, stream
from dsir.pipeline.fair_sample import FairSampleJob
from dsir.sampling import uniform

# Sorted by length.
ROWS = [{"id": k, "text": f"row {k}" + " more" * (k // 4), "lang": ["en", "de"][k % 2]} for k in range(300)]


def sample(pool, out, docs=40, **options):
    return dsir.sample(pool, docs=docs, out=out, quiet=True, **options)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Three files, each a shard of several blocks."""
    monkeypatch.setattr(shards, "SMALL_BYTES", 0)
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1000)
    suffixes = [".jsonl", ".jsonl.gz", ".jsonl.zst"]
    return [write(tmp_path / "pool" / f"{k}{suffixes[k]}", ROWS[100 * k :][:100]) for k in range(3)]


@pytest.mark.parametrize("docs", [1, 40, 299])
def test_the_sample_is_the_lowest_keys_in_order_with_each_line_unchanged(tmp_path, files, monkeypatch, docs):
    monkeypatch.setattr(spills, "PART_BYTES", 5000)
    lines = lines_in(tmp_path / "pool")
    keys = uniform(digests(Batch.of(row["text"] for row in ROWS))[:, 0], "fair sample", 7)
    result = sample(files, tmp_path / "out", docs, seed=7)
    assert lines_in(result.out / "data") == [lines[row] for row in np.argsort(keys)[:docs]]
    assert result.manifest["documents"] == {"read": 300, "selected": docs, "filtered": 0, "skipped": 0}
    assert (len(result.manifest["outputs"]) > 1) == (docs > 1)


def test_every_row_of_a_sorted_pool_is_equally_likely(tmp_path):
    pool = write(tmp_path / "pool.jsonl", ROWS)
    drawn = [
        [
            record["id"]
            for record in records_in(sample(pool, tmp_path / str(seed), 60, seed=seed).out / "data")
        ]
        for seed in range(12)
    ]
    by_tenth = Counter(row // 30 for rows in drawn for row in rows)
    assert stats.chisquare([by_tenth[tenth] for tenth in range(10)]).pvalue > 0.01
    assert stats.spearmanr(np.ravel(drawn), np.tile(np.arange(60), 12)).pvalue > 0.01
    assert len(set(map(tuple, drawn))) == 12


@pytest.mark.parametrize("options", [{"compress": "zstd"}, {"format": "parquet"}])
def test_workers_and_the_order_of_files_change_no_byte(tmp_path, files, options):
    files.append(write(tmp_path / "pool" / "3.jsonl", [row | {"id": -1} for row in ROWS]))
    sample(files, tmp_path / "a", workers=1, **options)
    sample(files[::-1], tmp_path / "b", workers=4, **options)
    for out in ("a", "b"):
        (tmp_path / out / "config.yaml").unlink()  # which has the files as they were typed
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


@pytest.mark.parametrize("format", ["csv", "parquet", "memory"])
def test_every_format_gives_the_same_texts(tmp_path, files, format):
    expected = records_in(sample(files, tmp_path / "a", where="id >= 200").out / "data")
    result = sample(saved(ROWS, format, tmp_path / "other"), tmp_path / "b", where="id >= 200")
    assert result.manifest["filtered"] == {"where": 200}
    if format == "parquet":
        assert table_in(result.out / "data") == expected
    else:
        assert texts_in(result.out / "data") == [record["text"] for record in expected]


def test_parquet_keeps_its_types_and_gains_its_partition(tmp_path):
    table = pa.table({"text": ["a", "b"], "score": pa.array([1, 2], pa.float32())})
    for lang in ("de", "en"):
        saved(table, "parquet", tmp_path / "pool" / f"lang={lang}")
    written = pq.read_table(sample(tmp_path / "pool", tmp_path / "out", 2, where="lang = en").out / "data")
    assert written.sort_by("text") == table.append_column("lang", pa.array(["en", "en"]))


def test_copies_and_empty_rows_are_left_out_and_a_small_pool_is_written_whole(tmp_path):
    texts = ["a", "", " \n\u3000", None, "b", "a", "a"]
    pool = write(tmp_path / "pool.jsonl", [{"id": k, "text": text} for k, text in enumerate(texts)])
    pool.write_text(pool.read_text() + "{broken\n")
    result = cli("sample", pool, "--docs", 3, "--out", tmp_path / "out", "--on-error", "skip", "--quiet")
    assert sorted(record["id"] for record in records_in(tmp_path / "out" / "data")) == [0, 4]
    assert "only 2 distinct texts, not the 3" in result.stderr
    assert "3 empty, 1 bad and skipped" in result.stdout
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["skipped_lines"][0]["line"] == 8


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--docs", "0"], 2, "--docs must be"),
        (["--docs", "5", "--where", "lang"], 2, "FIELD OP VALUE"),
        (["--docs", "5", "--where", "lnag != en"], 1, 'Did you mean "lang"'),
        (["--docs", "5", "--where", "lang = fr"], 1, "meets --where 'lang = \"fr\"'"),
    ],
)
def test_a_wrong_option_is_a_plain_error(tmp_path, files, arguments, status, message):
    result = cli("sample", *files, "--out", tmp_path / "out", *arguments)
    assert result.exit_code == status
    assert message in result.stderr


def test_a_labelled_sample_is_a_pool_and_is_never_written_over(tmp_path, files):
    out = sample(files, tmp_path / "out").out
    labelled = [record | {"label": record["id"] % 3} for record in records_in(out / "data")]
    write(out / "data" / "part-00000.jsonl", labelled)
    with pytest.raises(dsir.DsirError, match="was edited"):
        sample(files, out)
    with pytest.raises(dsir.DsirError, match="was edited"):
        sample(files, out, 50, overwrite=True)
    again = records_in(sample(out, tmp_path / "again", where="label = 1").out / "data")
    assert again == [record for record in labelled if record["label"] == 1]


def test_each_file_is_read_once_even_if_the_run_is_interrupted(tmp_path, files, monkeypatch):
    expected = lines_in(sample(files, tmp_path / "whole").out / "data")
    opened = []
    open_file = decompress.OpenFile.__init__

    def noting(self, span, progress=lambda _: None, whole=False):
        if whole:  # not for a look at its first bytes
            opened.append(span.file.name)
        open_file(self, span, progress, whole)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(decompress.OpenFile, "__init__", noting)
    with monkeypatch.context() as patch:
        patch.setattr(FairSampleJob, "write", interrupt)
        with pytest.raises(KeyboardInterrupt):
            sample(files, tmp_path / "out")
    assert lines_in(sample(files, tmp_path / "out").out / "data") == expected
    assert sorted(opened) == list(map(str, files))
