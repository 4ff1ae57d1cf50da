from typing import Any

import click

import dsir
from dsir.reporting import text

from . import options, summary
from .help import TopicCommand, topic
from .options import option, switch
from .terminal import run, show, table


@click.command(
    cls=TopicCommand,
    short_help="Find how much of a pool to keep for a training run.",
    example="dsir sweep crawl/ --target papers.jsonl --train-tokens 300B --out sweep",
)
@options.pool
@topic(
    options.SIGNAL_TOPIC,
    *options.signals(
        "A model from `dsir fit`, or a fastText classifier (.bin or .ftz).",
        heldout_help="Text to score the small models on. Any signal but --target needs it.  "
        "[default: a tenth of the target]",
    ),
)
@topic(
    "Your training run",
    option("--train-tokens", "N", "Its length in tokens, such as 300B. See --tokenizer.", required=True),
    options.per,
)
@topic("Output", options.out_folder)
@options.proxy(
    repeats="10; 2 for transformer",
    tokenizer_help="Train with this tokenizer.json or Hub model, and count --train-tokens in its tokens, "
    "not in words and punctuation marks.",
)
@topic("Reading the pool", *options.reading)
@topic("Filters", options.min_tokens, *options.filters)
@options.scoring
@topic("Sampling", switch("--top-k", "Take the documents with the highest scores, instead of sampling."))
@options.running
def sweep(as_json: bool, **given: Any) -> None:
    """Find how much of a pool to keep for a training run, and print the command that selects it.

    Keeping less gives better text, but more epochs. The pool is scored once, and a small model is trained on
    the best half of it, the best quarter, and so on. Each repeats its text as often as your run would.
    """
    result = run(dsir.sweep, given)
    report = result.report
    if not report:  # another process of torchrun prints it
        return
    best = report["recommended"]
    lowest = min(trial["bits_per_byte"] for trial in report["trials"])
    unit = report["token_unit"]
    rows = [
        [
            "Keep",
            "dsir tokens" if unit == text.OWN_TOKENS else "Tokens",
            "Epochs",
            "Bits per byte",
            "Above the best",
            "",
        ]
    ]
    for trial in report["trials"]:
        gap = trial["bits_per_byte"] - lowest
        excess = f"{gap:+.3f} ± {trial['interval'][1] - gap:.3f}" if gap else ""
        figures = [f"{trial['tokens']:,}", f"{trial['epochs']:,.2f}", f"{trial['bits_per_byte']:.3f}"]
        rows.append([text.share_of_pool(trial["fraction"]), *figures, excess, trial["verdict"]])
    lines = [*table(rows), "", text.recommendation(best, unit), *report["findings"], ""]
    if cutoff := text.cutoff_of(best["min_score"]):
        lines.append(f"Cut-off       {cutoff}")
    lines += [
        f"Select it     {best['command']}",
        *summary.left_out(result.manifest),
        *summary.page(result.out),
    ]
    show(as_json, {"out": result.out, **report}, lines)
