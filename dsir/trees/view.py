"""Sentences as a parser sees them, and their best trees under its weights."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dsir.simd.jit import Floats, Integers
from dsir.trees.attributes import Attributes
from dsir.trees.embedding import Embedding
from dsir.trees.encoder import Encoder, Vectors
from dsir.trees.oracle import best_heads
from dsir.trees.sentence import Sentence, filled
from dsir.trees.templates import Templates

log = logging.getLogger(__name__)


class Weights(NamedTuple):
    table: Vectors  # for each bucket of the templates
    matrix: Vectors  # of the bilinear features; empty without an encoder


@dataclass(frozen=True)
class Seen:
    attributes: Attributes
    nodes: list[Floats] | None

    @cached_property
    def _templates(self) -> Templates:
        """Development sentences are parsed many times."""
        return Templates(self.attributes)

    def heads(self, weights: Weights, single_root: bool) -> list[Integers]:
        matrix, heads = weights.matrix.astype(np.float64), []
        for k in range(len(self.attributes.starts) - 1):
            scores = self._templates.scores(k, weights.table)
            if self.nodes:
                scores += self.nodes[k] @ matrix @ self.nodes[k].T
            heads.append(best_heads(scores, single_root))
        return heads


@dataclass(frozen=True)
class View:
    tagged: list[str]  # the columns of tags that the training sentences had
    encoder: Encoder | None = None
    embedding: Embedding | None = None
    _missed: set[str] = field(default_factory=set)

    def see(self, sentences: Sequence[Sentence], progress: Callable[[int], object] = lambda _: None) -> Seen:
        for name in {"upos", "xpos"}.intersection(self.tagged) - self._missed:
            if not filled(sentences, name):
                self._missed.add(name)
                log.warning(
                    f"The parser was trained with {name.upper()} tags, and these sentences have none, so it "
                    "will do worse. Tag them, or train it on a file without that column."
                )
        nodes = None
        if self.encoder and self.embedding:
            nodes = list(
                map(self.embedding.nodes, self.encoder.vectors([its.words for its in sentences], progress))
            )
        return Seen(Attributes(sentences, self.tagged), nodes)
