"""The solvers with their defaults, and the checks of a parser's settings."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dsir.errors import UsageError
from dsir.options import number_up_to, one_of, positive_number, whole_number
from dsir.trees.descent import game, stochastic
from dsir.trees.likelihood import likelihood
from dsir.trees.marginal import marginal
from dsir.trees.problem import Problem, Watch


class Solver(NamedTuple):
    run: Callable[[Problem, int, float, np.random.Generator, Watch], None]
    l2: float
    steps: int
    has_gap: bool = False  # by which it stops, mostly long before its steps run out


SOLVERS = {
    "marginal": Solver(marginal, 0.2, 1000, has_gap=True),
    "stochastic": Solver(stochastic, 0.2, 1000),
    "game": Solver(game, 0.2, 500),
    "likelihood": Solver(likelihood, 0.03, 1000, has_gap=True),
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
