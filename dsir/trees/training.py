"""Trains a parser: featurize the sentences, solve for the arc weights, and fit the labeller."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dsir.progress import ProgressBar
from dsir.simd.jit import Floats, Integers
from dsir.trees.attributes import WordAttributes
from dsir.trees.design import ArcFeatures, BilinearFeatures, ConcatenatedFeatures, TemplateFeatures
from dsir.trees.embedding import Embedding
from dsir.trees.encoder import Encoder
from dsir.trees.labels import LabelFeatures, Labeller
from dsir.trees.model import ParserModel
from dsir.trees.problem import Iterate, TrainingProblem
from dsir.trees.progress import progress_bar
from dsir.trees.sentence import TAG_COLUMNS, Sentence, has_values
from dsir.trees.settings import SOLVERS, ParserSettings
from dsir.trees.templates import BUCKETS, Templates
from dsir.trees.view import ArcWeights, SentenceBatch, SentenceFeaturizer

log = logging.getLogger(__name__)


def fit(
    sentences: Sequence[Sentence], dev: Sequence[Sentence], settings: ParserSettings, verbose: bool
) -> ParserModel:
    """Train on `sentences`, whose trees the caller has checked. `dev` may be empty."""
    featurizer, batch, dev_batch = _featurize(sentences, dev, settings, verbose)
    trees = [np.array(sentence.heads, np.int64) for sentence in sentences]
    # The solvers multiply small matrices, which threads only slow down.
    with threadpool_limits(1, "blas"):
        weights, results = _solve(batch, trees, dev_batch, dev, settings, verbose)
    labels = [label for sentence in sentences for label in sentence.column("labels")]
    labeller = Labeller.fit(LabelFeatures(batch.attributes, trees, batch.node_vectors), labels, verbose)
    results = {"sentences": len(sentences), "words": len(labels)} | results
    return ParserModel(settings.to_json(), results, featurizer, weights, labeller)


def _featurize(
    sentences: Sequence[Sentence], dev: Sequence[Sentence], settings: ParserSettings, verbose: bool
) -> tuple[SentenceFeaturizer, SentenceBatch, SentenceBatch | None]:
    """Fit a featurizer to `sentences`, and return it with the features of `sentences` and of `dev`."""
    tag_columns = [name for name in TAG_COLUMNS if has_values(sentences, name)]
    if settings.encoder is None:
        featurizer = SentenceFeaturizer(tag_columns)
        return featurizer, featurizer.featurize(sentences), featurizer.featurize(dev) if dev else None
    encoder = Encoder(settings.encoder, settings.layer)
    with progress_bar("Encoding", len(sentences) + len(dev), "sentences", verbose) as bar:
        vectors = encoder.vectors([sentence.words for sentence in sentences], bar.update)
        embedding = Embedding.fit(vectors)
        featurizer = SentenceFeaturizer(tag_columns, encoder, embedding)
        node_vectors = list(map(embedding.node_vectors, vectors))
        batch = SentenceBatch(WordAttributes(sentences, tag_columns), node_vectors)
        return featurizer, batch, featurizer.featurize(dev, bar.update) if dev else None


def _solve(
    batch: SentenceBatch,
    trees: Sequence[Integers],
    dev_batch: SentenceBatch | None,
    dev: Sequence[Sentence],
    settings: ParserSettings,
    verbose: bool,
) -> tuple[ArcWeights, dict[str, Any]]:
    """Run the solver, and return the chosen weights with the figures that a parser file stores."""
    features = _TrainingFeatures(batch, settings.templates)
    problem = TrainingProblem(features, trees, settings.l2, settings.single_root, settings.smoothing)
    dev_heads = np.array([head for sentence in dev for head in np.array(sentence.heads)])

    def uas_of(held_out: SentenceBatch, weights: Floats) -> float:
        predicted = np.concatenate(held_out.best_trees(features.arc_weights(weights), settings.single_root))
        return 100 * float(np.mean(predicted == dev_heads))

    solver = SOLVERS[settings.solver]
    with progress_bar("Training", None if solver.stops_by_gap else settings.steps, "steps", verbose) as bar:
        tracker = _IterateTracker(partial(uas_of, dev_batch) if dev_batch else None, bar)
        solver.run(problem, settings.steps, settings.tolerance, np.random.default_rng(settings.seed), tracker)
        bar.total = bar.n
    last = tracker.last
    if last.step == settings.steps and (last.gap or 0) > settings.tolerance * (last.objective or 0) > 0:
        log.warning(
            f"The steps ran out at a duality gap of {last.gap:.3g}, above the tolerance. More steps, or a "
            "larger l2, would close it."
        )
    best = tracker.best
    objective = problem.objective(best.weights) if best.objective is None else best.objective
    results = {"steps": best.step, "objective": objective, "duality_gap": best.gap, "dev_uas": tracker.uas}
    return features.arc_weights(best.weights), results


class _TrainingFeatures(ConcatenatedFeatures):
    """The template features followed by the bilinear features. Either kind may be absent."""

    def __init__(self, batch: SentenceBatch, use_templates: bool) -> None:
        parts: list[ArcFeatures] = []
        self._buckets = np.empty(0, np.uint32)
        self._width = 0
        if use_templates:
            hashed = TemplateFeatures(Templates(batch.attributes), batch.attributes.sentence_count)
            parts.append(hashed)
            self._buckets = hashed.buckets
        if batch.node_vectors:
            parts.append(BilinearFeatures(batch.node_vectors))
            self._width = batch.node_vectors[0].shape[1]
        super().__init__(parts)

    def arc_weights(self, weights: Floats) -> ArcWeights:
        """Split a solver's weight vector into the table and the matrix that a parser stores."""
        count = len(self._buckets)
        table = np.zeros(BUCKETS, np.float32)
        table[self._buckets] = weights[:count]
        return ArcWeights(table, weights[count:].reshape(self._width, self._width).astype(np.float32))


class _IterateTracker:
    """A solver's callback. The best iterate has the highest development UAS, or without one is the last."""

    def __init__(self, uas_of: Callable[[Floats], float] | None, bar: ProgressBar) -> None:
        self._uas_of = uas_of
        self._bar = bar
        self.best = self.last = Iterate(0, np.empty(0))
        self.uas: float | None = None

    def __call__(self, iterate: Iterate | None) -> None:
        if iterate:
            self.last = iterate
            uas = self._uas_of(iterate.weights) if self._uas_of else None
            if (uas or 0) >= (self.uas or 0):
                self.best = iterate
                self.uas = uas
            notes = []
            if iterate.gap and iterate.objective:
                notes.append(f"gap {iterate.gap / iterate.objective:.1%}")
            if uas:
                notes.append(f"UAS {uas:.1f}")
            self._bar.set_postfix_str(", ".join(notes), refresh=False)
        self._bar.update()
