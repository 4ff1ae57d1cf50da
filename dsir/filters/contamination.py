"""Leaks: checking rows against all the examples that no selected row may contain."""

from dataclasses import dataclass, replace

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.features.words import Words, quote
from dsir.filters.base import KEPT, reason_code
from dsir.filters.examples import NO_MATCH, ExampleIndex
from dsir.runtime.ledger import JsonObject
from dsir.sampling import RowSample
from dsir.simd.jit import Bytes, Integers

CONTAMINATED = "contaminated"  # the drop reason for an example of a target or of --heldout
EXCLUDED = "excluded"  # and for one of --exclude
_MAX_QUOTED_WORDS = 80


@dataclass(frozen=True)
class Contamination:
    """The examples of a run. The rule of 13 words always drops a row, and the others with `decontaminate`."""

    indexes: tuple[ExampleIndex, ...]
    decontaminate: bool
    # For a model that has no index: the sorted digests of its targets' rows, which find exact copies.
    target_digests: Integers | None = None

    @property
    def drops_rows(self) -> bool:
        """Whether any row could be dropped."""
        return any(map(self._drops, self.indexes)) or (self.decontaminate and self.target_digests is not None)

    def only_dropping(self) -> "Contamination":
        """Return these examples without the indexes whose matches would only be counted."""
        return replace(self, indexes=tuple(filter(self._drops, self.indexes)))

    def check(self, texts: Batch, words: Words) -> RowSample:
        """Return the texts that contain an example, given their words.

        Each has its `text_index`, its drop `reason` (KEPT if it is only counted), the number of the `index`
        and of the `example` that it matches, and the range from `first` to `stop` of the words that do.
        """
        reasons = np.full(len(texts), KEPT, np.uint8)
        found = np.full((4, len(texts)), NO_MATCH)
        is_leak = np.zeros(len(texts), bool)
        for k, index in sorted(enumerate(self.indexes), key=lambda pair: self._precedence(pair[1])):
            matches = index.find(words)
            is_new = (matches.examples != NO_MATCH) & ~is_leak
            found[0, is_new] = k
            found[1:, is_new] = np.array(matches)[:, is_new]
            reasons[is_new] = reason_code(index.reason) if self._drops(index) else KEPT
            is_leak |= is_new
        if self.target_digests is not None:
            is_new = np.isin(digests(texts)[:, 0], self.target_digests) & ~is_leak
            found[2, is_new] = 0
            found[3, is_new] = words.counts[is_new]
            reasons[is_new] = reason_code(CONTAMINATED) if self.decontaminate else KEPT
            is_leak |= is_new
        at = np.flatnonzero(is_leak)
        indexes, examples, firsts, stops = found[:, at]
        return RowSample(
            text_index=at, reason=reasons[at], index=indexes, example=examples, first=firsts, stop=stops
        )

    def drop_reasons(self, texts: Batch, words: Words | None = None) -> Bytes:
        """Return each text's drop reason, or KEPT. `words` are the texts', if they are at hand."""
        reasons = np.full(len(texts), KEPT, np.uint8)
        leaks = self.check(texts, words or Words.of(texts))
        reasons[leaks["text_index"]] = leaks["reason"]
        return reasons

    def reason(self, index: int) -> str:
        """Return the name of the drop reason for an `index` that `check` gave."""
        return CONTAMINATED if index == NO_MATCH else self.indexes[index].reason

    def origin(self, index: int, example: int) -> JsonObject | None:
        """Return the file and the row of an example that `check` gave, if they are known."""
        return None if index == NO_MATCH else self.indexes[index].origin(example)

    def _drops(self, index: ExampleIndex) -> bool:
        return self.decontaminate or index.by_shared_run

    def _precedence(self, index: ExampleIndex) -> tuple[bool, int]:
        return not self._drops(index), reason_code(index.reason)


def matching_words(texts: Batch, leaks: RowSample) -> Batch:
    """Return the words that match in each of the `leaks`, which `Contamination.check` found in `texts`."""
    stops = np.minimum(leaks["stop"], leaks["first"] + _MAX_QUOTED_WORDS)
    return quote(texts.take(leaks["text_index"]), np.ascontiguousarray(leaks["first"]), stops)
