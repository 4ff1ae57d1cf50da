"""`dsir select`: fit, score, find the cut-off, write."""

import logging
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from dsir.commands.run import Displayed, executor_of, folder_places, work_folder
from dsir.errors import DsirError, UsageError, plain_os_errors
from dsir.features.subwords import Tokenizer
from dsir.filters.base import Filters, Screen
from dsir.io.files import File
from dsir.io.records import Fields, Reader, domain_field_of
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Data, PathLike, Paths, Source, TargetData, find_each, in_use, is_given, path_names
from dsir.io.spills import SpillFolder
from dsir.io.writer import OutputFormat
from dsir.options import Amount, whole_number
from dsir.pipeline.budget import Budget
from dsir.pipeline.candidates import Draw
from dsir.pipeline.dry_run import forecast, rehearse
from dsir.pipeline.excluded import write_log
from dsir.pipeline.fetch import Copying, sample_rates
from dsir.pipeline.fit import Fitting, Stored
from dsir.pipeline.goal import Goal
from dsir.pipeline.report import PAGE, REPORT, assess, write_report
from dsir.pipeline.rule import Rule
from dsir.pipeline.sample import Surveyor
from dsir.pipeline.score import UNITS, Lender, ScoredPool, Scoring, score_pool
from dsir.pipeline.score_cache import lenders_in
from dsir.pipeline.targets import Targets, parts_of, warn_of_small
from dsir.pipeline.threshold import Choice, choose
from dsir.pipeline.write import Writing, check_output, output_of, stretches_of, with_schema, write_parts
from dsir.reporting.text import left_out
from dsir.runtime.atomic import atomic_write, read_json
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.output_folder import OutputFolder
from dsir.scorers.model import Model
from dsir.stores.url import AnyPath, to_path

log = logging.getLogger(__name__)

_MODEL, _EXCLUDED = "model.npz", "excluded.log"
_FLAGS = {"min_tokens": "--min-tokens", "excluded": "--exclude", "quality_filter": "--quality-filter"}
_FILLED = 0.9
_FAR = 4  # times the budget that a model was fitted for


@dataclass(frozen=True)
class SelectResult(Displayed):
    """A dry run writes nothing: its `manifest` and `report` are empty, and it has a `forecast`."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    forecast: dict[str, Any] | None = None


@plain_os_errors()
def select(
    pool: Data,
    *,
    out: PathLike,
    target: TargetData | None = None,
    model: PathLike | None = None,
    scores: Paths | None = None,
    heldout: Data | None = None,
    docs: Amount | None = None,
    tokens: Amount | None = None,
    bytes: Amount | None = None,
    fraction: Amount | None = None,
    tokenizer: PathLike | None = None,
    method: str | None = None,
    features: str | None = None,
    ngrams: int | None = None,
    buckets: int | None = None,
    temperature: float | None = None,
    chunk: int | None = None,
    min_tokens: int | None = None,
    quality_filter: bool = False,
    dedupe: bool = False,
    exclude: Data | None = None,
    seed: int = 0,
    top_k: bool = False,
    format: str | None = None,
    compress: str | None = None,
    shuffle: bool = False,
    dry_run: bool = False,
    text_field: Fields = "text",
    target_field: Fields | None = None,
    exclude_field: Fields | None = None,
    domain_field: str | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> SelectResult:
    """Write the rows of `pool` that are most like `target` to the folder `out`.

    The keywords are the options of `dsir select`. `target` may also map paths to shares. Calling
    again with the same arguments resumes the run, or returns its result if it has finished.
    """
    budget = Budget.one_of(docs=docs, tokens=tokens, bytes=bytes, fraction=fraction)
    reader, runner = Reader.of(text_field, on_error), executor_of(executor, address, workers, quiet)
    seed, domain_field = whole_number("--seed", seed), domain_field_of(domain_field)
    check_output(format, compress)
    rule: dict[str, Any] = {"method": method, "features": features, "ngrams": ngrams, "buckets": buckets}
    rule |= {"min_tokens": min_tokens, "temperature": temperature, "chunk": chunk}
    recipe: Fitting | Stored
    if target is not None and model is None:
        recipe = Fitting(Rule.of(**rule), Targets.find(target, heldout, reader, target_field))
    elif model is not None and target is None:
        if target_field and not is_given(heldout):
            raise UsageError("--target-field does not go with --model, which reads no target.")
        recipe = Stored.load(model, find_each(heldout, reader.on(target_field, "--target-field")), **rule)
    else:
        raise UsageError("Give either --target or --model.")
    if scores is not None and model is None:
        raise UsageError("--scores needs the --model that made them.")
    filters = Filters.plan(quality_filter, dedupe, exclude, exclude_field, reader, recipe.sources)
    source = Source.find_pool(pool, reader)
    goal = Goal(budget, None if tokenizer is None else Tokenizer(tokenizer), filters)
    sources = [source, *recipe.sources, *filters.sources]
    path, work = folder_places(out, work_dir, sources)
    scored = [to_path(name) for name in path_names(scores or ())]
    if any(place.resolve() == path.resolve() for place in scored):
        raise UsageError("--out is the folder of --scores, which would be lost. Choose another --out.")
    draw = Draw(budget.unit, seed, bool(top_k), recipe.rule.min_tokens, recipe.rule.temperature)
    output, storing = output_of(source, format, compress)
    job = _Job(source, recipe, goal, draw, domain_field, output, bool(shuffle), runner)
    if dry_run:
        with work_folder(None if work_dir is None else work) as scratch, runner:
            trial = replace(job, executor=runner.local)  # it reads only samples
            return SelectResult(path, {}, {}, trial.try_out(Ledger(scratch), runner.workers))
    settings = {**goal.settings, **recipe.settings, "seed": seed, "top_k": draw.top_k, **storing}
    settings |= {"text_field": reader.setting, "on_error": on_error}
    settings |= in_use(domain_field=domain_field, shuffle=job.shuffle)
    run = {
        "command": "select",
        "settings": settings,
        "inputs": {"pool": source.identity, **recipe.inputs, **goal.inputs},
    }
    with OutputFolder(path, work, run, overwrite) as folder, runner.sharing(path, work):
        manifest, report = folder.finished(), read_json(path / REPORT)
        spills = SpillFolder.of(work, path, folder.identity)
        if manifest is None or report is None:
            lenders = {}
            if scored and isinstance(recipe, Stored):
                lenders = lenders_in(scored, source, run, recipe.fitted_chunk)
            manifest, report = job.run(folder, run, spills, lenders)
        spills.clear()
    SkippedRecords.in_manifest(manifest).warn("the pool")
    _refuse_empty(manifest)
    _warn_of_shortfall(manifest)
    return SelectResult(path, manifest, report)


@dataclass(frozen=True)
class _Job:
    pool: Source
    recipe: Fitting | Stored
    goal: Goal
    draw: Draw
    domain_field: str | None
    output: OutputFormat
    shuffle: bool
    executor: Executor

    def try_out(self, ledger: Ledger, workers: int) -> JsonObject:
        start = perf_counter()
        screen, model, warnings = self._prepare(ledger)
        fitting, surveyor = perf_counter() - start, self._surveyor(model, screen, ledger)
        tried = rehearse(surveyor, model, self.goal, self.draw)
        found = forecast(surveyor, model, self.goal, tried, self.output, self.shuffle, workers, fitting)
        return found | {"warnings": warnings}

    def run(
        self, folder: OutputFolder, run: JsonObject, spills: SpillFolder, lenders: dict[File, Lender]
    ) -> tuple[JsonObject, JsonObject]:
        goal, executor, ledger = self.goal, self.executor, spills.ledger
        screen, model, warnings = self._prepare(ledger)
        reuses = folder.was_used or bool(lenders)
        (scored,) = score_pool(self.pool, [Scoring.of(model, screen)], ledger, executor, lenders, reuses)
        if not scored.totals["tokens"]:
            raise self.pool.no_text("pool", scored.losses)
        if goal.tokenizer and goal.budget.unit == "tokens":
            tried = rehearse(self._surveyor(model, screen, ledger), model, goal, self.draw)
            amount, shares = tried.in_our_tokens(goal, scored.totals["tokens"], parts_of(model.targets))
        else:
            amount, shares = goal.budget.of(scored.totals), [target.share for target in model.targets]
        if isinstance(self.recipe, Stored):
            warnings += _warn_of_other_budget(model, amount / scored.totals[self.draw.unit])
        choice = choose(scored, self.draw, amount, shares, screen.dedupe, ledger, executor)
        facts = _facts(scored, model, choice, amount) | self.pool.facts
        _refuse_empty(facts | run)
        giving = (shard.files for shard in scored.shards if choice.given_by(shard).any())
        files = [self.pool.files[k] for k in sorted(set().union(*giving))]
        output = with_schema(self.output, files, self.pool.reader, bool(screen.chunk), executor)
        stretches = stretches_of(
            scored, choice, output, self.shuffle, folder.path.absolute(), executor.workers
        )
        parts = [part for stretch in stretches for part in stretch.parts]
        names = ["/".join(str(path).split("/")[-2:]) for part in parts for path in part.paths]
        folder.begin([*names, _MODEL, REPORT, PAGE, *([_EXCLUDED] if screen.exclusion else [])])
        with atomic_write(folder.path / _MODEL) as file:
            model.save(file)
        if screen.exclusion:
            write_log(folder.path / _EXCLUDED, scored, screen.exclusion, executor)
        copying = Copying(
            reader=self.pool.reader,
            domain_field=self.domain_field,
            chunk=screen.chunk,
            output=output,
            draw=self.draw,
            cutoffs=choice.cutoffs,
            copies=choice.copies,
            target_digests=model.target_digests,
            rates=sample_rates(scored, choice),
        )
        writing = Writing(copying, spills, [file.path for file in self.pool.files], len(parts) * self.shuffle)
        evidence = write_parts(writing, stretches, executor)
        if goal.tokenizer:
            ratio = goal.tokenizer.ratio(evidence.selected.rows().texts, model.features)
            facts["tokenizer"] = {
                "name": goal.tokenizer.name,
                "selected": round(ratio * choice.total("tokens")),
            }
        report = assess(model, evidence, [cutoff.key for cutoff in choice.cutoffs], warnings, executor.local)
        write_report(folder.path, report, facts | run)
        return folder.finish(**facts), report

    def _prepare(self, ledger: Ledger) -> tuple[Screen, Model, list[str]]:
        screen = self.goal.filters.screen(self.recipe.rule.chunk, self.executor)
        model = self.recipe.model(self.pool, self.goal, screen, ledger, self.executor)
        return screen, model, warn_of_small(model.targets)

    def _surveyor(self, model: Model, screen: Screen, ledger: Ledger) -> Surveyor:
        return Surveyor(
            self.pool, model.scorer, screen, self.draw.min_tokens, ledger, self.executor, "Rehearsing"
        )


def _facts(scored: ScoredPool, model: Model, choice: Choice, amount: int) -> JsonObject:
    facts = scored.facts()
    for unit in UNITS:
        facts[unit]["selected"] = choice.total(unit)
    facts["documents"]["filtered"] = sum(choice.filtered.values())
    targets = [
        target.facts() | {"selected": taken}
        for target, taken in zip(model.targets, choice.by_target, strict=True)
    ]
    budget = {"unit": choice.draw.unit, "amount": amount, "exhausted": choice.cutoffs[-1].exhausted}
    return facts | {"filtered": choice.filtered, "budget": budget, "targets": targets}


def _warn_of_other_budget(model: Model, share: float) -> list[str]:
    if model.budget_share is None or 1 / _FAR <= share / model.budget_share <= _FAR:
        return []
    warning = (
        f"The model was fitted to select {100 * model.budget_share:.3g}% of a pool, and this run selects "
        f"{100 * share:.3g}%. One fitted for this budget would select better."
    )
    log.warning(warning)
    return [warning]


def _name_of_unit(manifest: JsonObject) -> str:
    unit: str = manifest["budget"]["unit"]
    if unit == "tokens" and "tokenizer" in manifest["inputs"]:
        return "words and marks (--tokenizer's tokens, converted)"
    return unit


def _refuse_empty(manifest: JsonObject) -> None:
    """Raise, with the cause, if a run has selected no row."""
    documents = manifest["documents"]
    if documents["selected"]:
        return
    if documents["filtered"] == documents["read"]:
        flags = [
            _FLAGS[reason] for reason, count in manifest["filtered"].items() if count and reason in _FLAGS
        ]
        raise DsirError(
            f"Nothing was selected: no document passes the filters. Left out: {left_out(manifest)}.\n"
            f"Change {' or '.join(flags) or '--text-field'}, or check the pool."
        )
    raise DsirError(
        f"Nothing was selected: the best document is larger than the budget of "
        f"{manifest['budget']['amount']:,} {_name_of_unit(manifest)}.\n"
        "Raise the budget, or cut long rows into pieces with --chunk."
    )


def _warn_of_shortfall(manifest: JsonObject) -> None:
    budget = manifest["budget"]
    unit, amount = budget["unit"], budget["amount"]
    taken = manifest[unit]["selected"]
    name = _name_of_unit(manifest)
    if budget["exhausted"] and taken < amount:
        log.warning(
            f"Only {taken:,} of the {amount:,} {name} asked for pass the filters, and all were taken. "
            f"Left out: {left_out(manifest)}."
        )
    else:
        if taken < _FILLED * amount:
            log.warning(
                f"Only {taken / amount:.0%} of the budget is filled, because the next best document does not "
                "fit. --chunk cuts long rows into pieces."
            )
        for target in manifest["targets"]:
            if not target["selected"][unit]:
                log.warning(
                    f"Nothing was selected for {target['name']}: its best document is over its quota."
                )
