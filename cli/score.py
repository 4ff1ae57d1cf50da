from typing import Any

import click

import dsir
from dsir.reporting.text import OWN_TOKENS

from . import options, summary
from .help import TopicCommand, topic
from .options import once, option
from .terminal import counted, run, show, size


@click.command(cls=TopicCommand, example="dsir score crawl/ --model model.npz --out scores")
@options.pool
@topic(
    "Scoring",
    option(
        "--model",
        "FILE",
        "A model from `dsir fit` or `dsir select`, or a fastText classifier. Repeat it to score by several "
        "models in one pass.",
        multiple=True,
        required=True,
    ),
    options.fasttext_label,
    options.chunk,
    once("--per", "FIELD", "Note each row's value of this field, for a selection with the same --per."),
)
@topic("Output", options.out_folder)
@topic(
    "Reading the pool",
    *options.reading,
    once("--part", "I/N", "Score only part I of N, for an array job. I may count from 0 or from 1."),
)
@topic("Filters", *options.filters)
@options.running
def score(as_json: bool, **given: Any) -> None:
    """Write every row's log-weight and length as Parquet.

    `dsir select --model FILE --scores DIR` then selects without scoring again. Give both commands the same
    filters. Copies are found only then, so --no-dedupe changes no score.
    """
    result = run(dsir.score, given)
    counts = {key: result.manifest[key] for key in ("documents", "tokens", "bytes")}
    documents, tokens, text = (count["read"] for count in counts.values())
    lines = [
        f"Scored        {counted(documents, 'document')}, {tokens:,} dsir tokens, {size(text)} of text",
        *summary.left_out(result.manifest),
        *(
            f"Written to    {result.out / model['scores']}"
            for model in result.manifest.get("models", [{"scores": "scores"}])
        ),
    ]
    show(as_json, {"out": result.out, **counts, "token_unit": OWN_TOKENS}, lines)
