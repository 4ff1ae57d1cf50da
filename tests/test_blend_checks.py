"""`dsir blend` without leaks and copies, against plain recounts of what it wrote."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import cli, mix, records_in, snapshot, texts_in, write, write_domains, write_texts

import dsir
from dsir.errors import DsirError
from dsir.pipeline import blend_checks

WORDS = 40  # in a row
QUESTION = "Which volcanic mineral crystallizes fastest beneath glaciers during winter?"
LONG_EXAMPLE = " ".join(f"clause{k}" for k in range(60))


def texts(name, count):
    """Rows that share no word. The first word of each identifies it."""
    return [" ".join(f"{name}{row}x{k}" for k in range(WORDS)) for row in range(count)]


def ids_in(folder):
    return Counter(text.split()[0] for text in texts_in(folder))


def ids_of(rows):
    return {text.split()[0] for text in rows}


@pytest.fixture
def blend(tmp_path):
    """Blend so many rows' worth of each domain, whose texts are given at the first call."""

    def run(out, rows, domains=None, **options):
        for name, domain_texts in (domains or {}).items():
            write_texts(tmp_path / f"pool/{name}.jsonl", domain_texts)
        total = sum(rows.values())
        weights = write(tmp_path / "weights.json", [{name: rows[name] / total for name in rows}])
        usual = {"pool": tmp_path / "pool", "weights": weights, "tokens": total * WORDS, "quiet": True}
        return dsir.blend(out=tmp_path / out, **usual | options)

    return run


def test_a_small_domain_is_repeated_in_whole_epochs_of_its_distinct_rows(blend):
    small = texts("s", 20)
    versions = [text + "\n" for text in small[:5]] + [text.upper() for text in small[5:7]]
    result = blend(
        "out", {"small": 50, "big": 50}, {"small": small + small[:3] * 4 + versions, "big": texts("b", 60)}
    )
    written = Counter(text.split()[0].lower() for text in texts_in(result.out / "data"))
    assert Counter(written[name] for name in ids_of(small)) == {2: 10, 3: 10}
    assert written.total() == 100
    manifest = result.manifest
    assert manifest["domains"]["small"]["epochs"] == 2.5
    assert {name: domain["filtered"] for name, domain in manifest["domains"].items()} == {
        "small": 19,
        "big": 0,
    }
    assert manifest["filtered"] == {"excluded": 0, "contaminated": 0, "duplicate": 19}
    assert manifest["documents"]["filtered"] == len(records_in(result.out / "duplicates.log")) == 19


@pytest.mark.parametrize(("scarce", "other"), [("a", "b"), ("b", "a")])
def test_the_domain_with_the_most_epochs_keeps_a_shared_text(tmp_path, blend, scarce, other):
    shared = texts("s", 10)
    domains = {"a": texts("a", 20) + shared, "b": [text + " footer" for text in shared] + texts("b", 20)}
    out = blend("out", {scarce: 90, other: 20}, domains, by_domain=True).out
    assert ids_in(out / "data" / other) == dict.fromkeys(ids_of(texts(other, 20)), 1)
    assert ids_in(out / "data" / scarce).keys() == ids_of(domains[scarce])
    lines = records_in(out / "duplicates.log")
    assert len(lines) == 10
    for line in lines:
        assert line["source"].endswith(f"{other}.jsonl")
        assert line["shared_with"]["source"].endswith(f"{scarce}.jsonl")


def test_a_domain_of_weight_0_takes_no_text_from_another(blend):
    result = blend("out", {"a": 0, "b": 10}, {"a": texts("s", 10), "b": texts("s", 10)})
    assert ids_in(result.out / "data").keys() == ids_of(texts("s", 10))


def test_only_a_part_of_a_large_domain_is_checked_and_it_is_widened_until_the_quota_is_met(
    blend, monkeypatch
):
    monkeypatch.setattr("dsir.pipeline.reach._SPARE_DOCUMENTS", 10)
    result = blend("out", {"a": 100, "b": 20}, {"a": texts("a", 400) * 5, "b": texts("b", 1000) * 2})
    written = ids_in(result.out / "data")
    assert Counter(name[0] for name in written) == {"a": 100, "b": 20}
    assert written.total() == 120
    domains = result.manifest["domains"]
    assert 20 <= domains["b"]["filtered"] < 100
    assert domains["a"]["epochs"] == pytest.approx(100 / 400, rel=0.25)


@pytest.mark.parametrize("ending", ["", " v{}"])
def test_a_text_with_many_copies_has_no_better_chance(blend, monkeypatch, ending):
    monkeypatch.setattr("dsir.pipeline.reach._SPARE_DOCUMENTS", 10)
    copies = [text + ending.format(k) for text in texts("c", 150) for k in range(20)]
    result = blend("out", {"a": 150}, {"a": copies + texts("u", 450)})
    written = ids_in(result.out / "data")
    assert max(written.values()) == 1
    assert sum(name[0] == "c" for name in written) == pytest.approx(150 / 4, abs=15)


def test_a_text_that_another_domain_has_too_has_no_worse_chance(blend, monkeypatch):
    monkeypatch.setattr("dsir.pipeline.reach._SPARE_DOCUMENTS", 10)
    shared = texts("s", 400)
    domains = {"a": shared + texts("a", 400), "b": shared + texts("b", 400)}
    out = blend("out", {"a": 160, "b": 150}, domains, by_domain=True).out
    assert sum(name[0] == "s" for name in ids_in(out / "data/a")) == pytest.approx(80, abs=20)


@pytest.mark.parametrize(("decontaminate", "leaks"), [(True, [3, 7]), (False, [7])])
def test_no_row_contains_an_example_of_exclude(tmp_path, blend, decontaminate, leaks):
    rows = texts("a", 30)
    rows[3] += f" {QUESTION.upper()} more"
    rows[7] += " " + " ".join(LONG_EXAMPLE.split()[20:33])
    exclude = write(tmp_path / "evals.jsonl", [{"question": QUESTION}, {"passage": LONG_EXAMPLE}])
    result = blend("out", {"a": 70}, {"a": rows}, exclude=exclude, decontaminate=decontaminate, dedupe=False)
    assert ids_of(rows) - ids_in(result.out / "data").keys() == ids_of(rows[k] for k in leaks)
    assert result.manifest["tokens"]["selected"] == pytest.approx(70 * WORDS, abs=WORDS / 2)
    assert result.manifest["filtered"]["excluded"] == len(leaks)
    lines = records_in(result.out / "excluded.log")
    assert [line["row"] for line in lines] == leaks
    assert lines[-1] == {
        "format_version": 1,
        "source": str(tmp_path / "pool/a.jsonl"),
        "row": 7,
        "reason": "excluded",
        "words": " ".join(LONG_EXAMPLE.split()[20:33]),
        "shared_with": {"source": str(exclude), "row": 1},
    }
    assert not (result.out / "duplicates.log").exists()


def test_a_leak_takes_no_clean_row_with_it(tmp_path, blend):
    rows = texts("a", 20)
    exclude = write_texts(tmp_path / "evals.jsonl", [QUESTION])
    result = blend("out", {"a": 20}, {"a": [f"{text} {QUESTION}" for text in rows] + rows}, exclude=exclude)
    assert sorted(texts_in(result.out / "data")) == sorted(rows)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A folder with a pool, and with weights for a target that has five of its rows."""
    folder = tmp_path_factory.mktemp("mixed")
    pool = write_domains(folder / "pool", rows=30, words=200, a=500, b=500)
    target = write_texts(folder / "target.jsonl", [text + " end" for text in texts_in(pool / "a.jsonl")[:5]])
    mix(folder / "mix", pool, target=target, steps=1, repeats=1, pin={"a": 0.5})
    target.unlink()
    return folder


def test_the_examples_of_the_weights_target_are_kept_out(tmp_path, mixed):
    options = {"weights": mixed / "mix/weights.json", "tokens": 14_000, "quiet": True}
    pool = mixed / "pool"
    result = dsir.blend(pool, out=tmp_path / "on", **options)
    assert set(texts_in(pool)) - set(texts_in(result.out / "data")) == set(texts_in(pool / "a.jsonl")[:5])
    assert result.manifest["filtered"]["contaminated"] == 5
    assert [line["shared_with"]["row"] for line in records_in(result.out / "excluded.log")] == [0, 1, 2, 3, 4]
    off = dsir.blend(pool, out=tmp_path / "off", decontaminate=False, **options)
    assert set(texts_in(off.out / "data")) == set(texts_in(pool))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), "is missing.*\n.*--no-decontaminate"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "is damaged"),
        (lambda path: np.savez(path, format_version=2), "a later version"),
    ],
)
def test_weights_without_their_examples_are_refused(tmp_path, mixed, change, message):
    moved = shutil.copytree(mixed / "mix", tmp_path / "mix")
    change(moved / "examples.npz")
    with pytest.raises(DsirError, match=message):
        dsir.blend(mixed / "pool", weights=moved / "weights.json", tokens=1000, out=tmp_path / "out")


def test_a_target_that_is_too_large_to_index_is_warned_of(tmp_path, mixed, monkeypatch):
    monkeypatch.setattr("dsir.commands.mix.MAX_INDEXED_BYTES", 1000)
    result = mix(tmp_path, mixed / "pool", target=mixed / "pool/a.jsonl", steps=1, repeats=1)
    assert any("too large to index" in warning for warning in result.report["warnings"])
    assert "has_examples" not in json.loads((tmp_path / "weights.json").read_bytes())


def test_a_domain_with_nothing_left_is_an_error_that_names_the_fix(blend):
    with pytest.raises(DsirError, match=r"Nothing is left of b: .*\nMake that weight 0, or add --no-dedupe"):
        blend("out", {"a": 20, "b": 10}, {"a": texts("s", 10), "b": texts("s", 10)})
    assert ids_in(blend("out", {"a": 20, "b": 10}, dedupe=False).out / "data").total() == 30


@pytest.fixture
def untidy(tmp_path, blend):
    """Blend a pool that has copies and leaks all through its files."""
    rng = np.random.default_rng(0)
    for name in "ab":
        rows = texts(name, 200) + [f"{text} v{name}" for text in texts("s", 100) * 2]
        rows += [f"{text} {QUESTION}" for text in texts(f"{name}leak", 40)]
        write_texts(tmp_path / f"pool/{name}.jsonl", rng.permutation(rows).tolist())
    exclude = write_texts(tmp_path / "evals.jsonl", [QUESTION])
    return lambda out, **options: blend(out, {"a": 400, "b": 60}, exclude=exclude, **options).out


def test_the_logs_name_the_rows_and_nothing_depends_on_workers_or_units(tmp_path, untidy, request):
    first = snapshot(untidy("one", workers=1))
    request.getfixturevalue("tiny_units")
    out = untidy("many", workers=3)
    assert snapshot(out) == first
    rows = {str(path): texts_in(path) for path in (tmp_path / "pool").iterdir()}
    copies = records_in(out / "duplicates.log")
    leaks = records_in(out / "excluded.log")
    assert len(copies) > 100
    assert len(leaks) > 40
    for line in copies:
        original = line["shared_with"]
        assert (
            len(ids_of([rows[line["source"]][line["row"]], rows[original["source"]][original["row"]]])) == 1
        )
    assert all(QUESTION in rows[line["source"]][line["row"]] for line in leaks)


def test_an_interrupted_check_resumes(untidy, tiny_units, monkeypatch):
    real = blend_checks._CheckRound._check_segment
    calls = []

    def check_segment(*arguments):
        calls.append(arguments[1])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    whole = snapshot(untidy("whole"))
    monkeypatch.setattr(blend_checks._CheckRound, "_check_segment", check_segment)
    with pytest.raises(KeyboardInterrupt):
        untidy("out", workers=1)
    assert snapshot(untidy("out", workers=1)) == whole
    assert [calls.count(key) for key in calls[:3]] == [1, 1, 2]


def test_lost_results_of_the_checks_are_found_again(untidy):
    out = untidy("out")
    whole = snapshot(out)
    for path in (out / ".work").rglob("*.zip"):
        if b"original_rows" in path.read_bytes():
            path.write_bytes(b"")
    (out / "duplicates.log").unlink()
    assert snapshot(untidy("out")) == whole


def test_with_both_off_nothing_is_dropped_or_recorded(blend):
    result = blend("out", {"a": 20}, {"a": texts("a", 10) * 2}, dedupe=False, decontaminate=False)
    assert len({record["id"] for record in records_in(result.out / "data")}) == 20
    assert not {"dedupe", "decontaminate", "filtered"} & {*result.manifest, *result.manifest["settings"]}
    assert not list(result.out.glob("*.log"))


def test_the_summary_says_what_was_dropped(tmp_path):
    pool = write_texts(tmp_path / "pool/a.jsonl", [*texts("a", 10) * 2, QUESTION]).parent
    exclude = write(tmp_path / "evals.jsonl", [{"q": QUESTION, "other": texts("a", 1)[0]}])
    flags = ["--weights", write(tmp_path / "w.json", [{"a": 1}]), "--tokens", 50 * WORDS]
    flags += ["--exclude", exclude, "--exclude-field", "q"]
    result = cli("blend", pool, *flags, "--out", tmp_path / "out")
    assert result.stdout.splitlines()[1].split() == ["a", "1.0000", "1.0000", "5.00", "50", "11"]
    assert "1 matching --exclude, 10 copies" in result.stdout
    assert "Leaks and copies were dropped from a" in result.stderr
