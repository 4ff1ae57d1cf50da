"""How closely and how fast dsir runs fastText models, beside the library. It needs the `peers` extra.

    python benchmarks/fasttext_models.py CORPUS [--model FILE LABEL]...

Without --model it trains a model of each kind, on the corpus's own text with k-means clusters as labels.
Each row of the corpus is scored by both. To be timed they take turns at every sixth batch, on one thread, by
processor time. Neither time has reading or loading in it. dsir's includes counting its own tokens.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import fasttext
import numpy as np
from harness import MOST_LOADED, lines_of, pool_in, print_table, rounded, with_range
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import TfidfVectorizer

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.scorers.fasttext.scorer import convert

TOLERANCE = 1e-4
BATCH_CHARS = 2_000_000
TIMED_EVERY = 6  # batches
TRAINING_ROWS = 3000
TRAINING_WORDS = 500  # of each row
# Each thread initialises a tenth of the input matrix.
TRAINING = {"epoch": 5, "lr": 1.0, "thread": 11, "verbose": 0}
# For each model: its number of labels, and its options. The defaults are 100 dimensions and 2 million
# buckets.
KINDS = {
    "word bigrams": (2, {"wordNgrams": 2}),
    "word trigrams, 256 dimensions": (2, {"wordNgrams": 3, "dim": 256}),
    "word bigrams, 16 dimensions": (2, {"wordNgrams": 2, "dim": 16}),
    "word bigrams, 6 labels": (6, {"wordNgrams": 2}),
    "word bigrams, 24 labels": (24, {"wordNgrams": 2}),
    "word bigrams, one-vs-all": (6, {"wordNgrams": 2, "loss": "ova"}),
    "word bigrams, negative sampling": (6, {"wordNgrams": 2, "loss": "ns"}),
    "characters 3–6": (2, {"minn": 3, "maxn": 6}),
    "characters 2–4, 16 dimensions, hierarchical": (24, {"minn": 2, "maxn": 4, "dim": 16, "loss": "hs"}),
    "characters 2–5, 256 dimensions, 200 labels": (200, {"minn": 2, "maxn": 5, "dim": 256, "bucket": 10**6}),
}


def batches_of(texts):
    numbers = np.cumsum([len(text) for text in texts]) // BATCH_CHARS
    return [[texts[k] for k in np.flatnonzero(numbers == number)] for number in np.unique(numbers)]


def trained_models(texts, kinds, folder):
    """Yield each kind's name, its model's file and its commonest label. One file is kept at a time."""
    chosen = np.random.default_rng(0).permutation(len(texts))[:TRAINING_ROWS]
    lines = [" ".join(texts[k].split()[:TRAINING_WORDS]) for k in chosen]
    vectors = TfidfVectorizer(max_features=2000).fit_transform(lines)
    for kind in kinds:
        label_count, options = KINDS[kind]
        clusters = KMeans(min(label_count, len(lines)), random_state=0).fit_predict(vectors)
        labelled = [f"__label__{cluster} {line}\n" for cluster, line in zip(clusters, lines, strict=True)]
        (folder / "train.txt").write_text("".join(labelled), "utf-8")
        model = fasttext.train_supervised(str(folder / "train.txt"), **TRAINING | options)
        model.save_model(str(folder / "model.bin"))
        label = model.labels[0]
        del model
        yield kind, folder / "model.bin", label


def differences_of(scorer, library, texts):
    scores = scorer.score(Documents.of(Batch.of(texts)))[0][0]
    # Without the negative threshold, hierarchical softmax would leave out the unlikely labels.
    predictions = (library.predict(text.replace("\n", " "), k=-1, threshold=-1.0) for text in texts)
    expected = [dict(zip(*prediction, strict=True)).get(scorer.label, 0) for prediction in predictions]
    return abs(scores - expected)


def seconds_of(scorer, library, texts):
    """Time the library at its quickest, which is for the top label alone, and then dsir."""
    documents = Documents.of(Batch.of(texts))
    lines = [text.replace("\n", " ") for text in texts]
    start = time.process_time()
    for line in lines:
        library.predict(line)
    middle = time.process_time()
    scorer.score(documents)
    return middle - start, time.process_time() - middle


def compare(path, label, batches, rounds):
    """Return a model's figures, as a row of the table."""
    scorer = convert(path, label)
    library = fasttext.load_model(str(path))
    differences = np.concatenate([differences_of(scorer, library, texts) for texts in batches])
    timed = batches[::TIMED_EVERY]
    megabytes = sum(len(text.encode()) for texts in timed for text in texts) / 1e6
    seconds = np.array([[seconds_of(scorer, library, texts) for texts in timed] for _ in range(rounds)])
    seconds = seconds.sum(axis=1)
    stored_bytes = sum(getattr(value, "nbytes", 0) for value in scorer.stored().values())
    return [
        f"{rounded(path.stat().st_size / 1e6)} → {rounded(stored_bytes / 1e6)}",
        rounded(statistics.median(megabytes / seconds[:, 0])),
        rounded(statistics.median(megabytes / seconds[:, 1])),
        with_range(seconds[:, 0] / seconds[:, 1]),
        f"{max(differences):.1e}",
        sum(difference > TOLERANCE for difference in differences),
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", nargs=2, action="append", metavar=("FILE", "LABEL"))
    parser.add_argument("--kind", action="append", choices=KINDS, help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = [json.loads(line)["text"] for line in lines_of(pool_in(arguments.corpus), MOST_LOADED)]
    batches = batches_of(texts)
    with tempfile.TemporaryDirectory() as folder:
        models = trained_models(texts, arguments.kind or KINDS, Path(folder))
        if arguments.model:
            models = [(f"{Path(file).name}, {label}", Path(file), label) for file, label in arguments.model]
        print_table(
            f"{len(texts):,} rows. Medians of {arguments.rounds} rounds, with the range of the ratio.",
            ["Model", "MB", "Library, MB/s", "dsir, MB/s", "Ratio", "Largest difference", "Rows over 1e-4"],
            ([name, *compare(path, label, batches, arguments.rounds)] for name, path, label in models),
        )


if __name__ == "__main__":
    main()
