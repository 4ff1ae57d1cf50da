"""Text for people: the wording that the terminal and the page share, and users' text made safe to show."""

import re
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

_EXCERPT_CHARS = 400
_CUTOFF_DIGITS = 7
# Controls but for tab and newline, line separators, what overrides the direction of text, and surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

OWN_TOKENS = "dsir"  # the `token_unit` of counts that are of words and punctuation marks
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
    "undecided": "undecided against {}, where chance is too large (raise --repeats, or add text)",
}
MEASURES = {"target": "target", "mean": "mean", "worst": "worst domain"}


def printable(text: str) -> str:
    """Spell out control characters, so that text cannot command a terminal or turn a page's lines around."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, max_chars: int = _EXCERPT_CHARS) -> str:
    """Shorten a text to `max_chars` characters, with an ellipsis if anything was cut."""
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 file" and "2 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tokens_name(token_unit: str) -> str:
    """Return what to call the tokens of a count: dsir's own, or those of the tokenizer `token_unit`."""
    return "dsir tokens" if token_unit == OWN_TOKENS else f"tokens of {token_unit}"


def budget_unit_name(manifest: dict[str, Any]) -> str:
    """Return what to call the unit of a selection's budget."""
    unit: str = manifest["budget"]["unit"]
    if unit == "tokenizer":
        return tokens_name(manifest["tokenizer"]["name"])
    return tokens_name(OWN_TOKENS) if unit == "tokens" else unit


def percent(share: float) -> str:
    """Return a share as a percentage with one decimal, or with more where that would show none or all."""
    if 0 < share < 0.001:
        return f"{100 * share:.2g}%"
    return "over 99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def figure(score: float) -> str:
    """Return a score with two decimals, or with four significant digits if it is small or huge."""
    return f"{score:.2f}" if 10 <= abs(score) < 1e15 else f"{score:#.4g}"


def rounded_down(cutoff: float) -> str:
    """Return a cut-off as it is shown for --min-score: short, and never above a row that it took."""
    exact = Decimal(repr(cutoff))
    digits = max(_CUTOFF_DIGITS, exact.adjusted() + 1)
    if 0 < cutoff < 1:  # near 1, probabilities differ only after their nines
        digits -= (1 - exact).adjusted() + 1
    return repr(float(Context(digits, ROUND_FLOOR).plus(exact)))


def share_of_pool(fraction: float) -> str:
    """Return a budget of a sweep, which is all of the pool or one part in a power of two."""
    return "all" if fraction == 1 else f"1/{1 / fraction:,.0f}"


def cutoff_of(min_score: float | list[float] | None) -> str:
    """Return a budget's cut-off, or one for each target, as it is typed. Under --per there is none."""
    if min_score is None:
        return ""
    return ",".join(map(rounded_down, min_score if isinstance(min_score, list) else [min_score]))


def recommendation(budget: dict[str, Any], token_unit: str) -> str:
    """Say which budget a sweep recommends."""
    amount = (
        f"{budget['tokens']:,} {tokens_name(token_unit)}, which the run reads {budget['epochs']:,.2f} times"
    )
    return f"Keep {share_of_pool(budget['fraction'])} of the pool: {amount}."


def target_shares(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """List each target's `name`, the share of the budget that it `asked` for, and the share that it `got`.

    Both shares are in the budget's unit. Each entry also has its selected `documents`, `tokens` and `bytes`.
    """
    unit = manifest["budget"]["unit"]
    total = sum(target["share"] for target in manifest["targets"])
    return [
        {
            "name": target["name"],
            "asked": target["share"] / total,
            "got": target["selected"][unit] / manifest[unit]["selected"],
            **target["selected"],
        }
        for target in manifest["targets"]
    ]


def pool_size(unit: str, manifest: dict[str, Any]) -> int | None:
    """Return the size of the pool without the rows that fail --where, if all of it was read."""
    size: int | None = manifest[unit].get("read")
    if size and unit == "documents":
        size -= manifest.get("filtered", {}).get("where", 0)
    return size


def has_repeats(manifest: dict[str, Any]) -> bool:
    """Return whether a manifest is that of a blend that has some rows more than once."""
    is_blend = manifest.get("command") == "blend"
    return is_blend and any(domain["epochs"] > 1 for domain in manifest["domains"].values())


def is_whole(side: str, report: dict[str, Any], manifest: dict[str, Any]) -> bool:
    """Return whether the report's sample of the `pool` or of the `selected` is known to be all of it."""
    documents = pool_size("documents", manifest) if side == "pool" else manifest["documents"].get("selected")
    return bool(report["sample_documents"][side] == documents)


def reason(name: str, manifest: dict[str, Any]) -> str:
    """Describe the rows that have a drop reason, given the reason's stored name."""
    return {
        "where": "failing --where",
        "no_score": "without a score",
        "min_tokens": f"under {manifest['settings'].get('min_tokens', 0):,} dsir tokens",
        "excluded": "matching --exclude",
        "contaminated": "containing a target's or held-out example",
        "quality_filter": "failing --quality-filter",
        "duplicate": "copies of a better row",
    }.get(name, name)


def left_out(manifest: dict[str, Any]) -> str:
    """Describe what a manifest counts as left out: documents by drop reason, damaged files and splits."""
    counts = {reason(name, manifest): count for name, count in manifest.get("filtered", {}).items()}
    counts["bad and skipped"] = manifest["documents"]["skipped"]
    parts = [f"{count:,} {why}" for why, count in counts.items() if count]
    if damaged := len({entry["path"] for entry in manifest.get("damaged", ())}):
        parts.append(f"what could not be read of {damaged:,} damaged file{'s' if damaged > 1 else ''}")
    for split, files in manifest.get("other_splits", {}).items():
        parts.append(f"the {split} split ({files:,} file{'s' if files > 1 else ''})")
    return ", ".join(parts)
