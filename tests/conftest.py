import json

import pytest
from helpers import write
from hypothesis import HealthCheck, settings

# No deadline: a test's first example may wait for the compiler.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def tiny_units(monkeypatch):
    """Shrink blocks, shards and segments, so that the sample data crosses every kind of boundary."""
    monkeypatch.setattr("dsir.corpus.stream.BLOCK_BYTES", 9_000)
    monkeypatch.setattr("dsir.corpus.stream._SHORT_GAP", 700)
    monkeypatch.setattr("dsir.corpus.shards.SHARD_BYTES", 100_000)
    monkeypatch.setattr("dsir.corpus.shards.SMALL_BYTES", 20_000)
    monkeypatch.setattr("dsir.jobs.passes.scoring.SEGMENT_BYTES", 30_000)
    monkeypatch.setattr("dsir.jobs.passes.copies.SEGMENT_ROWS", 500)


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
