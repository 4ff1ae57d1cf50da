from typing import Any

import click

import dsir
from dsir.reporting.text import OWN_TOKENS

from . import options, summary
from .help import TopicCommand, topic
from .options import option
from .terminal import counted, run, show


@click.command(
    cls=TopicCommand,
    short_help="Measure how close any selection is to a target.",
    example="dsir report selected/data --pool crawl/ --target papers.jsonl --out report",
)
@click.argument("selected", nargs=-1, required=True)
@topic(
    "What to compare with",
    option(
        "--pool",
        "POOL",
        "The pool that SELECTED was taken from. Quote a pattern.",
        multiple=True,
        required=True,
    ),
    options.target(required=True),
    options.heldout,
    option("--exclude", "PATH", "More examples. Rows that hold one count as leaks.", multiple=True),
    options.features,
)
@topic("Output", options.out_folder)
@topic(
    "Reading",
    *options.reading,
    option(
        "--selected-field",
        "FIELD",
        "The field that holds the text in SELECTED.  [default: --text-field]",
        multiple=True,
    ),
    options.target_field,
    options.exclude_field,
    options.report_domains,
)
@options.running
def report(as_json: bool, **given: Any) -> None:
    """Measure how much closer to a target a selection is than random rows of its pool.

    SELECTED may be from dsir or from another tool, in any format that a pool may have.
    """
    result = run(dsir.report, given)
    manifest = result.manifest
    counts = {key: manifest[key] for key in ("documents", "tokens", "bytes")}
    files = counted(len(manifest["inputs"]["selected"]), "file")
    amounts = summary.amounts({unit: count["selected"] for unit, count in counts.items()})
    lines = [*summary.inputs(manifest), f"Selected      {files}: {amounts}"]
    lines += summary.findings(manifest, result.report) + summary.page(result.out)
    show(as_json, {"out": result.out, **counts, "token_unit": OWN_TOKENS, **result.report}, lines)
