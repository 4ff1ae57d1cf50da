"""How good each method's mixture is, by a larger transformer that is trained on it.

    make extras
    python benchmarks/mixture.py CORPUS --store DIR [--suite NAME] [--mixture NAME ...] [--seeds N]
    python benchmarks/mixture.py CORPUS --store DIR --suite targets --web WEB [--field topic]

CORPUS has the folders raw and heldout, each with one JSON Lines file for each domain. WEB is as for
quality.py. The suites are:

domains            The domains as they are, scored on their own held-out text.
repeated           The same, with the domains cut to sizes from small to large, so that a run repeats some.
heavily-repeated   The same, with the small ones smaller still.
targets            A mixture for each of WEB's benchmarks. With --field, the domains are that field's values
                   in WEB/raw/filtered.

A weight is a share of the judge's tokens, as it is in a trainer's config. With one seed, every mixture has
the same start, and takes each domain's text in the same order.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import judge
import mixture_rivals
import numpy as np
from large_judge import LargeJudge, files_by_name, margin, write_texts
from quality import read
from xopen import xopen

import dsir
from dsir.batch import Batch
from dsir.features.ngrams import token_counts
from dsir.mixture.constraints import WeightLimits

TOKENS = 4_000_000
MAX_EPOCHS = 4
# The bytes of the smallest domain, and how many times the one before each of the others has.
CUTS = {"repeated": (80_000, 1.5), "heavily-repeated": (10_000, 1.8)}
REPEATED = {"unimax": {}, "doremi": {}, "search": {"method": "search"}}
SUITES = {
    "domains": {
        "doremi": {},
        "doremi, half step": {"step_size": 0.005},
        "doremi, natural reference": {"reference": "natural"},
        "doremi, paper": {"paper": True},
        "doremi, transformer": {"proxy": "transformer"},
        "search": {"method": "search"},
    },
    **dict.fromkeys(CUTS, REPEATED),
    "targets": {
        "target, no cap": {"method": "target", "max_epochs": 1000},
        "target": {"method": "target"},
        "search": {},
    },
}
RIVALS = {name: {"method": name} for name in mixture_rivals.add_methods()}  # only if --mixture names them


def cut_domains(corpus, smallest, growth, folder):
    """Write the start of each domain, so that their sizes rise in the order of their files' sizes."""
    files = sorted(files_by_name(corpus / "raw").items(), key=lambda pair: pair[1].stat().st_size)
    for rank, (name, path) in enumerate(files):
        texts = read(path)
        ends = np.cumsum([len(text.encode()) for text in texts])
        write_texts(folder / f"{name}.jsonl", texts[: np.searchsorted(ends, smallest * growth**rank) or 1])
    return folder


def split_by_field(path, field, folder):
    """Write a file for each value of a field."""
    with xopen(path, "rb", threads=0) as file:
        rows = [json.loads(line) for line in file]
    for value in {row[field] for row in rows}:
        name = "-".join("".join(filter(str.isalpha, word)) for word in str(value).split())
        write_texts(folder / f"{name}.jsonl", (row["text"] for row in rows if row[field] == value))
    return folder


class Pool:
    """A folder with a file for each domain, and the judge's view of it."""

    def __init__(self, folder, corpus, store):
        self.folder = folder
        self.judge = LargeJudge(corpus, store)
        texts = {name: read(path) for name, path in files_by_name(folder).items()}
        self.windows = {name: self.judge.windows(rows) for name, rows in texts.items()}
        self.tokens = np.array([len(windows) * judge.CONTEXT for windows in self.windows.values()])
        own_tokens = sum(int(token_counts(Batch.of(rows)).sum()) for rows in texts.values())
        # The judge's run, in dsir's tokens.
        self.train_tokens = round(TOKENS * own_tokens / self.tokens.sum())
        self.checks = {}  # the last report's check, for each name of a mixture

    def weights(self, name, options):
        """Return a usual mixture by its `name`, or else the one that `dsir mix` finds with the `options`."""
        uniform = np.full(len(self.tokens), 1 / len(self.tokens))
        if name == "natural":
            return self.tokens / self.tokens.sum()
        if name == "uniform":
            return uniform
        if name == "unimax":  # as even as the cap on epochs allows
            return WeightLimits(uniform * np.nan, MAX_EPOCHS * self.tokens / TOKENS).apply(uniform)
        with tempfile.TemporaryDirectory(prefix="dsir-mixture-") as out:
            result = dsir.mix(self.folder, out=out, keep_found=True, quiet=True, **options)
        self.checks[name] = {row["name"]: row for row in result.report["check"]}
        return np.array([result.weights[domain] for domain in self.windows])

    def losses(self, weights, seeds, heldout):
        """Return the judge's bits per byte: seeds × held-out sets."""
        sources = list(self.windows.values())
        return np.array(
            [list(self.judge.losses(sources, weights * TOKENS, s, heldout).values()) for s in seeds]
        )


def judged(pool, mixtures, settings, heldout, seeds):
    """Return the judge's losses for each of the `mixtures`, as seeds × held-out sets."""
    runs = {}
    for name, options in mixtures.items():
        weights = pool.weights(name, settings | options)
        runs[name] = pool.losses(weights, range(seeds), heldout)
        figures = {
            "weights": dict(zip(pool.windows, weights.round(4), strict=True)),
            "runs": runs[name].tolist(),
        }
        print(name, list(heldout)[:2], json.dumps(figures), file=sys.stderr, flush=True)
    return runs


def verdicts(pool, runs, measure, margins):
    """Yield what each check says of a found mixture beside natural and uniform, and what the judge says."""
    for name in runs.keys() & pool.checks.keys():
        for usual, in_check in (
            ("natural", "natural"),
            ("uniform", "unimax" if "unimax" in runs else "uniform"),
        ):
            gain = runs[in_check].mean() - runs[name].mean()
            by_judge = "no better" if abs(gain) <= margins else "better" if gain > 0 else "worse"
            yield pool.checks[name][usual]["found_is"][measure].replace("undecided", "no better"), by_judge


def print_agreement(pairs):
    counts = Counter(pairs)
    print("\nThe check's verdict, and the judge's:", dict(counts))


def without_a_target(pool, mixtures, options):
    settings = {"train_tokens": pool.train_tokens} if options.suite in CUTS else {}
    runs = judged(pool, mixtures, settings, files_by_name(options.corpus / "heldout"), options.seeds)
    means = {name: losses.mean(axis=1) for name, losses in runs.items()}
    worst = {name: losses[:, losses.mean(axis=0).argmax()] for name, losses in runs.items()}
    print("| Mixture | Mean | Worst domain |\n|---|--:|--:|")
    for name in runs:
        print(f"| {name} | {means[name].mean():.3f} | {worst[name].mean():.3f} |")
    margins = {"mean": margin(list(means.values())), "worst": margin(list(worst.values()))}
    print(f"| 95% margin | {margins['mean']:.3f} | {margins['worst']:.3f} |")
    by_measure = {"mean": means, "worst": worst}
    print_agreement(pair for key in margins for pair in verdicts(pool, by_measure[key], key, margins[key]))


def with_targets(pool, mixtures, options):
    print(f"| Target | {' | '.join(mixtures)} | 95% margin |\n|---|{'--:|' * (len(mixtures) + 1)}")
    rows = []
    pairs = []
    for target in options.target or files_by_name(options.web / "target"):
        settings = {
            "target": files_by_name(options.web / "target")[target],
            "train_tokens": pool.train_tokens,
        }
        heldout = {target: files_by_name(options.web / "heldout")[target]}
        runs = judged(pool, mixtures, settings, heldout, options.seeds)
        rows.append(np.squeeze(list(runs.values()), axis=2))
        pairs += verdicts(pool, runs, "target", margin(rows[-1]))
        print_row(target, rows[-1])
    print_row("Mean", np.mean(rows, axis=0))
    print_agreement(pairs)


def print_row(name, runs):
    print(
        f"| {name} | {' | '.join(f'{loss:.3f}' for loss in runs.mean(axis=1))} | {margin(runs):.3f} |",
        flush=True,
    )


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--store", type=Path, required=True, help="keeps the pools and the judge's runs")
    parser.add_argument("--suite", choices=SUITES, default="domains")
    parser.add_argument("--web", type=Path)
    parser.add_argument("--field", choices=["topic", "format"])
    parser.add_argument("--target", action="append", help="default: all of WEB's benchmarks")
    parser.add_argument("--mixture", action="append", help=f"one of the suite's, or of {', '.join(RIVALS)}")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.suite == "targets" and not options.web:
        parser.error("--suite targets needs --web")
    return options


def main():
    options = parse_options()
    folder = options.store / "mixture"
    if options.suite in CUTS:
        cut = cut_domains(options.corpus, *CUTS[options.suite], folder / options.suite)
        pool = Pool(cut, options.corpus, options.store)
    elif options.suite == "targets" and options.field:
        pages = files_by_name(options.web / "raw")["filtered"]
        pool = Pool(split_by_field(pages, options.field, folder / options.field), options.web, options.store)
    else:
        pool = Pool(options.corpus / "raw", options.corpus, options.store)
    known = SUITES[options.suite] | RIVALS
    mixtures = {"natural": {}, "uniform": {}}
    mixtures |= {name: known[name] for name in options.mixture or SUITES[options.suite]}
    (with_targets if options.suite == "targets" else without_a_target)(pool, mixtures, options)


if __name__ == "__main__":
    main()
