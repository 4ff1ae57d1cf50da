import os
import sys
from typing import Any

import click

import dsir.trees
from dsir.reporting.text import printable

from . import options
from .help import TopicCommand, topic
from .options import choice, once, option, switch
from .terminal import counted, run, show, table

_on_error = choice(
    "--on-error", ["fail", "skip"], "Stop at a bad sentence, or leave it out with a warning.  [default: fail]"
)
_moved_encoder = once("--encoder", "NAME", "Where the parser's encoder is, if it has moved since training.")


def _size(result: Any) -> str:
    skipped = f"; {result.skipped:,} skipped" if result.skipped else ""
    return f"{counted(result.sentences, 'sentence')}, {counted(result.words, 'word')}{skipped}"


@click.group()
def trees() -> None:
    """Train and run a robust dependency parser.

    Treebanks are CoNLL-U files, plain or compressed; - is standard input.
    """


@trees.command(cls=TopicCommand, example="dsir trees train train.conllu --dev dev.conllu --out parser.npz")
@click.argument("train")
@topic(
    "Data",
    option("--out", "MODEL", "The file to write, such as parser.npz.", required=True),
    once("--dev", "FILE", "A development treebank. The weights that parse it best during training are kept."),
    switch("--multi-root", "Let several words of a sentence have the head 0."),
    _on_error,
)
@topic(
    "Features",
    once(
        "--encoder",
        "NAME",
        "Add bilinear features from the word vectors of this Hugging Face model or folder.",
    ),
    option(
        "--layer",
        "N",
        "The encoder's layer to take vectors from.  [default: two thirds of the way up]",
        type=int,
    ),
    switch("--no-templates", "Score arcs by the encoder's features alone."),
)
@topic(
    "Training",
    click.option(
        "--solver",
        type=click.Choice(["marginal", "stochastic", "game", "likelihood"], case_sensitive=False),
        help="The first three minimise the robust objective. likelihood is the matrix-tree baseline.  "
        "[default: marginal]",
    ),
    option(
        "--l2", "X", "The strength of the L2 penalty on the weights.  [default: 0.2; 0.03 for likelihood]"
    ),
    option("--smoothing", "MU", "For marginal and stochastic: the paper's smoothing term mu.  [default: 0]"),
    option("--steps", "N", "The most steps to take.  [default: 1000; 500 for game]", type=int),
    option(
        "--tolerance",
        "F",
        "For marginal and likelihood: stop when the duality gap is this share of the objective.  "
        "[default: 0.05]",
    ),
    option("--seed", "N", "The seed that orders the sentences.  [default: 0]", type=int),
)
@topic("Printing", options.quiet, options.as_json)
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


@trees.command(cls=TopicCommand, example="dsir trees parse parser.npz sentences.conllu")
@click.argument("model")
@click.argument("input")
@topic("Options", _moved_encoder, _on_error, options.quiet)
def parse(**given: Any) -> None:
    """Write INPUT to standard output, with a tree for each sentence.

    Only HEAD and DEPREL change, and they may be _ in INPUT.
    """

    def write(**given: Any) -> None:
        out = sys.stdout.buffer
        is_terminal = out.isatty()
        given["quiet"] |= is_terminal  # or the bar would run through the sentences
        try:
            for text in dsir.trees.parse(**given):
                out.write((printable(text) if is_terminal else text).encode())
            out.flush()
        except BrokenPipeError:  # as under `head`; click ends quietly
            raise
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())  # or the flush at exit would fail again
            raise dsir.DsirError(f"Standard output could not be written: {error.strerror}.") from error

    run(write, given)


@trees.command("eval", cls=TopicCommand, example="dsir trees eval parser.npz test.conllu")
@click.argument("model")
@click.argument("gold")
@topic("Options", _moved_encoder, _on_error, options.quiet, options.as_json)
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
        [name, *("-" if score is None else f"{score:.2f}" for score in pair), ""]
        for name, pair in scores.items()
    ]
    show(as_json, vars(result), table([[_size(result), "UAS", "LAS", ""], *rows]))
