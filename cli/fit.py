from typing import Any

import click

import dsir

from . import options, summary
from .help import TopicCommand, topic
from .options import option
from .terminal import counted, run, show


@click.command(
    cls=TopicCommand, example="dsir fit crawl/ --target papers.jsonl --fraction 0.1 --out model.npz"
)
@options.pool
@topic(
    options.SIGNAL_TOPIC, *options.signals("A fastText classifier (.bin or .ftz), to store as a dsir model.")
)
@options.budget
@topic("Output", option("--out", "MODEL", "The file to write, such as model.npz.", required=True))
@topic("Reading the pool", *options.reading)
@topic("Filters", options.min_tokens, *options.filters)
@options.scoring
@options.running
def fit(as_json: bool, **given: Any) -> None:
    """Fit a model, for `select --model` and `score`.

    Give the flags that the selection will have. A match model depends mildly on the budget and on the
    filters. Without a budget, it is fitted for --fraction 0.1. No other model depends on either.
    """
    result = run(dsir.fit, given)
    lines = []
    for target in result.targets:
        amount = f" ({counted(target['documents'], 'document')}, {counted(target['tokens'], 'dsir token')})"
        lines.append(f"Fitted to   {target['name']}{amount if target['documents'] else ''}")
    if result.validation:
        lines.append(f"Held out    {summary.agreement(result.validation)}")
    show(as_json, vars(result), [*lines, f"Written to  {result.out}"])
