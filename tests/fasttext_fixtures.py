"""Trains the tiny models in stored/fasttext/ on the sample data, and records the library's probabilities.

It needs the `peers` extra. Run `python tests/fasttext_fixtures.py FOLDER`.
"""

import json
import struct
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from helpers import POOL, records_in

AWKWARD_TEXTS = [
    "",
    " \t\n",
    "the\0of\rand\vto\fa\tin\nthe",
    "the\x1cof\x85and\xa0to\u2003a",
    "the __label__0 of __label__none and @@0 to __label_ a",
    "the of </s> and to a",
    "</s>the of</s> <s> a",
    "Größe, размер и 大小 of the 🌌 é",
    "the " + "long" * 40 + " of",
]
# Each thread initialises a tenth of the input matrix, so with fewer the rest would be left as it was found.
COMMON = {"dim": 5, "bucket": 211, "minCount": 400, "epoch": 8, "lr": 0.5, "thread": 11, "verbose": 0}
# For each file: its number of labels, how it is trained, and how it is quantised.
RECIPES = {
    "bigrams.bin": (2, {"wordNgrams": 2}, None),
    "words.bin": (6, {"bucket": 0, "label": "@@"}, None),
    "one-vs-all.bin": (3, {"loss": "ova", "wordNgrams": 3, "minn": 1, "maxn": 3}, None),
    "sampled.bin": (3, {"loss": "ns", "wordNgrams": 2, "lr": 0.2}, None),
    "version-11.bin": (2, {"wordNgrams": 2, "minn": 2, "maxn": 4}, None),
    "pruned.ftz": (6, {"loss": "hs", "minn": 2, "maxn": 4, "bucket": 997}, {"cutoff": 300, "qnorm": True}),
    "many-labels.ftz": (264, {"dim": 3, "wordNgrams": 2, "bucket": 256, "label": "@@"}, {"qout": True}),
}


def library_probabilities(model, texts, label):
    """Without the negative threshold, hierarchical softmax would leave out the unlikely labels."""
    predictions = (model.predict(text.replace("\n", " "), k=-1, threshold=-1.0) for text in texts)
    return [float(dict(zip(*prediction, strict=True)).get(label, 0)) for prediction in predictions]


def train(path, records, label_count, options, quantising):
    import fasttext

    domains = sorted({record["meta"]["domain"] for record in records})
    prefix = options.get("label", "__label__")
    with TemporaryDirectory() as folder, open(f"{folder}/train.txt", "w") as file:
        for k, record in enumerate(records):
            label = domains.index(record["meta"]["domain"]) % label_count
            if label_count > len(domains):
                label = k % label_count
            print(f"{prefix}{label}", *record["text"].split()[:60], file=file, flush=True)
        model = fasttext.train_supervised(file.name, **COMMON | options)
    if quantising:
        model.quantize(**quantising)
    model.save_model(str(path))
    if path.stem == "version-11":
        saved = path.read_bytes()
        path.write_bytes(saved[:4] + struct.pack("<i", 11) + saved[8:])
    return fasttext.load_model(str(path))


def main(folder):
    records = sorted(records_in(POOL), key=lambda record: record["id"][::-1])
    texts = [record["text"][:200] for record in records[::200]] + AWKWARD_TEXTS
    probabilities = {}
    for name, recipe in RECIPES.items():
        model = train(folder / name, records, *recipe)
        labels = [model.labels[0], model.labels[-1]]
        probabilities[name] = {
            label: [round(value, 7) for value in library_probabilities(model, texts, label)]
            for label in labels
        }
    (folder / "probabilities.json").write_text(json.dumps({"texts": texts, "models": probabilities}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
