from typing import Any

import click

import dsir

from . import options, summary
from .terminal import counted, run, show, size


@click.command()
@options.pool
@options.once("--model", metavar="FILE", required=True, help="A model from `dsir fit` or `dsir select`.")
@click.option("--out", metavar="DIR", required=True, help="The folder to write.")
@options.running
def score(as_json: bool, **given: Any) -> None:
    """Write every row's log-weight and length as Parquet."""
    result = run(dsir.score, given)
    counts = {key: result.manifest[key] for key in ("documents", "tokens", "bytes")}
    documents, tokens, text = (count["read"] for count in counts.values())
    lines = [
        f"Scored        {counted(documents, 'document')}, {tokens:,} tokens, {size(text)} of text",
        *summary.left_out(result.manifest),
        f"Written to    {result.out / 'scores'}",
    ]
    show(as_json, {"out": result.out, **counts}, lines)
