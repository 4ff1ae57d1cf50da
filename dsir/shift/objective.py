"""What group DRO minimises: the highest mean of the groups' losses, over weights that have limits."""

from dataclasses import dataclass

import numpy as np

from dsir.options import number_up_to, one_of, share
from dsir.robust.rules import Cvar, GroupDro
from dsir.simd.jit import Floats, Integers

OBJECTIVES = ("worst", "cvar", "balanced")


@dataclass(frozen=True)
class Objective:
    kind: str
    cvar_alpha: float
    adjustment: float

    @classmethod
    def of(cls, objective: str, cvar_alpha: object, group_adjustment: object) -> "Objective":
        return cls(
            one_of("objective", objective, OBJECTIVES),
            share("cvar_alpha", cvar_alpha),
            number_up_to("group_adjustment", group_adjustment),
        )

    def first_weights(self, sizes: Integers) -> Floats:
        """Also the groups' shares of a batch."""
        weights: Floats = sizes / sizes.sum() if self.kind == "cvar" else np.full(len(sizes), 1 / len(sizes))
        return weights

    def limits(self, sizes: Integers) -> Floats:
        if self.kind == "worst":
            return np.ones(len(sizes))
        return np.minimum(self.first_weights(sizes) / (self.cvar_alpha if self.kind == "cvar" else 1), 1)

    def margins(self, sizes: Integers) -> Floats:
        """Added to the losses, for how much worse a small group does on new rows than on its own."""
        return self.adjustment / np.sqrt(sizes)

    def rule(self, sizes: Integers, step_size: float) -> GroupDro | Cvar:
        """To be told the losses with their margins."""
        if self.kind == "cvar":
            return Cvar(self.first_weights(sizes), self.cvar_alpha)
        return GroupDro(sizes, step_size * (self.kind == "worst"))
