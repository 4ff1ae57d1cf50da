from typing import Any

import click

import dsir

from . import options, summary
from .terminal import counted, run, show


@click.command(short_help="Measure how close any selection is to a target.")
@click.argument("selected", nargs=-1, required=True)
@click.option(
    "--pool", metavar="POOL", multiple=True, required=True, help="What it was selected from. Quote a pattern."
)
@options.target(required=True)
@click.option("--out", metavar="DIR", required=True, help="The folder to write.")
@click.option(
    "--selected-field",
    metavar="FIELD",
    multiple=True,
    help="The text field of SELECTED.  [default: as --text-field]",
)
@options.heldout
@options.features
@options.domains
@options.running
def report(as_json: bool, **given: Any) -> None:
    """Measure any selection against a target, and against random rows of its pool.

    SELECTED may be from dsir or from another tool, in any format that a pool may have.
    """
    result = run(dsir.report, given)
    manifest = result.manifest
    counts = {key: manifest[key] for key in ("documents", "tokens", "bytes")}
    files = counted(len(manifest["inputs"]["selected"]), "file")
    amounts = summary.amounts({unit: count["selected"] for unit, count in counts.items()})
    lines = [*summary.inputs(manifest), f"Selected      {files}: {amounts}"]
    lines += summary.findings(manifest, result.report) + summary.page(result.out)
    show(as_json, {"out": result.out, **counts, **result.report}, lines)
