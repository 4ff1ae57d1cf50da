"""dsir's speed and memory beside other tools', on any corpus. Needs Linux and the `peers` extra.

    python benchmarks/speed.py CORPUS [--target PATH] [--size 10GB] [--data FOLDER] [--only REGEX]

CORPUS is a folder of JSON Lines with a `text` field; if it has a `raw` or `pool` folder, that is used.
The rows are copied with other words up to --size, and shuffled, in several forms (pools.py) that take three
times as much disk. Slow tools get the first --peer-size of them, and all are compared per byte of plain JSON
Lines. Each round runs every tool once, so that they share the machine's good and bad moments. Ratios are
taken within a round, and the tables show medians and ranges.

--secondary runs other rows in place of those, on a tenth of --size: scripts, methods and fitting.
"""

import os
import re
import shutil
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness import HERE, bytes_in, corpus_parser, print_table, rounded, run, with_range
from pools import WARM_UP_BYTES, Pool, add_pool_options, pools_and_scratch

PEER = "data-selection"
DATATROVE = "datatrove, zstd"
PACKED = {"zstd": "zstd", "gzip": "gzip", "Parquet": "parquet"}
SCRIPTS = {"English": "english", "non-Latin": "non-latin", "non-Latin in \\u escapes": "escaped"}
BOTH_OFF = ("--no-dedupe", "--no-decontaminate")

SPEED_RATIOS = [
    *(
        (f"dsir select, {form}", PEER)
        for form in ("plain", *PACKED, "zstd in one frame", "zstd in one sorted file")
    ),
    *((f"dsir select{flags}", PEER) for flags in ("", " --method dsir", " --features reference")),
    ("dsir select, zstd", DATATROVE),
    *((f"dsir select, {form}", f"polars, {form}") for form in ("zstd", "Parquet")),
    *((f"dsir score, {form}", f"polars, {form}") for form in ("zstd", "Parquet")),
    *((f"dsir select, {form}, 2 workers", f"dsir select, {form}") for form in ("plain", "zstd")),
    ("dsir select, zstd, 2 runs at once", "dsir select, zstd"),
    *((f"dsir score, {script}", "dsir score, English") for script in list(SCRIPTS)[1:]),
]
TIME_RATIOS = [
    *((f"dsir select, {form}", f"dsir score, {form}") for form in PACKED),
    *((f"dsir score, {form}", f"unpacking, {form}") for form in ("zstd", "gzip")),
    ("dsir select, zstd in one frame", "dsir select, zstd"),
    ("dsir select, zstd in one sorted file", "dsir select, zstd in one frame"),
]


class Ours(NamedTuple):
    """A dsir command, timed from start to end."""

    pool: Pool
    command: str
    flags: tuple = ()
    workers: int = 1
    at_once: bool = False  # a run of its own for each worker, which shows the most that the machine can give


class Theirs(NamedTuple):
    """A function of contenders.py, which times itself."""

    pool: Pool
    function: str
    arguments: tuple = ()


def main_rows(options):
    """Rows that read the same pool are neighbours, so that it stays in the page cache."""
    plain = Pool(options.size)
    zstd = Pool(options.size, "zstd")
    gzip = Pool(options.size, "gzip")
    parquet = Pool(options.size, "parquet")
    return {
        PEER: Theirs(Pool(options.peer_size), "data_selection"),
        "dsir select, plain": Ours(plain, "select"),
        "dsir select, plain, 2 workers": Ours(plain, "select", workers=2),
        DATATROVE: Theirs(Pool(options.peer_size, "zstd"), "datatrove_pipeline"),
        "dsir select, zstd, 2 workers": Ours(zstd, "select", workers=2),
        "dsir select, zstd, 2 runs at once": Ours(zstd, "select", workers=2, at_once=True),
        "dsir select, zstd": Ours(zstd, "select"),
        "dsir score, zstd": Ours(zstd, "score", BOTH_OFF),
        "unpacking, zstd": Theirs(zstd, "decompression"),
        "polars, zstd": Theirs(zstd, "polars_text"),
        "dsir select, zstd in one frame": Ours(Pool(options.size, "one-frame"), "select"),
        "dsir select, zstd in one sorted file": Ours(Pool(options.size, "sorted"), "select"),
        "dsir select, gzip": Ours(gzip, "select"),
        "dsir score, gzip": Ours(gzip, "score", BOTH_OFF),
        "unpacking, gzip": Theirs(gzip, "decompression"),
        "dsir select, Parquet": Ours(parquet, "select"),
        "dsir score, Parquet": Ours(parquet, "score", BOTH_OFF),
        "polars, Parquet": Theirs(parquet, "polars_text"),
    }


def secondary_rows(options):
    tenth = Pool(options.size // 10)
    small = Pool(options.peer_size)
    rows = {
        PEER: Theirs(small, "data_selection"),
        "dsir select": Ours(tenth, "select"),
        "dsir select --method dsir": Ours(tenth, "select", ("--method", "dsir")),
        "dsir select --features reference": Ours(tenth, "select", ("--features", "reference")),
        "dsir fit, for a tenth": Ours(tenth, "fit", ("--fraction", 0.1)),
        "dsir fit, for a hundred-thousandth": Ours(tenth, "fit", ("--fraction", 0.00001)),
    }
    for name, script in SCRIPTS.items():
        rows[f"dsir score, {name}"] = Ours(Pool(tenth.size, script=script), "score", BOTH_OFF)
    rows["fastText classifier: prediction only"] = Theirs(small, "fasttext_classifier")
    rows["scikit-learn HashingVectorizer: features only"] = Theirs(small, "hashing_vectorizer")
    return rows


def measure(row, pools, scratch):
    """Run a row once. Return its MB of plain JSON Lines per second, and its peak memory in MB."""
    cores = sorted(os.sched_getaffinity(0))
    pool = pools.path(row.pool)
    work = scratch / "work"
    work.mkdir()
    if isinstance(row, Ours):
        inputs = {
            "select": ["--target", pools.target, "--fraction", 0.1],
            "fit": ["--target", pools.target],
            "score": ["--model", scratch / "model.npz"],
        }
        command = ["-m", "dsir_cli", row.command, pool, *inputs[row.command], *row.flags]
        core_sets = [[core] for core in cores[: row.workers]] if row.at_once else [cores[: row.workers]]
        with ThreadPoolExecutor() as threads:
            runs = list(
                threads.map(lambda own: run([*command, "--out", work / f"out-{own[0]}"], own), core_sets)
            )
        seconds = 1 / sum(1 / seconds for seconds, _, _ in runs)
        memory = max(memory for _, memory, _ in runs)
    else:
        command = [HERE / "contenders.py", row.function, pool, pools.target, work, *row.arguments]
        _, memory, printed = run(command, cores[:1])
        seconds = float(printed.split()[-1])
    shutil.rmtree(work)
    os.sync()
    return pools.stored_bytes(row.pool.plain) / seconds / 1e6, memory / 1e6


def prepare(rows, fit_size, pools, scratch):
    """Make the pools, fit the model that `score` uses, and compile the kernels by a run on small pools."""
    ours = [row for row in rows.values() if isinstance(row, Ours)]
    warm_ups = {
        row._replace(pool=Pool(WARM_UP_BYTES, row.pool.form), workers=1, at_once=False) for row in ours
    }
    pools.make([row.pool for row in [*rows.values(), *warm_ups]])
    if ours:
        pools.make([Pool(fit_size)])
        # Not as a Path, which `run` would read whole.
        fit = ["fit", str(pools.path(Pool(fit_size))), "--target", pools.target]
        run(["-m", "dsir_cli", *fit, "--out", scratch / "model.npz"], os.sched_getaffinity(0))
    for row in warm_ups:
        measure(row, pools, scratch)


def show(rows, speeds, memory):
    table = []
    for name, row in rows.items():
        megabytes = row.pool.size / 1e6
        seconds = megabytes / statistics.median(speeds[name])
        peak = f"{max(memory[name]):,.0f}"
        table.append([name, rounded(megabytes), rounded(seconds), with_range(speeds[name]), peak])
    header = ["Tool", "Pool, MB", "Seconds", "MB/s", "Peak memory, MB"]
    print_table("On one core unless stated", header, table)

    def ratios(top, bottom):
        return with_range([one / other for one, other in zip(speeds[top], speeds[bottom], strict=True)])

    faster = [[one, other, ratios(one, other)] for one, other in SPEED_RATIOS if {one, other} <= set(rows)]
    slower = [[one, other, ratios(other, one)] for one, other in TIME_RATIOS if {one, other} <= set(rows)]
    if faster:
        print_table("Ratios of speeds", ["Speed of", "Over that of", "Ratio"], faster)
    if slower:
        print_table("Ratios of times", ["Time of", "Over that of", "Ratio"], slower)


def main():
    parser = corpus_parser(__doc__)
    add_pool_options(parser, "10GB")
    parser.add_argument("--peer-size", type=bytes_in, default="20MB")
    parser.add_argument("--repeats", type=int, default=3, help="0 only makes the pools and compiles")
    parser.add_argument("--secondary", action="store_true")
    options = parser.parse_args()

    rows = secondary_rows(options) if options.secondary else main_rows(options)
    rows = {name: row for name, row in rows.items() if re.search(options.only, name)}
    if len(os.sched_getaffinity(0)) == 1:
        rows = {name: row for name, row in rows.items() if isinstance(row, Theirs) or row.workers == 1}
    if not rows:
        parser.error("--only matches no row that can run on these cores")

    with pools_and_scratch(options) as (pools, scratch):
        prepare(rows, options.size // 10 if options.secondary else options.size, pools, scratch)
        rows = {name: row for name, row in rows.items() if pools.files(row.pool)}
        speeds = {name: [] for name in rows}
        memory = {name: [] for name in rows}
        for _ in range(options.repeats):
            for name, row in rows.items():
                speed, peak = measure(row, pools, scratch)
                speeds[name].append(speed)
                memory[name].append(peak)
                print(f"{name}: {rounded(speed)} MB/s, {peak:.0f} MB", file=sys.stderr)
    if options.repeats:
        show(rows, speeds, memory)


if __name__ == "__main__":
    main()
