"""The figures of a comparison's report.json, and its findings in plain words."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from dsir.errors import some_of
from dsir.logs import recorded_warnings
from dsir.reporting.differences import Difference
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Floats

FORMAT_VERSION = 1
RANDOM = "random"  # the name of the sample of the pool
NO_DIFFERENCE = "no difference"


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
        rows.append(row | {"interval": difference.interval, "verdict": _verdict(difference)})
    return rows


def _verdict(difference: Difference) -> str:
    if not difference.counts:
        return NO_DIFFERENCE
    return "better" if difference.mean < 0 else "worse"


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
        beaten = [name for name in others if Difference.of(runs[best] - runs[name], len(measures)).counts]
        level = [name for name in others if name not in beaten]
        if not beaten:
            sentences.append(f"{measure}, there is no difference.")
        elif not level:
            sentences.append(f"{measure}, {best} is best.")
        else:
            sentences.append(
                f"{measure}, {best} is better than {some_of(beaten)}, "
                f"with no difference from {some_of(level)}."
            )
    return sentences
