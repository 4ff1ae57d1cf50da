"""Attachment scores, as the CoNLL 2018 shared task counts them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dsir.trees.sentence import BLANK, Sentence


@dataclass(frozen=True)
class Evaluation:
    """Percent of the words with the right head (UAS), and the right label too (LAS); None if none count."""

    uas: float | None
    las: float | None
    uas_without_punctuation: float | None
    las_without_punctuation: float | None
    sentences: int
    words: int
    skipped: int = 0


def evaluation(pairs: Iterable[tuple[Sentence, Sentence]]) -> Evaluation:
    """Each pair is a gold sentence and its parse. Subtypes, after a colon, are not compared."""
    # For all words and then for those that are not punctuation: heads right, of; labels right too, of.
    counts, sentences = np.zeros((2, 4), np.int64), 0
    for gold, parsed in pairs:
        wanted, found = (
            np.array([its.partition(":")[0] for its in s.column("labels")]) for s in (gold, parsed)
        )
        tags, attached = np.array(gold.column("upos")), np.array(gold.heads) == np.array(parsed.heads)
        punctuation = np.where(tags == BLANK, wanted == "punct", tags == "PUNCT")
        labelled = wanted != BLANK
        marks = np.array(
            [attached, np.ones(len(gold), bool), attached & labelled & (wanted == found), labelled]
        )
        counts += marks.sum(axis=1), marks[:, ~punctuation].sum(axis=1)
        sentences += 1
    uas, las, plain_uas, plain_las = (
        100 * right / of if of else None for right, of in counts.reshape(4, 2).tolist()
    )
    return Evaluation(uas, las, plain_uas, plain_las, sentences, int(counts[0, 1]))
