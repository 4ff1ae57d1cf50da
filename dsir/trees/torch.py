"""The robust objective as a PyTorch loss, for any scorer of arcs. This needs the `torch` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.errors import DataError, needs_extra
from dsir.options import number_up_to, one_of
from dsir.simd.jit import Floats
from dsir.trees.arrays import centred, checked
from dsir.trees.game import ROUNDS, TOLERANCE, checked_rounds, solved
from dsir.trees.oracle import arcs_of
from dsir.trees.play import Board, bounds
from dsir.trees.sentence import Flaw, check_tree

try:
    import torch
except ImportError:
    raise ImportError(needs_extra("dsir.trees.torch", "torch")) from None

__all__ = ["robust_tree_loss"]

# Stands in for a mask of -inf, whose product with 0 would be NaN.
_FAR_BEHIND = 1e99


def robust_tree_loss(
    scores: torch.Tensor,
    heads: torch.Tensor,
    lengths: torch.Tensor | Sequence[int] | None = None,
    *,
    single_root: bool = True,
    smoothing: float = 0.0,
    tolerance: float = TOLERANCE,
    rounds: int = ROUNDS,
    reduction: str = "mean",
) -> torch.Tensor:
    """The loss against each sentence's worst distribution of trees. Its gradient is that less the gold.

    `scores` is [sentence, head, dependent] with the root at 0, so (B, n + 1, n + 1), and `heads` is (B, n).
    `lengths` counts each sentence's words; without it, a negative head marks padding. Padding, the diagonal
    and the first column are not read. Each game is solved on the CPU, to `tolerance` or for `rounds`,
    whichever comes first. With smoothing, it is played for five turns a round, whatever the tolerance.
    """
    smoothing, tolerance = number_up_to("smoothing", smoothing), number_up_to("tolerance", tolerance)
    rounds, reduction = (
        checked_rounds(rounds),
        one_of("reduction", reduction, ("mean", "sum", "none")),
    )
    heads = torch.as_tensor(heads)
    if heads.ndim != 2 or scores.shape != (len(heads), heads.shape[1] + 1, heads.shape[1] + 1):
        raise DataError(
            f"The scores have the shape {tuple(scores.shape)} and the heads {tuple(heads.shape)}. For B "
            "sentences of up to n words they must be (B, n + 1, n + 1) and (B, n)."
        )
    values, golds = scores.detach().cpu().double().numpy(), heads.cpu().numpy()
    sizes = (golds >= 0).sum(axis=1).tolist() if lengths is None else list(map(int, lengths))
    if len(sizes) != len(golds) or not all(0 <= size <= golds.shape[1] for size in sizes):
        raise DataError(f"Give a length from 0 to {golds.shape[1]} for each of the {len(golds)} sentences.")
    slopes, losses = np.zeros(values.shape), np.zeros(len(values))
    for k, size in enumerate(sizes):
        try:
            check_tree(golds[k, :size].tolist(), single_root)
        except Flaw as flaw:
            raise DataError(f"heads[{k}]: {flaw}") from None
        if size:
            own = np.s_[k, : size + 1, : size + 1]
            board = Board.of(size + 1, bool(single_root), smoothing)
            losses[k], slopes[own] = _loss(
                values[own], arcs_of(golds[k, :size].astype(int)), board, tolerance, rounds
            )
    each: torch.Tensor = _Known.apply(scores, losses, slopes)  # type: ignore[no-untyped-call]
    return each if reduction == "none" else each.sum() / (max(len(each), 1) if reduction == "mean" else 1)


def _loss(scores: Floats, gold: Floats, board: Board, tolerance: float, rounds: int) -> tuple[float, Floats]:
    """Scores that overflowed give NaN, as in any other loss, so that a gradient scaler can drop the batch."""
    try:
        with np.errstate(invalid="ignore"):
            arcs = centred(checked(scores, forbidding=True))
        playable = checked(np.maximum(arcs, -_FAR_BEHIND))
    except DataError:
        return np.nan, np.full(gold.shape, np.nan)
    pair = solved(playable, board, tolerance, rounds)
    return bounds(playable, pair, board)[1] - float(arcs[gold > 0].sum()), pair[1] - gold


class _Known(torch.autograd.Function):
    """Values whose gradients were found with them."""

    @staticmethod
    def forward(context: Any, scores: torch.Tensor, losses: Floats, slopes: Floats) -> torch.Tensor:
        kind = torch.promote_types(scores.dtype, torch.float32)
        context.save_for_backward(torch.tensor(slopes, dtype=kind).to(scores.device))
        return torch.tensor(losses, dtype=kind).to(scores.device)

    @staticmethod
    def backward(context: Any, *outer: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return outer[0][:, None, None] * context.saved_tensors[0], None, None
