"""The figures of a comparison's report.json, and its findings in plain words."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from dsir.errors import some_of
from dsir.logs import recorded_warnings
from dsir.reporting.differences import NO_DIFFERENCE, UNDECIDED, Difference
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Floats

FORMAT_VERSION = 1
RANDOM = "random"  # the name of the sample of the pool


def build_report(
    proxy: JsonObject,
    counts: Mapping[str, Mapping[str, int]],
    heldout: Sequence[str],
    curves: Mapping[int, Floats],
    overlap: JsonObject,
) -> JsonObject:
    """Return the contents of report.json.

    `counts` has an entry for each selection, and last for RANDOM. `curves` has the losses for each length of
    run, as selections × seeds × held-out sets × blocks.
    """
    names = list(counts)
    losses = dict(zip(names, curves[max(curves)], strict=True))
    differences = []
    for name, other in combinations(names, 2):
        differences += _difference_rows(name, other, heldout, losses[name] - losses[other])
    points = {
        name: {
            text: [float(runs[k, :, j].mean()) for runs in curves.values()] for j, text in enumerate(heldout)
        }
        for k, name in enumerate(names)
    }
    return {
        "format_version": FORMAT_VERSION,
        "proxy": proxy,
        "bits_per_byte": {
            name: dict(zip(heldout, runs.mean(axis=(0, 2)).tolist(), strict=True))
            for name, runs in losses.items()
        },
        "mean": {name: float(runs.mean()) for name, runs in losses.items()},
        "differences": differences,
        "curves": {"tokens": list(curves), "bits_per_byte": points},
        "selections": counts,
        "overlap": overlap,
        "findings": _findings(losses, heldout),
        "warnings": recorded_warnings(),
    }


def _difference_rows(name: str, other: str, heldout: Sequence[str], gaps: Floats) -> list[JsonObject]:
    """Return a row for each held-out set, and with several one for their mean, whose `heldout` is None."""
    by_text: dict[str | None, Floats] = {text: gaps[:, k] for k, text in enumerate(heldout)}
    if len(heldout) > 1:
        by_text[None] = gaps.mean(axis=1)
    rows = []
    for text, of_text in by_text.items():
        difference = Difference.of(of_text, comparisons=len(by_text))
        row = {"selection": name, "other": other, "heldout": text, "difference": difference.mean}
        rows.append(row | {"interval": difference.interval, "verdict": difference.verdict})
    return rows


def _findings(losses: Mapping[str, Floats], heldout: Sequence[str]) -> list[str]:
    """Return a sentence for each held-out set, and for their mean, on how the lowest loss compares."""
    measures = {
        f"On {text}": {name: runs[:, k] for name, runs in losses.items()} for k, text in enumerate(heldout)
    }
    if len(heldout) > 1:
        measures["On the mean"] = {name: runs.mean(axis=1) for name, runs in losses.items()}
    sentences = []
    for measure, runs in measures.items():
        best, *others = sorted(runs, key=lambda name: runs[name].mean())
        verdicts = {name: Difference.of(runs[best] - runs[name], len(measures)).verdict for name in others}
        sentences.append(f"{measure}, {_standing(best, verdicts)}")
    return sentences


def _standing(best: str, verdicts: Mapping[str, str]) -> str:
    """Say how the selection with the lowest loss stands, given its verdict against each other one."""
    outcomes = set(verdicts.values())
    if outcomes == {NO_DIFFERENCE}:
        return "there is no difference."
    if outcomes == {"better"}:
        return f"{best} is best."
    wording = {
        "better": "better than {}",
        NO_DIFFERENCE: "no different from {}",
        UNDECIDED: "ahead of {}, but the runs vary too much to tell (add text, or raise --repeats)",
    }
    clauses = []
    for outcome, clause in wording.items():
        if names := [name for name in verdicts if verdicts[name] == outcome]:
            clauses.append(clause.format(some_of(names)))
    return f"{best} is {'; '.join(clauses)}."
