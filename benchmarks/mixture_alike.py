"""The weights that `dsir mix` gives to domains that are alike.

    python benchmarks/mixture_alike.py POOL [--shape DOMAINSxROWS ...] [--seed N]

POOL is a folder of JSON Lines files. Its rows are put at random into so many files of so many rows, so each
file should get an equal share. The table shows weights as multiples of that share.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from harness import MOST_LOADED, lines_of

import dsir

SHAPES = ["2x1000", "12x30", "64x30", "300x30", "1000x30"]


def write_domains(lines, folder, domains, rows, seed):
    """Write `domains` files of `rows` lines each into `folder`, drawn without replacement."""
    drawn = random.Random(seed).sample(lines, domains * rows)
    folder.mkdir()
    for number in range(domains):
        part = drawn[number * rows : (number + 1) * rows]
        text = "".join(json.dumps({"text": json.loads(line)["text"]}) + "\n" for line in part)
        (folder / f"{number:04}.jsonl").write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("--shape", action="append")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    lines = [line for file in sorted(options.pool.iterdir()) for line in lines_of(file, MOST_LOADED)]
    print("| Domains | Rows each | Lowest weight | Highest weight | Highest in any repeat |")
    print("|--:|--:|--:|--:|--:|")
    for shape in options.shape or SHAPES:
        domains, rows = map(int, shape.split("x"))
        with tempfile.TemporaryDirectory(prefix="dsir-mixture-alike-") as scratch:
            pool = Path(scratch, "pool")
            write_domains(lines, pool, domains, rows, options.seed)
            result = dsir.mix(pool, out=Path(scratch, "out"), seed=options.seed, quiet=True)
        weights = [weight * domains for weight in result.weights.values()]
        highest = domains * max(max(row["repeats"]) for row in result.report["domains"])
        figures = " | ".join(f"{figure:.2f}" for figure in (min(weights), max(weights), highest))
        print(f"| {domains:,} | {rows:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
