"""Turns sentences into the features that a parser sees, and finds their best trees under its weights."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dsir.simd.jit import Floats, Integers
from dsir.trees.attributes import WordAttributes
from dsir.trees.embedding import Embedding
from dsir.trees.encoder import Encoder, Vectors
from dsir.trees.oracle import best_heads
from dsir.trees.sentence import Sentence, has_values
from dsir.trees.templates import Templates

log = logging.getLogger(__name__)


class ArcWeights(NamedTuple):
    """The weights that score arcs."""

    table: Vectors  # a weight for each bucket of the templates
    matrix: Vectors  # the bilinear weights; empty without an encoder


@dataclass(frozen=True)
class SentenceBatch:
    """The features of several sentences: their hashed attributes, and with an encoder their vectors."""

    attributes: WordAttributes
    node_vectors: list[Floats] | None

    @cached_property
    def _templates(self) -> Templates:
        # Cached, since development sentences are parsed many times.
        return Templates(self.attributes)

    def best_trees(self, weights: ArcWeights, single_root: bool) -> list[Integers]:
        """Return the heads of each sentence's best tree under `weights`."""
        matrix = weights.matrix.astype(np.float64)
        trees = []
        for index in range(self.attributes.sentence_count):
            scores = self._templates.scores(index, weights.table)
            if self.node_vectors:
                scores += self.node_vectors[index] @ matrix @ self.node_vectors[index].T
            trees.append(best_heads(scores, single_root))
        return trees


@dataclass(frozen=True)
class SentenceFeaturizer:
    """Extracts the features that a parser was trained with."""

    tag_columns: list[str]  # the tag columns that the training sentences had
    encoder: Encoder | None = None
    embedding: Embedding | None = None
    _warned_columns: set[str] = field(default_factory=set)

    def featurize(
        self, sentences: Sequence[Sentence], progress: Callable[[int], object] = lambda _: None
    ) -> SentenceBatch:
        """Return the features of `sentences`. Warn once if they lack tags that the training sentences had."""
        for name in {"upos", "xpos"}.intersection(self.tag_columns) - self._warned_columns:
            if not has_values(sentences, name):
                self._warned_columns.add(name)
                log.warning(
                    f"The parser was trained with {name.upper()} tags, and these sentences have none, so it "
                    "will do worse. Tag them, or train it on a file without that column."
                )
        node_vectors = None
        if self.encoder and self.embedding:
            vectors = self.encoder.vectors([sentence.words for sentence in sentences], progress)
            node_vectors = list(map(self.embedding.node_vectors, vectors))
        return SentenceBatch(WordAttributes(sentences, self.tag_columns), node_vectors)
