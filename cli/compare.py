from typing import Any

import click

import dsir
from dsir.reporting import text
from dsir.reporting.page import shared_folder

from . import options, summary
from .help import TopicCommand, topic
from .options import option
from .terminal import counted, run, show, table


@click.command(
    cls=TopicCommand,
    short_help="Tell which selection trains the better model.",
    example="dsir compare selected/ other/ --pool crawl/ --heldout quiz.jsonl --out comparison",
)
@click.argument("selections", nargs=-1, required=True, metavar="SELECTION...")
@topic(
    "What to compare with",
    option(
        "--pool",
        "POOL",
        "The selections' pool. A random sample of it is compared too. Quote a pattern.",
        multiple=True,
        required=True,
    ),
    option(
        "--heldout",
        "PATH",
        "Text to score the models on. Repeat it for several sets. Its text is not trained on.",
        multiple=True,
        required=True,
    ),
)
@topic("Output", options.out_folder)
@options.proxy(repeats="5; 3 for transformer", tokenizer_help="Train with this tokenizer.json or Hub model.")
@topic(
    "Reading",
    *options.reading,
    option(
        "--selected-field",
        "FIELD",
        "The field that holds the text in each SELECTION.  [default: --text-field]",
        multiple=True,
    ),
    option(
        "--heldout-field",
        "FIELD",
        "The field that holds the text in --heldout. Repeat it to join several.  [default: --text-field]",
        multiple=True,
    ),
)
@options.running
def compare(as_json: bool, **given: Any) -> None:
    """Train the same small model on each selection and on a random sample, and compare their held-out loss.

    Each SELECTION is one file, folder or quoted pattern, from dsir or from another tool, in any format that a
    pool may have.
    """
    result = run(dsir.compare, given)
    report = result.report
    if not report:  # another process of torchrun prints it
        return
    lines = [*_losses(report), "", *report["findings"], "", *_leaks(report), *_overlap(report)]
    proxy = report["proxy"]
    lines.append(
        f"Trained       {proxy['name']}, on {proxy['tokens']:,} of its own tokens, "
        f"with {proxy['repeats']} seeds"
    )
    lines += summary.left_out(result.manifest) + summary.page(result.out)
    show(as_json, {"out": result.out, **report}, lines)


def _losses(report: dict[str, Any]) -> list[str]:
    """Return a table for each held-out set, with each selection's difference from the random sample."""
    heldout = list(report["bits_per_byte"]["random"])
    folder = shared_folder(heldout)
    rows = []
    for name in heldout:
        rows += [["", "", "", ""], [name.removeprefix(folder), "Bits per byte", "Against random", ""]]
        for row in report["differences"]:
            if row["other"] == "random" and row["heldout"] == name:
                gap = f"{row['difference']:+.3f} ± {row['interval'][1] - row['difference']:.3f}"
                loss = report["bits_per_byte"][row["selection"]][name]
                rows.append([f"  {row['selection']}", f"{loss:.3f}", gap, row["verdict"]])
        rows.append(["  random", f"{report['bits_per_byte']['random'][name]:.3f}", "", ""])
    return table(rows[1:])


def _leaks(report: dict[str, Any]) -> list[str]:
    leaks = [
        f"{counted(counts['leaked_documents'], 'document')} of {name}"
        for name, counts in report["selections"].items()
        if counts["leaked_documents"]
    ]
    return [f"Leaks         not trained on: {', '.join(leaks)}" if leaks else "Leaks         none"]


def _overlap(report: dict[str, Any]) -> list[str]:
    lines: list[str] = []
    for name, others in report["overlap"].items():
        known = [(other, shares["text"]) for other, shares in others.items() if shares["text"] is not None]
        if known:
            other, share = max(known, key=lambda pair: pair[1])
            lines.append(
                f"{'' if lines else 'Overlap':<14}{text.percent(share)} of the text of {name} is in {other}"
            )
    return lines
