"""One script, run with `data-selection` and with `dsir.compat`."""

import inspect
import json

import numpy as np
import pytest
from helpers import snapshot
from hypothesis import given, settings
from hypothesis import strategies as st

from dsir import compat

peer = pytest.importorskip("data_selection", reason="needs the `peers` extra")
pytestmark = pytest.mark.usefixtures("no_processes")


def records(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def shuffled(path):
    np.random.seed(42)
    return np.random.permutation(records(path)).tolist()


def script(make, folder, fit=()):
    selector = make(folder / "cache")
    selector.fit_importance_estimator(*fit)
    selector.compute_importance_weights()
    selector.resample(folder / "out/top", 20, folder / "moved", top_k=True)
    np.random.seed(7)
    selector.resample(str(folder / "out/drawn"), 20)
    return selector, np.random.random()


def assert_alike(tmp_path, make, fit=()):
    (drop_in, after), (original, peer_after) = (
        script(lambda cache, package=package: make(package, cache), tmp_path / name, fit)
        for name, package in (("drop_in", compat), ("original", peer))
    )
    for folder in ("log_importance_weights_dir", "perexample_metadata_dir"):
        names = sorted(path.name for path in getattr(original, folder).iterdir())
        assert names == sorted(path.name for path in getattr(drop_in, folder).iterdir()) != []
        for name in names:
            actual, wanted = (np.load(getattr(selector, folder) / name) for selector in (drop_in, original))
            np.testing.assert_allclose(actual, wanted, rtol=1e-9, atol=1e-9, strict=True)
    assert snapshot(tmp_path / "drop_in/out") == snapshot(tmp_path / "original/out")
    assert after == peer_after
    assert not (tmp_path / "drop_in/moved").exists()
    return drop_in, original


CASES = {
    "defaults": ({}, ()),
    "unigrams, more processes than files": ({"ngrams": 1, "num_buckets": 997, "num_proc": 5}, ("all",)),
    "trigrams, no shortest": (
        {"ngrams": 3, "num_buckets": 50_000, "min_example_length": 0, "num_proc": 2},
        (),
    ),
    "few buckets, so that noise decides": ({"num_buckets": 3, "num_proc": 3, "min_example_length": 1}, ()),
    "the fit stops early": ({"num_proc": 3}, (9000,)),
    "separate targets by size, stopped early": ({"separate_targets": True, "num_proc": 3}, (3e3,)),
    "separate targets by share": ({"separate_targets": True, "target_proportions": [29, 71]}, ()),
    "a share of nothing": ({"separate_targets": True, "target_proportions": [0, 1], "num_buckets": 5}, ()),
    "longer n-grams than the kernel's": ({"ngrams": 9, "num_buckets": 101}, (500,)),
    "parse callbacks": (
        {
            "raw_parse_example_fn": lambda ex: ex["text"][::2],
            "target_parse_example_fn": lambda ex: ex["text"][1::2],
            "num_proc": 3,
            "min_example_length": 30,
            "separate_targets": True,
        },
        (5000,),
    ),
    "a loader that seeds NumPy": ({"raw_load_dataset_fn": shuffled, "num_buckets": 3}, ()),
    "load callbacks, and examples that are their text": (
        {
            "raw_load_dataset_fn": lambda path: (row["text"] for row in records(path)[::-1]),
            "raw_parse_example_fn": None,
            "target_load_dataset_fn": lambda path: records(path)[:4],
            "num_proc": 4,
        },
        (),
    ),
}


@pytest.mark.parametrize(("options", "fit"), CASES.values(), ids=CASES)
def test_the_same_weights_and_the_same_files(tmp_path, small, tiny_units, options, fit):
    drop_in, original = assert_alike(
        tmp_path,
        lambda package, cache: package.HashedNgramDSIR(*small, cache, **{"num_proc": 1} | options),
        fit,
    )
    for name in ("raw_probs", "target_probs", "log_diff", *["target_proportions"] * drop_in.separate_targets):
        np.testing.assert_allclose(getattr(drop_in, name), getattr(original, name), atol=1e-15, strict=True)


def test_a_dataset_that_is_named_twice_counts_twice(tmp_path, small):
    raw = [small[0][0]] * 2 + small[0][1:]
    targets = small[1]
    options = {"num_proc": 1, "min_example_length": 0, "num_buckets": 3}
    drop_in, original = (
        script(
            lambda cache, package=package: package.HashedNgramDSIR(raw, targets, cache, **options),
            tmp_path / package.__name__,
        )[0]
        for package in (compat, peer)
    )
    np.testing.assert_allclose(drop_in.raw_probs, original.raw_probs)
    assert snapshot(tmp_path / "dsir.compat/out/drawn") == snapshot(tmp_path / "data_selection/out/drawn")


def test_word_tokenize(tmp_path, small, monkeypatch):
    # Punkt's data is a download.
    monkeypatch.setattr("nltk.tokenize.sent_tokenize", lambda text, _: text.split("\n"))
    options = {"num_proc": 1, "tokenizer": "word_tokenize", "min_example_length": 10}
    raw = small[0][:1]
    targets = small[1][1:]
    assert_alike(tmp_path, lambda package, cache: package.HashedNgramDSIR(raw, targets, cache, **options))


OVERRIDES = {
    "featurizer": lambda self, text: np.minimum(peer.hashed_ngram_dsir.get_ngram_counts(text), 2),
    "importance_estimator": lambda self, features: -self.log_diff @ features / (features.sum() + 1),
    "get_perexample_metadata": lambda self, ex, features: 200 - len(ex["text"]) % 130,
    "perexample_metadata_filter": lambda self, lengths: lengths < np.median(lengths),
    "_fit_bow": lambda self, paths, **_: np.arange(self.num_buckets) % len(paths[0]) + 1,
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_overridden_method_is_honoured(tmp_path, small, name):
    def make(package, cache):
        return type("Own", (package.HashedNgramDSIR,), {name: OVERRIDES[name]})(*small, cache, num_proc=3)

    assert_alike(tmp_path, make)


def test_attributes_that_a_script_sets_are_honoured(tmp_path, small):
    def make(package, cache):
        selector = package.HashedNgramDSIR(*small, cache, num_proc=1)
        selector.tokenizer = str.split
        selector.min_example_length = 40
        selector.ngrams = 1
        return selector

    assert_alike(tmp_path, make)


def test_a_subclass_of_the_base(tmp_path, small):
    def make(package, cache):
        class Letters(package.DSIR):
            def featurizer(self, text):
                return np.array([text.count(letter) for letter in "aeiou"]) / (len(text) + 1)

            def fit_importance_estimator(self):
                examples = self.target_load_dataset_fn(self.target_datasets[0])
                self._model = np.mean(
                    [self.featurizer(self.target_parse_example_fn(ex)) for ex in examples], 0
                )

            def importance_estimator(self, features):
                return -50 * np.abs(features - self._model).sum()

            def get_perexample_metadata(self, ex, features):
                return features[:2]

            def perexample_metadata_filter(self, concat_metadata):
                return concat_metadata[:, 0] < concat_metadata[:, 1]

        return Letters(*small, cache, num_proc=3)

    drop_in, original = assert_alike(tmp_path, make)
    for count in range(1, 6):
        names = "abcde"[:count]
        wanted = original._get_virtually_sharded_datasets(names)
        assert drop_in._get_virtually_sharded_datasets(names) == wanted


@settings(max_examples=60)
@given(st.text(max_size=60), st.integers(1, 10), st.sampled_from([1, 7, 10_000]))
def test_the_module_functions(text, n, buckets):
    original = peer.hashed_ngram_dsir
    assert compat.hash_buckets(text, buckets) == original.hash_buckets(text, buckets)
    wanted = original.get_ngram_counts(text, n, buckets)
    counts = np.ones(buckets)
    np.testing.assert_array_equal(compat.get_ngram_counts(text, n, buckets), wanted, strict=True)
    assert compat.get_ngram_counts(text, n, buckets, counts) is counts
    np.testing.assert_array_equal(counts, wanted + 1)


def test_every_parameter_has_its_name_position_and_default():
    def parameters(function):
        declared = inspect.signature(function).parameters.values()
        return [(p.name, callable(p.default) or p.default) for p in declared if p.kind != p.KEYWORD_ONLY]

    pairs = [(getattr(compat, name), getattr(peer.hashed_ngram_dsir, name)) for name in compat.__all__]
    for drop_in, original in pairs[:2]:
        pairs += [
            (getattr(drop_in, name), method)
            for name, method in inspect.getmembers(original, inspect.isfunction)
        ]
    assert len(pairs) > 25
    for drop_in, original in pairs:
        assert parameters(drop_in) == parameters(original)
