"""The larger transformer, by which `compare`, `sweep` and `mix` are judged. Its runs are kept in a folder."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path

import judge
import numpy as np
import torch
from quality import pool_tokenizer, read
from scipy.stats import t as student

WIDTH = 96
LAYERS = 4
WARM_UP_TOKENS = 200_000  # in a run of any length, since the model learns to copy only after a slow start


def files_by_name(folder):
    return {path.name.split(".")[0]: path for path in sorted(folder.iterdir())}


def write_texts(path, texts):
    """Write a file of JSON Lines, unless it is there. Returns its path."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def margin(runs):
    """Half the 95% interval of a difference between two rows of `runs`, which is contenders × seeds.

    The seeds' variance is pooled over the rows, after taking out what all rows share for a seed.
    """
    runs = np.asarray(runs)
    residuals = runs - runs.mean(axis=0) - runs.mean(axis=1, keepdims=True) + runs.mean()
    freedom = (runs.shape[0] - 1) * (runs.shape[1] - 1)
    return student.ppf(0.975, freedom) * np.sqrt(2 * (residuals**2).sum() / freedom / runs.shape[1])


class LargeJudge:
    """Trains with a tokenizer that is learned from `corpus`. Delete `store` after a change to judge.py."""

    def __init__(self, corpus, store):
        self.tokenizer = pool_tokenizer(corpus)
        self.store = Path(store, "judge")
        self.store.mkdir(parents=True, exist_ok=True)
        self.heldout_texts = cache(read)

    def windows(self, texts):
        return judge.windows_of(texts, self.tokenizer).short()

    def losses(self, sources, tokens, seed, heldout):
        """Return the bits per byte on each of the files `heldout`, by name.

        The model is trained on so many `tokens` of each of the `sources`, which are windows. A source that
        has fewer is repeated. With one seed, every run has the same start and takes a source in one order.
        """
        random = np.random.default_rng(seed)
        taken = [
            windows[np.resize(random.permutation(len(windows)), round(count / judge.CONTEXT))]
            for windows, count in zip(sources, tokens, strict=True)
        ]
        windows = torch.cat(taken)
        run = self.store / f"{hashlib.sha256(windows.cpu().numpy().tobytes()).hexdigest()}-{seed}"
        model = cache(lambda: self._model(windows, seed, run))
        bits = {}
        for name, path in heldout.items():
            entry = run.with_name(f"{run.name}-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}")
            if not entry.exists():
                entry.write_text(repr(judge.loss(model(), self.heldout_texts(path), self.tokenizer)))
            bits[name] = float(entry.read_text())
        return bits

    def _model(self, windows, seed, path):
        if path.exists():
            model = judge.untrained(WIDTH, LAYERS)
            model.load_state_dict(torch.load(path))
            return model
        warm_up = min(WARM_UP_TOKENS / (len(windows) * judge.CONTEXT), 0.4)
        model = judge.trained(windows.long(), seed, WIDTH, LAYERS, warm_up)
        unfinished = path.with_suffix(f".{os.getpid()}")
        torch.save(model.state_dict(), unfinished)
        unfinished.rename(path)
        return model
