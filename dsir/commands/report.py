"""`dsir report`: how close any selection is to a target, whatever made it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dsir.commands.run import Displayed, executor_of, folder_places
from dsir.errors import plain_os_errors
from dsir.features.ngrams import Features
from dsir.io.records import Fields, Reader, domain_field_of
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Data, PathLike, Source, TargetData, in_use
from dsir.pipeline.candidates import NOT_TAKEN
from dsir.pipeline.gathering import gather
from dsir.pipeline.report import PAGE, REPORT, assess, write_report
from dsir.pipeline.targets import Targets, TargetSet, warn_of_small
from dsir.reporting import kl
from dsir.reporting.samples import ReportSamples
from dsir.runtime.atomic import read_json
from dsir.runtime.executor import Threads
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.output_folder import OutputFolder
from dsir.scorers import match
from dsir.scorers.model import Model
from dsir.stores.url import AnyPath

_BUCKETS = 1 << 16


@dataclass(frozen=True)
class ReportResult(Displayed):
    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)


@plain_os_errors()
def report(
    selected: Data,
    *,
    pool: Data,
    target: TargetData,
    out: PathLike,
    heldout: Data | None = None,
    features: str = "fast",
    text_field: Fields = "text",
    selected_field: Fields | None = None,
    target_field: Fields | None = None,
    domain_field: str | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> ReportResult:
    """Write report.json and report.html on `selected` to `out`. The keywords are `dsir report`'s options."""
    reader, runner = Reader.of(text_field, on_error), executor_of(executor, address, workers, quiet)
    domain_field, shape = domain_field_of(domain_field), Features(features, buckets=_BUCKETS)
    targets = Targets.find(target, heldout, reader, target_field)
    chosen, source = (
        Source.find(selected, reader.on(selected_field, "--selected-field")),
        Source.find_pool(pool, reader),
    )
    path, work = folder_places(out, work_dir, [chosen, source, *targets.sources, *targets.heldout])
    settings = {"features": features, "text_field": reader.setting, **targets.settings, "on_error": on_error}
    files = {"selected": chosen.identity, "pool": source.identity, **targets.inputs}
    settings |= in_use(selected_field=selected_field and chosen.reader.setting, domain_field=domain_field)
    run = {"command": "report", "settings": settings, "inputs": files}
    with OutputFolder(path, work, run, overwrite, only_its_kind=True) as folder, runner.sharing(path, work):
        manifest, found = folder.finished(), read_json(path / REPORT)
        if manifest is None or found is None:
            wanted = targets.read(shape, True, None, runner)
            gathered = gather(
                chosen, source, domain_field, wanted.digests, folder.identity, Ledger(work), runner
            )
            found, facts = _report(*gathered, wanted, shape, runner.local)
            folder.begin([REPORT, PAGE])
            write_report(folder.path, found, facts | run)
            manifest = folder.finish(**facts, **source.facts)
    SkippedRecords.in_manifest(manifest).warn("the selection and the pool")
    return ReportResult(path, manifest, found)


def _report(
    evidence: ReportSamples, sums: JsonObject, targets: TargetSet, features: Features, threads: Threads
) -> tuple[JsonObject, JsonObject]:
    selected, random = evidence.selected.rows(), evidence.pool.rows()
    counts = features.zeros()
    features.extract(random.texts, fresh=True, counts=counts)
    # The selector's scores are unknown, so rows are ranked by how like the target they are.
    model = Model(
        method="match",
        features=features,
        min_tokens=0,
        targets=targets.targets,
        tables=np.array([match.likeness(wanted, counts) for wanted in targets.counts]),
        target_counts=targets.counts,
        pool_counts=counts,
        pool_skipped=0,
        judge=kl.KL_FEATURES,
        heldout_counts=targets.judged,
        fitted_on="",
        yardsticks=targets.yardsticks,
        target_digests=targets.digests,
        usual_novelty=match.usual_novelty(features.ngrams, targets.novelty),
    )
    for pile in (selected, random):
        log_weights = model.scorer.score(pile.texts, model.tables)[0].T
        pile.columns |= {"log_weights": log_weights, "taker": log_weights.argmax(axis=1)}
        pile.columns["verdict"] = np.zeros(len(pile), np.uint8)
    random["taker"][random["unselected"]] = NOT_TAKEN
    found = assess(model, evidence, [None] * len(model.targets), warn_of_small(model.targets), threads)
    return found, sums | {"targets": [target.facts() for target in model.targets]}
