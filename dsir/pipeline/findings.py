"""Where the ledger has what the checks found among a segment's candidates: leaks, copies and subwords."""

from dataclasses import dataclass, replace

import numpy as np

from dsir.filters.base import KEPT, reason_code
from dsir.pipeline.candidates import DocumentScores
from dsir.pipeline.sketch_blocks import BlockCopies
from dsir.runtime.ledger import Ledger
from dsir.sampling import RowSample

LEAK_COLUMNS = ("number", "reason", "index", "example", "words")


def load_leaks(ledger: Ledger, key: str) -> RowSample:
    """Return an entry's leaks: their `number` and matching `words`, with columns of `Contamination.check`."""
    names = [*LEAK_COLUMNS, "words.sizes"]
    return RowSample.from_arrays("", dict(zip(names, ledger.arrays(key, *names), strict=True)))


@dataclass(frozen=True, slots=True)
class Findings:
    """The keys of a segment's entries. Without `dedupe`, its copies are only counted."""

    ledger: Ledger
    leaks_key: str | None
    copies_keys: tuple[str, ...]  # each of a `BlockCopies`
    dedupe: bool
    subwords_key: str | None  # of the candidates' `numbers`, and their `subwords` under --tokenizer

    @property
    def keys(self) -> list[str]:
        """The keys of the leaks and of the copies."""
        return [key for key in (self.leaks_key, *self.copies_keys) if key]

    def applied_to(self, scores: DocumentScores) -> DocumentScores:
        """Return the segment's scores with the documents to drop, and with new noise where it is due.

        The best of several versions of a text has had the best of several draws. So it draws once more, and
        then has the chance of a text without copies. Exact copies have the same noise anyway.
        """
        first = scores.numbers[0]
        reasons = np.full(len(scores.numbers), KEPT, np.uint8)
        digests = scores.digests.copy()
        for key in self.copies_keys if self.dedupe else ():
            found = BlockCopies.load(self.ledger, key)
            reasons[found.numbers - first] = reason_code("duplicate")
            digests[found.with_versions - first] ^= -1
        if self.leaks_key:
            numbers, leak_reasons = self.ledger.arrays(self.leaks_key, "number", "reason")
            is_dropped = leak_reasons != KEPT
            reasons[numbers[is_dropped] - first] = leak_reasons[is_dropped]
        subwords = None
        if self.subwords_key:
            numbers, counts = self.ledger.arrays(self.subwords_key, "numbers", "subwords")
            subwords = np.zeros_like(scores.tokens)
            subwords[numbers - first] = counts
        return replace(scores, digests=digests, check_reasons=reasons, subwords=subwords)
