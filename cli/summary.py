"""The lines that `select` and `report` both print."""

from typing import TYPE_CHECKING, Any

from dsir.reporting import text

from .terminal import counted, size

if TYPE_CHECKING:
    from dsir.stores.url import AnyPath

_INDENT = " " * 14
_DOMAINS = 4


def inputs(manifest: dict[str, Any]) -> list[str]:
    targets = [
        f"Target        {target['name']}"
        + (f", less {bad:,} bad and skipped" if (bad := target.get("skipped")) else "")
        for target in manifest["targets"]
    ]
    if len(targets) > 1 and manifest["command"] == "select":
        taken = (counted(target["selected"]["documents"], "document") for target in manifest["targets"])
        targets = [f"{line} ({documents})" for line, documents in zip(targets, taken, strict=True)]
    split = " of the training split" if manifest.get("other_splits") else ""
    return [f"Pool          {counted(len(manifest['inputs']['pool']), 'file')}{split}", *targets]


def amounts(counts: dict[str, int]) -> str:
    documents = counted(counts["documents"], "document")
    tokens = counted(counts["tokens"], "token")
    return f"{documents}, {tokens}, {size(counts['bytes'])} of text"


def page(out: "AnyPath") -> list[str]:
    return [f"Report        {out / 'report.html'}"] if (out / "report.html").is_file() else []


def left_out(manifest: dict[str, Any]) -> list[str]:
    return [f"Left out      {counts}"] if (counts := text.left_out(manifest)) else []


def findings(manifest: dict[str, Any], report: dict[str, Any]) -> list[str]:
    """Return the lines on what was dropped, the domains, duplicates, and the KL reduction."""
    lines = left_out(manifest)
    if report["kl_reduction"] is None:
        return lines
    if domains := [domain for domain in report.get("domains", ()) if domain["selected"] >= 0.005]:
        shares = (
            f"{d['name'] or '(none)'} {d['selected']:.0%} (was {d['pool']:.0%})" for d in domains[:_DOMAINS]
        )
        lines.append(f"Domains       {' '.join(', '.join(shares).split())}")
    if report["duplicates"]["share"] >= 0.001:
        lines.append(
            f"Duplicates    {report['duplicates']['share']:.1%} of the selected rows; --dedupe drops them"
        )
    if equal := report["equal_to_target"]:
        lines.append(f"Target rows   {equal:,} in the selection; --exclude drops them")
    judged_on = text.JUDGED_ON[report["judged_on"]]
    lines.append(f"KL reduction  {_figure(report)}, {judged_on}")
    paper = f"; the paper's figure is {report['paper']:.3f}"
    lines.append(f"{_INDENT}random {report['kl_random']:.3f}, selected {report['kl_selected']:.3f}{paper}")
    for part in (report["targets"] if len(report["targets"]) > 1 else []) + report["parts"]:
        note = ", in-sample" if part["in_sample"] else ""
        lines.append(f"{_INDENT}{_figure(part)} for {part['name']}{note}")
    verdict = report["verdict"]
    return lines if verdict == "closer" else [*lines, _INDENT + text.VERDICTS[verdict]]


def _figure(figures: dict[str, Any]) -> str:
    interval = " ({:.3f} to {:.3f})".format(*figures["interval"])
    return f"{figures['kl_reduction']:.3f} nats{interval}"
