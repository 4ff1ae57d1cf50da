"""dsir's speed and memory beside other tools', on any corpus. Needs Linux and the `peers` extra.

    python benchmarks/speed.py CORPUS [--target PATH] [--size 2GB] [--peer-size 20MB] [--repeats 3]

CORPUS is a folder of JSON Lines with a `text` field; if it has a `raw` or `pool` folder, that is used.
The rows are shuffled and repeated up to --size. Slow tools get the first --peer-size of them, and all
are compared per byte of plain JSON Lines. Each round runs every tool once, so that they share the
machine's good and bad moments; the table shows medians.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

HERE = Path(__file__).parent
PEER = "data-selection: fit, score, resample"
FITS = "dsir fit, for 5%", "dsir fit --method dsir"
MOST_LOADED = 500_000_000
ZSTD_FILE_BYTES = 20_000_000


def lines_of(name, most):
    from xopen import xopen

    from dsir.corpus.paths import find

    files, lines = find([str(name)])[0], []
    for file in files:
        with xopen(file.path, "rb", threads=0, format=file.compression) as stream:
            lines += stream.readlines(most // len(files))
    rows = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in lines)
    return [row + b"\n" for row in rows if row and json.loads(row)["text"]]


def pool_in(corpus):
    return next((place for place in (corpus / "raw", corpus / "pool") if place.is_dir()), corpus)


def write_repeated(path, lines, size):
    written = 0
    with open(path, "wb") as file:
        for line in cycle(lines):
            written += file.write(line)
            if written >= size:
                return


def prepare(options, folder):
    import zstandard

    from dsir.selection.budget import Budget

    size, peer_size = (int(Budget.one_of(bytes=given).amount) for given in (options.size, options.peer_size))
    lines = lines_of(pool_in(options.corpus), MOST_LOADED)
    target = lines_of(options.target, MOST_LOADED) if options.target else lines[:100]
    (folder / "target.jsonl").write_bytes(b"".join(target))
    random.Random(0).shuffle(lines)
    write_repeated(folder / "large.jsonl", lines, size)
    write_repeated(folder / "tenth.jsonl", lines, size // 10)
    write_repeated(folder / "small.jsonl", lines, peer_size)
    (folder / "zstd").mkdir()
    with open(folder / "large.jsonl", "rb") as plain, open(folder / "large.jsonl.zst", "wb") as joined:
        while block := b"".join(plain.readlines(ZSTD_FILE_BYTES)):
            packed = zstandard.compress(block)
            (folder / "zstd" / f"{plain.tell():015d}.jsonl.zst").write_bytes(packed)
            joined.write(packed)
    os.sync()


def run(command, cores):
    """Wall seconds, peak resident bytes and standard output of one process."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            stdout=out,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read().decode(errors="replace")[-2000:])
        return seconds, usage.ru_maxrss * 1024, out.read()


def contests(folder):
    """Name → a function that runs it once and gives its bytes per second and peak memory."""
    cores = sorted(os.sched_getaffinity(0))
    target, scratch = folder / "target.jsonl", folder / "scratch"

    def size(pool):
        return (folder / (pool if pool.endswith(".jsonl") else "large.jsonl")).stat().st_size

    def other(name, pool):
        def once():
            _, memory, out = run([HERE / "contenders.py", name, folder / pool, target, scratch], cores[:1])
            return size(pool) / float(out.split()[-1]), memory

        return once

    def ours(pool, *flags, workers=1, job="select", share=0.1):
        def once():
            command = ["-m", "dsir_cli", job, folder / pool, "--target", target, "--fraction", share]
            seconds, memory, _ = run(
                [*command, "--out", scratch / "out", "--workers", workers, *flags], cores[:workers]
            )
            return size(pool) / seconds, memory

        return once

    return {
        PEER: other("data_selection", "small.jsonl"),
        "scikit-learn HashingVectorizer: features only": other("hashing_vectorizer", "small.jsonl"),
        "fastText classifier: prediction only": other("fasttext_classifier", "small.jsonl"),
        "dsir select --features reference, a tenth the size": ours("tenth.jsonl", "--features", "reference"),
        "dsir select, plain": ours("large.jsonl"),
        "dsir select --method dsir, plain": ours("large.jsonl", "--method", "dsir"),
        "dsir select, zstd in 20 MB files": ours("zstd"),
        "dsir select, zstd in one file": ours("large.jsonl.zst"),
        "zstd decompression alone": other("decompression", "large.jsonl.zst"),
        f"dsir select, plain, {len(cores)} workers": ours("large.jsonl", workers=len(cores)),
        FITS[0]: ours("large.jsonl", job="fit", share=0.05),
        FITS[1]: ours("large.jsonl", "--method", "dsir", job="fit", share=0.05),
        "dsir fit, for a hundred-thousandth": ours("large.jsonl", job="fit", share=0.00001),
    }


def rounded(figure):
    """Three significant digits, without an exponent."""
    return f"{float(f'{figure:.3g}'):,g}"


def corpus_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--target", type=Path, help="default: the corpus's first 100 rows")
    return parser


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--size", default="2GB")
    parser.add_argument("--peer-size", default="20MB")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dsir-speed-") as name:
        folder = Path(name)
        # A child's peak memory starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as helper:
            helper.submit(prepare, options, folder).result()
        for features in ("fast", "reference"):  # compile now, not in the first round
            warm_up = [
                "select",
                folder / "target.jsonl",
                "--target",
                folder / "target.jsonl",
                "--fraction",
                "1",
            ]
            flags = ["--min-tokens", "0", "--features", features, "--out", folder / features]
            run(["-m", "dsir_cli", *warm_up, *flags], os.sched_getaffinity(0))
        entries, size = contests(folder), (folder / "large.jsonl").stat().st_size
        results = {name: [] for name in entries}
        for _ in range(options.repeats):
            for name, once in entries.items():
                (folder / "scratch").mkdir()
                results[name].append(once())
                shutil.rmtree(folder / "scratch")
                print(f"{name}: {results[name][-1][0] / 1e6:.2f} MB/s", file=sys.stderr)
    print(f"{options.size} (slow tools: {options.peer_size}), one core unless stated\n")
    print("| Tool | MB/s | Range | Times data-selection | Peak memory, MB |\n|---|--:|--:|--:|--:|")
    peer = statistics.median(speed for speed, _ in results[PEER])
    for name, runs in results.items():
        speeds, memory = [speed / 1e6 for speed, _ in runs], max(memory for _, memory in runs)
        middle = statistics.median(speeds)
        figures = f"{rounded(middle)} | {rounded(min(speeds))}–{rounded(max(speeds))}"
        print(f"| {name} | {figures} | {middle * 1e6 / peer:,.0f} | {memory / 1e6:,.0f} |")
    match, papers = (statistics.median(size / speed for speed, _ in results[name]) for name in FITS)
    print(f"\nFitting for 5% takes {match:.1f} s with match, and {papers:.1f} s with the paper's rule.")


if __name__ == "__main__":
    main()
