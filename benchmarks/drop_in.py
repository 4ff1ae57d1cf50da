"""One script, with `data-selection` and with `dsir.compat`, on one core. Needs Linux and the `peers` extra.

    python benchmarks/drop_in.py CORPUS [--target PATH] [--size 200MB]

CORPUS is as for speed.py. The package takes minutes and runs once; the drop-in runs before and after it, and
the slower time counts. Times are of whole processes, imports included.
"""

import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
from distinct import DistinctRows, write_blocks
from harness import MOST_LOADED, bytes_in, corpus_parser, lines_of, pool_in, rounded, run

SCRIPT = """
import sys
from {package} import HashedNgramDSIR

pool, target, out, rows = sys.argv[1:]
selector = HashedNgramDSIR([pool], [target], out + "/cache", num_proc=1, {options})
{change}
selector.fit_importance_estimator()
selector.compute_importance_weights()
selector.resample(out + "/selected", int(rows), out + "/moved", top_k=True)
"""
PEER = "data-selection"
VARIANTS = {
    "dsir.compat": {},
    "dsir.compat, parse callback": {"options": "raw_parse_example_fn=lambda ex: ex['text']"},
    "dsir.compat, overridden method": {
        "change": "selector.importance_estimator = lambda z: selector.log_diff @ z"
    },
    PEER: {"package": "data_selection"},
}


def timed(variant, pool, target, out, rows):
    shutil.rmtree(out, ignore_errors=True)
    script = SCRIPT.format(**{"package": "dsir.compat", "options": "", "change": ""} | VARIANTS[variant])
    return run(["-c", script, pool, target, out, rows], [min(os.sched_getaffinity(0))])[0]


def agreement(out, peer_out):
    """The greatest relative difference of a log-weight, and whether the same rows were selected."""
    folders = (out, peer_out)
    weights, peer_weights = (np.load(folder / "cache/log_importance_weights/0.npy") for folder in folders)
    rows, peer_rows = (sorted((folder / "selected/0.jsonl").read_bytes().splitlines()) for folder in folders)
    difference = np.abs(weights - peer_weights) / np.maximum(np.abs(peer_weights), 1e-300)
    return difference.max(), rows == peer_rows


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--size", default="200MB")
    options = parser.parse_args()
    lines = lines_of(pool_in(options.corpus), MOST_LOADED)
    with tempfile.TemporaryDirectory(prefix="dsir-drop-in-") as name:
        pool = Path(name, "pool.jsonl")
        target = Path(name, "target.jsonl")
        target.write_bytes(b"".join(lines_of(options.target, MOST_LOADED) if options.target else lines[:100]))
        random.Random(0).shuffle(lines)
        write_blocks(pool, DistinctRows(lines).blocks(), bytes_in(options.size))
        size = pool.stat().st_size
        rows = pool.read_bytes().count(b"\n") // 10
        outs = {variant: Path(name, str(k)) for k, variant in enumerate(VARIANTS)}
        seconds = dict.fromkeys(VARIANTS, 0)
        timed("dsir.compat", target, target, outs[PEER], 1)  # compiles
        for variant in [*VARIANTS, *reversed(list(VARIANTS)[:-1])]:
            seconds[variant] = max(seconds[variant], timed(variant, pool, target, outs[variant], rows))
        print(
            "| Script with | Seconds | MB/s | Times data-selection | Log-weights differ by | Same top tenth |"
        )
        print("|---|--:|--:|--:|--:|---|")
        for variant, taken in seconds.items():
            error, same = agreement(outs[variant], outs[PEER])
            speeds = f"{rounded(taken)} | {rounded(size / taken / 1e6)} | {seconds[PEER] / taken:.0f}"
            print(f"| {variant} | {speeds} | {error:.1g} | {'yes' if same else 'no'} |")


if __name__ == "__main__":
    main()
