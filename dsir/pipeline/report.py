"""From a model and the evidence of a pass to report.json and report.html."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.features.ngrams import token_counts
from dsir.pipeline.candidates import NOT_TAKEN, REASONS
from dsir.pipeline.targets import parts_of
from dsir.reporting import kl, samples
from dsir.reporting.kl import Comparison, Measure
from dsir.reporting.page import render
from dsir.reporting.samples import ReportSamples
from dsir.reporting.top_ngrams import top_ngrams
from dsir.runtime.atomic import atomic_write, write_json
from dsir.runtime.executor import Threads
from dsir.runtime.ledger import JsonObject
from dsir.sampling import Reservoir, RowSample
from dsir.scorers.model import HeldoutCounts, Model
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
REPORT, PAGE = "report.json", "report.html"
_NGRAMS = 15
_NO_FIGURES = dict.fromkeys(("kl_random", "kl_selected", "kl_reduction", "interval", "paper", "verdict"))


def write_report(folder: AnyPath, report: JsonObject, facts: JsonObject, template: str = PAGE) -> None:
    """`facts` are what the manifest will say."""
    write_json(folder / REPORT, report)
    with atomic_write(folder / PAGE) as file:
        file.write(render(report, facts, template).encode())


def assess(
    model: Model,
    evidence: ReportSamples,
    cutoffs: Sequence[float | None],
    warnings: list[str],
    threads: Threads,
) -> JsonObject:
    """Both samples need the columns `log_weights`, `taker` and `verdict`."""
    selected, pool = threads.each(Reservoir.rows, (evidence.selected, evidence.pool))
    whole = [selected.texts, pool.texts]
    for pile, tokens in zip((selected, pool), threads.each(token_counts, whole), strict=True):
        if len(pile):
            pile.columns["tokens"] = tokens
    evened = kl.equal_samples(whole)
    grams = min(int(model.judge.ngram_count(tokens).sum()) for tokens in threads.each(token_counts, evened))
    heldout = any(yardstick.target is None for yardstick in model.yardsticks)
    in_sample = not heldout and any(target.in_sample for target in model.targets)
    duplicates, exact = evidence.duplicate_share()
    report: JsonObject = {
        "format_version": FORMAT_VERSION,
        **_NO_FIGURES,
        "level": kl.LEVEL,
        "in_sample": in_sample,
    }
    report["judged_on"] = "heldout" if heldout else "target" if in_sample else "tenth"
    report["sample_ngrams"] = grams
    report["sample_documents"] = {"selected": len(selected), "pool": len(pool)}
    report["duplicates"] = {"share": duplicates, "exact": exact}
    report["equal_to_target"] = evidence.equal_to_target if len(model.target_digests) else None
    report |= {"warnings": warnings, "parts": []}
    report["targets"] = [{"name": t.name, **_NO_FIGURES, "in_sample": t.in_sample} for t in model.targets]
    if not grams:
        return report
    comparison = Comparison(*threads.each(partial(kl.grouped_counts, judge=model.judge, most=grams), evened))
    _add_closeness(report, model, comparison, whole, threads)
    report["lengths"] = samples.lengths(selected["tokens"], pool["tokens"])
    if "domain" in pool.columns:
        report["domains"] = samples.domains(selected, pool)
        if not any(domain["name"] for domain in report["domains"]):
            log.warning("No sampled row has a value in --domain-field. Check the field's name.")
    taken = [selected.take(selected["taker"] == k) for k in range(len(model.tables))]
    pool_counts, *counts = threads.each(partial(_counts, model), [pool, *taken])
    rejected = pool.take((pool["taker"] == NOT_TAKEN) & (pool["tokens"] > 0))
    for k, (entry, table, cutoff) in enumerate(zip(report["targets"], model.tables, cutoffs, strict=True)):
        if len(its := taken[k]):
            these_samples = (counts[k], its.texts), (pool_counts, pool.texts)
            entry["scores"] = samples.scores(its["log_weights"][:, k], pool["log_weights"][:, k], cutoff)
            entry["ngrams"] = top_ngrams(
                table, model.features, model.method == "match", *these_samples, _NGRAMS
            )
            entry["examples"] = samples.examples(its, rejected, k, REASONS)
    return report


def _counts(model: Model, pile: RowSample) -> Integers:
    counts = model.features.zeros()
    model.scorer.score(pile.texts, model.tables[:0], counts)
    return counts


def _add_closeness(
    report: JsonObject, model: Model, comparison: Comparison, these_samples: list[Batch], threads: Threads
) -> None:
    # A model of format 1 has the target's counts in its own buckets only.
    features = kl.paper_features(model.features, len(model.yardsticks[0].paper_counts))
    counts = np.zeros((2, features.buckets), np.int64)
    threads.each(lambda k: features.count(these_samples[k], counts[k]), range(2))
    measures = {id(yardstick): comparison.measure(_dense(yardstick, model)) for yardstick in model.yardsticks}

    def pooled(yardsticks: Sequence[HeldoutCounts]) -> Measure:
        return Measure.mix([measures[id(one)] for one in yardsticks], [one.tokens for one in yardsticks])

    def figures(measure: Measure, yardsticks: Sequence[HeldoutCounts]) -> dict[str, Any]:
        found = comparison.figures(measure)
        low, high = found["interval"]
        paper = float(np.mean([kl.paper_reduction(one.paper_counts, *counts[::-1]) for one in yardsticks]))
        return found | {
            "paper": paper,
            "verdict": "closer" if low > 0 else "further" if high < 0 else "no better",
        }

    own = [[one for one in model.yardsticks if one.target == k] for k in range(len(model.targets))]
    fitted = [one for its in own for one in its]
    heldout = [one for one in model.yardsticks if one.target is None]
    overall = pooled(heldout) if heldout else Measure.mix(list(map(pooled, own)), parts_of(model.targets))
    report |= figures(overall, fitted)
    for entry, its in zip(report["targets"], own, strict=True):
        entry |= figures(overall if len(own) == 1 else pooled(its), its)
        entry["in_sample"] = report["in_sample"] if len(own) == 1 else entry["in_sample"]
    if len(parts := heldout if len(heldout) > 1 else fitted if len(fitted) > len(own) else []) > 1:
        for one in parts:
            in_sample = one.target is not None and model.targets[one.target].in_sample
            report["parts"].append(
                {"name": one.name, **figures(pooled([one]), [one]), "in_sample": in_sample}
            )


def _dense(yardstick: HeldoutCounts, model: Model) -> Integers:
    counts = np.zeros(kl.GROUPS * model.judge.buckets, np.int64)
    counts[yardstick.groups[0]] = yardstick.groups[1]
    return counts.reshape(kl.GROUPS, -1)
