"""Attachment scores, as the CoNLL 2018 shared task counts them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.trees.sentence import BLANK, Sentence


@dataclass(frozen=True)
class Evaluation:
    """A parser's attachment scores, in percent. A score is None if no word counts towards it.

    Attributes:
        uas: Words with the right head.
        las: Words with the right head and the right label, of those that have a gold label.
        uas_without_punctuation: `uas` over the words that are not punctuation.
        las_without_punctuation: `las` over the words that are not punctuation.
        sentences: The number of sentences scored.
        words: The number of words in those sentences.
        skipped: The number of bad sentences left out.
    """

    uas: float | None
    las: float | None
    uas_without_punctuation: float | None
    las_without_punctuation: float | None
    sentences: int
    words: int
    skipped: int = 0


def attachment_scores(pairs: Iterable[tuple[Sentence, Sentence]]) -> Evaluation:
    """Score pairs of a gold sentence and its parse."""
    # The rows are all words, and words that are not punctuation. The columns are those of `counted` below.
    counts = np.zeros((2, 4), np.int64)
    sentences = 0
    for gold, parsed in pairs:
        gold_labels = _labels_without_subtypes(gold)
        tags = np.array(gold.column("upos"))
        punctuation = np.where(tags == BLANK, gold_labels == "punct", tags == "PUNCT")
        has_label = gold_labels != BLANK
        right_head = np.array(gold.heads) == np.array(parsed.heads)
        right_label = right_head & has_label & (gold_labels == _labels_without_subtypes(parsed))
        counted = np.array([right_head, np.ones(len(gold), bool), right_label, has_label])
        counts += counted.sum(axis=1), counted[:, ~punctuation].sum(axis=1)
        sentences += 1
    uas, las, word_uas, word_las = (
        100 * right / total if total else None for right, total in counts.reshape(4, 2).tolist()
    )
    return Evaluation(uas, las, word_uas, word_las, sentences, words=int(counts[0, 1]))


def _labels_without_subtypes(sentence: Sentence) -> NDArray[np.str_]:
    return np.array([label.partition(":")[0] for label in sentence.column("labels")])
