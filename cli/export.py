from typing import Any

import click

import dsir

from . import options
from .terminal import run, show


@click.command()
@click.argument("weights")
@click.option(
    "--to",
    type=click.Choice(["megatron", "neox", "levanter", "mosaic", "nanotron", "hf", "doremi"]),
    required=True,
    help="The trainer.",
)
@click.option(
    "--path",
    metavar="NAME=PATH",
    multiple=True,
    help="Where the trainer finds a domain; repeat it for several.",
)
@click.option(
    "--unit",
    type=click.Choice(["tokens", "documents"]),
    help="What the trainer draws: packed tokens, or documents.  [default: tokens; documents for hf]",
)
@click.option(
    "--sequence-length",
    type=int,
    metavar="N",
    help="For mosaic with --unit documents: the max_seq_len that cuts each document.  [default: 2048]",
)
@click.option(
    "--split",
    metavar="NAME",
    help="For mosaic: each path's subfolder with the shards, or . for none.  [default: as found, or train]",
)
@click.option("--quiet", is_flag=True, help="Show no notes.")
@options.as_json
def export(as_json: bool, **given: Any) -> None:
    """Print weights as a piece of a trainer's config.

    WEIGHTS is the weights.json of `dsir mix`, or a JSON object of shares by name.
    """
    config = run(dsir.export, given)
    show(as_json, {"to": given["to"], "config": config}, config.splitlines())
