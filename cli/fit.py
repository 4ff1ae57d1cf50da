from typing import Any

import click

import dsir

from . import options
from .terminal import counted, run, show


@click.command()
@options.pool
@options.target(required=True)
@click.option("--out", metavar="MODEL", required=True, help="The file to write, such as model.npz.")
@options.heldout
@options.budget
@options.fitting
@options.filters
@options.running
def fit(as_json: bool, **given: Any) -> None:
    """Fit a model alone, for `select --model` and `score`.

    It takes select's flags. A match model depends mildly on the budget, which is --fraction 0.1 if none
    is given, and on the filters; a dsir model depends on neither.
    """
    result = run(dsir.fit, given)
    lines = []
    for target in result.targets:
        amount = f"{counted(target['documents'], 'document')}, {counted(target['tokens'], 'token')}"
        lines.append(f"Fitted to   {target['name']} ({amount})")
    show(as_json, vars(result), [*lines, f"Written to  {result.out}"])
