"""--score-field: the score is a number that each row already has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from dsir.features.documents import Documents
from dsir.features.ngrams import token_counts
from dsir.scorers.base import Scorer
from dsir.simd.jit import Floats, Integers


@dataclass(frozen=True)
class ColumnScorer(Scorer):
    """Gives a document the number in its row's `field`, which is a dotted path."""

    name: ClassVar[str] = "column"
    field: str

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,)

    def score(self, documents: Documents) -> tuple[Floats, Integers]:
        return documents.fields[self.field][None], token_counts(documents.texts)

    def stored(self) -> dict[str, Any]:
        return {"score_field": self.field}

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "ColumnScorer":
        if not isinstance(values["score_field"], str):
            raise ValueError("the field has no name")
        return cls(values["score_field"])
