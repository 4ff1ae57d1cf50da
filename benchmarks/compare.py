"""Whether `dsir compare` orders selections as the larger transformer does, and how often it errs on equals.

    make extras
    python benchmarks/compare.py CORPUS WEB --store DIR [--seeds N] [--null N]

CORPUS and WEB are as for quality.py. Several rules each select for several targets. Every selection is scored
on the held-out text of every target of its corpus, so a pair of selections is ordered once for each target.
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
from large_judge import LargeJudge, files_by_name, margin, write_texts
from quality import RULES, Task, read

import dsir

TOKENS = 1_000_000  # of the judge
BYTES = 3_600_000  # of a selection, so that none is repeated
# For each corpus, the rules that select for each target.
CONTENDERS = {
    "clean": {
        "biomedical": ["match", "dsir", "logistic"],
        "news": ["match", "dsir", "logistic", "random"],
        "python_docs": ["match"],
    },
    "web": {
        "mmlu": ["match", "dsir", "logistic", "random"],
        "lambada": ["match", "dsir"],
        "arc": ["match"],
        "piqa": ["match"],
    },
}


def selections(corpus, contenders, folder):
    """Return the file of each selection, by a name that says its rule and its target."""
    paths = {}
    for target, rules in contenders.items():
        for rule in rules:
            path = folder / f"{rule}-for-{target}.jsonl"
            if not path.exists():
                task = Task(corpus, target)
                write_texts(path, task.selections(RULES[rule], [BYTES / task.sizes.sum()], 0)[0])
            paths[target, rule] = path
    return paths


def judged(corpus, paths, heldout, seeds, store):
    """Return the judge's losses: held-out sets × selections × seeds."""
    judge = LargeJudge(corpus, store)
    runs = []
    for path in paths.values():
        windows = judge.windows(read(path))
        runs.append([list(judge.losses([windows], [TOKENS], seed, heldout).values()) for seed in seeds])
    return np.transpose(runs, (2, 0, 1))


def agreement(name, corpus, options):
    """Print how many of the pairs that the judge separates are in the same order by the default proxy."""
    folder = options.store / "compare" / name
    paths = selections(corpus, CONTENDERS[name], folder)
    heldout = {target: files_by_name(corpus / "heldout")[target] for target in CONTENDERS[name]}
    runs = judged(corpus, paths, heldout, range(options.seeds), options.store)
    inputs = {"pool": corpus / "raw", "heldout": list(heldout.values())}
    result = dsir.compare(list(paths.values()), **inputs, out=folder / "out", overwrite=True, quiet=True)
    agrees = {"all": [], "both selected for that target": []}
    for (target, heldout_path), losses in zip(heldout.items(), runs, strict=True):
        by_proxy = [result.bits_per_byte[str(path)][str(heldout_path)] for path in paths.values()]
        for (a, first), (b, second) in combinations(enumerate(paths), 2):
            gap = losses[a].mean() - losses[b].mean()
            if abs(gap) > margin(losses):
                agrees["all"].append(gap * (by_proxy[a] - by_proxy[b]) > 0)
                if first[0] == second[0] == target:
                    agrees["both selected for that target"].append(agrees["all"][-1])
    pairs = len(heldout) * len(paths) * (len(paths) - 1) // 2
    cells = [f"{sum(pairs)} of {len(pairs)}" for pairs in agrees.values()]
    print(f"| {name} | {pairs} | {' | '.join(cells)} |", flush=True)


def false_alarms(name, corpus, options):
    """Print how many comparisons between two random samples find a difference on any held-out set."""
    folder = options.store / "compare" / name
    pool = [text for path in files_by_name(corpus / "raw").values() for text in read(path)]
    heldout = [files_by_name(corpus / "heldout")[target] for target in CONTENDERS[name]]
    alarms = 0
    for number in range(options.null):
        paths = []
        for seed in (2 * number, 2 * number + 1):
            rows = np.random.default_rng([seed, 1]).permutation(len(pool))[: len(pool) // 10]
            paths.append(write_texts(folder / f"random-{seed}.jsonl", (pool[row] for row in rows)))
        inputs = {"pool": corpus / "raw", "heldout": heldout, "seed": number}
        report = dsir.compare(paths, **inputs, out=folder / "out", overwrite=True, quiet=True).report
        rows = [
            row for row in report["differences"] if {row["selection"], row["other"]} <= set(map(str, paths))
        ]
        alarms += any(row["verdict"] != "no difference" for row in rows)
    print(f"{name}: {alarms} of {options.null} pairs of random samples were called different", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clean", type=Path, metavar="CORPUS")
    parser.add_argument("web", type=Path, metavar="WEB")
    parser.add_argument("--store", type=Path, required=True, help="keeps the selections and the judge's runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--null", type=int, default=10, help="pairs of random samples, of each corpus")
    options = parser.parse_args()
    print("| Corpus | Pairs | Separated, and ordered alike | Where both selected for that target |")
    print("|---|--:|--:|--:|")
    for name in CONTENDERS:
        agreement(name, getattr(options, name), options)
    for name in CONTENDERS:
        false_alarms(name, getattr(options, name), options)


if __name__ == "__main__":
    main()
