"""Measure --labels and --avoid beside fastText and a logistic classifier.

    python benchmarks/labels.py quality TRAIN TEST     rows with `text` and a `score` from 0 to 5
    python benchmarks/labels.py speed TRAIN POOL
    python benchmarks/labels.py million TRAIN POOL     needs about 15 GB in the temporary folder

`speed` and `million` give processor time on one core.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import in_another_process, lines_of, print_table, rounded, with_range

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.features.ngrams import Features
from dsir.io.in_memory import Texts
from dsir.io.records import Reader
from dsir.io.sources import Source
from dsir.pipeline.labelled import DEFAULT_BUCKETS, fit_to_examples, fit_to_labels
from dsir.reporting.validation import figures
from dsir.runtime.executor import Threads
from dsir.scorers.base import scorer_class
from dsir.scorers.match import MatchScorer

GOOD_SCORE = 3
FEATURES = Features(buckets=DEFAULT_BUCKETS)


def texts_and_scores(path):
    rows = [json.loads(line) for line in lines_of(path, 1 << 30)]
    return np.array([row["text"] for row in rows], object), np.array([row.get("score", 0) for row in rows])


def fitted(path):
    with Threads(1, quiet=True) as executor:
        return fit_to_labels(Source.find(path, Reader()), "score", None, FEATURES, executor)


def scores_of(scorer, texts):
    return scorer.score(Documents.of(Batch.of(texts)))[0][0]


def avoid(texts, is_good, unseen):
    good, bad = ([Source.find(Texts(list(texts[side])), Reader())] for side in (is_good, ~is_good))
    with Threads(1, quiet=True) as executor:
        return scores_of(fit_to_examples(good, bad, FEATURES, executor).scorer, unseen)


def logistic(texts, is_good, unseen):
    """The classifier of rivals.py, with the bad pages in place of random ones."""
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import normalize

    ngrams = Features(buckets=1 << 16).extract(Batch.of([*texts, *unseen]), listing=True)
    ones = np.ones(len(ngrams.listed), np.float32)
    rows = sparse.csr_matrix((ones, ngrams.listed, ngrams.bounds), (len(ngrams.tokens), 1 << 16))
    rows.sum_duplicates()
    rows = normalize(rows.log1p())
    model = LogisticRegression(C=10, class_weight="balanced", max_iter=500).fit(rows[: len(texts)], is_good)
    return model.decision_function(rows[len(texts) :])


def fasttext_scores(texts, scores, unseen):
    """The expected score under a fastText classifier with a class for each score."""
    import fasttext

    def line(text):
        return " ".join(text.lower().split())

    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        for text, score in zip(texts, scores, strict=True):
            print(f"__label__{round(score)} {line(text)}", file=file, flush=True)
        settings = {"epoch": 25, "lr": 0.5, "wordNgrams": 2, "dim": 32, "bucket": 500_000}
        model = fasttext.train_supervised(file.name, thread=1, verbose=0, **settings)
    predictions = (model.f.predict(line(text), -1, 0.0, "strict") for text in unseen)
    return [sum(p * int(label.removeprefix("__label__")) for p, label in pairs) for pairs in predictions]


def precisions(scores, is_good):
    """The share of good pages in the top 5%, in the top 10%, and in as many as there are good ones."""
    ranked = is_good[np.argsort(-scores)]
    return [ranked[:count].mean() for count in (len(ranked) // 20, len(ranked) // 10, ranked.sum())]


def quality(arguments):
    from scipy.stats import spearmanr

    texts, scores = texts_and_scores(arguments.train)
    test_texts, test_scores = texts_and_scores(arguments.other)
    predictions = {
        "`--labels`": scores_of(fitted(arguments.train).scorer, test_texts),
        "fastText": fasttext_scores(texts, scores, test_texts),
    }
    rows = [[name, f"{spearmanr(found, test_scores)[0]:.3f}"] for name, found in predictions.items()]
    print_table("Rank correlation with the test file's scores", ["", "Spearman"], rows)

    is_good = scores >= GOOD_SCORE
    test_is_good = test_scores >= GOOD_SCORE
    results = {avoid: [], logistic: []}
    for seed in range(arguments.splits):
        train, held_out = np.array_split(np.random.default_rng(seed).permutation(len(texts)), 2)
        for rule, found in results.items():
            both = rule(texts[train], is_good[train], [*texts[held_out], *test_texts])
            found.append(
                precisions(both[: len(held_out)], is_good[held_out])
                + precisions(both[len(held_out) :], test_is_good)
            )
    ours, theirs = (100 * np.array(found) for found in results.values())
    gains = ours - theirs
    errors = gains.std(0, ddof=1) / np.sqrt(arguments.splits)
    header = [f"{side}, {top}" for side in ("Other half", "Test") for top in ("top 5%", "top 10%", "top R")]
    rows = [
        ["`--avoid`", *(f"{share:.1f}" for share in ours.mean(0))],
        ["logistic", *(f"{share:.1f}" for share in theirs.mean(0))],
        [
            "difference",
            *(f"{gain:+.1f} ± {error:.1f}" for gain, error in zip(gains.mean(0), errors, strict=True)),
        ],
        ["splits won, lost", *(f"{(gain > 0).sum()}, {(gain < 0).sum()}" for gain in gains.T)],
        ["all pages", *(f"{100 * good.mean():.1f}" for good in [is_good] * 3 + [test_is_good] * 3)],
    ]
    print_table(
        f"Precision in %, trained on half of the file, {arguments.splits} splits", ["", *header], rows
    )
    rows = [
        [
            rule.__name__,
            *(f"{100 * p:.1f}" for p in precisions(rule(texts, is_good, test_texts), test_is_good)),
        ]
        for rule in results
    ]
    print_table("Precision in %, trained on the whole file", ["", *header[3:]], rows)


def speed(arguments):
    """Only the scorers are timed. Reading and parsing would add the same time to both."""
    labels = fitted(arguments.train).scorer
    buckets = scorer_class("match").default_buckets
    match = MatchScorer(
        Features(buckets=buckets), np.random.default_rng(0).normal(size=(1, buckets)), [1 / 3]
    )
    texts = texts_and_scores(arguments.other)[0]
    size = sum(len(text.encode()) for text in texts)
    blocks = [Documents.of(Batch.of(part)) for part in np.array_split(texts, size // (2 << 20) + 1)]

    def rate(scorer):
        start = time.process_time()
        for block in blocks:
            scorer.score(block)
        return size / 1e6 / (time.process_time() - start)

    rates = np.array([[rate(match), rate(labels)] for _ in range(32)])[1:]
    rows = [[with_range(column) for column in (*rates.T, rates[:, 1] / rates[:, 0])]]
    print_table("Scoring, in MB/s", ["`match`", "`--labels`", "Ratio"], rows)


def write_rows(path, count, train, pool):
    """Write rows of the pool's sentences, each drawn from two pages, and labelled by a model plus noise."""
    scorer = fitted(train).scorer
    pages = [text.split(". ") for text in texts_and_scores(pool)[0]]
    rng = np.random.default_rng(0)

    def part_of(page):
        kept = np.flatnonzero(rng.random(len(page)) < 0.65).tolist()
        return ". ".join([page[k] for k in kept])

    with open(path, "w") as file:
        for _ in range(count // 1000):
            pairs = rng.integers(len(pages), size=(1000, 2))
            texts = [f"{part_of(pages[first])}.\n{part_of(pages[second])}." for first, second in pairs]
            scores = np.round(scores_of(scorer, texts) + rng.normal(0, 0.4, len(texts)))
            for text, score in zip(texts, scores.tolist(), strict=True):
                print(json.dumps({"text": text, "score": score}), file=file)


def measured_fit(path):
    fit = fitted(path)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return [
        f"{fit.validation.texts:,}",
        rounded(os.path.getsize(path) / 1e9),
        rounded(fit.tokens / fit.documents),
        rounded(usage.ru_utime + usage.ru_stime),
        rounded(usage.ru_maxrss * 1024 / 1e9),
        f"{figures(fit.validation, None)['spearman']:.3f}",
    ]


def million(arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        in_another_process(write_rows, path, arguments.rows, arguments.train, arguments.other)
        row = in_another_process(measured_fit, path)
    header = ["Different texts", "GB", "Tokens a row", "Seconds", "Peak memory, GB", "Held-out Spearman"]
    print_table("Fitting", header, [row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["quality", "speed", "million"])
    parser.add_argument("train", type=Path)
    parser.add_argument("other", type=Path, help="the test file, or the pool")
    parser.add_argument("--splits", type=int, default=30)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    {"quality": quality, "speed": speed, "million": million}[options.measure](options)
