"""The figures of a mixture's report.json, and its findings and warnings in plain words."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter

import numpy as np

from dsir.errors import some_of
from dsir.reporting.differences import MIN_DIFFERENCE_OF_ONE_SEED, Difference
from dsir.reporting.text import COMPARISONS, MEASURES
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Floats

FORMAT_VERSION = 1
MANY_EPOCHS = 4  # after which more add little (Muennighoff et al. 2023)
_TRAJECTORY_POINTS = 50
_MIN_MOVE = 0.05  # of a weight, relative to its start
_MAX_STANDARD_ERROR = 0.01  # of a weight over the seeds


def build_report(
    summary: JsonObject, trajectories: list[JsonObject], check: list[JsonObject], signal: bool
) -> JsonObject:
    """Join the `summary` of the run, its `trajectory_rows` and its `check_rows`, and say what they show."""
    others = check[1:]
    outcomes = {outcome for row in others for outcome in row["found_is"].values()}
    report: JsonObject = {"format_version": FORMAT_VERSION, **summary, "paths": trajectories, "check": check}
    if "better" not in outcomes:
        report["verdict"] = "no better"
    else:
        report["verdict"] = "better" if len(outcomes) == 1 else "mixed"
    report["findings"] = _comparison_findings(others) + _domain_findings(summary)
    report["signal"] = signal
    report["collapsed_onto"] = _collapsed_onto(summary["domains"]) if summary["written"] == "found" else None
    report["warnings"] = _warnings(report)
    return report


def trajectory_rows(names: Sequence[str], rounds: Sequence[Floats]) -> list[JsonObject]:
    """Return each round's weights over training, averaged over the repeats and over ranges of steps."""
    rows = []
    for by_repeat in rounds:
        trajectory = by_repeat.mean(axis=0)
        ranges = np.array_split(np.arange(len(trajectory)), min(len(trajectory), _TRAJECTORY_POINTS))
        points = np.array([trajectory[steps].mean(axis=0) for steps in ranges])
        weights = dict(zip(names, points.T.round(6).tolist(), strict=True))
        rows.append({"steps": [int(steps[-1]) + 1 for steps in ranges], "weights": weights})
    return rows


def has_signal(by_repeat: Floats, start: Floats) -> bool:
    """Return whether any weight is further from its `start` than the seeds can explain."""
    moves = np.abs(by_repeat.mean(axis=0) - start)
    margin = _margin(by_repeat) if len(by_repeat) > 1 else 0
    return bool((moves > np.maximum(_MIN_MOVE * start, margin)).any())


def check_rows(
    names: Sequence[str],
    trained: Sequence[str],
    mixtures: Mapping[str, Floats],
    losses: Mapping[str, Floats],
    target_shares: Floats,
    unlearned: Collection[str] = (),
) -> list[JsonObject]:
    """Return a row of the report for each mixture, with its losses and how the "found" one compares.

    `losses` are repeats × texts × blocks: first the `trained` domains, then the targets. The `unlearned`
    domains are left out of the mean and the worst.
    """
    counted = [k for k, name in enumerate(trained) if name not in unlearned]

    def measures_of(by_repeat: Floats) -> dict[str, Floats]:
        domains = by_repeat[:, counted]
        targets = by_repeat[:, len(trained) :]
        measures = {"mean": domains.mean(axis=1), "worst": domains[:, domains.mean(axis=(0, 2)).argmax()]}
        return measures | ({"target": np.average(targets, 1, target_shares)} if targets.size else {})

    of_found = measures_of(losses["found"])
    deciding = ["target"] if "target" in of_found else ["mean", "worst"]
    rows = []
    for name, by_repeat in losses.items():
        measures = measures_of(by_repeat)
        by_domain = dict(zip(trained, by_repeat.mean(axis=(0, 2)).tolist(), strict=False))
        row: JsonObject = {"name": name, "weights": dict(zip(names, mixtures[name].tolist(), strict=True))}
        row |= {measure: float(values.mean()) for measure, values in measures.items()}
        row["worst_domain"] = max((trained[k] for k in counted), key=by_domain.__getitem__)
        row["bits_per_byte"] = by_domain
        if name != "found":
            row["found_is"] = {key: _outcome(measures[key] - of_found[key]) for key in deciding}
        rows.append(row)
    return rows


def mixture_to_write(check: Sequence[JsonObject], fallbacks: Collection[str]) -> str:
    """Name the mixture to write, given the `check_rows` and the names of the mixtures that may stand in.

    That is "found", unless a fallback is better by one measure and worse by none. Of several such, it is the
    one with the lowest loss. A mixture that trades the mean for the worst domain stays.
    """
    winners = []
    for row in check[1:]:
        outcomes = row["found_is"].values()
        if row["name"] in fallbacks and "worse" in outcomes and "better" not in outcomes:
            winners.append(row)
    if not winners:
        return "found"
    measure = "target" if "target" in winners[0] else "mean"
    return str(min(winners, key=itemgetter(measure))["name"])


def _margin(by_repeat: Floats) -> Floats:
    """Return half the width of the 95% confidence interval of the mean."""
    from scipy.stats import sem, t

    margin: Floats = t.ppf(0.975, len(by_repeat) - 1) * sem(by_repeat)
    return margin


def _outcome(gains: Floats) -> str:
    """Judge the found mixture by its gains over another one, as seeds × blocks."""
    gain = Difference.of(gains)
    if gain.counts:
        return "better" if gain.mean > 0 else "worse"
    return "undecided" if abs(gain.mean) > MIN_DIFFERENCE_OF_ONE_SEED else "no better"


def _collapsed_onto(domains: Sequence[JsonObject]) -> str | None:
    """Name a domain whose weight is more than halfway from an equal share to everything."""
    free = [row for row in domains if row["held"] not in ("pinned", "too small")]
    if len(free) < 2:
        return None
    halfway = sum(row["weight"] for row in free) * (1 + 1 / len(free)) / 2
    return next((row["name"] for row in free if row["weight"] > halfway), None)


def _comparison_findings(others: Sequence[JsonObject]) -> list[str]:
    sentences = []
    for measure in others[0]["found_is"]:
        clauses = []
        for outcome, clause in COMPARISONS.items():
            if names := [row["name"] for row in others if row["found_is"][measure] == outcome]:
                listed = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
                clauses.append(clause.format(listed))
        sentences.append(f"On the {MEASURES[measure]}, they are {'; '.join(clauses)}.")
    return sentences


def _domain_findings(summary: JsonObject) -> list[str]:
    groups = summary["alike"]
    sentences = []
    if len(groups) == 1:
        sentences.append(f"These domains are alike, and were weighed as one: {some_of(groups[0])}.")
    elif groups:
        sentences.append(
            f"{sum(map(len, groups)):,} domains fall into {len(groups):,} groups that are alike within, "
            "and each group was weighed as one. report.json lists them."
        )
    if left_out := [name for name in summary["leaks"] if name not in summary["kept_leaks"]]:
        sentences.append(f"Text of the target was found in {some_of(left_out)}, and no proxy trained on it.")
    if summary["unlearned"]:
        sentences.append(
            f"The mean and the worst domain leave out {some_of(summary['unlearned'])}, "
            "where no proxy did better than a count of bytes."
        )
    return sentences


def _warnings(report: JsonObject) -> list[str]:
    rows = report["domains"]
    warnings = []
    if report["written"] != "found":
        warnings.append(
            f"The check showed the weights that were found to be worse than the {report['written']} mixture, "
            "so that mixture was written instead. Add --keep-found to write them all the same."
        )
    if report["kept_leaks"]:
        warnings.append(
            f"Nearly all of {some_of(report['kept_leaks'])} is text of the target, so the proxies trained on "
            "their test, and the check overrates them. `dsir blend` drops such rows. Give another target."
        )
    if not report["signal"]:
        warnings.append(
            "There was no signal: no weight moved from its start by more than chance. "
            "Try another --method or --proxy, or choose a mixture on other grounds."
        )
    for row in rows:
        if row["name"] == report["collapsed_onto"]:
            warnings.append(
                f"The weights collapsed onto one domain: {row['name']} has {row['weight']:.0%}. Look at its "
                "text, and hold it with --pin or --max-epochs unless that is what you want."
            )
    if too_small := [f"{row['name']} {row['weight']:.2%}" for row in rows if row["held"] == "too small"]:
        warnings.append(
            "Too little distinct text to learn a weight from, and given a share by the size of that text: "
            f"{some_of(too_small)}. Add text, or set a share with --pin."
        )
    if unsteady := [row["name"] for row in rows if _seeds_disagree(row["repeats"])]:
        warnings.append(
            f"The seeds disagree on {some_of(unsteady)}. Raise --repeats to average more of them."
        )
    repeated = sorted((row for row in rows if row["epochs"] > MANY_EPOCHS), key=lambda row: -row["epochs"])
    if repeated and not report["max_epochs"]:
        times = some_of([f"{row['name']} {row['epochs']:,.1f} times" for row in repeated])
        warnings.append(
            f"Heavy repetition: a run as long as the pool would see {times}. Give your run's --train-tokens."
        )
    return warnings


def _seeds_disagree(weights: Sequence[float]) -> bool:
    return bool(np.std(weights) > _MAX_STANDARD_ERROR * max(len(weights) - 1, 1) ** 0.5)
