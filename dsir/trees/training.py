"""From checked sentences and settings to a model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from dsir.simd.jit import Floats, Integers
from dsir.trees.attributes import Attributes
from dsir.trees.design import Bilinear, Design, Hashed, Joined
from dsir.trees.embedding import Embedding
from dsir.trees.encoder import Encoder
from dsir.trees.labels import Forest, Labeller
from dsir.trees.model import Model
from dsir.trees.problem import Iterate, Problem
from dsir.trees.progress import progress
from dsir.trees.sentence import TAGS, Sentence, filled
from dsir.trees.settings import SOLVERS, Settings
from dsir.trees.templates import BUCKETS, Templates
from dsir.trees.view import Seen, View, Weights

log = logging.getLogger(__name__)


def fit(sentences: Sequence[Sentence], dev: Sequence[Sentence], settings: Settings, shown: bool) -> Model:
    view, seen, seen_dev = _look(sentences, dev, settings, shown)
    heads = [np.array(sentence.heads, np.int64) for sentence in sentences]
    # The solvers multiply small matrices, which threads only slow down.
    with threadpool_limits(1, "blas"):
        weights, results = _solve(seen, heads, seen_dev, dev, settings, shown)
    labels = [label for sentence in sentences for label in sentence.column("labels")]
    labeller = Labeller.fit(Forest(seen.attributes, heads, seen.nodes), labels, shown)
    results = {"sentences": len(sentences), "words": len(labels)} | results
    return Model(asdict(settings), results, view, weights, labeller)


def _look(
    sentences: Sequence[Sentence], dev: Sequence[Sentence], settings: Settings, shown: bool
) -> tuple[View, Seen, Seen | None]:
    tagged = [name for name in TAGS if filled(sentences, name)]
    if settings.encoder is None:
        view = View(tagged)
        return view, view.see(sentences), view.see(dev) if dev else None
    encoder = Encoder(settings.encoder, settings.layer)
    with progress("Encoding", len(sentences) + len(dev), "sentences", shown) as bar:
        vectors = encoder.vectors([sentence.words for sentence in sentences], bar.update)
        embedding = Embedding.fit(vectors)
        view = View(tagged, encoder, embedding)
        seen = Seen(Attributes(sentences, tagged), list(map(embedding.nodes, vectors)))
        return view, seen, view.see(dev, bar.update) if dev else None


class _Features(Joined):
    """The templates and the bilinear features, and which of a solver's weights are whose."""

    def __init__(self, seen: Seen, templates: bool) -> None:
        hashed = Hashed(Templates(seen.attributes), (len(seen.attributes.starts) - 1) * templates)
        bilinear: list[Design] = [Bilinear(seen.nodes)] if seen.nodes else []
        super().__init__([hashed] * templates + bilinear)
        self._buckets, self._width = hashed.buckets, seen.nodes[0].shape[1] if seen.nodes else 0

    def split(self, weights: Floats) -> Weights:
        table, count = np.zeros(BUCKETS, np.float32), len(self._buckets)
        table[self._buckets] = weights[:count]
        return Weights(table, weights[count:].reshape(self._width, self._width).astype(np.float32))


class _Keeper:
    """Keeps the last iterate, or the one that finds most heads of the development sentences."""

    def __init__(self, uas_of: Callable[[Floats], float] | None, bar: "tqdm[Any]") -> None:
        self._uas_of, self._bar = uas_of, bar
        self.kept = self.last = Iterate(0, np.empty(0))
        self.uas: float | None = None

    def __call__(self, iterate: Iterate | None) -> None:
        if iterate:
            self.last, uas = iterate, self._uas_of(iterate.weights) if self._uas_of else None
            if (uas or 0) >= (self.uas or 0):
                self.kept, self.uas = iterate, uas
            notes = (
                [f"gap {iterate.gap / iterate.objective:.1%}"] if iterate.gap and iterate.objective else []
            )
            self._bar.set_postfix_str(", ".join(notes + ([f"UAS {uas:.1f}"] if uas else [])), refresh=False)
        self._bar.update()


def _solve(
    seen: Seen,
    heads: Sequence[Integers],
    seen_dev: Seen | None,
    dev: Sequence[Sentence],
    settings: Settings,
    shown: bool,
) -> tuple[Weights, dict[str, Any]]:
    features = _Features(seen, settings.templates)
    problem = Problem(features, heads, settings.l2, settings.single_root, settings.smoothing)
    dev_heads = np.array([head for its in dev for head in np.array(its.heads)])

    def uas_of(held_out: Seen, weights: Floats) -> float:
        found = np.concatenate(held_out.heads(features.split(weights), settings.single_root))
        return 100 * float(np.mean(found == dev_heads))

    solver = SOLVERS[settings.solver]
    with progress("Training", None if solver.has_gap else settings.steps, "steps", shown) as bar:
        keeper = _Keeper(partial(uas_of, seen_dev) if seen_dev else None, bar)
        solver.run(problem, settings.steps, settings.tolerance, np.random.default_rng(settings.seed), keeper)
        bar.total = bar.n
    kept, last = keeper.kept, keeper.last
    if last.step == settings.steps and (last.gap or 0) > settings.tolerance * (last.objective or 0) > 0:
        log.warning(
            f"The steps ran out at a duality gap of {last.gap:.3g}, above the tolerance. More steps, or a "
            "larger l2, would close it."
        )
    objective = problem.objective(kept.weights) if kept.objective is None else kept.objective
    results = {"steps": kept.step, "objective": objective, "duality_gap": kept.gap, "dev_uas": keeper.uas}
    return features.split(kept.weights), results
