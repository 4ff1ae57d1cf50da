"""How good each rule's selection is, at equal budgets in bytes.

    make extras
    python benchmarks/quality.py CORPUS [--task law+reviews --task no:news ...] [--train TASK ...]
    python benchmarks/quality.py WEB --suite web

CORPUS has the folders raw, target and heldout, each with one JSON Lines file for each domain. A task
names the target's domains, and `no:` takes them out of the pool. Every selection is judged by its KL
reduction on the held-out text. The --train tasks, at the first budget, are also judged by a trained model:
that of `dsir compare` with the proxy that --judge names, or with `--judge independent` that of judge.py.

WEB has web pages in raw, and a file for each of five benchmarks in target and in heldout.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rivals
from xopen import xopen

import dsir
from dsir.batch import Batch
from dsir.features.ngrams import Features


class Suite(NamedTuple):
    tasks: list[str]
    trained_on_a_cpu: list[str]
    budgets: list[float]
    seeds: int
    warm_up: float  # the share of the transformer's steps during which its learning rate rises


DOMAIN_TASKS = [
    "biomedical+law+reviews",
    "python_docs+fiction",
    "law",
    "no:python_docs",
    "no:news",
    "no:speeches+code",
    "no:biomedical",
]
WEB_TASKS = ["arc", "mmlu", "lambada", "gsm8k", "piqa", "arc+mmlu+lambada+gsm8k+piqa"]
SUITES = {
    "domains": Suite(
        DOMAIN_TASKS, ["biomedical+law+reviews", "no:python_docs", "no:news"], [0.1, 0.02], 1, 0.05
    ),
    # These runs have under 500 steps. After a warm-up of 5%, the model would not learn to copy.
    "web": Suite(WEB_TASKS, WEB_TASKS, [0.05], 3, 0.3),
}
UNCHECKED = {"dedupe": False, "decontaminate": False}  # as the other rules are
RULES = {
    "random": rivals.random,
    "dsir": {"method": "dsir", **UNCHECKED},
    "dsir, chunks": {"method": "dsir", "chunk": 128, **UNCHECKED},
    "logistic": rivals.logistic,
    "fastText": rivals.fasttext,
    "BETR": rivals.betr,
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

    def selections(self, rule, shares, seed):
        """The texts that a rule takes for each share of the pool's bytes."""
        budgets = [int(share * self.sizes.sum()) for share in shares]
        with tempfile.TemporaryDirectory(prefix="dsir-quality-") as scratch:
            if callable(rule):
                order = np.argsort(-rule(self.pool, self.target, seed, Path(scratch)), kind="stable")
                filled = np.cumsum(self.sizes[order])
                return [[self.pool[row] for row in sorted(order[filled <= budget])] for budget in budgets]
            options = {"target": self.target_files, "seed": seed, "quiet": True, **rule}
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


@cache
def trained(corpus, selection, seed, warm_up):
    """A transformer, which is kept since a random selection is the same for every task on its pool."""
    import judge

    return judge.trained_on(selection, pool_tokenizer(corpus), seed, warm_up)


def bits_per_byte(corpus, task, selection, seed, warm_up, store):
    """A result is kept in `store` under a digest of the texts and of the judge's source."""
    import judge

    source = Path(judge.__file__).read_text("utf-8")
    ingredients = json.dumps([str(corpus.resolve()), source, selection, task.heldout, seed, warm_up])
    entry = store / hashlib.sha256(ingredients.encode()).hexdigest()
    if not entry.exists():
        model = trained(corpus, tuple(selection), seed, warm_up)
        entry.write_text(repr(judge.loss(model, task.heldout, pool_tokenizer(corpus))))
    return float(entry.read_text())


def compared(task, selections, seed, proxy):
    """Return the bits per byte that `dsir compare` gives each of the `selections`."""
    named = {f"by {rule}": dsir.Texts(texts) for rule, texts in selections.items()}
    inputs = {"pool": task.pool_files, "heldout": dsir.Texts(task.heldout)}
    with tempfile.TemporaryDirectory(prefix="dsir-quality-") as out:
        means = dsir.compare(named, **inputs, proxy=proxy, seed=seed, out=out, quiet=True).report["mean"]
    return {rule: means[f"by {rule}"] for rule in selections}


def judged(options, task, selections, seed, store):
    if options.judge != "independent":
        return compared(task, selections, seed, options.judge)
    return {
        rule: bits_per_byte(options.corpus, task, texts, seed, options.warm_up, store)
        for rule, texts in selections.items()
    }


def with_mean(results):
    """Add a row to `results`, which is task → rule → a figure for each seed."""
    rows = list(results.values())
    return results | {"Mean": {rule: np.mean([row[rule] for row in rows], axis=0) for rule in rows[0]}}


def print_table(title, rows):
    names = list(next(iter(rows.values())))
    print(f"\n{title}\n\n| Task | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for task, row in rows.items():
        print(f"| {task} | {' | '.join(row.values())} |")


def means(row, best):
    """Each rule's mean over the seeds, with the best in bold."""
    figures = {rule: np.mean(runs) for rule, runs in row.items()}
    cells = {rule: f"{figure:.3f}" for rule, figure in figures.items()}
    winner = best(figures, key=figures.get)
    return cells | {winner: f"**{cells[winner]}**"}


def leads(row):
    """How much higher each rule's loss is than the default's with the same seed, and the standard error."""
    cells = {}
    for rule, runs in row.items():
        if rule != "match":
            gaps = np.subtract(runs, row["match"])
            cells[rule] = f"{gaps.mean():+.3f} ± {gaps.std(ddof=1) / np.sqrt(len(gaps)):.3f}"
    return cells


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--suite", choices=SUITES, default="domains", help="sets the other defaults")
    parser.add_argument("--task", action="append")
    parser.add_argument(
        "--train", nargs="*", help="default: all, but three of `domains` for a transformer on a CPU"
    )
    parser.add_argument("--judge", choices=["ngram", "transformer", "independent"], default="ngram")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--budgets", nargs="+", type=float)
    parser.add_argument("--seeds", type=int, help="each makes its own selection and trains its own model")
    parser.add_argument("--warm-up", type=float, help="as a share of the independent judge's steps")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the independent judge's results")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    if options.train is None and options.judge == "ngram":
        options.train = options.task or suite.tasks
    elif options.train is None:
        import torch

        options.train = options.task or (suite.tasks if torch.cuda.is_available() else suite.trained_on_a_cpu)
    options.task = options.task or suite.tasks
    options.budgets = options.budgets or suite.budgets
    options.seeds = options.seeds or suite.seeds
    options.warm_up = options.warm_up or suite.warm_up
    return options


def measure(options, store):
    """Return the KL reductions at each budget, and the losses, as task → rule → a figure for each seed."""
    reductions = {share: {} for share in options.budgets}
    losses = {}
    for name in options.task:
        task = Task(options.corpus, name)
        for seed in range(options.seeds):
            baselines = [task.kl(texts) for texts in task.selections(rivals.random, options.budgets, seed)]
            at_first_budget = {}
            for rule in options.rules:
                selections = task.selections(RULES[rule], options.budgets, seed)
                at_first_budget[rule] = selections[0]
                for results, kl, texts in zip(reductions.values(), baselines, selections, strict=True):
                    results.setdefault(name, {}).setdefault(rule, []).append(kl - task.kl(texts))
            if name in options.train:
                for rule, loss in judged(options, task, at_first_budget, seed, store).items():
                    losses.setdefault(name, {}).setdefault(rule, []).append(loss)
                    print(name, rule, seed, f"{loss:.4f}", sep="\t", file=sys.stderr)
    return reductions, losses


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory(prefix="dsir-quality-") as scratch:
        store = options.cache or Path(scratch)
        store.mkdir(parents=True, exist_ok=True)
        reductions, losses = measure(options, store)
    for share, results in reductions.items():
        rows = {task: means(row, max) for task, row in with_mean(results).items()}
        print_table(f"KL reduction in nats at {share:.0%}; higher is better", rows)
    if losses:
        rows = {task: means(row, min) for task, row in with_mean(losses).items()}
        print_table(f"Bits per byte at {options.budgets[0]:.0%}; lower is better", rows)
    if losses and options.seeds > 1 and "match" in options.rules:
        rows = {task: leads(row) for task, row in with_mean(losses).items()}
        print_table("The lead of match in bits per byte, with its standard error over the seeds", rows)


if __name__ == "__main__":
    main()
