"""--dry-run: what to expect of a run, from a rehearsal and from timing a little of the work."""

import io
import logging
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

from dsir.corpus import shards
from dsir.corpus.files import HELD, TABLES
from dsir.corpus.formats import opened
from dsir.corpus.shards import Span
from dsir.corpus.table import as_strings
from dsir.corpus.writer import Output, compressing, parquet_writer
from dsir.features.digests import lots
from dsir.jobs import rounds
from dsir.jobs.goal import Goal
from dsir.jobs.passes.layout import waits_on_disk
from dsir.jobs.passes.scored import UNITS
from dsir.jobs.passes.survey import Surveyor
from dsir.jobs.rehearsal import Rehearsal
from dsir.pile import lowest
from dsir.reporting import evidence
from dsir.reporting.text import excerpt
from dsir.selection.model import Model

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
    storing: Output,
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
    samples = sum(min(size, evidence.SAMPLE_BYTES) for size in (pool["cost"], selected["bytes"]))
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
        "work_bytes": round(stored * pool["documents"] + samples + spilled),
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


def _packing(tried: Rehearsal, output: Output) -> tuple[float, float]:
    """What compression leaves of the chosen text, and its seconds for each byte."""
    pile, file = tried.survey.pile, io.BytesIO()
    keys = lots(pile["digest"][:, 0]) / np.maximum(tried.chances.sum(0), 1e-100)
    rows = lowest(keys, pile.texts.sizes, _PACKED_BYTES)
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
    plan, reader = shards.plan(surveyor.pool.files), surveyor.pool.reader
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
            with opened(timed, reader, stored.append, verify=False) as cursor:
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
