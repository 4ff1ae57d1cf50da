"""Kill runs at random moments in every pass, resume them, and compare them with unbroken ones. Needs Linux.

    python benchmarks/faults.py CORPUS [--target PATH] [--rounds 1] [--only REGEX] [--size 2GB] [--seed 0]

CORPUS is as for speed.py. It is stored as one zstd file, a plain file, Parquet and many small files, and
shards, segments, samples and parts are made small, as if it were a large pool. A round kills each scenario
once in each of its passes. The run that resumes is killed too, anywhere, and the third is left to finish.

Then the real command, on --size bytes of distinct rows, is killed at nine tenths of its time, and timed as
it finishes. Last, its disk is filled under its spool (full_disk.py), which needs `unshare`.
"""

import faulthandler
import gzip
import json
import logging
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import dsir
from dsir.runtime.executor import Executor

MAX_SECONDS = 200  # of one run in a child, which is then taken to hang
UNITS = {  # as shares of the pool
    "dsir.io.stream.BLOCK_BYTES": 1 / 400,
    "dsir.io.shards.SHARD_BYTES": 1 / 16,
    "dsir.io.shards.SMALL_BYTES": 1 / 200,
    "dsir.io.reading.SEGMENT_BYTES": 1 / 40,
    "dsir.io.spills.PART_BYTES": 1 / 50,
    "dsir.io.spills.RUN_BYTES": 1 / 400,
    "dsir.io.sample_plan.WINDOW_BYTES": 1 / 2000,
    "dsir.pipeline.sample.WHOLE_BYTES": 1 / 4,
    "dsir.pipeline.sample.SAMPLE_BYTES": 1 / 4,
    "dsir.pipeline.sample._SAMPLE_BYTES_PER_BUCKET": 0,
    "dsir.pipeline.sorted_files.HEAD_BYTES": 1 / 20,
    "dsir.pipeline.provisional.WHOLE_BYTES": 0,
    "dsir.pipeline.provisional.SAMPLE_BYTES": 1 / 4,
    "dsir.pipeline.exact_copies.TASK_DOCUMENTS": 1 / 20_000,
    "dsir.reporting.samples.SAMPLE_BYTES": 1 / 50,
    "dsir.scorers.base.ENOUGH_BYTES": 1 / 100,
}


def store_mixed(folder, lines):
    half, step = len(lines) // 2, len(lines) // 6
    folder.mkdir()
    (folder / "a.jsonl.zst").write_bytes(zstandard.compress(b"".join(lines[:half])))
    (folder / "b.jsonl").write_bytes(b"".join(lines[half : half + step]))
    table = pa.Table.from_pylist(list(map(json.loads, lines[half + step : half + 2 * step])))
    pq.write_table(table, folder / "c.parquet", row_group_size=step // 8)
    for k, at in enumerate(range(half + 2 * step, len(lines), step // 20)):
        (folder / f"d{k:02d}.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[at : at + step // 20])))
    return folder


def outputs(folder):
    """Every file but the ledger and the lock, leftovers too."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        name: path.read_bytes()
        for path in files
        if not (name := str(path.relative_to(folder))).startswith((".work/", ".dsir.lock"))
    }


def _announced(job, out, pipe):
    # A shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
    signal.alarm(MAX_SECONDS)
    real = Executor.map

    def announce(self, task, items, label, **options):
        if items:
            pipe.send(label)
        return real(self, task, items, label, **options)

    with patch.object(Executor, "map", announce), suppress(KeyboardInterrupt):
        job(out=out)


def watched(job, out, kill=None):
    """Run a job in a child. `kill` is a signal, the number of a pass, and the seconds after it begins.

    Returns each pass's name and its seconds until the next, and whether the job was cut short.
    """
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_announced, args=(job, out, theirs))
    child.start()
    theirs.close()
    names, times = ["Starting"], [time.perf_counter()]
    with suppress(EOFError):
        while kill is None or len(names) <= kill[1]:
            names.append(ours.recv())
            times.append(time.perf_counter())
        time.sleep(kill[2])
        os.kill(child.pid, kill[0])
    child.join()
    if child.exitcode == -signal.SIGALRM:
        raise RuntimeError(f"the job hung in {out}")
    if kill is None and child.exitcode:
        raise RuntimeError(f"the job failed in {out}")
    seconds = [stop - start for start, stop in zip(times, [*times[1:], time.perf_counter()], strict=True)]
    return list(zip(names, seconds, strict=True)), not (out / "manifest.json").exists()


def torment(job, folder, rng, rounds=1, most=None):
    """How many runs were cut short, by pass. Raises if one of them does not end as an unbroken run does."""
    out, kills = folder / "out", Counter()
    job(out=out)  # which also loads what the children need
    wanted = outputs(out)
    shutil.rmtree(out)
    passes = watched(job, out)[0]
    moments = list(enumerate(passes)) * rounds
    for number, (name, seconds) in rng.sample(moments, most or len(moments)):
        shutil.rmtree(out)
        signals = rng.choices([signal.SIGKILL, signal.SIGINT], [3, 1], k=2)
        kills[name] += watched(job, out, (signals[0], number, rng.uniform(0.002, seconds)))[1]
        moment = rng.uniform(0.002, sum(length for _, length in passes[number:]))
        kills["while resuming"] += watched(job, out, (signals[1], 0, moment))[1]
        job(out=out)
        found = outputs(out)
        if wrong := [file for file in wanted | found if wanted.get(file) != found.get(file)]:
            raise AssertionError(f"killed in {name}, these differ: {wrong}")
    shutil.rmtree(out)
    return kills


def scenarios(folder, lines, target):
    pool = store_mixed(folder / "pool", lines)
    select = partial(dsir.select, pool, target=target, fraction=0.2, quiet=True)
    model = dsir.fit(pool, target=target, out=folder / "model.npz", quiet=True).out
    (weights := folder / "weights.json").write_text('{"zstd": 0.5, "plain": 0.3, "small": 0.2}')
    domains = {"zstd": pool / "a.*", "plain": pool / "b.*", "small": pool / "d*"}
    tokens = sum(map(len, lines)) // 20
    by_length = store_mixed(folder / "sorted", sorted(lines, key=len))
    with_copies = store_mixed(folder / "copies", lines + lines[::3])
    select_by_model = partial(dsir.select, with_copies, model=model, fraction=0.2, quiet=True)

    def with_thin_margin(out):
        with patch("dsir.pipeline.provisional.MARGIN", 0.3):
            return select_by_model(out=out)

    return {
        "select --compress gzip": partial(select, compress="gzip"),
        "select --dedupe --exclude": partial(select, dedupe=True, exclude=target),
        "select --shuffle --format parquet": partial(select, shuffle=True, format="parquet"),
        "select, sorted files": partial(dsir.select, by_length, target=target, fraction=0.2, quiet=True),
        "select --model --no-dedupe": partial(select_by_model, dedupe=False),
        "select --model, too thin a margin": with_thin_margin,
        "select --avoid --where": partial(select, avoid=pool / "b.*", where="text ~ '[.]$'"),
        "score": partial(dsir.score, pool, model=model, quiet=True),
        "report": partial(dsir.report, pool / "[ab].*", pool=pool, target=target, quiet=True),
        "blend": partial(dsir.blend, domain=domains, weights=weights, tokens=tokens, quiet=True),
    }


def near_the_end(pool, target, out):
    """The seconds of an unbroken run, and of one that resumes."""
    command = [sys.executable, "-m", "dsir_cli", "select", pool, "--target", target, "--fraction", "0.1"]
    run = partial(subprocess.run, [*command, "--out", out], capture_output=True, check=True)

    def timed():
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    whole, wanted = timed(), outputs(out)
    while (out / "manifest.json").exists():  # a run may be quicker than the last
        shutil.rmtree(out)
        with suppress(subprocess.TimeoutExpired):
            start = time.perf_counter()
            run(timeout=0.9 * whole)
            whole = time.perf_counter() - start
    resumed = timed()
    if outputs(out) != wanted:
        raise AssertionError(f"the resumed run of {pool} differs")
    shutil.rmtree(out)
    return whole, resumed


def main():
    from distinct import DistinctRows, write_blocks
    from harness import HERE, MOST_LOADED, corpus_parser, lines_of, pool_in

    from dsir.options import amount_of

    parser = corpus_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="run the scenarios with this in their name"
    )
    parser.add_argument("--size", default="2GB")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # every run would remark on the mixed pool
    lines, rng = lines_of(pool_in(options.corpus), MOST_LOADED), random.Random(options.seed)
    with tempfile.TemporaryDirectory(prefix="dsir-faults-") as name:
        folder, total = Path(name), Counter()
        target = folder / "target.jsonl"
        target.write_bytes(b"".join(lines_of(options.target, MOST_LOADED) if options.target else lines[:100]))
        rng.shuffle(lines)
        with ExitStack() as stack:
            for constant, share in UNITS.items():
                stack.enter_context(patch(constant, int(share * sum(map(len, lines)))))
            for scenario, job in scenarios(folder, lines, target).items():
                if not re.search(options.only, scenario):
                    continue
                total += (kills := torment(job, folder, rng, options.rounds))
                print(f"{scenario}: {kills.total()} kills, and the same bytes after each", flush=True)
        print(f"\n{total.total()} kills: " + ", ".join(f"{name} {count}" for name, count in total.items()))
        plain = folder / "large.jsonl"
        write_blocks(plain, DistinctRows(lines).blocks(), int(amount_of("bytes", options.size, "--bytes")))
        with open(plain, "rb") as source, open(packed := folder / "large.jsonl.zst", "wb") as file:
            zstandard.ZstdCompressor(1, threads=-1).copy_stream(source, file)
        os.sync()
        print("\n| Pool | Unbroken, s | Resumed, s | Ratio |\n|---|--:|--:|--:|")
        for pool in (plain, packed):
            whole, resumed = near_the_end(pool, target, folder / "out")
            print(f"| {pool.name} | {whole:.1f} | {resumed:.1f} | {resumed / whole:.2f} |", flush=True)
        (folder / "disk").mkdir()
        full_disk = [HERE / "full_disk.py", packed, target, folder / "disk", str(plain.stat().st_size)]
        print(flush=True)
        subprocess.run(["unshare", "--map-root-user", "--mount", sys.executable, *full_disk], check=True)


if __name__ == "__main__":
    main()
