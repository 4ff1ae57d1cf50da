"""Training proxies on one text each, and scoring them: the runs of `compare` and of `sweep`."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dsir.proxies.config import ProxyConfig
from dsir.proxies.training import ProxyObjective, TrainNewProxy, Trial, TrialRunner, block_losses
from dsir.proxies.windows import Windows
from dsir.runtime.config import cache_key
from dsir.simd.jit import Floats

ALONE = np.ones(1)  # the mixture of a single text
NGRAM_STEPS = 200  # of such a run by default, which makes a million tokens
MIN_WINDOWS = 8  # of such a run
SHORT_RUN_TOKENS = 20_000  # a shorter one gets a warning
BYTES_PER_TOKEN = 5  # enough for a sample to fill a run, in any language


def losses_by_text(
    runner: TrialRunner,
    texts: Sequence[Windows],
    span: int,
    heldout: Windows,
    config: ProxyConfig,
    label: str,
) -> Floats:
    """Train on each of the single `texts`, once for each repeat. Returns texts × repeats × `block_losses`.

    A run draws from `span` consecutive windows, so that it has as many rows to draw from in a long text as in
    a short one. The repeats' spans are evenly spaced, and overlap only if the text is too short to keep them
    apart.
    """
    trials = [
        Trial((config.seed, 0, repeat), ALONE, runner.spec.steps, text=k)
        for k in range(len(texts))
        for repeat in range(config.repeats)
    ]
    inputs = texts, span, heldout, config.repeats
    losses = runner.map(partial(_losses, *inputs), cache_key(*inputs), trials, label)
    return losses.reshape(len(texts), config.repeats, *losses.shape[1:])


def _losses(
    texts: Sequence[Windows], span: int, heldout: Windows, repeats: int, trial: Trial, train: TrainNewProxy
) -> Floats:
    text = texts[trial.text]
    windows = len(text.tokens)
    proxy, _ = train(ProxyObjective(ALONE), text.part(trial.repeat * windows // repeats, min(span, windows)))
    return block_losses(proxy, heldout)
