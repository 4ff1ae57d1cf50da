"""The solvers with their defaults, and a parser's validated settings."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from numpy.random import Generator

from dsir.errors import UsageError
from dsir.options import number_up_to, one_of, positive_number, whole_number
from dsir.trees.descent import game, stochastic
from dsir.trees.likelihood import likelihood
from dsir.trees.marginal import marginal
from dsir.trees.problem import OnStep, TrainingProblem


class ParserSolver(NamedTuple):
    """A solver, with its default `l2` and `steps`."""

    run: Callable[[TrainingProblem, int, float, Generator, OnStep], None]  # the numbers are steps, tolerance
    l2: float
    steps: int
    stops_by_gap: bool = False  # it stops at a duality gap, usually long before its steps run out


SOLVERS = {
    "marginal": ParserSolver(marginal, 0.2, 1000, stops_by_gap=True),
    "stochastic": ParserSolver(stochastic, 0.2, 1000),
    "game": ParserSolver(game, 0.2, 500),
    "likelihood": ParserSolver(likelihood, 0.03, 1000, stops_by_gap=True),
}
# The keys of the settings in a parser file, in order.
_STORED_KEYS = "solver l2 smoothing single_root encoder layer templates steps tolerance seed"


@dataclass(frozen=True)
class ParserSettings:
    """The keywords of `Parser`, with the solver's defaults filled in."""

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
    def checked(cls, arguments: dict[str, Any], prefix: str = "") -> Self:
        """Validate a user's keyword arguments. Errors put `prefix` before a name, so "--" makes it a flag."""
        solver = SOLVERS[one_of(f"{prefix}solver", arguments["solver"], SOLVERS)]
        l2, steps, layer, encoder = (arguments[name] for name in ("l2", "steps", "layer", "encoder"))
        settings = cls(
            solver=arguments["solver"],
            l2=solver.l2 if l2 is None else positive_number(f"{prefix}l2", l2),
            smoothing=number_up_to(f"{prefix}smoothing", arguments["smoothing"], 1e6),
            single_root=bool(arguments["single_root"]),
            encoder=None if encoder is None else os.fspath(encoder),
            layer=None if layer is None else whole_number(f"{prefix}layer", layer),
            templates=bool(arguments["templates"]),
            steps=solver.steps if steps is None else whole_number(f"{prefix}steps", steps, 1),
            tolerance=number_up_to(f"{prefix}tolerance", arguments["tolerance"], 1),
            seed=whole_number(f"{prefix}seed", arguments["seed"]),
        )
        if not 1e-9 <= settings.l2 <= 1e9:
            raise UsageError(f"{prefix}l2 must be from 1e-9 to 1e9, not {l2!r}.")
        if settings.smoothing and settings.solver in ("game", "likelihood"):
            raise UsageError(f"{prefix}smoothing is for the marginal and stochastic solvers.")
        if encoder is None and (layer is not None or not settings.templates):
            raise UsageError(f"Choosing a layer, or leaving the templates out, needs {prefix}encoder.")
        return settings

    def to_json(self) -> dict[str, Any]:
        """Return the settings as a parser file stores them."""
        return {key: getattr(self, key) for key in _STORED_KEYS.split()}
