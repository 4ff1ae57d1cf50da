"""How good each rule's selection is, at equal budgets in bytes.

    make extras
    python benchmarks/quality.py CORPUS [--task law+reviews --task no:news ...] [--train TASK ...]

CORPUS has the folders raw, target and heldout, each with one JSON Lines file for each domain. A task
names the target's domains, and `no:` takes them out of the pool. Every selection is judged by its KL
reduction on the held-out text. The --train tasks, at the first budget, are also judged by a transformer.
"""

import argparse
import hashlib
import json
import statistics
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import rivals
from xopen import xopen

import dsir
from dsir.batch import Batch
from dsir.features.ngrams import Features

TASKS = [
    "biomedical+law+reviews",
    "python_docs+fiction",
    "law",
    "no:python_docs",
    "no:news",
    "no:speeches+code",
    "no:biomedical",
]
TRAINED_ON_A_CPU = ["biomedical+law+reviews", "no:python_docs", "no:news"]
UNCHECKED = {"dedupe": False, "decontaminate": False}  # as the other rules are
RULES = {
    "random": rivals.random,
    "dsir": {"method": "dsir", **UNCHECKED},
    "dsir, chunks": {"method": "dsir", "chunk": 128, **UNCHECKED},
    "logistic": rivals.logistic,
    "fastText": rivals.fasttext,
    "match, unchecked": {"method": "match", **UNCHECKED},
    "match": {"method": "match"},
}
KL_FEATURES = Features(buckets=1 << 17, seed=2)  # neither a selector's hash nor the report's


def read(path):
    with xopen(path, "rb", threads=0) as file:
        return [json.loads(line)["text"] for line in file if line.strip()]


class Task:
    def __init__(self, corpus, name):
        domains = name.removeprefix("no:").split("+")

        def files(split, keep):
            return [path for path in sorted((corpus / split).iterdir()) if keep(path.name.split(".")[0])]

        self.pool_files = files("raw", lambda domain: not (name.startswith("no:") and domain in domains))
        self.target_files = files("target", domains.__contains__)
        if len(self.target_files) != len(domains):
            sys.exit(f"{corpus / 'target'} needs one file for each of: {', '.join(domains)}")
        self.pool, self.target, self.heldout = (
            [text for path in paths for text in read(path)]
            for paths in (self.pool_files, self.target_files, files("heldout", domains.__contains__))
        )
        self.sizes = np.array([len(text.encode()) for text in self.pool])

    def selections(self, rule, shares):
        """The texts that a rule takes for each share of the pool's bytes."""
        budgets = [int(share * self.sizes.sum()) for share in shares]
        with tempfile.TemporaryDirectory(prefix="dsir-quality-") as scratch:
            if callable(rule):
                order = np.argsort(-rule(self.pool, self.target, Path(scratch)), kind="stable")
                filled = np.cumsum(self.sizes[order])
                return [[self.pool[row] for row in sorted(order[filled <= budget])] for budget in budgets]
            options = {"target": self.target_files, "quiet": True, **rule}
            outs = [
                dsir.select(self.pool_files, out=f"{scratch}/{n}", bytes=n, **options).out for n in budgets
            ]
            return [[text for part in sorted(out.glob("data/*")) for text in read(part)] for out in outs]

    def kl(self, selection):
        p, q = KL_FEATURES.zeros(), KL_FEATURES.zeros()
        KL_FEATURES.count(Batch.of(self.heldout), p)
        KL_FEATURES.count(Batch.of(selection), q)
        p, q = p / p.sum(), (q + 0.5) / (q + 0.5).sum()
        return float(p[p > 0] @ np.log(p[p > 0] / q[p > 0]))


@cache
def pool_tokenizer(corpus):
    import judge

    return judge.train_tokenizer(t for path in sorted((corpus / "raw").iterdir()) for t in read(path)[::5])


def trained(corpus, task, selection, seed, store):
    """Bits per byte. A result is kept in `store` under a digest of the texts and of the judge's source."""
    import judge

    source = Path(judge.__file__).read_text("utf-8")
    ingredients = json.dumps([str(corpus.resolve()), source, selection, task.heldout, seed])
    entry = store / hashlib.sha256(ingredients.encode()).hexdigest()
    if not entry.exists():
        entry.write_text(repr(judge.bits_per_byte(selection, task.heldout, pool_tokenizer(corpus), seed)))
    return float(entry.read_text())


def table(title, rows, best):
    names = list(next(iter(rows.values())))
    rows = rows | {"Mean": {name: statistics.mean(row[name] for row in rows.values()) for name in names}}
    print(f"\n{title}\n\n| Task | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for task, row in rows.items():
        cells = (f"**{v:.3f}**" if v == best(row.values()) else f"{v:.3f}" for v in row.values())
        print(f"| {task} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--task", action="append", help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--train", nargs="*", help="default: all tasks on a GPU, else three")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.1, 0.02])
    parser.add_argument("--seeds", type=int, default=1, help="transformers to train for each selection")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the transformers' results")
    options = parser.parse_args()
    tasks, train = options.task or TASKS, options.train
    if train is None:
        import torch

        train = tasks if torch.cuda.is_available() or options.task else TRAINED_ON_A_CPU
    reductions, losses = {share: {} for share in options.budgets}, {}
    with tempfile.TemporaryDirectory(prefix="dsir-quality-") as scratch:
        store = options.cache or Path(scratch)
        store.mkdir(parents=True, exist_ok=True)
        for name in tasks:
            task = Task(options.corpus, name)
            baselines = [task.kl(texts) for texts in task.selections(rivals.random, options.budgets)]
            for rule in options.rules:
                selections = task.selections(RULES[rule], options.budgets)
                for share, baseline, texts in zip(options.budgets, baselines, selections, strict=True):
                    reductions[share].setdefault(name, {})[rule] = baseline - task.kl(texts)
                figures = [rows[name][rule] for rows in reductions.values()]
                if name in train:
                    runs = [
                        trained(options.corpus, task, selections[0], k, store) for k in range(options.seeds)
                    ]
                    losses.setdefault(name, {})[rule] = statistics.mean(runs)
                    figures += runs
                print(name, rule, *(f"{figure:.3f}" for figure in figures), file=sys.stderr)
    for share, rows in reductions.items():
        table(f"KL reduction in nats at {share:.0%}; higher is better", rows, max)
    if losses:
        table(f"Bits per byte at {options.budgets[0]:.0%}; lower is better", losses, min)


if __name__ == "__main__":
    main()
