"""Each warning of a run is in its report, whichever thread, attempt or task raised it."""

import html
import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import CONTRACTS, POOL, lines_in, run, snapshot, texts_in, write

import dsir
from dsir.commands import select
from dsir.logs import Log, recording_warnings
from dsir.runtime.executor import Threads, in_order, read_ahead

LINES = lines_in(POOL)[::10]


@pytest.fixture
def flawed(tmp_path):
    """Options that raise a warning at each step: finding files, fitting, scoring, drawing and reporting."""
    pool = write(tmp_path / "pool.jsonl", b"".join(LINES) + b"{\n")
    target = write(tmp_path / "target.jsonl", b"".join(lines_in(CONTRACTS)[:5]) + b"[\n")
    return {"pool": [pool, pool], "target": target, "on_error": "skip", "domain_field": "mtea"}


def assert_reported(result, logged, beginnings):
    assert result.report["warnings"] == logged
    for beginning in beginnings:
        assert any(warning.startswith(beginning) for warning in logged), beginning
    page = html.unescape((result.out / "report.html").read_text("utf-8"))
    assert all(f'<p class="warning">{warning}</p>' in page for warning in logged)


@pytest.mark.parametrize("command", ["select", "report"])
def test_each_warning_is_reported_once_and_again_on_a_rerun_or_a_resume(tmp_path, caplog, flawed, command):
    def attempt():
        caplog.set_level(logging.WARNING, "dsir")
        caplog.clear()
        if command == "select":
            return run(tmp_path / "out", docs=130, min_tokens=150, **flawed)
        return dsir.report(flawed["pool"][0], out=tmp_path / "out", quiet=True, **flawed)

    beginnings = ["Named more than once", "Bad records skipped in the target", "The target", "No sampled row"]
    beginnings += (
        ["Bad records skipped in the pool", "Only "]
        if command == "select"
        else ["Bad records skipped in the sel"]
    )
    assert_reported(attempt(), caplog.messages, beginnings)
    first = snapshot(tmp_path / "out")
    assert_reported(attempt(), caplog.messages, beginnings)
    (tmp_path / "out/data/part-00000.jsonl" if command == "select" else tmp_path / "out/report.html").unlink()
    attempt()
    assert "is written again" in caplog.text
    assert snapshot(tmp_path / "out") == first


def test_a_tasks_warning_is_reported_with_any_workers_and_from_the_ledger(tmp_path, caplog, model):
    texts = texts_in(POOL)[:20]
    (tmp_path / "pool").mkdir()
    for name, note in (("a", "text"), ("b", b"\xff")):
        pq.write_table(pa.table({"text": texts, "note": [note] * 20}), tmp_path / f"pool/{name}.parquet")
    options = {"pool": tmp_path / "pool", "model": model, "fraction": 1, "dedupe": False}
    result = run(tmp_path / "one", workers=1, **options)
    assert any("base64" in warning for warning in result.report["warnings"])
    assert caplog.text.count("base64") == 1
    run(tmp_path / "many", workers=3, **options)
    (tmp_path / "many/manifest.json").unlink()
    run(tmp_path / "many", workers=3, **options)
    assert snapshot(tmp_path / "many") == snapshot(tmp_path / "one")


def test_a_task_records_the_warnings_of_the_idle_worker_that_reads_for_it():
    both = Barrier(2, timeout=60)

    def blocks():
        yield 1
        both.wait()
        Log("dsir.test").warning("Read by %s.", "another thread")
        yield 2

    def task(item, progress):
        with recording_warnings() as warnings:
            for block in read_ahead(blocks()):
                if block == 1:
                    both.wait()
        return warnings

    with Threads(2, quiet=True) as threads:
        assert in_order(threads.map(task, [pa.py_buffer(b"")], "")) == [["Read by another thread."]]


def test_runs_in_two_threads_keep_their_own_warnings_with_logging_off(tmp_path, monkeypatch, caplog, model):
    caplog.set_level(logging.CRITICAL, "dsir")
    both = Barrier(2, timeout=60)
    real = select.build_report

    def build_report_together(*arguments):
        both.wait()
        return real(*arguments)

    def warnings_of(name):
        pool = write(tmp_path / f"{name}.jsonl", b"".join(LINES) + b"{\n")
        return run(tmp_path / name, pool, model=model, docs=5, on_error="skip").report["warnings"]

    monkeypatch.setattr(select, "build_report", build_report_together)
    with ThreadPoolExecutor(2) as threads:
        (first,), (second,) = threads.map(warnings_of, ["first", "second"])
    assert ("first.jsonl" in first, "second.jsonl" in second, caplog.text) == (True, True, "")
