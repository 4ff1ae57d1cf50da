"""How much memory each further worker takes. Needs Linux, and 12 GB of disk.

    python benchmarks/worker_memory.py CORPUS [--target PATH] [--workers 8] [--only TEXT]

CORPUS is as for speed.py. Each pool has one full-sized shard for each worker. Every command runs with one
worker and with --workers threads. These need not have a core each, since a waiting thread keeps its buffers.
dsir/runtime/resources.py takes its allowances from this table.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from harness import MOST_LOADED, corpus_parser, in_another_process, lines_of, pool_in, run

SHARD_BYTES = 250_000_000
SHORT_SHARD_BYTES = 100_000_000
SHORT_WORDS = 12
SMALL_BYTES = 5_000_000  # of a pool that only gets the kernels compiled


def prepare(options, folder):
    """Write the target, and a folder of shards for each kind of pool."""
    import pyarrow.json
    import pyarrow.parquet
    import zstandard
    from distinct import DistinctRows, short_lines, write_blocks

    import dsir

    texts = [json.loads(line)["text"] for line in lines_of(pool_in(options.corpus), MOST_LOADED)]
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in texts]
    target = lines_of(options.target, MOST_LOADED) if options.target else lines[:100]
    (folder / "target.jsonl").write_bytes(b"".join(target))

    for kind in ("plain", "zstd", "parquet", "short"):
        (folder / kind).mkdir()
    blocks = DistinctRows(lines, escaped=True).blocks()
    short_blocks = DistinctRows(short_lines(lines, SHORT_WORDS), escaped=True).blocks()
    for number in range(options.workers):
        plain = folder / f"plain/{number}.jsonl"
        write_blocks(plain, blocks, SHARD_BYTES)
        (folder / f"zstd/{number}.jsonl.zst").write_bytes(zstandard.compress(plain.read_bytes()))
        table = pyarrow.json.read_json(plain, pyarrow.json.ReadOptions(block_size=64 << 20))
        pyarrow.parquet.write_table(table, folder / f"parquet/{number}.parquet")
        write_blocks(folder / f"short/{number}.jsonl", short_blocks, SHORT_SHARD_BYTES)
    weights = {str(number): 1 / options.workers for number in range(options.workers)}
    (folder / "weights.json").write_text(json.dumps(weights))

    # Compiling takes memory too, so it is done before anything is measured.
    small = folder / "small.jsonl"
    write_blocks(small, blocks, SMALL_BYTES)
    dsir.select(small, target=folder / "target.jsonl", fraction=0.5, out=folder / "compiled", quiet=True)


def commands(folder):
    """The arguments to dsir, by the name of their row in the table."""

    def select(kind, *flags):
        return ["select", folder / kind, "--target", folder / "target.jsonl", "--fraction", 0.5, *flags]

    return {
        "select, JSON Lines": select("plain"),
        "select, zstd to zstd": select("zstd", "--compress", "zstd"),
        "select, Parquet": select("parquet"),
        "select --shuffle, JSON Lines": select("plain", "--shuffle"),
        "select --shuffle, Parquet": select("parquet", "--shuffle"),
        "select, rows of 12 words": select("short", "--min-tokens", 0, "--fraction", 0.1),
        "blend, JSON Lines": [
            "blend",
            folder / "plain",
            "--weights",
            folder / "weights.json",
            "--tokens",
            "250M",
        ],
    }


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--only", default="", help="run the commands with this in their name")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dsir-memory-") as name:
        folder = Path(name)
        in_another_process(prepare, options, folder)
        print(f"| Command | One worker, MB | {options.workers} workers, MB | Each further worker, MB |")
        print("|---|--:|--:|--:|")
        for name, arguments in commands(folder).items():
            if options.only not in name:
                continue
            peaks = []
            for workers in (1, options.workers):
                command = ["-m", "dsir_cli", *arguments, "--out", folder / "out", "--workers", workers]
                _, peak_bytes, _ = run(command, os.sched_getaffinity(0))
                peaks.append(peak_bytes / 1e6)
                shutil.rmtree(folder / "out")
            further = (peaks[1] - peaks[0]) / (options.workers - 1)
            print(f"| {name} | {peaks[0]:,.0f} | {peaks[1]:,.0f} | {further:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
