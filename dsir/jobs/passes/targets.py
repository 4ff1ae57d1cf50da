"""Reading a target: its counts, and the text to judge a selection by."""

import zlib
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from dsir.compiled.jit import Integers
from dsir.corpus import shards
from dsir.corpus.losses import Losses
from dsir.corpus.reader import Reader
from dsir.corpus.shards import Shard
from dsir.features.digests import digests, lots
from dsir.features.ngrams import Features
from dsir.jobs.inputs import Source
from dsir.jobs.passes.reading import Joined, blocks_of, together
from dsir.jobs.screen import Screen
from dsir.pile import Lottery, Pile
from dsir.reporting import kl
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.ledger import sparse
from dsir.selection.model import Yardstick

JUDGED_BYTES = 16 << 20  # of each target; more would not narrow the report's interval
_FEWEST_TO_HOLD_OUT = 20  # documents; a smaller target cannot spare any
_MOST_HELD_OUT = 0.25


@dataclass
class TargetText:
    """Index 0 is the text to fit on, and index 1 the tenth that may be held out."""

    counts: Integers
    tokens: Integers
    texts: list[Lottery]
    paper_counts: Integers
    digests: list[Integers]
    grams: int = 0  # fresh or not
    novel: int = 0
    documents: int = 0
    losses: Losses = field(default_factory=Losses)

    @classmethod
    def empty(cls, features: Features) -> "TargetText":
        counts, paper = np.zeros((2, features.buckets), np.int64), kl.papers(features).zeros()
        return cls(counts, np.zeros(2, np.int64), [Lottery(JUDGED_BYTES), Lottery(JUDGED_BYTES)], paper, [])

    def add(self, other: "TargetText") -> None:
        for name in vars(self).keys() - {"texts", "losses"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for ours, theirs in zip(self.texts, other.texts, strict=True):
            ours.add(theirs.drawn())

    @property
    def can_spare(self) -> bool:
        """Whether the rows set aside are enough to judge by, and little of the text: one may be a book."""
        return (
            self.documents >= _FEWEST_TO_HOLD_OUT and 0 < self.tokens[1] <= _MOST_HELD_OUT * self.tokens.sum()
        )

    def fitted(self, held_out: bool) -> Integers:
        counts: Integers = self.counts[0] if held_out else self.counts.sum(0)
        return counts

    def sample(self, held_out: bool) -> Pile:
        if held_out:
            return self.texts[1].drawn()
        both = Lottery(JUDGED_BYTES)
        for side in self.texts:
            both.add(side.drawn())
        return both.drawn()

    def yardstick(self, name: str, target: int | None, held_out: bool) -> Yardstick:
        groups = sparse(kl.grouped(self.sample(held_out).texts, kl.JUDGE).ravel())
        return Yardstick(name, target, int(self.tokens.sum()), groups, self.paper_counts)


def read_target(
    target: Source, role: str, features: Features, fresh: bool, chunk: int | None, executor: Executor
) -> TargetText:
    total = TargetText.empty(features)
    task = partial(_read_shard, target.reader, features, fresh, Screen(chunk))
    losses = []
    for index, part in executor.local.map(task, shards.plan(target.files), f"Reading the {role}", brief=True):
        total.add(part)
        losses.append((index, part.losses))
    total.losses = Losses.of(in_order(losses))
    if not (total.tokens.any() and total.counts.any()):
        raise target.no_text(role, total.losses)
    total.losses.warn(f"the {role} {target.name}")
    return total


def _read_shard(
    reader: Reader, features: Features, fresh: bool, screen: Screen, shard: Shard, tick: Tick
) -> TargetText:
    total = TargetText.empty(features)
    blocks = ((span.file, rows) for span, its in blocks_of(shard, reader, tick) for rows in its)
    for group in together(blocks, lambda block: int(block[1].sizes.sum())):
        for block in group:
            total.losses.note(*block)
        rows = Joined.of([rows for _, rows in group])
        # Going by the text keeps copies on one side, however the target is cut into files.
        text, bounds = rows.batch.data.data, pairwise(rows.batch.offsets.tolist())
        held_out = np.array([zlib.crc32(text[start:stop]) for start, stop in bounds], np.int64) % 10 == 0
        for side, batch in enumerate((rows.batch.take(~held_out), rows.batch.take(held_out))):
            documents = screen.apply(batch).batch
            walked = features.walk(documents, fresh=fresh, counts=total.counts[side])
            whole = features.walk(batch, fresh=fresh) if screen.chunk else walked
            total.novel += int(whole.novel.sum())
            total.grams += int(features.grams(whole.tokens).sum())
            kl.papers(features).count(batch, total.paper_counts)
            judged, found = kl.JUDGE.walk(batch).tokens, digests(batch)
            total.tokens[side] += judged.sum()
            total.documents += int(np.count_nonzero(judged))
            total.digests.append(found[judged > 0, 0])
            if screen.chunk:
                total.digests.append(digests(documents)[walked.tokens > 0, 0])
            total.texts[side].add(Pile(text=batch, lot=lots(found[:, 1])).take(judged > 0))
    return total
