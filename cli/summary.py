"""The lines that `select` and `report` both print."""

import os
from typing import TYPE_CHECKING, Any

from dsir.reporting import text
from dsir.scorers import QUALITY_SCORERS

from .terminal import counted, size

if TYPE_CHECKING:
    from dsir.stores.url import AnyPath

_INDENT = " " * 14
_GROUPS = 4  # domains or hosts in a line


def inputs(manifest: dict[str, Any]) -> list[str]:
    """Return the lines on the pool and the targets, with what was selected for each of several."""
    split = " of the training split" if manifest.get("other_splits") else ""
    lines = [f"Pool          {counted(len(manifest['inputs']['pool']), 'file')}{split}"]
    has_shares = manifest["command"] == "select" and len(manifest["targets"]) > 1
    for k, target in enumerate(manifest["targets"]):
        skipped = f", less {target['skipped']:,} bad and skipped" if target.get("skipped") else ""
        title = "Signal" if manifest["settings"].get("method") in QUALITY_SCORERS else "Target"
        lines.append(f"{title:<14}{target['name']}{skipped}")
        if has_shares:
            share = text.target_shares(manifest)[k]
            lines.append(
                f"{_INDENT}selected for it: {counted(share['documents'], 'document')}, "
                f"{share['got']:.0%} of the {text.budget_unit_name(manifest)}"
            )
    return lines


def cutoffs(manifest: dict[str, Any]) -> list[str]:
    """Return the line on the cut-off that a selection reached."""
    if groups := manifest.get("groups"):
        line = f"Cut-off       one for each {manifest['settings']['per']} ({counted(len(groups), 'group')})"
        scores = [group["min_score"] for group in groups if group["min_score"] is not None]
        return [f"{line}, from {text.figure(min(scores))} to {text.figure(max(scores))}" if scores else line]
    scores = [target.get("min_score") for target in manifest["targets"]]
    return [] if None in scores else [f"Cut-off       {','.join(map(text.rounded_down, scores))}"]


def validation(documents: int, out: "AnyPath") -> list[str]:
    """Say where the validation rows of the folder `out` are, if it has any."""
    return [f"Validation    {counted(documents, 'document')}, in {out / 'validation'}"] if documents else []


def tokens_name(token_unit: str) -> str:
    """Return what to call the tokens of a count. A tokenizer below the current folder gets its short path."""
    return text.tokens_name(token_unit.removeprefix(os.path.join(os.getcwd(), "")))


def amounts(counts: dict[str, int], token_unit: str = text.OWN_TOKENS) -> str:
    documents = counted(counts["documents"], "document")
    tokens = f"{counts['tokens']:,} {tokens_name(token_unit)}"
    return f"{documents}, {tokens}, {size(counts['bytes'])} of text"


def page(out: "AnyPath") -> list[str]:
    return [f"Report        {out / 'report.html'}"] if (out / "report.html").is_file() else []


def left_out(manifest: dict[str, Any]) -> list[str]:
    return [f"Left out      {counts}"] if (counts := text.left_out(manifest)) else []


def findings(manifest: dict[str, Any], report: dict[str, Any]) -> list[str]:
    """Return the lines on what was dropped, the domains and hosts, what remains, and the main figures."""
    lines = left_out(manifest)
    if report["kl_reduction"] is None and "lengths" not in report:
        return lines
    is_exact = all(text.is_whole(side, report, manifest) for side in ("selected", "pool"))
    lines += _shares("Domains", report.get("domains", []), "(none)", is_exact)
    hosts = [host for host in report.get("hosts", ()) if host["name"] and not host.get("other")]
    lines += _shares("Hosts", hosts, "", is_exact)
    # A stored report may have no `leaks`.
    if leaks := report.get("leaks", {}).get("remaining"):
        lines.append(f"Leaks         {counted(leaks, 'selected document')} with an example")
    if share := report["duplicates"]["share"]:
        lines.append(f"Duplicates    {text.percent(share)} of the selected documents")
    if report["kl_reduction"] is None:  # it does not judge a quality signal
        return lines + _validation(report["validation"])
    judged_on = text.JUDGED_ON[report["judged_on"]]
    lines.append(f"KL reduction  {_figure(report)}, {judged_on}")
    paper = f"; the paper's figure is {report['paper']:.3f}"
    lines.append(f"{_INDENT}random {report['kl_random']:.3f}, selected {report['kl_selected']:.3f}{paper}")
    for part in (report["targets"] if len(report["targets"]) > 1 else []) + report["parts"]:
        note = ", in-sample" if part["in_sample"] else ""
        lines.append(f"{_INDENT}{_figure(part)} for {part['name']}{note}")
    verdict = report["verdict"]
    return lines if verdict == "closer" else [*lines, _INDENT + text.VERDICTS[verdict]]


def agreement(validation: dict[str, Any]) -> str:
    """Describe how well a model ranks the labelled texts that it did not see."""
    auc = "" if validation["auc"] is None else f", AUC {validation['auc']:.2f}"
    return f"rank correlation {validation['spearman']:.2f}{auc}, on {counted(validation['held_out'], 'text')}"


def _validation(validation: dict[str, Any] | None) -> list[str]:
    if validation is None:
        return []
    lines = [f"Held out      {agreement(validation)}"]
    cutoff = validation["cutoff"]
    if cutoff and cutoff["texts"]:
        good = "of the wanted class" if validation["kind"] == "classes" else "labelled that high"
        lines.append(
            f"{_INDENT}of the {cutoff['texts']:,} above the cut-off, {cutoff['precision']:.0%} are {good}, "
            f"against {cutoff['base_rate']:.0%} of all"
        )
    return lines


def _shares(title: str, groups: list[dict[str, Any]], unnamed: str, is_exact: bool) -> list[str]:
    """Return a line with the first groups' shares of the tokens, or none if no group has a share to show."""
    shares = [
        f"{group['name'] or unnamed} {_percent(group['selected'])} (was {_percent(group['pool'])})"
        for group in groups[:_GROUPS]
        if group["selected"] >= 0.005
    ]
    if not shares:
        return []
    listed = " ".join(", ".join(shares).split())
    return [f"{title:<14}by dsir tokens{'' if is_exact else ', in samples'}: {listed}"]


def _percent(share: float) -> str:
    return f"{share:.0%}" if 0.01 <= share <= 0.99 or share in (0, 1) else text.percent(share)


def _figure(figures: dict[str, Any]) -> str:
    interval = " ({:.3f} to {:.3f})".format(*figures["interval"])
    return f"{figures['kl_reduction']:.3f} nats{interval}"
