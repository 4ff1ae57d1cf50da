from typing import Any

import click

import dsir
from dsir.reporting import text

from . import options, summary
from .terminal import run, show, table


@click.command(short_help="Find a weight for each domain, and check the weights.")
@click.argument("pool", nargs=-1)
@click.option("--out", metavar="DIR", required=True, help="The folder to write.")
@options.split
@click.option("--clusters", type=int, metavar="K", help="Find K domains by the rows' words.")
@click.option(
    "--method",
    type=click.Choice(["doremi", "group-dro", "cvar", "target"]),
    help="How weights are found.  [default: doremi; target with --target]",
)
@click.option("--target", metavar="PATH[=SHARE]", multiple=True, help="Text that the mixture should be like.")
@click.option(
    "--target-field", metavar="FIELD", multiple=True, help="Its text field; repeat it to join several."
)
@click.option(
    "--train-tokens", metavar="N", help="The length of the run that the weights are for, such as 300B."
)
@click.option("--max-epochs", type=float, metavar="E", help="Let that run see no domain more than E times.")
@click.option("--pin", metavar="NAME=SHARE", multiple=True, help="Fix a domain's share; 0 leaves it out.")
@click.option("--compare", metavar="WEIGHTS", multiple=True, help="Check these weights too.")
@click.option(
    "--keep-found", is_flag=True, help="Write the found weights even if a usual mixture beats them."
)
@click.option(
    "--proxy", type=click.Choice(["ngram", "transformer"]), help="The small model.  [default: ngram]"
)
@click.option(
    "--size", type=click.Choice(["tiny", "small", "base"]), help="The transformer's.  [default: tiny]"
)
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="The transformer's.  [default: cuda if found]"
)
@click.option("--steps", type=int, metavar="N", help="Of each training run.  [default: by proxy and pool]")
@options.once("--tokenizer", metavar="NAME", help="Train and count with this tokenizer.json or Hub model.")
@click.option("--repeats", type=int, metavar="N", help="Average N seeds.  [default: 5; 1 for transformer]")
@click.option("--seed", type=int, metavar="N", help="Another seed gives other runs.  [default: 0]")
@click.option(
    "--rounds", type=int, metavar="N", help="Make the result the reference, up to N runs.  [default: 1]"
)
@click.option("--paper", is_flag=True, help="Use the DoReMi paper's settings.")
@click.option(
    "--reference",
    type=click.Choice(["uniform", "natural"]),
    help="DoReMi's reference mixture.  [default: uniform]",
)
@click.option(
    "--clip",
    type=click.Choice(["token", "mean"]),
    help="Where DoReMi clips the excess loss.  [default: mean; token for transformer]",
)
@click.option(
    "--step-size", type=float, metavar="ETA", help="Of the weights.  [default: by method and steps]"
)
@click.option(
    "--group-adjustment", type=float, metavar="C", help="For group-dro: favours small domains.  [default: 0]"
)
@click.option(
    "--alpha", type=float, metavar="A", help="For cvar: the worst part of the pool.  [default: 0.2]"
)
@options.running
def mix(as_json: bool, **given: Any) -> None:
    """Find a weight for each domain, and check them against the usual mixtures.

    Unless a flag says otherwise, the domains are the files and folders at the top of POOL.
    """
    result = run(dsir.mix, given)
    if not (report := result.report):  # another process of torchrun prints it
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
