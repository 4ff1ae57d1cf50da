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
    """Reduces the losses of a batch's examples to one loss, in which each group has a weight.

    Each call in training mode first updates the weights, which are saved in `state_dict`. Under "cvar", draw
    batches in the ordinary way. Otherwise the result is the weighted sum of the groups' means, to which an
    absent group adds nothing, so draw each group equally often.

    Args:
        group_sizes: The number of training examples in the groups 0, 1 and so on.
        objective: "worst", "cvar" or "balanced", as in `GroupDROClassifier`.
        cvar_alpha: For "cvar": the fraction of the examples that the worst groups make up.
        group_adjustment: Adds group_adjustment / sqrt(group size) to each group's loss in an update.
        group_step_size: For "worst": the step of the groups' log-weights.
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
        usable = (sizes > 0) & np.isfinite(sizes)
        if not usable.all():
            raise DataError(
                f"The group {usable.argmin()} is empty: its size is {sizes[usable.argmin()]:g}. Number only "
                "the groups that have examples, from 0."
            )
        settings = GroupObjective.from_settings(objective, cvar_alpha, group_adjustment)
        self._rule = settings.update_rule(sizes, positive_number("group_step_size", group_step_size))
        self._margins = settings.margins(sizes)
        self._weights = settings.initial_weights(sizes)
        self._shares = sizes / sizes.sum()
        self._alpha = settings.cvar_alpha
        self._balanced = settings.kind == "balanced"

    @property
    def group_weights(self) -> torch.Tensor:
        """The groups' current weights, which sum to 1."""
        return torch.tensor(self._weights)

    def forward(self, losses: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        """Return the batch's loss, as a scalar. No gradient flows through the weights.

        Args:
            losses: The loss of each example, as from `reduction="none"`.
            groups: The group of each example, as an index into `group_sizes`.
        """
        codes = groups.detach().cpu().numpy()
        count = len(self._weights)
        if losses.ndim != 1 or losses.shape != groups.shape:
            raise DataError(
                f"The losses have the shape {tuple(losses.shape)} and the groups {tuple(groups.shape)}. "
                'Give one of each for every example, as from reduction="none".'
            )
        if codes.dtype.kind not in "iub" or (len(codes) and not 0 <= codes.min() <= codes.max() < count):
            raise DataError(f"The groups must be whole numbers from 0 to {count - 1}, as group_sizes has it.")
        codes = codes.astype(np.int64)
        values = losses.detach().cpu().double().numpy()
        # A gradient scaler drops a batch that overflowed, so that batch must not move the weights either.
        if self.training and len(values) and np.isfinite(values).all():
            self._update(Groups(range(count), codes).means(values))
        dtype = torch.promote_types(losses.dtype, torch.float32)
        return torch.sum(losses * torch.tensor(self._row_weights(codes), dtype=dtype).to(losses.device))

    def _update(self, means: Floats) -> None:
        if not isinstance(self._rule, Cvar):  # An absent group's loss is 0, and its margin still counts.
            self._weights = self._rule.update(np.nan_to_num(means) + self._margins)
            return
        # Only the groups seen so far get weight. The rule ranks the others first, but they give no gradient.
        self._rule.update(means + self._margins)
        seen_shares = np.where(np.isnan(self._rule.state), 0, self._shares)
        self._weights = worst_weights(self._rule.state, seen_shares / seen_shares.sum() / self._alpha)

    def _row_weights(self, codes: Integers) -> Floats:
        if not isinstance(self._rule, Cvar):
            return self._weights[codes] / np.bincount(codes)[codes]
        seen_share = float(self._shares @ ~np.isnan(self._rule.state)) or 1.0
        weights: Floats = self._weights[codes] / self._shares[codes] * seen_share / len(codes)
        return weights

    def get_extra_state(self) -> dict[str, Any]:
        """Return the weights and the rule's state for `state_dict`; as buffers, `half()` would round them."""
        state = torch.tensor(np.array([self._weights, self._rule.state]))
        return {"format_version": FORMAT_VERSION, "rule": self._rule.stored_name, "state": state}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `get_extra_state` returned, for `load_state_dict`."""
        check_format_version("This state", state["format_version"], FORMAT_VERSION)
        weights, rule_state = state["state"].cpu().numpy().copy()
        matches = state["rule"] == self._rule.stored_name and len(weights) == len(self._weights)
        # "balanced" is the rule of "worst" with a step of 0, so it would keep uneven weights for good.
        if not matches or (self._balanced and np.ptp(weights)):
            raise DataError("This state is of a GroupDROLoss with other groups or another objective.")
        self._weights = weights
        self._rule.state = rule_state
