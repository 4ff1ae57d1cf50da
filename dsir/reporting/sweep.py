"""The figures of a sweep's report.json, and its findings in plain words."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dsir.logs import recorded_warnings
from dsir.reporting.differences import NO_DIFFERENCE, UNDECIDED, Difference
from dsir.reporting.mixture import MANY_EPOCHS
from dsir.reporting.text import share_of_pool
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Floats

FORMAT_VERSION = 1


def build_report(
    summary: JsonObject,
    budgets: Sequence[JsonObject],
    heldout_shares: Mapping[str, float],
    losses: Floats,
    select_command: Callable[[float], str],
) -> JsonObject:
    """Return the contents of report.json.

    `budgets` go from the largest to the smallest, and `losses` are budgets × seeds × held-out sets × blocks.
    """
    overall = np.average(losses, 2, list(heldout_shares.values()))
    best = int(overall.mean(axis=(1, 2)).argmin())
    trials = []
    for k, budget in enumerate(budgets):
        excess = Difference.of(overall[k] - overall[best])
        by_text = dict(zip(heldout_shares, losses[k].mean(axis=(0, 2)).tolist(), strict=True))
        figures = {"bits_per_byte": float(overall[k].mean()), "by_heldout": by_text}
        verdict = "best" if k == best else excess.verdict
        trials.append(budget | figures | {"interval": excess.interval, "verdict": verdict})
    recommended = budgets[best] | {"command": select_command(budgets[best]["fraction"])}
    return {
        "format_version": FORMAT_VERSION,
        **summary,
        "recommended": recommended,
        "trials": trials,
        "findings": _findings(trials, best),
        "warnings": recorded_warnings() + _warnings(trials, best),
    }


def _findings(trials: Sequence[JsonObject], best: int) -> list[str]:
    sentences = []
    largest = trials[0]
    if largest["verdict"] == "worse":
        gain = largest["bits_per_byte"] - trials[best]["bits_per_byte"]
        sentences.append(
            f"That gives {gain:.3f} bits per byte less than keeping {share_of_pool(largest['fraction'])}."
        )
    elif best:
        sentences.append(f"That is not shown to beat keeping {share_of_pool(largest['fraction'])}.")
    wording = {
        NO_DIFFERENCE: "There is no difference between it and keeping {}.",
        UNDECIDED: "The runs vary too much to tell it from keeping {}. Raise --repeats.",
    }
    for verdict, sentence in wording.items():
        if fractions := [share_of_pool(row["fraction"]) for row in trials if row["verdict"] == verdict]:
            sentences.append(sentence.format(", ".join(fractions)))
    return sentences


def _warnings(trials: Sequence[JsonObject], best: int) -> list[str]:
    epochs = trials[best]["epochs"]
    if epochs <= 2 * MANY_EPOCHS:
        return []
    return [
        f"The run would read this selection {epochs:,.0f} times, and a large model may overfit sooner than "
        f"the proxy does. Find more text like it{', or keep more' if best else ''}."
    ]
