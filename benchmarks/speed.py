"""dsir's speed and memory beside other tools', on any corpus. Needs Linux and the `peers` extra.

    python benchmarks/speed.py CORPUS [--target PATH] [--size 10GB] [--peer-size 20MB] [--repeats 3]

CORPUS is a folder of JSON Lines with a `text` field; if it has a `raw` or `pool` folder, that is used.
The rows are shuffled, and copied with other words (distinct.py) up to --size, in several forms that take five
times as much disk. Slow tools get the first --peer-size of them, and all are compared per byte of plain JSON
Lines. Each round runs every tool once, so that they share the machine's good and bad moments; the tables show
medians.

gigatoken takes part if --gigatoken names the folder of `pip install --target FOLDER gigatoken`. Beside dsir,
a package that it needs would be imported by Numba at every start.
"""

import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import HERE, MOST_LOADED, corpus_parser, lines_of, pool_in, rounded, run

PEER, SELECT = "data-selection: fit, score, resample", "dsir select"
UNPACKING, ON_ZSTD = "zstd decompression alone", "dsir score, zstd in one file"
GIGATOKEN = "gigatoken, GPT-2: tokens only, a tenth the size"
SCRIPTS = {
    "english.jsonl": "dsir score, English",
    "others.jsonl": "dsir score, non-Latin",
    "escaped.jsonl": "dsir score, non-Latin in \\u escapes",
}
ZSTD_FILE_BYTES = 20_000_000
LAST_LATIN = "\u024f"
SAMPLE = HERE.parent / "sample_data"


def by_script(lines):
    """The English lines, and the non-Latin ones. Text that is all but wholly ASCII passes for English."""
    english, others = [], []
    for line in lines:
        letters = [char for char in json.loads(line)["text"][:2000] if char.isalpha()]
        if sum(not char.isascii() for char in letters) <= len(letters) / 1000:
            english.append(line)
        elif sum(char > LAST_LATIN for char in letters) > len(letters) / 2:
            others.append(line)
    return english, others


def prepare(options, folder):
    import zstandard
    from distinct import DistinctRows, write_blocks

    from dsir.options import amount_of

    size, peer_size = (
        int(amount_of("bytes", given, "--bytes")) for given in (options.size, options.peer_size)
    )
    lines = lines_of(pool_in(options.corpus), MOST_LOADED)
    target = lines_of(options.target, MOST_LOADED) if options.target else lines[:100]
    (folder / "target.jsonl").write_bytes(b"".join(target))
    random.Random(0).shuffle(lines)
    rows = DistinctRows(lines)
    write_blocks(folder / "large.jsonl", rows.blocks(), size)
    write_blocks(folder / "tenth.jsonl", rows.blocks(), size // 10)
    write_blocks(folder / "small.jsonl", rows.blocks(), peer_size)
    english, others = by_script(lines)
    for name, script_lines in zip(SCRIPTS, (english, others, others), strict=True):
        if script_lines:
            rows = DistinctRows(script_lines, escaped=name == "escaped.jsonl")
            write_blocks(folder / name, rows.blocks(), size)
    (folder / "zstd").mkdir()
    with open(folder / "large.jsonl", "rb") as plain, open(folder / "large.jsonl.zst", "wb") as joined:
        while block := b"".join(plain.readlines(ZSTD_FILE_BYTES)):
            packed = zstandard.compress(block)
            (folder / "zstd" / f"{plain.tell():015d}.jsonl.zst").write_bytes(packed)
            joined.write(packed)
    os.sync()


def start_up(folder):
    """The seconds that a new user waits. It leaves the kernels compiled, and a model to score by."""
    core = [min(os.sched_getaffinity(0))]

    def seconds(*command):
        return run(["-m", "dsir_cli", *command], core)[0]

    def demo(out, *flags):
        flags = ["--target", SAMPLE / "target/contracts.jsonl", "--fraction", 0.05, *flags]
        return seconds("select", SAMPLE / "pool", *flags, "--out", folder / out)

    demo("imported")
    os.environ["NUMBA_CACHE_DIR"] = str(folder / "kernels")
    waits = {
        "The demo, compiling": demo("first"),
        "The demo, into a new folder": statistics.median(demo(f"again-{k}") for k in range(5)),
        "The demo, finding its run finished": statistics.median(demo("first") for _ in range(5)),
        "dsir --help": statistics.median(seconds("--help") for _ in range(5)),
    }
    demo("reference", "--features", "reference")
    seconds("fit", folder / "large.jsonl", "--target", folder / "target.jsonl", "--out", folder / "model.npz")
    return waits


def contests(folder, gigatoken):
    """Name → a function that runs it once and gives its bytes per second and peak memory."""
    cores = sorted(os.sched_getaffinity(0))
    target, scratch = folder / "target.jsonl", folder / "scratch"

    def size(pool):
        return (folder / (pool if pool.endswith(".jsonl") else "large.jsonl")).stat().st_size

    def other(name, pool, *more):
        def once():
            command = [HERE / "contenders.py", name, folder / pool, target, scratch, *more]
            _, memory, out = run(command, cores[:1])
            return size(pool) / float(out.split()[-1]), memory

        return once

    def ours(job, pool, *flags, workers=1):
        def once():
            command = ["-m", "dsir_cli", job, folder / pool, *flags, "--out", scratch / "out"]
            seconds, memory, _ = run(command, cores[:workers])
            return size(pool) / seconds, memory

        return once

    tenth, model = ("--target", target, "--fraction", 0.1), ("--model", folder / "model.npz")
    return {
        PEER: other("data_selection", "small.jsonl"),
        SELECT: ours("select", "large.jsonl", *tenth),
        f"dsir select, {len(cores)} cores": ours("select", "large.jsonl", *tenth, workers=len(cores)),
        "dsir select --method dsir": ours("select", "large.jsonl", *tenth, "--method", "dsir"),
        "dsir select --features reference, a tenth the size": ours(
            "select", "tenth.jsonl", *tenth, "--features", "reference"
        ),
        "dsir select, zstd in 20 MB files": ours("select", "zstd", *tenth),
        "dsir select, zstd in one file": ours("select", "large.jsonl.zst", *tenth),
        UNPACKING: other("decompression", "large.jsonl.zst"),
        ON_ZSTD: ours("score", "large.jsonl.zst", *model),
        **{name: ours("score", pool, *model) for pool, name in SCRIPTS.items() if (folder / pool).exists()},
        "dsir fit, for a tenth": ours("fit", "large.jsonl", *tenth),
        "dsir fit, for a hundred-thousandth": ours("fit", "large.jsonl", *tenth[:-1], 0.00001),
        **({GIGATOKEN: other("gigatoken_bpe", "tenth.jsonl", gigatoken)} if gigatoken else {}),
        "fastText classifier: prediction only": other("fasttext_classifier", "small.jsonl"),
        "scikit-learn HashingVectorizer: features only": other("hashing_vectorizer", "small.jsonl"),
    }


def spread(figures):
    return f"{rounded(statistics.median(figures))} | {rounded(min(figures))}–{rounded(max(figures))}"


def show(results, waits):
    speeds = {name: [speed / 1e6 for speed, _ in runs] for name, runs in results.items()}
    print("| Tool | MB/s | Range | Peak memory, MB |\n|---|--:|--:|--:|")
    for name, runs in results.items():
        print(f"| {name} | {spread(speeds[name])} | {max(memory for _, memory in runs) / 1e6:,.0f} |")
    english, *others = SCRIPTS.values()
    pairs = [(name, PEER) for name in speeds if name.startswith(SELECT)]
    print("\n| Speed of | Over that of | Ratio | Range |\n|---|---|--:|--:|")
    for one, other in [*pairs, (UNPACKING, ON_ZSTD), *((name, english) for name in others)]:
        if {one, other} <= speeds.keys():
            ratios = [ours / theirs for ours, theirs in zip(speeds[one], speeds[other], strict=True)]
            print(f"| {one} | {other.split(':')[0]} | {spread(ratios)} |")
    print("\n| Start-up | Seconds |\n|---|--:|")
    for name, seconds in waits.items():
        print(f"| {name} | {seconds:.2g} |")


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--size", default="10GB")
    parser.add_argument("--peer-size", default="20MB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gigatoken", metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dsir-speed-") as name:
        folder = Path(name)
        # A child's peak memory starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as helper:
            helper.submit(prepare, options, folder).result()
        waits, entries = start_up(folder), contests(folder, options.gigatoken)
        results = {name: [] for name in entries}
        for _ in range(options.repeats):
            for name, once in entries.items():
                (folder / "scratch").mkdir()
                results[name].append(once())
                shutil.rmtree(folder / "scratch")
                print(f"{name}: {results[name][-1][0] / 1e6:.2f} MB/s", file=sys.stderr)
    print(f"{options.size} (slow tools: {options.peer_size}), one core unless stated\n")
    show(results, waits)


if __name__ == "__main__":
    main()
