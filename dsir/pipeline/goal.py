"""What is wanted of the pool: how much, in whose tokens, and less what."""

from dataclasses import dataclass
from typing import Any

from dsir.features.ngrams import Features
from dsir.features.subwords import Tokenizer
from dsir.filters.base import Filters
from dsir.io.sources import in_use
from dsir.pipeline.budget import Budget
from dsir.pipeline.sample import Survey


@dataclass(frozen=True)
class Goal:
    budget: Budget
    tokenizer: Tokenizer | None
    filters: Filters

    @property
    def settings(self) -> dict[str, Any]:
        return (
            self.budget.settings
            | in_use(tokenizer=self.tokenizer and self.tokenizer.name)
            | self.filters.settings
        )

    @property
    def inputs(self) -> dict[str, Any]:
        return in_use(tokenizer=self.tokenizer and self.tokenizer.identity) | self.filters.inputs

    def ratio(self, survey: Survey, features: Features) -> float:
        """The budget's tokens for each of ours in the pool, by a survey of random documents."""
        if self.tokenizer is None or self.budget.unit != "tokens" or not len(survey.pile):
            return 1.0
        return self.tokenizer.ratio(survey.pile.texts, features, survey.pile["copies"])

    def share_of(self, survey: Survey, features: Features) -> float:
        return self.budget.share_of(
            survey.pool | {"tokens": survey.pool["tokens"] * self.ratio(survey, features)}
        )
