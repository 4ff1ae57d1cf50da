"""`dsir score` in parts and with several models, and `dsir select --scores`."""

import logging
import shutil

import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, cli, lines_in, snapshot, table_in, write
from hypothesis import given
from hypothesis import strategies as st

import dsir
from dsir import DsirError
from dsir.io import shards
from dsir.io.decompress import OpenFile
from dsir.io.files import File

LINES = lines_in(POOL)[::3]


@pytest.fixture
def pool(tmp_path, tiny_units, caplog):
    caplog.set_level(logging.INFO, "dsir")
    write(tmp_path / "pool/a.jsonl", b"".join(LINES[:250]))
    write(tmp_path / "pool/b.jsonl.zst", b"".join(LINES[250:400]))
    for at in range(400, len(LINES), 10):
        write(tmp_path / f"pool/c{at}.jsonl", b"".join(LINES[at : at + 10]))
    return tmp_path / "pool"


def score(pool, model, out, **options):
    return dsir.score(pool, model=model, out=pool.parent / out, quiet=True, **options)


def select(pool, model, out, **options):
    """The outputs and the report, without the warnings that stale scores add to it."""
    result = dsir.select(pool, model=model, docs=50, out=pool.parent / out, quiet=True, **options)
    files = snapshot(result.out)
    del files["report.json"], files["report.html"], files["manifest.json"]
    return files, result.manifest | {"outputs": None}, result.report | {"warnings": None}


@given(st.lists(st.sampled_from([0, 1000, 200_000, 1 << 20, 1 << 30]), max_size=200), st.integers(1, 9))
def test_the_parts_are_the_pools_own_shards_in_order_and_even(sizes, count):
    files = [File(f"{k}.jsonl", f"/{k}", f"/{k}", size, 0) for k, size in enumerate(sizes)]
    parts = [shards.files_of_part(files, k, count) for k in range(count)]
    assert [shard for part in parts for shard in shards.plan_shards(part)] == shards.plan_shards(files)
    assert max(sum(file.size for file in part) for part in parts) <= sum(sizes) / count + max(
        [shards.BUNDLE_BYTES, *sizes]
    )


@pytest.mark.parametrize("numbers", [range(2), range(1, 10)], ids=["from 0", "from 1, and some empty"])
def test_parts_add_up_to_the_whole_and_select_scores_nothing(pool, model, caplog, numbers):
    parts = sorted(score(pool, model, "parts", part=f"{k}/{len(numbers)}").out for k in numbers)
    rows = [row for part in parts if (part / "scores").exists() for row in table_in(part / "scores")]
    assert rows == table_in(score(pool, model, "whole").out / "scores")
    assert select(pool, model, "reused", scores=pool.parent / "parts") == select(pool, model, "fresh")
    assert f"Scores reused: {len(LINES)}. Scored now: 0." in caplog.text


@pytest.mark.parametrize(
    ("scoring", "selecting", "said"),
    [
        ({}, {"dedupe": False, "exclude": CONTRACTS}, "Scored now: 0."),
        ({"dedupe": True, "chunk": 40, "exclude": CONTRACTS, "quality_filter": True}, None, "Scored now: 0."),
        ({"dedupe": False}, {}, "Scored now: 0."),
        ({"work_dir": "elsewhere"}, {}, "Scored now: 0."),
        (
            {"dedupe": False},
            {"chunk": 40},
            "were made with another --chunk, so these are scored again",
        ),
    ],
)
def test_scores_are_used_where_they_hold(pool, model, caplog, monkeypatch, scoring, selecting, said):
    monkeypatch.chdir(pool.parent)
    out, selecting = score(pool, model, "scores", **scoring).out, scoring if selecting is None else selecting
    monkeypatch.chdir(pool)
    assert select(pool, model, "reused", scores=out, **selecting) == select(pool, model, "fresh", **selecting)
    assert said in caplog.text


def test_a_changed_file_and_a_removed_ledger_are_scored_again_aloud(pool, model, caplog):
    out = score(pool, model, "scores").out
    write(pool / "b.jsonl.zst", b"".join(LINES[260:400]))
    wanted = select(pool, model, "fresh")
    assert select(pool, model, "reused", scores=out) == wanted
    assert f"so these are scored again: {pool / 'b.jsonl.zst'}." in caplog.text
    assert "Scores reused: 250. Scored now: 200." in caplog.text  # with the small files that share its shard
    shutil.rmtree(out / ".work")
    assert select(pool, model, "again", scores=out) == wanted
    assert ".work is gone" in caplog.text


def test_missing_parts_and_another_models_scores_are_refused(pool, model, tmp_path):
    for part in ("1/4", "3/4"):
        score(pool, model, "parts", part=part)
    with pytest.raises(DsirError, match="lacks part 2/4, 4/4"):
        select(pool, model, "out", scores=tmp_path / "parts")
    other = dsir.fit(pool, target=ASTRONOMY, method="dsir", out=tmp_path / "other.npz", quiet=True).out
    for its_model, scores in ((other, "parts"), (model, "nowhere")):
        with pytest.raises(DsirError, match="holds no finished scores by the model"):
            select(pool, its_model, "out", scores=tmp_path / scores)


@pytest.mark.parametrize(
    "flags", ["score --part 5/4", "score --part 0/0", "score --part 3", "select --docs 1 --scores {}"]
)
def test_wrong_usage_is_refused(tmp_path, model, flags):
    done = cli(*flags.format(tmp_path).split(), POOL, "--model", model, "--out", tmp_path)
    assert (done.exit_code, snapshot(tmp_path)) == (2, {})


def test_several_models_read_the_pool_once_and_score_as_each_alone(
    pool, model, tmp_path, monkeypatch, caplog
):
    fits = {
        "law/model": {"target": CONTRACTS},
        "both/model": {"target": {CONTRACTS: 1, ASTRONOMY: 1}},
        "pieces": {"target": ASTRONOMY, "method": "dsir", "chunk": 40},
    }
    models = [
        dsir.fit(pool, out=tmp_path / f"{name}.npz", quiet=True, **options).out
        for name, options in fits.items()
    ]
    opened, real = [], OpenFile.__enter__
    monkeypatch.setattr(OpenFile, "__enter__", lambda self: opened.append(self.span) or real(self))
    result = score(pool, models, "all")
    assert len(opened) == len(set(opened))
    assert [entry["scores"] for entry in result.manifest["models"]] == [
        "scores/law",
        "scores/both",
        "scores/pieces",
    ]
    for k, (path, entry) in enumerate(zip(models, result.manifest["models"], strict=True)):
        assert table_in(result.out / entry["scores"]) == table_in(
            score(pool, path, f"alone{k}").out / "scores"
        )
    assert select(pool, models[1], "reused", scores=result.out) == select(pool, models[1], "fresh")
    assert "Scored now: 0." in caplog.text
    score(pool, [*models[:2], model], "all", overwrite=True)
    assert f"Scores reused: {2 * len(LINES)}. Scored now: {len(LINES)}." in caplog.text
