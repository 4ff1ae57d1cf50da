"""Whole runs, against a selection worked out in memory with the twin."""

import json
import zipfile
import zlib
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    ASTRONOMY,
    CONTRACTS,
    PACKERS,
    POOL,
    cli,
    lines_in,
    noise_of,
    records_in,
    snapshot,
    table_in,
    without_sources,
    write,
)

import dsir
from dsir.features import twin
from dsir.features.ngrams import Features

LINES = lines_in(POOL)
TEXTS = [json.loads(line)["text"] for line in LINES]


def select(out, pool=POOL, **options):
    defaults = {} if "model" in options else {"target": CONTRACTS, "method": "dsir"}
    return dsir.select(pool, out=out, quiet=True, **defaults | options)


@cache
def twin_counts(path, features):
    rows = [twin.buckets(record["text"], features) for record in records_in(path)]
    return np.array([np.bincount(row, minlength=features.buckets) for row in rows])


@cache
def twin_tokens():
    return np.array([len(twin.tokens(text, "reference")) for text in TEXTS])


@pytest.mark.parametrize("top_k", [False, True])
@pytest.mark.parametrize(
    "budget", [{"docs": 300}, {"tokens": "50K"}, {"bytes": "200kB"}, {"fraction": 0.3}], ids=str
)
def test_the_selection_is_the_papers(tmp_path, tiny_units, budget, top_k):
    features = Features("reference", 3, 500)
    pool, target = twin_counts(POOL, features), twin_counts(CONTRACTS, features)
    weights = pool @ (np.log(target.sum(0) / target.sum() + 1e-8) - np.log(pool.sum(0) / pool.sum() + 1e-8))
    tokens = twin_tokens()
    sizes, amount = {
        "docs": (np.ones(len(TEXTS)), 300),
        "tokens": (tokens, 50_000),
        "bytes": (np.array([len(text.encode()) for text in TEXTS]), 200_000),
        "fraction": (tokens, 0.3 * tokens.sum()),
    }[next(iter(budget))]
    order = np.argsort(-(weights if top_k else weights + noise_of(TEXTS, 5)))
    order = order[tokens[order] >= 80]
    wanted = np.sort(order[np.cumsum(sizes[order]) <= amount])

    shape = {"features": "reference", "ngrams": 3, "buckets": 500, "min_tokens": 80}
    manifest = select(tmp_path, seed=5, top_k=top_k, **shape, **budget).manifest
    assert lines_in(tmp_path / "data") == [LINES[row] for row in wanted]
    index = table_in(tmp_path / "index")
    np.testing.assert_allclose([entry["log_weight"] for entry in index], weights[wanted], rtol=1e-9)
    sources = {str(path.resolve()): lines_in(path) for path in POOL.iterdir()}
    assert [sources[entry["source"]][entry["row"]] for entry in index] == [LINES[row] for row in wanted]
    counts = {"read": len(LINES), "selected": len(wanted), "skipped": 0, "filtered": (tokens < 80).sum()}
    assert manifest["documents"] == counts
    assert manifest["tokens"] == {"read": tokens.sum(), "selected": tokens[wanted].sum()}
    assert all(part.stat().st_size for part in (tmp_path / "data").iterdir())


def test_the_target_domain_is_selected_and_the_summary_says_so(tmp_path):
    result = cli("select", POOL, "--target", CONTRACTS, "--docs", 50, "--out", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert {record["meta"]["domain"] for record in records_in(tmp_path / "data")} == {"contracts"}
    assert report["kl_reduction"] == report["kl_random"] - report["kl_selected"] > 1
    assert f"KL reduction  {report['kl_reduction']:.3f}" in result.stdout
    assert "held-out" in result.stdout
    assert "Scoring: 100%" in result.stderr
    assert "B/s" in result.stderr


def test_selecting_everything_reduces_nothing(tmp_path):
    result = select(tmp_path, fraction=1, min_tokens=0, dedupe=False)
    assert lines_in(tmp_path / "data") == LINES
    assert result.report["kl_reduction"] == 0


def test_held_out_text_is_not_fitted(tmp_path):
    select(tmp_path, docs=5)
    model = np.load(tmp_path / "model.npz")
    fitted, held_out = model["target_counts"].sum(), model["heldout_counts"].sum()
    assert fitted + held_out == twin_counts(CONTRACTS, Features()).sum()
    assert 0 < held_out < fitted / 3


def test_a_tiny_target_is_fitted_whole_and_marked(tmp_path):
    target = write(tmp_path / "target.jsonl", records_in(CONTRACTS)[:3])
    assert select(tmp_path / "out", target=target, docs=5).report["in_sample"]
    assert np.load(tmp_path / "out/model.npz")["target_counts"].sum() == twin_counts(target, Features()).sum()


@pytest.mark.parametrize("apart", [False, True])
def test_a_long_document_is_never_held_out(tmp_path, apart):
    book = " ".join(record["text"] for record in records_in(ASTRONOMY))
    while zlib.crc32(book.encode()) % 10:
        book += " "
    targets = (
        [records_in(CONTRACTS), [{"text": book}]] if apart else [[*records_in(CONTRACTS), {"text": book}]]
    )
    paths = [write(tmp_path / f"{k}.jsonl", records) for k, records in enumerate(targets)]
    assert select(tmp_path / "out", target=paths, fraction=0.1).report["in_sample"]
    fitted = np.load(tmp_path / "out/model.npz")["target_counts"].sum()
    assert fitted == sum(twin_counts(path, Features()).sum() for path in paths)


def test_a_target_that_gets_nothing_is_named(tmp_path, caplog):
    select(tmp_path, target={CONTRACTS: 0.001, ASTRONOMY: 1}, tokens=5000)
    assert f"Nothing was selected for {CONTRACTS}" in caplog.text


def test_workers_change_no_byte(tmp_path, tiny_units):
    for workers in (1, 2, 7):
        select(tmp_path / str(workers), fraction=0.3, workers=workers, compress="gzip", method="match")
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2") == snapshot(tmp_path / "7")


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize(("files", "method"), [(1, "match"), (5, "dsir"), (150, "match")])
def test_storage_changes_no_row(tmp_path, request, monkeypatch, suffix, files, method):
    monkeypatch.setattr("dsir.pipeline.sample.KEPT_BYTES", 400_000)
    monkeypatch.setattr("dsir.reporting.samples.SAMPLE_BYTES", 50_000)
    # With few buckets the weights are close, and the noise decides.
    options = {"docs": 100, "buckets": 4, "seed": 3, "method": method}
    wanted = select(tmp_path / "wanted", **options)
    request.getfixturevalue("tiny_units")
    for k, rows in enumerate(np.array_split(np.arange(len(LINES)), files)):
        write(tmp_path / f"pool/{k:03d}/part.jsonl{suffix}", b"".join(LINES[row] for row in rows))
    found = select(tmp_path / "out", tmp_path / "pool", **options)
    assert without_sources(found.report) == without_sources(wanted.report)
    assert lines_in(tmp_path / "out/data") == lines_in(tmp_path / "wanted/data")


def test_another_seed_draws_other_rows(tmp_path):
    for seed in (0, 1):
        select(tmp_path / str(seed), docs=100, buckets=1, seed=seed)
    assert len(set(lines_in(tmp_path / "0/data")) & set(lines_in(tmp_path / "1/data"))) < 30


def test_rows_are_copied_byte_for_byte_however_they_were_saved(tmp_path, tiny_units):
    select(tmp_path / "clean", docs=400, buckets=4)
    odd = {
        line: b" " + json.dumps(json.loads(line), separators=(" ,", ":")).encode() + b"\r\n" for line in LINES
    }
    saved = b"".join(
        b"\n \r\n" * (k % 7 == 0) + b"\xef\xbb\xbf" * (k % 3 == 0) + odd[line] for k, line in enumerate(LINES)
    )
    pool = write(tmp_path / "pool.jsonl", saved.removesuffix(b"\n"))
    select(tmp_path / "odd", pool, docs=400, buckets=4)
    assert lines_in(tmp_path / "odd/data") == [odd[line] for line in lines_in(tmp_path / "clean/data")]
    select(tmp_path / "all", pool, docs=len(LINES), min_tokens=0, dedupe=False)
    assert lines_in(tmp_path / "all/data") == list(odd.values())


@pytest.mark.parametrize(("compress", "suffix"), [("gzip", ".jsonl.gz"), ("zstd", ".jsonl.zst")])
def test_compressed_output_holds_the_same_rows(tmp_path, compress, suffix):
    select(tmp_path / "plain", docs=50)
    select(tmp_path / "packed", docs=50, compress=compress)
    assert [path.name for path in (tmp_path / "packed/data").iterdir()] == [f"part-00000{suffix}"]
    assert lines_in(tmp_path / "packed/data") == lines_in(tmp_path / "plain/data")


def test_shares_split_the_budget(tmp_path):
    targets = ["--target", f"{CONTRACTS}=3", "--target", f"{ASTRONOMY}=1"]
    result = cli("select", POOL, *targets, "--docs", 42, "--out", tmp_path, "--json", "--quiet")
    domains = [record["meta"]["domain"] for record in records_in(tmp_path / "data")]
    assert Counter(domains) == {"contracts": 31, "astronomy": 11}
    assert [entry["target"] for entry in table_in(tmp_path / "index")] == [d == "astronomy" for d in domains]
    printed = json.loads(result.stdout)
    first, second = (target["kl_reduction"] for target in printed["targets"])
    assert printed["kl_reduction"] == pytest.approx(0.75 * first + 0.25 * second)
    assert result.stderr == ""


def test_targets_without_shares_are_pooled(tmp_path):
    joined = write(tmp_path / "year=2024", CONTRACTS.read_bytes() + ASTRONOMY.read_bytes())
    select(tmp_path / "one", target=joined, docs=100)
    select(tmp_path / "two", target=[CONTRACTS, ASTRONOMY], docs=100)
    assert table_in(tmp_path / "one/index") == table_in(tmp_path / "two/index")


def test_text_may_be_nested_and_named_otherwise_in_the_target(tmp_path):
    pool = write(tmp_path / "pool.jsonl", [{"text": 1, "doc": {"body": text}} for text in TEXTS])
    target = write(tmp_path / "target.jsonl", [{"q.a": record["text"]} for record in records_in(CONTRACTS)])
    select(tmp_path / "nested", pool, target=target, text_field="doc.body", target_field="q.a", docs=99)
    select(tmp_path / "flat", docs=99)
    wanted = [record["text"] for record in records_in(tmp_path / "flat/data")]
    assert [record["doc"]["body"] for record in records_in(tmp_path / "nested/data")] == wanted


def test_filters_that_leave_too_few_rows_warn(tmp_path, caplog):
    pool = write(tmp_path / "pool.jsonl", [{"text": text} for text in ("a b c", "", None, " ", "a", "d e")])
    manifest = select(tmp_path / "out", pool, docs=6, min_tokens=2).manifest
    assert records_in(tmp_path / "out/data") == [{"text": "a b c"}, {"text": "d e"}]
    assert manifest["filtered"] == {
        "empty": 3,
        "excluded": 0,
        "contaminated": 0,
        "min_tokens": 1,
        "quality_filter": 0,
        "duplicate": 0,
    }
    assert "Only 2 of the 6 documents" in caplog.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tokens", 5], "larger than the budget of 5 dsir tokens"),
        (["--docs", 5, "--min-tokens", 10**6], "1,380 under 1,000,000 dsir tokens.\nChange --min-tokens"),
        (["--docs", 5, "--exclude", POOL], "1,380 matching --exclude.\nChange --exclude"),
    ],
)
def test_a_selection_of_no_rows_is_an_error_that_names_the_cause(tmp_path, flags, cause):
    result = cli("select", POOL, "--target", CONTRACTS, *flags, "--out", tmp_path)
    assert result.exit_code == 1
    assert "Error: Nothing was selected" in result.stderr
    assert cause in result.stderr
    assert not (tmp_path / "manifest.json").exists()
    assert cli("select", POOL, "--target", CONTRACTS, "--docs", 5, "--out", tmp_path).exit_code == 0


def test_a_selection_of_no_rows_does_not_replace_an_earlier_one(tmp_path, model):
    select(tmp_path, docs=5)
    before = snapshot(tmp_path)
    assert (
        cli("select", POOL, "--model", model, "--tokens", 5, "--overwrite", "--out", tmp_path).exit_code == 1
    )
    assert snapshot(tmp_path) == before


def test_a_selection_can_be_the_next_pool(tmp_path):
    select(tmp_path / "first", docs=200, compress="zstd")
    assert select(tmp_path / "second", tmp_path / "first", docs=10).manifest["documents"]["read"] == 200


def test_the_stages_add_up_to_select(tmp_path, tiny_units):
    model = tmp_path / "model.npz"
    fitting = ["--target", CONTRACTS, "--method", "dsir", "--min-tokens", 120, "--fraction", 0.2]
    assert cli("select", POOL, *fitting, "--out", tmp_path / "whole").exit_code == 0
    assert cli("fit", POOL, *fitting, "--out", model).exit_code == 0
    assert cli("score", POOL, "--model", model, "--out", tmp_path / "scored").exit_code == 0
    select(tmp_path / "staged", model=model, fraction=0.2)
    whole, staged = snapshot(tmp_path / "whole"), snapshot(tmp_path / "staged")
    assert {name for name in whole if whole[name] != staged[name]} == {
        "run.json",
        "manifest.json",
        "report.html",
        "README.md",
        "config.yaml",
    }
    scores = table_in(tmp_path / "scored/scores")
    wanted = twin_counts(POOL, Features()) @ np.load(model)["tables"][0]
    np.testing.assert_allclose([entry["log_weight"] for entry in scores], wanted, rtol=1e-9)
    assert [entry["bytes"] for entry in scores] == [len(text.encode()) for text in TEXTS]
    origins = [(Path(entry["source"]).name, entry["row"]) for entry in scores]
    assert origins == [
        (path.name, row) for path in sorted(POOL.iterdir()) for row in range(len(lines_in(path)))
    ]


def test_each_target_with_a_share_gets_its_own_scores(tmp_path):
    for name, target in {"both": {CONTRACTS: 1, ASTRONOMY: 1}, "second": ASTRONOMY}.items():
        dsir.fit(POOL, target=target, method="dsir", out=tmp_path / f"{name}.npz", quiet=True)
        dsir.score(POOL, model=tmp_path / f"{name}.npz", out=tmp_path / name, quiet=True)
    both, second = (pq.read_table(tmp_path / name / "scores") for name in ("both", "second"))
    assert both["log_weight_1"] == second["log_weight"] != both["log_weight_0"]


def test_every_stored_file_has_a_format_version(tmp_path):
    select(tmp_path, docs=10)
    versions = [json.loads(path.read_text())["format_version"] for path in tmp_path.glob("*.json")]
    assert np.load(tmp_path / "model.npz")["format_version"] == 4
    versions.append(int(pq.read_metadata(tmp_path / "index/part-00000.parquet").metadata[b"format_version"]))
    assert versions == [1] * 4
    entries = [
        json.loads(zipfile.Path(path, "header.json").read_text())
        for path in (tmp_path / ".work").rglob("*.zip")
    ]
    assert {entry["format_version"] for entry in entries} == {1}
