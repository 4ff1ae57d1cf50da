"""`dsir.compat` where data-selection goes wrong, and where it differs on purpose."""

import gzip
import json
import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, lines_in, records_in, snapshot, table_in, write, write_texts
from hypothesis import given
from hypothesis import strategies as st

import dsir
from dsir import DsirError
from dsir.compat import DSIR, HashedNgramDSIR, default_load_dataset_fn, drawing, get_ngram_counts
from dsir.compat.ngram_driver import NgramDriver

pytestmark = pytest.mark.usefixtures("no_processes")


@pytest.fixture
def new(tmp_path, small):
    def make(raw=small[0], targets=small[1][:1], cls=HashedNgramDSIR, cache="cache", **options):
        return cls(raw, targets, tmp_path / cache, **{"num_proc": 1} | options)

    return make


def ready(selector):
    selector.fit_importance_estimator()
    selector.compute_importance_weights()
    return selector


@pytest.fixture
def top(tmp_path):
    def select(selector, count=10):
        selector.resample(tmp_path / "out", count, top_k=True)
        return sorted(lines_in(tmp_path / "out"))

    return select


def longest_words(ex):
    return " ".join(word for word in ex["text"].split() if len(word) > 4)


class Lengths(DSIR):
    """It has no metadata, on which the package's own base class fails."""

    def featurizer(self, text):
        return np.array([len(text)])

    def fit_importance_estimator(self):
        self.usual = np.mean([len(ex["text"]) for ex in self.target_load_dataset_fn(self.target_datasets[0])])

    def importance_estimator(self, features):
        return -abs(features[0] - self.usual)


# The package's faults


@pytest.mark.parametrize("which", ["raw", "target", "link", "read by a callback", "pattern", "nested"])
def test_an_input_in_out_dir_is_refused_and_left_whole(tmp_path, small, new, which):
    path = write(tmp_path / "data/0.jsonl", Path(small[0][0]).read_bytes())
    (tmp_path / "link.jsonl").symlink_to(path)
    options = {
        "raw": {"raw": [str(path)]},
        "target": {"targets": [path]},
        "link": {"raw": [tmp_path / "link.jsonl"]},
        "read by a callback": {
            "raw": [str(path)],
            "raw_load_dataset_fn": lambda name: records_in(Path(name)),
        },
        "pattern": {
            "raw": [str(tmp_path / "d*/*.jsonl")],
            "raw_load_dataset_fn": lambda _: records_in(path),
        },
        "nested": {"raw": [{"train": ["a\0*", path]}], "raw_load_dataset_fn": lambda _: records_in(path)},
    }
    selector = ready(new(**options[which]))
    with pytest.raises(DsirError, match="holds the input"):
        selector.resample(tmp_path / "data", 5)
    assert snapshot(tmp_path / "data") == {"0.jsonl": Path(small[0][0]).read_bytes()}


def test_an_input_in_the_folder_that_is_written_first_is_left_whole(tmp_path, new):
    before = snapshot(tmp_path / "raw")
    ready(new()).resample(tmp_path / "out", 5, cache_dir=tmp_path / "raw")
    assert snapshot(tmp_path / "raw") == before
    assert len(lines_in(tmp_path / "out")) == 5


@pytest.mark.parametrize("via", [None, "moved"])
def test_no_shard_of_an_earlier_selection_is_left(tmp_path, new, via):
    ready(new(num_proc=12)).resample(tmp_path / "out", 30)
    write(tmp_path / "out/notes.txt", b"")
    write(tmp_path / "out/.killed.dsir-partial/3.jsonl", b"{}\n")
    write(tmp_path / "moved/5.jsonl", b"{}\n")
    ready(new()).resample(tmp_path / "out", 7, via and tmp_path / via)
    assert sorted(os.listdir(tmp_path / "out")) == ["0.jsonl", "1.jsonl", "notes.txt"]
    assert len(lines_in(tmp_path / "out")) == 7
    assert sorted(os.listdir(tmp_path / "cache/log_importance_weights")) == ["0.npy", "1.npy"]


@pytest.mark.parametrize("names", [["17.jsonl"], ["0.jsonl", "17.jsonl"]])
def test_numbered_files_that_are_no_selection_are_not_removed(tmp_path, new, names):
    for name in names:
        write(tmp_path / "out" / name, b"{}\n")
    with pytest.raises(DsirError, match=r"holds 17\.jsonl"):
        ready(new()).resample(tmp_path / "out", 5)
    assert sorted(os.listdir(tmp_path / "out")) == names


@pytest.mark.parametrize(
    "options", [{}, {"raw_parse_example_fn": longest_words, "min_example_length": 0}, {"cls": Lengths}]
)
@pytest.mark.parametrize("change", ["target", "raw", "num_proc", "callback"])
def test_stale_weights_are_computed_again(tmp_path, small, new, top, caplog, options, change):
    selector = ready(new(**options))
    if change == "target":
        selector.target_datasets = small[1][1:]
        selector.fit_importance_estimator()
    elif change == "raw":
        write(Path(small[0][1]), b"".join(lines_in(Path(small[0][1]))[::-1]))
    elif change == "num_proc":
        selector.num_proc = 3
    else:
        selector.raw_parse_example_fn = lambda ex: ex["text"][:700] + " the" * 200
    selected = top(selector)
    assert "stale" in caplog.text
    selector.log_importance_weights_dir = tmp_path / "other"
    selector.compute_importance_weights()
    assert selected == top(selector)


@pytest.mark.parametrize("cls", [HashedNgramDSIR, Lengths])
def test_an_object_without_a_fit_uses_only_its_own_weights(small, new, top, cls):
    wanted = top(ready(new(cls=cls)))
    assert top(new(cls=cls)) == wanted
    for other in (new(cls=cls, targets=small[1][1:]), new(cls=cls, raw=small[0][::-1])):
        with pytest.raises(DsirError, match="are stale"):
            top(other)


def test_metadata_of_another_class_does_not_filter(tmp_path, new, top):
    ready(new())
    ready(new(cls=Lengths))
    assert not list((tmp_path / "cache/perexample_metadata").iterdir())


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("data", [b"", b'{"text": " "}\n'])
def test_an_empty_target_or_pool_is_an_error(tmp_path, small, new, data, separate):
    empty = str(write(tmp_path / "empty.jsonl", data))
    selector = new(targets=[*small[1][:separate], empty], separate_targets=separate)
    with pytest.raises(DsirError, match=r"target dataset .*empty\.jsonl is empty"):
        selector.fit_importance_estimator()
    assert selector.log_diff is None
    with pytest.raises(DsirError, match=r"raw dataset .*empty\.jsonl is empty"):
        new(raw=[empty]).fit_importance_estimator()


def test_num_to_sample_is_from_one_to_all(tmp_path, new, top, caplog):
    rows = write_texts(tmp_path / "200.jsonl", [f"row {k} " * (1 + k % 2) for k in range(200)])
    selector = ready(new(raw=[rows], min_example_length=0))
    for count in (-5, 0, 2.5, 201):
        with pytest.raises(ValueError, match="num_to_sample"):
            top(selector, count)
    assert not (tmp_path / "out").exists()
    assert top(selector, np.int64(200)) == sorted(lines_in(rows))
    selector.min_example_length = 3
    assert top(selector, 150) == sorted(lines_in(rows)[1::2])
    assert "Only 100 of the 150" in caplog.text


# The cache


def test_fresh_weights_are_not_computed_again_and_may_be_edited(tmp_path, new, top, caplog):
    selector = ready(new(raw_parse_example_fn=longest_words, min_example_length=0))
    path = selector.log_importance_weights_dir / "0.npy"
    np.save(path, 1e6 * np.arange(len(np.load(path))))
    assert top(selector, 3) == sorted(lines_in(tmp_path / "raw/0.jsonl")[-3:])
    assert not caplog.text


def test_a_random_estimator_is_not_taken_for_a_changed_one(new, top, caplog):
    selector = new(cls=Lengths)
    rng = np.random.default_rng(0)
    selector.importance_estimator = lambda _: rng.random()
    assert top(ready(selector)) == top(selector)
    assert not caplog.text


def test_weights_of_unknown_origin_are_neither_used_nor_replaced(new, top):
    selector = new()
    selector.fit_importance_estimator()
    path = selector.log_importance_weights_dir / "0.npy"
    np.save(path, [0, 1, 2])
    with pytest.raises(DsirError, match="did not write"):
        top(selector)
    assert np.load(path).tolist() == [0, 1, 2]


@pytest.mark.parametrize("elsewhere", [False, True], ids=["in this process", "in others"])
def test_a_callback_with_state_is_not_taken_for_a_changed_one(new, top, caplog, monkeypatch, elsewhere):
    seen = set()
    weigh_all = NgramDriver.weigh_all

    def once(ex):
        text = "" if ex["text"] in seen else ex["text"]
        seen.add(ex["text"])
        return text

    wanted = top(ready(new(cache="plain")))
    selector = new()
    selector.fit_importance_estimator()
    selector.raw_parse_example_fn = once
    if elsewhere:
        monkeypatch.setattr(NgramDriver, "weigh_all", lambda *args: (weigh_all(*args), seen.clear()))
    selector.compute_importance_weights()
    assert top(selector) == wanted
    assert not caplog.text


def test_a_subclass_may_fill_the_cache_itself(tmp_path, new, top):
    class Own(DSIR):
        def compute_importance_weights(self):
            for shard in self._get_virtually_sharded_datasets(self.raw_datasets):
                rows = len(lines_in(Path(shard["path"])))
                np.save(self.log_importance_weights_dir / f"{shard['overall_idx']}.npy", np.arange(rows))

    selector = new(cls=Own)
    with pytest.raises(DsirError, match="There are no weights"):
        top(selector)
    selector.compute_importance_weights()
    assert top(selector, 2) == sorted(lines_in(tmp_path / "raw/1.jsonl")[-2:])


def test_scoring_resumes_and_a_failure_keeps_the_last_weights(tmp_path, small, new, tiny_units, caplog):
    selector = ready(new())
    before = snapshot(tmp_path / "cache")
    good = Path(small[0][1]).read_bytes()
    write(Path(small[0][1]), good + b"{oops\n")
    selector.log_diff = -selector.log_diff
    with pytest.raises(DsirError, match="not valid JSON"):
        selector.compute_importance_weights()
    assert snapshot(tmp_path / "cache") == before
    write(Path(small[0][1]), good)
    with caplog.at_level(logging.INFO, "dsir"):
        selector.compute_importance_weights()
    assert f"Scores reused: {len(lines_in(Path(small[0][0])))}." in caplog.text


def test_a_loader_that_changes_fails_and_leaves_the_last_selection(tmp_path, small, new, top):
    rows = records_in(Path(small[0][1]))
    selector = ready(new(raw=["name"], raw_load_dataset_fn=lambda _: rows))
    before = top(selector)
    rows.pop()
    with pytest.raises(DsirError, match=f"name has {len(rows)} examples, but had"):
        top(selector)
    assert sorted(lines_in(tmp_path / "out")) == before


# The draw


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from([-np.inf, -1, 0, 0.5, 2]), st.booleans()), min_size=1), min_size=1
    ),
    st.lists(st.integers(0, 6), min_size=2, max_size=2),
)
def test_top_k_equals_sorting(pieces, quotas):
    weights, eligible = map(np.array, zip(*(row for piece in pieces for row in piece), strict=True))
    both = np.stack([weights, -weights], axis=1)
    wanted = []
    for target, quota in enumerate(quotas):
        left = [row for row in np.flatnonzero(eligible) if row not in wanted]
        wanted += sorted(left, key=lambda row: -both[row, target])[:quota]
    bounds = np.cumsum(list(map(len, pieces)))[:-1]
    chosen = drawing.draw(lambda: np.split(both, bounds), eligible, quotas, top_k=True)
    assert np.flatnonzero(chosen).tolist() == sorted(wanted)


def test_a_draw_has_the_inclusion_probabilities_of_its_weights():
    np.random.seed(0)
    weights = np.log([[1.0], [2], [3], [4]])
    draws = [drawing.draw(lambda: [weights], np.ones(4, bool), [2], top_k=False) for _ in range(4000)]
    np.testing.assert_allclose(np.mean(draws, axis=0), [0.2345, 0.4413, 0.6083, 0.7159], atol=0.025)


def test_smoothing_is_a_pseudo_count(small, new):
    selector = new(targets=small[1], separate_targets=True, target_laplace_smoothing=0.5)
    selector.fit_importance_estimator()
    counts = np.array(
        [sum(get_ngram_counts(ex["text"]) for ex in records_in(Path(path))) for path in small[1]]
    )
    np.testing.assert_allclose(selector.target_probs, (counts + 0.5) / (counts.sum(1, keepdims=True) + 5000))
    np.testing.assert_allclose(selector.target_proportions, counts.sum(1) / counts.sum())
    np.testing.assert_allclose(
        selector.log_diff, np.log((selector.target_probs + 1e-8) / (selector.raw_probs + 1e-8)), atol=1e-12
    )


def test_a_subclass_may_count_datasets_that_cannot_be_compared(small, new):
    class Own(HashedNgramDSIR):
        def _fit_bow(self, *args, **options):
            return super()._fit_bow(*args, **options)

    raw, targets = ([np.array(records_in(Path(names[0])))] for names in small)
    own = new(raw, targets, Own, raw_load_dataset_fn=list, target_load_dataset_fn=list)
    plain = new(small[0][:1])
    for selector in (own, plain):
        selector.fit_importance_estimator()
    np.testing.assert_array_equal(own.log_diff, plain.log_diff)


# Input


@pytest.mark.parametrize("options", [{}, {"raw_parse_example_fn": lambda ex: ex["text"]}])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, small, new, top, options):
    lines = lines_in(Path(small[0][1]))
    data = b"\xef\xbb\xbf" + b" \r\n\n\xef\xbb\xbf\t\n".join(
        b" " + line.replace(b"\n", b"\r\n") for line in lines
    )
    odd = write(tmp_path / "odd.json.gz", data.rstrip())
    assert gzip.decompress(odd.read_bytes()) == data.rstrip()
    assert list(default_load_dataset_fn(odd)) == list(map(json.loads, lines))
    selected = top(ready(new(raw=[odd], num_proc=3, **options)))
    assert selected == top(ready(new(raw=small[0][1:])))


def test_empty_files_and_more_processes_than_rows(tmp_path, new, top):
    raw = [write(tmp_path / "none.jsonl", b""), write_texts(tmp_path / "two.jsonl", ["a \ud800", None])]
    for options in ({}, {"raw_parse_example_fn": lambda ex: ex["text"] or ""}):
        selector = ready(new(raw=raw, num_proc=7, min_example_length=0, **options))
        assert top(selector, 2) == sorted(lines_in(raw[1]))


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        (
            "a.jsonl",
            b'\n{"contents": "a b"}\n',
            {},
            r'line 2: no field "text".*\nUse raw_parse_example_fn to get contents\.$',
        ),
        (
            "a.jsonl",
            b'\n{"contents": "a b"}\n',
            {"ngrams": 9},
            r"line 2: no field.*\nUse raw_parse_example_fn to get contents\.$",
        ),
        ("a.jsonl", b'{"text": ""}\n{"text": "\xe9"}\n', {"raw_parse_example_fn": str}, "line 2: not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n', {"raw_parse_example_fn": None}, "line 1: its text is of type dict"),
        ("a.jsonl.xz", b"cut short", {"raw_parse_example_fn": str}, "line 1: the file is damaged"),
        ("a.parquet", b"PAR1", {}, "Give a raw_load_dataset_fn"),
        ("a.json.gz", b'[{"text": "a"}]', {}, "Give a raw_load_dataset_fn"),
    ],
)
def test_bad_input_names_the_file_the_line_and_the_fix(tmp_path, new, name, data, options, message):
    with pytest.raises(DsirError, match=message) as caught:
        new(raw=[write(tmp_path / name, data)], **options).fit_importance_estimator()
    assert str(tmp_path / name) in str(caught.value)


def test_a_callbacks_own_error_says_where_it_happened(small, new):
    with pytest.raises(KeyError) as caught:
        new(raw_parse_example_fn=lambda ex: ex["body"]).fit_importance_estimator()
    assert caught.value.__notes__ == [f"This happened at {small[0][0]}, line 1."]


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer": "bpe"},
        {"ngrams": 0},
        {"num_buckets": -1},
        {"num_proc": 0},
        {"target_laplace_smoothing": -1},
        {"target_proportions": [0]},
        {"target_proportions": 0.5},
        {"min_example_length": None},
        {"target_proportions": [1, 1], "separate_targets": True},
        {"raw": "one.jsonl"},
        {"raw": []},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(new, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        new(**options).fit_importance_estimator()


def test_word_tokenize_says_what_it_needs(new, monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk.tokenize", None)
    with pytest.raises(DsirError, match="needs nltk"):
        new(tokenizer="word_tokenize").fit_importance_estimator()


SCRIPT = """
import os, sys
from dsir.compat import HashedNgramDSIR

class Own(HashedNgramDSIR):
    def get_perexample_metadata(self, ex, features):
        return os.getpid()

selector = Own([sys.argv[1]], [], "cache", raw_parse_example_fn=lambda ex: ex["text"], num_proc=2, ngrams=9)
selector.log_diff = range(10_000)
selector.compute_importance_weights()
print(os.getpid())
"""


def test_lambdas_and_local_classes_run_in_other_processes(tmp_path):
    raw = write_texts(tmp_path / "raw.jsonl", ["Alice", "alice ALICE"])
    done = subprocess.run([sys.executable, "-c", SCRIPT, raw], cwd=tmp_path, capture_output=True, check=True)
    assert np.load(tmp_path / "cache/log_importance_weights/0.npy").tolist() == [6720]
    assert np.load(tmp_path / "cache/perexample_metadata/1.npy")[0] != int(done.stdout)


# Saving


def test_what_is_saved_is_a_dsir_model_and_all_the_attributes(tmp_path, small, new, top, caplog):
    selector = ready(new(targets=small[1], separate_targets=True, target_proportions=[3, 1], ngrams=3))
    selector.notes = {"a": (1, None), 2: [Path("x"), np.float32(0.5), np.eye(2)]}
    selector.save(tmp_path / "saved/params.pkl")
    other = new([], [], cache="unused")
    other.load(tmp_path / "saved/params.pkl")
    np.testing.assert_equal(vars(other) | {"_dsir_fit": None}, vars(selector) | {"_dsir_fit": None})
    assert top(other, 12) == top(selector, 12)
    assert not caplog.text

    other.save(tmp_path / "again.npz")
    result = dsir.select(
        small[0], model=tmp_path / "again.npz", docs=12, top_k=True, out=tmp_path / "selection", quiet=True
    )
    assert sorted(lines_in(result.out / "data")) == top(selector, 12)
    assert result.report["kl_reduction"] > 0
    assert dsir.explain(tmp_path / "again.npz").targets[1]["raising"]


def test_exclude_keys_and_callbacks_stay_the_objects_own(tmp_path, small, new, top):
    selector = ready(new(raw_parse_example_fn=longest_words, min_example_length=5))
    selector.save(tmp_path / "saved")
    same = new(raw=small[0][:1], raw_parse_example_fn=longest_words)
    same.load(tmp_path / "saved", exclude_keys=["raw_datasets"])
    assert (same.raw_datasets, same.min_example_length, same.raw_parse_example_fn) == (
        small[0][:1],
        5,
        longest_words,
    )

    bare = new([], [])
    bare.load(tmp_path / "saved")
    assert top(bare) == top(selector)
    with pytest.raises(DsirError, match="Give this object the same raw_parse_example_fn"):
        bare.compute_importance_weights()


@pytest.mark.parametrize(
    "options", [None, {"cls": Lengths}, {"ngrams": 9}], ids=["not fitted", "own class", "own features"]
)
def test_an_estimator_that_dsir_cannot_apply_is_saved_for_its_class_alone(tmp_path, new, options):
    selector = new(**options or {})
    if options:
        selector.fit_importance_estimator()
    selector.save(tmp_path / "saved")
    other = new([], [], cls=type(selector))
    other.load(tmp_path / "saved")
    np.testing.assert_equal(vars(other) | {"_dsir_fit": None}, vars(selector) | {"_dsir_fit": None})
    with pytest.raises(DsirError, match="no table that dsir can score by"):
        dsir.Model(tmp_path / "saved")


def test_attributes_that_are_not_data_are_named(tmp_path, new, caplog):
    selector = new()
    selector.encoder = object()
    selector.save(tmp_path / "saved")
    selector.load(tmp_path / "saved")
    assert caplog.text.count("encoder") == 2


def test_a_model_of_dsir_fit_loads_if_it_is_the_papers(tmp_path, small, new, top, model):
    shares = dict(zip(small[1], (3, 1), strict=True))
    options = {"features": "reference", "buckets": 999, "docs": 12, "top_k": True, "quiet": True}
    result = dsir.select(small[0], target=shares, out=tmp_path / "selection", **options)
    selector = new()
    selector.load(result.out / "model.npz")
    selector.compute_importance_weights()
    assert top(selector, 12) == sorted(lines_in(result.out / "data"))
    assert len(table_in(result.out / "index")) == 12
    with pytest.raises(DsirError, match="does not score as this class does"):
        selector.load(model)


def test_a_pickle_is_refused_unopened(tmp_path, new):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "opened"),)

    with pytest.raises(DsirError, match=r"is a pickle.*runs any code"):
        new().load(write(tmp_path / "params.pkl", pickle.dumps(MakesAFolder())))
    assert not (tmp_path / "opened").exists()
    with pytest.raises(DsirError, match="not a dsir model"):
        new().load(ROOT / "README.md")
