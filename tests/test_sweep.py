"""`dsir sweep`, from a pool to the command that selects the best budget."""

import json
import shlex
from fractions import Fraction

import numpy as np
import pytest
from helpers import cli, snapshot, texts_in, topic_text, write, write_texts
from hypothesis import given
from hypothesis import strategies as st

import dsir
from dsir.pipeline.nested_budgets import fractions_to_try

WORDS = 50  # in a row
ROWS = 1600  # of which an eighth are wanted
TOKENS = WORDS * ROWS


def rows(topic, count, seed):
    rng = np.random.default_rng(seed)
    return [topic_text(rng, topic, WORDS, 60) for _ in range(count)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    texts = rows("good", ROWS // 8, 0) + rows("other", ROWS - ROWS // 8, 1)
    records = [{"text": text, "score": -k, "side": "ab"[k % 2]} for k, text in enumerate(texts)]
    return {
        "pool": write(folder / "the pool.jsonl.zst", records),
        "target": write_texts(folder / "target.jsonl", rows("good", 300, 2)),
        "few": write_texts(folder / "few.jsonl", rows("good", 2, 5)),
        "heldout": write_texts(folder / "heldout.jsonl", rows("good", 40, 3)),
    }


def sweep(out, files, train_tokens, **options):
    signal = {} if "target" in options else {"score_field": "score", "heldout": files["heldout"]}
    usual = {"pool": files["pool"], "repeats": 3, "quiet": True}
    return dsir.sweep(out=out, train_tokens=train_tokens, **usual | signal | options)


def selected_by(result, monkeypatch, folder):
    """Run the recommended command. Returns its manifest, and what it printed."""
    monkeypatch.chdir(folder)
    ran = cli(*shlex.split(result.command)[1:])
    assert ran.exit_code == 0, ran.stderr
    return json.loads((folder / "selected/manifest.json").read_text()), ran.stderr


def test_a_short_run_keeps_just_the_wanted_rows(tmp_path, files):
    result = sweep(tmp_path, files, TOKENS // 4)
    assert result.fraction == 1 / 8
    for trial in result.report["trials"]:
        assert trial["tokens"] == trial["fraction"] * TOKENS
        assert trial["epochs"] == TOKENS // 4 / trial["tokens"]
        assert trial["min_score"] == 1 - trial["fraction"] * ROWS


def test_where_all_rows_are_equally_good_repeats_only_do_harm(tmp_path, files):
    records = [{"text": text, "score": -k} for k, text in enumerate(rows("good", ROWS, 4))]
    result = sweep(tmp_path / "out", files, 2 * TOKENS, pool=write(tmp_path / "pool.jsonl", records))
    losses = [trial["bits_per_byte"] for trial in result.report["trials"]]
    assert (result.fraction, losses) == (1, sorted(losses))
    assert result.report["trials"][-1]["verdict"] == "worse"


def test_the_command_selects_the_recommended_rows_without_scoring_again(tmp_path, files, monkeypatch):
    result = sweep(tmp_path / "sweep", files, TOKENS // 4, target=files["target"], seed=3)
    best = result.report["recommended"]
    assert (result.fraction, result.report["judged_on"]) == (1 / 8, "tenth")
    monkeypatch.setattr("dsir.pipeline.score._score_batch", None)
    manifest, _ = selected_by(result, monkeypatch, tmp_path)
    assert manifest["tokens"]["selected"] == best["tokens"]
    assert manifest["budget"]["min_score"] == best["min_score"]
    assert all("good" in text for text in texts_in(tmp_path / "selected/data"))


def test_the_command_has_every_option_that_shaped_the_budgets(tmp_path, files, monkeypatch):
    texts = texts_in(files["pool"])
    records = [{"body": text, "score": -k, "side": "ab"[k % 2]} for k, text in enumerate(texts + texts[:9])]
    options = {
        "pool": write(tmp_path / "it's.jsonl", [*records, {"no": "text", "score": 1}]),
        "text_field": "body",
        "target_field": "text",
        "on_error": "skip",
        "where": "score < -20",
        "per": "side",
        "dedupe": False,
        "decontaminate": False,
        "exclude": write_texts(tmp_path / "exclude.jsonl", texts[30:40]),
        "chunk": 30,
        "temperature": 50,
        "seed": 2,
    }
    result = sweep(tmp_path / "sweep", files, TOKENS // 4, **options)
    manifest, _ = selected_by(result, monkeypatch, tmp_path)
    best = result.report["recommended"]
    assert [manifest[unit]["selected"] for unit in ("documents", "bytes")] == [
        best["documents"],
        best["bytes"],
    ]
    assert best["min_score"] is None
    assert manifest["filtered"]["excluded"] > 0


def test_with_a_tokenizer_the_grid_is_in_its_tokens(tmp_path, files, letters):
    trials = sweep(tmp_path / "out", files, 2 * TOKENS, tokenizer=letters, steps=1).report["trials"]
    assert trials[0]["tokens"] > 3 * TOKENS
    assert 8 < trials[-1]["epochs"] < 17  # the tokens of a budget are estimated from its own text


def test_copies_count_once_and_leaks_teach_nothing(tmp_path, files):
    texts = texts_in(files["pool"])
    heldout = texts_in(files["heldout"])

    def trials(name, texts, **options):
        pool = write(
            tmp_path / f"{name}.jsonl", [{"text": text, "score": -k} for k, text in enumerate(texts)]
        )
        return sweep(tmp_path / name, files, TOKENS, pool=pool, **options).report["trials"]

    (clean, *_) = trials("clean", texts)
    (copied, *_) = trials("copied", texts + texts[:400])
    (leaky, *_) = trials("leaky", heldout + texts, decontaminate=False)
    assert (copied["tokens"], copied["bits_per_byte"]) == (TOKENS, clean["bits_per_byte"])
    assert leaky["tokens"] == TOKENS + 40 * WORDS
    assert leaky["bits_per_byte"] == pytest.approx(clean["bits_per_byte"], abs=0.02)


def test_the_result_does_not_depend_on_the_workers(tmp_path, files, tiny_units, monkeypatch):
    results = []
    for workers in (1, 4):
        (tmp_path / str(workers)).mkdir()
        monkeypatch.chdir(tmp_path / str(workers))
        results.append(snapshot(sweep("out", files, TOKENS // 4, workers=workers, steps=1).out.absolute()))
    assert results[0] == results[1]


@given(st.integers(1, 10**13), st.integers(1, 10**13))
def test_the_budgets_reach_from_the_whole_pool_to_between_8_and_16_epochs(pool_tokens, train_tokens):
    fractions = fractions_to_try(pool_tokens, train_tokens)
    assert fractions == sorted(set(fractions), reverse=True)
    assert fractions[0] == 1
    assert 3 <= len(fractions) <= 10
    epochs = Fraction(train_tokens) / (fractions[-1] * pool_tokens)
    assert epochs > 8
    assert epochs <= 16.000001 or len(fractions) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--score-field score", "With --score-field, give --heldout"),
        ("--score-field score --target {target}", "give the text of --target as --heldout"),
        ("--target {few}", "No tenth of the target"),
        ("--score-field score --heldout {heldout} --train-tokens 8M", "even the whole pool 100 times"),
        ("--target {target} --train-tokens 0", "--train-tokens"),
        ("--score-field score --heldout {heldout} --min-tokens 999", "no document passes the filters"),
        ("--score-field score --heldout {heldout} --where score=0 --train-tokens 99", "no choice to make"),
    ],
)
def test_bad_input_gets_a_clear_message(tmp_path, files, flags, message):
    result = cli(
        "sweep", files["pool"], "--train-tokens=9K", "--out", tmp_path, *flags.format(**files).split()
    )
    assert result.exit_code in (1, 2)
    assert message in result.stderr
