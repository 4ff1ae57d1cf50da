from typing import Any

import click

import dsir
from dsir.reporting.text import excerpt

from . import options, summary
from .terminal import counted, run, show, size


@click.command()
@options.pool
@options.target(required=False)
@options.once("--model", metavar="FILE", help="A model from `dsir fit`, instead of --target.")
@click.option("--scores", metavar="DIR", multiple=True, help="What `dsir score` wrote with that model.")
@click.option("--out", metavar="DIR", required=True, help="The folder to write.")
@options.heldout
@options.budget
@options.fitting
@options.filters
@click.option("--seed", type=int, metavar="N", help="Seeds the draw.  [default: 0]")
@click.option("--top-k", is_flag=True, help="Take the highest log-weights instead of sampling.")
@options.storing
@click.option("--shuffle", is_flag=True, help="Write the rows in a random order, across all parts.")
@click.option(
    "--dry-run", is_flag=True, help="Write nothing; show the rows at the margin, and time and sizes."
)
@options.domains
@options.running
def select(as_json: bool, **given: Any) -> None:
    """Select the rows of a pool that are most like a target.

    POOL and each target are files, folders, quoted patterns, URLs such as s3://BUCKET/FOLDER, or
    hf:NAME[:CONFIG[:SPLIT]], of JSON Lines, Parquet, Arrow, JSON, CSV, TSV or text. Give one of the four
    budgets. The same command again resumes an interrupted run.
    """
    result = run(dsir.select, given)
    if result.forecast is not None:
        show(as_json, result.forecast, _forecast(result.forecast))
        return
    manifest, report = result.manifest, result.report
    counts = {key: manifest[key] for key in ("documents", "tokens", "bytes")}
    documents, tokens, text = counts.values()
    lines = [
        *summary.inputs(manifest),
        f"Selected      {documents['selected']:,} of {counted(documents['read'], 'document')}",
        f"              {tokens['selected']:,} of {tokens['read']:,} tokens "
        f"({100 * tokens['selected'] / tokens['read']:.3g}%), {size(text['selected'])} of text",
    ]
    if theirs := manifest.get("tokenizer"):
        lines.append(f"              about {theirs['selected']:,} tokens of {theirs['name']}")
    lines += summary.findings(manifest, report)
    lines.append(f"Written to    {result.out / 'data'}")
    show(as_json, {"out": result.out, **counts, **report}, lines + summary.page(result.out))


def _forecast(forecast: dict[str, Any]) -> list[str]:
    pool = forecast["pool"]
    lines = [
        "Dry run: nothing was written.",
        f"Pool          {'' if pool['exact'] else 'about '}{summary.amounts(pool)}",
    ]
    if forecast["filtered_share"] > 0:
        lines.append(f"Left out      about {forecast['filtered_share']:.1%} of it")
    lines += [
        f"Selected      about {summary.amounts(forecast['selected'])}",
        f"Output size   about {size(forecast['output_bytes'])}",
        f"Work space    about {size(forecast['work_bytes'])}",
        f"Time          about {_duration(forecast['seconds'])} with {counted(forecast['workers'], 'worker')}",
    ]
    for target in forecast["targets"]:
        lines += ["", f"Rows at the margin for {target['name']} (cut-off {target['cutoff']:.2f})"]
        for row in target["margin"]:
            lines.append(f"{row['log_weight']:9.2f}  {excerpt(' '.join(row['text'].split()), 200)}")
    return lines


def _duration(seconds: float) -> str:
    if seconds < 1:
        return "a second"
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
