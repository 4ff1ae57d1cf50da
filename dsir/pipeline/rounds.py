"""Fitting `match` in rounds, so that a sample of bounded size always holds enough of the chosen rows.

The first round fits a random sample, for a budget large enough to choose ENOUGH_BYTES of it. Each
later one reads more of the pool, keeps the best by the tables so far, and fits for a smaller budget.
"""

from collections.abc import Sequence

import numpy as np

from dsir.pipeline import sample as surveying
from dsir.pipeline.sample import Survey, Surveyor
from dsir.scorers import match
from dsir.simd.jit import Floats, Integers

ENOUGH_BYTES = 3 << 19
_GROWTH = 16


def fit_in_rounds(
    surveyor: Surveyor,
    first: Survey,
    targets: Integers,
    parts: Sequence[float],
    unit: str,
    share: float,
    temperature: float,
) -> Floats:
    """A table for each target. Together they select `share` of the pool, each its part of that."""
    room, survey = surveying.ROOM_BYTES, first
    history: list[Floats] = []
    # A small pool is cheap to read again, which is worth it if the selection leaves room for its rivals.
    cheap = first.whole and share * first.read["cost"] < room / 3
    while True:
        last = survey.complete or not len(survey.pile) or (share * survey.seen >= ENOUGH_BYTES and not cheap)
        aim = share if last else max(share, min(ENOUGH_BYTES / survey.seen, 0.25))
        budget = aim * survey.read[unit] * survey.kept_share
        history.append(_tables(surveyor, survey, first.counts, targets, parts, unit, budget, temperature))
        if last:
            return history[-1]
        wanted = min(_GROWTH * survey.seen, 2 * ENOUGH_BYTES / share) / survey.pool["cost"]
        # What the last tables undervalue, the ones before them may not.
        rooms = [room * part / 2**age for age in range(len(history[-2:])) for part in parts]
        tables = np.concatenate(history[:-3:-1])
        later = surveyor.again(survey, 1.0 if first.whole else wanted, tables, rooms)
        if not len(later.pile) or later.seen <= survey.seen:
            return history[-1]
        survey = later


def copies_of(survey: Survey, dedupe: bool) -> Floats:
    """How many times each text of the pile could be selected."""
    return np.ones(len(survey.pile)) if dedupe or not len(survey.pile) else survey.pile["copies"]


def sizes_of(survey: Survey, unit: str) -> Floats:
    pile = survey.pile
    if unit == "documents" or not len(pile):
        return np.ones(len(pile))
    return np.array(pile["tokens"] if unit == "tokens" else pile.texts.sizes, np.float64)


def _tables(
    surveyor: Surveyor,
    survey: Survey,
    pool: Integers,
    targets: Integers,
    parts: Sequence[float],
    unit: str,
    budget: float,
    temperature: float,
) -> Floats:
    walked = surveyor.scorer.features.extract(survey.pile.texts, fresh=True, listing=True)
    merits, sizes = surveyor.scorer.merits(walked, survey.novelty), sizes_of(survey, unit)
    available, tables = copies_of(survey, surveyor.screen.dedupe), []
    for target, part, merit in zip(targets, parts, merits, strict=True):
        candidates = match.Candidates(walked.listed, walked.bounds, merit, sizes)
        # A colder draw is nearly top-k, which has no fixed point to find; the table serves it as well.
        solution = match.solve(
            candidates, target, pool, budget * part, available, max(temperature, match.TEMPERATURE)
        )
        available = available - solution.chances
        tables.append(solution.table)
    return np.array(tables)
