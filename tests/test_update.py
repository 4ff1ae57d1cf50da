"""`dsir select --update`."""

import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    CONTRACTS,
    POOL,
    ROOT,
    cli,
    prose,
    records_in,
    snapshot,
    table_in,
    texts_in,
    write_texts,
)
from storing import store

import dsir
from dsir import DsirError, UsageError
from dsir.pipeline import update
from dsir.pipeline.write import PartWriter

RNG = np.random.default_rng(0)
TEXTS = [prose(RNG, 150) for _ in range(160)]


def shard(tmp_path, name, texts, score=None, **fields):
    """Every other row is above the cut-off, unless all have one `score`."""
    rows = [
        {"text": text, "score": k % 2 if score is None else score, **fields} for k, text in enumerate(texts)
    ]
    return store(tmp_path / "pool" / name, rows)


@pytest.fixture
def select(tmp_path):
    def select(out="out", **options):
        usual = {"score_field": "score", "min_score": 1, "quiet": True}
        return dsir.select(tmp_path / "pool", out=tmp_path / out, **usual | options)

    shard(tmp_path, "1.jsonl.zst", TEXTS[:40])
    shard(tmp_path, "3.jsonl.zst", TEXTS[40:80])
    return select


def parts_of(out):
    return {name: data for name, data in snapshot(out).items() if name.startswith(("data", "index"))}


def test_updates_add_parts_and_give_the_rows_and_counts_of_one_run(tmp_path, select, byte_pairs, tiny_units):
    options = {"tokenizer": byte_pairs, "shard_size": "20KB"}
    out = select(**options).out
    for name, texts in (("0.jsonl.zst", TEXTS[80:120]), ("2.jsonl", TEXTS[120:])):
        before = parts_of(out)
        shard(tmp_path, name, texts)
        result = select(update=True, **options)
        assert parts_of(out).items() > before.items()
    assert texts_in(out / "data") == TEXTS[1::2]
    sources = [texts_in(tmp_path / row["source"])[row["row"]] for row in table_in(out / "index")]
    assert sources == TEXTS[1::2]
    whole = select("whole", **options).manifest
    for key in ("documents", "tokens", "bytes", "tokenizer", "filtered", "targets", "inputs", "settings"):
        assert result.manifest[key] == whole[key], key
    assert [entry["documents"]["selected"] for entry in result.manifest["updates"]] == [20, 20]
    assert result.report["sample_documents"]["selected"] == 40  # the first run's
    assert "80 documents" in (out / "README.md").read_text()
    finished = snapshot(out)
    select(update=True, **options)
    select(**options)
    assert snapshot(out) == finished


@pytest.mark.parametrize("has_work", [True, False])
def test_new_rows_are_deduplicated_against_earlier_ones_however_good_they_are(
    tmp_path, select, tiny_units, monkeypatch, has_work
):
    out = select(update=True).out
    shard(tmp_path, "4.jsonl", TEXTS[80:90])
    select(update=True)
    copies = [TEXTS[1], TEXTS[43].replace(" ", " new ", 2), f"{TEXTS[81]} {TEXTS[150]}", TEXTS[5][:600]]
    fresh = [TEXTS[0], TEXTS[151]]  # the first was in the pool, but not selected
    shard(tmp_path, "0.jsonl", [*copies, *fresh, TEXTS[151]], score=9)
    if has_work:
        monkeypatch.delattr(update, "sketch_parts")
    else:
        shutil.rmtree(out / ".work")
    result = select(update=True)
    assert texts_in(out / "data") == TEXTS[1:90:2] + fresh
    drops = [
        (os.path.basename(drop["shared_with"]["source"]), drop["shared_with"]["row"])
        for drop in records_in(out / "duplicates.log")
    ]
    assert drops == [
        ("1.jsonl.zst", 1),
        ("3.jsonl.zst", 3),
        ("4.jsonl", 1),
        ("1.jsonl.zst", 5),
        ("0.jsonl", 5),
    ]
    assert result.manifest["filtered"]["duplicate"] == 5


def test_an_earlier_row_keeps_its_copies_out_although_a_worse_one_is_inside_it(tmp_path, select):
    page = " ".join(TEXTS[100:108])
    store(tmp_path / "pool/2.jsonl", [{"text": page, "score": 1}, {"text": TEXTS[100], "score": 2}])
    out = select().out
    assert {page, TEXTS[100]} <= set(before := texts_in(out / "data"))
    shard(tmp_path, "4.jsonl", [TEXTS[100], page], score=5)
    select(update=True)
    assert texts_in(out / "data") == before


def test_only_the_new_shards_are_read(tmp_path, model):
    texts = texts_in(POOL)
    options = {"model": model, "min_score": -20, "out": tmp_path / "out", "quiet": True}
    old = write_texts(tmp_path / "pool/a.jsonl.zst", texts[::2])
    dsir.select(tmp_path / "pool", **options)
    write_texts(tmp_path / "pool/b.jsonl.zst", texts[1::2])
    status = old.stat()
    old.write_bytes(old.read_bytes()[:200].ljust(status.st_size, b"\0"))
    os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))
    result = dsir.select(tmp_path / "pool", update=True, **options)
    assert result.manifest["documents"]["read"] == len(texts)
    assert result.manifest["updates"][0]["documents"]["selected"] > 20


@pytest.mark.parametrize(
    "signal", [["--target", CONTRACTS], ["--model", ROOT / "tests/stored/fasttext/words.bin", "--label", 0]]
)
def test_a_selection_goes_on_with_its_own_model_and_its_printed_cutoff(tmp_path, signal):
    texts = texts_in(POOL)
    out = tmp_path / "out"
    examples = write_texts(tmp_path / "evals.jsonl", TEXTS[:2])
    write_texts(tmp_path / "pool/a.jsonl", texts[::4])
    printed = cli(
        "select", tmp_path / "pool", *signal, "--exclude", examples, "--fraction", 0.1, "--out", out
    ).stdout
    cutoff = printed.partition("Cut-off")[2].split()[0]
    before = parts_of(out) | {"model.npz": (out / "model.npz").read_bytes()}
    leaks = [f"{text} {TEXTS[0]}" for text in texts[2::4]]
    write_texts(tmp_path / "pool/b.jsonl", texts[1::4] + leaks)
    again = ["select", "--config", out / "config.yaml", "--update"]
    assert "--min-score" in cli(*again).stderr
    again += ["--model", out / "model.npz", "--min-score"]
    assert f"Give --min-score {cutoff}," in cli(*again, -5).stderr
    assert "Dry run" in cli(*again, cutoff, "--dry-run").stdout
    assert "from 1 new file, in 1 new part" in cli(*again, cutoff).stdout
    assert snapshot(out).items() >= before.items()
    assert not set(leaks) & set(texts_in(out / "data"))


def test_what_would_make_the_parts_disagree_is_refused_and_changes_nothing(tmp_path, select, model):
    out = select().out
    before = snapshot(out)
    shard(tmp_path, "4.jsonl", TEXTS[80:90])
    for options, message in [
        ({"update": False}, "add --update"),
        ({"min_score": 0.5}, "Give --min-score 1.0"),
        ({"seed": 1}, "--seed was 0"),
        ({"dedupe": False}, "--dedupe was true"),
        ({"compress": "zstd"}, '--compress was "none"'),
        ({"exclude": CONTRACTS}, "other examples"),
        ({"score_field": "other"}, "other scores"),
        ({"score_field": None, "model": model}, "other options"),
        ({"overwrite": True}, "one of them"),
    ]:
        with pytest.raises(DsirError, match=message):
            select(**{"update": True} | options)
    with pytest.raises(UsageError, match="fixed cut-off"):
        select(update=True, min_score=None, docs=5)
    moved = shutil.move(tmp_path / "pool/3.jsonl.zst", tmp_path)
    with pytest.raises(DsirError, match=r"pool/3\.jsonl\.zst, which the pool no longer has"):
        select(update=True)
    shutil.move(moved, tmp_path / "pool")
    part = shutil.move(out / "data/part-00000.jsonl", tmp_path)
    with pytest.raises(DsirError, match=r"part-00000\.jsonl was removed or changed"):
        select(update=True)
    shutil.move(part, out / "data")
    shard(tmp_path, "1.jsonl.zst", TEXTS[:39])
    with pytest.raises(DsirError, match=r"pool/1\.jsonl\.zst has another size"):
        select(update=True)
    assert snapshot(out) == before


@pytest.mark.parametrize("then", ["again", "another shard", "no shard"])
def test_a_stopped_update_is_finished_and_never_taken_for_a_first_run(tmp_path, select, monkeypatch, then):
    shard(tmp_path, "2.jsonl", TEXTS[:2])
    for out in ("out", "unbroken"):
        select(out)
    added = shard(tmp_path, "4.jsonl", TEXTS[76:90])
    with monkeypatch.context() as patch:
        real = PartWriter.write
        patch.setattr(PartWriter, "write", lambda *arguments: real(*arguments) and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            select(update=True)
    assert not (tmp_path / "out/manifest.json").exists()
    with pytest.raises(DsirError, match="--update has not finished"):
        select()
    if then != "again":
        added.unlink()
    if then == "another shard":
        shard(tmp_path, "5.jsonl", TEXTS[100:104])
    assert snapshot(select(update=True).out) == snapshot(select("unbroken", update=True).out)


@pytest.mark.parametrize("rows", [{"score": 0, "language": "en"}, {"score": 1, "language": "de"}])
def test_shards_that_add_no_row_are_recorded_all_the_same(tmp_path, select, rows):
    shard(tmp_path, "2.jsonl", TEXTS[80:84], language="en")
    before = parts_of(select(where="language = en", shuffle=True).out)
    shard(tmp_path, "4.jsonl.zst", TEXTS[90:100], **rows)
    result = select(where="language = en", shuffle=True, update=True)
    assert parts_of(result.out) == before
    assert (result.manifest["documents"]["read"], result.manifest["updates"][0]["parts"]) == (94, 0)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_new_parquet_parts_have_the_earlier_columns(tmp_path, select, caplog, suffix):
    shutil.rmtree(tmp_path / "pool")
    shard(tmp_path, f"1.{suffix}", TEXTS[:4], meta={"year": 1, "tags": ["a"]}, weight=0.5)
    out = select(format="parquet").out
    shard(tmp_path, f"2.{suffix}", TEXTS[4:8], weight=2)
    select(format="parquet", update=True)
    assert len({pq.read_schema(path) for path in (out / "data").iterdir()}) == 1
    assert [row["weight"] for row in table_in(out / "data")] == [0.5, 0.5, 2, 2]
    assert "differ in schema" not in caplog.text
    shard(tmp_path, f"3.{suffix}", TEXTS[8:12], extra="x")
    select(format="parquet", update=True)
    assert "differ in schema" in caplog.text


def test_the_card_keeps_the_first_runs_target_and_the_config_makes_the_next_update(tmp_path):
    pool = tmp_path / "pool"
    pool.mkdir()
    shutil.copy(POOL / "contracts.jsonl", pool)
    out = tmp_path / "out"
    first = dsir.select(pool, target=CONTRACTS, method="dsir", docs=20, out=out, quiet=True)
    shutil.copy(POOL / "code.jsonl", pool)
    cutoff = first.manifest["budget"]["min_score"]
    dsir.select(pool, model=out / "model.npz", min_score=cutoff, update=True, out=out, quiet=True)
    shutil.copy(POOL / "weather.jsonl", pool)
    assert cli("select", "--config", out / "config.yaml", "--update").exit_code == 0
    card = (out / "README.md").read_text()
    for text in ("| Pool | `pool/` | 3 |", "`target/contracts.jsonl`", "| `--docs` | `20` |", "2 updates"):
        assert text in card
    assert "model.npz" not in card
