"""fastText classifiers: against the library's stored probabilities, a plain twin, and the library itself."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import fsspec
import numpy as np
import pytest
from fasttext_fixtures import library_probabilities
from helpers import POOL, ROOT, texts_in
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_fasttext import LOSS_CODES, PlainModel, one_dimension, sigmoid
from test_compiled import AVX2, CHECKED, HAS_AVX2, python

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError
from dsir.features.documents import Documents
from dsir.features.ngrams import token_counts
from dsir.runtime.config import cache_key
from dsir.scorers.fasttext.scorer import FastTextScorer, convert, is_fasttext_file
from dsir.stores.url import Url

STORED = ROOT / "tests" / "stored" / "fasttext"
RECORDED = json.loads((STORED / "probabilities.json").read_text())
TEXTS = RECORDED["texts"]


@cache
def scorer_of(name, label="0"):
    return convert(STORED / name, label)


def scores_of(scorer, texts):
    return scorer.score(Documents.of(Batch.of(texts)))[0][0]


PIECES = [
    "a",
    "b",
    "é",
    "語",
    "🌌",
    "<",
    ">",
    "</s>",
    "__label__",
    "__label__0",
    "#1",
    "x" * 15,
    "\x1c",
    "\xa0",
]
tokens = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
some_texts = st.lists(
    st.lists(tokens | st.sampled_from(" \0\t\n\v\f\r") | st.just(" a b" * 140 + " "), max_size=20).map(
        "".join
    ),
    min_size=1,
    max_size=3,
)


@st.composite
def plain_models(draw, losses=tuple(LOSS_CODES)):
    """Returns a model and the index of one of its labels."""
    prefix = draw(st.sampled_from(["__label__", "#"]))
    labels = [f"{prefix}{k}" for k in range(draw(st.sampled_from([2, 1, 3, 6, 12])))]
    words = draw(st.lists(st.sampled_from([*PIECES, "</s>"]) | tokens, unique=True, max_size=12))
    words = [word for word in words if word not in labels]
    dimensions = draw(st.sampled_from([5, 1, 3, 8, 13]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    rows = len(words) + draw(st.sampled_from([101, 1, 64]))
    model = PlainModel(
        words,
        labels,
        rng.normal(size=(rows, dimensions)).astype(np.float32).astype(float),
        rng.normal(size=(len(labels), dimensions)).astype(np.float32).astype(float),
        loss=draw(st.sampled_from(losses)),
        word_ngrams=draw(st.integers(1, 4)),
        minn=draw(st.integers(0, 3)),
        maxn=draw(st.sampled_from([0, 1, 3, 6])),
    )
    return model, draw(st.integers(0, len(labels) - 1))


@pytest.mark.parametrize("name", RECORDED["models"])
def test_a_trained_model_gives_the_librarys_probabilities(name):
    for label, expected in RECORDED["models"][name].items():
        scores, counted = scorer_of(name, label).score(Documents.of(Batch.of(TEXTS)))
        assert (scores.shape, scores.dtype) == ((1, len(TEXTS)), np.float64)
        assert np.ptp(expected) > 1e-3
        np.testing.assert_allclose(scores[0], expected, rtol=0, atol=2.1e-5)
        np.testing.assert_array_equal(counted, token_counts(Batch.of(TEXTS)))


@settings(max_examples=80)
@given(plain_models(), some_texts)
def test_any_model_equals_its_twin(tmp_path, model_and_label, texts):
    model, label = model_and_label
    scorer = convert(model.save(tmp_path / "model.bin"), model.labels[label])
    expected = [model.probability(text, label) for text in texts]
    np.testing.assert_allclose(scores_of(scorer, texts), expected, rtol=0, atol=2e-6)


@settings(max_examples=25)
@given(plain_models(losses=["softmax", "hs", "ova"]), some_texts)  # the library is slow to load the fourth
def test_any_model_equals_the_library(tmp_path, model_and_label, texts):
    fasttext = pytest.importorskip("fasttext")
    model, label = model_and_label
    path = model.save(tmp_path / "model.bin")
    expected = library_probabilities(fasttext.load_model(str(path)), texts, model.labels[label])
    np.testing.assert_allclose(
        scores_of(convert(path, model.labels[label]), texts), expected, rtol=0, atol=1e-4
    )


def test_every_word_of_a_large_dictionary_is_found_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("dsir.scorers.fasttext.file._PIECE_BYTES", 37)
    monkeypatch.setattr("dsir.scorers.fasttext.folding._PIECE_NUMBERS", 999)
    values = {f"{'long' * (k % 9)}{k}": k / 20_000 for k in range(20_000)}
    scorer = convert(one_dimension(values | {"caf\udce9": 1}).save(tmp_path / "model.bin"), "yes")
    np.testing.assert_allclose(scores_of(scorer, values), [*map(sigmoid, values.values())], atol=1e-7)
    assert not scores_of(scorer, [f"{word}x" for word in values] + ["café"]).any()


@pytest.mark.parametrize("loss", ["softmax", "hs", "ova"])
def test_scores_rank_texts_that_the_library_rounds_to_the_same_number(tmp_path, loss):
    log_odds = [-30, -29, -9, 0.001, 0.002, 9, 19, 20]
    model = one_dimension({str(value): value for value in log_odds}, loss)
    scores = scores_of(convert(model.save(tmp_path / "model.bin"), "yes"), model.words)
    assert (np.diff(scores) > 0).all()


@pytest.mark.parametrize(
    ("name", "columns"),
    [("bigrams.bin", 1), ("one-vs-all.bin", 1), ("sampled.bin", 1), ("words.bin", 5), ("many-labels.ftz", 3)],
)
def test_a_row_keeps_only_what_the_label_needs(name, columns):
    assert scorer_of(name).table.weights.shape[1] == columns


def test_a_text_of_one_letter_tokens_fits_the_buffers(tmp_path):
    rng = np.random.default_rng(0)
    model = PlainModel(["a"], ["@0", "@1"], rng.normal(size=(50, 2)), rng.normal(size=(2, 2)), word_ngrams=2)
    text = " ".join("b" * 999)
    for maxn in (0, 3):
        model.maxn = maxn
        scores = scores_of(convert(model.save(tmp_path / "model.bin"), "0"), [text])
        assert scores == pytest.approx(model.probability(text, 0), abs=1e-6)


def test_ngrams_without_buckets_are_left_out(tmp_path):
    model = one_dimension({"a": 1.0})
    model.word_ngrams = model.maxn = 3
    assert scores_of(convert(model.save(tmp_path / "model.bin"), "yes"), ["a b a"]) == pytest.approx(
        sigmoid(1)
    )


@pytest.mark.parametrize("name", ["bigrams.bin", "pruned.ftz", "many-labels.ftz"])
def test_a_score_is_the_same_in_any_batch_on_any_thread_and_after_storing(name, monkeypatch):
    scorer = scorer_of(name)
    texts = [*texts_in(POOL)[::150], *TEXTS]
    expected = scores_of(scorer, texts).tolist()
    unpickled = pickle.loads(pickle.dumps(scorer))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda text: scores_of(unpickled, [text])[0], texts)) == expected
    monkeypatch.setattr("dsir.scorers.fasttext.scorer._NUMBERS_AT_ONCE", 7)
    restored = FastTextScorer.from_stored(scorer.stored())
    assert scores_of(restored, texts).tolist() == expected
    assert scores_of(restored, []).shape == (0,)
    assert cache_key(restored) == cache_key(unpickled) == cache_key(scorer) != cache_key(scorer_of(name, "1"))


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("fasttext", lambda settings: settings | {"buckets": 5}),
        ("fasttext", lambda settings: settings | {"buckets": 0}),
        ("fasttext", lambda settings: settings | {"buckets": 2**32}),
        ("fasttext", lambda settings: settings | {"word_ngrams": 0}),
        ("fasttext", lambda settings: settings | {"max_chars": 2.5}),
        ("fasttext", lambda settings: settings | {"loss": "hinge"}),
        ("fasttext", lambda settings: settings | {"loss": "ova"}),
        ("fasttext", lambda settings: {}),
        ("fasttext_dictionary", lambda array: array[:-1]),
        ("fasttext_dictionary_sizes", lambda array: -array),
        ("fasttext_word_features", lambda array: array[1:]),
        ("fasttext_weights", lambda array: array[:-1]),
        ("fasttext_weights", lambda array: array.astype(np.float16)),
        ("fasttext_weights", lambda array: array * np.float32("nan")),
        ("fasttext_kept_buckets", lambda array: array[::-1].copy()),
        ("fasttext_kept_buckets", lambda array: array - 500),
        ("fasttext_kept_buckets", lambda array: None),
        ("fasttext_to_margins", lambda array: np.ones((99, 3))),
    ],
)
def test_a_damaged_stored_model_is_refused(key, damage):
    stored = scorer_of("pruned.ftz").stored()
    with pytest.raises(ValueError, match=r"."):
        FastTextScorer.from_stored(stored | {key: damage(stored[key])})


@pytest.mark.parametrize("name", RECORDED["models"])
def test_the_listed_features_are_those_that_the_kernel_sums(name):
    table = scorer_of(name).table
    for text, sums, count in zip(TEXTS, *table.sums(Batch.of(TEXTS)), strict=True):
        rows = np.array([row for _, rows in table.listed_features(text) for row in rows], int)
        np.testing.assert_allclose(table.weights[rows].sum(axis=0, dtype=float), sums, atol=1e-9)
        assert len(rows) + (table.word_features[rows[rows < table.word_count]] - 1).sum() == count


def test_an_explanation_adds_up_to_the_log_odds():
    scorer = scorer_of("bigrams.bin")
    ngrams = scorer.explain("the star the star", 0, 1.0).ngrams
    counts = {entry["ngram"]: entry["count"] for entry in ngrams}
    assert {"the": 2, "the star": 2, "star the": 1, "star </s>": 1}.items() <= counts.items()
    total = sum(entry["weight"] for entry in ngrams)
    assert sigmoid(total) == pytest.approx(scores_of(scorer, ["the star the star"])[0])


@pytest.mark.parametrize("loss", LOSS_CODES)
def test_the_words_that_speak_for_a_label_and_against_it_are_listed(tmp_path, loss):
    labels = [f"__label__{k}" for k in range(4)]
    model = one_dimension({"good": 2.0, "fine": 1.0, "bad": -1.0}, loss, labels)
    if loss == "hs":
        model.output = np.array([[0], [0], [1], [0]])  # the root's row
    scorer = convert(model.save(tmp_path / "model.bin"), "0")
    weights = {entry["ngram"]: entry["weight"] for entry in scorer.explain("good bad other", 0, 1.0).ngrams}
    assert weights == pytest.approx({"good": 1, "bad": -0.5})
    listed = scorer.top_ngrams(0, None, None, 5)
    assert [entry["ngram"] for entry in listed["raising"]] == ["good", "fine"]
    assert listed["lowering"] == [{"ngram": "bad", "weight": pytest.approx(-1)}]


@pytest.mark.parametrize(
    ("labels", "given_label", "expected"),
    [
        (["__label__hq", "__label__cc"], "__label__cc", "__label__cc"),
        (["__label__q_high", "__label__q_low"], "q_low", "__label__q_low"),
        (["@@high", "@@hidden"], "high", "@@high"),
        (["LABEL1", "LABEL0"], "0", "LABEL0"),
    ],
)
def test_a_label_is_found_with_or_without_its_prefix(tmp_path, labels, given_label, expected):
    path = one_dimension({"a": 1}, labels=labels).save(tmp_path / "model.bin")
    assert convert(path, given_label).label == expected


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        (
            "bigrams.bin",
            None,
            r"bigrams.bin is a fastText model, which needs --label. Its labels are: \d, \d\.$",
        ),
        ("bigrams.bin", "hq", r"--label hq: .*bigrams.bin has no such label. Its labels are: \d, \d\.$"),
        ("many-labels.ftz", None, "needs --label. Of its 264 labels, the commonest are"),
        ("many-labels.ftz", "123x", "Of its 264 labels, the nearest are: 123, "),
    ],
)
def test_a_missing_or_unknown_label_lists_the_labels(name, label, message):
    with pytest.raises(UsageError, match=message):
        convert(STORED / name, label)


def test_files_that_are_no_classifiers_are_refused_by_name(tmp_path):
    model = one_dimension({"a": 1})
    (tmp_path / "empty.bin").touch()
    for path, message in [
        (tmp_path / "empty.bin", "is not a fastText model"),
        (STORED.parent / "model-format-3.npz", "is not a fastText model"),
        (model.save(tmp_path / "vectors.bin", kind=2), "holds fastText word vectors"),
        (model.save(tmp_path / "later.bin", version=13), "has fastText's file format 13"),
        (one_dimension({"a": 1}, labels=[]).save(tmp_path / "unlabelled.bin"), "has no labels"),
        (one_dimension({"a": math.nan}).save(tmp_path / "nan.bin"), "is a damaged .* not finite"),
    ]:
        assert is_fasttext_file(path) == (message != "is not a fastText model")
        with pytest.raises(DsirError, match=f"{path.name} {message}"):
            convert(path, "yes")


@pytest.mark.parametrize("name", ["bigrams.bin", "pruned.ftz", "many-labels.ftz"])
def test_a_file_that_is_cut_short_says_so(tmp_path, name):
    whole = (STORED / name).read_bytes()
    for size in [*range(4, len(whole), len(whole) // 40), len(whole) - 1]:
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(DsirError, match=f"{name} is a damaged fastText model: it is cut short"):
            convert(tmp_path / name, "0")


@settings(max_examples=60)
@given(
    st.sampled_from(["bigrams.bin", "pruned.ftz"]),
    st.integers(0, 100) | st.integers(0, 9999),
    st.binary(min_size=1, max_size=4),
)
def test_a_changed_file_is_refused_or_gives_probabilities(tmp_path, name, at, change):
    data = bytearray((STORED / name).read_bytes())
    at %= len(data)
    data[at : at + len(change)] = change
    (tmp_path / name).write_bytes(data)
    try:
        scores = scores_of(convert(tmp_path / name, "0"), TEXTS)
    except DsirError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert ((scores >= 0) & (scores < 1.0001)).all()


def test_a_model_is_read_from_an_object_store():
    url = Url("memory://fasttext/pruned.ftz")
    fsspec.filesystem("memory").pipe_file(str(url), (STORED / "pruned.ftz").read_bytes())
    assert is_fasttext_file(url)
    assert cache_key(convert(url, "0")) == cache_key(scorer_of("pruned.ftz"))
    url.unlink(missing_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "processor",
    [{}, pytest.param(AVX2, marks=HAS_AVX2), {"NUMBA_CPU_NAME": "generic"}],
    ids=["this", "AVX2", "generic"],
)
def test_the_kernel_passes_its_tests_with_bounds_checks(processor):
    done = python("-m", "pytest", "-qx", "tests/test_fasttext.py", **CHECKED, **processor)
    assert done.returncode == 0, done.stdout[-3000:]
