"""The draw, tried on a sample: what --dry-run shows, and where --tokenizer is calibrated."""

from dataclasses import dataclass

import numpy as np

from dsir.compiled.jit import Floats
from dsir.errors import DsirError
from dsir.jobs import rounds
from dsir.jobs.goal import Goal
from dsir.jobs.passes import survey as surveying
from dsir.jobs.passes.survey import Keep, Survey, Surveyor
from dsir.jobs.targets import parts_of
from dsir.selection.draw import Draw
from dsir.selection.model import Model
from dsir.selection.noise import inclusion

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
                taken = inclusion(logits, sizes, available, budget * part / ratio)[0]
                ratio = goal.tokenizer.ratio(texts, model.features, taken)
        taken, cutoff = inclusion(logits, sizes, available, budget * part / ratio)
        available = available - taken
        chances.append(taken)
        cutoffs.append(cutoff / sharpness)
        ratios.append(ratio)
    return Rehearsal(first, survey, share, log_weights, np.array(chances), cutoffs, pool_ratio, ratios)
