from typing import Any

import click

import dsir

from . import options
from .help import TopicCommand, topic
from .options import choice, once, option, switch
from .terminal import run, show


@click.command(cls=TopicCommand, example="dsir export tokens/ --to megatron")
@click.argument("weights")
@topic(
    "Trainer",
    choice(
        "--to",
        ["megatron", "neox", "nanotron", "olmo", "levanter", "mosaic", "hf", "doremi"],
        "The trainer whose config to print.",
        required=True,
    ),
    once(
        "--tokenized",
        "DIR",
        "The folder of `dsir tokenize` that has the domains' tokens, if WEIGHTS is not in it.",
    ),
    option(
        "--path",
        "NAME=PATH",
        "Where the trainer finds a domain's data. Repeat it for each domain.",
        multiple=True,
    ),
    choice(
        "--unit",
        ["tokens", "documents"],
        "Whether the trainer samples packed tokens or whole documents.  [default: tokens; documents for hf]",
    ),
)
@topic(
    "Mosaic",
    option(
        "--sequence-length",
        "N",
        "With --unit documents, the max_seq_len at which each document is cut.  [default: 2048]",
        type=int,
    ),
    option(
        "--split",
        "NAME",
        "The subfolder of each path that holds the shards, or . for none.  [default: as found, or train]",
    ),
)
@topic("Printing", switch("--quiet", "Show warnings only."), options.as_json)
def export(as_json: bool, **given: Any) -> None:
    """Print weights as a piece of a trainer's config.

    WEIGHTS is the folder or the weights.json of `dsir tokenize` or `dsir mix`, or a JSON object of shares by
    domain.
    """
    config = run(dsir.export, given)
    show(as_json, {"to": given["to"], "config": config}, config.splitlines())
