"""What --dry-run estimates, against what then happens."""

import os

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    CONTRACTS,
    POOL,
    cli,
    lines_in,
    records_in,
    run,
    table_in,
    write,
)
from storing import store

from dsir.scorers.match import MatchScorer


@pytest.fixture
def sampled(monkeypatch):
    """Makes the sample data a large pool, of which a fifth is read."""
    for name, value in {
        "WHOLE_BYTES": 10_000,
        "SAMPLE_BYTES": 300_000,
        "_SAMPLE_BYTES_PER_BUCKET": 0,
    }.items():
        monkeypatch.setattr(f"dsir.pipeline.sample.{name}", value)
    monkeypatch.setattr("dsir.io.sample_plan.WINDOW_BYTES", 3_000)
    monkeypatch.setattr("dsir.scorers.base.ENOUGH_BYTES", 20_000)


def size_of(*folders):
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "options", [{}, {"method": "dsir", "top_k": True}, {"chunk": 30}, {"compress": "zstd"}], ids=str
)
def test_a_dry_run_foretells_the_run_and_writes_nothing(tmp_path, options):
    forecast = run(tmp_path / "out", tokens="30K", dry_run=True, **options).forecast
    assert not os.listdir(tmp_path)
    result = run(tmp_path / "out", tokens="30K", **options)
    for unit in ("documents", "tokens", "bytes"):
        assert forecast["pool"][unit] == result.manifest[unit]["read"]
        assert forecast["selected"][unit] == pytest.approx(result.manifest[unit]["selected"], rel=0.1)
    assert forecast["output_bytes"] == pytest.approx(
        size_of(result.out / "data", result.out / "index"), rel=0.35
    )
    # The forecast is of the peak, when the work folder also holds the candidates' sketches.
    assert 1 < forecast["work_bytes"] / size_of(result.out / ".work") < 2
    target, cutoff = forecast["targets"][0], result.report["targets"][0]["scores"]["cutoff"]
    weights = sorted(entry["log_weight"] for entry in table_in(result.out / "index"))
    assert target["cutoff"] == pytest.approx(cutoff, abs=0.05 * (weights[-1] - weights[0]))
    assert [row["log_weight"] for row in target["margin"]] == pytest.approx(
        [cutoff] * 5, abs=0.1 * (weights[-1] - weights[0])
    )


@pytest.mark.parametrize(("files", "suffix"), [(1, ""), (1, ".zst"), (100, ".gz")])
def test_a_dry_run_sizes_a_large_pool_from_its_sample(tmp_path, sampled, files, suffix):
    lines = lines_in(POOL)
    np.random.default_rng(0).shuffle(lines)
    for k in range(files):
        write(tmp_path / f"pool/{k}.jsonl{suffix}", b"".join(lines[k::files] * (1 + 2 * (files > 1))))
    forecast = run(tmp_path / "out", tmp_path / "pool", docs=100, dry_run=True).forecast
    assert not forecast["pool"]["exact"]
    assert forecast["pool"]["documents"] == pytest.approx(len(lines_in(tmp_path / "pool")), rel=0.2)
    assert forecast["selected"]["documents"] == pytest.approx(100, rel=0.02)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_a_dry_run_scales_its_timing_to_the_whole_pool(tmp_path, tiny_units, monkeypatch, name):
    """By a clock on which a byte takes a microsecond to score, and nothing else takes any time."""
    now, score, records = [0.0], MatchScorer.score, records_in(POOL)

    def timed(self, documents):
        now[0] += documents.texts.sizes.sum() * 1e-6
        return score(self, documents)

    monkeypatch.setattr(MatchScorer, "score", timed)
    monkeypatch.setattr("dsir.pipeline.reach._SPARE_DOCUMENTS", 0)
    monkeypatch.setattr("dsir.pipeline.dry_run.perf_counter", lambda: now[0])
    monkeypatch.setattr("dsir.commands.select.perf_counter", lambda: 0.0)
    pool = store(tmp_path / name, records)
    if name == "a.parquet":
        pq.write_table(pq.read_table(pool), pool)  # as one row group
    forecast = run(tmp_path / "out", pool, docs=1, workers=1, dry_run=True).forecast
    assert forecast["seconds"] == pytest.approx(forecast["pool"]["bytes"] * 1e-6, rel=0.1)


def test_a_dry_run_warns_of_a_budget_that_is_too_large(tmp_path):
    result = cli(
        "select", POOL, "--target", CONTRACTS, "--docs", "1M", "--out", tmp_path / "out", "--dry-run"
    )
    assert "725 times the pool" in result.stderr
    assert all(
        label in result.stdout for label in ("Output size", "Work space", "Time", "Rows at the margin")
    )


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        (["--docs", "5", "--min-tokens", "1000000"], ["passes the filters"]),
        (["--tokens", "3"], ["less than one document"]),
        (["--docs", "1"], []),
    ],
)
def test_a_dry_run_says_why_nothing_would_be_selected(tmp_path, flags, causes):
    result = cli("select", POOL, "--target", CONTRACTS, *flags, "--out", tmp_path / "out", "--dry-run")
    known = ("passes the filters", "less than one document")
    assert [cause for cause in known if cause in result.stderr] == causes
