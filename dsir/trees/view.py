"""Sentences as a parser sees them, and their best trees under its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsir.compiled.jit import Floats, Integers
from dsir.trees.attributes import Attributes
from dsir.trees.embedding import Embedding
from dsir.trees.encoder import Encoder, Vectors
from dsir.trees.oracle import best_heads
from dsir.trees.sentence import Sentence
from dsir.trees.templates import Templates


class Weights(NamedTuple):
    table: Vectors  # for each bucket of the templates
    matrix: Vectors  # of the bilinear features; empty without an encoder


@dataclass(frozen=True)
class Seen:
    attributes: Attributes
    nodes: list[Floats] | None

    def heads(self, weights: Weights, single_root: bool) -> list[Integers]:
        templates, matrix, heads = Templates(self.attributes), weights.matrix.astype(np.float64), []
        for k in range(len(self.attributes.starts) - 1):
            scores = templates.scores(k, weights.table)
            if self.nodes:
                scores += self.nodes[k] @ matrix @ self.nodes[k].T
            heads.append(best_heads(scores, single_root))
        return heads


@dataclass(frozen=True)
class View:
    tagged: list[str]  # the columns of tags that the training sentences had
    encoder: Encoder | None = None
    embedding: Embedding | None = None

    def see(self, sentences: Sequence[Sentence], tick: Callable[[int], object] = lambda _: None) -> Seen:
        nodes = None
        if self.encoder and self.embedding:
            nodes = list(
                map(self.embedding.nodes, self.encoder.vectors([its.words for its in sentences], tick))
            )
        return Seen(Attributes(sentences, self.tagged), nodes)
