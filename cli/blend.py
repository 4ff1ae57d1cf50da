from typing import Any

import click

import dsir

from . import options, summary
from .terminal import run, show, table


@click.command(short_help="Write a mixture of domains as shuffled shards.")
@click.argument("pool", nargs=-1)
@options.once("--weights", metavar="WEIGHTS", required=True, help="A weights.json, or JSON shares by name.")
@click.option("--tokens", metavar="N", required=True, help="How much to write, such as 2.5B.")
@click.option("--out", metavar="DIR", required=True, help="The folder to write.")
@click.option("--by-domain", is_flag=True, help="Write a folder for each domain instead of mixing them.")
@options.split
@click.option("--seed", type=int, metavar="N", help="Another seed gives other rows and order.  [default: 0]")
@options.storing
@options.running
def blend(as_json: bool, **given: Any) -> None:
    """Write a mixture of the pool's domains as shuffled shards, repeating rows where it must.

    Unless flags say otherwise, text and domains are found as they were for WEIGHTS.
    """
    result = run(dsir.blend, given)
    manifest = result.manifest
    rows = [["Domain", "Weight", "Share", "Epochs", "Documents", ""]]
    for name, its in sorted(manifest["domains"].items(), key=lambda pair: -pair[1]["weight"]):
        figures = (
            f"{its['weight']:.4f}",
            f"{its['share']:.4f}",
            f"{its['epochs']:.2f}",
            f"{its['documents']:,}",
        )
        rows.append([name, *figures, ""])
    counts = {unit: manifest[unit] for unit in ("documents", "tokens", "bytes")}
    amounts = summary.amounts({unit: count["selected"] for unit, count in counts.items()})
    lines = [
        *table(rows),
        "",
        f"Blended       {amounts}",
        *summary.left_out(manifest),
        f"Written to    {result.out / 'data'}",
    ]
    show(as_json, {"out": result.out, **counts, "domains": manifest["domains"]}, lines)
