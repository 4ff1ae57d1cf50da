"""`dsir mix`: a weight for each domain, and evidence of whether the weights help."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from dsir.batch import Batch
from dsir.commands.run import CommandConfig, ResultWithReport, Run, RunOptions, StepsResult, run_command
from dsir.errors import DsirError, UsageError, plain_os_errors
from dsir.features.words import Words
from dsir.io.records import Fields, Reader
from dsir.io.shards import estimated_total_bytes
from dsir.io.sources import (
    Data,
    NamedData,
    PathLike,
    Paths,
    Source,
    TargetData,
    find_targets,
    is_given,
    path_names,
)
from dsir.logs import Log
from dsir.mixture.check import check_weights, compared_mixtures
from dsir.mixture.clusters import Clusters
from dsir.mixture.constraints import MixConstraints, Pins
from dsir.mixture.counts import WORD_SAMPLE_BYTES
from dsir.mixture.domains import MAX_DOMAINS, Domains, DomainsConfig
from dsir.mixture.methods import SearchConfig
from dsir.mixture.samples import DomainSample, count_pool, sample_domains, sample_targets
from dsir.mixture.search import ProxyData, WeightSearch
from dsir.mixture.weights import CLUSTERS_FILE, WEIGHTS_FILE, WeightsFile
from dsir.options import Amount, whole_number
from dsir.pipeline.blend_examples import EXAMPLES_FILE, index_targets, write_examples
from dsir.pipeline.config import shares_record
from dsir.pipeline.heldout_leaks import HeldoutLeaks, sampled_long_runs
from dsir.pipeline.report import PAGE, REPORT, sample_pool, write_report
from dsir.proxies.training import ProxyFactory, TrialRunner
from dsir.reporting.differences import MIN_HELDOUT_BYTES
from dsir.reporting.text import OWN_TOKENS
from dsir.runtime.atomic import atomic_write, read_json, write_json
from dsir.runtime.config import Options, input_files, section, setting, unrecorded
from dsir.runtime.ledger import JsonObject
from dsir.stores.url import AnyPath, to_path
from dsir.tokens.tokenizer import Tokenizer

log = Log(__name__)

MAX_INDEXED_BYTES = 512 << 20  # of the targets, whose index is built in memory


@dataclass(frozen=True)
class MixResult(ResultWithReport):
    """The folder `out`, each domain's share in `weights`, and the contents of the `manifest` and `report`.

    Under torchrun, all but `out` are empty in every process but the first.
    """

    out: AnyPath
    weights: dict[str, float]
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class MixConfig(CommandConfig):
    """The checked options of `dsir mix`."""

    command: ClassVar[str] = "mix"
    writes_report: ClassVar[bool] = True
    same_command_only: ClassVar[bool] = True
    extra_outputs: ClassVar[tuple[str, ...]] = (WEIGHTS_FILE, CLUSTERS_FILE, EXAMPLES_FILE)
    search: SearchConfig = section()
    constraints: MixConstraints = section()
    pool: DomainsConfig = section()
    split_by: str = unrecorded()  # as weights.json says it
    clusters: int | None = setting("clusters", omit=None)
    compare_files: list[Source] = unrecorded()
    compared: dict[str, dict[str, float]] = input_files("compare")  # the weights in those files
    tokenizer_name: str | None = setting("tokenizer", omit=None)
    tokenizer: Tokenizer | None = input_files("tokenizer", lambda tokenizer: tokenizer.identity)
    target_field: str | list[str] | None = setting("target_field", omit=None)
    targets: list[Source] = input_files("target", shares_record)
    keep_found: bool = setting("keep_found", omit=False)

    @classmethod
    def from_options(cls, options: Options, search: SearchConfig, constraints: MixConstraints) -> "MixConfig":
        run = RunOptions.from_options(options)
        clusters = None if options["clusters"] is None else whole_number("--clusters", options["clusters"], 2)
        if clusters and clusters > MAX_DOMAINS:
            raise UsageError(f"--clusters must be {MAX_DOMAINS:,} at most.")
        reader = Reader.of(options["text_field"], options["on_error"])
        domain_field = options["domain_field"]
        domains = Domains.find(options["pool"], reader, options["domain"], domain_field, bool(clusters))
        ways = {"clusters": clusters, "field": domain_field, "paths": options["domain"]}
        targets = []
        if is_given(options["target"]):
            targets = find_targets(options["target"], reader.on(options["target_field"], "--target-field"))
        compare = path_names(options["compare"] or ())
        tokenizer = None if options["tokenizer"] is None else Tokenizer(options["tokenizer"])
        return cls(
            run=run,
            search=search,
            constraints=constraints,
            pool=DomainsConfig.of(domains),
            split_by=next((way for way, given in ways.items() if given), "top level"),
            clusters=clusters,
            compared={name: WeightsFile.load(to_path(name)).weights for name in compare},
            compare_files=[Source.of_file(name, reader) for name in compare],
            tokenizer_name=tokenizer.name if tokenizer else None,
            tokenizer=tokenizer,
            target_field=targets[0].reader.setting if targets else None,
            targets=targets,
            keep_found=bool(options["keep_found"]),
        )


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
    """Find a weight for each domain of a pool, and check the weights against the usual mixtures.

    Args:
        pool: Files, folders, patterns or tables. By default, its top-level files and folders are the domains.
        out: The folder for weights.json and the report.
        domain: Each domain's data, as {name: data} or as "NAME=PATH" strings. `pool` is then optional.
        domain_field: The field that names a row's domain, such as "meta.source".
        clusters: Find this many domains by clustering the rows' words.
        method: "doremi", "search", "group-dro", "cvar" or "target". The default is "doremi", or "search"
            with `target`.
        target: Text that the trained model should predict well. Several may have shares, as {path: share}.
            `blend` keeps its examples out.
        target_field: The field that holds the text in `target`. The default is `text_field`.
        proxy: The small model that finds and checks the weights: "ngram" or "transformer".
        size: The transformer's size: "tiny" (the default), "small" or "base".
        device: Where the transformer runs: "cpu" or "cuda". The default is a GPU, if there is one.
        steps: The steps of each proxy's training run. The default depends on the proxy and the pool.
        tokenizer: A tokenizer.json or a Hub model, whose tokens are counted and trained on.
        repeats: How many seeds to average. The default is 5, or 1 for the transformer.
        rounds: Run DoReMi up to this many times, each with the last result as its reference mixture (1).
        paper: Use the settings of the DoReMi paper.
        reference: The mixture that DoReMi's reference model trains on: "uniform" (the default) or "natural".
        clip: Whether DoReMi clips the excess loss of each "token", or each domain's "mean" (for "ngram").
        step_size: The learning rate of the weights, for "doremi" and "group-dro". The default is 5 / steps.
        group_adjustment: For "group-dro", add this over the square root of a domain's documents to its loss.
        alpha: For "cvar", the worst fraction of the pool to put the weight on (0.2).
        train_tokens: The length of the training run that the weights are for, such as "300B". The proxies
            then repeat each domain as often as that run would.
        max_epochs: Cap the weights, so that a run of `train_tokens` sees no domain more often than this (4).
        pin: Fixed shares, as {name: share} or as "NAME=SHARE" strings. A share of 0 leaves a domain out.
        compare: Files of other weights to include in the check.
        keep_found: Write the weights that were found even if a usual mixture beats them in the check.
        seed: The seed of the proxies' training runs.
        text_field: The field that holds a row's text, or several fields to join.
        on_error: "fail" stops at a bad record or a damaged file; "skip" counts it and goes on.
        workers: How many cores to use. The default is all, within the CPU and memory limits.
        executor: Where the pool is counted: on "local" threads, or on "ray".
        address: A Ray cluster's "HOST:PORT", or "auto". It implies executor="ray".
        work_dir: Where finished work is kept, to resume or reuse. The default is a folder in `out`.
        overwrite: Replace what another run of dsir wrote to `out`.
        quiet: Show no progress.

    Returns:
        The output folder, the weights, the manifest and the report.
    """
    options = dict(locals())
    search = SearchConfig.from_options(options)
    constraints = MixConstraints.from_options(options)
    with search.proxy.started() as new_proxy:
        if new_proxy is None:
            return MixResult(to_path(out), {}, {}, {})
        config = MixConfig.from_options(options, search, constraints)
        finished = run_command(config, partial(_steps, new_proxy), partial(_is_unedited, overwrite))
    for warning in finished.report["warnings"]:
        log.warning(warning)
    return MixResult(finished.out, _by_domain(finished.report, "weight"), finished.manifest, finished.report)


def _steps(new_proxy: ProxyFactory, config: MixConfig, run: Run) -> StepsResult:
    # 1. Sample the targets.
    targets = sample_targets(config.targets, run.ledger, run.executor.local)

    # 2. Cluster a sample of the pool, if that is how domains are told apart.
    domains = config.pool.domains
    if config.clusters:
        rows = sample_pool(domains.pool, None, run.executor)[0].rows().texts
        log.info("Clustering %s rows.", f"{len(rows):,}")
        domains = replace(domains, clusters=Clusters.fit(rows, config.clusters))

    # 3. Count the domains, and sample their text.
    constraints = config.constraints
    counts = count_pool(domains, constraints, config.search.sample_bytes, run.ledger, run.executor)

    # 4. Index the targets' examples, which the proxies and `dsir blend` keep out.
    target_bytes = estimated_total_bytes([file for target in config.targets for file in target.files])
    examples = None
    find_leaks = None
    if targets:
        if target_bytes <= MAX_INDEXED_BYTES:
            examples = index_targets(config.targets, counts.pieces(WORD_SAMPLE_BYTES), run.executor)
        scored = [target.text.heldout + target.validation for target in targets]
        long_runs = [sampled_long_runs(Words.of(Batch.of([text])))[0] for text in scored]
        find_leaks = HeldoutLeaks.of([examples] if examples else [], long_runs, scored).find
    sample = sample_domains(domains, counts, constraints, config.tokenizer, find_leaks)
    del counts  # its sample is large
    compared = compared_mixtures(sample, config.compared)

    # 5. Find weights, and check them.
    proxy = config.search.proxy
    method = config.search.method
    data = ProxyData.of(
        sample, targets, config.tokenizer, config.search.spec, proxy.steps, constraints.train_tokens
    )
    with proxy.training_threads(run.executor.local) as threads:
        runner = TrialRunner(data.spec, data.vocabulary_size, new_proxy, run.ledger, threads)
        search = WeightSearch(proxy, sample, targets, data, runner)
        report = check_weights(search, method, method.find(search), compared, constraints, config.keep_found)
    report["token_unit"] = config.tokenizer_name or OWN_TOKENS
    if targets and sum(len(target.text.heldout.encode()) for target in targets) < MIN_HELDOUT_BYTES:
        report["warnings"].append(
            f"Under {MIN_HELDOUT_BYTES:,} bytes of the target are held out, so the check says little. "
            "Give a larger target."
        )
    if target_bytes > MAX_INDEXED_BYTES:
        report["warnings"].append(
            "The target is too large to index, so `dsir blend` will not keep its examples out. "
            "Give it any benchmarks as --exclude."
        )

    # 6. Write the weights and the report.
    side_files = {CLUSTERS_FILE: domains.clusters, EXAMPLES_FILE: examples}
    run.folder.begin([WEIGHTS_FILE, REPORT, PAGE, *(name for name in side_files if side_files[name])])
    if domains.clusters:
        with atomic_write(run.folder.path / CLUSTERS_FILE) as file:
            domains.clusters.write(file)
    if examples:
        with atomic_write(run.folder.path / EXAMPLES_FILE) as file:
            write_examples(examples, file)
    weights_file = _weights_file(config, sample, report, has_examples=examples is not None)
    write_json(run.folder.path / WEIGHTS_FILE, weights_file.to_json())
    write_report(run.folder.path, report, run.record, "mixture.html")
    summary = sample.manifest_counts() | {"token_unit": report["token_unit"]}
    return StepsResult(summary | domains.pool.for_manifest(), report)


def _weights_file(
    config: MixConfig, sample: DomainSample, report: JsonObject, has_examples: bool
) -> WeightsFile:
    return WeightsFile(
        weights=_by_domain(report, "weight"),
        natural=_by_domain(report, "natural"),
        domains=sample.domains,
        tokenizer=config.tokenizer_name,
        text_field=config.pool.text_field,
        split_by=config.split_by,
        domain_field=config.pool.domain_field,
        train_tokens=config.constraints.train_tokens,
        max_epochs=config.constraints.max_epochs,
        has_examples=has_examples,
    )


def _by_domain(report: JsonObject, key: str) -> dict[str, float]:
    return {row["name"]: row[key] for row in report["domains"]}


def _is_unedited(overwrite: bool, out: AnyPath) -> bool:
    """Return whether an earlier run's weights.json agrees with its report. If not, demand --overwrite."""
    report = read_json(out / REPORT) or {}
    path = out / WEIGHTS_FILE
    if not ("domains" in report and "check" in report and path.is_file()):
        return True
    is_unedited = (read_json(path) or {}).get("weights") == _by_domain(report, "weight")
    if not (is_unedited or overwrite):
        raise DsirError(
            f"{path} has been edited, and this run would replace it.\nMove it elsewhere, or add --overwrite."
        )
    return is_unedited
