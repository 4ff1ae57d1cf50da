"""Each input format beside plain JSON Lines, and what awkward pools cost. Needs Linux.

    python benchmarks/formats.py POOL TARGET [--size 1GB] [--repeats 3]

POOL and TARGET are JSON Lines with a `text` field. The pool's rows are shuffled, and copied with other words
(distinct.py) up to --size.
"""

import argparse
import csv
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from harness import MOST_LOADED, bytes_in, in_another_process, lines_of, rounded, run

PLAIN = "JSON Lines"
FORMATS = {
    PLAIN: ("a.jsonl",),
    "JSON Lines, zstd": ("a.jsonl.zst",),
    "JSON Lines of chat messages": ("chat.jsonl", "--text-field", "messages"),
    "Parquet, Snappy, groups of 1,000 rows": ("snappy.parquet",),
    "Parquet, zstd, one group": ("zstd.parquet",),
    "Arrow stream": ("a.arrow",),
    "JSON array, pretty-printed": ("a.json",),
    "CSV": ("a.csv",),
}
TINY_FILES, SHORT_ROWS, LONG_ROWS = 20_000, 5_000, (50_000_000, 100_000_000)


def write_lines(path, rows):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def prepare(pool, size, folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zstandard
    from distinct import DistinctRows

    lines = lines_of(pool, MOST_LOADED)
    random.Random(0).shuffle(lines)
    bytes_left = bytes_in(size)
    rows = []
    for line in DistinctRows(lines).lines():
        rows.append({"id": len(rows), "text": json.loads(line)["text"]})
        bytes_left -= len(rows[-1]["text"].encode())
        if bytes_left <= 0:
            break
    write_lines(folder / "a.jsonl", rows)
    with open(folder / "a.jsonl", "rb") as plain, open(folder / "a.jsonl.zst", "wb") as packed:
        zstandard.ZstdCompressor().copy_stream(plain, packed)
    turns = ([{"role": "user", "content": part} for part in row["text"].split("\n\n", 1)] for row in rows)
    write_lines(folder / "chat.jsonl", ({"messages": messages} for messages in turns))
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "snappy.parquet", row_group_size=1000)
    pq.write_table(table, folder / "zstd.parquet", compression="zstd", row_group_size=len(rows))
    with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 1000)
    with open(folder / "a.json", "w", encoding="utf-8") as file:
        json.dump(rows, file, indent=2, ensure_ascii=False)
    with open(folder / "a.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *(row.values() for row in rows)])

    tiny = [{"text": row["text"][:1000]} for row in rows[:TINY_FILES]]
    write_lines(folder / "tiny.jsonl", tiny)
    for kind in ("jsonl", "txt"):
        (folder / kind).mkdir()
        for k, row in enumerate(tiny):
            text = json.dumps(row) if kind == "jsonl" else row["text"]
            (folder / kind / f"{k:05d}.{kind}").write_text(text, "utf-8")
    write_lines(folder / "0.jsonl", tiny[:SHORT_ROWS])
    for length in LONG_ROWS:
        long = (
            " ".join(row["text"] for row in rows[SHORT_ROWS:][:100_000])
            .encode()[:length]
            .decode(errors="ignore")
        )
        write_lines(folder / f"{length}.jsonl", [*tiny[:10], {"text": long}, *tiny[10:SHORT_ROWS]])
    os.sync()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pool", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--size", default="1GB")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dsir-formats-") as name:
        folder, core = Path(name), sorted(os.sched_getaffinity(0))[:1]
        in_another_process(prepare, options.pool, options.size, folder)

        def dsir(job, pool, *flags, out="out"):
            shutil.rmtree(folder / "out", ignore_errors=True)
            return run(["-m", "dsir_cli", job, folder / pool, *flags, "--out", folder / out], core)[:2]

        target, model = ("--target", options.target, "--target-field", "text"), folder / "model.npz"
        dsir("fit", "a.jsonl", *target, out=model)
        tenth = *target, "--fraction", 0.1
        jobs = {(name, "score"): ("score", *pool, "--model", model) for name, pool in FORMATS.items()}
        jobs |= {(name, "select"): ("select", *pool, *tenth) for name, pool in FORMATS.items()}
        jobs |= {("tiny", pool): ("select", pool, *tenth) for pool in ("tiny.jsonl", "jsonl", "txt")}
        jobs |= {("long", n): ("select", f"{n}.jsonl", *target, "--fraction", 1) for n in (0, *LONG_ROWS)}
        ways = [("--fraction", share, *more) for more in ((), ("--shuffle",)) for share in (0.3, 0.9)]
        ways.append(("--fraction", 0.3, "--format", "parquet"))
        jobs |= {("out", way): ("select", "a.jsonl", "--model", model, *way) for way in ways}
        runs = {key: [] for key in jobs}
        for _ in range(options.repeats):
            for key, arguments in jobs.items():
                runs[key].append(dsir(*arguments))
                print(key, runs[key][-1], file=sys.stderr)
        size = (folder / "a.jsonl").stat().st_size
    seconds = {key: statistics.median(run[0] for run in found) for key, found in runs.items()}
    memory = {key: max(run[1] for run in found) / 1e6 for key, found in runs.items()}
    print(
        "| Format | score, MB/s | Against JSON Lines | select, MB/s | Against JSON Lines | Peak memory, MB |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name in FORMATS:
        speeds = (
            f"{rounded(size / seconds[name, job] / 1e6)} | {seconds[PLAIN, job] / seconds[name, job]:.2f}"
            for job in ("score", "select")
        )
        print(f"| {name} | {' | '.join(speeds)} | {memory[name, 'select']:,.0f} |")
    for kind in ("jsonl", "txt"):
        extra = (seconds["tiny", kind] - seconds["tiny", "tiny.jsonl"]) / TINY_FILES
        print(f"{TINY_FILES:,} .{kind} files: {1e3 * extra:.2f} ms each more than one file")
    for length in LONG_ROWS:
        extra = memory["long", length] - memory["long", 0]
        print(
            f"A row of {length / 1e6:.0f} MB: {extra:,.0f} MB more than {memory['long', 0]:,.0f} without it"
        )
    for way in ways:
        print(f"{' '.join(map(str, way))}: {seconds['out', way]:.1f} s, {memory['out', way]:,.0f} MB")


if __name__ == "__main__":
    main()
