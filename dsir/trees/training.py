"""From checked sentences and settings to a model."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from dsir.compiled.jit import Floats
from dsir.errors import UsageError
from dsir.options import number_up_to, one_of, positive_number, whole_number
from dsir.trees.attributes import Attributes
from dsir.trees.descent import game, stochastic
from dsir.trees.design import Bilinear, Design, Hashed, Joined
from dsir.trees.embedding import Embedding
from dsir.trees.encoder import Encoder
from dsir.trees.labels import Forest, Labeller
from dsir.trees.likelihood import likelihood
from dsir.trees.marginal import marginal
from dsir.trees.model import Model
from dsir.trees.problem import Iterate, Problem, Watch
from dsir.trees.progress import progress
from dsir.trees.sentence import TAGS, Sentence, filled
from dsir.trees.templates import BUCKETS, Templates
from dsir.trees.view import Seen, View, Weights

log = logging.getLogger(__name__)


class Solver(NamedTuple):
    run: Callable[[Problem, int, float, np.random.Generator, Watch], None]
    l2: float
    steps: int


SOLVERS = {
    "marginal": Solver(marginal, 0.2, 1000),
    "stochastic": Solver(stochastic, 0.2, 1000),
    "game": Solver(game, 0.2, 500),
    "likelihood": Solver(likelihood, 0.03, 1000),
}


@dataclass(frozen=True)
class Settings:
    solver: str
    l2: float
    smoothing: float
    single_root: bool
    encoder: str | None
    layer: int | None
    templates: bool
    steps: int
    tolerance: float
    seed: int

    @classmethod
    def checked(cls, given: dict[str, Any], prefix: str = "") -> Self:
        """Errors name each setting with the prefix, which makes it a flag."""
        solver = SOLVERS[one_of(f"{prefix}solver", given["solver"], SOLVERS)]
        l2, steps, layer, encoder = (given[name] for name in ("l2", "steps", "layer", "encoder"))
        settings = cls(
            given["solver"],
            solver.l2 if l2 is None else positive_number(f"{prefix}l2", l2),
            number_up_to(f"{prefix}smoothing", given["smoothing"], 1e6),
            bool(given["single_root"]),
            None if encoder is None else os.fspath(encoder),
            None if layer is None else whole_number(f"{prefix}layer", layer),
            bool(given["templates"]),
            solver.steps if steps is None else whole_number(f"{prefix}steps", steps, 1),
            number_up_to(f"{prefix}tolerance", given["tolerance"], 1),
            whole_number(f"{prefix}seed", given["seed"]),
        )
        if not 1e-9 <= settings.l2 <= 1e9:
            raise UsageError(f"{prefix}l2 must be from 1e-9 to 1e9, not {l2!r}.")
        if settings.smoothing and settings.solver in ("game", "likelihood"):
            raise UsageError(f"{prefix}smoothing is for the marginal and stochastic solvers.")
        if encoder is None and (layer is not None or not settings.templates):
            raise UsageError(f"Choosing a layer, or leaving the templates out, needs {prefix}encoder.")
        return settings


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


def _solve(
    seen: Seen,
    heads: Sequence[Any],
    seen_dev: Seen | None,
    dev: Sequence[Sentence],
    settings: Settings,
    shown: bool,
) -> tuple[Weights, dict[str, Any]]:
    """The last iterate, or the one that finds most heads of the development sentences."""
    features = _Features(seen, settings.templates)
    problem = Problem(features, heads, settings.l2, settings.single_root, settings.smoothing)
    kept: list[tuple[float | None, Iterate]] = []

    def watch(iterate: Iterate | None) -> None:
        if iterate:
            if (
                iterate.step == settings.steps
                and (iterate.gap or 0) > settings.tolerance * (iterate.objective or 0) > 0
            ):
                log.warning(
                    f"The steps ran out at a duality gap of {iterate.gap:.3g}, above the tolerance. "
                    "More steps, or a larger l2, would close it."
                )
            uas = None
            if seen_dev:
                found = seen_dev.heads(features.split(iterate.weights), settings.single_root)
                uas = 100 * float(
                    np.mean(np.concatenate(found) == np.concatenate([np.array(its.heads) for its in dev]))
                )
                bar.set_postfix_str(f"UAS {uas:.1f}", refresh=False)
            if not kept or (uas or 0) >= (kept[0][0] or 0):
                kept[:] = [(uas, iterate)]
        bar.update()

    with progress("Training", settings.steps, "steps", shown) as bar:
        rng = np.random.default_rng(settings.seed)
        SOLVERS[settings.solver].run(problem, settings.steps, settings.tolerance, rng, watch)
        bar.total = bar.n
    uas, iterate = kept[0]
    objective = iterate.objective
    if objective is None:
        objective = problem.objective(iterate.weights)
    results = {"steps": iterate.step, "objective": objective, "duality_gap": iterate.gap, "dev_uas": uas}
    return features.split(iterate.weights), results
