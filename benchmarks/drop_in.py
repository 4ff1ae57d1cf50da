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
from harness import MOST_LOADED, corpus_parser, lines_of, pool_in, rounded, run, write_repeated

from dsir.pipeline.budget import Budget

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
WAYS = {
    "dsir.compat": {},
    "dsir.compat, parse callback": {"options": "raw_parse_example_fn=lambda ex: ex['text']"},
    "dsir.compat, overridden method": {
        "change": "selector.importance_estimator = lambda z: selector.log_diff @ z"
    },
    PEER: {"package": "data_selection"},
}


def timed(way, pool, target, out, rows):
    shutil.rmtree(out, ignore_errors=True)
    script = SCRIPT.format(**{"package": "dsir.compat", "options": "", "change": ""} | WAYS[way])
    return run(["-c", script, pool, target, out, rows], [min(os.sched_getaffinity(0))])[0]


def agreement(ours, theirs):
    """The greatest relative difference of a log-weight, and whether the same rows were selected."""
    found, wanted = (np.load(out / "cache/log_importance_weights/0.npy") for out in (ours, theirs))
    rows, their_rows = (
        sorted((out / "selected/0.jsonl").read_bytes().splitlines()) for out in (ours, theirs)
    )
    return np.max(np.abs(found - wanted) / np.maximum(np.abs(wanted), 1e-300)), rows == their_rows


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--size", default="200MB")
    options = parser.parse_args()
    lines = lines_of(pool_in(options.corpus), MOST_LOADED)
    with tempfile.TemporaryDirectory(prefix="dsir-drop-in-") as name:
        pool, target = Path(name, "pool.jsonl"), Path(name, "target.jsonl")
        target.write_bytes(b"".join(lines_of(options.target, MOST_LOADED) if options.target else lines[:100]))
        random.Random(0).shuffle(lines)
        write_repeated(pool, lines, int(Budget.one_of(bytes=options.size).amount))
        size, rows = pool.stat().st_size, pool.read_bytes().count(b"\n") // 10
        outs, seconds = {way: Path(name, str(k)) for k, way in enumerate(WAYS)}, dict.fromkeys(WAYS, 0)
        timed("dsir.compat", target, target, outs[PEER], 1)  # compiles
        for way in [*WAYS, *reversed(list(WAYS)[:-1])]:
            seconds[way] = max(seconds[way], timed(way, pool, target, outs[way], rows))
        print(
            "| Script with | Seconds | MB/s | Times data-selection | Log-weights differ by | Same top tenth |"
        )
        print("|---|--:|--:|--:|--:|---|")
        for way, taken in seconds.items():
            error, same = agreement(outs[way], outs[PEER])
            speeds = f"{rounded(taken)} | {rounded(size / taken / 1e6)} | {seconds[PEER] / taken:.0f}"
            print(f"| {way} | {speeds} | {error:.1g} | {'yes' if same else 'no'} |")


if __name__ == "__main__":
    main()
