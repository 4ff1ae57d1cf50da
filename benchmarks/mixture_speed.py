"""The time and memory of `dsir mix` and `dsir blend`, as the pool grows. Needs Linux.

    python benchmarks/mixture_speed.py POOL [--times 10] [--repeats 3]
    python benchmarks/mixture_speed.py POOL --clusters 24 300 --target FILE

POOL is a folder with a file for each domain. The larger pool has so many copies of each, with other words
(distinct.py). Every round runs each command once, on all cores and with a seed of its own;
the table shows medians.

With --clusters, the pool is divided into so many domains, and each default method is run once.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import zstandard
from harness import MOST_LOADED, in_another_process, lines_of, run


def write_pools(corpus, small, large, times):
    """Write one copy of each domain's distinct rows to `small`, and so many `times` that to `large`."""
    from distinct import DistinctRows

    for file in corpus.iterdir():
        rows = DistinctRows(lines_of(file, MOST_LOADED))
        for pool, copies in ((small, 1), (large, times)):
            domain = pool / file.name.split(".")[0]
            domain.mkdir(parents=True)
            for copy in range(copies):
                (domain / f"{copy}.jsonl.zst").write_bytes(zstandard.compress(b"".join(rows.copy(copy))))


def timed(*arguments):
    seconds, memory, printed = run(["-m", "dsir_cli", *arguments, "--json"], os.sched_getaffinity(0))
    return seconds, memory, json.loads(printed)


def one_round(pool, out, seed):
    """Stage → seconds and peak memory; and the weights."""
    *whole, report = timed("mix", pool, "--seed", seed, "--out", out / "mix")
    # A second run finds its counts in the ledger, and with another seed it must train all again.
    *training, _ = timed(
        "mix", pool, "--seed", seed + 1000, "--out", out / "again", "--work-dir", out / "mix/.work"
    )
    half = sum(row["tokens"] for row in report["domains"]) // 2
    *blend, _ = timed(
        "blend", pool, "--weights", out / "mix/weights.json", "--tokens", half, "--out", out / "b"
    )
    shutil.rmtree(out)
    return {"mix": whole, "mix, already counted": training, "blend half the tokens": blend}, report["weights"]


def by_number_of_domains(options, out):
    """Print the time and memory of `dsir mix`, without a target and with one."""
    print("| Domains | Method | Seconds | Peak memory, MB |\n|--:|---|--:|--:|")
    timed(
        "mix", options.pool, "--clusters=2", "--steps=30", "--target", options.target, "--out", out
    )  # compiles
    for clusters in options.clusters:
        for method, flags in {"doremi": [], "search, with a target": ["--target", options.target]}.items():
            shutil.rmtree(out)
            seconds, memory, _ = timed("mix", options.pool, "--clusters", clusters, *flags, "--out", out)
            print(f"| {clusters} | {method} | {seconds:.0f} | {memory / 1e6:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pool", type=Path)
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clusters", type=int, nargs="+")
    parser.add_argument("--target", type=Path)
    options = parser.parse_args()
    if bool(options.clusters) != bool(options.target):
        parser.error("--clusters and --target go together")
    with tempfile.TemporaryDirectory(prefix="dsir-mixture-speed-") as name:
        pools = Path(name, "small"), Path(name, "large")
        out = Path(name, "out")
        if options.clusters:
            by_number_of_domains(options, out)
            return
        in_another_process(write_pools, options.pool, *pools, options.times)
        one_round(pools[0], out, 0)  # compiles
        rounds = [[one_round(pool, out, k) for pool in pools] for k in range(options.repeats)]
    print(f"| Command | Seconds | At {options.times} times the size | Ratio | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|")
    small, big = zip(*rounds, strict=True)
    for stage in small[0][0]:
        seconds = [statistics.median(stages[stage][0] for stages, _ in runs) for runs in (small, big)]
        memory = ", ".join(
            f"{max(stages[stage][1] for stages, _ in runs) / 1e6:,.0f}" for runs in (small, big)
        )
        print(f"| {stage} | {seconds[0]:.1f} | {seconds[1]:.1f} | {seconds[1] / seconds[0]:.2f} | {memory} |")
    by_domain = zip(*(weights.values() for _, weights in small), strict=True)
    spread = max(max(weights) - min(weights) for weights in by_domain)
    print(f"\nOver {options.repeats} seeds, no weight varies by more than {spread:.4f}.")


if __name__ == "__main__":
    main()
