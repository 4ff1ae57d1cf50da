"""What group DRO minimises: the highest weighted mean of the groups' losses, with a cap on each weight."""

from dataclasses import dataclass

import numpy as np

from dsir.options import number_up_to, one_of, share
from dsir.robust.rules import Cvar, GroupDro
from dsir.simd.jit import Floats, Integers

OBJECTIVES = ("worst", "cvar", "balanced")


@dataclass(frozen=True)
class GroupObjective:
    """In every method, `sizes` counts each group's rows."""

    kind: str  # one of OBJECTIVES
    cvar_alpha: float
    adjustment: float

    @classmethod
    def from_settings(cls, objective: str, cvar_alpha: object, group_adjustment: object) -> "GroupObjective":
        """Check the user's settings of these names."""
        return cls(
            one_of("objective", objective, OBJECTIVES),
            share("cvar_alpha", cvar_alpha),
            number_up_to("group_adjustment", group_adjustment),
        )

    def initial_weights(self, sizes: Integers) -> Floats:
        """Return the groups' weights before any update, which are also their shares of a batch."""
        weights: Floats = sizes / sizes.sum() if self.kind == "cvar" else np.full(len(sizes), 1 / len(sizes))
        return weights

    def max_weights(self, sizes: Integers) -> Floats:
        """Return the cap on each group's weight."""
        if self.kind == "worst":
            return np.ones(len(sizes))
        return np.minimum(self.initial_weights(sizes) / (self.cvar_alpha if self.kind == "cvar" else 1), 1)

    def margins(self, sizes: Integers) -> Floats:
        """Return what is added to each group's loss, since a small group overfits more than a large one."""
        return self.adjustment / np.sqrt(sizes)

    def update_rule(self, sizes: Integers, step_size: float) -> GroupDro | Cvar:
        """Return the online rule for the groups' weights. The caller adds the margins to the losses."""
        if self.kind == "cvar":
            return Cvar(self.initial_weights(sizes), self.cvar_alpha)
        return GroupDro(sizes, step_size if self.kind == "worst" else 0.0)
