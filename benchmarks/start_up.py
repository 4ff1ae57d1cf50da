"""The seconds that a new user waits for the demo and for --help, on one core. Needs Linux.

python benchmarks/start_up.py
"""

import os
import statistics
import tempfile
from pathlib import Path

from harness import HERE, print_table, run

SAMPLE = HERE.parent / "sample_data"
REPEATS = 5


def seconds(*command):
    return run(["-m", "dsir_cli", *command], [min(os.sched_getaffinity(0))])[0]


def demo(out):
    target = SAMPLE / "target/contracts.jsonl"
    return seconds("select", SAMPLE / "pool", "--target", target, "--fraction", 0.05, "--out", out)


def main():
    with tempfile.TemporaryDirectory(prefix="dsir-start-up-") as name:
        folder = Path(name)
        demo(folder / "imported")
        os.environ["NUMBA_CACHE_DIR"] = str(folder / "kernels")
        waits = {
            "The demo, compiling": [demo(folder / "first")],
            "The demo, into a new folder": [demo(folder / f"again-{k}") for k in range(REPEATS)],
            "The demo, finding its run finished": [demo(folder / "first") for _ in range(REPEATS)],
            "dsir --help": [seconds("--help") for _ in range(REPEATS)],
        }
    table = [[name, f"{statistics.median(times):.2g}"] for name, times in waits.items()]
    print_table("Medians, on one core", ["Start-up", "Seconds"], table)


if __name__ == "__main__":
    main()
