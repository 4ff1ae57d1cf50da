"""Sentences that the terminal and the page share."""

from typing import Any

VERDICTS = {
    "closer": "This selection is closer to the target than a random one.",
    "no better": "This selection is no better than random: chance alone could explain the difference.",
    "further": "This selection is no better than random: it is further from the target.",
}
JUDGED_ON = {"heldout": "on --heldout", "tenth": "on a held-out tenth of the target", "target": "in-sample"}
MIXTURE_VERDICTS = {
    "better": "These weights beat every other mixture that was checked.",
    "mixed": "These weights win some of the comparisons with other mixtures, but not all.",
    "no better": "These weights are not shown to beat any other mixture that was checked.",
}
COMPARISONS = {
    "better": "better than {}",
    "no better": "no better than {}",
    "worse": "worse than {}",
    "undecided": "undecided against {}, where the seeds disagree (raise --repeats)",
}
MEASURES = {"target": "target", "mean": "mean", "worst": "worst domain"}


def reason(name: str, facts: dict[str, Any]) -> str:
    return {
        "min_tokens": f"under {facts['settings'].get('min_tokens', 0):,} tokens",
        "excluded": "matching --exclude",
        "quality_filter": "failing --quality-filter",
        "duplicate": "copies of a selected row",
    }.get(name, name)


def left_out(facts: dict[str, Any]) -> str:
    """The documents that a manifest counts as dropped, by reason."""
    counts = {reason(name, facts): count for name, count in facts.get("filtered", {}).items()}
    counts["bad and skipped"] = facts["documents"]["skipped"]
    parts = [f"{count:,} {why}" for why, count in counts.items() if count]
    if damaged := len({entry["path"] for entry in facts.get("damaged", ())}):
        parts.append(f"what could not be read of {damaged:,} damaged file{'s' * (damaged > 1)}")
    for split, files in facts.get("other_splits", {}).items():
        parts.append(f"the {split} split ({files:,} file{'s' * (files > 1)})")
    return ", ".join(parts)
