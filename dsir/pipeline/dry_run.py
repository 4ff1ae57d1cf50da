"""--dry-run: what to expect of a run, from a rehearsal and from timing a little of the work.

The draw, tried on a sample: what --dry-run shows, and where --tokenizer is calibrated.
"""

import io
import logging
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

from dsir.errors import DsirError
from dsir.features.hashing import digest_to_uniform
from dsir.io import shards
from dsir.io.files import HELD, TABLES
from dsir.io.formats import open_span
from dsir.io.shards import Span
from dsir.io.tables import as_strings
from dsir.io.writer import OutputFormat, compressing, parquet_writer
from dsir.pipeline import rounds
from dsir.pipeline import sample as surveying
from dsir.pipeline.candidates import Draw
from dsir.pipeline.goal import Goal
from dsir.pipeline.sample import Keep, Survey, Surveyor
from dsir.pipeline.score import UNITS
from dsir.pipeline.targets import parts_of
from dsir.pipeline.write import waits_on_disk
from dsir.reporting import samples
from dsir.reporting.text import excerpt
from dsir.sampling import inclusion_probabilities, lowest_keys
from dsir.scorers.model import Model
from dsir.simd.jit import Floats

MOST_READ = 2 << 30
_SHARPNESS = 1e3  # at which a draw is top-k


@dataclass(frozen=True)
class Rehearsal:
    first: Survey  # of random documents
    survey: Survey  # whose pile was drawn from
    share: float  # of the pool, that the budget is
    log_weights: Floats  # targets × the pile's texts
    chances: Floats  # how many copies of each text each target takes, on average
    cutoffs: list[float]
    pool_ratio: float  # the budget's tokens for each of ours
    ratios: list[float]  # the same in what each target takes

    def in_our_tokens(self, goal: Goal, tokens: int, parts: list[float]) -> tuple[int, list[float]]:
        """A budget in the tokenizer's tokens as one in ours, and the targets' shares of that."""
        whole = tokens * self.pool_ratio
        amount = float(goal.budget.amount) * (whole if goal.budget.option == "fraction" else 1)
        if amount > whole:
            raise DsirError(
                f"The budget of {amount:,.0f} tokens is larger than the pool, which has about {whole:,.0f} "
                "of --tokenizer's.\nLower --tokens; the scores are kept for the next run."
            )
        quotas = [amount * part / ratio for part, ratio in zip(parts, self.ratios, strict=True)]
        return tokens if amount == whole else min(int(sum(quotas)), tokens), quotas


def rehearse(surveyor: Surveyor, model: Model, goal: Goal, draw: Draw) -> Rehearsal:
    room, parts = surveying.ROOM_BYTES, parts_of(model.targets)
    survey = first = surveyor.first(Keep([room]))
    share, pool_ratio = goal.share_of(first, model.features), goal.ratio(first, model.features)
    if share * first.seen < rounds.ENOUGH_BYTES and not first.complete and len(first.pile):
        wanted = 1.0 if first.whole else min(2 * rounds.ENOUGH_BYTES / share, MOST_READ) / first.pool["cost"]
        survey = surveyor.again(first, wanted, model.tables, [room * part for part in parts])
    texts, sizes = survey.pile.texts, rounds.sizes_of(survey, draw.unit)
    log_weights = survey.scores(model.scorer, model.tables) / draw.temperature
    budget = min(share, 1) * survey.read[draw.unit] * survey.kept_share * pool_ratio
    available, sharpness = rounds.copies_of(survey, goal.filters.dedupe), _SHARPNESS if draw.top_k else 1
    chances, cutoffs, ratios = [], [], []
    for logits, part in zip(log_weights * sharpness, parts, strict=True):
        ratio = pool_ratio
        if goal.tokenizer and draw.unit == "tokens" and len(texts):
            for _ in range(2):  # the rate decides which rows fit, and they decide the rate
                taken = inclusion_probabilities(logits, sizes, available, budget * part / ratio)[0]
                ratio = goal.tokenizer.ratio(texts, model.features, taken)
        taken, cutoff = inclusion_probabilities(logits, sizes, available, budget * part / ratio)
        available = available - taken
        chances.append(taken)
        cutoffs.append(cutoff / sharpness)
        ratios.append(ratio)
    return Rehearsal(first, survey, share, log_weights, np.array(chances), cutoffs, pool_ratio, ratios)


log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SHOWN = 5
_TIMED_SHARDS, _TIMED_BYTES = 8, 16 << 20
_PACKED_BYTES = 4 << 20
_INDEX_BYTES, _WAITING_BYTES = 16, 64  # for each selected row


def forecast(
    surveyor: Surveyor,
    model: Model,
    goal: Goal,
    tried: Rehearsal,
    storing: OutputFormat,
    shuffle: bool,
    workers: int,
    fitting: float,
) -> dict[str, Any]:
    """`fitting` is the seconds that the model took."""
    survey, pool, unit = tried.survey, tried.first.pool, goal.budget.unit
    if tried.share > 1:
        log.warning(f"The budget is about {tried.share:.3g} times the pool, so the run would fail. Lower it.")
    if goal.filters.dedupe and not survey.whole:
        log.warning(
            "A sample meets few copies: with --dedupe, expect a lower cut-off, or a pool that runs out."
        )
    taken = tried.chances.sum(0) * pool[unit] / (survey.read[unit] * survey.kept_share)
    selected = {name: round((taken * rounds.sizes_of(survey, name)).sum()) for name in UNITS}
    if not tried.first.read["passed_cost"]:
        log.warning("No sampled document passes the filters, so expect the run to fail. Change the filters.")
    elif not selected["documents"]:
        log.warning("The budget holds less than one document, so expect the run to fail. Raise it.")
    output = packing = unpacked = 0.0
    if selected["documents"]:
        extra = (taken * survey.pile["extra_bytes"] / survey.pile["copies"]).sum()
        ratio, packing = _packing(tried, storing)
        unpacked = selected["bytes"] + extra
        output, packing = unpacked * ratio, unpacked * packing
    reading, scoring, compressed, units_of_work = _timings(surveyor, model)
    # Writing decodes all but plain JSON Lines again, and parses the chosen rows.
    share = selected["bytes"] / pool["bytes"]
    writing = reading * max(compressed, min(4 * share, 1)) + scoring * share + packing
    workers = min(workers, units_of_work)
    stored = (
        20
        + 8 * len(model.targets)
        + 8 * bool(model.chunk)
        + 16 * goal.filters.dedupe
        + bool(goal.filters.flags)
    )
    these_samples = sum(min(size, samples.SAMPLE_BYTES) for size in (pool["cost"], selected["bytes"]))
    spilled = 50 * selected["documents"] * goal.filters.dedupe
    converts = storing.format == "parquet" and not all(file.format in TABLES for file in surveyor.pool.files)
    if (
        shuffle
        or converts
        or waits_on_disk(unpacked, sum(file.size for file in surveyor.pool.files), storing, workers)
    ):
        spilled += unpacked + _WAITING_BYTES * selected["documents"]
    return {
        "format_version": FORMAT_VERSION,
        "dry_run": True,
        "pool": {name: round(pool[name]) for name in UNITS} | {"exact": tried.first.whole},
        "filtered_share": 1 - tried.first.read["passed_cost"] / tried.first.read["cost"],
        "selected": selected,
        "output_bytes": round(output + _INDEX_BYTES * selected["documents"]),
        "work_bytes": round(stored * pool["documents"] + these_samples + spilled),
        "seconds": fitting + (reading + scoring + writing) / workers,
        "workers": workers,
        "targets": [
            {"name": target.name, "cutoff": tried.cutoffs[k], "margin": _margin(tried, k)}
            for k, target in enumerate(model.targets)
        ],
    }


def _margin(tried: Rehearsal, target: int) -> list[dict[str, Any]]:
    weights = tried.log_weights[target]
    rows = np.argsort(abs(weights - tried.cutoffs[target]), kind="stable")[:_SHOWN]
    return [
        {"log_weight": float(weights[row]), "text": excerpt(tried.survey.pile.texts[row])}
        for row in sorted(rows, key=lambda row: -weights[row])
    ]


def _packing(tried: Rehearsal, output: OutputFormat) -> tuple[float, float]:
    """What compression leaves of the chosen text, and its seconds for each byte."""
    pile, file = tried.survey.pile, io.BytesIO()
    keys = digest_to_uniform(pile["digest"][:, 0]) / np.maximum(tried.chances.sum(0), 1e-100)
    rows = lowest_keys(keys, pile.texts.sizes, _PACKED_BYTES)
    texts, start = pile.texts.take(rows[: max(np.count_nonzero(keys[rows] < 1), 1)]), perf_counter()
    text = texts.joined
    if output.format == "parquet":
        with parquet_writer(file, compression=output.compression) as add:
            add(pa.record_batch({"text": as_strings(texts)}))
    else:
        with compressing(file, output.compression) as writer:
            writer.write(text)
    return file.tell() / len(text), (perf_counter() - start) / len(text)


def _timings(surveyor: Surveyor, model: Model) -> tuple[float, float, float, int]:
    """One worker's seconds to read the pool and to score it, its compressed share, and its shards."""
    plan, reader = shards.plan_shards(surveyor.pool.files), surveyor.pool.reader
    sizes = np.cumsum([shard.size for shard in plan])
    # Shards in proportion to their size, so that each speaks for an equal part of the pool.
    picks = np.searchsorted(sizes, (np.arange(_TIMED_SHARDS) + 0.5) / _TIMED_SHARDS * sizes[-1])
    reading = scoring = 0.0
    for pick, times in zip(*np.unique(picks, return_counts=True), strict=True):
        stored: list[int] = []
        left, working, start = _TIMED_BYTES, 0.0, perf_counter()
        for span in plan[pick].spans:
            # A range of Parquet may hold no row group, or one that is far larger than itself.
            timed = Span(span.file) if span.file.format == "parquet" else span
            with open_span(timed, reader, stored.append, verify=False) as cursor:
                for rows in cursor.rows():
                    began = perf_counter()
                    surveyor.screen.apply(rows.batch).score(model.scorer, model.tables)
                    working += perf_counter() - began
                    if (left := left - int(rows.sizes.sum())) <= 0:
                        break
            if left <= 0:
                break
        scale = times / _TIMED_SHARDS * sizes[-1] / max(sum(stored), 1)
        reading, scoring = reading + scale * (perf_counter() - start - working), scoring + scale * working
    compressed = (
        sum(
            file.size
            for file in surveyor.pool.files
            if file.format not in ("jsonl", HELD) or file.compression
        )
        / sizes[-1]
    )
    return float(reading), float(scoring), float(compressed), len(plan)
