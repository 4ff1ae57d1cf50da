"""What a large pool's sample says must hold for all of it, even when it is sorted by domain."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import CONTRACTS, write

import dsir
from dsir.features import twin
from dsir.features.ngrams import Features
from dsir.pipeline import score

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


def write_files(folder, records, count, suffix):
    """Deal the records out to files, so that each has the order of the whole."""
    for k in range(count):
        path = folder / f"{k:03d}.{suffix}"
        if suffix == "parquet":
            folder.mkdir(exist_ok=True)
            pq.write_table(pa.Table.from_pylist(records[k::count]), path, write_batch_size=50)
        else:
            write(path, records[k::count])


@pytest.fixture
def short_heads(monkeypatch, small_limits):
    monkeypatch.setattr("dsir.io.shards.SMALL_BYTES", 1_000)
    monkeypatch.setattr("dsir.pipeline.sorted_files.HEAD_BYTES", 5_000)


@pytest.mark.parametrize(
    ("count", "suffix"),
    [(1, "jsonl.gz"), (20, "jsonl.zst"), (150, "jsonl.zst"), (150, "jsonl.gz"), (20, "parquet")],
)
def test_files_that_are_each_sorted_by_domain_are_sampled_evenly(tmp_path, short_heads, count, suffix):
    write_files(tmp_path / "pool", sorted_pool(), count, suffix)
    counted = counted_rows(tmp_path)
    np.testing.assert_allclose(counted / counted.sum(), list(SHARES.values()), atol=0.06)


def test_small_sorted_files_are_sampled_evenly_without_a_probe(tmp_path, small_limits, caplog):
    caplog.set_level("INFO")
    write_files(tmp_path / "pool", sorted_pool(), 200, "jsonl.zst")
    counted = counted_rows(tmp_path)
    np.testing.assert_allclose(counted / counted.sum(), list(SHARES.values()), atol=0.04)
    assert "sorted" not in caplog.text


def test_files_whose_words_drift_with_the_date_are_sampled_evenly(tmp_path, short_heads):
    rng = np.random.default_rng(0)
    chances = np.repeat(np.linspace(0.2, 0.6, ROWS), WORDS).reshape(ROWS, WORDS)
    words = np.where(rng.random(chances.shape) < chances, "alpha", "beta_")
    write_files(tmp_path / "pool", [{"text": " ".join(row)} for row in words], 12, "jsonl.zst")
    counted = counted_rows(tmp_path)
    assert counted[0] / counted.sum() == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_fit_and_select_find_the_same_model_and_say_if_files_are_sorted(
    tmp_path, short_heads, caplog, is_sorted
):
    caplog.set_level("INFO")
    records = sorted_pool()
    if not is_sorted:
        np.random.default_rng(0).shuffle(records)
    write_files(tmp_path / "pool", records, 12, "jsonl.zst")
    options = {
        "target": CONTRACTS,
        "fraction": 0.1,
        "method": "dsir",
        "min_tokens": 0,
        "dedupe": False,
        "quiet": True,
    }
    dsir.select(tmp_path / "pool", out=tmp_path / "out", **options)
    assert ("files are sorted" in caplog.text) == is_sorted
    assert "Scores reused" not in caplog.text
    dsir.fit(tmp_path / "pool", out=tmp_path / "model.npz", **options)
    assert (tmp_path / "model.npz").read_bytes() == (tmp_path / "out/model.npz").read_bytes()


def test_a_long_file_is_given_up_once_it_is_plainly_sorted(tmp_path, monkeypatch, short_heads):
    write_files(tmp_path / "pool", sorted_pool()[::-1], 1, "jsonl.zst")
    documents = []
    real = score._score_batch
    monkeypatch.setattr(
        score, "_score_batch", lambda *arguments: documents.append(len(arguments[1])) or real(*arguments)
    )
    counted = counted_rows(tmp_path)
    np.testing.assert_allclose(counted / counted.sum(), list(SHARES.values()), atol=0.03)
    assert 0.2 < sum(documents) / ROWS < 0.5  # the first domain is a fifth of the file
