"""What a blend writes once its rows are drawn: the parts, the weights of its folders, and its manifest."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from dsir.errors import some_of
from dsir.io import paths, spills
from dsir.io.sources import path_names
from dsir.io.spills import Batches, Part
from dsir.io.writer import OutputFormat, part_name
from dsir.mixture.blending import BlendPlan, DrawnRows
from dsir.mixture.counts import DomainCounts
from dsir.mixture.weights import WeightsFile, folder_names, totals_of
from dsir.reporting.mixture import MANY_EPOCHS
from dsir.reporting.text import OWN_TOKENS
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject
from dsir.runtime.output_folder import VALIDATION
from dsir.sampling import is_among
from dsir.simd.jit import Floats
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

_TOLERANCE = 0.01  # of a domain's share, relative to its weight


def plan_parts(plan: BlendPlan, drawn: DrawnRows, by_domain: bool, out: AnyPath) -> dict[str, Part]:
    """Return each output file that gets rows, by its path relative to the folder `out`."""
    folders = folder_names(plan.quotas)
    totals = totals_of(drawn.domains)
    parts = {}

    def add(folder: str, first: int, count: int, size: int, rows: int) -> None:
        for k in range(count):
            name = f"{folder}/{part_name(k, count)}{plan.output.suffix}"
            parts[name] = Part(first + k, (out.absolute() / name,), size // count, rows // count)

    if by_domain:
        for name, domain in drawn.domains.items():
            quota = plan.quotas[name]
            count = quota.parts if domain.documents else 0
            add(f"data/{folders[name]}", quota.first_part, count, domain.bytes, domain.documents)
    else:
        add("data", 0, plan.training_parts, totals["bytes"], totals["documents"])
    for number, (name, size) in enumerate(plan.validation.sizes.items(), plan.training_parts):
        add(f"{VALIDATION}/{folders[name]}", number, 1, size.bytes, size.documents)
    return parts


def write_parts(plan: BlendPlan, drawn: DrawnRows, parts: Sequence[Part], executor: Executor) -> None:
    """Write the copies that are taken to their `parts`, in order of shuffle key."""
    write_part = partial(_write_part, drawn.keys, drawn.output)
    spills.write_shuffled_parts(plan.spills, drawn.spill_files, parts, plan.parts, write_part, executor)


def weights_of_folders(plan: BlendPlan, drawn: DrawnRows, out: AnyPath) -> WeightsFile:
    """Return weights whose domains are the folders that --by-domain has written below `out`."""
    folders = folder_names(plan.quotas)
    domains = {}
    for name, domain in drawn.domains.items():
        if domain.tokens:
            files = paths.find(path_names(out / "data" / folders[name])).files
            domains[name] = replace(domain, paths=paths.patterns(files))
    total_weight = sum(plan.weights.weights[name] for name in domains)
    total_tokens = totals_of(domains)["tokens"]
    return WeightsFile(
        weights={name: plan.weights.weights[name] / total_weight for name in domains},
        natural={name: domain.tokens / total_tokens for name, domain in domains.items()},
        domains=domains,
        tokenizer=plan.weights.tokenizer,
        text_field=plan.domains.pool.reader.setting,
        split_by="paths",
    )


def manifest_counts(
    plan: BlendPlan, drawn: DrawnRows, counts: DomainCounts, epoch_tokens: Mapping[str, float]
) -> JsonObject:
    """Return what the manifest says of the rows that were read, skipped and written.

    `epoch_tokens` has the tokens in one epoch of each domain.
    """
    totals = totals_of(drawn.domains)
    manifest: JsonObject = {unit: {"selected": total} for unit, total in totals.items()}
    manifest["documents"]["read"] = sum(size.documents for size in counts.sizes.values())
    manifest["documents"]["skipped"] = counts.skipped.count
    manifest["domains"] = {
        name: {
            "weight": plan.weights.weights[name],
            "share": domain.tokens / totals["tokens"],
            "documents": domain.documents,
            "tokens": domain.tokens,
            "epochs": domain.tokens / epoch_tokens[name],
        }
        for name, domain in drawn.domains.items()
    }
    for name, size in plan.validation.sizes.items():
        manifest["domains"][name][VALIDATION] = {"documents": size.documents, "tokens": size.tokens}
    if plan.validation.sizes:
        manifest["documents"][VALIDATION] = len(plan.validation.numbers)
    manifest["token_unit"] = plan.weights.tokenizer or OWN_TOKENS
    return manifest | counts.skipped.for_manifest()


def warn_of_shares(manifest: JsonObject) -> None:
    """Warn of the domains in a blend's manifest that missed their weight, or that repeat heavily."""
    rows = manifest["domains"].items()
    if missed := [name for name, row in rows if abs(row["share"] / row["weight"] - 1) > _TOLERANCE]:
        log.warning(
            "More than 1%% off the weight, since rows are not cut: %s. Raise --tokens.", some_of(missed)
        )
    if heavy := [f"{name} {row['epochs']:,.1f} times" for name, row in rows if row["epochs"] > MANY_EPOCHS]:
        log.warning("Heavy repetition: %s. `dsir mix --train-tokens` caps that.", some_of(heavy))
    if thinned := [name for name, row in rows if row["epochs"] > MANY_EPOCHS and row.get("filtered")]:
        log.warning(
            "Leaks and copies were dropped from %s, and what is left is repeated more often. "
            "`dsir mix` counts those rows too, so lower the weight yourself if need be.",
            some_of(thinned),
        )


def _write_part(taken_keys: Floats, output: OutputFormat, part: Part, batches: Batches) -> None:
    with atomic_write(part.paths[0]) as file, output.writing(file, part.rows) as write:
        for batch in batches:
            keys = batch["key"].to_numpy()
            taken = is_among(keys, taken_keys)
            write([batch["record"].filter(taken)])
