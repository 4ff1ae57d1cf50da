"""`dsir mix`: a weight for each domain, and evidence of whether the weights help."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from dsir.commands.run import ResultWithReport, executor_of, folder_places
from dsir.errors import DsirError, UsageError, needs_extra, plain_os_errors
from dsir.features.subwords import Tokenizer
from dsir.io.records import Fields, Reader
from dsir.io.sources import (
    Data,
    NamedData,
    PathLike,
    Paths,
    Source,
    TargetData,
    find_targets,
    in_use,
    is_given,
    path_names,
)
from dsir.mixture.clusters import Clusters
from dsir.mixture.domains import MOST, Domains
from dsir.mixture.options import Bounds, Method, Pins
from dsir.mixture.samples import read_targets, sample_domains
from dsir.mixture.search import Study
from dsir.mixture.weights import CLUSTERS, WEIGHTS, Weights
from dsir.options import Amount, whole_number
from dsir.pipeline.report import PAGE, REPORT, sample_pool, write_report
from dsir.proxies.ngram import Ngrams
from dsir.proxies.training import Proxy, Shape
from dsir.runtime.atomic import atomic_write, read_json, write_json
from dsir.runtime.executor import Executor, Threads
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.output_folder import OutputFolder
from dsir.stores.url import AnyPath, to_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MixResult(ResultWithReport):
    """Under torchrun, all but `out` are empty in every process but the first."""

    out: AnyPath
    weights: dict[str, float]
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)


@plain_os_errors()
def mix(
    pool: Data | None = None,
    *,
    out: PathLike,
    domain: NamedData | None = None,
    domain_field: str | None = None,
    clusters: int | None = None,
    method: str | None = None,
    target: TargetData | None = None,
    target_field: Fields | None = None,
    proxy: str = "ngram",
    size: str | None = None,
    device: str | None = None,
    steps: int | None = None,
    tokenizer: PathLike | None = None,
    repeats: int | None = None,
    rounds: int | None = None,
    paper: bool = False,
    reference: str | None = None,
    clip: str | None = None,
    step_size: float | None = None,
    group_adjustment: float | None = None,
    alpha: float | None = None,
    train_tokens: Amount | None = None,
    max_epochs: float | None = None,
    pin: Pins | None = None,
    compare: Paths | None = None,
    keep_found: bool = False,
    seed: int = 0,
    text_field: Fields = "text",
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> MixResult:
    """Write weights.json and a report to `out`. The keywords are `dsir mix`'s options."""
    target = target if is_given(target) else None
    has_target = target is not None
    how = Method.of(
        method or ("target" if has_target else "doremi"),
        proxy,
        seed,
        size=size,
        device=device,
        steps=steps,
        repeats=repeats,
        rounds=rounds,
        paper=paper,
        reference=reference,
        clip=clip,
        step_size=step_size,
        group_adjustment=group_adjustment,
        alpha=alpha,
    )
    if (how.method == "target") != has_target or (target_field and not has_target):
        raise UsageError("--target, --target-field and --method target go together; --target is needed.")
    if clusters is not None and whole_number("--clusters", clusters, 2) > MOST:
        raise UsageError(f"--clusters must be {MOST:,} at most.")
    reader, bounds = Reader.of(text_field, on_error), Bounds.of(pin, train_tokens, max_epochs)
    with ExitStack() as stack:
        runner = executor_of(executor, address, workers, quiet)
        trainers = runner.local  # the sample and the proxies are on this machine
        new_proxy: Callable[[Shape, int, int], Proxy] = _ngrams
        if how.proxy == "transformer":
            team = stack.enter_context(_team(device))
            if not team.leads:
                team.follow()
                return MixResult(to_path(out), {}, {}, {})
            new_proxy, trainers = team.proxy, Threads(1, quiet)  # PyTorch has threads of its own
        domains = Domains.find(pool, reader, domain, domain_field, clusters is not None)
        targets = [] if target is None else find_targets(target, reader.on(target_field, "--target-field"))
        others = {name: Weights.load(to_path(name)).weights for name in path_names(compare or ())}
        theirs = None if tokenizer is None else Tokenizer(tokenizer)
        path, work = folder_places(
            out, work_dir, [domains.pool, *targets, *(Source.of_file(name, reader) for name in others)]
        )
        settings: JsonObject = (
            how.settings | bounds.settings | {"text_field": reader.setting, "on_error": on_error}
        )
        settings |= in_use(domain_field=domain_field, clusters=clusters, tokenizer=theirs and theirs.name)
        settings |= in_use(target_field=targets and targets[0].reader.setting, keep_found=keep_found)
        files = domains.inputs | in_use(compare=others, tokenizer=theirs and theirs.identity)
        files |= in_use(target=[{"files": source.identity, "share": source.share} for source in targets])
        run = {"command": "mix", "settings": settings, "inputs": files}
        folder = stack.enter_context(OutputFolder(path, work, run, overwrite, True, (WEIGHTS, CLUSTERS)))
        # Left before the folder is, so that no thread writes to it once it is unlocked.
        stack.enter_context(runner.sharing(path, work))
        if trainers is not runner.local:
            stack.enter_context(trainers)
        report = read_json(path / REPORT)
        edited = report is not None and _is_edited(path / WEIGHTS, report)
        if edited and not overwrite:
            raise DsirError(
                f"{path / WEIGHTS} has been edited, and this run would replace it.\n"
                "Move it elsewhere, or add --overwrite."
            )
        manifest = None if edited else folder.finished()
        if manifest is None or report is None:
            ledger = Ledger(work)
            wanted = read_targets(targets, ledger, runner.local)
            if clusters is not None:
                domains = replace(domains, clusters=_clusters(domains.pool, int(clusters), runner))
            stock = sample_domains(domains, bounds, theirs, how.sample_bytes, ledger, runner)
            study = Study(how, bounds, stock, wanted, keep_found)
            report = study.report(study.trials(theirs, new_proxy, ledger, trainers), others)
            split_by = (
                "clusters" if clusters else "field" if domain_field else "paths" if domain else "top level"
            )
            shares = _column(report, "weight"), _column(report, "natural")
            weights = Weights(
                *shares, stock.domains, settings.get("tokenizer"), reader.setting, split_by, domain_field
            )
            if bounds.max_epochs:
                weights = replace(weights, train_tokens=bounds.train_tokens, max_epochs=bounds.max_epochs)
            folder.begin([WEIGHTS, REPORT, PAGE, *([CLUSTERS] if clusters else [])])
            if domains.clusters:
                with atomic_write(folder.path / CLUSTERS) as file:
                    domains.clusters.write(file)
            write_json(folder.path / WEIGHTS, weights.stored())
            write_report(folder.path, report, run, "mixture.html")
            manifest = folder.finish(**stock.totals, **domains.pool.facts)
    for warning in report["warnings"]:
        log.warning(warning)
    return MixResult(path, _column(report, "weight"), manifest, report)


def _column(report: JsonObject, key: str) -> dict[str, float]:
    return {row["name"]: row[key] for row in report["domains"]}


def _is_edited(weights: AnyPath, report: JsonObject) -> bool:
    if not (weights.is_file() and "domains" in report and "check" in report):
        return False
    return (read_json(weights) or {}).get("weights") != _column(report, "weight")


def _ngrams(shape: Shape, vocabulary: int, seed: int) -> Proxy:
    return Ngrams(vocabulary, shape.tokens)


def _team(device: str | None) -> Any:
    try:
        from dsir.proxies.transformer import Team
    except ImportError:
        raise DsirError(needs_extra("--proxy transformer", "torch")) from None
    return Team(device)


def _clusters(pool: Source, count: int, runner: Executor) -> Clusters:
    rows = sample_pool(pool, None, runner)[0].rows().texts
    log.info("Clustering %s rows.", f"{len(rows):,}")
    return Clusters.fit(rows, count)
