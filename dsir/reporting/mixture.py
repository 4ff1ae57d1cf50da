"""The figures of a mixture's report, and what they say in plain words."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from dsir.errors import some_of
from dsir.reporting.text import COMPARISONS, MEASURES
from dsir.simd.jit import Floats

Facts = dict[str, Any]

FORMAT_VERSION = 1
MANY_EPOCHS = 4  # after which more add little (Muennighoff et al. 2023)
_POINTS = 50  # of a path
# A difference in bits per byte counts if it is above this, and above the 95% margin that the seeds give.
_LEAST_DIFFERENCE, _LEAST_OF_ONE_SEED = 0.002, 0.02
_LEAST_MOVE = 0.05  # of a weight, relative to its start
_UNSTEADY = 0.01  # standard error of a weight


def paths(names: Sequence[str], rounds: Sequence[Floats]) -> list[Facts]:
    """For each round, the weights over training: means over the repeats and over stretches of steps."""
    found = []
    for path in (repeats.mean(axis=0) for repeats in rounds):
        stretches = np.array_split(np.arange(len(path)), min(len(path), _POINTS))
        points = np.array([path[steps].mean(axis=0) for steps in stretches])
        weights = dict(zip(names, points.T.round(6).tolist(), strict=True))
        found.append({"steps": [int(steps[-1]) + 1 for steps in stretches], "weights": weights})
    return found


def has_signal(repeats: Floats, start: Floats) -> bool:
    """Whether any weight is further from its start than the seeds can explain."""
    moves = np.abs(repeats.mean(axis=0) - start)
    return bool((moves > np.maximum(_LEAST_MOVE * start, _margin(repeats) if len(repeats) > 1 else 0)).any())


def check(
    names: Sequence[str],
    trained: Sequence[str],
    mixtures: Mapping[str, Floats],
    losses: Mapping[str, Floats],
    target_parts: Floats,
    unlearned: Collection[str] = (),
) -> list[Facts]:
    """One row of the report for each mixture, with its losses and how the found one compares.

    `losses` are repeats × texts: first the `trained` domains, then the targets. The `unlearned` domains are
    left out of the mean and the worst.
    """
    counted = [k for k, name in enumerate(trained) if name not in unlearned]

    def measured(repeats: Floats) -> dict[str, Floats]:
        own, targets = np.split(repeats, [len(trained)], axis=1)
        own = own[:, counted]
        found = {"mean": own.mean(axis=1), "worst": own[:, own.mean(axis=0).argmax()]}
        return found | ({"target": np.average(targets, 1, target_parts)} if targets.size else {})

    ours, rows = measured(losses["found"]), []
    for name, repeats in losses.items():
        theirs, each = measured(repeats), dict(zip(trained, repeats.mean(axis=0).tolist(), strict=False))
        row: Facts = {"name": name, "weights": dict(zip(names, mixtures[name].tolist(), strict=True))}
        row |= {measure: float(values.mean()) for measure, values in theirs.items()}
        worst = max((trained[k] for k in counted), key=each.__getitem__)
        row |= {"worst_domain": worst, "bits_per_byte": each}
        if name != "found":
            judged = ["target"] if "target" in ours else ["mean", "worst"]
            row["found_is"] = {measure: _compare(theirs[measure] - ours[measure]) for measure in judged}
        rows.append(row)
    return rows


def to_write(its_check: Sequence[Facts], allowed: Collection[str]) -> str:
    """The name of the mixture to write, given the rows of `check` and the names that may stand in.

    That is "found", unless an allowed mixture is better by one measure and worse by none. Of several such,
    it is the one with the lowest loss. A mixture that trades the mean for the worst domain stays.
    """
    winners = []
    for row in its_check[1:]:
        outcomes = row["found_is"].values()
        if row["name"] in allowed and "worse" in outcomes and "better" not in outcomes:
            winners.append(row)
    if not winners:
        return "found"
    measure = "target" if "target" in winners[0] else "mean"
    return str(min(winners, key=itemgetter(measure))["name"])


def report(facts: Facts, its_paths: list[Facts], its_check: list[Facts], signal: bool) -> Facts:
    others, rows = its_check[1:], facts["domains"]
    outcomes = {outcome for row in others for outcome in row["found_is"].values()}
    found: Facts = {"format_version": FORMAT_VERSION, **facts, "paths": its_paths, "check": its_check}
    found["verdict"] = (
        "better" if outcomes == {"better"} else "mixed" if "better" in outcomes else "no better"
    )
    found["findings"] = _findings(others) + _alike_findings(facts.get("alike", ()))
    if unlearned := facts.get("unlearned"):
        found["findings"].append(
            f"The mean and the worst domain leave out {some_of(unlearned)}, "
            "where no proxy did better than a count of bytes."
        )
    free = [row for row in rows if row["held"] not in ("pinned", "too small")]
    total = sum(row["weight"] for row in free)
    # More than halfway from an equal share to everything.
    collapsed = [row for row in free if len(free) > 1 and row["weight"] > total * (1 + 1 / len(free)) / 2]
    if _was_replaced(found):
        collapsed = []
    found |= {"signal": signal, "collapsed_onto": collapsed[0]["name"] if collapsed else None}
    return found | {"warnings": _warnings(found)}


def _margin(repeats: Floats) -> Floats:
    from scipy.stats import sem, t

    margin: Floats = t.ppf(0.975, len(repeats) - 1) * sem(repeats)
    return margin


def _compare(gains: Floats) -> str:
    """Runs with the same seed are paired."""
    least = max(_LEAST_DIFFERENCE, float(_margin(gains))) if len(gains) > 1 else _LEAST_OF_ONE_SEED
    if abs(gains.mean()) > least:
        return "better" if gains.mean() > 0 else "worse"
    return "undecided" if abs(gains.mean()) > _LEAST_OF_ONE_SEED else "no better"


def _findings(others: Sequence[Facts]) -> list[str]:
    sentences = []
    for measure in others[0]["found_is"]:
        clauses = [
            clause.format(_listing(names))
            for outcome, clause in COMPARISONS.items()
            if (names := [row["name"] for row in others if row["found_is"][measure] == outcome])
        ]
        sentences.append(f"On the {MEASURES[measure]}, they are {'; '.join(clauses)}.")
    return sentences


def _alike_findings(groups: Sequence[Sequence[str]]) -> list[str]:
    if not groups:
        return []
    if len(groups) == 1:
        return [f"These domains are alike, and were weighed as one: {some_of(groups[0])}."]
    return [
        f"{sum(map(len, groups)):,} domains fall into {len(groups):,} groups that are alike within, "
        "and each group was weighed as one. report.json lists them."
    ]


def _was_replaced(found: Facts) -> bool:
    return bool(found.get("written", "found") != "found")


def _listing(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _warnings(found: Facts) -> list[str]:
    rows, warnings = found["domains"], []
    if _was_replaced(found):
        warnings.append(
            f"The check showed the weights that were found to be worse than the {found['written']} mixture, "
            "so that mixture was written instead. Add --keep-found to write them all the same."
        )
    if not found["signal"]:
        warnings.append(
            "There was no signal: no weight moved from its start by more than chance. "
            "Try another --method or --proxy, or choose a mixture on other grounds."
        )
    if (name := found["collapsed_onto"]) is not None:
        weight = next(row["weight"] for row in rows if row["name"] == name)
        warnings.append(
            f"The weights collapsed onto one domain: {name} has {weight:.0%}. Look at its text, and hold it "
            "with --pin or --max-epochs unless that is what you want."
        )
    if tiny := [f"{row['name']} {row['weight']:.2%}" for row in rows if row["held"] == "too small"]:
        warnings.append(
            "Too little distinct text to learn a weight from, and given a share by the size of that text: "
            f"{some_of(tiny)}. Add text, or set a share with --pin."
        )
    if unsteady := [
        r["name"] for r in rows if np.std(r["repeats"]) > _UNSTEADY * max(len(r["repeats"]) - 1, 1) ** 0.5
    ]:
        warnings.append(
            f"The seeds disagree on {some_of(unsteady)}. Raise --repeats to average more of them."
        )
    heavy = sorted(
        (r for r in rows if r["epochs"] > MANY_EPOCHS and not found["max_epochs"]), key=lambda r: -r["epochs"]
    )
    if heavy:
        run = "your run" if found["train_tokens"] else "a run as long as the pool"
        flags = "--max-epochs" if found["train_tokens"] else "--train-tokens and --max-epochs"
        times = some_of([f"{row['name']} {row['epochs']:,.1f} times" for row in heavy])
        warnings.append(f"Heavy repetition: {run} would see {times}. Cap that with {flags}.")
    return warnings
