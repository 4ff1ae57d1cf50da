"""--min-score, --per and --where in a selection, against sorting the rows in plain Python."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, cli, prose, records_in, run, snapshot, table_in, write
from storing import store

import dsir
from dsir import DsirError, UsageError
from dsir.reporting.text import rounded_down

RNG = np.random.default_rng(0)
TOPICS = {"law": (300, 3.0), "art": (200, 1.0), "sea": (100, -2.0)}  # rows, and their mean score
ROWS = [
    {"text": prose(RNG, RNG.integers(20, 60)), "topic": topic, "year": int(RNG.integers(2000, 2010))}
    | {"score": float(RNG.normal(mean))}
    for topic, (count, mean) in TOPICS.items()
    for _ in range(count)
]
ROWS = [ROWS[k] | {"id": number} for number, k in enumerate(RNG.permutation(len(ROWS)))]


def best(rows, count):
    return {row["id"] for row in sorted(rows, key=lambda row: -row["score"])[:count]}


def select(out, pool, **options):
    result = dsir.select(pool, out=out, quiet=True, **{"score_field": "score", "format": "jsonl"} | options)
    return result, {int(row["id"]) for row in records_in(out / "data")}


@pytest.fixture
def pool(tmp_path):
    return write(tmp_path / "pool.jsonl", ROWS)


@pytest.mark.parametrize("name", ["p.jsonl", "p.jsonl.zst", "p.parquet", "p.csv"])
def test_each_group_gives_its_best_among_the_rows_that_meet_the_conditions(tmp_path, tiny_units, name):
    recent = [row for row in ROWS if row["year"] >= 2005]
    pool = store(tmp_path / name, ROWS)
    result, ids = select(tmp_path / "out", pool, docs=60, per="topic", where="year >= 2005")
    groups = {group["name"]: group for group in result.manifest["groups"]}
    assert len(ids) == 60
    for topic in TOPICS:
        rows = [row for row in recent if row["topic"] == topic]
        count = groups[topic]["selected"]["documents"]
        assert abs(count - 60 * len(rows) / len(recent)) < 1
        assert ids & {row["id"] for row in rows} == best(rows, count)
        assert groups[topic]["read"]["documents"] == len(rows)
        assert groups[topic]["min_score"] == sorted(row["score"] for row in rows)[-count]
    assert result.manifest["filtered"]["where"] == len(ROWS) - len(recent)
    assert {row["row"] for row in table_in(result.out / "index")} == ids


def test_a_fraction_is_of_the_tokens_that_meet_the_conditions(tmp_path, pool):
    result, ids = select(tmp_path / "out", pool, fraction=0.5, where="topic = sea")
    sea = sorted((row for row in ROWS if row["topic"] == "sea"), key=lambda row: -row["score"])
    filled = np.cumsum([len(row["text"].split()) for row in sea])
    assert ids == best(sea, np.count_nonzero(filled <= filled[-1] // 2))
    assert result.report["sample_documents"]["pool"] == len(sea)


def test_a_group_full_of_copies_still_gives_its_share(tmp_path):
    copied = next(row for row in ROWS if row["topic"] == "sea") | {"score": 9.0}
    pool = write(tmp_path / "pool.jsonl", ROWS + [copied | {"id": 1000 + k} for k in range(400)])
    result, _ = select(tmp_path / "out", pool, docs=100, per="topic")
    rows = records_in(result.out / "data")
    assert Counter(row["topic"] for row in rows) == {"law": 30, "art": 20, "sea": 50}
    assert len({row["text"] for row in rows}) == 100


@pytest.mark.parametrize("own_rows", [0, 40])
def test_a_row_that_misses_its_groups_cutoff_does_not_push_out_its_copy(tmp_path, own_rows):
    rows = [row | {"topic": "a", "score": 200 - k} for k, row in enumerate(ROWS[:100])]
    rows += [row | {"topic": "b", "score": row["score"] - 100, "id": 1000 + row["id"]} for row in rows[50:70]]
    rows += [row | {"topic": "b", "score": -k} for k, row in enumerate(ROWS[100 : 100 + own_rows])]
    _, ids = select(tmp_path / "out", write(tmp_path / "pool.jsonl", rows), docs=len(rows) // 5, per="topic")
    assert ids == best(rows[:100], 20) | best(rows[100:], (20 + own_rows) // 5)


def test_nor_does_it_once_other_copies_have_moved_the_cutoff(tmp_path):
    a = [row | {"topic": "a", "score": 200 - k} for k, row in enumerate(ROWS[:100])]
    # The first ten of b copy selected rows of a, and the next ten copy rows that a does not select.
    b = [row | {"topic": "b", "score": -k, "id": 1000 + k} for k, row in enumerate(a[:10] + a[50:60])]
    b += [row | {"topic": "b", "score": -100 - k} for k, row in enumerate(ROWS[100:180])]
    _, ids = select(tmp_path / "out", write(tmp_path / "pool.jsonl", a + b), docs=20, per="topic")
    assert ids == best(a, 10) | {row["id"] for row in b[10:20]}


def test_copies_in_two_groups_are_chosen_whatever_their_order(tmp_path):
    rows = [row | {"topic": "a", "score": row["id"] % 5} for row in ROWS[:100]]
    rows += [row | {"topic": "b", "score": row["id"] % 5, "id": 1000 + row["id"]} for row in ROWS[50:150]]
    _, forwards = select(tmp_path / "a", write(tmp_path / "a.jsonl", rows), docs=21, per="topic")
    _, backwards = select(tmp_path / "b", write(tmp_path / "b.jsonl", rows[::-1]), docs=21, per="topic")
    assert forwards == backwards


def test_rows_without_the_field_are_a_group_of_their_own(tmp_path):
    rows = [row | {"topic": None} if row["topic"] == "sea" else row for row in ROWS]
    result, ids = select(tmp_path / "out", write(tmp_path / "pool.jsonl", rows), docs=60, per="topic")
    assert [group["name"] for group in result.manifest["groups"]] == ["law", "art", None]
    assert best([row for row in rows if row["topic"] is None], 10) < ids


def test_targets_with_shares_take_from_every_group(tmp_path):
    shares = {CONTRACTS: 1, ASTRONOMY: 3}
    result = run(
        tmp_path, target=shares, docs=138, per="meta.domain", method="dsir", min_tokens=0, dedupe=False
    )
    counts = Counter(row["meta"]["domain"] for row in records_in(result.out / "data"))
    assert counts == {"astronomy": 6, "code": 14, "contracts": 10, "forum": 56, "recipes": 32, "weather": 20}
    assert [target["selected"]["documents"] for target in result.manifest["targets"]] == [34, 104]


def test_a_field_with_a_value_for_each_row_is_refused(tmp_path, pool, monkeypatch):
    monkeypatch.setattr("dsir.pipeline.groups.MAX_GROUPS", 50)
    with pytest.raises(DsirError, match="--per has more than 50 different values"):
        select(tmp_path / "out", pool, docs=60, per="id")


@pytest.mark.parametrize("option", [{"per": "topik"}, {"where": "topik = law"}, {"score_field": "topik"}])
@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_misspelt_field_is_an_error(tmp_path, pool, option, on_error):
    with pytest.raises(DsirError, match=r"(?s)topik.*Did you mean .?topic"):
        select(tmp_path / "out", pool, docs=60, on_error=on_error, **option)


def test_a_fixed_cutoff_takes_every_row_that_reaches_it(tmp_path, pool):
    lowest = ROWS[0]["score"]
    result, ids = select(tmp_path / "out", pool, min_score=lowest)
    assert ids == {row["id"] for row in ROWS if row["score"] >= lowest}
    assert result.manifest["budget"]["min_score"] == lowest
    forecast = dsir.select(
        pool, score_field="score", min_score=lowest, dry_run=True, out=tmp_path / "no"
    ).forecast
    assert forecast["selected"]["documents"] == len(ids)


@pytest.mark.parametrize("cutoff", [0, -1.5])
def test_a_cutoff_may_be_zero_or_negative(tmp_path, pool, cutoff):
    result = cli("select", pool, "--score-field", "score", "--min-score", cutoff, "--out", tmp_path / "out")
    assert f"Cut-off       {float(cutoff)}" in result.stdout
    assert records_in(tmp_path / "out/data") == [row for row in ROWS if row["score"] >= cutoff]


@pytest.mark.parametrize("options", [{}, {"top_k": True}])
@pytest.mark.parametrize("target", [CONTRACTS, {CONTRACTS: 1, ASTRONOMY: 1}])
def test_the_reported_cutoff_judges_each_shard_as_the_first_run_did(tmp_path, target, options):
    first = run(tmp_path / "first", target=target, fraction=0.1, **options)
    cutoffs = [target["min_score"] for target in first.manifest["targets"]]
    again = run(
        tmp_path / "again",
        POOL / "contracts.jsonl",
        model=first.out / "model.npz",
        min_score=cutoffs,
        **options,
    )
    assert records_in(again.out / "data") == [
        row for row in records_in(first.out / "data") if row["meta"]["domain"] == "contracts"
    ]


@pytest.mark.parametrize(
    ("cutoff", "shown"),
    [
        (0.3, "0.3"),
        (2.71828182, "2.718281"),
        (-2.71828182, "-2.718282"),
        (1.23456789e-6, "1.234567e-06"),
        (0.99999912345678, "0.9999991234567"),
        (1700000000123.0, "1700000000123.0"),
    ],
)
def test_a_printed_cutoff_is_short_and_takes_no_fewer_rows(cutoff, shown):
    assert rounded_down(cutoff) == shown


def test_a_float32_column_reaches_the_cutoff_that_it_spells(tmp_path):
    scores = pa.array([4.0, 4.1, 4.2], pa.float32())
    table = pa.table({"id": [0, 1, 2], "text": [row["text"] for row in ROWS[:3]], "score": scores})
    for k, cutoff in enumerate([4.1, scores[1].as_py()]):
        assert select(tmp_path / str(k), table, min_score=cutoff)[1] == {1, 2}


def test_the_newer_of_two_copies_stays(tmp_path):
    rows = [
        row | {"score": 1_750_000_000_000 + k % 2, "id": k} for k, row in enumerate(np.repeat(ROWS[:40], 2))
    ]
    assert select(tmp_path / "out", write(tmp_path / "p.jsonl", rows), min_score=0)[1] == set(range(1, 80, 2))


@pytest.mark.parametrize("scores", [[1e16], [1.0, 2.0, -1.7976931348623157e308]])
def test_huge_scores_are_reported(tmp_path, scores):
    rows = [row | {"score": scores[row["id"] % len(scores)]} for row in ROWS[:30]]
    result, _ = select(tmp_path / "out", write(tmp_path / "pool.jsonl", rows), docs=10)
    assert result.report["targets"][0]["scores"]["cutoff"] == max(scores)


def test_a_fixed_cutoff_drops_copies_and_leaks(tmp_path):
    top = sorted(ROWS, key=lambda row: -row["score"])[:10]
    pool = write(tmp_path / "pool.jsonl", [*ROWS, top[0] | {"id": 1000, "score": top[1]["score"]}])
    _, ids = select(tmp_path / "out", pool, min_score=top[-1]["score"], exclude=dsir.Texts([top[2]["text"]]))
    assert ids == best(top, 10) - {top[2]["id"]}


def test_a_cutoff_that_no_row_reaches_is_an_error(tmp_path, pool):
    with pytest.raises(DsirError, match="reaches --min-score"):
        select(tmp_path / "out", pool, min_score=99)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_score": "high"}, "--min-score must be a number"),
        ({"min_score": "nan"}, "--min-score must be a number"),
        ({"min_score": "2,5"}, "must be one number"),
        ({"min_score": 1, "docs": 5}, "exactly one budget"),
        ({"min_score": 1, "per": "topic"}, "--per divides an amount"),
        ({"min_score": 1, "score_field": None, "target": {CONTRACTS: 1, ASTRONOMY: 1}}, "needs 2 numbers"),
    ],
)
def test_a_senseless_cutoff_is_refused(tmp_path, pool, options, message):
    with pytest.raises(UsageError, match=message):
        select(tmp_path / "out", pool, **options)


def test_rows_with_equal_scores_are_chosen_whatever_their_order(tmp_path):
    rows = [row | {"score": round(row["score"])} for row in ROWS]
    _, forwards = select(tmp_path / "a", write(tmp_path / "a.jsonl", rows), docs=70)
    _, backwards = select(tmp_path / "b", write(tmp_path / "b.jsonl", rows[::-1]), docs=70)
    assert forwards == backwards


def test_scores_serve_a_selection_with_the_same_groups_and_conditions(tmp_path, pool, caplog):
    model = dsir.fit(pool, score_field="score", out=tmp_path / "model.npz", quiet=True).out
    options = {"model": model, "per": "topic", "where": ["year < 2008", "topic != art"]}
    dsir.score(pool, out=tmp_path / "scores", quiet=True, **options)
    for row, scored in zip(ROWS, table_in(tmp_path / "scores/scores"), strict=True):
        if row["year"] < 2008 and row["topic"] != "art":
            assert (scored["log_weight"], scored["filtered"]) == (row["score"], None)
        else:
            assert scored["filtered"] == "where"
    with caplog.at_level("INFO", "dsir"):
        select(tmp_path / "reused", pool, score_field=None, scores=tmp_path / "scores", docs=40, **options)
    assert "Scored now: 0." in caplog.text
    select(tmp_path / "fresh", pool, score_field=None, docs=40, **options)
    assert snapshot(tmp_path / "reused/data") == snapshot(tmp_path / "fresh/data")
