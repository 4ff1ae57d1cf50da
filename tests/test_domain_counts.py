"""The counts of a pool's domains, and the sample that a mixture is learned from."""

import numpy as np
import pytest
from helpers import texts_in, write_texts

from dsir.io.records import Reader
from dsir.mixture.counts import count_domains
from dsir.mixture.domains import Domains
from dsir.proxies.pieces import PIECE_BYTES
from dsir.runtime.executor import Threads
from dsir.runtime.ledger import Ledger


def samples(pool, work, max_bytes):
    domains = Domains.find(pool, Reader())
    with Threads(1, True) as threads:
        counts = count_domains(domains, max_bytes, Ledger(work), threads)
    return {name: list(counts.sample(name)) for name in counts.sizes}


def numbered(pool, name, parts):
    for part in range(parts):
        write_texts(pool / name / f"{part}.jsonl", [f"{part} {row} {'x' * 90}" for row in range(400)])
    return pool


def test_the_sample_is_bounded_and_from_the_whole_domain(tmp_path, tiny_units):
    sampled = samples(numbered(numbered(tmp_path / "pool", "a", 10), "b", 1), tmp_path / "work", 200_000)
    assert len(sampled["b"]) == 400
    assert 50_000 < len("".join(sampled["a"])) < 101_000
    parts = np.bincount([int(text.split()[0]) for text in sampled["a"]])
    assert parts == pytest.approx([len(sampled["a"]) / 10] * 10, rel=0.4)


def test_the_sample_depends_on_the_distinct_texts_alone(tmp_path, tiny_units):
    pool = numbered(tmp_path / "pool", "a", 5)
    other = write_texts(tmp_path / "a.jsonl.zst", texts_in(pool / "a")[::-1] * 3)
    assert samples(other, tmp_path / "work", 50_000) == samples(pool, tmp_path / "work", 50_000)


def test_every_row_is_in_the_histogram_of_lengths_however_the_pool_is_cut(tmp_path, tiny_units):
    write_texts(tmp_path / "pool/a.jsonl", ["", "word " * 10, "word " * 1000] * 200)
    domains = Domains.find(tmp_path / "pool", Reader())
    for _ in ("counted", "from the ledger"):
        with Threads(1, True) as threads:
            lengths = count_domains(domains, 0, Ledger(tmp_path / "work"), threads).lengths["a"]
        assert lengths[lengths.any(axis=1)].tolist() == [[200, 0], [200, 2000], [200, 200_000]]


def test_a_long_row_is_cut_between_characters(tmp_path):
    text = "".join(np.random.default_rng(0).choice(list("aé数😀"), 20_000))
    pieces = samples(write_texts(tmp_path / "a.jsonl", [text, text]), tmp_path / "work", 1 << 20)["a"]
    assert "".join(pieces) == text
    assert max(len(piece.encode()) for piece in pieces) <= PIECE_BYTES + 3


def test_a_pool_that_shrank_is_sampled_as_if_afresh(tmp_path, tiny_units):
    pool = numbered(tmp_path / "pool", "a", 10)
    samples(pool, tmp_path / "work", 50_000)
    for part in range(7):
        (pool / f"a/{part}.jsonl").unlink()
    assert samples(pool, tmp_path / "work", 50_000) == samples(pool, tmp_path / "fresh", 50_000)
