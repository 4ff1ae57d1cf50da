"""The default rule: its fixed point, its rounds, and what it must and must not select."""

import json
from collections import Counter

import numpy as np
import pytest
from helpers import (
    ASTRONOMY,
    CONTRACTS,
    POOL,
    ROOT,
    noise_of,
    records_in,
    run,
    table_in,
    texts_in,
    topic_text,
    write_texts,
)
from hypothesis import example, given
from hypothesis import strategies as st

import dsir
from dsir.batch import Batch
from dsir.features import twin
from dsir.features.ngrams import KINDS, Features
from dsir.features.tally import FAR
from dsir.pipeline.sample import PoolSampler
from dsir.sampling import gumbel, inclusion_probabilities
from dsir.scorers.contrast import classifier_table, pool_passages, target_passages
from dsir.scorers.model import SelectionModel

TEXTS = texts_in(POOL)


def fresh_buckets(text, features):
    row = twin.buckets(text, features)
    return np.array(row, int)[np.array(twin.is_fresh(row, features), bool)]


def novel_ngrams(text, features):
    return sum(twin.is_fresh(twin.buckets(text, features), features, FAR))


@pytest.mark.parametrize("kind", KINDS)
@example(
    [" ".join(f"w{k % period}" for k in range(2 * period)) for period in (256, 257, 4096, 4097)], 1, 1 << 22
)
@given(
    st.lists(st.text("ab c.", max_size=120), max_size=4),
    st.integers(1, 3),
    st.sampled_from([1, 24, 64, 1 << 16]),
)
def test_fresh_ngrams_are_the_twins(kind, texts, ngrams, buckets):
    features = Features(kind, ngrams, buckets)
    walked = features.extract(Batch.of(texts), fresh=True, listing=True)
    wanted = [fresh_buckets(text, features).tolist() for text in texts]
    assert [row.tolist() for row in np.split(walked.listed, walked.bounds[1:-1])][: len(texts)] == wanted
    assert walked.novel.tolist() == [novel_ngrams(text, features) for text in texts]


def test_inclusion_is_what_the_draw_does():
    rng = np.random.default_rng(0)
    logits, sizes = rng.normal(0, 2, 400), rng.integers(1, 9, 400)
    taken = np.zeros(400)
    for seed in range(2000):
        order = np.argsort(-logits - gumbel(np.arange(400), seed, 0))
        taken[order[np.cumsum(sizes[order]) <= 500]] += 1 / 2000
    np.testing.assert_allclose(inclusion_probabilities(logits, sizes, np.ones(400), 500)[0], taken, atol=0.04)


@pytest.fixture(scope="module")
def dense():
    """Each row's counts, tokens and novelty, by the twin."""
    features = Features(buckets=4096)
    x = np.array([np.bincount(fresh_buckets(text, features), minlength=4096) for text in TEXTS])
    tokens = np.array([len(twin.tokens(text, "fast")) for text in TEXTS])
    return x, tokens, np.array([novel_ngrams(text, features) for text in TEXTS]) / (2 * tokens - 1)


@pytest.mark.parametrize("fraction", [0.5, 0.1, 0.01])
def test_the_table_is_a_fixed_point_of_its_formula(tmp_path, dense, fraction, monkeypatch):
    """Worked out again with dense matrices, from the stored model and the classifier's weights alone."""
    x, tokens, novelty = dense
    fitted = []

    def recorded(*arguments):
        fitted.append(classifier_table(*arguments))
        return fitted[-1].copy()

    monkeypatch.setattr("dsir.scorers.match.classifier_table", recorded)
    run(tmp_path, target=[CONTRACTS, ASTRONOMY], fraction=fraction, buckets=4096, dedupe=False)
    model = np.load(tmp_path / "model.npz")
    usual = json.loads(str(model["header"]))["usual_novelty"][0]
    average = x.sum(0) / x.sum()
    neutral = max(int(0.4 * np.median(x.sum(1))), 30)

    def spread(table):
        return np.sqrt(np.mean((x @ (table - average @ table) / (x.sum(1) + 30)) ** 2))

    def log_weights(table):
        means = (x + neutral * average) @ table / (x.sum(1) + neutral)
        return np.minimum(means, means * np.interp(novelty, [0.3 * usual, usual], [0, 1])) / 0.03

    logits = log_weights(model["tables"][0])
    have = inclusion_probabilities(logits, tokens, np.ones(len(x)), fraction * tokens.sum())[0] @ x
    s, q, p = have + 0.1 * fraction * x.sum(0) + 0.5, x.sum(0) + 0.5, model["target_counts"][0]
    s, q, p = s / s.sum(), q / q.sum(), p / p.sum()
    ratios = np.log(0.8 * p / q + 0.2)
    classifier = (fitted[0] - average @ fitted[0]) * min(spread(ratios), 0.15) / spread(fitted[0])
    again = log_weights(2 * ratios + 3 * classifier + 3 * p / s)
    order = np.argsort(-logits - noise_of(TEXTS))
    rows = np.sort(order[np.cumsum(tokens[order]) <= fraction * tokens.sum()])
    assert np.sqrt(np.mean((again - logits)[rows] ** 2)) < 0.1
    assert texts_in(tmp_path / "data") == [TEXTS[row] for row in rows]
    np.testing.assert_allclose([entry["log_weight"] for entry in table_in(tmp_path / "index")], logits[rows])


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    """A pool of ten topics, and a target that is three parts `a` to one part `b`."""
    folder, rng = tmp_path_factory.mktemp("topics"), np.random.default_rng(0)
    write_texts(folder / "pool.jsonl", [topic_text(rng, "abcdefghij"[k % 10], 60) for k in range(12_000)])
    write_texts(folder / "target.jsonl", [topic_text(rng, "aaab"[k % 4], 60) for k in range(600)])
    return folder


def topics_in(out):
    return Counter(min(word[0] for word in text.split()) for text in texts_in(out / "data"))


def test_a_mixed_target_gets_its_mix_where_the_papers_rule_takes_one_part(tmp_path, topics):
    options = {"target": topics / "target.jsonl", "docs": 400, "min_tokens": 0}
    ours, papers = (run(tmp_path / m, topics / "pool.jsonl", method=m, **options) for m in ("match", "dsir"))
    assert topics_in(papers.out)["b"] < 10
    assert topics_in(ours.out).keys() == {"a", "b"}
    assert 40 < topics_in(ours.out)["b"] < 130
    assert ours.report["kl_reduction"] > papers.report["kl_reduction"]


def test_shares_set_each_targets_part(tmp_path):
    run(tmp_path, target={CONTRACTS: 1, ASTRONOMY: 4}, tokens=10_000)
    tokens = Counter()
    for entry, record in zip(table_in(tmp_path / "index"), records_in(tmp_path / "data"), strict=True):
        tokens[record["meta"]["domain"]] += entry["tokens"]
    assert tokens == pytest.approx({"contracts": 2000, "astronomy": 8000}, abs=500)


@pytest.mark.parametrize("docs", [6000, 400, 24, 1])
@pytest.mark.parametrize("whole_bytes", [1 << 30, 100_000])
def test_rounds_in_little_memory_do_as_well_as_the_whole_pool(
    tmp_path, topics, monkeypatch, docs, whole_bytes
):
    options = {"target": topics / "target.jsonl", "docs": docs, "buckets": 4096}
    wanted = run(tmp_path / "whole", topics / "pool.jsonl", **options).report
    for name, value in {"KEPT_BYTES": 300_000, "SAMPLE_BYTES": 400_000, "WHOLE_BYTES": whole_bytes}.items():
        monkeypatch.setattr(f"dsir.pipeline.sample.{name}", value)
    monkeypatch.setattr("dsir.pipeline.sample._SAMPLE_BYTES_PER_BUCKET", 0)
    monkeypatch.setattr("dsir.io.sample_plan.WINDOW_BYTES", 4_000)
    monkeypatch.setattr("dsir.scorers.base.ENOUGH_BYTES", 20_000)
    monkeypatch.setattr("dsir.scorers.match._GROWTH", 4)
    samples = []
    read = PoolSampler._read

    def recorded(*arguments):
        samples.append(read(*arguments))
        return samples[-1]

    monkeypatch.setattr(PoolSampler, "_read", recorded)
    found = run(tmp_path / "rounds", topics / "pool.jsonl", **options).report
    assert found["kl_selected"] < wanted["kl_selected"] + 0.03
    assert max(sample.kept.cost for sample in samples) < 1.5 * 300_000 + 1000
    # Half of the first sample is enough to fit on. A smaller budget needs more rounds, and the smallest the
    # whole pool.
    assert (len(samples) > 1) == (docs < 6000)
    assert samples[-1].is_whole_pool == (docs < 400 or whole_bytes > 100_000)
    assert SelectionModel.load(tmp_path / "rounds/model.npz").budget_share == pytest.approx(
        docs / 12_000, rel=0.1
    )


@pytest.mark.parametrize("fraction", [0.1, 0.005])
@pytest.mark.parametrize("options", [{}, {"ngrams": 3}, {"buckets": 10_000}, {"chunk": 50}], ids=str)
def test_spam_from_the_targets_own_words_is_not_selected(tmp_path, topics, fraction, options):
    words = " ".join(texts_in(topics / "target.jsonl")).split()
    passages = [" ".join(words[at : at + size]) for size in (3, 15, 100, 400) for at in (0, 1000, 2000)]
    spam = [f"{passage}\n" * times for passage in passages for times in (10, 25)]
    pool = [topics / "pool.jsonl", write_texts(tmp_path / "spam.jsonl", spam)]
    run(tmp_path / "out", pool, target=topics / "target.jsonl", fraction=fraction, **options)
    assert {entry["source"] for entry in table_in(tmp_path / "out/index")} == {str(pool[0])}
    found = topics_in(tmp_path / "out")
    assert found["a"] + found["b"] > 0.9 * found.total()


@pytest.fixture
def logs():
    rng = np.random.default_rng(0)
    return ["".join(f"GET /index status {rng.integers(200, 204)} ok\n" for _ in range(60)) for _ in range(60)]


@pytest.mark.parametrize("chunk", [None, 100])
def test_a_repetitive_target_lets_no_spam_in_for_another(tmp_path, topics, logs, chunk):
    spam = [f"{text}\n" * 10 for text in texts_in(topics / "target.jsonl")[:20]]
    pool = [topics / "pool.jsonl", write_texts(tmp_path / "more.jsonl", [*logs[:30], *spam])]
    targets = {topics / "target.jsonl": 9, write_texts(tmp_path / "logs.jsonl", logs[30:]): 1}
    run(tmp_path / "out", pool, target=targets, docs=100, chunk=chunk, dedupe=False, decontaminate=False)
    found = Counter(
        (e["target"], e["source"] == str(pool[1]), e["row"] < 30) for e in table_in(tmp_path / "out/index")
    )
    assert (found[1, True, True], found[0, True, False]) == (10, 0)


def test_text_that_is_repetitive_by_nature_is_selected_for_a_target_like_it(tmp_path, logs):
    pool = write_texts(tmp_path / "pool.jsonl", [*TEXTS, *logs[:30]])
    run(
        tmp_path / "out",
        pool,
        target=write_texts(tmp_path / "target.jsonl", logs[30:]),
        docs=30,
        dedupe=False,
        decontaminate=False,
    )
    assert texts_in(tmp_path / "out/data") == logs[:30]


@pytest.mark.parametrize(("vocabulary", "fewest"), [(2000, 11), (100, 11), (30, 1)])
def test_selection_follows_the_topic_at_every_length(tmp_path, vocabulary, fewest):
    """5,000 words from a vocabulary of 30 are so repetitive that they lose most of their score."""
    rng = np.random.default_rng(0)
    kinds = [(topic, words) for topic in "abc" for words in (10, 100, 5000) for _ in range(20)]
    pool = write_texts(tmp_path / "pool.jsonl", [topic_text(rng, *kind, vocabulary) for kind in kinds])
    target = write_texts(
        tmp_path / "target.jsonl", [topic_text(rng, "a", 100, vocabulary) for _ in range(100)]
    )
    run(tmp_path / "out", pool, target=target, docs=60)
    taken = Counter(kinds[record["id"]] for record in records_in(tmp_path / "out/data"))
    assert min(taken["a", words] for words in (10, 100, 5000)) >= fewest
    assert all(taken["a", words] > taken[topic, words] for topic, words in kinds if topic != "a")


@pytest.mark.full_report
def test_a_five_row_target_beats_random_and_is_warned_of(tmp_path, caplog):
    rows = texts_in(ASTRONOMY)
    target, heldout = write_texts(tmp_path / "t.jsonl", rows[:5]), write_texts(tmp_path / "h.jsonl", rows[5:])
    report = run(tmp_path / "out", target=target, heldout=heldout, docs=50).report
    assert report["interval"][0] > 0
    assert {record["meta"]["domain"] for record in records_in(tmp_path / "out/data")} == {"astronomy"}
    assert "too small to trust" in caplog.text
    caplog.clear()
    run(tmp_path / "large", target=ASTRONOMY, docs=50)
    assert "too small" not in caplog.text


@pytest.mark.parametrize("language", ["chinese", "japanese"])
def test_a_target_without_spaces_selects_its_language(tmp_path, language):
    rng = np.random.default_rng(0)
    han, kana = [chr(0x4E00 + k) for k in range(600)], [chr(0x3042 + k) for k in range(80)]
    letters = {"chinese": han, "japanese": kana * 3 + han[:200]}

    def rows(name, count):
        return ["".join(rng.choice(letters[name], 150)) + "。" for _ in range(count)]

    each = {name: rows(name, 60) for name in letters}
    pool = write_texts(tmp_path / "pool.jsonl", [*TEXTS, *each["chinese"], *each["japanese"]])
    run(tmp_path / "out", pool, target=write_texts(tmp_path / "target.jsonl", rows(language, 40)), docs=60)
    assert texts_in(tmp_path / "out/data") == each[language]


def test_temperature_divides_the_scores_and_a_high_one_is_random(tmp_path):
    model = dsir.fit(POOL, target=CONTRACTS, docs=80, out=tmp_path / "model.npz", quiet=True).out
    for name, temperature in {"usual": None, "twice": 0.06}.items():
        run(tmp_path / name, model=model, docs=80, temperature=temperature, top_k=True, dedupe=False)
    usual, twice = (
        [entry["log_weight"] for entry in table_in(tmp_path / n / "index")] for n in ("usual", "twice")
    )
    np.testing.assert_allclose(usual, 2 * np.array(twice))
    dsir.score(POOL, model=model, out=tmp_path / "scores", quiet=True)
    assert sorted(entry["log_weight"] for entry in table_in(tmp_path / "scores/scores"))[-80:] == sorted(
        usual
    )
    run(tmp_path / "hot", model=model, docs=80, temperature=1e6, dedupe=False)
    rows = np.sort(np.argsort(-noise_of(TEXTS))[:80])
    assert texts_in(tmp_path / "hot/data") == [TEXTS[row] for row in rows]


def test_a_model_says_when_it_was_fitted_for_another_run(tmp_path, caplog):
    model = dsir.fit(
        POOL, target=CONTRACTS, fraction=0.4, quality_filter=True, out=tmp_path / "m.npz", quiet=True
    ).out
    run(tmp_path / "like", model=model, fraction=0.2, quality_filter=True)
    assert "was fitted" not in caplog.text
    run(tmp_path / "unlike", model=model, fraction=0.01)
    assert "fitted to select 40% of a pool" in caplog.text
    assert "fitted with --quality-filter" in caplog.text


def test_the_classifier_is_scikit_learns(monkeypatch):
    from sklearn.linear_model import LogisticRegression

    monkeypatch.setattr("dsir.scorers.contrast._POOL_PASSAGES", 150)
    monkeypatch.setattr("dsir.scorers.contrast._TOLERANCE", 1e-10)
    features = Features(buckets=512)
    target = Batch.of(texts_in(CONTRACTS)[:30])
    wanted = target_passages(target)
    passages = Batch.join([wanted, pool_passages(Batch.of(TEXTS), wanted.sizes)])
    x = np.array([np.bincount(fresh_buckets(text, features), minlength=512) for text in passages])
    rows = x / np.sqrt(x.sum(1, keepdims=True) + 1)
    scales = (rows.sum(0) + 1) ** -0.5
    scales /= np.sqrt((x / (x.sum(1, keepdims=True) + 1) @ scales**2).mean())
    peer = LogisticRegression(C=10, class_weight="balanced", solver="newton-cholesky", tol=1e-10)
    peer.fit(rows * scales, np.arange(len(x)) < len(wanted))
    table = classifier_table(features, target, Batch.of(TEXTS))
    np.testing.assert_allclose(table, peer.coef_[0] * scales, atol=1e-3)


@given(
    st.lists(st.text("a é漢🙂", max_size=30), min_size=1, max_size=5),
    st.lists(st.integers(1, 40), min_size=1),
)
def test_pool_passages_are_whole_characters_of_their_documents(texts, sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dsir.scorers.contrast._POOL_PASSAGES", 20)
        passages = pool_passages(Batch.of(texts), np.array(sizes))
    assert len(passages) == 20
    for k, passage in enumerate(passages):
        text = texts[k * len(texts) // 20]
        size = min(sizes[k % len(sizes)], len(text.encode()))
        assert passage in text
        assert size - 6 <= len(passage.encode()) <= size


@pytest.mark.parametrize(("target", "pool"), [([], ["a"]), (["a"], []), ([""], [""]), ([" "], [" "])])
def test_a_classifier_without_text_has_no_weights(target, pool):
    assert not classifier_table(Features(buckets=8), Batch.of(target), Batch.of(pool)).any()


def test_a_few_of_the_targets_words_do_not_outrank_a_page_on_its_topic(tmp_path):
    rng = np.random.default_rng(0)
    others = [topic_text(rng, "bcdefg"[k % 6], 400) for k in range(120)]
    pages = [topic_text(rng, "a", 200) + " " + topic_text(rng, "b", 200) for _ in range(5)]
    scraps = [topic_text(rng, "a", 20) for _ in range(5)]
    pool = write_texts(tmp_path / "pool.jsonl", [*others, *pages, *scraps])
    target = write_texts(tmp_path / "target.jsonl", [topic_text(rng, "a", 30) for _ in range(300)])
    run(tmp_path / "out", pool, target=target, docs=20)
    model = dsir.Model(tmp_path / "out/model.npz")
    assert model.score(pages).min() > model.score(scraps).max()


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_model_scores_by_its_formats_formula(version):
    path = ROOT / f"tests/stored/model-format-{version}.npz"
    with np.load(path) as stored:
        assert stored["format_version"] == version
        header = json.loads(str(stored["header"]))
        table = stored["tables"][0]
    count = 30 if version == 3 else header["neutral_ngrams"]
    value = 0 if version == 3 else header["neutral_values"][0]
    text = "The tenant shall pay the rent, and the landlord shall keep the roof in good repair."
    buckets = fresh_buckets(text, Features(buckets=len(table)))
    wanted = (table[buckets].sum() + count * value) / (len(buckets) + count) / 0.03
    assert dsir.Model(path).score([text]).ravel()[0] == pytest.approx(wanted)
