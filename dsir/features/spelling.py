"""From buckets back to n-grams, which takes some text that has them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Bytes, Words, kernel
from dsir.features import characters, twin
from dsir.features.characters import Table
from dsir.features.ngrams import Features, scratch_for
from dsir.features.tokenizer import tokenize

_LOOKS = 12  # occurrences of a bucket that vote for its name
_LONGEST = 60  # characters


class Spelled:
    """One text's n-grams by their place in its listing: the unigrams, then the bigrams, and so on."""

    def __init__(self, text: str, features: Features) -> None:
        self._tokens: Sequence[str] = twin.tokens(text, "reference") if features.kind == "reference" else ()
        self._count = len(self._tokens)
        if features.kind == "fast":
            batch = Batch.of([text])
            self._text, self._starts, self._ends, _ = scratch_for(batch)
            bounds = self._text, self._starts, self._ends
            self._count = _tokenize(batch.data, batch.offsets[1], characters.frozen(), *bounds)

    def __getitem__(self, place: int) -> str:
        size = 1
        while place > self._count - size:
            place, size = place - (self._count - size + 1), size + 1
        return " ".join(map(self._token, range(place, place + size)))[:_LONGEST]

    def _token(self, at: int) -> str:
        if self._tokens:
            return self._tokens[at]
        return str(self._text.data[self._starts[at] : self._ends[at]], "utf-8")


def names(buckets: Sequence[int], batch: Batch, features: Features) -> dict[int, str]:
    """The commonest n-gram in each of the buckets that the texts have."""
    walked = features.walk(batch, listing=True)
    wanted = np.zeros(features.buckets, bool)
    wanted[list(buckets)] = True
    places = np.flatnonzero(wanted[walked.listed])
    found = walked.listed[places]
    looks = [np.empty(0, np.int64)]
    for bucket in buckets:
        its = places[found == bucket]
        looks.append(its[:: len(its) // _LOOKS + 1])
    places = np.sort(np.concatenate(looks))
    rows = np.searchsorted(walked.bounds, places, "right") - 1
    votes: Counter[tuple[int, str]] = Counter()
    for row in np.unique(rows).tolist():
        spelled = Spelled(batch[row], features)
        votes.update((int(walked.listed[at]), spelled[at - walked.bounds[row]]) for at in places[rows == row])
    return dict(pair for pair, _ in reversed(votes.most_common()))


@kernel
def _tokenize(data: Bytes, size: int, table: Table, text: Bytes, starts: Words, ends: Words) -> int:
    return tokenize(data, 0, size, table, text, starts, ends)
