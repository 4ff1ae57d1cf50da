from typing import Any

import click

import dsir
from dsir.reporting.text import OWN_TOKENS, excerpt, figure, pool_size

from . import options, summary
from .help import TopicCommand, topic
from .options import option, switch
from .terminal import counted, run, show, size


@click.command(
    cls=TopicCommand, example="dsir select crawl/ --target papers.jsonl --fraction 0.1 --out selected"
)
@options.pool
@topic(
    options.SIGNAL_TOPIC,
    *options.signals("A model from `dsir fit`, or a fastText classifier (.bin or .ftz)."),
    option(
        "--scores",
        "DIR",
        "A folder that `dsir score` wrote with the same --model. Its scores are reused.",
        multiple=True,
    ),
)
@options.budget
@topic(
    "Output",
    options.out_folder,
    *options.output_format,
    switch("--shuffle", "Write the rows in a random order, across all files."),
    switch(
        "--update",
        "Read only the pool's new files, and add their rows to the selection in --out. It needs --min-score, "
        "and --model or --score-field.",
    ),
    switch("--dry-run", "Write nothing. Show rows near the cut-off, and estimate the time and the sizes."),
)
@topic("Reading the pool", *options.reading, options.report_domains)
@topic("Filters", options.min_tokens, *options.filters)
@options.scoring
@topic(
    "Sampling",
    option("--seed", "N", "The seed of the draw and of --shuffle.  [default: 0]", type=int),
    switch("--top-k", "Take the documents with the highest scores, instead of sampling."),
)
@options.running
def select(as_json: bool, **given: Any) -> None:
    """Select the best rows of a pool.

    The best are the most like a --target, or have the highest scores under a quality signal: --labels,
    --target with --avoid, a fastText --model, or a --score-field.

    POOL and each target are files, folders, quoted patterns, URLs such as s3://BUCKET/FOLDER, or
    hf:NAME[:CONFIG[:SPLIT]]. They may hold JSON Lines, Parquet, Arrow, JSON, CSV, TSV, WET or text. To resume
    an interrupted run, give the same command again.
    """
    result = run(dsir.select, given)
    if result.forecast is not None:
        show(as_json, result.forecast, _forecast(result.forecast))
        return
    manifest = result.manifest
    report = result.report
    counts = {key: manifest[key] for key in ("documents", "tokens", "bytes")}
    documents, tokens, text = counts.values()
    pool_documents = pool_size("documents", manifest) or 0
    lines = [
        *summary.inputs(manifest),
        f"Selected      {documents['selected']:,} of {counted(pool_documents, 'document')}",
        f"              {tokens['selected']:,} of {tokens['read']:,} dsir tokens "
        f"({100 * tokens['selected'] / tokens['read']:.3g}%), {size(text['selected'])} of text",
    ]
    if tokenizer := manifest.get("tokenizer"):
        lines.append(f"              {tokenizer['selected']:,} {summary.tokens_name(tokenizer['name'])}")
        counts["tokenizer"] = tokenizer
    if updates := manifest.get("updates"):
        added = counted(updates[-1]["documents"]["selected"], "document")
        files = counted(updates[-1]["files"], "new file")
        lines.append(f"Last update   {added} from {files}, in {counted(updates[-1]['parts'], 'new part')}")
    lines += summary.cutoffs(manifest)
    lines += summary.left_out(manifest) if updates or not report else summary.findings(manifest, report)
    lines.append(f"Written to    {result.out / 'data'}")
    show(
        as_json,
        {"out": result.out, **counts, "token_unit": OWN_TOKENS, "budget": manifest["budget"], **report},
        lines + [f"{line}, of the first run" if updates else line for line in summary.page(result.out)],
    )


def _forecast(forecast: dict[str, Any]) -> list[str]:
    pool = forecast["pool"]
    lines = [
        "Dry run: nothing was written.",
        f"Pool          {'' if pool['exact'] else 'about '}{summary.amounts(pool)}",
    ]
    if forecast["filtered_share"] > 0:
        lines.append(f"Left out      about {forecast['filtered_share']:.1%} of it")
    spool = f", of which {size(forecast['spool_bytes'])} is the spool" if forecast["spool_bytes"] else ""
    lines += [
        f"Selected      about {summary.amounts(forecast['selected'])}",
        f"Output size   about {size(forecast['output_bytes'])}",
        f"Work space    about {size(forecast['work_bytes'])}{spool}",
        f"Time          about {_duration(forecast['seconds'])} with {counted(forecast['workers'], 'worker')}",
    ]
    group = f" of the largest {forecast['per']}" if forecast["per"] else ""
    for target in forecast["targets"]:
        lines += ["", f"Rows at the margin for {target['name']} (cut-off{group} {figure(target['cutoff'])})"]
        for row in target["margin"]:
            lines.append(f"{figure(row['log_weight']):>9}  {excerpt(' '.join(row['text'].split()), 200)}")
    return lines


def _duration(seconds: float) -> str:
    if seconds < 1:
        return "a second"
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
