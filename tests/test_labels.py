"""Fitting to labels and to good and bad examples: the vectors, the solvers, the fit and its figures."""

import csv
import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prose, topic_text, write, write_texts
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse, stats
from sklearn import linear_model, metrics

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.features.documents import Documents
from dsir.features.ngrams import KINDS, Features, token_counts
from dsir.io.records import Reader
from dsir.io.sources import Source
from dsir.logs import recording_warnings
from dsir.pipeline.labelled import fit_to_examples, fit_to_labels
from dsir.reporting import page
from dsir.reporting.validation import figures
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Threads
from dsir.scorers.damped import damped_rows, damped_sums
from dsir.scorers.labels import LabelsScorer
from dsir.scorers.regression import Ridge, SparseMatrix, SparseRows, fit_logistic
from dsir.scorers.validation import Validation

FEATURES = Features(buckets=4096)


@pytest.fixture(autouse=True)
def brief_top_ngrams(monkeypatch):
    monkeypatch.setattr("dsir.pipeline.labelled.STORED_NGRAMS", 3)


def graded(rng, grade, words=60):
    """A text in which `grade` quarters of the words are on the topic "good", and the rest on "bad"."""
    good = words * grade // 4
    return f"{topic_text(rng, 'good', good, 60)} {topic_text(rng, 'bad', words - good, 60)}".strip()


def graded_rows(count=150, seed=0, label=lambda grade: grade):
    rng = np.random.default_rng(seed)
    return [{"text": graded(rng, k % 5), "y": label(k % 5)} for k in range(count)]


def fit(path, label=None, field="y", on_error="fail", workers=1):
    with Threads(workers, quiet=True) as executor:
        return fit_to_labels(Source.find(path, Reader(on_error=on_error)), field, label, FEATURES, executor)


def fit_examples(folder, good, bad):
    sides = {"good": good, "bad": bad}
    sources = [[Source.find(write_texts(folder / f"{k}.jsonl", v), Reader())] for k, v in sides.items()]
    with Threads(1, quiet=True) as executor:
        return fit_to_examples(*sources, FEATURES, executor)


def scores_of(scorer, texts, chunk=None):
    return scorer.score(Documents.of(Batch.of(texts), chunk))[0][0]


def key_of(fitted):
    return cache_key(fitted.scorer, fitted.validation, fitted.top_ngrams, fitted.documents, fitted.tokens)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return fit(write(tmp_path_factory.mktemp("labels") / "rows.jsonl", graded_rows(300)))


def plain_vector(words, features):
    """The vector of a text of plain words, as docs/methods.md defines it."""
    windows = max(math.ceil(len(words) / 512), 1)
    listed = features.extract(Batch.of([" ".join(words)]), listing=True).listed.tolist()
    vector = np.zeros(features.buckets)
    squares = 0
    for k in range(windows):
        window = listed[k * len(words) // windows : (k + 1) * len(words) // windows]
        for bucket, count in Counter(window).items():
            value = round(math.log1p(count) * 40) / 40
            vector[bucket] += value
            squares += value**2
    for bucket in listed[len(words) :]:
        vector[bucket] += 0.275
        squares += 0.275**2
    return vector / windows / math.sqrt(squares / windows + 30)


@settings(max_examples=40)
@example([40_000, 30_000], 170, FEATURES)  # the counts wrap around
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 17, 511, 512, 513, 1025, 2600]), max_size=4),
    st.sampled_from([1, 5, 3000]),
    st.builds(Features, st.sampled_from(KINDS), st.integers(1, 4), st.sampled_from([1, 64, 4096, 70_000])),
)
def test_the_kernels_give_the_vectors_of_plain_python(lengths, vocabulary, features):
    rng = np.random.default_rng(0)
    texts = [[f"w{k}" for k in rng.integers(vocabulary, size=length)] for length in lengths]
    batch = Batch.of(map(" ".join, texts))
    expected = np.array([plain_vector(words, features) for words in texts]).reshape(-1, features.buckets)
    table = rng.normal(size=features.buckets)
    sums, sizes = damped_sums(features, batch, table)
    assert sums == pytest.approx(expected @ table, abs=1e-9)
    assert sizes.tokens.tolist() == lengths
    rows, row_sizes = damped_rows(features, batch)
    listed = sparse.csr_matrix((rows.values * 1.0, rows.columns, rows.bounds), expected.shape).toarray()
    assert np.allclose(listed * row_sizes.scales[:, None], expected)
    assert np.array_equal(row_sizes, sizes)


def random_problem(seed, height, width):
    """A dense matrix, the same in blocks with scales, and weights of which some are 0."""
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 9, (height, width), np.uint8) * (rng.random((height, width)) < 0.3)
    first_rows = np.append(np.arange(0, height, 4), height)
    parts = [sparse.csr_matrix(part) for part in np.split(values, first_rows[1:-1])]
    blocks = [SparseRows(p.indptr.astype(np.int64), p.indices.astype(np.uint16), p.data) for p in parts]
    matrix = SparseMatrix(blocks.__getitem__, first_rows, rng.random(height), rng.random(width))
    weights = rng.random(height) * (np.arange(height) % 7 != 6)
    return values * matrix.row_scales[:, None] * matrix.column_scales, matrix, weights


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(4, 50), st.integers(1, 40))
def test_ridge_agrees_with_scikit_learn_for_one_penalty_after_another(seed, height, width):
    dense, matrix, weights = random_problem(seed, height, width)
    labels = np.random.default_rng(seed).normal(5, size=height)
    ridge = Ridge(matrix, labels, weights, start=np.ones(width))
    for penalty in (10, 0.1):
        peer = linear_model.Ridge(penalty).fit(dense, labels, weights)
        model = ridge.solve(penalty, tolerance=1e-16)
        assert model.coefficients == pytest.approx(peer.coef_, abs=1e-6)
        assert model.predict(matrix) == pytest.approx(peer.predict(dense), abs=1e-6)
    peer = linear_model.Ridge(1, fit_intercept=False).fit(dense, labels - 2, weights)
    model = Ridge(matrix, labels, weights, intercept=2).solve(1, tolerance=1e-16)
    assert model.predict(matrix) == pytest.approx(peer.predict(dense) + 2, abs=1e-6)


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(4, 30), st.integers(1, 40), st.sampled_from([0.01, 1]))
def test_logistic_regression_agrees_with_scikit_learn(seed, height, width, penalty):
    dense, matrix, weights = random_problem(seed, height, width)
    labels = (np.arange(height) % 3 == 0) * 1.0
    peer = linear_model.LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-10)
    peer.fit(dense, labels, weights)
    model = fit_logistic(matrix, labels, penalty, weights, tolerance=1e-13)
    assert model.predict(matrix) == pytest.approx(peer.decision_function(dense), abs=1e-4)


def test_a_score_is_the_predicted_label_on_the_labels_own_scale(fitted, tmp_path):
    unseen = graded_rows(100, seed=1)
    texts = [row["text"] for row in unseen]
    scores = scores_of(fitted.scorer, texts)
    assert np.abs(scores - [row["y"] for row in unseen]).mean() < 0.35
    assert (fitted.documents, fitted.tokens) == (300, 18_000)
    rescaled = fit(write(tmp_path / "rows.jsonl", graded_rows(300, label=lambda grade: 1000 * grade - 7000)))
    assert scores_of(rescaled.scorer, texts) == pytest.approx(1000 * scores - 7000, abs=20)
    assert fitted.top_ngrams["raising"][0]["ngram"].startswith("good")
    assert fitted.top_ngrams["lowering"][0]["ngram"].startswith("bad")


def test_probabilities_are_calibrated_on_unseen_texts(tmp_path):
    rng = np.random.default_rng(2)
    chances = [0.03, 0.1, 0.25, 0.5, 0.75]
    rows = graded_rows(1500, label=lambda grade: bool(rng.random() < chances[grade]))
    scorer = fit(write(tmp_path / "rows.jsonl", rows)).scorer
    scores = scores_of(scorer, [row["text"] for row in graded_rows(500, seed=1)])
    assert scores.reshape(-1, 5).mean(0) == pytest.approx(chances, abs=0.07)


def test_length_repetition_and_a_few_lucky_words_do_not_win(fitted):
    rng = np.random.default_rng(3)
    window = graded(rng, 4, 512)
    best = [graded(rng, 4) for _ in range(20)]
    phrase = " ".join(entry["ngram"] for entry in fitted.top_ngrams["raising"][:3])
    one, many, repeated, short, unknown = scores_of(
        fitted.scorer,
        [window, f"{window} " * 100, f"{phrase} " * 200, phrase, prose(rng, 3000).replace("w", "x")],
    )
    assert many == pytest.approx(one, abs=0.01)
    assert repeated <= fitted.scorer.baseline + 1e-9
    assert max(short, unknown) < np.median(scores_of(fitted.scorer, best))


def test_a_list_of_words_does_not_win(tmp_path):
    rng = np.random.default_rng(9)
    rows = [{"text": topic_text(rng, "bg"[k % 2], 200, 300), "y": k % 2 * 4} for k in range(100)]
    with Threads(1, quiet=True) as executor:
        source = Source.find(write(tmp_path / "rows.jsonl", rows), Reader())
        scorer = fit_to_labels(source, "y", None, Features(buckets=1 << 16), executor).scorer
    words = [f"g{rank}" for rank in range(1, 300)]
    lists = ["\n".join(words), ", ".join(words)]
    assert scores_of(replace(scorer, usual_reuse=1e-9), lists).min() > 2
    assert scores_of(scorer, lists).max() < 0.5


def test_unknown_text_does_not_win_when_the_good_examples_are_the_short_ones(tmp_path):
    rng = np.random.default_rng(10)
    good = [topic_text(rng, "good", 12) for _ in range(100)]
    bad = [topic_text(rng, "bad", 300) for _ in range(100)]
    scorer = fit_examples(tmp_path, good, bad).scorer
    assert scores_of(scorer, ["drei kurze Wörter", prose(rng, 10).replace("w", "x")]).max() < 0.2
    assert np.median(scores_of(scorer, [topic_text(rng, "good", 12) for _ in range(20)])) > 0.9


def test_the_highest_scores_are_not_understated(tmp_path):
    rows = graded_rows(400, label=[0, 0, 0, 1, 5].__getitem__)
    scorer = fit(write(tmp_path / "rows.jsonl", rows)).scorer
    scores = scores_of(scorer, [row["text"] for row in graded_rows(seed=1)])
    labels = np.resize([0, 0, 0, 1, 5], len(scores))
    top = np.argsort(scores)[-15:]
    assert scores[top].mean() == pytest.approx(labels[top].mean(), abs=0.8)
    assert scorer.top_slope > 1.5


def test_chunks_are_scored_as_rows_unless_their_row_repeats_itself(fitted):
    rng = np.random.default_rng(4)
    pieces = [graded(rng, grade) + " " for grade in (0, 4, 2)]
    alone = scores_of(fitted.scorer, pieces)
    assert scores_of(fitted.scorer, ["".join(pieces)], chunk=60) == pytest.approx(alone)
    assert scores_of(fitted.scorer, [pieces[1] * 50], chunk=60).max() <= fitted.scorer.baseline + 1e-9


def test_an_explanation_adds_up_to_the_score(fitted):
    text = graded(np.random.default_rng(5), 0, 700)
    scores, tokens = fitted.scorer.score(Documents.of(Batch.of([text, ""])))
    assert tokens.tolist() == token_counts(Batch.of([text, ""])).tolist()
    ngrams = fitted.scorer.explain(text, 0, 0.5).ngrams
    assert sum(entry["weight"] for entry in ngrams) * 0.5 == pytest.approx(
        scores[0, 0] - fitted.scorer.intercept
    )
    assert sum(entry["count"] for entry in ngrams) == 700 + 699
    assert fitted.scorer.explain("", 0, 1).ngrams == []


def test_what_is_stored_comes_back_and_damage_is_refused(fitted):
    values = fitted.scorer.stored() | {"features": FEATURES}
    assert cache_key(LabelsScorer.from_stored(values)) == cache_key(fitted.scorer)
    for damage in {"table": np.zeros(3)}, {"table": np.full(4096, np.nan)}, {"intercept": math.inf}:
        with pytest.raises(ValueError, match="header"):
            LabelsScorer.from_stored(values | damage)
    header, arrays = fitted.validation.stored()
    restored = Validation.from_stored(json.loads(json.dumps(header)), arrays)
    assert cache_key(restored) == cache_key(fitted.validation)
    with pytest.raises(ValueError, match="damaged"):
        Validation.from_stored(header, arrays | {"weights": arrays["weights"] * 0})


def test_the_fit_does_not_depend_on_order_files_workers_or_memory(tmp_path, monkeypatch, tiny_units):
    monkeypatch.setattr("dsir.pipeline.row_store.BLOCK_ENTRIES", 1500)
    rows = graded_rows()
    rows += [row | {"y": 0.1 * k} for k in (1, 2, 7) for row in rows[:9]]
    expected = fit(write(tmp_path / "rows.jsonl", rows))
    shuffled = np.random.default_rng(0).permutation(rows).tolist()
    for k in range(2):
        write(tmp_path / f"parts/{k}.jsonl", shuffled[k::2])
    monkeypatch.setattr("dsir.pipeline.row_store.MEMORY_BYTES", 10_000)
    assert key_of(fit(tmp_path / "parts", workers=3)) == key_of(expected)


def test_labels_read_alike_in_every_format_and_spelling(tmp_path):
    rows = graded_rows(40)
    expected = key_of(fit(write(tmp_path / "rows.jsonl", rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "y"), *((row["text"], f" {row['y']}.0") for row in rows)])
    assert key_of(fit(tmp_path / "rows.parquet")) == key_of(fit(tmp_path / "rows.csv")) == expected
    nested = write(tmp_path / "nested.jsonl", [{"text": row["text"], "meta": row} for row in rows])
    assert key_of(fit(nested, field="meta.y")) == expected

    spellings = [(lambda g: g == 3, None), (lambda g: int(g == 3), None), (lambda g: g != 3, "False")]
    spellings += [(float, "3"), (lambda g: f"class {g}", "class 3")]
    fits = [fit(write(tmp_path / "c.jsonl", graded_rows(40, label=how)), label) for how, label in spellings]
    sides = ([row["text"] for row in rows if (row["y"] == 3) == wanted] for wanted in (True, False))
    fits.append(fit_examples(tmp_path, *sides))
    assert len(set(map(key_of, fits))) == 1
    assert fits[0].scorer.is_probability


@pytest.mark.parametrize("edit", [str, str.upper, lambda text: f"{text} shared by someone"])
def test_copies_do_not_flatter_labels_that_are_noise(tmp_path, edit):
    rng = np.random.default_rng(6)
    rows = [{"text": prose(rng, 150), "y": rng.normal()} for _ in range(150)]
    rows += [row | {"text": edit(row["text"])} for row in rows]
    report = figures(fit(write(tmp_path / "rows.jsonl", rows)).validation, None)
    assert report["spearman"] < 0.15
    assert "no better than chance" in report["warning"]


def test_a_text_on_both_sides_counts_for_the_smaller(tmp_path):
    rng = np.random.default_rng(7)
    few = [graded(rng, 4) for _ in range(10)]
    many = [graded(rng, 0) for _ in range(30)]
    with recording_warnings() as warnings:
        assert cache_key(fit_examples(tmp_path, few, [*many, *few, ""]).scorer) == cache_key(
            fit_examples(tmp_path, few, many).scorer
        )
    assert "both as wanted and as not: 10" in warnings[0]
    assert fit_examples(tmp_path, many + few, few).validation.labels.sum() == 30
    with pytest.raises(DsirError, match="Too few texts count for --target: 0"):
        fit_examples(tmp_path, many, many)


def test_a_large_input_holds_out_one_fold_and_keeps_a_rare_class_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("dsir.scorers.cross_validation.ENOUGH_HELD_OUT", 100)
    monkeypatch.setattr("dsir.scorers.validation.MAX_ROWS", 50)
    validation = fit(write(tmp_path / "rows.jsonl", graded_rows(500)), "4").validation
    assert (validation.texts, validation.folds, len(validation.labels)) == (500, 1, 50)
    assert validation.labels.sum() == 20
    assert figures(validation, None)["mean_label"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("bad_row", "problem"),
    [
        ({"text": "a", "y": None}, 'the field "y" is empty'),
        ({"text": "a"}, 'no field "y"'),
        ({"text": "a", "y": "n/a"}, 'the field "y" is "n/a", not a finite number'),
        ({"text": "a", "y": math.inf}, 'the field "y" is "Infinity", not a finite number'),
        ({"text": " ", "y": 1}, "the text is empty"),
        ({"y": 1}, 'no field "text"'),
    ],
)
def test_a_bad_row_is_an_error_with_its_line_or_a_counted_skip(tmp_path, bad_row, problem):
    rows = graded_rows(25)
    path = write(tmp_path / "rows.jsonl", [*rows[:6], bad_row, *rows[6:]])
    with pytest.raises(DsirError, match=rf"(?s)rows.jsonl, line 7: {problem}.*--on-error skip"):
        fit(path)
    with recording_warnings() as warnings:
        skipping = fit(path, on_error="skip")
    assert (skipping.documents, skipping.skipped.count) == (25, 1)
    assert f"line 7: {problem}" in warnings[0]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (graded_rows(25), {"field": "Y"}, r'line 1: no field "Y".*Did you mean "y"'),
        (graded_rows(25), {"field": "Y", "on_error": "skip"}, r'No row has a value.*Did you mean "y"'),
        (graded_rows(25, label="aabbb".__getitem__), {}, r'classes: "b" \(15\), "a" \(10\).*--label NAME'),
        (graded_rows(25, label="aabbb".__getitem__), {"label": "c"}, r'No row has "c".*"b" \(15\)'),
        (graded_rows(25, label=lambda _: 3), {}, "Every row has the same label"),
        (graded_rows(19) * 2, {}, "Too few different texts.*: 19"),
        (graded_rows(24), {"label": "4"}, 'Too few texts count for the class "4": 4'),
        ([{"text": "", "y": 1}], {"on_error": "skip"}, "is empty"),
    ],
)
def test_labels_that_cannot_be_fitted_are_an_error(tmp_path, rows, options, message):
    with pytest.raises(DsirError, match=f"(?s){message}"):
        fit(write(tmp_path / "rows.jsonl", rows), **options)


def test_the_figures_agree_with_scipy_and_scikit_learn():
    rng = np.random.default_rng(8)
    scores = rng.random(400).round(1)
    labels = (rng.random(400) < scores) * 1.0
    counts = rng.integers(1, 4, 400)
    weighted = Validation(scores, labels, counts * 1.0, True, 400, 5, 1.0)
    report = figures(weighted, 0.7)
    assert report["spearman"] == pytest.approx(
        stats.spearmanr(scores.repeat(counts), labels.repeat(counts))[0]
    )
    assert report["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores, sample_weight=counts))
    precision = metrics.precision_score(labels, scores >= 0.7, sample_weight=counts)
    assert report["cutoff"]["precision"] == pytest.approx(precision)
    assert report["warning"] is None

    report = figures(replace(weighted, weights=np.ones(400)), 0.7)
    above = labels[scores >= 0.7]
    interval = stats.binomtest(int(above.sum()), len(above)).proportion_ci(method="wilson")
    assert report["cutoff"]["interval"] == pytest.approx(tuple(interval), abs=1e-4)
    assert sum(part["texts"] * part["label"] for part in report["calibration"]) == pytest.approx(labels.sum())

    numbers = Validation(np.arange(6.0), np.array([0, 3, 1, 2, 4, 3.0]), np.ones(6), False, 6, 5, 1.0)
    at_cutoff = figures(numbers, 3)["cutoff"]
    assert [at_cutoff[key] for key in ("texts", "precision", "base_rate", "mean_label")] == [3, 2 / 3, 0.5, 3]


@pytest.mark.parametrize(
    ("cutoff", "words"), [(None, "Rank correlation"), (3, "labelled 3 or more"), (9, "is unknown")]
)
def test_the_page_plots_each_bin(fitted, cutoff, words):
    report = json.loads(json.dumps(figures(fitted.validation, cutoff), allow_nan=False))
    html = page._environment().get_template("validation.html").render(validation=report, axis=page._axis)
    assert words in html
    assert html.count("<circle") == len(report["calibration"]) >= 10
