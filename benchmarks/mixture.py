"""How good each proxy's mixture is, by a larger transformer that is trained on it.

    make extras
    python benchmarks/mixture.py CORPUS [--mixture NAME ...] [--seeds N] [--store DIR]

CORPUS has the folders raw and heldout, each with one JSON Lines file for each domain. A weight is a share of
the judge's tokens, as it is in a trainer's config. With one seed, every mixture has the same start, and takes
each domain's text in the same order.
"""

import argparse
import hashlib
import json
import statistics
import sys
import tempfile
from functools import cache
from pathlib import Path

import judge
import numpy as np
import torch
from quality import pool_tokenizer, read

import dsir

WIDTH = 96
LAYERS = 4
TOKENS = 4_000_000
MIX_OPTIONS = {
    "ngram": {},
    "ngram, half step": {"step_size": 0.005},
    "ngram, natural reference": {"reference": "natural"},
    "ngram, paper": {"paper": True},
    "transformer": {"proxy": "transformer"},
}
MIXTURES = ["natural", "uniform", *MIX_OPTIONS]


def texts(folder):
    return {path.name.split(".")[0]: read(path) for path in sorted(folder.iterdir())}


@cache
def windows(corpus):
    tokenizer = pool_tokenizer(corpus)
    return {name: judge.windows_of(rows, tokenizer).short() for name, rows in texts(corpus / "raw").items()}


def weights_of(mixture, corpus, store):
    if mixture in MIX_OPTIONS:
        out = store / mixture.replace(", ", "-")
        options = MIX_OPTIONS[mixture] | {"keep_found": True}
        return dsir.mix(corpus / "raw", out=out, overwrite=True, quiet=True, **options).weights
    sizes = {name: len(rows) if mixture == "natural" else 1 for name, rows in windows(corpus).items()}
    return {name: size / sum(sizes.values()) for name, size in sizes.items()}


def losses(weights, corpus, seed, store):
    """Each domain's bits per byte. A result is kept in `store`, under a digest of what it depends on."""
    counts = {name: round(weights[name] * TOKENS / judge.CONTEXT) for name in windows(corpus)}
    source = Path(judge.__file__).read_text("utf-8")
    ingredients = json.dumps([str(corpus.resolve()), source, WIDTH, LAYERS, counts, seed])
    entry = store / hashlib.sha256(ingredients.encode()).hexdigest()
    if not entry.exists():
        random = np.random.default_rng(seed)
        taken = [
            rows[np.resize(random.permutation(len(rows)), counts[name])]
            for name, rows in windows(corpus).items()
        ]
        model = judge.trained(torch.cat(taken).long(), seed, WIDTH, LAYERS)
        tokenizer = pool_tokenizer(corpus)
        bits = {name: judge.loss(model, rows, tokenizer) for name, rows in texts(corpus / "heldout").items()}
        entry.write_text(json.dumps(bits))
    return json.loads(entry.read_text())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--mixture", action="append", choices=MIXTURES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--store", type=Path, help="keep mixtures and losses here, to reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dsir-mixture-") as scratch:
        store = options.store or Path(scratch)
        store.mkdir(parents=True, exist_ok=True)
        print("| Mixture | Mean | Worst domain | Each seed's mean | Largest weights |\n|---|--:|--:|---|---|")
        for mixture in options.mixture or MIXTURES:
            weights = weights_of(mixture, options.corpus, store)
            runs = [losses(weights, options.corpus, seed, store) for seed in range(options.seeds)]
            by_domain = {name: statistics.mean(run[name] for run in runs) for name in runs[0]}
            print(mixture, json.dumps({"weights": weights, "bits_per_byte": by_domain}), file=sys.stderr)
            means = ", ".join(f"{statistics.mean(run.values()):.3f}" for run in runs)
            top = ", ".join(
                f"{n} {weights[n]:.2f}" for n in sorted(weights, key=weights.get, reverse=True)[:2]
            )
            row = (
                f"{statistics.mean(by_domain.values()):.3f} | {max(by_domain.values()):.3f} | {means} | {top}"
            )
            print(f"| {mixture} | {row} |", flush=True)


if __name__ == "__main__":
    main()
