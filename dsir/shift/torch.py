"""Group DRO as a PyTorch loss. This needs the `torch` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.errors import DataError, check_format_version, needs_extra
from dsir.options import positive_number
from dsir.robust.rules import Cvar, worst_weights
from dsir.shift.groups import Groups
from dsir.shift.objective import GroupObjective
from dsir.simd.jit import Floats, Integers

try:
    import torch
except ImportError:
    raise ImportError(needs_extra("dsir.shift.torch", "torch")) from None

__all__ = ["GroupDROLoss"]

FORMAT_VERSION = 1


class GroupDROLoss(torch.nn.Module):
    """Turns the losses of a batch's examples into one, in which each group has a weight.

    `group_sizes` counts the training examples of the groups 0, 1 and so on. The other arguments are those
    of `GroupDROClassifier`. Each call in training mode first moves the weights; they are in `state_dict`.
    Under "cvar", draw batches in the ordinary way. Otherwise the result is the weighted sum of the groups'
    means, to which an absent group adds nothing, so draw each group equally often.
    """

    def __init__(
        self,
        group_sizes: Sequence[int] | torch.Tensor,
        objective: str = "worst",
        *,
        cvar_alpha: float = 0.2,
        group_adjustment: float = 0.0,
        group_step_size: float = 0.01,
    ) -> None:
        super().__init__()
        sizes = np.array([float(size) for size in group_sizes])
        if not len(sizes):
            raise DataError("group_sizes is empty. Give the number of training examples in each group.")
        if not (usable := (sizes > 0) & np.isfinite(sizes)).all():
            raise DataError(
                f"The group {usable.argmin()} is empty: its size is {sizes[usable.argmin()]:g}. Number only "
                "the groups that have examples, from 0."
            )
        chosen = GroupObjective.from_settings(objective, cvar_alpha, group_adjustment)
        self._rule = chosen.update_rule(sizes, positive_number("group_step_size", group_step_size))
        self._margins, self._weights = chosen.margins(sizes), chosen.initial_weights(sizes)
        self._shares, self._alpha = sizes / sizes.sum(), chosen.cvar_alpha
        self._balanced = chosen.kind == "balanced"

    @property
    def group_weights(self) -> torch.Tensor:
        return torch.tensor(self._weights)

    def forward(self, losses: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        """`losses` has a number for each example, as from `reduction="none"`, and `groups` its group."""
        codes, count = groups.detach().cpu().numpy(), len(self._weights)
        if losses.ndim != 1 or losses.shape != groups.shape:
            raise DataError(
                f"The losses have the shape {tuple(losses.shape)} and the groups {tuple(groups.shape)}. "
                'Give one of each for every example, as from reduction="none".'
            )
        if codes.dtype.kind not in "iub" or (len(codes) and not 0 <= codes.min() <= codes.max() < count):
            raise DataError(f"The groups must be whole numbers from 0 to {count - 1}, as group_sizes has it.")
        codes, values = codes.astype(np.int64), losses.detach().cpu().double().numpy()
        # A batch that overflowed is dropped by a gradient scaler, and must leave no mark here either.
        if self.training and len(values) and np.isfinite(values).all():
            self._update(Groups(range(count), codes).means(values))
        kind = torch.promote_types(losses.dtype, torch.float32)
        return torch.sum(losses * torch.tensor(self._row_weights(codes), dtype=kind).to(losses.device))

    def _update(self, means: Floats) -> None:
        if not isinstance(self._rule, Cvar):  # an absent group's loss is 0, and its margin still counts
            self._weights = self._rule.update(np.nan_to_num(means) + self._margins)
            return
        # Among the groups seen so far. The rule ranks the others first, and they can give no gradient.
        self._rule.update(means + self._margins)
        seen = self._shares * ~np.isnan(self._rule.state)
        self._weights = worst_weights(self._rule.state, seen / seen.sum() / self._alpha)

    def _row_weights(self, codes: Integers) -> Floats:
        if not isinstance(self._rule, Cvar):
            return self._weights[codes] / np.bincount(codes)[codes]
        seen = float(self._shares @ ~np.isnan(self._rule.state)) or 1.0
        weights: Floats = self._weights[codes] / self._shares[codes] * seen / len(codes)
        return weights

    def get_extra_state(self) -> dict[str, Any]:
        """Not buffers, which `half()` would round."""
        state = torch.tensor(np.array([self._weights, self._rule.state]))
        return {"format_version": FORMAT_VERSION, "rule": type(self._rule).__name__, "state": state}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        check_format_version("This state", state["format_version"], FORMAT_VERSION)
        weights, memory = state["state"].cpu().numpy().copy()
        alike = (state["rule"], len(weights)) == (type(self._rule).__name__, len(self._weights))
        # "balanced" is the rule of "worst" with a step of 0, so it would keep any weights for good.
        if not alike or (self._balanced and np.ptp(weights)):
            raise DataError("This state is of a GroupDROLoss with other groups or another objective.")
        self._weights, self._rule.state = weights, memory
