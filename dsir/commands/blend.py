"""`dsir blend`: a mixture, written out as shuffled shards."""

import logging
import math
import os
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from dsir.commands.run import executor_of, folder_places
from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.io import paths, shards, spills
from dsir.io.records import Fields, Reader
from dsir.io.sources import Data, NamedData, PathLike, Source, in_use, is_given, path_names
from dsir.io.spills import Part, SpillFolder
from dsir.io.writer import OutputFormat, part_name
from dsir.mixture import blending
from dsir.mixture.blending import Blending, Quota
from dsir.mixture.clusters import Clusters
from dsir.mixture.counts import DomainCounts, count_domains
from dsir.mixture.domains import Domains
from dsir.mixture.options import refuse_unknown
from dsir.mixture.weights import CLUSTERS, WEIGHTS, Domain, Weights, folder_names
from dsir.options import Amount, amount_of, whole_number
from dsir.pipeline.layout import OutputConfig, with_schema
from dsir.reporting.mixture import MANY_EPOCHS
from dsir.runtime.atomic import write_json
from dsir.runtime.config import record_of
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.output_folder import OutputFolder
from dsir.stores.url import AnyPath, to_path

log = logging.getLogger(__name__)

_TOLERANCE = 0.01  # of a domain's tokens


@dataclass(frozen=True)
class BlendResult:
    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)


@plain_os_errors()
def blend(
    pool: Data | None = None,
    *,
    weights: PathLike,
    tokens: Amount,
    out: PathLike,
    by_domain: bool = False,
    domain: NamedData | None = None,
    domain_field: str | None = None,
    seed: int = 0,
    format: str | None = None,
    compress: str | None = None,
    text_field: Fields | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> BlendResult:
    """Write about `tokens` tokens of the mixture to `out`. The keywords are `dsir blend`'s options."""
    settings: JsonObject = {
        "tokens": int(amount_of("tokens", tokens, "--tokens")),
        "seed": whole_number("--seed", seed),
    }
    OutputConfig.check(locals())
    runner, mixture = executor_of(executor, address, workers, quiet), Weights.load(to_path(weights))
    reader = Reader.of(mixture.text_field if text_field is None else text_field, on_error)
    domains = _domains(pool, reader, domain, domain_field, mixture, to_path(weights))
    if reader.skips and any(file.format == "parquet" for file in domains.pool.files):
        domains = replace(domains, whole=True)  # so that counting meets the damage that copying will
    stored = OutputConfig.from_options(locals(), domains.pool)
    output, storing = stored.for_reader(reader), record_of(stored)["settings"]
    settings |= {"by_domain": bool(by_domain), **storing, "text_field": reader.setting, "on_error": on_error}
    settings |= in_use(domain_field=domains.label)
    path, work = folder_places(out, work_dir, [domains.pool, Source.of_file(weights, reader)])
    shares = {name: [share, mixture.domain(name).rate] for name, share in sorted(mixture.weights.items())}
    files = domains.inputs | in_use(weights=shares, clusters=domains.clusters and domains.clusters.identity)
    run = {"command": "blend", "settings": settings, "inputs": files}
    with OutputFolder(path, work, run, overwrite, True, [WEIGHTS]) as folder, runner.sharing(path, work):
        spill_folder = SpillFolder.of(work, path, folder.identity)
        if (manifest := folder.finished()) is None:
            census = _count(domains, mixture, os.fspath(weights), Ledger(work), runner)
            output = with_schema(output, domains.pool.files, reader, False, runner)
            plan = _plan(settings, domains, mixture, census, output, spill_folder)
            manifest = _write(folder, plan, settings, mixture, census, runner)
        spill_folder.clear()
    _warn(manifest)
    return BlendResult(path, manifest)


def _domains(
    pool: Data | None,
    reader: Reader,
    domain: NamedData | None,
    field: str | None,
    mixture: Weights,
    file: AnyPath,
) -> Domains:
    """Unless they are given, as they were for the weights."""
    if domain or field is not None:
        return Domains.find(pool, reader, domain, field, False)
    if mixture.split_by == "clusters":
        return replace(
            Domains.find(pool, reader, None, None, True), clusters=Clusters.load(file.with_name(CLUSTERS))
        )
    if mixture.split_by == "paths":
        places = {name: its.paths for name, its in mixture.domains.items()}
        if pool is None or not is_given(pool):
            if unplaced := [name for name, its in places.items() if not its]:
                raise UsageError(f"{file} has no paths for {some_of(unplaced)}. Give each --domain.")
            return Domains.find(None, reader, places, None, False)
        source = Source.find_pool(pool, reader)
        names = {
            found.real: name
            for name, its in places.items()
            for found in paths.find([place for place in its if paths.matches_anything(place)])[0]
        }
        if files := [found for found in source.files if found.real in names]:
            domains = Domains(replace(source, files=files), {its.real: names[its.real] for its in files})
            domains.warn_of_others(source.files)
            return domains
    return Domains.find(pool, reader, None, mixture.domain_field, False)


def _count(domains: Domains, mixture: Weights, file: str, ledger: Ledger, executor: Executor) -> DomainCounts:
    wanted = [name for name, share in mixture.weights.items() if share]
    advice = " Say where the domains are with --domain-field or --domain NAME=PATH."
    if domains.names:  # before the pool is read
        refuse_unknown(file, wanted, domains.names, advice)
    census = count_domains(domains, 0, ledger, executor)
    refuse_unknown(file, wanted, sorted(census.sizes), advice)
    if empty := [name for name in wanted if not census.sizes[name].tokens]:
        raise DsirError(
            f"{file} gives weight to {some_of(empty)}, where the pool has no text.\n"
            "Check --text-field, or make that weight 0."
        )
    if others := sorted(census.sizes.keys() - mixture.weights.keys()):
        log.warning("Not in %s, and left out: %s.", file, some_of(others))
    return census


def _plan(
    settings: JsonObject,
    domains: Domains,
    mixture: Weights,
    census: DomainCounts,
    output: OutputFormat,
    spill_folder: SpillFolder,
) -> Blending:
    quotas, sizes = {}, {}
    for name, share in sorted(mixture.weights.items()):
        if share:
            size, wanted = census.sizes[name], round(share * settings["tokens"] / mixture.domain(name).rate)
            quotas[name] = Quota.of(wanted, size.tokens, size.squares, size.longest)
            sizes[name] = wanted / size.tokens * size.line_bytes
    parts = dict.fromkeys(quotas, range(math.ceil(sum(sizes.values()) / spills.PART_BYTES) or 1))
    if settings["by_domain"]:
        first = 0
        for name, expected in sizes.items():
            parts[name] = range(first, first := first + (math.ceil(expected / spills.PART_BYTES) or 1))
    plan = shards.plan_shards(domains.pool.files)
    firsts = dict(
        zip(plan, accumulate((census.shard_rows[k] for k in range(len(plan))), initial=0), strict=False)
    )
    return Blending(settings["seed"], domains, quotas, parts, firsts, output, spill_folder)


def _write(
    folder: OutputFolder,
    plan: Blending,
    settings: JsonObject,
    mixture: Weights,
    census: DomainCounts,
    executor: Executor,
) -> JsonObject:
    chosen = blending.choose(plan, executor)
    found: dict[str, Domain] = {}
    for name, (documents, tokens, size) in zip(plan.quotas, chosen.sums.tolist(), strict=True):
        its = mixture.domain(name)
        found[name] = replace(its, documents=documents, tokens=round(tokens * its.rate), bytes=size, paths=[])
    if not (total := sum(its.tokens for its in found.values())):
        raise DsirError(f"--tokens {settings['tokens']:,} leaves no room for a whole row. Raise it.")
    folders = folder_names(mixture.weights) if settings["by_domain"] else {}
    names = {
        number: Path(
            "data", folders.get(name, ""), part_name(k, len(numbers)) + plan.output.suffix
        ).as_posix()
        for name, numbers in plan.parts.items()
        if found[name].documents
        for k, number in enumerate(numbers)
    }
    folder.begin([*names.values(), *([WEIGHTS] if folders else [])])
    size = sum(its.bytes for its in found.values()) // len(names)
    parts = [Part(number, (folder.path.absolute() / name,), size) for number, name in names.items()]
    blending.write(plan, chosen, parts, executor)
    shares = {name: its.tokens / total for name, its in found.items()}
    if folders:
        places = {
            n: paths.patterns(paths.find(path_names(folder.path / "data" / folders[n]))[0])
            for n in shares
            if shares[n]
        }
        written = Weights(
            {name: mixture.weights[name] / sum(map(mixture.weights.__getitem__, places)) for name in places},
            {name: shares[name] for name in places},
            {name: replace(found[name], paths=its) for name, its in places.items()},
            mixture.tokenizer,
            settings["text_field"],
            "paths",
        )
        write_json(folder.path / WEIGHTS, written.stored())
    facts: JsonObject = {
        unit: {"selected": sum(getattr(its, unit) for its in found.values())}
        for unit in ("documents", "tokens", "bytes")
    }
    facts["documents"] |= {
        "read": sum(size.documents for size in census.sizes.values()),
        "skipped": census.losses.count,
    }
    facts["domains"] = {
        name: {
            "weight": mixture.weights[name],
            "share": shares[name],
            "documents": its.documents,
            "tokens": its.tokens,
        }
        | {"epochs": its.tokens / its.rate / census.sizes[name].tokens}
        for name, its in found.items()
    }
    return folder.finish(**facts, **census.losses.facts(), **plan.domains.pool.facts)


def _warn(manifest: JsonObject) -> None:
    domains = manifest["domains"].items()
    if missed := [name for name, its in domains if abs(its["share"] / its["weight"] - 1) > _TOLERANCE]:
        log.warning(
            "More than 1%% off the weight, since rows are not cut: %s. Raise --tokens.", some_of(missed)
        )
    if heavy := [
        f"{name} {its['epochs']:,.1f} times" for name, its in domains if its["epochs"] > MANY_EPOCHS
    ]:
        log.warning("Heavy repetition: %s. `dsir mix --train-tokens --max-epochs` caps that.", some_of(heavy))
