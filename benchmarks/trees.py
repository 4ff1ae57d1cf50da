"""dsir.trees beside its likelihood baseline and networkx. Needs the `peers` and `trees` extras.

    python benchmarks/trees.py [STUDY ...] --treebank TRAIN DEV TEST [--sizes 10 50 100 1000]
                               [--encoder NAME [--no-templates]]

The studies are accuracy, solvers, projections and speed; all run by default. If TRAIN and DEV are one file,
every third sentence is for development and the rest are for training.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import networkx as nx
import numpy as np

from dsir import trees
from dsir.trees import training
from dsir.trees.attachment import attachment_scores
from dsir.trees.encoder import Encoder
from dsir.trees.oracle import arc_matrix
from dsir.trees.settings import SOLVERS

SUBSETS = 5
# Each solver tries its default penalty times these, and the development sentences choose.
FACTORS = 1 / 16, 1 / 4, 1, 4, 16


def show(header, rows):
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


@cache
def splits(*paths):
    train, dev, test = (trees.read_conllu(path, on_error="skip") for path in paths)
    if paths[0] == paths[1]:
        train = [sentence for k, sentence in enumerate(train) if k % 3]
        dev = dev[::3]
    return train, dev, test


def subset(train, size, seed):
    return [train[k] for k in np.random.default_rng(seed).permutation(len(train))[:size]]


class CachingEncoder(Encoder):
    """Caches the vectors, since the same sentences are parsed hundreds of times."""

    def __init__(self, name, layer):
        self.known = {}
        super().__init__(name, layer)

    def vectors(self, sentences, progress=None):
        new = list(set(map(tuple, sentences)) - self.known.keys())
        if new:
            self.known.update(zip(new, super().vectors(new), strict=True))
        return [self.known[tuple(words)] for words in sentences]


def tuned(options, solver, size, seed, factors):
    """Test UAS and LAS without punctuation, the chosen factor, and that fit's seconds."""
    train, dev, test = splits(*options.treebank)
    fits = []
    for factor in factors:
        features = {"encoder": options.encoder, "templates": not options.no_templates}
        parser = trees.Parser(solver, l2=SOLVERS[solver].l2 * factor, **features)
        _, seconds = timed(parser.fit, subset(train, size, seed))
        fits.append((parser.score(dev), factor, seconds, parser))
    _, factor, seconds, parser = max(fits)
    scores = attachment_scores(zip(test, parser.predict(test), strict=True))
    return scores.uas_without_punctuation, scores.las_without_punctuation, factor, seconds


def compare(options, solvers, sizes, factors=FACTORS):
    def rows():
        for size in sizes:
            results = np.array(
                [[tuned(options, solver, size, k, factors) for k in range(SUBSETS)] for solver in solvers]
            )
            for solver, runs in zip(solvers, results, strict=True):
                uas, las, _, seconds = runs.mean(axis=0)
                margins = runs[:, 0] - results[0, :, 0]
                margin = f"{margins.mean():+.2f} ± {margins.std(ddof=1) / SUBSETS**0.5:.2f}"
                chosen = " ".join(f"{factor:g}" for factor in runs[:, 2])
                yield size, solver, f"{uas:.2f}", margin, f"{las:.2f}", f"{seconds:.1f}", chosen

    show(["Sentences", "Solver", "UAS", "Margin", "LAS", "Seconds", "Factors chosen"], rows())


def accuracy(options):
    compare(options, ["likelihood", "marginal"], options.sizes)


def solvers(options):
    """Compare all solvers on a narrow grid, since a heavy penalty flattens the scores and slows the games."""
    compare(
        options,
        ["likelihood", "marginal", "stochastic", "game"],
        [size for size in options.sizes if size <= 50],
        FACTORS[1:-1],
    )
    sentences = subset(splits(*options.treebank)[0], 10, 0)
    fits = [trees.Parser(name, tolerance=0.005).fit(sentences) for name in ("marginal", "stochastic", "game")]
    least = fits[0].objective_ - fits[0].duality_gap_
    show(
        ["Lower bound", *(fit.solver for fit in fits)],
        [[f"{least:.4f}", *(f"{fit.objective_:.4f}" for fit in fits)]],
    )


def projections(_):
    """Compare each projection with an answer whose duality gap shows that it is exact."""
    rng = np.random.default_rng(0)
    rows = []
    for words in (5, 20):
        points = rng.normal(size=(10, words + 1, words + 1))
        answers = [trees.project(point, tolerance=1e-14, steps=10**6) for point in points]
        for point, near in zip(points, answers, strict=True):
            assert np.vdot(point - near, arc_matrix(trees.best_tree(point - near)) - near) < 1e-12
        trees.project(points[0], "admm")
        for method, limits in (("frank-wolfe", (10, 100, 1000, 10_000)), ("admm", (10, 30, 100, 300))):
            for steps in limits:
                with warnings.catch_warnings(action="ignore"):
                    runs = [timed(trees.project, point, method, steps=steps) for point in points]
                error = max(
                    np.abs(near - answer).max() for (near, _), answer in zip(runs, answers, strict=True)
                )
                rows.append(
                    [words, method, steps, f"{error:.0e}", f"{np.mean([run[1] for run in runs]) * 1e3:.2f}"]
                )
    show(["Words", "Method", "Most steps", "Largest error", "ms"], rows)


def speed(options):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rng = np.random.default_rng(0)
    rows = []
    for words in (10, 40, 100):
        seconds = []
        for scores in rng.normal(size=(9, words + 1, words + 1)):
            graph = nx.DiGraph()
            arcs = [(h, d, scores[h, d]) for h, d in np.ndindex(scores.shape) if d not in (0, h)]
            graph.add_weighted_edges_from(arcs)
            arborescence, peer_seconds = timed(nx.maximum_spanning_arborescence, graph)
            heads = trees.best_tree(scores, single_root=False)
            assert set(arborescence.edges) == set(zip(heads, range(1, words + 1), strict=True))
            calls = [partial(trees.best_tree, scores, single_root=single) for single in (False, True)]
            seconds.append(
                [peer_seconds, *(statistics.median(timed(call)[1] for _ in range(50)) for call in calls)]
            )
        peer_seconds, *dsir_seconds = np.median(seconds, axis=0)
        rows.append(
            [
                words,
                f"{peer_seconds * 1e3:.1f} ms",
                *(f"{taken * 1e6:.0f} µs, {peer_seconds / taken:,.0f}×" for taken in dsir_seconds),
            ]
        )
    show(["Words", "networkx", "`best_tree`, any roots", "one root"], rows)

    train, _, test = splits(*options.treebank)
    parser, seconds = timed(trees.Parser().fit, subset(train, 100, 0))
    print(f"\n100 sentences, all defaults: {seconds:.1f} s, {parser.score(test):.1f} UAS with punctuation")
    with TemporaryDirectory() as folder:
        model = Path(folder, "parser.npz")
        parser.save(model)
        command = [sys.executable, "-m", "dsir_cli", "trees", "parse", model, options.treebank[2], "--quiet"]
        ways = {
            "`Parser.predict`": lambda: parser.predict(test),
            "`parse`, file to text": lambda: list(trees.parse(model, options.treebank[2], quiet=True)),
            "the command, with its start": lambda: subprocess.run(command, check=True, capture_output=True),
        }
        rates = [len(test) / statistics.median(timed(way)[1] for _ in range(5)) for way in ways.values()]
    show(["", *ways], [["Sentences a second", *(f"{rate:,.0f}" for rate in rates)]])


def main():
    studies = {study.__name__: study for study in (accuracy, solvers, projections, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", choices=[[], *studies])
    parser.add_argument("--treebank", nargs=3, metavar=("TRAIN", "DEV", "TEST"), required=True)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 50, 100, 1000])
    parser.add_argument("--encoder")
    parser.add_argument("--no-templates", action="store_true")
    options = parser.parse_args()
    training.Encoder = cache(CachingEncoder)
    for study in options.studies or studies:
        studies[study](options)


if __name__ == "__main__":
    main()
