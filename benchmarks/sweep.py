"""Whether the budget that `dsir sweep` recommends is the best on its grid, by the larger transformer.

    make extras
    python benchmarks/sweep.py CORPUS WEB --store DIR [--seeds N]

CORPUS and WEB are as for quality.py. The short run selects from the whole pool. The long run is as long as
its pool, which is a random part of the whole. The judge trains on what `dsir select` writes for each budget,
and is scored on held-out text that the sweep was not given.
"""

import argparse
from pathlib import Path

import numpy as np
from large_judge import LargeJudge, files_by_name, margin, write_texts
from quality import read

import dsir
from dsir.batch import Batch
from dsir.features.ngrams import token_counts

TARGETS = {"mmlu": "web", "lambada": "web", "biomedical": "clean"}
RUNS = {"short": 1_000_000, "long": 2_500_000}  # tokens of the judge


def pool_of(corpus, run, judge, folder):
    """Return the run's pool, and its length in dsir's tokens."""
    texts = [text for path in files_by_name(corpus / "raw").values() for text in read(path)]
    texts = [texts[row] for row in np.random.default_rng(0).permutation(len(texts))]
    ends = np.cumsum([len(ids) + 1 for ids in judge.tokenizer.encode(texts[:5000])])
    part = texts[: np.searchsorted(ends, RUNS[run])]
    pool = corpus / "raw" if run == "short" else write_texts(folder / f"{corpus.name}-part.jsonl", part)
    return pool, int(token_counts(Batch.of(part)).sum())


def judged(judge, pool, model, fraction, tokens, heldout, seeds, folder):
    """Return the judge's loss for each seed, after so many `tokens` of a `fraction` of the pool."""
    out = dsir.select(
        pool, model=model, fraction=fraction, out=folder / "selected", overwrite=True, quiet=True
    ).out
    windows = judge.windows([text for part in sorted(out.glob("data/*")) for text in read(part)])
    return [judge.losses([windows], [tokens], seed, {"target": heldout})["target"] for seed in seeds]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clean", type=Path, metavar="CORPUS")
    parser.add_argument("web", type=Path, metavar="WEB")
    parser.add_argument("--store", type=Path, required=True, help="keeps the judge's runs")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    folder = options.store / "sweep"
    print("| Target | Run | Recommended | Judge's best | Loss above the best | Margin | Each budget's loss |")
    print("|---|---|--:|--:|--:|--:|---|")
    for target, name in TARGETS.items():
        corpus = getattr(options, name)
        judge = LargeJudge(corpus, options.store)
        examples = files_by_name(corpus / "target")[target]
        heldout = files_by_name(corpus / "heldout")[target]
        for run, tokens in RUNS.items():
            pool, own_tokens = pool_of(corpus, run, judge, folder)
            settings = {"train_tokens": own_tokens, "overwrite": True, "quiet": True}
            result = dsir.sweep(pool, target=examples, out=folder / "out", **settings)
            grid = [trial["fraction"] for trial in result.report["trials"]]
            model = result.out / "model.npz"
            seeds = range(options.seeds)
            runs = np.array([judged(judge, pool, model, f, tokens, heldout, seeds, folder) for f in grid])
            losses = dict(zip(grid, runs.mean(axis=1), strict=True))
            best = min(losses, key=losses.get)
            cells = [f"1/{1 / result.fraction:g}", f"1/{1 / best:g}"]
            cells += [f"{losses[result.fraction] - losses[best]:.3f}", f"{margin(runs):.3f}"]
            cells.append(", ".join(f"{loss:.3f}" for loss in losses.values()))
            print(f"| {target} | {run} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
