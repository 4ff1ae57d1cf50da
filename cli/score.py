from typing import Any

import click

import dsir

from . import options, summary
from .terminal import counted, run, show, size


@click.command()
@options.pool
@click.option(
    "--model",
    metavar="FILE",
    multiple=True,
    required=True,
    help="From `dsir fit` or `dsir select`. Several share one pass.",
)
@click.option("--out", metavar="DIR", required=True, help="The folder to write.")
@options.once("--part", metavar="I/N", help="Score one of N parts of the pool; I may count from 0 or from 1.")
@options.chunk
@options.screens
@options.running
def score(as_json: bool, **given: Any) -> None:
    """Write every row's log-weight and length as Parquet.

    `dsir select --model FILE --scores DIR` then selects without scoring. Give both the same filters.
    """
    result = run(dsir.score, given)
    counts = {key: result.manifest[key] for key in ("documents", "tokens", "bytes")}
    documents, tokens, text = (count["read"] for count in counts.values())
    lines = [
        f"Scored        {counted(documents, 'document')}, {tokens:,} tokens, {size(text)} of text",
        *summary.left_out(result.manifest),
        *(
            f"Written to    {result.out / its['scores']}"
            for its in result.manifest.get("models", [{"scores": "scores"}])
        ),
    ]
    show(as_json, {"out": result.out, **counts}, lines)
