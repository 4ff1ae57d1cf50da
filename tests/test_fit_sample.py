"""What a large pool's sample says must hold for all of it, even when it is sorted by domain."""

import numpy as np
import pytest
from helpers import CONTRACTS, write

import dsir
from dsir.features import twin
from dsir.features.ngrams import Features

SHARES = {"alpha": 0.5, "beta_": 0.3, "gamma": 0.2}
ROWS, WORDS = 20_000, 20


@pytest.fixture
def small_limits(monkeypatch, tiny_units):
    monkeypatch.setattr("dsir.io.sample_plan.WINDOW_BYTES", 1_000)
    monkeypatch.setattr("dsir.pipeline.sample.WHOLE_BYTES", 200_000)
    monkeypatch.setattr("dsir.pipeline.sample.SAMPLE_BYTES", 300_000)
    monkeypatch.setattr("dsir.pipeline.sample._SAMPLE_BYTES_PER_BUCKET", 0)


def sorted_pool(padding=""):
    rng = np.random.default_rng(0)
    words = [word for word, share in SHARES.items() for _ in range(int(share * ROWS))]
    return [{"id": rng.bytes(30).hex(), "text": f"{word} " * WORDS, "padding": padding} for word in words]


def counted_rows(tmp_path):
    dsir.fit(
        tmp_path / "pool",
        target=CONTRACTS,
        method="dsir",
        ngrams=1,
        dedupe=False,
        out=tmp_path / "model.npz",
        quiet=True,
    )
    counts = np.load(tmp_path / "model.npz")["pool_counts"]
    return np.array([counts[twin.buckets(word, Features())[0]] for word in SHARES]) / WORDS


@pytest.mark.parametrize(
    "suffixes",
    [[""], [".zst"], [".gz"] * 3, [".zst"] * 100, [""] * 500, ["", ".zst"]],
    ids=lambda s: f"{len(s)}{s[-1]}",
)
def test_a_large_pool_is_sampled_evenly(tmp_path, small_limits, suffixes):
    records = sorted_pool()
    for k, rows in enumerate(np.array_split(np.arange(ROWS), len(suffixes))):
        write(tmp_path / f"pool/{k:03d}.jsonl{suffixes[k]}", [records[row] for row in rows])
    counted = counted_rows(tmp_path)
    assert 0.03 < counted.sum() / ROWS < 0.2
    np.testing.assert_allclose(counted / counted.sum(), list(SHARES.values()), atol=0.03)


def test_little_text_among_much_else_is_counted_whole(tmp_path, small_limits):
    write(tmp_path / "pool/a.jsonl", sorted_pool("x" * 1000)[::20])
    assert counted_rows(tmp_path).tolist() == [share * ROWS / 20 for share in SHARES.values()]


def test_a_small_pool_that_hardly_compresses_is_counted_whole(tmp_path, small_limits):
    rng = np.random.default_rng(0)
    for k in range(100):
        write(tmp_path / f"pool/{k}.jsonl.gz", [{"text": rng.bytes(95).hex()} for _ in range(10)])
    counted_rows(tmp_path)
    assert np.load(tmp_path / "model.npz")["pool_counts"].sum() == 1000
