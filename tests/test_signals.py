"""Every quality signal works in every command, and gives the same scores in each."""

import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from helpers import CONTRACTS, cli, records_in, table_in, topic_text, write
from plain_fasttext import one_dimension

import dsir
from dsir import DsirError, UsageError

RNG = np.random.default_rng(0)
SIGNALS = ["labels", "classes", "avoid", "column", "fasttext"]


def pages(count):
    """Rows whose score is the share of their text that is on one topic."""
    rows = []
    for number, good in enumerate(RNG.integers(0, 60, count).tolist()):
        text = f"{topic_text(RNG, 'law', good + 1, 300)} {topic_text(RNG, 'art', 60 - good, 300)}"
        meta = {"score": good / 12 + RNG.random() / 100, "kind": "good" if good >= 40 else "bad"}
        rows.append({"id": number, "text": text, "meta": meta})
    return rows


POOL = pages(200)
LABELLED = pages(400)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    write(folder / "pool.jsonl.gz", POOL)
    write(folder / "labelled.jsonl", LABELLED)
    for kind in ("good", "bad"):
        write(folder / f"{kind}.jsonl", [row for row in LABELLED if row["meta"]["kind"] == kind])
    return folder


def options_of(signal, folder):
    if signal == "fasttext":
        words = {f"{topic}{rank}": value for topic, value in (("law", 2), ("art", -2)) for rank in range(300)}
        path = one_dimension(words, labels=("__label__good", "__label__bad")).save(folder / "kind.bin")
        return {"model": path, "label": "good"}
    return {
        "labels": {"labels": folder / "labelled.jsonl", "label_field": "meta.score"},
        "classes": {"labels": folder / "labelled.jsonl", "label_field": "meta.kind", "label": "good"},
        "avoid": {"target": folder / "good.jsonl", "avoid": folder / "bad.jsonl"},
        "column": {"score_field": "meta.score"},
    }[signal]


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_signal_takes_the_top_and_scores_alike_everywhere(tmp_path, folder, signal):
    pool = folder / "pool.jsonl.gz"
    options = options_of(signal, folder)
    result = dsir.select(pool, docs=30, out=tmp_path / "out", quiet=True, **options)
    fitted = dsir.fit(pool, out=tmp_path / "model.npz", quiet=True, **options)
    dsir.score(pool, model=fitted.out, out=tmp_path / "scores", quiet=True)
    scores = np.array([row["log_weight"] for row in table_in(tmp_path / "scores/scores")])
    top = sorted(np.argsort(-scores)[:30].tolist())
    assert records_in(result.out / "data") == [POOL[k] for k in top]
    assert np.mean([POOL[k]["meta"]["kind"] == "good" for k in top]) > 0.8
    assert result.manifest["budget"]["min_score"] == scores[top].min()

    assert result.report["kl_reduction"] is None
    assert (result.report["validation"] is not None) == (signal in ("labels", "classes", "avoid"))
    page = (result.out / "report.html").read_text("utf-8")
    assert "KL" not in page
    assert "Rows from the margin" in page

    model = pickle.loads(pickle.dumps(dsir.Model(result.out / "model.npz")))
    table = pa.Table.from_pylist(POOL)
    assert model.mapper()(table)["log_weight"].to_pylist() == scores.tolist()
    assert model.mapper()(table.to_pydict())["log_weight"] == scores.tolist()
    again = dsir.select(pool, model=model, min_score=scores[top].min(), out=tmp_path / "again", quiet=True)
    assert records_in(again.out / "data") == records_in(result.out / "data")

    explained = cli("explain", fitted.out, "--top", 5)
    assert explained.exit_code == 0
    if signal != "column":
        assert "law" in explained.stdout.partition("Lowers")[0]
        assert model.score([row["text"] for row in POOL]).tolist() == scores.tolist()
        assert dsir.explain(fitted.out, POOL[0]["text"]).targets[0]["log_weight"] == scores[0]

    pytest.importorskip("datatrove")
    from datatrove.data import Document

    from dsir.datatrove import DsirFilter

    documents = [Document(row["text"], str(row["id"]), metadata={"meta": row["meta"]}) for row in POOL]
    kept = DsirFilter(fitted.out, scores[top].min()).filter_batch(documents)
    assert [k for k, verdict in enumerate(kept) if verdict is True] == top


def test_a_fasttext_file_needs_no_conversion_and_keeps_examples_out(tmp_path, folder):
    options = options_of("fasttext", folder)
    pool = folder / "pool.jsonl.gz"
    scores = dsir.Model(options["model"], "good").score([row["text"] for row in POOL])
    dsir.score(pool, out=tmp_path / "scores", quiet=True, **options)
    assert [row["log_weight"] for row in table_in(tmp_path / "scores/scores")] == scores.tolist()
    first, *others = np.argsort(-scores)[:6].tolist()
    options |= {"scores": tmp_path / "scores", "exclude": dsir.Texts([POOL[first]["text"]])}
    result = dsir.select(pool, docs=5, out=tmp_path / "out", quiet=True, **options)
    assert [row["id"] for row in records_in(result.out / "data")] == sorted(others)


def test_a_temperature_turns_the_top_into_a_sample_and_the_model_keeps_it(tmp_path, folder):
    pool = folder / "pool.jsonl.gz"
    model = dsir.fit(pool, score_field="meta.score", temperature=1, out=tmp_path / "m.npz", quiet=True).out
    result = dsir.select(pool, model=model, docs=50, out=tmp_path / "out", quiet=True)
    scores = sorted(row["meta"]["score"] for row in POOL)
    selected = [row["meta"]["score"] for row in records_in(result.out / "data")]
    assert np.mean(scores) + 0.5 < np.mean(selected) < np.mean(scores[-50:]) - 0.1
    with pytest.raises(DsirError, match="is another model"):
        dsir.fit(pool, score_field="meta.score", out=model, quiet=True)


def test_a_finished_run_is_not_kept_for_a_model_with_other_examples(tmp_path, folder):
    select = partial(dsir.select, folder / "pool.jsonl.gz", quiet=True, overwrite=True)
    model = dsir.fit(
        folder / "pool.jsonl.gz", score_field="meta.score", out=tmp_path / "m.npz", quiet=True
    ).out
    for exclude in (None, dsir.Texts([POOL[0]["text"]])):
        first = select(model=model, docs=5, exclude=exclude, out=tmp_path / "first")
        second = select(model=first.out / "model.npz", min_score=0, out=tmp_path / "second")
    assert records_in(second.out / "data") == POOL[1:]


def test_no_command_replaces_a_sample_that_was_labelled(tmp_path, folder):
    pool = folder / "pool.jsonl.gz"
    (part,) = (dsir.sample(pool, docs=50, out=tmp_path / "sample", quiet=True).out / "data").iterdir()
    write(part, rows := [row | {"edu": row["meta"]["score"]} for row in records_in(part)])
    select = partial(dsir.select, pool, docs=5, quiet=True, overwrite=True)
    with pytest.raises(DsirError, match="labels in it would be lost"):
        select(score_field="meta.score", out=tmp_path / "sample")
    assert records_in(part) == rows
    result = select(labels=tmp_path / "sample", label_field="edu", out=tmp_path / "out")
    assert result.report["validation"]["texts"] == 50


def test_each_chunk_has_its_rows_column(tmp_path, folder):
    result = dsir.select(
        folder / "pool.jsonl.gz", score_field="meta.score", chunk=31, docs=6, out=tmp_path, quiet=True
    )
    best = sorted(POOL, key=lambda row: -row["meta"]["score"])[:3]
    assert sorted(row["id"] for row in records_in(result.out / "data")) == sorted(
        2 * [row["id"] for row in best]
    )


@pytest.mark.parametrize("meta", [{}, {"score": None}, {"score": ""}, {"score": "n/a"}])
def test_a_row_without_a_score_stops_the_run_or_is_counted(tmp_path, meta):
    pool = write(tmp_path / "pool.jsonl", [*POOL[:9], POOL[9] | {"meta": meta}])
    options = {"score_field": "meta.score", "docs": 10, "quiet": True}
    with pytest.raises(DsirError, match=r'pool.jsonl, line 10: the field "meta.score" is (missing|"n/a")'):
        dsir.select(pool, out=tmp_path / "a", **options)
    result = dsir.select(pool, out=tmp_path / "b", on_error="skip", **options)
    assert records_in(result.out / "data") == POOL[:9]
    assert result.manifest["filtered"]["no_score"] == 1


def test_a_model_of_a_column_says_that_it_cannot_score_texts(tmp_path, folder):
    path = dsir.fit(
        folder / "pool.jsonl.gz", score_field="meta.score", out=tmp_path / "m.npz", quiet=True
    ).out
    model = dsir.Model(path)
    for call in (
        lambda: model.score(["text"]),
        lambda: model.mapper()({"text": ["text"]}),
        lambda: model.mapper()({"text": ["text"], "meta": [{"score": None}]}),
        lambda: dsir.explain(path, "text"),
    ):
        with pytest.raises(DsirError, match=r'field "meta\.score"'):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one signal"),
        ({"target": CONTRACTS, "score_field": "s"}, "exactly one signal"),
        ({"avoid": CONTRACTS}, "--avoid goes with --target"),
        ({"labels": CONTRACTS}, "--labels and --label-field go together"),
        ({"target": CONTRACTS, "label": "a"}, "--label chooses a class"),
        ({"score_field": "s", "method": "dsir"}, "--method does not go with --score-field"),
        ({"score_field": "s", "buckets": 9}, "--buckets does not go with --score-field"),
        ({"score_field": ""}, "--score-field must name a field"),
        ({"target": {CONTRACTS: 1}, "avoid": CONTRACTS}, "take no shares"),
    ],
)
def test_signals_that_do_not_go_together_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        dsir.select(CONTRACTS, docs=5, out=tmp_path, **options)


def test_a_label_is_refused_for_a_model_whose_class_is_fixed(tmp_path, model):
    with pytest.raises(UsageError, match="Drop --label"):
        dsir.select(CONTRACTS, model=model, label="good", docs=5, out=tmp_path)
