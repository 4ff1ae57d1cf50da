"""The estimators of dsir.shift beside published figures and scikit-learn. Needs the `peers` extra.

    python benchmarks/shift.py [STUDY ...] [--adult CSV] [--plots DIR] [--replicates 10000]

The studies are weights, groups, fading and speed; all run by default. CSV is UCI Adult with a header, plain
or compressed, whose columns include `sex`, `income`, and `split`: train or test.
"""

import argparse
import statistics
import time
import tracemalloc
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import shift_fading
import shift_plots
import shift_studies as studies
from joblib import Parallel, delayed
from scipy import sparse
from sklearn.linear_model import SGDClassifier
from threadpoolctl import threadpool_limits

from dsir.shift import GroupDROClassifier, WorstGroupScorer

TABLE_3 = 1.2, 8.6, 5.0, 13.0, 14.9, 16.4
TABLE_4 = (98.0, 50.7, 50.9), (123.8, 12.3, 11.9), (71.7, 16.0, 16.7), (73.2, 15.0, 15.3)


def parallel_map(function, *arguments):
    return Parallel(-1)(delayed(function)(*call) for call in zip(*arguments, strict=True))


def show(header, rows):
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def weights(options):
    cells = [f"{degree}, {power}" for degree, power in product(studies.DEGREES, (0, 1))]
    measured = [f"{figure:.3f}" for figure in studies.population_optimism()]
    show(["Degree, flattening", *cells], [["Published", *map(str, TABLE_3)], ["`optimism_`", *measured]])
    losses = np.concatenate(
        parallel_map(studies.target_losses, np.array_split(range(options.replicates), 20))
    )
    rows = zip([*map(str, studies.DEGREES), "least IC_w"], losses.mean(axis=0), TABLE_4, strict=True)
    show(
        ["Degree", "Flattening 0", "1", '`"auto"`'],
        ([name, *map("{:.1f} ({})".format, means, published)] for name, means, published in rows),
    )
    print(f"\nThe largest standard errors: {(losses.std(axis=0).max(axis=0) / len(losses) ** 0.5).round(2)}")
    shift_plots.flattening(options.plots / "shift-flattening.png")


def groups(options):
    results = {"Synthetic": np.mean(parallel_map(studies.synthetic, range(10)), axis=0)}
    if options.adult:
        results["Adult"] = np.array(studies.adult(options.adult))
    shift_plots.worst_groups(options.plots / "shift-groups.png", results)
    results["Synthetic, to the optimum"] = np.mean(
        parallel_map(partial(studies.synthetic, exact=True), range(10)), axis=0
    )
    figures = np.concatenate(list(results.values()), axis=1)
    show(
        ["Method", *(f"{name}, `l2` {l2:g}" for name, l2 in product(results, studies.STRENGTHS))],
        (
            [method, *(f"{worst:.1f} ({mean:.1f})" for worst, mean in row)]
            for method, row in zip(studies.METHODS, figures, strict=True)
        ),
    )


def fading(options):
    checkpoints = [round(10 ** (k / 4)) for k in range(4, 21)]
    results = {}
    for title, model in (
        ("Linear: degrees between the twins", shift_fading.linear),
        ("Network: % of rows where they differ", shift_fading.network),
    ):
        curves = parallel_map(
            partial(model, checkpoints=checkpoints), *zip(*shift_fading.RUNS.values(), strict=True)
        )
        results[title] = dict(zip(shift_fading.RUNS, curves, strict=True))
        rows = ([name, *map("{:.1f}".format, values[::4])] for name, values in results[title].items())
        show([title, *map("{:,}".format, checkpoints[::4])], rows)
    shift_plots.fading(options.plots / "shift-fading.png", checkpoints, results)


def large_dataset(rows, is_sparse):
    """100 entries a row. The first agrees with the label in nine rows of ten, which makes four groups."""
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, 100))
    if is_sparse:
        columns = (np.arange(100) * 1000 + random.integers(0, 1000, X.shape) * (np.arange(100) > 9)).ravel()
        X = sparse.csr_array((X.ravel(), columns.astype(np.int32), np.arange(0, X.size + 1, 100, np.int32)))
    coefficients = random.standard_normal(X.shape[1] - 1) * (0.3 if is_sparse else 0.2)
    y = X[:, 1:] @ coefficients > random.logistic(size=rows)
    agrees = random.random(rows) < 0.9
    first_entries = X.data[::100] if is_sparse else X[:, 0]
    first_entries += 2 * (y == agrees) - 1
    return X, y, 2 * y + agrees


def speed(options):
    lines = []
    for is_sparse, epochs in ((False, 5), (False, 1), (True, 5)):
        X, y, labels = large_dataset(1_100_000, is_sparse)
        training, test = (
            (X[rows], y[rows], labels[rows]) for rows in (slice(1_000_000), slice(1_000_000, None))
        )
        peer = partial(SGDClassifier, max_iter=epochs, tol=None, random_state=0)
        dro = partial(GroupDROClassifier, solver="sgd", max_iter=epochs, random_state=0)
        models = {
            "SGDClassifier, hinge loss": peer(),
            "SGDClassifier, log loss": peer(loss="log_loss"),
            "`sgd`, worst group": dro(),
            "`sgd`, CVaR": dro("cvar"),
        }
        if epochs > 1:
            models["`lbfgs`, to the optimum"] = GroupDROClassifier()
        seconds = {name: [] for name in models}
        peaks = {}
        for traced, (name, model) in product([False] * 3 + [True], models.items()):
            arguments = training if isinstance(model, GroupDROClassifier) else training[:2]
            if traced:
                tracemalloc.start()
            with threadpool_limits(1):
                start = time.perf_counter()
                model.fit(*arguments)
                if not traced:
                    seconds[name].append(time.perf_counter() - start)
            peaks[name] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        fastest = min(statistics.median(seconds[name]) for name in models if name.startswith("SGD"))
        for name, model in models.items():
            taken = statistics.median(seconds[name])
            worst = WorstGroupScorer()(model, *test)
            figures = (
                f"{taken:.2f}",
                f"{taken / fastest:.2f}",
                f"{peaks[name] / 1e6:,.0f}",
                f"{100 * worst:.1f}",
            )
            lines.append([f"{'Sparse' if is_sparse else 'Dense'}: {name}", str(model.n_iter_), *figures])
    show(
        ["Fit", "Epochs or iterations", "Seconds", "Times SGDClassifier", "Extra MB", "Worst group, %"], lines
    )


def main():
    known = {study.__name__: study for study in (weights, groups, fading, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="*", metavar="STUDY")
    parser.add_argument("--adult", type=Path, metavar="CSV")
    parser.add_argument("--plots", type=Path, default=Path("out/shift"), metavar="DIR")
    parser.add_argument("--replicates", type=int, default=10_000)
    options = parser.parse_args()
    unknown = set(options.studies) - set(known)
    if unknown:
        parser.error(f"no such study: {', '.join(unknown)}")
    options.plots.mkdir(parents=True, exist_ok=True)
    for name in options.studies or known:
        known[name](options)


if __name__ == "__main__":
    main()
