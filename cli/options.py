"""Flags that several commands share. The commands check the values, so Python callers get the same errors."""

from typing import Any

import click

from dsir.errors import flag_of
from dsir.filters import FILTERS
from dsir.scorers import SCORERS

from .help import Decorator, topic
from .where import where_option


def option(flag: str, metavar: str, help: str, **details: Any) -> Decorator:
    """Return an option that takes a value."""
    return click.option(flag, metavar=metavar, help=help, **details)


def choice(flag: str, choices: list[str], help: str, **details: Any) -> Decorator:
    """Return an option that takes one of some words."""
    return click.option(flag, type=click.Choice(choices), help=help, **details)


def switch(flag: str, help: str) -> Decorator:
    """Return an option that takes no value."""
    return click.option(flag, is_flag=True, help=help)


def once(flag: str, metavar: str, help: str, **details: Any) -> Decorator:
    """Return an option that may not be repeated. click alone would silently keep the last value."""

    def only_value(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise click.UsageError(f"{flag} can be given only once.")
        return values[0] if values else None

    return option(flag, metavar, help, multiple=True, callback=only_value, **details)


def target(required: bool) -> Decorator:
    """Return --target."""
    help = (
        "Examples of the text that you want; - is standard input. Repeat it for several targets. They are "
        "merged into one, unless each has a share of the budget, as in a.jsonl=0.7."
    )
    return option("--target", "PATH[=SHARE]", help, multiple=True, required=required)


def signals(model_help: str, heldout_help: str | None = None) -> tuple[Decorator, ...]:
    """Return the flags that say what to select by."""
    return (
        target(required=False),
        option(
            "--avoid",
            "PATH",
            "Examples of unwanted text. The score is then a classifier's probability of --target.",
            multiple=True,
        ),
        option(
            "--labels",
            "PATH",
            "Rows with a score or a class, which the model learns to predict.",
            multiple=True,
        ),
        once("--label-field", "FIELD", "The field of --labels that holds the score or the class."),
        once("--score-field", "FIELD", "A field of the pool that already holds each row's score."),
        once("--model", "FILE", model_help),
        once(
            "--label",
            "NAME",
            "The wanted class, of --labels or of a fastText --model. The score is its probability.",
        ),
        option("--heldout", "PATH", heldout_help, multiple=True) if heldout_help else heldout,
        target_field,
    )


def proxy(repeats: str, tokenizer_help: str) -> Decorator:
    """Return the flags that choose a proxy. `repeats` describes the default of --repeats."""
    return topic(
        "Proxy model",
        choice("--proxy", ["ngram", "transformer"], "The kind of small model to train.  [default: ngram]"),
        choice("--size", ["tiny", "small", "base"], "The size of the transformer.  [default: tiny]"),
        choice(
            "--device", ["cpu", "cuda"], "Where the transformer trains.  [default: cuda if there is a GPU]"
        ),
        option(
            "--steps",
            "N",
            "The steps of each proxy's run.  [default: depends on the proxy and on how much text there is]",
            type=int,
        ),
        once("--tokenizer", "NAME", tokenizer_help),
        option(
            "--repeats", "N", f"Train with N seeds, and average the results.  [default: {repeats}]", type=int
        ),
        option("--seed", "N", "The seed of all that is random.  [default: 0]", type=int),
    )


def _filter_options() -> list[Decorator]:
    """Return a flag for each entry of FILTERS."""
    flags = []
    for name, entry in FILTERS.items():
        flag = flag_of(name)
        is_switch = entry.value_type is bool
        flags.append(
            switch(flag, entry.help) if is_switch else option(flag, "X", entry.help, type=entry.value_type)
        )
    return flags


pool = click.argument("pool", nargs=-1, required=True)
out_folder = option("--out", "DIR", "The folder to write.", required=True)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet = switch("--quiet", "Show no progress.")
heldout = option(
    "--heldout",
    "PATH",
    "Text like the target's that is not fitted, for the report to measure by. Under a quality "
    "signal, it is only kept out.  "
    "[default: a tenth of the target]",
    multiple=True,
)
target_field = option(
    "--target-field",
    "FIELD",
    "The field that holds the text in --target and the other examples. Repeat it to join several.  "
    "[default: --text-field]",
    multiple=True,
)
features = choice(
    "--features",
    ["fast", "reference"],
    "How text is split into tokens and hashed. reference is the DSIR paper's way.  [default: fast]",
)
chunk = option(
    "--chunk", "WORDS", "Cut rows into chunks of this many words, and select among the chunks.", type=int
)
min_tokens = option(
    "--min-tokens",
    "N",
    "Drop documents with fewer dsir tokens.  [default: 0; 100 with --method dsir]",
    type=int,
)
report_domains = once("--domain-field", "FIELD", "The field that names a row's domain, for the report.")
fasttext_label = once("--label", "NAME", "The class of a fastText classifier whose probability is the score.")
SIGNAL_TOPIC = "Signal (give one of --target, --labels, --score-field and --model)"
per = once("--per", "FIELD", "Give each value of this field, such as a topic, its share of the budget.")

budget = topic(
    "Budget (give one of the first five)",
    option("--docs", "N", "The number of documents to select, such as 10M."),
    option("--tokens", "N", "The number of tokens to select, such as 2.5B. See --tokenizer."),
    option("--bytes", "SIZE", "The amount of UTF-8 text to select, such as 40GB."),
    option("--fraction", "F", "The share of the pool's tokens to select, such as 0.1."),
    once(
        "--min-score", "X", "A fixed cut-off, such as the one that an earlier run with this model reported."
    ),
    per,
    once(
        "--tokenizer",
        "NAME",
        "Count tokens with this tokenizer.json or Hub model, for --tokens and --fraction too.  "
        "[default: dsir tokens, which are words and punctuation marks]",
    ),
)
scoring = topic(
    "Scoring",
    choice(
        "--method",
        list(SCORERS),
        "How documents are scored. dsir is the paper's method.  "
        "[default: match; dsir with --features reference]",
    ),
    features,
    option("--ngrams", "N", "Count n-grams of 1 to N tokens.  [default: 2]", type=int),
    option(
        "--buckets", "N", "Hash n-grams into N buckets.  [default: 65536; 10000 with --method dsir]", type=int
    ),
    option(
        "--temperature",
        "T",
        "Divide the scores by T. A higher T gives a more random selection.  "
        "[default: 0.03; 1 with --method dsir; a quality signal takes the top scores]",
        type=float,
    ),
    chunk,
)
exclude_field = option(
    "--exclude-field",
    "FIELD",
    "The field that holds the text in --exclude. Repeat it to join several.  "
    "[default: a row's text field, or else all its strings]",
    multiple=True,
)
exclusions = (
    option(
        "--exclude",
        "PATH",
        "More examples to keep out. A row that shares 13 consecutive words with one is dropped too.",
        multiple=True,
    ),
    exclude_field,
)
checks = (
    click.option(
        "--dedupe/--no-dedupe",
        default=None,
        help="Drop documents that have most of their text in better ones.  "
        "[default: on; off with --features reference]",
    ),
    click.option(
        "--decontaminate/--no-decontaminate",
        default=None,
        help="Drop rows that contain an example of a target, of --heldout or of --exclude.  "
        "[default: on; off with --features reference]",
    ),
    *exclusions,
)
filters = (where_option, *_filter_options(), *checks)
domains = (
    once("--domain-field", "FIELD", "The field that names a row's domain, such as meta.source."),
    option(
        "--domain",
        "NAME=PATH",
        "A domain's files. Repeat it for each domain; no other path is then needed.",
        multiple=True,
    ),
)
output_format = (
    choice(
        "--format",
        ["jsonl", "parquet"],
        "The format to write.  [default: parquet if all of the pool is, else jsonl]",
    ),
    choice(
        "--compress",
        ["none", "gzip", "zstd"],
        "How to compress the data.  [default: none; Snappy inside Parquet]",
    ),
    option(
        "--shard-size", "SIZE", "The size of each file before compression, such as 500MB.  [default: 128MB]"
    ),
)
reading = (
    option(
        "--text-field",
        "FIELD",
        "The field that holds the text, such as meta.body or messages. Repeat it to join several.  "
        "[default: text]",
        multiple=True,
    ),
    choice(
        "--on-error",
        ["fail", "skip"],
        "Stop at a bad record or a damaged file, or count it and go on.  [default: fail]",
    ),
)
running = topic(
    "Running",
    option(
        "--workers",
        "N",
        "The number of cores to use.  [default: all, within CPU and memory limits]",
        type=int,
    ),
    choice(
        "--executor", ["local", "ray"], "Run on threads, or on Ray.  [default: local; ray with --address]"
    ),
    once("--address", "HOST:PORT", "A Ray cluster's address, or auto.  [default: start Ray on this machine]"),
    option("--work-dir", "DIR", "Where to keep finished work, so that a later run can resume or reuse it."),
    switch("--overwrite", "Replace what another run of dsir wrote to --out."),
    quiet,
    as_json,
)
