"""`dsir blend`: the shares, the shuffle and the files."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from helpers import POOL, ROOT, cli, letters_in, lines_in, mix, records_in, snapshot, texts_in, write
from hypothesis import given
from hypothesis import strategies as st

import dsir
from dsir.features import twin
from dsir.io import spills
from dsir.mixture import blend_outputs
from dsir.mixture.blending import fill_quota

SHARES = {path.stem: 0.0 for path in POOL.iterdir()} | {"code": 0.5, "contracts": 0.3, "astronomy": 0.2}


@pytest.fixture
def blend(tmp_path, monkeypatch):
    monkeypatch.setattr(spills, "PART_BYTES", 200_000)
    monkeypatch.setattr(spills, "RUN_BYTES", 30_000)
    usual = {"weights": write(tmp_path / "shares.json", [SHARES]), "tokens": 100_000, "quiet": True}
    return lambda out, pool=POOL, **options: dsir.blend(pool, out=tmp_path / out, **usual | options)


def tokens_by_domain(records, count=lambda text: len(twin.tokens(text, "fast"))):
    tokens = Counter()
    for record in records:
        tokens[record["meta"]["domain"]] += count(record["text"])
    return tokens


def wanted(tokens, shares=SHARES):
    return pytest.approx({name: share * tokens for name, share in shares.items() if share}, rel=0.01)


@pytest.mark.parametrize("tokens", [20_000, 200_000])
def test_each_domain_has_its_share_and_rows_repeat_evenly(blend, tokens):
    result = blend("out", tokens=tokens, dedupe=False)
    found = tokens_by_domain(records_in(result.out / "data"))
    assert found == wanted(tokens)
    assert {name: domain["tokens"] for name, domain in result.manifest["domains"].items()} == found
    copies = Counter(lines_in(result.out / "data"))
    assert set(copies) <= set(lines_in(POOL))
    for name, domain in result.manifest["domains"].items():
        times = {copies[line] for line in lines_in(POOL / f"{name}.jsonl")}
        assert times == {int(domain["epochs"]), int(domain["epochs"]) + 1}


def test_every_shard_is_a_shuffled_sample_of_the_whole(blend):
    parts = [records_in(path) for path in sorted((blend("out", tokens=300_000).out / "data").iterdir())]
    assert len(parts) > 4
    flags = [np.array([record["meta"]["domain"] == "code" for record in part]) for part in parts]
    whole = np.concatenate(flags)
    assert [part.mean() for part in flags] == pytest.approx([whole.mean()] * len(parts), abs=0.12)
    assert abs(np.corrcoef(whole[1:], whole[:-1])[0, 1]) < 0.07
    ids = [record["id"] for part in parts for record in part]
    assert np.mean([first == second for first, second in pairwise(ids)]) < 0.02


def test_the_files_depend_on_the_seed_and_not_on_workers_or_units(blend, request, monkeypatch):
    first = snapshot(blend("one", workers=1).out)
    request.getfixturevalue("tiny_units")
    monkeypatch.setattr(spills, "MAX_GROUPS", 2)
    assert snapshot(blend("many", workers=4).out) == first
    assert snapshot(blend("other", seed=1).out / "data") != snapshot(blend("one").out / "data")


def test_the_same_rows_give_the_same_blend_however_they_are_saved(tmp_path, blend):
    saved = write(
        tmp_path / "all.jsonl.gz", b"\xef\xbb\xbf" + b" \r\n\r\n".join(map(bytes.strip, lines_in(POOL)))
    )
    found = blend("saved", saved, domain_field="meta.domain").out / "data"
    assert records_in(found) == records_in(blend("clean").out / "data")


def test_a_mixed_pool_is_parted_into_folders_that_export_knows(tmp_path, blend):
    pool = write(tmp_path / "all.jsonl.zst", sorted(records_in(POOL), key=lambda record: record["text"]))
    out = blend("out", pool, domain_field="meta.domain", by_domain=True, compress="gzip").out
    found = {folder.name: tokens_by_domain(records_in(folder)) for folder in (out / "data").iterdir()}
    assert {name: tokens[name] for name, tokens in found.items() if len(tokens) == 1} == wanted(100_000)
    assert str(out / "data/code") in dsir.export(out / "weights.json", to="levanter")
    again = blend("again", None, weights=out / "weights.json", tokens=30_000)
    assert tokens_by_domain(records_in(again.out / "data")) == wanted(30_000)


def test_a_name_cannot_lead_out_of_the_folder(tmp_path, blend):
    pool = write(
        tmp_path / "p.jsonl", [{"text": f"a {name[-1]}{len(name)}", "d": name} for name in ("../../up", "UP")]
    )
    weights = write(tmp_path / "w.json", [{"../../up": 0.5, "UP": 0.5}])
    out = blend("out", pool, weights=weights, domain_field="d", by_domain=True, tokens=4).out
    assert sorted(snapshot(out / "data")) == ["UP/part-00000.jsonl", "up_2/part-00000.jsonl"]
    assert list(json.loads(dsir.export(out / "weights.json", to="doremi"))["eval_domain_weights"]) == [
        "UP",
        "up_2",
    ]


def test_files_in_none_of_the_weights_domains_are_warned_of(tmp_path, blend, caplog):
    weights = {
        "weights": {"a": 1},
        "split_by": "paths",
        "domains": {"a": {"paths": [str(POOL / "code.jsonl")]}},
    }
    result = blend("out", weights=write(tmp_path / "w.json", [weights]), tokens=9000)
    assert tokens_by_domain(records_in(result.out / "data")) == wanted(9000, {"code": 1})
    assert f"left out: {POOL / 'astronomy.jsonl'}" in caplog.text


def test_clusters_of_format_1_part_the_pool_as_they_did(blend):
    weights = ROOT / "tests/stored/mix-format-1/weights.json"
    stored = json.loads(weights.read_text("utf-8"))
    for name, domain in blend("out", weights=weights, dedupe=False).manifest["domains"].items():
        assert domain["share"] == pytest.approx(stored["weights"][name], rel=0.01)
        assert domain["tokens"] / domain["epochs"] == pytest.approx(stored["domains"][name]["tokens"])


def test_weights_found_with_a_tokenizer_are_blended_in_its_tokens(tmp_path, blend, letters):
    found = mix(tmp_path / "mix", tokenizer=letters, steps=1, repeats=1)
    out = blend("out", weights=found.out / "weights.json", tokens=1_200_000).out / "data"
    assert letters_in(texts_in(out)) == pytest.approx(1_200_000, rel=0.01)
    assert tokens_by_domain(records_in(out), lambda text: letters_in([text])) == wanted(
        1_200_000, found.weights
    )


def test_after_a_crash_the_pool_is_not_read_again(tmp_path, blend, monkeypatch):
    whole = snapshot(blend("whole").out)
    real = blend_outputs._write_part

    def write_part(*arguments):
        if arguments[-2].paths[0].name == "part-00001.jsonl":
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(blend_outputs, "_write_part", write_part)
    with pytest.raises(KeyboardInterrupt):
        blend("out", workers=1)
    assert not (tmp_path / "out/manifest.json").exists()
    monkeypatch.setattr(blend_outputs, "_write_part", real)
    monkeypatch.delattr("dsir.mixture.domains.read_blocks")
    assert snapshot(blend("out").out) == whole


def test_other_weights_leave_nothing_of_the_last(tmp_path, blend):
    blend("out", by_domain=True)
    weights = write(tmp_path / "w.json", [{"code": 1}])
    assert snapshot(blend("out", weights=weights, overwrite=True).out) == snapshot(
        blend("new", weights=weights).out
    )


@given(st.lists(st.integers(1, 50), max_size=30).map(lambda sizes: np.array(sizes, int)), st.integers(0, 400))
def test_no_row_that_is_left_would_come_nearer(sizes, quota):
    taken = fill_quota(np.arange(len(sizes))[::-1], sizes, quota)
    missing = quota - sizes[taken].sum()
    assert len(set(taken)) == len(taken)
    assert all(abs(missing - size) >= abs(missing) for size in np.delete(sizes, taken))
    assert missing > -25


@pytest.mark.parametrize(
    ("shares", "tokens", "code", "message"),
    [
        ({"cod": 1}, "1K", 1, "Did you mean 'code'?"),
        ({"code": 1}, "1", 1, "no room for a whole row"),
        (
            {"code": 0.99999, "contracts": 0.00001},
            "10K",
            0,
            "More than 1% off the weight, since rows are not cut",
        ),
        ({"code": 1}, "200K", 0, "Heavy repetition: code"),
    ],
)
def test_what_cannot_be_done_is_said(tmp_path, shares, tokens, code, message):
    weights = write(tmp_path / "w.json", [shares])
    result = cli("blend", POOL, "--weights", weights, "--tokens", tokens, "--out", tmp_path / "out")
    assert (result.exit_code, message in result.stderr) == (code, True)
