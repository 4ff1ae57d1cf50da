from typing import Any

import click

import dsir

from . import options
from .terminal import counted, run, show, size


@click.command()
@options.pool
@options.target(required=False)
@options.once("--model", metavar="FILE", help="A model from `dsir fit`, instead of --target.")
@click.option("--out", metavar="DIR", required=True, help="The folder to write.")
@options.budget
@options.fitting
@click.option("--seed", type=int, metavar="N", help="Seeds the draw.  [default: 0]")
@click.option("--top-k", is_flag=True, help="Take the highest log-weights instead of sampling.")
@click.option(
    "--compress", type=click.Choice(["none", "gzip", "zstd"]), help="For the data.  [default: none]"
)
@options.running
def select(as_json: bool, **given: Any) -> None:
    """Select the rows of a pool that are most like a target.

    POOL and each target are JSON Lines (plain, gzip or zstd): files, folders or quoted patterns.
    Give one of the four budgets. The same command again resumes an interrupted run.
    """
    result = run(dsir.select, given)
    manifest, report = result.manifest, result.report
    counts = {key: manifest[key] for key in ("documents", "tokens", "bytes")}
    inputs = [
        f"Pool          {counted(len(manifest['inputs']['pool']), 'file')}",
        *(f"Target        {target['name']}" for target in manifest["targets"]),
    ]
    place = result.out / "data" if manifest["documents"]["selected"] else result.out
    lines = [*inputs, *_amounts(manifest), *_closeness(manifest, report), f"Written to    {place}"]
    show(as_json, {"out": result.out, **counts, **report}, lines)


def _amounts(manifest: dict[str, Any]) -> list[str]:
    documents, tokens, text = manifest["documents"], manifest["tokens"], manifest["bytes"]
    lines = [
        f"Selected      {documents['selected']:,} of {counted(documents['read'], 'document')}",
        f"              {tokens['selected']:,} of {tokens['read']:,} tokens "
        f"({100 * tokens['selected'] / tokens['read']:.3g}%), {size(text['selected'])} of text",
    ]
    reasons = {
        f"under {manifest['settings']['min_tokens']:,} tokens": manifest["filtered"]["min_tokens"],
        "empty": manifest["filtered"]["empty"],
        "bad and skipped": documents["skipped"],
    }
    if left_out := [f"{count:,} {reason}" for reason, count in reasons.items() if count]:
        lines.append(f"Left out      {', '.join(left_out)}")
    return lines


def _closeness(manifest: dict[str, Any], report: dict[str, Any]) -> list[str]:
    if report["kl_reduction"] is None:
        return []
    judged_on = "in-sample" if report["in_sample"] else "on held-out target text"
    lines = [
        f"KL reduction  {report['kl_reduction']:.3f} nats "
        f"(random {report['kl_random']:.3f}, selected {report['kl_selected']:.3f}; {judged_on})"
    ]
    if len(report["targets"]) > 1:
        for target, figures in zip(manifest["targets"], report["targets"], strict=True):
            documents = counted(target["selected"]["documents"], "document")
            lines.append(f"              {figures['kl_reduction']:.3f} for {target['name']} ({documents})")
    if report["kl_reduction"] <= 0:
        lines.append("              This selection is no closer to the target than a random one.")
    return lines
