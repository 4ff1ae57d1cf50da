"""`dsir blend --validation`."""

import numpy as np
import pytest
from helpers import prose, records_in, snapshot, texts_in, write, write_texts
from hypothesis import given, settings
from hypothesis import strategies as st

import dsir
from dsir.batch import Batch
from dsir.features.words import Words
from dsir.filters.copies import Sketches
from dsir.filters.set_aside import SetAside


def runs_of(text):
    words = text.split()
    return {tuple(words[k : k + 8]) for k in range(len(words) - 7)}


def blend(tmp_path, out="out", shares=(1, 1), **options):
    weights = write(tmp_path / f"{out}.json", [dict(zip("ab", shares, strict=True))])
    usual = {"tokens": "150K", "validation": 6, "quiet": True}
    return dsir.blend(tmp_path / "pool", weights=weights, out=tmp_path / out, **usual | options)


def validation_of(result):
    return {name: sorted(texts_in(result.out / "validation" / name)) for name in "ab"}


@pytest.fixture
def distinct(tmp_path):
    rng = np.random.default_rng(0)
    texts = {name: [prose(rng, 40) for _ in range(rows)] for name, rows in (("a", 700), ("b", 60))}
    for name in texts:
        write_texts(tmp_path / f"pool/{name}.jsonl", texts[name])
    return texts


@pytest.mark.parametrize("options", [{}, {"dedupe": False}])
def test_no_version_of_a_validation_row_is_trained_on(tmp_path, tiny_units, options):
    rng = np.random.default_rng(0)
    rows = {"a": [], "b": []}
    for k in range(30):
        text = prose(rng, 300)
        words = text.split()
        edited = " ".join("edit" if at % 60 == 0 else word for at, word in enumerate(words))
        rows["a"] += [text, edited, f"{prose(rng, 1500)} {text}", " ".join(words[:200])]
        rows["b"] += [text, prose(rng, 300), prose(rng, 50 + k)]
    for name, texts in rows.items():
        write_texts(tmp_path / f"pool/{name}.jsonl", texts)
    result = blend(tmp_path, **options)
    validation = validation_of(result)
    assert [len(set(texts)) for texts in validation.values()] == [6, 6]
    assert all(set(validation[name]) <= set(rows[name]) for name in rows)
    training = [runs_of(text) for text in set(texts_in(result.out / "data"))]
    for runs in map(runs_of, validation["a"] + validation["b"]):
        assert max(len(runs & other) / min(len(runs), len(other)) for other in training) < 0.5
    originals = {
        (drop["shared_with"]["source"][-7], drop["shared_with"]["row"])
        for drop in records_in(result.out / "duplicates.log")
    }
    assert {rows[name][row] for name, row in originals} >= set(validation["a"])


def test_rows_are_set_aside_before_the_others_are_repeated(tmp_path, distinct):
    result = blend(tmp_path)
    validation = validation_of(result)
    training = texts_in(result.out / "data")
    assert set(training) == set(distinct["a"] + distinct["b"]) - set(validation["a"] + validation["b"])
    row = result.manifest["domains"]["b"]
    assert (row["tokens"], row["validation"]) == (75_000, {"documents": 6, "tokens": 240})
    assert row["epochs"] == 75_000 / (54 * 40)


def test_the_rows_follow_from_the_seed_and_not_from_the_mixture_or_the_workers(
    tmp_path, distinct, tiny_units
):
    first = blend(tmp_path, "first", workers=1)
    assert snapshot(blend(tmp_path, "first-again", workers=3).out / "validation") == snapshot(
        first.out / "validation"
    )
    assert validation_of(blend(tmp_path, "other", (9, 1), tokens=2000, by_domain=True)) == validation_of(
        first
    )
    assert validation_of(blend(tmp_path, "seeded", tokens=2000, seed=1)) != validation_of(first)


def test_a_small_domain_keeps_half_and_no_validation_row_is_a_leak(tmp_path, distinct, caplog):
    examples = write_texts(tmp_path / "evals.jsonl", distinct["a"][:600] + distinct["b"][:20])
    validation = validation_of(blend(tmp_path, validation=30, exclude=examples, tokens=5000))
    assert [len(texts) for texts in validation.values()] == [30, 20]
    assert not set(validation["a"] + validation["b"]) & set(texts_in(examples))
    assert "fewer validation rows: b 20" in caplog.text


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(0, 40), st.integers(0, 20), st.integers(0, 20))
def test_short_texts_are_near_copies_exactly_if_half_of_either_is_shared(
    seed, shared, more_first, more_second
):
    words = [f"w{seed}x{k}" for k in range(100)]
    texts = [words[: shared + more_first], words[:shared] + words[70 : 70 + more_second]]
    texts = [" ".join(text + [f"own{k}x{at}" for at in range(8 - len(text))]) for k, text in enumerate(texts)]
    first, second = (Sketches.of(Batch.of([text]), Words.of(Batch.of([text]))) for text in texts)
    runs = list(map(runs_of, texts))
    is_near = 2 * len(runs[0] & runs[1]) >= min(map(len, runs))
    assert SetAside.of(np.array([7]), first).originals(second).tolist() == [7 if is_near else -1]
