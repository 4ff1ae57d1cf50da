"""`dsir sweep`: how much of a pool to keep for a training run of a given length."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dsir.commands.run import (
    CommandConfig,
    ResultWithReport,
    Run,
    RunOptions,
    StepsResult,
    output_paths,
    run_command,
)
from dsir.errors import DsirError, UsageError, flag_of, plain_os_errors
from dsir.features.ngrams import Features
from dsir.features.subwords import BytePairs, Vocabulary
from dsir.filters.rarity import PoolCounts
from dsir.io.records import Fields
from dsir.io.sources import Data, PathLike, TargetData, is_given
from dsir.logs import Log, recording_warnings
from dsir.options import Amount, amount_of
from dsir.pipeline.budget import UNITS
from dsir.pipeline.checks import CheckJob
from dsir.pipeline.config import FitConfig, refuse_unknown_keywords
from dsir.pipeline.fair_fit import fit_fairly, score_fitted
from dsir.pipeline.heldout_text import HeldoutText, distinct_names
from dsir.pipeline.nested_budgets import CHECKED_RUNS, nested_selections, sample_selections
from dsir.pipeline.outcome import refuse_empty, summarise
from dsir.pipeline.provisional import plan_spooling
from dsir.pipeline.report import PAGE, REPORT, sample_pool, write_report
from dsir.pipeline.score import log_reuse
from dsir.pipeline.signals import signal_flag
from dsir.pipeline.spool import Spool
from dsir.pipeline.targets import is_in_tenth, warn_of_weak_signal
from dsir.pipeline.threshold import Selection, SelectionFinder
from dsir.proxies.config import ProxyConfig
from dsir.proxies.pieces import shuffled_text
from dsir.proxies.runs import BYTES_PER_TOKEN, NGRAM_STEPS, losses_by_text
from dsir.proxies.training import ProxyFactory, TrialRunner
from dsir.proxies.windows import Windows
from dsir.reporting.settings import typed_flags
from dsir.reporting.sweep import build_report
from dsir.reporting.text import OWN_TOKENS
from dsir.runtime.atomic import atomic_write
from dsir.runtime.config import Options, section, setting
from dsir.runtime.ledger import JsonObject
from dsir.runtime.output_folder import MODEL_FILE, WORK
from dsir.sampling import RowSample
from dsir.scorers.model import SelectionModel
from dsir.stores.client import without_query
from dsir.stores.url import AnyPath, to_path

log = Log(__name__)

_FITTED_EPOCHS = 4  # a model that depends on the budget is fitted for one that the run reads this often
_SAMPLED_RUNS = 5  # a budget's sample has text for this many runs; more seeds than that share some


@dataclass(frozen=True)
class SweepResult(ResultWithReport):
    """The folder `out`, the `fraction` to keep, the `command` that selects it, the `manifest` and `report`.

    Under torchrun, all but `out` are empty in every process but the first.
    """

    out: AnyPath
    fraction: float
    command: str
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class SweepConfig(CommandConfig):
    """The checked options of `dsir sweep`."""

    command: ClassVar[str] = "sweep"
    writes_report: ClassVar[bool] = True
    same_command_only: ClassVar[bool] = True
    train_tokens: int = setting("train_tokens")
    fit: FitConfig = section()  # whose budget is the one that the model is fitted for
    proxy: ProxyConfig = section()
    top_k: bool = setting("top_k")
    text_field: str | list[str] = setting("text_field")
    on_error: str = setting("on_error")
    where: list[str] = setting("where", omit=[])

    @classmethod
    def from_options(cls, options: Options, proxy: ProxyConfig) -> "SweepConfig":
        run = RunOptions.from_options(options)
        train_tokens = int(amount_of("tokens", options["train_tokens"], "--train-tokens"))
        others = [name for name in ("labels", "score_field", "model") if options[name] is not None]
        if others and options["target"] is not None:
            raise UsageError(
                f"{flag_of(others[0])} is the signal, so give the text of --target as --heldout."
            )
        flag = signal_flag(options)
        if flag != "--target" and not is_given(options["heldout"]):
            raise UsageError(
                f"With {flag}, give --heldout: text that a model should predict well, such as a benchmark."
            )
        fit = FitConfig.from_options({**options, "tokens": max(train_tokens // _FITTED_EPOCHS, 1)})
        distinct_names(fit.heldout or fit.targets, "held-out set" if fit.heldout else "target")
        return cls(
            run=run,
            train_tokens=train_tokens,
            fit=fit,
            proxy=proxy,
            top_k=bool(options["top_k"]) or fit.scorer.takes_top,
            text_field=fit.pool.reader.setting,
            on_error=fit.pool.reader.on_error,
            where=list(map(str, fit.pool.reader.where)),
        )


@plain_os_errors()
@recording_warnings()
def sweep(
    pool: Data,
    *,
    train_tokens: Amount,
    out: PathLike,
    target: TargetData | None = None,
    avoid: Data | None = None,
    labels: Data | None = None,
    label_field: str | None = None,
    label: str | None = None,
    score_field: str | None = None,
    model: PathLike | None = None,
    heldout: Data | None = None,
    per: str | None = None,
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
    top_k: bool = False,
    proxy: str = "ngram",
    size: str | None = None,
    device: str | None = None,
    steps: int | None = None,
    tokenizer: PathLike | None = None,
    repeats: int | None = None,
    seed: int = 0,
    text_field: Fields = "text",
    target_field: Fields | None = None,
    exclude_field: Fields | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **filter_options: Any,
) -> SweepResult:
    """Score a pool once, train a small model on each of several budgets, and recommend the best.

    Args:
        pool: The text to select from, as for `select`.
        train_tokens: The length of the training run, such as "300B", in words and punctuation marks unless
            `tokenizer` is given.
        out: The folder for the model, report.json and report.html.
        target, avoid, labels, label_field, label, score_field, model: The signal, as for `select`.
        heldout: The text to score the small models on. By default, a tenth of `target` that is not fitted.
            Any other signal needs it.
        per, method, features, ngrams, buckets, temperature, chunk, min_tokens, top_k: As for `select`.
        where, quality_filter, dedupe, decontaminate, exclude, **filter_options: As for `select`.
        proxy, size, device, steps: The small model and its longest run, as for `compare`.
        tokenizer: A tokenizer.json or a Hub model, whose tokens are counted and trained on.
        repeats: How many seeds to train with. By default 10, or 2 for the transformer.
        seed: Seeds the draw and the training.
        text_field, target_field, exclude_field, on_error: How to read the inputs, as for `select`.
        workers, executor, address, work_dir, overwrite, quiet: Where and how to run, as for `select`.

    Returns:
        The output folder, the fraction to keep, the command that selects it, the manifest and the report.
    """
    refuse_unknown_keywords("sweep", filter_options)
    options = dict(locals())
    proxy_config = ProxyConfig.from_options(options, ngram_repeats=10, transformer_repeats=2)
    with proxy_config.started() as new_proxy:
        if new_proxy is None:
            return SweepResult(to_path(out), 0.0, "", {}, {})
        finished = run_command(SweepConfig.from_options(options, proxy_config), partial(_steps, new_proxy))
    log.repeat(finished.report["warnings"])  # of a run that had finished before
    best = finished.report["recommended"]
    return SweepResult(finished.out, best["fraction"], best["command"], finished.manifest, finished.report)


def _steps(new_proxy: ProxyFactory, config: SweepConfig, run: Run) -> StepsResult:
    fit = config.fit
    proxy = config.proxy
    draw = fit.draw(proxy.seed, config.top_k)

    # 1. Fit a model or load one, and read the held-out text.
    filters = fit.filters.build()
    spool = Spool(run.spill_folder.folder)
    to_check = replace(fit, budget=replace(fit.budget, tokens=Fraction(CHECKED_RUNS * config.train_tokens)))
    planner = partial(plan_spooling, to_check, filters, draw, spool, run.ledger, run.executor)
    fitted = fit_fairly(fit, filters, run.ledger, run.executor, planner)
    model = fitted.model
    warn_of_weak_signal(model)
    heldout = _read_heldout(fit, model, run)

    # 2. Score every document, and find the cut-off of each budget.
    scored = score_fitted(fit, filters, fitted, {}, run.ledger, run.executor)
    log_reuse([scored], run.folder.was_used)
    scored.skipped.warn("the pool")
    checking = CheckJob(fit.pool.reader, model.chunk, model.contamination(fit.filters.decontaminate), draw)
    finder = SelectionFinder(scored, checking, run.ledger, spool, run.executor)
    pool_tokens = scored.matching_totals["tokens"]
    shares = [target.share for target in model.targets]
    selections = nested_selections(finder, pool_tokens, _own_train_tokens(config, run), shares)
    refuse_empty(summarise(model, selections[Fraction(1)], fit, pool_tokens) | run.record)

    # 3. Sample and tokenize the text of each budget.
    longest = proxy.longest_spec(NGRAM_STEPS)
    max_bytes = BYTES_PER_TOKEN * longest.tokens * min(proxy.repeats, _SAMPLED_RUNS)
    samples = sample_selections(
        selections, max_bytes, checking, heldout.leaks, spool, run.ledger, run.executor
    )
    if len(samples) < 2:
        raise DsirError(
            "There is no choice to make: fewer than two budgets have text of their own to train on.\n"
            "Add text to the pool, loosen the filters, or cut long rows into pieces with --chunk."
        )
    vocabulary = fit.budget.tokenizer or BytePairs([shuffled_text(samples[max(samples)], proxy.seed)])
    tokenize = partial(_tokenized, vocabulary, longest.context, proxy.seed)
    budgets = []
    texts = []
    for fraction, text in zip(samples, run.executor.local.call_each(tokenize, samples.values()), strict=True):
        budgets.append(_budget_row(config, model, fraction, selections[fraction], text))
        texts.append(replace(text, run_shares=np.array([1 / budgets[-1]["epochs"]])))
    del samples

    # 4. Train on each budget, which is shrunk as much as the run is.
    spec = longest.standing_for(budgets[0]["epochs"] * budgets[0]["bytes"] * texts[0].tokens_per_byte[0])
    scored_text = Windows.of(heldout.texts, vocabulary, spec.context)
    with proxy.training_threads(run.executor.local) as threads:
        runner = TrialRunner(spec, vocabulary.size, new_proxy, run.ledger, threads)
        span = round(spec.thinning * spec.windows)
        losses = losses_by_text(runner, texts, span, scored_text, proxy, "Training")

    # 5. Write the model and the report.
    summary = {
        "train_tokens": config.train_tokens,
        "token_unit": fit.budget.tokenizer.name if fit.budget.tokenizer else OWN_TOKENS,
        "judged_on": "heldout" if fit.heldout else "tenth",
        "proxy": proxy.for_report(spec, vocabulary.size),
    }
    command = partial(_select_command, config)
    report = build_report(summary, budgets, _heldout_shares(fit, model), losses, command)
    run.folder.begin([MODEL_FILE, REPORT, PAGE])
    with atomic_write(run.folder.path / MODEL_FILE) as file:
        model.save(file)
    typed = {name: value for name, value in run.record["settings"].items() if name != "tokens"}
    write_report(run.folder.path, report, {"settings": typed}, "sweep.html")
    return StepsResult(scored.for_manifest() | fit.pool.for_manifest(), report)


def _own_train_tokens(config: SweepConfig, run: Run) -> int:
    """Return the length of the run in dsir's tokens, in which the pool is counted."""
    tokenizer = config.fit.budget.tokenizer
    if tokenizer is None:
        return config.train_tokens
    texts = sample_pool(config.fit.pool, None, run.executor)[0].rows().texts
    return max(round(config.train_tokens / tokenizer.ratio(texts, Features())), 1)


def _read_heldout(fit: FitConfig, model: SelectionModel, run: Run) -> HeldoutText:
    """Read --heldout, or else the tenth of each target that the model was not fitted on."""
    pool_words = model.pool_words or PoolCounts.unknown()
    if fit.heldout:
        for name in {source.name for source in fit.heldout} & {target.name for target in model.targets}:
            log.warning(f"The model was fitted on {name}, which favours small budgets. Hold out other text.")
        return HeldoutText.read(fit.heldout, pool_words, run.executor)
    for target in model.targets:
        if target.in_sample:
            raise DsirError(
                f"No tenth of the target {target.name} is held out, since it has few rows or the features "
                "are `reference`. Text that was fitted would favour small budgets.\n"
                "Give other text of its kind as --heldout."
            )
    return HeldoutText.read(fit.targets, pool_words, run.executor, only=is_in_tenth)


def _heldout_shares(fit: FitConfig, model: SelectionModel) -> dict[str, float]:
    """Return how much each held-out set counts. A target counts as much as it does in the selection."""
    if fit.heldout:
        return {source.name: 1.0 for source in fit.heldout}
    pairs = zip(fit.targets, model.heldout, strict=True)
    return {source.name: source.share or counts.tokens for source, counts in pairs}


def _tokenized(vocabulary: Vocabulary, context: int, seed: int, pieces: RowSample) -> Windows:
    return Windows.of([shuffled_text(pieces, seed)], vocabulary, context)


def _budget_row(
    config: SweepConfig, model: SelectionModel, fraction: Fraction, selection: Selection, text: Windows
) -> JsonObject:
    """Return what the report says of a budget, given a sample of its `text`."""
    row: JsonObject = {"fraction": float(fraction)} | {unit: selection.total(unit) for unit in UNITS}
    if config.fit.budget.tokenizer:
        row["tokens"] = round(row["bytes"] * text.tokens_per_byte[0])
    row["epochs"] = config.train_tokens / row["tokens"]
    min_scores = [target["min_score"] for target in summarise(model, selection, config.fit, None)["targets"]]
    row["min_score"] = min_scores[0] if len(min_scores) == 1 else min_scores
    if None in min_scores:
        row["min_score"] = None
    return row


def _select_command(config: SweepConfig, fraction: float) -> str:
    """Return the command that selects a `fraction` of the pool with the sweep's model and scores."""
    fit = config.fit
    out, work = output_paths(config)
    flags: dict[str, object] = {
        "model": out / MODEL_FILE,
        "fraction": np.format_float_positional(fraction, trim="-"),
    }
    if fit.budget.per:
        flags["per"] = fit.budget.per
    flags |= {"where": config.where, **fit.filters.values}
    for name in ("dedupe", "decontaminate"):
        is_on = getattr(fit.filters, name)
        if is_on != (fit.scorer.feature_kind != "reference"):
            flags[name if is_on else f"no_{name}"] = True
    flags["exclude"] = [without_query(name) for source in fit.filters.exclude for name in source.names]
    if fit.filters.exclude and not fit.filters.exclude[0].reader.all_strings:
        flags["exclude_field"] = fit.filters.exclude[0].reader.setting
    flags["top_k"] = config.top_k and not fit.scorer.takes_top
    usual = {"seed": 0, "text_field": "text", "on_error": "fail"}
    given = {"seed": config.proxy.seed, "text_field": config.text_field, "on_error": config.on_error}
    flags |= {name: value for name, value in given.items() if value != usual[name]}
    flags |= {"work_dir": work if config.run.work_dir else out / WORK, "out": "selected"}
    typed = [flag for name, value in flags.items() for flag in typed_flags(name, value)]
    return " ".join(["dsir select", shlex.join(map(without_query, fit.pool.names)), *typed])
