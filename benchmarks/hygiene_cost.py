"""The `speed`, `memory` and `exclude` sections of hygiene.py: what keeping out leaks and copies costs.

Each command selects a tenth of its pool, with all five benchmarks as targets, and runs on one core.
"""

import json
import os
import random
import shutil
import sys

from harness import MOST_LOADED, bytes_in, in_another_process, lines_of, print_table, run, with_range
from hygiene_files import benchmark_files

BOTH_OFF = ("--no-dedupe", "--no-decontaminate")
COPIES = 20  # of each row, in a pool that is 95% copies
SMALL_BYTES = 5_000_000  # of a pool that only gets the kernels compiled
QUESTION_WORDS = 30  # the most in a short question, with its answer
UNUSED_COPY = 1_000_000  # no pool is so large as to reach this copy of the corpus


def write_pools(options, folder, pools):
    """Write distinct rows. `pools` has each file's share of --size, and how often it repeats each row."""
    from distinct import DistinctRows, write_blocks

    lines = lines_of(options.web / "raw", MOST_LOADED)
    random.Random(options.seed).shuffle(lines)
    rows = DistinctRows(lines)
    write_blocks(folder / "small.jsonl", rows.blocks(), SMALL_BYTES)
    for name, (share, copies) in pools.items():
        once = folder / f"once-{name}"
        write_blocks(once, rows.blocks(), int(share * bytes_in(options.size) / copies))
        if copies == 1:
            once.rename(folder / name)
            continue
        with open(folder / name, "wb") as pool:
            for _ in range(copies):
                with open(once, "rb") as file:
                    shutil.copyfileobj(file, pool)
    os.sync()


def write_examples(options, folder):
    """Write --exclude-size of long documents, and as much of short questions. No pool holds them."""
    from distinct import DistinctRows, write_blocks

    files = benchmark_files(options.web) + benchmark_files(options.web, "heldout")
    examples = [line for file in files for line in lines_of(file, MOST_LOADED)]
    kinds = {
        "documents": lines_of(options.web / "labelled", MOST_LOADED),
        "questions": [line for line in examples if len(json.loads(line)["text"].split()) <= QUESTION_WORDS],
    }
    for kind, lines in kinds.items():
        blocks = DistinctRows(lines).blocks(UNUSED_COPY)
        write_blocks(folder / f"{kind}.jsonl", blocks, bytes_in(options.exclude_size))


def select(options, pool, *flags, python=None):
    """Return the seconds and the peak bytes of memory of one selection."""
    out = pool.with_name("out")
    targets = [f"--target={file}" for file in benchmark_files(options.web)]
    command = ["-m", "dsir_cli", "select", pool, *targets, "--fraction", 0.1, *flags, "--out", out]
    seconds, memory, _ = run(command, [min(os.sched_getaffinity(0))], python)
    shutil.rmtree(out)
    print(pool.name, *flags, f"{seconds:.1f} s, {memory / 1e6:.0f} MB", file=sys.stderr)
    return seconds, memory


def show_speed(options, folder):
    """Print the speed of the default and of the others, and their ratios within each round."""
    pools = {"Plain": "pool.jsonl", "zstd": "pool.jsonl.zst"}
    in_another_process(write_pools, options, folder, dict.fromkeys(pools.values(), (1, 1)))
    megabytes = (folder / "pool.jsonl").stat().st_size / 1e6
    variants = {"default": ((), None), "both off": (BOTH_OFF, None)}
    if options.baseline:
        variants["baseline"] = ((), options.baseline)
    for flags, python in variants.values():
        select(options, folder / "small.jsonl", *flags, python=python)
    speeds = {pool: {variant: [] for variant in variants} for pool in pools}
    for number in range(options.repeats):
        for pool, name in pools.items():
            for variant in reversed(variants) if number % 2 else variants:
                flags, python = variants[variant]
                seconds, _ = select(options, folder / name, *flags, python=python)
                speeds[pool][variant].append(megabytes / seconds)
    others = list(variants)[1:]
    table = []
    for pool, by_variant in speeds.items():
        row = [pool, *map(with_range, by_variant.values())]
        for other in others:
            rounds = zip(by_variant["default"], by_variant[other], strict=True)
            row.append(with_range([default / theirs for default, theirs in rounds]))
        table.append(row)
    header = ["Pool", *(f"MB/s, {name}" for name in variants), *(f"Default over {name}" for name in others)]
    print_table(f"Speed on {options.size} of distinct rows: medians and ranges", header, table)


def show_memory(options, folder):
    """Print the default's peak memory on a pool and on ten times as much, without copies and with many."""
    kinds = {"Distinct rows": 1, "95% copies": COPIES}
    shares = (0.1, 1)
    pools = {f"{copies}-{share}.jsonl": (share, copies) for copies in kinds.values() for share in shares}
    in_another_process(write_pools, options, folder, pools)
    select(options, folder / "small.jsonl")
    table = []
    for kind, copies in kinds.items():
        small_seconds, small = select(options, folder / f"{copies}-{shares[0]}.jsonl")
        large_seconds, large = select(options, folder / f"{copies}-{shares[1]}.jsonl")
        memory = [f"{small / 1e6:,.0f}", f"{large / 1e6:,.0f}", f"{large / small:.2f}"]
        table.append([kind, *memory, f"{small_seconds:.1f}, {large_seconds:.1f}"])
    header = ["Pool", "A tenth, MB", f"{options.size}, MB", "Ratio", "Seconds"]
    print_table("Peak memory as the pool grows", header, table)


def show_exclude_memory(options, folder):
    """Print the peak memory and the time that a large --exclude adds."""
    in_another_process(write_pools, options, folder, {"pool.jsonl": (0.1, 1)})
    in_another_process(write_examples, options, folder)
    select(options, folder / "small.jsonl", "--exclude", benchmark_files(options.web, "heldout")[0])
    base_seconds, base_memory = select(options, folder / "pool.jsonl")
    table = [["None", f"{base_memory / 1e6:,.0f}", "", ""]]
    for name, kind in (("Long documents", "documents"), ("Short questions", "questions")):
        seconds, memory = select(options, folder / "pool.jsonl", "--exclude", folder / f"{kind}.jsonl")
        added = [f"{(memory - base_memory) / 1e6:,.0f}", f"{seconds - base_seconds:.1f}"]
        table.append([name, f"{memory / 1e6:,.0f}", *added])
    header = ["`--exclude`", "Peak memory, MB", "Added, MB", "Added, seconds"]
    print_table(f"{options.exclude_size} of examples, on a tenth of {options.size}", header, table)
