"""`dsir report`: measure how close any selection is to a target, whatever made the selection."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from dsir.commands.run import CommandConfig, ResultWithReport, Run, RunOptions, StepsResult, run_command
from dsir.errors import plain_os_errors
from dsir.features.documents import Documents
from dsir.features.ngrams import Features, token_counts
from dsir.filters.contamination import CONTAMINATED, EXCLUDED, Contamination
from dsir.filters.indexing import read_examples
from dsir.filters.rarity import PoolCounts
from dsir.io.records import Fields, Reader, domain_field_of
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Data, PathLike, Source, TargetData
from dsir.logs import Log, recording_warnings
from dsir.pipeline.audit import audit
from dsir.pipeline.candidates import NOT_SELECTED
from dsir.pipeline.config import (
    exclusions_record,
    fields_record,
    files_record,
    find_exclude,
    find_targets_and_heldout,
    shares_record,
)
from dsir.pipeline.report import PAGE, REPORT, build_report, sample_files, write_report
from dsir.pipeline.targets import TargetCounts, TargetReader, warn_of_weak_signal
from dsir.reporting import kl
from dsir.reporting.samples import ReportSamples
from dsir.runtime.config import Options, input_files, setting
from dsir.scorers.match import MatchScorer, relevance, usual_novelty
from dsir.scorers.model import SelectionModel
from dsir.stores.url import AnyPath

log = Log(__name__)


@dataclass(frozen=True)
class ReportResult(ResultWithReport):
    """The folder `out`, and the contents of its `manifest` and `report`."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class ReportConfig(CommandConfig):
    """The checked options of `dsir report`."""

    command: ClassVar[str] = "report"
    writes_report: ClassVar[bool] = True
    same_command_only: ClassVar[bool] = True
    selected: Source = input_files("selected", files_record)
    pool: Source = input_files("pool", files_record)
    targets: list[Source] = input_files("target", shares_record)
    heldout: list[Source] = input_files("heldout", fields_record)
    exclude: list[Source] = input_files("exclude", exclusions_record)
    features: Features = setting("features", encode=lambda features: features.kind)
    text_field: str | list[str] = setting("text_field")
    target_field: str | list[str] = setting("target_field")
    on_error: str = setting("on_error")
    selected_field: str | list[str] | None = setting("selected_field", omit=None)
    domain_field: str | None = setting("domain_field", omit=None)

    @classmethod
    def from_options(cls, options: Options) -> "ReportConfig":
        reader = Reader.of(options["text_field"], options["on_error"])
        target_reader = reader.on(options["target_field"], "--target-field")
        selected_reader = reader.on(options["selected_field"], "--selected-field")
        run = RunOptions.from_options(options)
        features = Features(options["features"], buckets=MatchScorer.default_buckets)
        domain_field = domain_field_of(options["domain_field"])
        targets, heldout = find_targets_and_heldout(options, target_reader)
        return cls(
            run=run,
            selected=Source.find(options["selected"], selected_reader),
            pool=Source.find_pool(options["pool"], reader),
            targets=targets,
            heldout=heldout,
            exclude=find_exclude(options, reader, [*targets, *heldout]),
            features=features,
            text_field=reader.setting,
            target_field=target_reader.setting,
            on_error=reader.on_error,
            selected_field=selected_reader.setting if options["selected_field"] else None,
            domain_field=domain_field,
        )


@plain_os_errors()
@recording_warnings()
def report(
    selected: Data,
    *,
    pool: Data,
    target: TargetData,
    out: PathLike,
    heldout: Data | None = None,
    exclude: Data | None = None,
    features: str = "fast",
    text_field: Fields = "text",
    selected_field: Fields | None = None,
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
) -> ReportResult:
    """Compare a selection with random rows of its pool, and write report.json and report.html to `out`.

    Args:
        selected: The selection, from dsir or from another tool, given as a pool is.
        pool: The text that it was selected from. Only a sample of a large pool is read.
        target: Examples of the text that was wanted, or a dict from each input to its share.
        out: The folder to write.
        heldout: Text like the target's, to measure by. By default, a tenth of the target.
        exclude: More examples. Rows that `select` would drop for them count as leaks.
        features: "fast", or "reference" for the DSIR paper's tokens and hash.
        selected_field: The field that holds the text in `selected`. By default, `text_field`.
        text_field, target_field, exclude_field, domain_field, on_error: As for `select`.
        workers, executor, address, work_dir, overwrite, quiet: Where and how to run, as for `select`.

    Returns:
        The output folder, with its manifest and its report.
    """
    finished = run_command(ReportConfig.from_options(locals()), _steps)
    log.repeat(finished.report.get("warnings", ()))  # of a run that had finished before
    return ReportResult(*finished)


def _steps(config: ReportConfig, run: Run) -> StepsResult:
    targets = TargetReader(config.features, True, None, run.executor).read_targets(
        config.targets, config.heldout
    )
    samples, summary = sample_files(
        config.selected, config.pool, config.domain_field, targets.digests, run.ledger, run.executor
    )
    pool_words = PoolCounts.of(samples.pool.rows().texts, samples.pool.rows()["key"])
    tallies = audit(config.selected, _contamination(config, pool_words, run), run.ledger, run.executor)
    model = replace(_rank_samples(samples, targets, config.features), pool_words=pool_words)
    warn_of_weak_signal(model)
    SkippedRecords.in_manifest(summary).warn("the selection and the pool")
    sources = [file.path for file in (*config.selected.files, *config.pool.files)]
    figures = build_report(model, samples, tallies, [None] * len(model.targets), sources, run.executor.local)
    summary["targets"] = [target.for_manifest() for target in model.targets]
    run.folder.begin([REPORT, PAGE])
    write_report(run.folder.path, figures, summary | run.record)
    return StepsResult(summary | config.pool.for_manifest(), figures)


def _contamination(config: ReportConfig, pool_words: PoolCounts, run: Run) -> Contamination:
    """Index the examples as `select` would."""
    of_targets = read_examples([*config.targets, *config.heldout], CONTAMINATED, pool_words, run.executor)
    excluded = read_examples(config.exclude, EXCLUDED, pool_words, run.executor)
    return Contamination((*of_targets, *excluded), decontaminate=True)


def _rank_samples(samples: ReportSamples, targets: TargetCounts, features: Features) -> SelectionModel:
    """Score both samples by relevance, since the selector's scores are unknown. Returns the model used."""
    pool = samples.pool.rows()
    pool_counts = features.zeros()
    features.extract(pool.texts, fresh=True, counts=pool_counts)
    tables = np.array([relevance(counts, pool_counts) for counts in targets.counts])
    scorer = MatchScorer(features, tables, usual_novelty(features, targets.novelty))
    for rows in (samples.selected.rows(), pool):
        log_weights = scorer.score(Documents.of(rows.texts))[0].T
        rows.columns |= {"log_weights": log_weights, "target": log_weights.argmax(axis=1)}
        rows.columns["tokens"] = token_counts(rows.texts)
        rows.columns["drop_reason"] = np.zeros(len(rows), np.uint8)
    pool["target"][pool["unselected"]] = NOT_SELECTED
    return SelectionModel(
        scorer=scorer,
        features=features,
        targets=targets.summaries,
        target_counts=targets.counts,
        pool_counts=pool_counts,
        kl_features=kl.KL_FEATURES,
        heldout=targets.heldout,
        target_digests=targets.digests,
    )
