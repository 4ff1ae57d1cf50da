"""`dsir select`: fit, score, find the cut-off, write."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsir.corpus.reader import Reader
from dsir.corpus.writer import SUFFIXES
from dsir.errors import UsageError
from dsir.jobs.inputs import PathLike, Paths, Source, Targets, plain_os_errors, whole_number
from dsir.jobs.passes.choosing import Choice, choose
from dsir.jobs.passes.scoring import UNITS, ScoredPool, score_pool, warn_of_skipped
from dsir.jobs.passes.writing import Writing, plan_parts, sample_rates, write_parts
from dsir.jobs.places import folder_places
from dsir.jobs.recipe import Fitting, Stored
from dsir.reporting.kl import kl_report
from dsir.runtime.executor import Executor, Threads
from dsir.runtime.files import atomic, read_json, write_json
from dsir.runtime.folder import OutputFolder
from dsir.runtime.ledger import Facts, Ledger
from dsir.selection.budget import Amount, Budget
from dsir.selection.draw import Draw
from dsir.selection.model import Model

log = logging.getLogger(__name__)

_MODEL, _REPORT = "model.npz", "report.json"


@dataclass(frozen=True)
class SelectResult:
    out: Path
    manifest: dict[str, Any]
    report: dict[str, Any]


@plain_os_errors()
def select(
    pool: Paths,
    *,
    out: PathLike,
    target: Targets | None = None,
    model: PathLike | None = None,
    docs: Amount | None = None,
    tokens: Amount | None = None,
    bytes: Amount | None = None,
    fraction: Amount | None = None,
    method: str | None = None,
    features: str | None = None,
    ngrams: int | None = None,
    buckets: int | None = None,
    min_tokens: int | None = None,
    seed: int = 0,
    top_k: bool = False,
    compress: str = "none",
    text_field: str = "text",
    target_field: str | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> SelectResult:
    """Write the rows of `pool` that are most like `target` to the folder `out`.

    The keywords are the options of `dsir select`. `target` may also map paths to shares. Calling
    again with the same arguments resumes the run, or returns its result if it has finished.
    """
    budget = Budget.one_of(docs=docs, tokens=tokens, bytes=bytes, fraction=fraction)
    reader, threads = Reader(text_field, on_error), Threads(workers, quiet)
    seed = whole_number("--seed", seed)
    if compress not in SUFFIXES:
        raise UsageError(f"--compress must be one of {', '.join(SUFFIXES)}, not {compress!r}.")
    shape = {"method": method, "features": features, "ngrams": ngrams, "buckets": buckets}
    recipe: Fitting | Stored
    if target is not None and model is None:
        recipe = Fitting.plan(target, reader, target_field, min_tokens=min_tokens, **shape)
    elif model is not None and target is None:
        if target_field is not None:
            raise UsageError("--target-field does not go with --model, which reads no target.")
        recipe = Stored.load(model, min_tokens, **shape)
    else:
        raise UsageError("Give either --target or --model.")
    source = Source.find(pool, reader)
    path, work = folder_places(out, work_dir, [source, *recipe.sources])
    draw = Draw(budget.unit, seed, bool(top_k), recipe.min_tokens)
    settings = {**budget.settings, **recipe.settings, "seed": seed, "top_k": draw.top_k, "compress": compress}
    settings |= {"text_field": text_field, "on_error": on_error}
    run = {"command": "select", "settings": settings, "inputs": {"pool": source.identity, **recipe.inputs}}
    with OutputFolder(path, work, run, overwrite) as folder, threads:
        manifest, report = folder.finished(), read_json(path / _REPORT)
        if manifest is None or report is None:
            ledger = Ledger(work)
            fitted = recipe.model(source, ledger, threads)
            manifest, report = _select(source, fitted, budget, draw, compress, folder, ledger, threads)
    warn_of_skipped(manifest)
    _warn_of_shortfall(manifest)
    return SelectResult(path, manifest, report)


def _select(
    pool: Source,
    model: Model,
    budget: Budget,
    draw: Draw,
    compress: str,
    folder: OutputFolder,
    ledger: Ledger,
    executor: Executor,
) -> tuple[Facts, Facts]:
    scored = score_pool(pool, model, ledger, executor)
    amount, shares = budget.of(scored.totals), [target.share for target in model.targets]
    choice = choose(scored, draw, amount, shares, executor)
    parts = plan_parts(scored, choice, compress)
    folder.begin([*(name for part in parts for name in part.files), _MODEL, _REPORT])
    with atomic(folder.path / _MODEL) as file:
        model.save(file)
    writing = Writing(
        out=folder.path,
        run=folder.identity,
        ledger=ledger,
        reader=pool.reader,
        compression=compress,
        judge=model.judge,
        draw=draw,
        cutoffs=choice.cutoffs,
        rates=sample_rates(scored, choice),
    )
    selected, random = write_parts(writing, parts, executor)
    report = kl_report(model.heldout_counts, shares, selected, random)
    report["in_sample"] = any(target.in_sample for target in model.targets)
    for figures, target in zip(report["targets"], model.targets, strict=True):
        figures.update(name=target.name, in_sample=target.in_sample)
    write_json(folder.path / _REPORT, report)
    return folder.finish(**_facts(scored, model, choice, amount)), report


def _facts(scored: ScoredPool, model: Model, choice: Choice, amount: int) -> Facts:
    facts = scored.facts()
    for unit in UNITS:
        facts[unit]["selected"] = choice.total(unit)
    facts["documents"]["filtered"] = sum(choice.filtered.values())
    targets = [
        {"name": target.name, "share": target.share, "skipped": target.skipped, "selected": taken}
        for target, taken in zip(model.targets, choice.by_target, strict=True)
    ]
    budget = {"unit": choice.draw.unit, "amount": amount, "exhausted": choice.cutoffs[-1].exhausted}
    return facts | {"filtered": choice.filtered, "budget": budget, "targets": targets}


def _warn_of_shortfall(manifest: Facts) -> None:
    budget, filtered = manifest["budget"], manifest["filtered"]
    unit, amount = budget["unit"], budget["amount"]
    taken = manifest[unit]["selected"]
    if budget["exhausted"] and taken < amount:
        log.warning(
            f"Only {taken:,} of the {amount:,} {unit} asked for pass the filters, and all were taken. "
            f"Documents under --min-tokens {manifest['settings']['min_tokens']}: {filtered['min_tokens']:,}; "
            f"empty: {filtered['empty']:,}."
        )
    elif not taken:
        log.warning(
            f"Nothing was selected: the best document is larger than the budget of {amount:,} {unit}."
        )
    else:
        for target in manifest["targets"]:
            if not target["selected"][unit]:
                log.warning(
                    f"Nothing was selected for {target['name']}: its best document is over its quota."
                )
