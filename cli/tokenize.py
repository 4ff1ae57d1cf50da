import shlex
from typing import Any

import click

import dsir

from . import options, summary
from .help import TopicCommand, topic
from .options import choice, once, option
from .terminal import run, show, table

_TRAINERS = {"megatron": "megatron", "nanotron": "nanotron", "npy": "olmo"}  # the usual one for each format


@click.command(
    cls=TopicCommand,
    short_help="Write rows as the token files that a trainer reads.",
    example="dsir tokenize blended/ --tokenizer openai-community/gpt2 --to megatron --out tokens",
)
@click.argument("paths", nargs=-1, metavar="PATH...")
@topic(
    "Tokens",
    once(
        "--tokenizer",
        "NAME",
        "A tokenizer.json, a folder with one, or a model on the Hugging Face Hub.  "
        "[default: the one that the selection or the blend was counted with]",
    ),
    once(
        "--eos-token",
        "TOKEN",
        "The token that ends each row, such as '</s>'.  [default: the tokenizer's own]",
    ),
)
@topic(
    "Output",
    choice(
        "--to",
        list(_TRAINERS),
        "The files to write: .bin and .idx for Megatron and NeoX, .ds for nanotron, or flat arrays for OLMo.",
        required=True,
    ),
    options.out_folder,
    option("--shard-size", "SIZE", "The size of each file of tokens, such as 500MB.  [default: 2GB]"),
)
@topic(
    "Reading the rows",
    once(
        "--weights",
        "WEIGHTS",
        "The weights.json of `dsir mix`, which gives the domains, their weights and the tokenizer.",
    ),
    *options.domains,
    *options.reading,
)
@options.running
def tokenize(as_json: bool, **given: Any) -> None:
    """Write rows as the token files that a trainer reads, with a folder for each domain.

    PATH is the folder of a selection or a blend, which gives the text field, the domains and any validation
    rows. It may also be files and folders, whose domains are as for `dsir mix`. Rows keep their order.
    """
    result = run(dsir.tokenize, given)
    manifest = result.manifest
    rows = [["Domain", "Weight", "Documents", "Tokens", "Parts", ""]]
    for name, domain in sorted(manifest["domains"].items(), key=lambda pair: -pair[1]["weight"]):
        figures = (domain["documents"], domain["tokens"], len(domain["parts"]))
        rows.append([name, f"{domain['weight']:.4f}", *(f"{figure:,}" for figure in figures), ""])
    counts = {unit: manifest[unit] for unit in ("documents", "tokens", "bytes")}
    written = {unit: count["written"] for unit, count in counts.items()}
    settings = manifest["settings"]
    lines = [
        *table(rows),
        "",
        f"Tokenized     {summary.amounts(written, manifest['token_unit'])}",
        f"Ids           {manifest['dtype']}; each row ends with {manifest['tokenizer']['eos_id']}, "
        f"which is {settings['eos_token']}",
        *summary.validation(sum(row["documents"] for row in manifest["validation"].values()), result.out),
        *summary.left_out(manifest),
        f"Written to    {result.out / 'data'}",
        f"Its config    dsir export {shlex.quote(str(result.out))} --to {_TRAINERS[settings['to']]}",
    ]
    keys = ("token_unit", "tokenizer", "dtype", "domains", "validation")
    show(as_json, {"out": result.out, **counts, **{key: manifest[key] for key in keys}}, lines)
