"""Whose folder it is, what is reused, and what a crash costs."""

import ast
import errno
import json
import os
import random
import runpy
import shutil
import threading
import zipfile

import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, ROOT, lines_in, snapshot, write
from storing import store

import dsir
from dsir import DsirError
from dsir.pipeline import score as scoring
from dsir.runtime.executor import Threads
from dsir.runtime.ledger import RESULTS_VERSION
from dsir.runtime.output_folder import OutputFolder

LINES = lines_in(POOL)
QUARTER = LINES[::4]
ROWS, FEW = len(LINES), len(QUARTER)


def select(out, pool=POOL, **options):
    return dsir.select(pool, out=out, quiet=True, **{"target": CONTRACTS, "docs": 300} | options)


@pytest.fixture
def scored(monkeypatch):
    """A function that tells how many rows were scored since it was last asked."""
    sizes = []
    add = scoring._SegmentBuilder.add

    def spy(self, blocks, result):
        sizes.append(len(blocks.rows.batch))
        return add(self, blocks, result)

    monkeypatch.setattr(scoring._SegmentBuilder, "add", spy)
    return lambda: sum(sizes.pop() for _ in range(len(sizes)))


@pytest.fixture
def passes(monkeypatch):
    """The labels of the passes that have had work to do."""
    labels = []
    run_pass = Threads.map

    def spy(self, task, items, label, **options):
        if items:
            labels.append(label)
        return run_pass(self, task, items, label, **options)

    monkeypatch.setattr(Threads, "map", spy)
    return labels


def test_a_finished_run_is_left_alone(tmp_path):
    first = select(tmp_path)
    stamps = {
        path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*") if not path.name.startswith(".")
    }
    assert select(tmp_path, workers=1) == first
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}


@pytest.mark.parametrize(
    "lost", ["data/part-00000.jsonl", "index/part-00000.parquet", "report.json", "manifest.json"]
)
def test_a_lost_output_is_written_again(tmp_path, scored, lost):
    select(tmp_path)
    wanted, _ = snapshot(tmp_path), scored()
    (tmp_path / lost).unlink()
    select(tmp_path)
    assert (snapshot(tmp_path), scored()) == (wanted, 0)


def test_workers_never_parse_python(tmp_path, monkeypatch):
    """Python 3.11's `ast`, which `np.load` uses, is not safe in two threads."""
    select(tmp_path)
    threads, real = set(), ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda *a, **k: threads.add(threading.current_thread()) or real(*a, **k)
    )
    select(tmp_path, seed=1, overwrite=True)
    assert threads <= {threading.main_thread()}


def flip_a_bit(out, array):
    """In the first ledger entry that has this array."""
    for path in sorted((out / ".work").rglob("*.zip")):
        with zipfile.ZipFile(path) as entry:
            stored = array in entry.namelist() and entry.read(array)
        if stored:
            path.write_bytes(path.read_bytes().replace(stored, bytes([stored[0] ^ 1]) + stored[1:]))
            return path
    pytest.fail(f"no entry has {array}")


def test_a_flipped_bit_in_the_scores_is_caught_and_mended(tmp_path):
    select(tmp_path / "wanted", seed=1)
    select(tmp_path / "out")
    flip_a_bit(tmp_path / "out", "scores")
    with pytest.raises(DsirError, match="lost or damaged"):
        select(tmp_path / "out", seed=1, overwrite=True)
    select(tmp_path / "out", seed=1, overwrite=True)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "wanted")


@pytest.mark.parametrize("array", ["selected.log_weights", "pool.log_weights"])
def test_a_flipped_bit_in_the_reports_sample_is_mended(tmp_path, array):
    select(tmp_path)
    wanted, damaged = snapshot(tmp_path), flip_a_bit(tmp_path, array)
    (tmp_path / "report.json").unlink()
    select(tmp_path)
    assert snapshot(tmp_path) == wanted
    with zipfile.ZipFile(damaged) as entry:
        assert entry.testzip() is None


def test_a_damaged_work_file_is_never_trusted(tmp_path):
    select(tmp_path / "wanted", seed=1)
    select(tmp_path / "out")
    for entry in (tmp_path / "out/.work").rglob("*.zip"):
        entry.write_bytes(entry.read_bytes()[:-100])
    select(tmp_path / "out", seed=1, overwrite=True)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "wanted")


@pytest.mark.parametrize(
    ("change", "rescored"),
    [
        ({"seed": 1}, 0),
        ({"docs": 7}, 0),
        ({"min_tokens": 200}, 0),
        ({"temperature": 30}, 0),
        ({"domain_field": "meta.domain"}, 0),
        ({"method": "match"}, FEW),
        ({"chunk": 50}, FEW),
        ({"exclude": CONTRACTS}, 0),
        ({"decontaminate": False}, 0),
        ({"dedupe": False}, FEW),
        ({"quality_filter": True}, FEW),
        ({"compress": "zstd"}, 0),
        ({"top_k": True}, 0),
        ({"buckets": 99}, FEW),
        ({"ngrams": 1}, FEW),
        ({"features": "reference"}, FEW),
        ({"target": ASTRONOMY}, FEW),
        ({"text_field": "id", "target_field": "text", "min_tokens": 0}, FEW),
    ],
)
def test_another_run_needs_overwrite_and_reuses_only_what_holds(
    tmp_path, tiny_units, scored, change, rescored
):
    pool = write(tmp_path / "pool.jsonl", b"".join(QUARTER))
    first = {"pool": pool, "method": "dsir", "docs": 60}
    change = first | change
    select(tmp_path / "fresh", **change)
    select(tmp_path / "out", **first)
    before, _ = snapshot(tmp_path / "out"), scored()
    with pytest.raises(DsirError, match=r"(?s)holds another run.*--overwrite"):
        select(tmp_path / "out", **change)
    assert snapshot(tmp_path / "out") == before
    select(tmp_path / "out", overwrite=True, **change)
    assert (snapshot(tmp_path / "out"), scored()) == (snapshot(tmp_path / "fresh"), rescored)


@pytest.mark.parametrize(("change", "rescored"), [({"seed": 1}, 0), ({"docs": 7}, ROWS)])
def test_match_is_fitted_again_for_another_budget_only(tmp_path, scored, change, rescored):
    select(tmp_path / "fresh", **change)
    select(tmp_path / "out")
    scored()
    select(tmp_path / "out", overwrite=True, **change)
    assert (snapshot(tmp_path / "out"), scored()) == (snapshot(tmp_path / "fresh"), rescored)


def test_dropping_a_flag_makes_another_run(tmp_path):
    select(tmp_path, shuffle=True)
    with pytest.raises(DsirError, match="--shuffle was true"):
        select(tmp_path)


def test_a_changed_shard_alone_is_scored_again(tmp_path, tiny_units, scored):
    pool = shutil.copytree(POOL, tmp_path / "pool")
    options = {
        "target": None,
        "model": dsir.fit(pool, target=CONTRACTS, out=tmp_path / "m.npz", quiet=True).out,
    }
    dsir.score(pool, model=options["model"], out=tmp_path / "scores", work_dir=tmp_path / "work", quiet=True)
    write(pool / "astronomy.jsonl", CONTRACTS.read_bytes())
    scored()
    select(tmp_path / "out", pool, work_dir=tmp_path / "work", **options)
    assert scored() == len(lines_in(CONTRACTS))
    select(tmp_path / "fresh", pool, **options)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")


def test_a_file_swapped_for_its_like_is_not_taken_for_it(tmp_path):
    lines, link = lines_in(POOL), tmp_path / "pool.jsonl"
    for name, order in (("a", lines), ("b", lines[::-1])):
        os.utime(write(tmp_path / name, b"".join(order)), ns=(0, 0))
        link.unlink(missing_ok=True)
        link.symlink_to(name)
        select(tmp_path / "out", link, overwrite=True)
    select(tmp_path / "fresh", link)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")
    os.utime(write(tmp_path / "b", b"".join(lines)), ns=(0, 0))
    with pytest.raises(DsirError, match="changed after it was scored"):
        select(tmp_path / "out", link, overwrite=True, seed=1)


def test_rows_spoiled_in_place_after_scoring_get_the_same_error(tmp_path):
    data, pool = b"".join(lines_in(POOL)), tmp_path / "pool.jsonl"
    os.utime(write(pool, data), ns=(0, 0))
    select(tmp_path / "out", pool)
    os.utime(write(pool, data.replace(b'"text"', b'"body"')), ns=(0, 0))
    with pytest.raises(DsirError, match=r"pool\.jsonl changed after it was scored"):
        select(tmp_path / "out", pool, overwrite=True, seed=1)


def test_a_failed_overwrite_keeps_the_earlier_result(tmp_path):
    select(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(DsirError, match="larger than the pool"):
        select(tmp_path, docs="1M", overwrite=True)
    assert snapshot(tmp_path) == before


def test_other_files_are_refused_and_overwrite_leaves_them(tmp_path):
    notes = write(tmp_path / "notes.txt", b"mine")
    with pytest.raises(DsirError, match=r"not empty: it holds notes\.txt"):
        select(tmp_path)
    assert list(tmp_path.iterdir()) == [notes]
    select(tmp_path, overwrite=True)
    select(tmp_path, overwrite=True, seed=1)
    assert notes.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("name", "after_a_run"),
    [
        *(
            (name, False)
            for name in ("data/part-00000.jsonl", "data", "manifest.json", "run.json", "model.npz")
        ),
        ("data/part-00099.jsonl", True),
    ],
)
def test_overwrite_never_replaces_what_dsir_did_not_write(tmp_path, name, after_a_run):
    if after_a_run:
        select(tmp_path)
    write(tmp_path / name, b'{"format_version": 1}')
    before = snapshot(tmp_path)
    with pytest.raises(DsirError, match="did not write"):
        select(tmp_path, overwrite=True, seed=1)
    assert snapshot(tmp_path) == before


def test_fit_replaces_only_a_model_and_only_when_told(tmp_path):
    def fit(out, **options):
        return dsir.fit(POOL, target=CONTRACTS, out=out, quiet=True, **options)

    assert fit(tmp_path / "m.npz") == fit(tmp_path / "m.npz")
    with pytest.raises(DsirError, match="--overwrite"):
        fit(tmp_path / "m.npz", buckets=9)
    before = snapshot(tmp_path)
    fit(tmp_path / "m.npz", buckets=9, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["m.config.yaml", "m.npz"]
    assert snapshot(tmp_path) != before
    with pytest.raises(DsirError, match="not a dsir model"):
        fit(write(tmp_path / "notes.txt", b"mine"), overwrite=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    run = {"command": "select", "settings": {}, "inputs": {}}
    with (
        OutputFolder(tmp_path, tmp_path / ".work", run, False),
        pytest.raises(DsirError, match="Another run"),
    ):
        select(tmp_path, overwrite=True)


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "format": "parquet"}], ids=["in order", "shuffled"]
)
def test_a_disk_that_fills_at_any_write_loses_no_finished_work(
    tmp_path, tiny_units, tiny_parts, scored, monkeypatch, options
):
    """Each attempt gets to write eight more files, so the run is cut inside every pass and archive."""
    lines = lines_in(POOL)
    write(tmp_path / "pool/a.jsonl.zst", b"".join(lines[:400]))
    write(tmp_path / "pool/b.jsonl", b"".join(lines[400:550]))
    store(tmp_path / "pool/b.parquet", list(map(json.loads, lines[550:700])))
    for k in range(700, 800, 10):
        write(tmp_path / f"pool/c{k}.jsonl.gz", b"".join(lines[k : k + 10]))
    select(tmp_path / "unbroken", tmp_path / "pool", **options)
    scored()
    real, left, failures = os.replace, 0, 0

    def replace(source, destination):
        nonlocal left
        left -= ".work" in str(destination)
        if left < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, destination)

    monkeypatch.setattr(os, "replace", replace)
    while not (tmp_path / "out/manifest.json").exists():
        left = 8
        try:
            select(tmp_path / "out", tmp_path / "pool", workers=1, **options)
        except DsirError as error:
            failures += "No space left" in str(error)
        assert failures < 70
    assert failures > 10
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "unbroken")
    assert scored() < 3 * 800


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "scenario",
    ["select --dedupe --exclude", "select --shuffle --format parquet", "select --model --no-dedupe", "blend"],
)
def test_a_run_killed_at_random_moments_resumes_to_the_same_bytes(tmp_path, tiny_units, tiny_parts, scenario):
    faults = runpy.run_path(ROOT / "benchmarks/faults.py")
    job = faults["scenarios"](tmp_path, LINES[::2], CONTRACTS)[scenario]
    assert faults["torment"](job, tmp_path, random.Random(0), most=2).total() >= 1


def test_a_resumed_run_keeps_its_cutoff_and_copies_and_clears_leftovers(tmp_path, passes):
    select(tmp_path, dedupe=True)
    wanted = snapshot(tmp_path)
    (tmp_path / "manifest.json").unlink()
    write(tmp_path / "data/.left.dsir-partial", b"half")
    assert {"Finding the cut-off", "Counting"} <= set(passes)
    passes.clear()
    select(tmp_path, dedupe=True)
    assert snapshot(tmp_path) == wanted
    assert not list(tmp_path.rglob("*.dsir-partial"))
    # These find their work in the ledger. The cut-off and the counts need no pass at all.
    assert passes == ["Scoring", "Checking", "Listing drops", "Writing", "Joining"]


def test_a_fit_that_is_cut_short_keeps_its_work_until_it_is_done(tmp_path, monkeypatch, passes):
    def fit():
        return dsir.fit(POOL, target=CONTRACTS, method="dsir", out=tmp_path / "m.npz", quiet=True)

    def full_disk(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("dsir.commands.fit.atomic_write", full_disk)
        with pytest.raises(DsirError, match="No space left"):
            fit()
    assert os.listdir(tmp_path) == [".m.npz.work"]
    assert "Fitting" in passes
    passes.clear()
    fit()
    assert passes == []
    assert sorted(os.listdir(tmp_path)) == ["m.config.yaml", "m.npz"]


def test_a_report_reads_a_shard_of_the_selection_once(tmp_path, monkeypatch):
    options = {"pool": POOL, "target": CONTRACTS, "out": tmp_path, "quiet": True}
    first = dsir.report(POOL / "code.jsonl", **options)
    (tmp_path / "manifest.json").unlink()
    monkeypatch.setattr("dsir.reporting.samples.ReportSamples.count", None)
    assert dsir.report(POOL / "code.jsonl", **options) == first


def test_a_new_results_version_redoes_the_work_and_keeps_stored_digests(tmp_path, scored, monkeypatch):
    select(tmp_path / "old", work_dir=tmp_path / "work")
    assert scored() == ROWS
    monkeypatch.setattr("dsir.runtime.ledger.RESULTS_VERSION", RESULTS_VERSION + 1)
    select(tmp_path / "new", work_dir=tmp_path / "work")
    assert scored() == ROWS
    assert snapshot(tmp_path / "new")["model.npz"] == snapshot(tmp_path / "old")["model.npz"]


def test_a_report_does_not_reuse_the_sample_of_a_larger_selection(tmp_path, tiny_units, monkeypatch):
    monkeypatch.setattr("dsir.reporting.samples.SAMPLE_BYTES", 20_000)
    options = {"pool": POOL, "target": CONTRACTS, "workers": 1, "overwrite": True, "quiet": True}
    dsir.report(POOL, out=tmp_path / "out", **options)
    again = dsir.report(POOL / "weather.jsonl", out=tmp_path / "out", **options)
    assert again.report == dsir.report(POOL / "weather.jsonl", out=tmp_path / "fresh", **options).report
