from typing import Any

import click

import dsir

from . import options, summary
from .help import TopicCommand, topic
from .options import option
from .terminal import counted, run, show
from .where import where_option


@click.command(
    cls=TopicCommand,
    short_help="Write a fair sample of the pool, to be labelled.",
    example="dsir sample crawl/ --docs 50K --where 'language = en' --out to_label",
)
@options.pool
@topic(
    "Sample",
    option("--docs", "N", "The number of rows to write, such as 50K.", required=True),
    option("--seed", "N", "The seed that picks the rows and their order.  [default: 0]", type=int),
    where_option,
)
@topic("Output", options.out_folder, *options.output_format)
@topic("Reading the pool", *options.reading)
@options.running
def sample(as_json: bool, **given: Any) -> None:
    """Write a random sample of the pool's rows, whole and in random order, for a model or people to label.

    Every distinct text has the same chance, and is written at most once. With the same seed, a larger sample
    begins with a smaller one.
    """
    result = run(dsir.sample, given)
    documents = result.manifest["documents"]
    lines = [
        f"Sampled       {counted(documents['selected'], 'document')} of {documents['read']:,}",
        *summary.left_out(result.manifest),
        f"Written to    {result.out / 'data'}",
    ]
    show(as_json, {"out": result.out, "documents": documents}, lines)
