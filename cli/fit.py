from typing import Any

import click

import dsir

from . import options
from .help import TopicCommand, topic
from .options import option
from .terminal import counted, run, show


@click.command(
    cls=TopicCommand, example="dsir fit crawl/ --target papers.jsonl --fraction 0.1 --out model.npz"
)
@options.pool
@topic("Target", options.target(required=True), options.heldout, options.target_field)
@options.budget
@topic("Output", option("--out", "MODEL", "The file to write, such as model.npz.", required=True))
@topic("Reading the pool", *options.reading)
@topic("Filters", options.min_tokens, *options.filters)
@options.scoring
@options.running
def fit(as_json: bool, **given: Any) -> None:
    """Fit a model, for `select --model` and `score`.

    Give the flags that the selection will have. A match model depends mildly on the budget and on the
    filters. Without a budget, it is fitted for --fraction 0.1. A dsir model depends on neither.
    """
    result = run(dsir.fit, given)
    lines = []
    for target in result.targets:
        amount = f"{counted(target['documents'], 'document')}, {counted(target['tokens'], 'token')}"
        lines.append(f"Fitted to   {target['name']} ({amount})")
    show(as_json, vars(result), [*lines, f"Written to  {result.out}"])
