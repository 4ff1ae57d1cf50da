"""How time and memory grow with the pool, the workers and the models. Needs Linux, and 15 GB of disk.

    python benchmarks/scaling.py CORPUS [--target PATH] [--size 5GB] [--rows 50M] [--repeats 3] [--only TEXT]

CORPUS is as for speed.py. Its rows are shuffled, and copied with other words (distinct.py) up to --size, and
cut into --rows short rows. The zstd and gzip files unpack to 0.4 of --size, and the xz file to 0.1.
Each round runs every command once; the table shows medians.
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
from itertools import islice
from pathlib import Path

from harness import HERE, MOST_LOADED, bytes_in, corpus_parser, in_another_process, lines_of, pool_in, run

SHORT_WORDS = 12
MODELS = 5
SMALL_BYTES = 5_000_000  # of a pool that only gets the kernels compiled
RATIOS = [
    ("select, the whole size", "select, a tenth of the size"),
    ("select, all the short rows", "select, a tenth of the short rows"),
    ("select --no-dedupe, all the short rows", "select --no-dedupe, a tenth of the short rows"),
    ("select, a tenth of the size, one worker", "select, a tenth of the size"),
    ("select, the whole size, one worker", "select, the whole size"),
    ("select, all the short rows, one worker", "select, all the short rows"),
    ("score, the whole size, one worker", "score, the whole size"),
    ("select on a local Ray, the whole size", "select, the whole size"),
    ("score, one zstd file, one worker", "score, one zstd file"),
    ("score, one zstd file", "unpacking the zstd file"),
    ("score, one gzip file", "unpacking the gzip file"),
    ("score, one xz file", "unpacking the xz file"),
    (f"score, one zstd file, {MODELS} models", "score, one zstd file"),
]


def prepare(options, folder):
    from distinct import DistinctRows, short_lines, write_blocks

    import dsir
    from dsir.options import amount_of

    size = bytes_in(options.size)
    rows = int(amount_of("docs", options.rows, "--docs"))
    lines = lines_of(pool_in(options.corpus), MOST_LOADED)
    target = lines_of(options.target, MOST_LOADED) if options.target else lines[:100]
    (folder / "target.jsonl").write_bytes(b"".join(target))
    random.Random(0).shuffle(lines)
    long_rows = DistinctRows(lines)
    write_blocks(folder / "large.jsonl", long_rows.blocks(), size)
    write_blocks(folder / "tenth.jsonl", long_rows.blocks(), size // 10)
    write_blocks(folder / "small.jsonl", long_rows.blocks(), SMALL_BYTES)
    for suffix, share in (("zst", 0.4), ("gz", 0.4), ("xz", 0.1)):
        write_blocks(folder / f"huge.jsonl.{suffix}", long_rows.blocks(), int(share * size), level=1)
    short_rows = DistinctRows(short_lines(lines, SHORT_WORDS))
    for name, count in (("short", rows), ("short_tenth", rows // 10)):
        with open(folder / f"{name}.jsonl", "wb") as file:
            file.writelines(islice(short_rows.lines(), count))
    for k in range(MODELS):
        (own := folder / f"target{k}.jsonl").write_bytes(b"".join(target[k::MODELS]))
        dsir.fit(folder / "tenth.jsonl", target=own, out=folder / f"{k}.npz", quiet=True)
    dsir.select(folder / "small.jsonl", target=own, fraction=0.1, out=folder / "compiled", quiet=True)
    os.sync()


def commands(folder):
    """Name → the arguments to Python, and how many cores they get."""

    def ours(job, pool, *flags, workers=2):
        tail = ["--out", folder / "out", "--workers", workers]
        return ["-m", "dsir_cli", job, folder / pool, *flags, *tail], workers

    def select(pool, *flags, workers=2):
        return ours(
            "select", pool, "--target", folder / "target.jsonl", "--fraction", 0.1, *flags, workers=workers
        )

    def score(pool, models=1, workers=2):
        return ours("score", pool, *(f"--model={folder}/{k}.npz" for k in range(models)), workers=workers)

    found = {
        "select, a tenth of the size": select("tenth.jsonl"),
        "select, a tenth of the size, one worker": select("tenth.jsonl", workers=1),
        "select, the whole size": select("large.jsonl"),
        "select, the whole size, one worker": select("large.jsonl", workers=1),
        "select on a local Ray, the whole size": select("large.jsonl", "--executor", "ray"),
        "score, the whole size": score("large.jsonl"),
        "score, the whole size, one worker": score("large.jsonl", workers=1),
        "select, all the short rows, one worker": select("short.jsonl", workers=1),
    }
    for flags in ([], ["--no-dedupe"]):
        found[" ".join(["select", *flags]) + ", a tenth of the short rows"] = select(
            "short_tenth.jsonl", *flags
        )
        found[" ".join(["select", *flags]) + ", all the short rows"] = select("short.jsonl", *flags)
    for name, suffix in (("zstd", "zst"), ("gzip", "gz"), ("xz", "xz")):
        pool = f"huge.jsonl.{suffix}"
        found[f"unpacking the {name} file"] = (
            [HERE / "contenders.py", "decompression", folder / pool, "", ""],
            1,
        )
        found[f"score, one {name} file"] = score(pool)
        if name == "zstd":
            found[f"score, one {name} file, one worker"] = score(pool, workers=1)
    found[f"score, one zstd file, {MODELS} models"] = score("huge.jsonl.zst", MODELS)
    return found


def warm(command):
    """Read its files, or the first command on a pool would pay for what left the page cache."""
    for path in (word for word in command if isinstance(word, Path) and word.is_file()):
        with open(path, "rb") as file:
            while file.read(1 << 20):
                pass


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--size", default="5GB")
    parser.add_argument("--rows", default="50M")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the commands with this in their name")
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="dsir-scaling-") as name:
        folder = Path(name)
        in_another_process(prepare, options, folder)
        wanted = {name: its for name, its in commands(folder).items() if options.only in name}
        results = {name: [] for name in wanted}
        for _ in range(options.repeats):
            for name, (command, workers) in wanted.items():
                warm(command)
                seconds, memory, _ = run(command, cores[:workers])
                work = sum(path.stat().st_size for path in folder.glob("out/.work/**/*.zip"))
                results[name].append((seconds, memory, work))
                shutil.rmtree(folder / "out", ignore_errors=True)
                print(f"{name}: {seconds:.1f} s, {memory / 1e6:.0f} MB", file=sys.stderr)
    medians = {name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in results.items()}
    print(f"{options.size} and {options.rows} short rows, two workers unless stated\n")
    print("| Command | Seconds | Peak memory, MB | Ledger, MB |\n|---|--:|--:|--:|")
    for name, (seconds, memory, work) in medians.items():
        print(f"| {name} | {seconds:.1f} | {memory / 1e6:,.0f} | {work / 1e6:,.0f} |")
    print("\n| This | Over this | Time | Memory |\n|---|---|--:|--:|")
    for top, bottom in (pair for pair in RATIOS if medians.keys() >= set(pair)):
        time, memory = (medians[top][k] / medians[bottom][k] for k in range(2))
        print(f"| {top} | {bottom} | {time:.2f} | {memory:.2f} |")


if __name__ == "__main__":
    main()
