import sys
from typing import Any

import click

import dsir
from dsir.scorers import QUALITY_SCORERS

from . import options
from .help import TopicCommand, topic
from .options import option
from .terminal import counted, run, show


@click.command(cls=TopicCommand, example='dsir explain selected/model.npz "The lessee shall pay the rent."')
@click.argument("model")
@click.argument("text", required=False)
@topic(
    "Options",
    option(
        "--top",
        "N",
        "List N raising n-grams and N lowering ones. A model stores 50 of each.  [default: 20]",
        type=int,
    ),
    options.fasttext_label,
    options.as_json,
)
def explain(as_json: bool, **given: Any) -> None:
    """Show the n-grams that raise and lower a score.

    MODEL is a model.npz, or a fastText classifier. Its n-grams are ranked by weight and frequency together.
    With TEXT, or - for standard input, show each n-gram's part of that text's log-weight.
    """
    if given["text"] == "-":
        given["text"] = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    result = run(dsir.explain, given)
    is_quality = result.settings["method"] in QUALITY_SCORERS
    signal, score = ("Signal", "Score") if is_quality else ("Target", "Log-weight")
    sides = ("texts with high labels", "the others") if is_quality else ("the target", "the pool")
    lines = []
    for target in result.targets:
        lines += ["", f"{signal:<12}{target['name']}"]
        if result.settings["method"] == "column":
            lines.append("The score is read from each row, so no n-gram changes it.")
        if "log_weight" in target:
            lines.append(
                f"{score:<12}{target['log_weight']:.3f} for {counted(target['tokens'], 'dsir token')}"
            )
            if target["merit"] < 1 and target["tokens"]:
                kept = "what it scores above a poor text" if is_quality else "a positive score"
                problem = "Penalised " if is_quality else "Repetitive"
                lines.append(f"{problem}  The text keeps {target['merit']:.0%} of {kept}.")
        for title, side in (("Raises the score", "raising"), ("Lowers the score", "lowering")):
            if target[side]:
                lines += ["", title, *(_line(entry, sides) for entry in target[side])]
    show(as_json, vars(result), lines[1:])


def _line(entry: dict[str, Any], sides: tuple[str, str]) -> str:
    note = ""
    if "count" in entry:
        note = f"{entry['count']:,} times" if entry["count"] > 1 else ""
    elif "occurrences" in entry:  # a model without these has the frequencies of buckets, not of n-grams
        note = f"{entry['per_million']:,.0f} per million n-grams in {sides[0]}"
        note += f", {entry['pool_per_million']:,.0f} in {sides[1]}"
    return f"{entry['weight']:+9.3f}  {entry['ngram']:<24}  {note}".rstrip()
