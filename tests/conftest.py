import pytest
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
