from typing import Any

import click

import dsir
from dsir.reporting import text

from . import options, summary
from .help import TopicCommand, topic
from .options import choice, option, switch
from .terminal import run, show, table


@click.command(
    cls=TopicCommand,
    short_help="Find a weight for each domain, and check the weights.",
    example="dsir mix corpus/ --train-tokens 300B --out mixture",
)
@click.argument("pool", nargs=-1)
@topic(
    "Domains",
    *options.domains,
    option("--clusters", "K", "Make K domains, by clustering the rows' words.", type=int),
)
@topic(
    "Output",
    options.out_folder,
    option(
        "--compare",
        "FILE",
        "Another weights.json to include in the check. Repeat it for several.",
        multiple=True,
    ),
    switch(
        "--keep-found", "Write the weights that were found, even if a usual mixture beats them in the check."
    ),
)
@topic(
    "Limits on the weights",
    option("--train-tokens", "N", "The tokens in your own training run, such as 300B. See --tokenizer."),
    option(
        "--max-epochs",
        "E",
        "The most times that your training run may repeat any domain.  [default: 4 with --train-tokens]",
        type=float,
    ),
    option("--pin", "NAME=SHARE", "Fix a domain's weight. 0 leaves the domain out.", multiple=True),
)
@topic(
    "Method",
    choice(
        "--method",
        ["doremi", "search", "group-dro", "cvar", "target"],
        "search looks for the lowest loss on --target, or without one on the mean of the domains. "
        "doremi favours the domains on which a proxy lags a reference model, group-dro and cvar those with "
        "the highest loss, and target those whose words resemble --target's.  "
        "[default: doremi; search with --target]",
    ),
    option(
        "--target",
        "PATH[=SHARE]",
        "Text that the trained model should predict well. SHARE is its weight among several targets, "
        "by default its tokens. `dsir blend` keeps the examples out.",
        multiple=True,
    ),
    option(
        "--target-field",
        "FIELD",
        "The field that holds the text in --target. Repeat it to join several.",
        multiple=True,
    ),
    option(
        "--step-size",
        "ETA",
        "How fast the domain weights change in training.  [default: depends on the method and --steps]",
        type=float,
    ),
    option(
        "--group-adjustment",
        "C",
        "For group-dro: add C / sqrt(a domain's documents) to its loss, to favour small domains.  "
        "[default: 0]",
        type=float,
    ),
    option(
        "--alpha",
        "A",
        "For cvar: minimise the loss on this share of the pool, the hardest.  [default: 0.2]",
        type=float,
    ),
)
@topic(
    "DoReMi",
    choice(
        "--reference",
        ["uniform", "natural"],
        "The mixture that the reference model is trained on.  [default: uniform]",
    ),
    choice(
        "--clip",
        ["token", "mean"],
        "Clip the excess loss at 0 for each token, or for each domain's mean.  "
        "[default: mean; token for transformer]",
    ),
    option(
        "--rounds",
        "N",
        "Run DoReMi up to N times, training each reference model on the last round's weights.  [default: 1]",
        type=int,
    ),
    switch("--paper", "Use the DoReMi paper's settings."),
)
@options.proxy(
    repeats="5; 1 for transformer",
    tokenizer_help="Train and count with this tokenizer.json or Hub model.  "
    "[default: count dsir tokens, which are words and punctuation marks]",
)
@topic("Reading the pool", *options.reading)
@options.running
def mix(as_json: bool, **given: Any) -> None:
    """Find a weight for each domain, and check the weights.

    The check trains small proxy models on the weights and on the usual mixtures: natural (by tokens),
    square-root and uniform. It compares their loss on held-out text.

    Unless a flag says otherwise, each file or folder at the top of POOL is a domain.
    """
    result = run(dsir.mix, given)
    report = result.report
    if not report:  # another process of torchrun prints it
        return
    weights = [["Domain", "Natural", "Weight", "Epochs", ""]]
    for row in sorted(report["domains"], key=lambda row: -row["weight"]):
        remark = "; ".join(filter(None, [row["held"], ", ".join(row["words"])]))
        weights.append(
            [row["name"], f"{row['natural']:.3f}", f"{row['weight']:.3f}", f"{row['epochs']:.2f}", remark]
        )
    measures = [measure for measure in text.MEASURES if measure in report["check"][0]]
    losses = [["Held-out bits per byte", *map(str.capitalize, measures), ""]]
    losses += [
        [row["name"], *(f"{row[key]:.3f}" for key in measures), row["worst_domain"]]
        for row in report["check"]
    ]
    verdict = text.MIXTURE_VERDICTS[report["verdict"]]
    if (written := report.get("written", "found")) != "found":
        verdict = f"The weights that were found lost to the {written} mixture, which was written instead."
    lines = [
        *table(weights),
        "",
        *table(losses),
        "",
        verdict,
        *report["findings"],
        "",
    ]
    lines += [
        *summary.left_out(result.manifest),
        f"Weights       {result.out / 'weights.json'}",
        *summary.page(result.out),
    ]
    show(as_json, {"out": result.out, "weights": result.weights, **report}, lines)
