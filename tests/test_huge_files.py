"""One file that is all of the pool: idle workers help with it, and a crash costs only a segment of it."""

import errno
import gc
import json
import os
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import POOL, lines_in, snapshot, table_in, write
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import store

import dsir
from dsir import DsirError
from dsir.io.decompress import OpenFile
from dsir.mixture import blending, counts
from dsir.pipeline import fetch
from dsir.runtime.executor import Threads, in_order, read_ahead, run_on_idle_workers
from dsir.runtime.ledger import Ledger
from dsir.scorers.dsir import DsirScorer

LINES = lines_in(POOL)[::2]


def as_a_task(work, workers):
    with Threads(workers, quiet=True) as threads:
        return in_order(threads.map(lambda *_: work(), [SimpleNamespace(size=1)], ""))[0]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([0, 0.001]), st.sampled_from([0] * 9 + [1])), max_size=30),
    st.integers(1, 4),
)
def test_help_changes_neither_the_order_of_results_nor_which_error_comes(jobs, workers):
    def job(k):
        time.sleep(jobs[k][0])
        if jobs[k][1]:
            raise ValueError(k)
        return k

    def gathered(results):
        found = []
        try:
            found.extend(results)
        except ValueError as error:
            found.append(str(error))
        return found

    numbers = range(len(jobs))
    wanted = gathered(map(job, numbers))
    assert (
        as_a_task(lambda: gathered(run_on_idle_workers(partial(job, k) for k in numbers)), workers) == wanted
    )
    assert as_a_task(lambda: gathered(read_ahead(map(job, numbers))), workers) == wanted


def test_idle_workers_score_while_one_unpacks(tmp_path, model, tiny_units, monkeypatch):
    pool, real = write(tmp_path / "pool.jsonl.zst", b"".join(LINES)), DsirScorer.score
    dsir.score(pool, model=model, out=tmp_path / "one", workers=1, quiet=True)
    meeting, first = threading.Barrier(3, timeout=30), iter(range(3))

    def score(*arguments):
        if next(first, None) is not None:
            meeting.wait()
        return real(*arguments)

    monkeypatch.setattr(DsirScorer, "score", score)
    dsir.score(pool, model=model, out=tmp_path / "three", workers=3, quiet=True)
    assert next(first, None) is None
    assert snapshot(tmp_path / "three") == snapshot(tmp_path / "one")


def test_idle_workers_report_the_first_bad_line(tmp_path, model, tiny_units):
    pool = write(
        tmp_path / "pool.jsonl.zst", b"".join([*LINES[:300], *(b"{\n" + line for line in LINES[300:])])
    )
    with pytest.raises(DsirError, match="line 301:"):
        dsir.score(pool, model=model, out=tmp_path / "out", workers=4, quiet=True)


@pytest.mark.parametrize(
    ("job", "owner", "step"),
    [
        ("select", DsirScorer, "score"),
        ("select", fetch, "_documents_in"),
        ("shuffle", fetch, "_documents_in"),
        ("blend", counts.DomainCounts, "count"),
        ("blend", blending, "_copies"),
    ],
    ids=["scoring", "writing", "spilling", "counting", "drawing"],
)
def test_a_pass_resumes_in_the_middle_of_a_file(
    tmp_path, model, tiny_units, tiny_parts, monkeypatch, job, owner, step
):
    pool = write(tmp_path / "pool.jsonl.zst", b"".join(LINES))
    weights = write(tmp_path / "weights.json", json.dumps({"pool": 1}).encode())
    select = partial(dsir.select, pool, model=model, fraction=0.8, shuffle=job == "shuffle")
    run = partial(dsir.blend, pool, weights=weights, tokens="90K") if job == "blend" else select
    steps, real, most = [], getattr(owner, step), None

    def counted(*arguments):
        if len(steps) == most:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        steps.append(1)
        return real(*arguments)

    monkeypatch.setattr(owner, step, counted)
    run(out=tmp_path / "unbroken", workers=1, quiet=True)
    whole, most = len(steps), len(steps) * 9 // 10
    steps.clear()
    with pytest.raises(DsirError, match="No space left"):
        run(out=tmp_path / "out", workers=1, quiet=True)
    steps, most = [], None
    run(out=tmp_path / "out", workers=2, quiet=True)
    assert 0 < len(steps) < 0.3 * whole
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "unbroken")


@pytest.mark.parametrize("name", ["p.jsonl.gz", "p.csv", "p.array.json", "p.parquet", "p.arrow"])
def test_a_resumed_pass_takes_each_row_once_though_blocks_now_end_elsewhere(
    tmp_path, model, tiny_units, monkeypatch, name
):
    pool = store(tmp_path / name, [{"text": f"row {k} " * (k % 20 + 1)} for k in range(900)])
    score, real, steps = (
        partial(dsir.score, pool, model=model, workers=1, quiet=True),
        Ledger.put,
        [],
    )

    def full_after_one_segment(*arguments, **arrays):
        if steps:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        steps.append(1)
        return real(*arguments, **arrays)

    with monkeypatch.context() as patch:
        patch.setattr("dsir.io.stream.BLOCK_BYTES", 700)
        patch.setattr("dsir.io.formats.base._FIRST_BLOCK", 700)
        patch.setattr("dsir.io.reading.SEGMENT_BYTES", 1500)
        patch.setattr(Ledger, "put", full_after_one_segment)
        with pytest.raises(DsirError, match="No space left"):
            score(out=tmp_path / "out")
    assert score(out=tmp_path / "out").manifest["documents"]["read"] == 900
    assert table_in(tmp_path / "out/scores") == table_in(score(out=tmp_path / "unbroken").out / "scores")


@pytest.mark.parametrize(
    "name", ["p.jsonl.gz", "p.csv.gz", "p.array.json", "p.parquet", "p.arrow", "p/*.txt"]
)
def test_a_file_that_was_read_in_part_is_freed_without_a_collection(tmp_path, model, tiny_units, name):
    pool = store(tmp_path / name, [{"text": f"row {k} " * 50} for k in range(300)])
    run = partial(dsir.select, pool, model=model, docs=3, quiet=True)
    run(out=tmp_path / "compiling")
    gc.collect()
    gc.disable()
    try:
        run(out=tmp_path / "out")
        assert [
            value
            for value in gc.get_objects()
            if type(value) is OpenFile and str(tmp_path) in value.file.path
        ] == []
    finally:
        gc.enable()
