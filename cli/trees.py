import os
import sys
from typing import Any

import click

import dsir.trees
from dsir.reporting.text import plain

from . import options
from .terminal import counted, run, show, table

_reading = options.together(
    click.option(
        "--on-error",
        type=click.Choice(["fail", "skip"]),
        help="Stop at a bad sentence, or leave it out with a warning.  [default: fail]",
    ),
    click.option("--quiet", is_flag=True, help="Show no progress."),
)
_moved = options.once("--encoder", metavar="NAME", help="Where the parser's encoder is, if it has moved.")


def _size(result: Any) -> str:
    skipped = f"; {result.skipped:,} skipped" if result.skipped else ""
    return f"{counted(result.sentences, 'sentence')}, {counted(result.words, 'word')}{skipped}"


@click.group()
def trees() -> None:
    """Train and run a robust dependency parser.

    Treebanks are CoNLL-U files, plain or compressed; - is standard input.
    """


@trees.command()
@click.argument("train")
@click.option("--out", metavar="MODEL", required=True, help="The file to write, such as parser.npz.")
@click.option(
    "--solver",
    type=click.Choice(["marginal", "stochastic", "game", "likelihood"], case_sensitive=False),
    help="Three for the robust objective, and the matrix-tree baseline.  [default: marginal]",
)
@options.once("--dev", metavar="FILE", help="Keep the weights, of those along the way, that parse this best.")
@options.once(
    "--encoder", metavar="NAME", help="Add bilinear features over this Hugging Face model or folder."
)
@click.option(
    "--layer", type=int, metavar="N", help="The encoder's layer.  [default: two thirds of the way up]"
)
@click.option("--no-templates", is_flag=True, help="Score arcs by the encoder's features alone.")
@click.option("--multi-root", is_flag=True, help="Let several words of a sentence have the head 0.")
@click.option("--l2", metavar="X", help="The penalty on the weights.  [default: 0.2; 0.03 for likelihood]")
@click.option("--smoothing", metavar="MU", help="The paper's mu, for marginal and stochastic.  [default: 0]")
@click.option("--steps", type=int, metavar="N", help="The most steps.  [default: 1000; 500 for game]")
@click.option(
    "--tolerance",
    metavar="F",
    help="Stop marginal and likelihood at a duality gap of this part of the objective.  [default: 0.05]",
)
@click.option("--seed", type=int, metavar="N", help="Orders the sentences.  [default: 0]")
@_reading
@options.as_json
def train(as_json: bool, no_templates: bool, multi_root: bool, **given: Any) -> None:
    """Train a parser on the trees of TRAIN."""
    result = run(dsir.trees.train, given | {"templates": not no_templates, "single_root": not multi_root})
    lines = [
        f"Trained on   {_size(result)}",
        f"Solver       {result.solver}, {counted(result.steps, 'step')}",
        f"Objective    {result.objective:.4f}",
    ]
    if result.duality_gap is not None:
        lines.append(f"Duality gap  {result.duality_gap:.4f}")
    if result.dev_uas is not None:
        lines.append(f"Dev UAS      {result.dev_uas:.2f}")
    show(as_json, vars(result), [*lines, f"Written to   {result.out}"])


@trees.command()
@click.argument("model")
@click.argument("input")
@_moved
@_reading
def parse(**given: Any) -> None:
    """Write INPUT to standard output, with a tree for each sentence.

    Only HEAD and DEPREL change, and they may be _ in INPUT.
    """

    def write(**given: Any) -> None:
        out = sys.stdout.buffer
        shown = out.isatty()
        given["quiet"] |= shown  # or the bar would run through the sentences
        try:
            for text in dsir.trees.parse(**given):
                out.write((plain(text) if shown else text).encode())
            out.flush()
        except BrokenPipeError:  # as under `head`; click ends quietly
            raise
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())  # or the flush at exit would fail again
            raise dsir.DsirError(f"Standard output could not be written: {error.strerror}.") from error

    run(write, given)


@trees.command("eval")
@click.argument("model")
@click.argument("gold")
@_moved
@_reading
@options.as_json
def evaluate(as_json: bool, **given: Any) -> None:
    """Score a parser on the trees of GOLD.

    UAS is the percentage of words with the right head, and LAS of those with the right label too.
    """
    result = run(dsir.trees.evaluate, given)
    scores = {
        "All words": (result.uas, result.las),
        "Without punctuation": (result.uas_without_punctuation, result.las_without_punctuation),
    }
    rows = [
        [name, *("-" if its is None else f"{its:.2f}" for its in pair), ""] for name, pair in scores.items()
    ]
    show(as_json, vars(result), table([[_size(result), "UAS", "LAS", ""], *rows]))
