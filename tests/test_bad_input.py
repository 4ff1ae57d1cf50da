"""Each mistake gets one message that says where and what to do, and leaves nothing that looks finished."""

import json
import os

import numpy as np
import pytest
from helpers import CONTRACTS, PACKERS, POOL, cli, lines_in, snapshot, table_in, write

LINES = lines_in(POOL)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def select(*flags, pool=POOL, target=CONTRACTS, budget=("--docs", 10), out="out"):
    return cli("select", pool, "--target", target, *budget, "--out", out, "--quiet", *flags)


def assert_refused(result, *phrases, code=1):
    assert (result.exit_code, result.stdout, result.stderr.count("Error:")) == (code, "", 1)
    assert all(phrase in result.stderr for phrase in phrases), result.stderr
    assert not os.path.exists("out/manifest.json")
    assert not os.path.exists("out/data")


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        (b'{"text": "cut sho', ["not valid JSON", "one whole JSON object"]),
        (b'{"text": "a"}{"text": "b"}', ["Extra data"]),
        (b'{"url": "u", "content": "a b c"}', ['no field "text"', "url, content", "--text-field content"]),
        (b'{"text": 42}', ["is a number, not a string"]),
        (b'{"text": {"body": "b"}}', ["is an object", "--text-field text.body"]),
        (b"[", ["one JSON array"]),
        (b"[1, 2]", ["is an array, not an object"]),
        (b'{"text": "caf\xe9"}', ["not UTF-8", "0xe9", "iconv"]),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, tiny_units, suffix, line, phrases):
    write(tmp_path / f"pool.jsonl{suffix}", b"".join([b"\n", *LINES[:700], line, b"\n", *LINES[700:]]))
    assert_refused(select(pool=f"pool.jsonl{suffix}"), f"pool.jsonl{suffix}, line 702: ", *phrases)


def test_a_bad_target_row_names_the_targets_flag(tmp_path):
    write(tmp_path / "t.jsonl", [{"question": "why?"}])
    assert_refused(select(target="t.jsonl"), "t.jsonl, line 1: ", "--target-field question")


def test_a_mended_pool_needs_no_overwrite(tmp_path):
    pool = write(tmp_path / "pool.jsonl", b"".join([*LINES, b"oops"]))
    assert_refused(select(pool=pool), f"line {len(LINES) + 1}")
    assert select(pool=write(pool, b"".join(LINES))).exit_code == 0


def test_skipped_rows_are_listed_and_change_nothing_else(tmp_path, tiny_units):
    pool = write(tmp_path / "pool.jsonl", b"".join(LINES))
    select("--buckets", 4, pool=pool, out="clean")
    write(pool, b"".join([b"oops\n", *LINES[:900], b"\n{}\n", *LINES[900:]]))
    result = select("--buckets", 4, "--on-error", "skip", pool=pool)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["documents"]["skipped"] == 2
    assert [entry["line"] for entry in manifest["skipped_lines"]] == [1, 903]
    assert "2 bad and skipped" in result.stdout
    assert table_in(tmp_path / "out/index") == table_in(tmp_path / "clean/index")


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data + b"junk", lambda _: b"<html>", lambda _: b""]
)
def test_a_damaged_archive_stops_the_run(tmp_path, suffix, damage):
    pool = write(tmp_path / f"pool.jsonl{suffix}", b"".join(LINES))
    pool.write_bytes(damage(pool.read_bytes()))
    assert_refused(select(pool=pool), pool.name, "damaged or cut short")


@pytest.mark.parametrize("role", ["pool", "target"])
@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("missing.jsonl", "no such file"),
        ("lang=en.jsonl", "no such file"),
        ("none/*.jsonl", "matches nothing"),
        ("folder", "holds no data files"),
        ("zero.jsonl", "is empty"),
        ("blank.jsonl", "is empty"),
        ("table.parquet", "damaged or cut short"),
        ("pipe", "not a regular file"),
    ],
)
def test_nothing_to_read(tmp_path, role, name, phrase):
    write(tmp_path / "folder/manifest.json", b"{}")
    os.mkfifo("pipe")
    for path, data in {
        "zero.jsonl": b"",
        "blank.jsonl": b'\n{"text": " "}\n',
        "table.parquet": b"PAR1",
    }.items():
        write(tmp_path / path, data)
    assert_refused(select(**{role: name}), name, phrase)


@pytest.mark.parametrize("budget", [("--docs", len(LINES) + 1), ("--tokens", "1B"), ("--bytes", "1GB")])
def test_a_budget_larger_than_the_pool(budget):
    assert_refused(select(budget=budget), "larger than the pool", budget[0])
    assert select("--min-tokens", 0, budget=("--docs", len(LINES))).exit_code == 0


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ([], "exactly one budget"),
        (["--docs", 1, "--tokens", 1], "exactly one budget"),
        (["--docs", -5], "--docs must be"),
        (["--docs", 1.5], "--docs must be"),
        (["--fraction", 1.1], "--fraction must be"),
        (["--docs", 1, "--ngrams", 0], "--ngrams must be"),
        (["--docs", 1, "--buckets", 2**30], "--buckets must be"),
        (["--docs", 1, "--min-tokens", -1], "--min-tokens must be"),
        (["--docs", 1, "--workers", 0], "--workers must be"),
        (["--docs", 1, "--seed", -1], "--seed must be"),
        (["--docs", 1, "--domain-field", "a", "--domain-field", "b"], "only once"),
        (["--docs", 1, "--target", f"{CONTRACTS}=0.5"], "every --target a share"),
        (["--docs", 1, "--work-dir", "out"], "where the results go"),
        (["--docs", 1, "--work-dir", "out/data/w"], "where the results go"),
        (["--docs", 1, "--model", "m.npz"], "exactly one signal"),
        (["--docs", 1, "--temperature", 0], "use --top-k"),
        (["--docs", 1, "--temperature", "nan"], "above 0"),
        (["--docs", 1, "--chunk", 0], "1 or more"),
        (["--docs", 1, "--exclude-field", "question"], "needs --exclude"),
        (["--docs", 1, "--domain-field", ""], "--domain-field must name a field"),
    ],
)
def test_wrong_usage_fails_before_any_work(flags, phrase):
    assert_refused(select(budget=flags), phrase, code=2)
    assert not os.path.exists("out")


@pytest.mark.parametrize("share", ["0", "-1", "half", "nan", ""])
def test_a_senseless_share(share):
    assert_refused(select(target=f"{CONTRACTS}={share}"), "must be a number above 0", code=2)


def test_a_record_cannot_command_the_terminal(tmp_path):
    result = select(pool=write(tmp_path / "pool.jsonl", [{"\x1b]0;title\x07": "a"}]))
    assert_refused(result, r"\x1b]0;title\x07")


def test_a_file_that_is_no_model(tmp_path):
    cli("fit", POOL, "--target", CONTRACTS, "--out", "good.npz")
    good = dict(np.load("good.npz"))
    np.savez("short.npz", **good | {"tables": good["tables"][:, :5]})
    np.savez("pickled.npz", **good | {"tables": np.array([{}])})
    np.savez("later.npz", **good | {"format_version": good["format_version"] + 1})
    np.save("array.npy", good["tables"])
    write(tmp_path / "cut.npz", (tmp_path / "good.npz").read_bytes()[:-50])
    for name in ("short.npz", "pickled.npz", "array.npy", "cut.npz", CONTRACTS):
        assert_refused(cli("score", POOL, "--model", name, "--out", "out"), "not a dsir model")
    assert_refused(cli("score", POOL, "--model", "later.npz", "--out", "out"), "later version")
    other_shape = cli("select", POOL, "--model", "good.npz", "--buckets", 5, "--docs", 1, "--out", "out")
    assert_refused(other_shape, "fitted with --buckets 65536", code=2)


@pytest.mark.parametrize(
    ("pool", "out"),
    [
        ("data/raw", "data/raw"),
        ("data/raw", "data/raw/out"),
        ("data/raw", "data"),
        ("data/raw", "link/out"),
        ("data/raw/a.jsonl", "data/raw"),
        ("data/raw/a.jsonl", "data/raw/a.jsonl"),
        ("linked.jsonl", "data"),
        ("via", "data/raw/out"),
        ("data/*", "data/out"),
        (POOL, "target"),
    ],
)
def test_inputs_are_never_written_to(tmp_path, pool, out):
    write(tmp_path / "data/raw/a.jsonl", b"".join(LINES))
    write(tmp_path / "target/t.jsonl", CONTRACTS.read_bytes())
    os.symlink("data/raw", "link")
    os.mkdir("via")
    os.symlink("../data/raw", "via/folder")
    os.symlink("data/raw/a.jsonl", "linked.jsonl")
    before = sorted(tmp_path.rglob("*")), snapshot(tmp_path)
    assert_refused(select("--overwrite", pool=pool, target="target/t.jsonl", out=out), "overlaps the input")
    assert_refused(select("--work-dir", out, pool=pool, target="target/t.jsonl"), "overlaps the input")
    assert_refused(cli("fit", pool, "--target", "target/t.jsonl", "--out", out, "--overwrite"), "overlaps")
    assert (sorted(tmp_path.rglob("*")), snapshot(tmp_path)) == before


@pytest.mark.parametrize("pattern", ["**/*.zst", "*/*/*.jsonl.zst"])
def test_a_pattern_must_not_come_to_match_the_output(tmp_path, pattern):
    write(tmp_path / "in/raw/a.jsonl.zst", b"".join(LINES))
    assert_refused(select("--compress", "zstd", pool=pattern), "overlaps the input")
    assert cli("fit", pattern, "--target", CONTRACTS, "--out", "in/model.npz").exit_code == 0


def test_fit_tells_of_skipped_rows(tmp_path):
    pool = write(tmp_path / "pool.jsonl", b"".join([b"oops\n", *LINES]))
    result = cli("fit", pool, "--target", CONTRACTS, "--on-error", "skip", "--out", "m.npz")
    assert "skipped in the pool's sample: 1." in result.stderr


def test_an_output_beside_its_inputs_is_no_overlap(tmp_path):
    write(tmp_path / "a.jsonl", b"".join(LINES))
    assert select(pool="*.jsonl").exit_code == select(pool="*.jsonl").exit_code == 0
