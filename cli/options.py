"""Flags that several commands share. Their values are checked by the jobs, for Python callers too."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def once(flag: str, **details: Any) -> Decorator:
    """An option that may not be repeated; click would keep the last value and drop the others unsaid."""

    def only(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise click.UsageError(f"{flag} can be given only once.")
        return values[0] if values else None

    return click.option(flag, multiple=True, callback=only, **details)


def target(required: bool) -> Decorator:
    return click.option(
        "--target",
        metavar="PATH[=SHARE]",
        multiple=True,
        required=required,
        help="Text to be like; - is standard input. Several are pooled, unless each has a share.",
    )


pool = click.argument("pool", nargs=-1, required=True)

budget = together(
    click.option("--docs", metavar="N", help="Budget in documents, such as 10M."),
    click.option("--tokens", metavar="N", help="Budget in tokens (words and punctuation), such as 2.5B."),
    click.option("--bytes", metavar="SIZE", help="Budget in UTF-8 bytes of text, such as 40GB."),
    click.option("--fraction", metavar="F", help="Budget as a part of the pool's tokens, such as 0.1."),
    once("--tokenizer", metavar="NAME", help="Count those tokens as this tokenizer.json or Hub model does."),
)

heldout = together(
    click.option(
        "--heldout",
        metavar="PATH",
        multiple=True,
        help="Text like the target's, to judge by.  [default: a tenth of the target]",
    ),
    click.option(
        "--target-field",
        metavar="FIELD",
        multiple=True,
        help="The text field of those two; repeat it to join several.  [default: as --text-field]",
    ),
)

features = click.option(
    "--features",
    type=click.Choice(["fast", "reference"]),
    help="The tokens and hash; reference is the DSIR paper's.  [default: fast]",
)

chunk = click.option(
    "--chunk", type=int, metavar="WORDS", help="Cut rows into pieces, and select among those."
)

fitting = together(
    click.option(
        "--method",
        type=click.Choice(["match", "dsir"]),
        help="The selection rule; dsir is the paper's.  [default: match; dsir with --features reference]",
    ),
    features,
    click.option("--ngrams", type=int, metavar="N", help="Count n-grams of 1 to N tokens.  [default: 2]"),
    click.option(
        "--buckets",
        type=int,
        metavar="N",
        help="Hash n-grams into N buckets.  [default: 65536; 10000 for dsir]",
    ),
    click.option(
        "--temperature",
        type=float,
        metavar="T",
        help="Divides the scores; higher is nearer to random.  [default: 0.03; 1 for dsir]",
    ),
    chunk,
)

screens = together(
    click.option("--quality-filter", is_flag=True, help="The DSIR paper's, for English of 41 to 499 tokens."),
    click.option("--dedupe", is_flag=True, help="Select no text twice, and still fill the budget."),
    click.option(
        "--exclude", metavar="PATH", multiple=True, help="Drop rows that share 13 words in a row with it."
    ),
    click.option(
        "--exclude-field",
        metavar="FIELD",
        multiple=True,
        help="Its text field; repeat it to join several.  [default: as --text-field, or the target's]",
    ),
)

filters = together(
    click.option(
        "--min-tokens", type=int, metavar="N", help="Never select shorter rows.  [default: 0; 100 for dsir]"
    ),
    screens,
)

domains = once("--domain-field", metavar="FIELD", help="The field that names a row's domain, for the report.")
split = together(
    once("--domain-field", metavar="FIELD", help="The field that names a row's domain, such as meta.source."),
    click.option(
        "--domain", metavar="NAME=PATH", multiple=True, help="A domain's files. POOL is then optional."
    ),
)
storing = together(
    click.option(
        "--format",
        type=click.Choice(["jsonl", "parquet"]),
        help="Of the data.  [default: parquet if all of the pool is, else jsonl]",
    ),
    click.option(
        "--compress",
        type=click.Choice(["none", "gzip", "zstd"]),
        help="For the data.  [default: none; Snappy inside Parquet]",
    ),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

running = together(
    click.option(
        "--text-field",
        metavar="FIELD",
        multiple=True,
        help="The text field, such as meta.body or messages; repeat it to join several.  [default: text]",
    ),
    click.option(
        "--on-error",
        type=click.Choice(["fail", "skip"]),
        help="Stop at a bad record or a damaged file, or count it and go on.  [default: fail]",
    ),
    click.option(
        "--workers", type=int, metavar="N", help="Cores to use.  [default: all, within CPU and memory limits]"
    ),
    click.option(
        "--executor",
        type=click.Choice(["local", "ray"]),
        help="Run on threads, or on Ray.  [default: local; ray with --address]",
    ),
    once("--address", metavar="HOST:PORT", help="Of a Ray cluster, or auto.  [default: start a Ray here]"),
    click.option("--work-dir", metavar="DIR", help="Where finished work is kept, to resume or reuse."),
    click.option("--overwrite", is_flag=True, help="Replace what another run of dsir wrote to --out."),
    click.option("--quiet", is_flag=True, help="Show no progress."),
    as_json,
)
