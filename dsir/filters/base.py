"""The `Filter` interface, and the reasons for which a document is dropped.

Filters see the text, so they run in the scoring pass, and the ledger keeps their result. A length under
--min-tokens is found later, from what the ledger has. Leaks and copies cost more to find, so only the
documents that could be selected are checked for them, in `pipeline/checks.py`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from dsir.features.documents import Documents
from dsir.filters import FILTERS
from dsir.simd.jit import Bytes, Integers

KEPT = 0  # the drop reason of a document that no filter drops


class Filter(Protocol):
    """One reason to drop a document. A filter is a frozen dataclass, whose fields enter the cache key."""

    name: ClassVar[str]  # the reason, as manifests and score files store it

    @abstractmethod
    def drops(self, documents: Documents) -> NDArray[np.bool_]:
        """Return True for each document that must not be selected."""


def reason_names() -> tuple[str, ...]:
    """Return the stored names of all drop reasons. A document counts under the first that applies to it."""
    return ("where", "empty", "no_score", "excluded", "contaminated", "min_tokens", *FILTERS, "duplicate")


def reason_code(name: str) -> int:
    """Return the number that stands for a drop reason in arrays. Only the ledger stores these numbers."""
    return reason_names().index(name) + 1


def apply_filters(filters: Sequence[Filter], documents: Documents) -> Bytes:
    """Return each document's drop reason, or KEPT."""
    reasons = np.full(len(documents), KEPT, np.uint8)
    for rule in sorted(filters, key=lambda rule: -reason_code(rule.name)):
        reasons[rule.drops(documents)] = reason_code(rule.name)
    for numbers in documents.fields.values():
        reasons[np.isnan(numbers)] = reason_code("no_score")
    if documents.matches is not None:
        reasons[~documents.matches] = reason_code("where")
    return reasons


def with_length_reasons(reasons: Bytes | None, tokens: Integers, min_tokens: int) -> Bytes:
    """Return the filters' drop reasons, if any, with the empty documents and the short ones dropped too."""
    reasons = np.full(len(tokens), KEPT, np.uint8) if reasons is None else reasons.copy()
    for name, is_short in (("min_tokens", tokens < min_tokens), ("empty", tokens == 0)):
        code = reason_code(name)
        reasons[is_short & ((reasons == KEPT) | (reasons > code))] = code
    return reasons
