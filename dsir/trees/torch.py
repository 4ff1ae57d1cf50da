"""The robust objective as a PyTorch loss, for any scorer of arcs. This needs the `torch` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.errors import DataError, needs_extra
from dsir.options import number_up_to, one_of
from dsir.simd.jit import Floats
from dsir.trees.arrays import centred, checked_scores
from dsir.trees.game import ROUNDS, TOLERANCE, checked_rounds, solve
from dsir.trees.oracle import arc_matrix
from dsir.trees.play import SentenceGame, value_bounds
from dsir.trees.sentence import SentenceError, check_tree

try:
    import torch
except ImportError:
    raise ImportError(needs_extra("dsir.trees.torch", "torch")) from None

__all__ = ["robust_tree_loss"]

# Stands in for a mask of -inf, whose product with 0 would be NaN.
_MASKED_SCORE = -1e99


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
    """Compute the loss against each sentence's worst distribution of trees, by solving a game on the CPU.

    Args:
        scores: A (B, n + 1, n + 1) tensor of [sentence, head, dependent], with the root at 0. Padding, the
            diagonal and the first column are not read.
        heads: A (B, n) tensor of gold heads.
        lengths: The number of words in each sentence. Without it, a negative head means padding.
        single_root: Whether exactly one word of each tree has the head 0.
        smoothing: The paper's μ. Above 0, each game is played for five turns a round, whatever `tolerance`.
        tolerance: Stop a game when neither player can gain more than this.
        rounds: The most rounds for one game.
        reduction: "mean" or "sum" over the sentences, or "none" for each sentence's loss.

    Returns:
        The loss. Its gradient is the adversary's arc marginals less the gold tree.
    """
    smoothing = number_up_to("smoothing", smoothing)
    tolerance = number_up_to("tolerance", tolerance)
    rounds = checked_rounds(rounds)
    reduction = one_of("reduction", reduction, ("mean", "sum", "none"))
    heads = torch.as_tensor(heads)
    if heads.ndim != 2 or scores.shape != (len(heads), heads.shape[1] + 1, heads.shape[1] + 1):
        raise DataError(
            f"The scores have the shape {tuple(scores.shape)} and the heads {tuple(heads.shape)}. For B "
            "sentences of up to n words they must be (B, n + 1, n + 1) and (B, n)."
        )
    values = scores.detach().cpu().double().numpy()
    trees = heads.cpu().numpy()
    sizes = (trees >= 0).sum(axis=1).tolist() if lengths is None else list(map(int, lengths))
    if len(sizes) != len(trees) or not all(0 <= size <= trees.shape[1] for size in sizes):
        raise DataError(f"Give a length from 0 to {trees.shape[1]} for each of the {len(trees)} sentences.")
    gradients = np.zeros(values.shape)
    losses = np.zeros(len(values))
    for index, size in enumerate(sizes):
        try:
            check_tree(trees[index, :size].tolist(), single_root)
        except SentenceError as error:
            raise DataError(f"heads[{index}]: {error}") from None
        if size:
            unpadded = np.s_[index, : size + 1, : size + 1]
            gold = arc_matrix(trees[index, :size].astype(int))
            game = SentenceGame.allocate(size + 1, bool(single_root), smoothing)
            losses[index], gradients[unpadded] = _loss(values[unpadded], gold, game, tolerance, rounds)
    loss: torch.Tensor = _PrecomputedLoss.apply(scores, losses, gradients)  # type: ignore[no-untyped-call]
    if reduction == "none":
        return loss
    return loss.sum() / max(len(loss), 1) if reduction == "mean" else loss.sum()


def _loss(
    scores: Floats, gold: Floats, game: SentenceGame, tolerance: float, rounds: int
) -> tuple[float, Floats]:
    """Return one sentence's loss and its gradient."""
    try:
        with np.errstate(invalid="ignore"):
            arcs = centred(checked_scores(scores, allow_forbidden=True))
        finite = checked_scores(np.maximum(arcs, _MASKED_SCORE))
    except DataError:
        # Scores that overflowed give NaN, as in any other loss, so that a gradient scaler can drop the batch.
        return np.nan, np.full(gold.shape, np.nan)
    strategies = solve(finite, game, tolerance, rounds)
    return value_bounds(finite, strategies, game)[1] - float(arcs[gold > 0].sum()), strategies[1] - gold


class _PrecomputedLoss(torch.autograd.Function):
    """Attaches losses and gradients that NumPy computed to the graph of `scores`."""

    @staticmethod
    def forward(context: Any, scores: torch.Tensor, losses: Floats, gradients: Floats) -> torch.Tensor:
        dtype = torch.promote_types(scores.dtype, torch.float32)
        context.save_for_backward(torch.tensor(gradients, dtype=dtype).to(scores.device))
        return torch.tensor(losses, dtype=dtype).to(scores.device)

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return upstream[0][:, None, None] * context.saved_tensors[0], None, None
