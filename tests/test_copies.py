"""Copies are dropped, against plain sets of runs, and give a text no advantage."""

import numpy as np
import pytest
from helpers import (
    ASTRONOMY,
    CONTRACTS,
    POOL,
    prose,
    records_in,
    run,
    snapshot,
    texts_in,
    write_texts,
)
from hypothesis import given
from hypothesis import strategies as st

import dsir
from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.features.words import Words
from dsir.filters.copies import NO_OWNER, Sketches, find_copies
from dsir.pipeline import copy_search
from dsir.runtime.ledger import Ledger
from dsir.sampling import gumbel
from dsir.scorers.model import SelectionModel

TEXTS = texts_in(POOL)


def originals_of(texts):
    batch = Batch.of(texts)
    return find_copies(Sketches.of(batch, Words.of(batch)), np.arange(len(texts))).tolist()


def edited(text, rng, share=0.02):
    words = text.split()
    for k in rng.choice(len(words), max(round(share * len(words)), 1), replace=False):
        words[k] = f"new{rng.integers(10**9)}"
    return " ".join(words)


def runs_in(text):
    words = text.split()
    return {tuple(words[at : at + 8]) for at in range(max(len(words) - 7, 1))}


# Texts of under 64 runs are sketched whole, so for them the rules are exact.
SHORT_TEXTS = st.lists(st.tuples(st.integers(0, 90), st.integers(1, 60)), max_size=7)


@given(SHORT_TEXTS)
def test_short_texts_are_copies_as_by_sets(ranges):
    texts = [" ".join(f"w{k}" for k in range(first, first + size)) for first, size in ranges]
    sets = list(map(runs_in, texts))
    expected = []
    for k, runs in enumerate(sets):
        owned = [runs & better.difference(*sets[:j]) for j, better in enumerate(sets[:k])]
        is_covered = sum(map(len, owned)) >= 0.6 * len(runs) - 1e-9
        holds = [len(part) >= max(0.6 * len(sets[j]), 0.25 * len(runs)) for j, part in enumerate(owned)]
        expected.append(is_covered or any(holds))
    assert [original != NO_OWNER for original in originals_of(texts)] == expected


@pytest.mark.parametrize("words", [60, 300, 3000])
@pytest.mark.parametrize(
    "change",
    [
        lambda text, rng: text.upper().replace(" ", ",\r\n") + "\n",
        edited,
        lambda text, rng: f"{prose(rng, 12)}\n{text}\n{prose(rng, 8)}",
        lambda text, rng: f"{prose(rng, len(text.split()) // 2)}\n{text}",
    ],
    ids=["respelled", "edited", "another header", "a whole page"],
)
@pytest.mark.parametrize("copy_first", [False, True])
def test_a_near_copy_is_found_in_either_order(words, change, copy_first):
    rng = np.random.default_rng(words)
    originals = [prose(rng, words) for _ in range(50)]
    copies = [change(text, rng) for text in originals]
    found = originals_of([*copies, *originals] if copy_first else [*originals, *copies])
    assert found[:50] == [NO_OWNER] * 50
    assert sum(np.array(found[50:]) == np.arange(50)) >= 49


def test_shared_boilerplate_makes_no_copies():
    rng = np.random.default_rng(0)
    licence = prose(rng, 200)
    files = [f"{licence} {prose(rng, 400)}" for _ in range(30)]
    assert set(originals_of([licence, *files])) == {NO_OWNER}


def test_a_text_made_of_several_better_ones_is_a_copy():
    rng = np.random.default_rng(0)
    articles = [prose(rng, 400) for _ in range(10)]
    assert originals_of([*articles, " ".join(articles)])[-1] != NO_OWNER


@pytest.mark.parametrize("text", ["buy now " * 500, "yes", "!!!", "雨" * 300])
def test_repetitive_tiny_and_wordless_texts_are_copies_of_their_equals_only(text):
    assert originals_of([text, "no", "???", text]) == [NO_OWNER] * 3 + [0]


def test_short_texts_that_differ_in_an_operator_or_a_vowel_sign_are_distinct():
    texts = ["What is 12+5?", "What is 12-5?", "x > y", "x < y", "राम ने खाना खाया", "रमा ने खून खोया"]
    assert originals_of([*texts, "what is 12 + 5\n"]) == [NO_OWNER] * 6 + [0]


@pytest.mark.parametrize("copies", [1, 3])
def test_a_dropped_page_takes_no_other_text_with_it(tmp_path, tiny_units, model, copies):
    """Whichever of A, A+C and C ranks first, both texts are selected, and once each."""
    rng = np.random.default_rng(0)
    pairs = [(prose(rng, 200), prose(rng, 200)) for _ in range(40)]
    texts = [text for a, c in pairs for text in (a, f"{a}\n{c}", c) * copies]
    out = run(
        tmp_path / "out",
        write_texts(tmp_path / "pool.jsonl", texts),
        model=model,
        fraction=1,
        temperature=1e9,
    ).out
    parts = [part for text in texts_in(out / "data") for part in text.split("\n")]
    assert sorted(parts) == sorted(text for pair in pairs for text in pair)
    selected = {record["id"] for record in records_in(out / "data")}
    assert {entry["shared_with"]["row"] for entry in records_in(out / "duplicates.log")} <= selected


@pytest.mark.parametrize("top_k", [False, True])
@pytest.mark.parametrize("target", [CONTRACTS, {CONTRACTS: 1, ASTRONOMY: 1}], ids=["one", "two"])
def test_exact_copies_leave_the_selection_of_the_distinct_texts(
    tmp_path, tiny_units, monkeypatch, target, top_k
):
    monkeypatch.setattr("dsir.runtime.exchange.BUFFER_BYTES", 20_000)
    rng = np.random.default_rng(0)
    distinct = [f"{text[:60]} {prose(rng, 20)}" for text in TEXTS[::2]]
    texts = [distinct[row] for row in rng.permutation([*range(len(distinct)), *rng.zipf(1.3, 1500) % 150])]
    pool = write_texts(tmp_path / "pool.jsonl", texts)
    out = run(tmp_path / "out", pool, target=target, docs=200, top_k=top_k).out
    log_weights = dsir.Model(out / "model.npz").score(texts).reshape(len(texts), -1).T
    taken = {}
    for k, keys in enumerate(log_weights):
        noise = 0 if top_k else gumbel(digests(Batch.of(texts))[:, 0], 0, k)
        for row in np.argsort(-(keys + noise), kind="stable"):
            if len(taken) < 200 * (k + 1) // len(log_weights):
                taken.setdefault(texts[row], row)
    assert [record["id"] for record in records_in(out / "data")] == sorted(taken.values())
    assert len(taken) == 200


@pytest.fixture
def crawl():
    """Texts, and for each the number of the page that it is a version of."""
    rng = np.random.default_rng(1)
    pages = [prose(rng, int(size)) for size in rng.integers(80, 400, 80)]
    numbers = rng.permutation([*range(80), *rng.integers(0, 30, 100)])
    return [edited(pages[k], rng, 0.005) for k in numbers], numbers


def test_the_passes_drop_what_the_search_in_memory_does_and_log_it(tmp_path, tiny_units, model, crawl):
    texts, pages = crawl
    pool = write_texts(tmp_path / "pool.jsonl", texts)
    result = run(tmp_path / "out", pool, model=model, fraction=1, top_k=True, workers=3)
    order = np.argsort(-dsir.Model(model).score(texts), kind="stable")
    expected = {
        order[k]: order[original]
        for k, original in enumerate(originals_of([texts[k] for k in order]))
        if original != NO_OWNER
    }
    entries = records_in(result.out / "duplicates.log")
    assert [entry["row"] for entry in entries] == sorted(expected)
    assert all(pages[entry["shared_with"]["row"]] == pages[entry["row"]] for entry in entries)
    assert sorted(pages[record["id"]] for record in records_in(result.out / "data")) == list(range(80))
    assert result.manifest["filtered"]["duplicate"] == result.report["duplicates"]["removed"] == 100
    assert (result.report["duplicates"]["remaining"], result.report["duplicates"]["share"]) == (0, 0)


def test_without_dedupe_copies_are_selected_and_reported(tmp_path, model, crawl):
    texts, pages = crawl
    result = run(
        tmp_path / "out", write_texts(tmp_path / "pool.jsonl", texts), model=model, docs=90, dedupe=False
    )
    repeats = 90 - len({pages[record["id"]] for record in records_in(result.out / "data")})
    duplicates = result.report["duplicates"]
    assert (duplicates["removed"], duplicates["remaining"], duplicates["share"]) == (0, repeats, repeats / 90)
    assert repeats > 10
    assert not (result.out / "duplicates.log").exists()


def test_workers_and_units_do_not_change_the_result(tmp_path, request, model, crawl):
    pool = write_texts(tmp_path / "pool.jsonl.zst", crawl[0])
    whole = run(tmp_path / "whole", pool, model=model, docs=30, temperature=100, workers=1)
    request.getfixturevalue("tiny_units")
    cut = run(tmp_path / "cut", pool, model=model, docs=30, temperature=100, workers=3)
    for name in "data/part-00000.jsonl", "duplicates.log", "report.json":
        assert snapshot(cut.out)[name] == snapshot(whole.out)[name]


@pytest.mark.parametrize("change", [lambda text, rng: text, edited], ids=["exact", "near"])
def test_a_text_with_many_copies_has_the_chance_of_one_with_none(tmp_path, model, change):
    """Six of the 60 copied texts are expected. A draw for each copy would take most."""
    rng = np.random.default_rng(0)
    texts = [prose(rng, 100) for _ in range(3000)]
    copies = [change(text, rng) for text in texts[:60] for _ in range(50)]
    pool = write_texts(tmp_path / "pool.jsonl", [*texts, *copies])
    result = run(tmp_path / "out", pool, model=model, docs=300, temperature=1e9)
    ids = np.array([record["id"] for record in records_in(result.out / "data")])
    assert len(ids) == 300
    assert 1 <= np.count_nonzero((ids < 60) | (ids >= 3000)) <= 14


@pytest.mark.parametrize("method", ["match", "dsir"])
def test_copies_do_not_steer_the_fit(tmp_path, monkeypatch, method):
    # Which passages the classifier draws depends on the order of the sample, so its input is compared.
    negatives = []

    def classifier_table(features, target, pool):
        negatives.append(sorted(pool[k].rstrip() for k in range(len(pool))))
        return np.zeros(features.buckets)

    monkeypatch.setattr("dsir.scorers.match.classifier_table", classifier_table)
    rng = np.random.default_rng(0)
    texts = [f"{text[:200]} {prose(rng, 80)}" for text in TEXTS[::5]]
    copies = [text + "\n" * (k % 3) for text in texts[:20] for k in range(30)]
    models = []
    for name, rows in ("clean", texts), ("copied", texts + copies):
        pool = write_texts(tmp_path / f"{name}.jsonl", rows)
        out = dsir.fit(
            pool, target=CONTRACTS, docs=30, method=method, out=tmp_path / f"{name}.npz", quiet=True
        ).out
        models.append(SelectionModel.load(out))
    assert negatives == ([sorted(texts)] * 2 if method == "match" else [])
    np.testing.assert_array_equal(models[0].pool_counts, models[1].pool_counts)
    np.testing.assert_allclose(models[0].scorer.tables, models[1].scorer.tables, rtol=1e-3, atol=1e-3)


def test_a_search_that_is_cut_short_resumes_even_if_a_work_file_is_lost(tmp_path, monkeypatch, model, crawl):
    pool = write_texts(tmp_path / "pool.jsonl", crawl[0])
    wanted = snapshot(run(tmp_path / "unbroken", pool, model=model, docs=50).out)

    def interrupt(self, task, progress):
        interrupt.inbox = task.inbox
        raise KeyboardInterrupt

    def only_for_later_searches(self, task, progress, send=copy_search._Passes.send_hashes):
        assert task.searched[0].first_found
        return send(self, task, progress)

    for name in "resumed", "lost":
        with monkeypatch.context() as patch:
            patch.setattr(copy_search._Passes, "send_pairs", interrupt)
            with pytest.raises(KeyboardInterrupt):
                run(tmp_path / name, pool, model=model, docs=50)
        with monkeypatch.context() as patch:
            if name == "lost":
                Ledger(tmp_path / name / ".work").drop(interrupt.inbox.keys[0])
                with pytest.raises(dsir.DsirError, match="Run again"):
                    run(tmp_path / name, pool, model=model, docs=50)
            else:
                patch.setattr(copy_search._Passes, "send_hashes", only_for_later_searches)
            assert snapshot(run(tmp_path / name, pool, model=model, docs=50).out) == wanted
