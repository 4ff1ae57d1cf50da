"""`dsir select`: fit a model, score the pool, find the cut-off, write the selected rows, and report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, ClassVar

import pyarrow as pa

from dsir.commands.run import (
    CommandConfig,
    ResultWithReport,
    Run,
    RunOptions,
    StepsResult,
    output_paths,
    run_command,
)
from dsir.errors import DsirError, UsageError, plain_os_errors
from dsir.io.records import Fields, domain_field_of
from dsir.io.sources import Data, PathLike, Paths, TargetData, path_names
from dsir.logs import Log, recorded_warnings, recording_warnings
from dsir.options import Amount, whole_number
from dsir.pipeline.candidates import Draw
from dsir.pipeline.checks import CheckJob
from dsir.pipeline.config import FitConfig, refuse_unknown_keywords
from dsir.pipeline.drop_logs import COPIES_LOG, LEAKS_LOG, write_log_pieces
from dsir.pipeline.dry_run import forecast, try_draw
from dsir.pipeline.fair_fit import fit_fairly, score_fitted
from dsir.pipeline.layout import OutputConfig
from dsir.pipeline.outcome import refuse_empty, summarise, warn_of_other_budget, warn_of_shortfall
from dsir.pipeline.provisional import plan_spooling
from dsir.pipeline.report import REPORT, build_report, write_report
from dsir.pipeline.score import log_reuse
from dsir.pipeline.score_cache import find_score_caches
from dsir.pipeline.scored import ScoredPool
from dsir.pipeline.selection_files import SelectionWriter
from dsir.pipeline.spool import Spool
from dsir.pipeline.subword_sizes import subword_sizes
from dsir.pipeline.targets import warn_of_weak_signal
from dsir.pipeline.threshold import Selection, SelectionFinder
from dsir.pipeline.update import EarlierSelection, keep_sketches
from dsir.runtime.atomic import read_json
from dsir.runtime.config import Options, record_of, section, setting, unrecorded
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.output_folder import MANIFEST, MODEL_FILE
from dsir.scorers.model import SelectionModel
from dsir.stores.url import AnyPath, to_path

log = Log(__name__)


@dataclass(frozen=True)
class SelectResult(ResultWithReport):
    """The folder `out`, and the contents of its `manifest` and `report`. A dry run has only a `forecast`."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    forecast: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class SelectConfig(CommandConfig):
    """The checked options of `dsir select`."""

    command: ClassVar[str] = "select"
    writes_report: ClassVar[bool] = True
    writes_card: ClassVar[bool] = True
    fit: FitConfig = section()
    seed: int = setting("seed")
    top_k: bool = setting("top_k")
    output: OutputConfig = section()
    text_field: str | list[str] = setting("text_field")
    on_error: str = setting("on_error")
    where: list[str] = setting("where", omit=[])
    domain_field: str | None = setting("domain_field", omit=None)
    shuffle: bool = setting("shuffle", omit=False)
    score_folders: list[AnyPath] = unrecorded()  # they only save work
    update: bool = unrecorded()

    @classmethod
    def from_options(cls, options: Options) -> "SelectConfig":
        run = RunOptions.from_options(options)
        seed = whole_number("--seed", options["seed"])
        domain_field = domain_field_of(options["domain_field"])
        OutputConfig.check(options)
        if options["scores"] is not None and options["model"] is None:
            raise UsageError("--scores needs the --model that made them.")
        score_folders = [to_path(name) for name in path_names(options["scores"] or ())]
        if any(folder.resolve() == to_path(run.out).resolve() for folder in score_folders):
            raise UsageError("--out is the folder of --scores, which would be lost. Choose another --out.")
        if options["update"]:
            _check_update(options)
        fit = FitConfig.from_options(options)
        return cls(
            run=run,
            fit=fit,
            seed=seed,
            top_k=bool(options["top_k"]) or fit.scorer.takes_top,
            output=OutputConfig.from_options(options, fit.pool),
            text_field=fit.pool.reader.setting,
            on_error=fit.pool.reader.on_error,
            where=list(map(str, fit.pool.reader.where)),
            domain_field=domain_field,
            shuffle=bool(options["shuffle"]),
            score_folders=score_folders,
            update=bool(options["update"]),
        )

    @property
    def draw(self) -> Draw:
        return self.fit.draw(self.seed, self.top_k)

    @property
    def is_update(self) -> bool:
        return self.update

    @property
    def inputs_outside_out(self) -> object:
        """An update may be given the model that is in --out, which it leaves as it is."""
        model_file = self.fit.model_file
        if (
            self.update
            and model_file
            and to_path(model_file.path) == to_path(self.run.out).resolve() / MODEL_FILE
        ):
            return replace(self, fit=replace(self.fit, model_file=None))
        return self

    @property
    def keeps_sketches(self) -> bool:
        """Whether this same command could be given again with --update, and would then look for copies."""
        fit = self.fit
        return bool(
            fit.budget.min_score and (fit.model_file or fit.quality.score_field) and fit.filters.dedupe
        )


def _check_update(options: Options) -> None:
    if options["min_score"] is None or (options["model"] is None and options["score_field"] is None):
        raise UsageError(
            "--update needs fixed scores and a fixed cut-off, to judge new rows as the earlier ones were."
            "\nGive --model (a selection has its own, model.npz) or --score-field, and --min-score."
        )
    if options["overwrite"]:
        raise UsageError("--update keeps the earlier parts, and --overwrite replaces them. Give one of them.")


@plain_os_errors()
@recording_warnings()
def select(
    pool: Data,
    *,
    out: PathLike,
    target: TargetData | None = None,
    avoid: Data | None = None,
    labels: Data | None = None,
    label_field: str | None = None,
    label: str | None = None,
    score_field: str | None = None,
    model: PathLike | None = None,
    scores: Paths | None = None,
    heldout: Data | None = None,
    docs: Amount | None = None,
    tokens: Amount | None = None,
    bytes: Amount | None = None,
    fraction: Amount | None = None,
    min_score: float | Sequence[float] | None = None,
    per: str | None = None,
    tokenizer: PathLike | None = None,
    method: str | None = None,
    features: str | None = None,
    ngrams: int | None = None,
    buckets: int | None = None,
    temperature: float | None = None,
    chunk: int | None = None,
    min_tokens: int | None = None,
    where: str | Sequence[str] | None = None,
    quality_filter: bool = False,
    dedupe: bool | None = None,
    decontaminate: bool | None = None,
    exclude: Data | None = None,
    seed: int = 0,
    top_k: bool = False,
    format: str | None = None,
    compress: str | None = None,
    shard_size: Amount | None = None,
    shuffle: bool = False,
    update: bool = False,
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
    **filter_options: Any,
) -> SelectResult:
    """Write the best documents of `pool` to the folder `out`.

    Calling again with the same arguments resumes the run, or returns its result if it has finished. Give one
    signal: `target`, `labels`, `score_field` or `model`. Give one budget: `docs`, `tokens`, `bytes`,
    `fraction` or `min_score`.

    Args:
        pool: The text to select from: paths, patterns, URLs, `hf:` names, Datasets, tables or `Texts`.
        out: The folder to write.
        target: Examples of the wanted text, given as `pool` is, or a dict from each input to its share.
        avoid: Examples of unwanted text. The score is then a classifier's probability of `target`.
        labels: Rows with a score or a class, given as `pool` is. The score is the predicted label.
        label_field: The field of `labels` that holds the score or the class.
        label: The wanted class, of `labels` or of a fastText `model`. The score is its probability.
        score_field: A field of the pool that already holds each row's score.
        model: A model from `fit`, or a fastText classifier (.bin or .ftz).
        scores: Folders that `score` wrote with that model. Their scores are reused.
        heldout: Text like the target's, for the report to measure by. By default, a tenth of the target.
        docs: The budget in documents, such as 5000 or "10M".
        tokens: The budget in tokens, which are words and punctuation marks unless `tokenizer` is given.
        bytes: The budget in UTF-8 bytes of text, such as "40GB".
        fraction: The budget as a share of the pool's tokens.
        min_score: A fixed cut-off as the budget. Targets with shares each need their own.
        per: A field, such as a topic. Each of its values gets its share of the budget.
        tokenizer: A tokenizer.json or a Hub model, whose tokens are counted, for the budget too.
        method: The scorer: "match" (the default), or "dsir" for the DSIR paper's.
        features: "fast" (the default), or "reference" for the paper's tokens and hash.
        ngrams: The longest n-grams to count. By default, 2.
        buckets: How many buckets n-grams are hashed into. By default 65,536, or 10,000 for "dsir".
        temperature: Divides the scores, so higher is nearer to random. By default 0.03, or 1 for "dsir".
        chunk: Cut rows into chunks of this many words, and select among the chunks.
        min_tokens: Drop shorter documents. By default 0, or 100 for "dsir".
        where: Conditions on fields, such as "language = en". Only rows that meet all count as the pool.
        quality_filter: Drop documents that fail the DSIR paper's quality rules.
        dedupe: Drop documents that have most of their text in better ones, and still fill the budget.
        decontaminate: Drop rows that contain an example of `target`, `heldout` or `exclude`. Both are on by
            default, unless `features` is "reference".
        exclude: More examples to keep out. A row that shares 13 consecutive words with one is dropped too.
        seed: Seeds the draw and the shuffle.
        top_k: Take the highest scores instead of sampling. Every signal but a `target` without `avoid` does
            so anyway, unless a `temperature` is given.
        format: "jsonl" or "parquet". By default, Parquet only if all of the pool is.
        compress: "none", "gzip" or "zstd". By default none, or Snappy inside Parquet.
        shard_size: The size of each file before compression, such as "500MB". By default, 128 MB.
        shuffle: Write the rows in a random order, across all files.
        update: Add the rows of the pool's new files to the selection in `out`, whose parts stay as they are.
            So does its report. It needs `min_score`, and `model` or `score_field`.
        dry_run: Write nothing, and estimate the result from a sample.
        text_field: The field that holds the pool's text, such as "meta.body", or several to join.
        target_field: The same for `target`, `avoid`, `labels` and `heldout`. By default, `text_field`.
        exclude_field: The same for `exclude`. By default a row's text field, or else all its strings.
        domain_field: The field that names a row's domain, for the report.
        on_error: "fail" stops at a bad record or a damaged file, and "skip" counts it and goes on.
        workers: How many cores to use. By default all, within the process's CPU and memory limits.
        executor: "local" for threads, or "ray".
        address: A Ray cluster's HOST:PORT, or "auto". It implies `executor="ray"`.
        work_dir: Where finished work is kept, to resume or reuse. By default, inside `out`.
        overwrite: Replace what another run wrote to `out`.
        quiet: Show no progress.
        **filter_options: The options of any other filters in `dsir.filters.FILTERS`.

    Returns:
        The output folder, with its manifest and its report.
    """
    refuse_unknown_keywords("select", filter_options)
    config = SelectConfig.from_options(locals())
    if dry_run:
        return _dry_run(config)
    finished = run_command(config, _steps)
    refuse_empty(finished.manifest)
    if "updates" not in finished.manifest:
        log.repeat(finished.report.get("warnings", ()))  # of a run that had finished before
    return SelectResult(*finished)


def _steps(config: SelectConfig, run: Run) -> StepsResult:
    """Select from the whole pool, or under --update from its new files."""
    base = run.folder.base
    if base is None:
        return _select(config, run, None)
    earlier = EarlierSelection.checked(run.folder.path, base, config.fit, run.record)
    fit = earlier.for_new_files(config.fit)
    earlier.refuse_changed_parts(run.folder.changed_outputs(base))
    if fit.pool.files:
        return _select(replace(config, fit=fit), run, earlier)
    log.info("The pool has no new file, so nothing is added to %s.", run.folder.path)
    earlier.begin(run.folder, [])
    write_log_pieces(run.folder.path, list(earlier.log_sizes), [], earlier.log_sizes)
    return StepsResult(earlier.summary, read_json(run.folder.path / REPORT))


def _select(config: SelectConfig, run: Run, earlier: EarlierSelection | None) -> StepsResult:
    fit = config.fit
    caches = {}
    if config.score_folders and fit.model_file:
        caches = find_score_caches(config.score_folders, fit.pool, run.record, fit.model_file.fitted_chunk)

    # 1. Fit a model, or load one. Guess from a sample which rows could be selected.
    filters = fit.filters.build()
    spool = Spool(run.spill_folder.folder)
    planner = partial(plan_spooling, fit, filters, config.draw, spool, run.ledger, run.executor)
    fitted = fit_fairly(fit, filters, run.ledger, run.executor, None if caches else planner)
    model = fitted.model
    warn_of_weak_signal(model)
    if earlier:
        earlier.check_examples(model)

    # 2. Score and filter every document, and keep those rows in the spool.
    scored = score_fitted(fit, filters, fitted, caches, run.ledger, run.executor, may_be_empty=bool(earlier))
    log_reuse([scored], (run.folder.was_used and not earlier) or bool(caches))

    # 3. Find the cut-off that fills the budget without the leaks and the copies.
    job = CheckJob(
        reader=fit.pool.reader,
        chunk=model.chunk,
        contamination=model.contamination(fit.filters.decontaminate),
        draw=config.draw,
        tokenizer=fit.budget.tokenizer,
        keeps_sketches=config.keeps_sketches,
        earlier=earlier.sketches(fit.pool, run.ledger, run.executor)
        if earlier and config.draw.dedupe
        else None,
    )
    selection, summary = _fill_budget(fit, model, scored, job, spool, run)
    scored.skipped.warn("the pool")
    if not earlier:
        refuse_empty(summary | run.record)
        warn_of_shortfall(summary | run.record)

    # 4. Write the selected rows.
    written = SelectionWriter(
        pool=fit.pool,
        output=config.output,
        shuffle=config.shuffle,
        domain_field=config.domain_field,
        folder=run.folder,
        spill_folder=run.spill_folder,
        executor=run.executor,
    ).write(model, selection, job, earlier)
    whole = earlier.with_added(summary, len(fit.pool.files), written.parts) if earlier else summary
    if config.keeps_sketches:
        keep_sketches(whole | run.record, job, selection, fit.pool, run.ledger, run.executor)

    # 5. Report. An update has no sample of the earlier files, and leaves the first run's report.
    if earlier:
        return StepsResult(whole, read_json(run.folder.path / REPORT))
    pa.default_memory_pool().release_unused()  # or the report's memory would come on top of Arrow's
    cutoffs = [
        None if cutoff.exhausted.all() else target["min_score"]
        for cutoff, target in zip(selection.cutoffs, summary["targets"], strict=True)
    ]
    tallies = written.tallies[LEAKS_LOG], written.tallies[COPIES_LOG]
    sources = [file.path for file in fit.pool.files]
    report = build_report(model, written.samples, tallies, cutoffs, sources, run.executor.local)
    write_report(run.folder.path, report, summary | run.record)
    return StepsResult(whole, report)


def _fill_budget(
    fit: FitConfig, model: SelectionModel, scored: ScoredPool, job: CheckJob, spool: Spool, run: Run
) -> tuple[Selection, JsonObject]:
    """Return the selection, and what the manifest says of it."""
    budget = fit.budget
    finder = SelectionFinder(scored, job, run.ledger, spool, run.executor)
    amount = subwords = None
    if budget.min_score:
        selection = finder.above(fit.min_keys)
    else:
        tokenizer = budget.counting_tokenizer
        if tokenizer and budget.fraction != 1:  # all of the pool is the same in any unit
            subwords = subword_sizes(fit, tokenizer, model, job.draw, scored, run.ledger, run.executor)
        amount = subwords.amount(budget) if subwords else budget.exact_amount(scored.matching_totals)
        total = subwords.of_groups.sum() if subwords else scored.matching_totals[budget.unit]
        if fit.model_file:
            warn_of_other_budget(model, amount / total)
        selection = finder.filling(amount, [target.share for target in model.targets], subwords)
    return selection, summarise(model, selection, fit, amount, subwords) | fit.pool.for_manifest()


def _dry_run(config: SelectConfig) -> SelectResult:
    """Fit, and estimate the rest. Only samples are read, so all of it runs on this machine."""
    fit = config.fit
    out, work = output_paths(config)
    if config.update and (base := read_json(out / MANIFEST)) and base["command"] == config.command:
        fit = EarlierSelection.checked(out, base, fit, record_of(config)).for_new_files(fit)
        if not fit.pool.files:
            raise DsirError(f"The pool has no file that {out} lacks, so there is nothing to estimate.")
    with TemporaryDirectory(prefix="dsir-") as temporary, config.run.executor as executor:
        ledger = Ledger(Path(temporary) if config.run.work_dir is None else work)
        start = perf_counter()
        filters = fit.filters.build()
        fitted = fit_fairly(fit, filters, ledger, executor.local)
        model = fitted.model
        warn_of_weak_signal(model)
        fit_seconds = perf_counter() - start - fitted.probe_seconds  # the forecast includes the probes
        trial = try_draw(fit, model, filters, config.draw, ledger, executor.local, fitted.heads_are_fair)
        output = config.output.for_reader(fit.pool.reader)
        estimates = forecast(
            fit, model, filters, config.draw, trial, output, config.shuffle, executor.workers
        )
    estimates["seconds"] += fit_seconds
    return SelectResult(out, {}, {}, estimates | {"warnings": recorded_warnings()})
