from typing import Any

import click

import dsir
from dsir.reporting.text import OWN_TOKENS

from . import options, summary
from .help import TopicCommand, topic
from .options import once, option, switch
from .terminal import run, show, table


@click.command(
    cls=TopicCommand,
    short_help="Write a mixture of domains as shuffled shards.",
    example="dsir blend corpus/ --weights mixture/weights.json --tokens 2.5B --out blended",
)
@click.argument("pool", nargs=-1)
@topic(
    "Mixture",
    once(
        "--weights",
        "WEIGHTS",
        "The weights.json of `dsir mix`, or a JSON object of shares by domain.",
        required=True,
    ),
    option("--tokens", "N", "The number of tokens to write, such as 2.5B.", required=True),
    once(
        "--tokenizer",
        "NAME",
        "Count --tokens and the shares with this tokenizer.json or Hub model. dsir counts dsir tokens, which "
        "are words and punctuation marks.  [default: that of WEIGHTS, or else dsir]",
    ),
    option(
        "--validation", "N", "Set N rows of each domain aside, and keep their near-copies out of the rest."
    ),
    option("--seed", "N", "The seed that picks the rows and their order.  [default: 0]", type=int),
)
@topic(
    "Leaks and copies",
    click.option(
        "--dedupe/--no-dedupe",
        default=None,
        help="Drop rows that have most of their text in others, of any domain.  [default: on]",
    ),
    click.option(
        "--decontaminate/--no-decontaminate",
        default=None,
        help="Drop rows that contain an example of --exclude, or of the target that WEIGHTS was made for.  "
        "[default: on]",
    ),
    *options.exclusions,
)
@topic(
    "Output",
    options.out_folder,
    switch("--by-domain", "Write a folder for each domain, instead of mixing the domains."),
    *options.output_format,
)
@topic("Reading the pool", *options.domains, *options.reading)
@options.running
def blend(as_json: bool, **given: Any) -> None:
    """Write a mixture of the pool's domains as shuffled shards. A domain that is too small is repeated.

    Unless flags say otherwise, the text field and the domains are those that WEIGHTS was made with.
    """
    result = run(dsir.blend, given)
    manifest = result.manifest
    is_checked = "filtered" in manifest
    rows = [["Domain", "Weight", "Share", "Epochs", "Documents", *(["Dropped"] if is_checked else []), ""]]
    for name, domain in sorted(manifest["domains"].items(), key=lambda pair: -pair[1]["weight"]):
        figures = (
            f"{domain['weight']:.4f}",
            f"{domain['share']:.4f}",
            f"{domain['epochs']:.2f}",
            f"{domain['documents']:,}",
        )
        dropped = [f"{domain['filtered']:,}"] if is_checked else []
        rows.append([name, *figures, *dropped, ""])
    token_unit = manifest.get("token_unit", OWN_TOKENS)
    counts = {unit: manifest[unit] for unit in ("documents", "tokens", "bytes")}
    amounts = summary.amounts({unit: count["selected"] for unit, count in counts.items()}, token_unit)
    lines = [
        *table(rows),
        "",
        f"Blended       {amounts}",
        *summary.validation(manifest["documents"].get("validation", 0), result.out),
        *summary.left_out(manifest),
        f"Written to    {result.out / 'data'}",
    ]
    show(
        as_json,
        {"out": result.out, **counts, "token_unit": token_unit, "domains": manifest["domains"]},
        lines,
    )
