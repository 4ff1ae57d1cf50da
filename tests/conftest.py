import gc
import json
import os
from tempfile import TemporaryDirectory
from unittest.mock import patch

import joblib
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, SMALL_JUDGE, lines_in, write
from hypothesis import HealthCheck, settings
from token_helpers import byte_pair_definition, write_tokenizer

import dsir

# Numba and PyTorch keep millions of objects, which each full collection walks.
gc.set_threshold(100_000)

# Or `datasets` would report each load to a server.
os.environ.update(HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# Without a token, Ray stores one in the home folder.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="dummy")
_CACHE = TemporaryDirectory()
os.environ["HF_HOME"] = _CACHE.name

# No deadline: a test's first example may wait for the compiler.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def brief_report(request, monkeypatch):
    """The report's judge, its interval and its names of n-grams are over half the cost of a small run."""
    if not request.node.get_closest_marker("full_report"):
        monkeypatch.setattr("dsir.reporting.kl.KL_FEATURES", SMALL_JUDGE)
        monkeypatch.setattr("dsir.reporting.kl._REPLICATES", 10)
        monkeypatch.setattr("dsir.reporting.top_ngrams.NAMING_BYTES", 5_000)


@pytest.fixture(autouse=True)
def brief_classifier(request, monkeypatch):
    """`match`'s classifier is a third of the cost of a small run. Its own tests have it whole."""
    if not request.node.get_closest_marker("full_report") and request.path.name != "test_match.py":
        monkeypatch.setattr("dsir.scorers.contrast._POOL_PASSAGES", 600)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def tiny_units(monkeypatch):
    """Shrink blocks, shards and segments, so that the sample data crosses every kind of boundary."""
    monkeypatch.setattr("dsir.io.stream.BLOCK_BYTES", 9_000)
    monkeypatch.setattr("dsir.io.stream._SHORT_GAP", 700)
    monkeypatch.setattr("dsir.io.shards.SHARD_BYTES", 100_000)
    monkeypatch.setattr("dsir.io.shards.SMALL_BYTES", 20_000)
    monkeypatch.setattr("dsir.io.reading.SEGMENT_BYTES", 30_000)
    monkeypatch.setattr("dsir.pipeline.cutoff_search.TASK_DOCUMENTS", 500)
    monkeypatch.setattr("dsir.pipeline.sketch_blocks.BLOCK_HASHES", 2_000)
    monkeypatch.setattr("dsir.pipeline.copy_search.PARTITION_HASHES", 3_000)


@pytest.fixture
def tiny_parts(monkeypatch):
    monkeypatch.setattr("dsir.io.spills.PART_BYTES", 40_000)
    monkeypatch.setattr("dsir.io.spills.RUN_BYTES", 10_000)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """For tests of reading and writing, which need not wait for a fit."""
    out = tmp_path_factory.mktemp("model") / "model.npz"
    with patch("dsir.reporting.kl.KL_FEATURES", SMALL_JUDGE):
        return dsir.fit(POOL, target=CONTRACTS, out=out, method="dsir", min_tokens=0, quiet=True).out


@pytest.fixture
def letters(tmp_path):
    """A tokenizer for which each character but white space is a token, so its rate differs by domain."""
    pytest.importorskip("tokenizers")
    model = {"type": "BPE", "vocab": {"?": 0}, "merges": [], "unk_token": "?"}
    truncation = {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    config = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
        "truncation": truncation,
    }
    return write(tmp_path / "letters/tokenizer.json", json.dumps(config).encode())


@pytest.fixture(scope="session")
def byte_pairs(tmp_path_factory):
    """A small tokenizer of GPT-2's kind."""
    pytest.importorskip("tokenizers")
    return write_tokenizer(tmp_path_factory.mktemp("byte-pairs"), byte_pair_definition())


@pytest.fixture
def small(tmp_path):
    """Two raw files and two targets, as strings, that data-selection gets through in a moment."""
    rows = [row for name in sorted(POOL.iterdir()) for row in lines_in(name)[:14]]
    rows.append('{"text": "ΟΔΟΣ İzmir 雨が降る。 café 😀"}\n{"text": ""}\n{"text": "one"}\n'.encode())
    raw = [
        write(tmp_path / f"raw/{k}.jsonl", b"".join(lines))
        for k, lines in enumerate((rows[::3], rows[1::3] + rows[2::3]))
    ]
    targets = [
        write(tmp_path / "target" / path.name, b"".join(lines_in(path)[:n]))
        for path, n in ((CONTRACTS, 9), (ASTRONOMY, 5))
    ]
    return list(map(str, raw)), list(map(str, targets))


@pytest.fixture
def no_processes():
    """joblib then runs its tasks in this process, where starting others would take seconds."""
    with joblib.parallel_config("sequential"):
        yield
