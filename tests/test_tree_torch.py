"""The PyTorch loss."""

import all_trees as brute
import numpy as np
import pytest

from dsir import trees

torch = pytest.importorskip("torch")
from dsir.trees.torch import robust_tree_loss  # noqa: E402

HEADS = torch.tensor([[2, 0, 2, 3], [0, 1, -100, -100], [3, 3, 0, -100]])


def random_scores():
    return torch.tensor(np.random.default_rng(0).normal(size=(3, 5, 5)) / 2, requires_grad=True)


@pytest.mark.parametrize("single_root", [False, True])
def test_the_loss_is_the_value_of_the_whole_game_less_the_gold_score(single_root):
    scores = random_scores()
    losses = robust_tree_loss(scores, HEADS, single_root=single_root, tolerance=1e-9, reduction="none")
    for loss, padded, heads in zip(losses.tolist(), scores.detach().numpy(), HEADS.numpy(), strict=True):
        gold = brute.matrix(heads[heads >= 0])
        arcs = padded[: len(gold), : len(gold)]
        assert loss == pytest.approx(brute.game_value(arcs, single_root) - np.vdot(arcs, gold), abs=1e-6)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_gradient_is_that_of_finite_differences(reduction):
    assert torch.autograd.gradcheck(
        lambda scores: robust_tree_loss(scores, HEADS, tolerance=1e-10, reduction=reduction), random_scores()
    )


def test_a_smoothed_gradient_is_the_adversarys_projection():
    scores = random_scores()
    robust_tree_loss(scores, HEADS, smoothing=2, rounds=5000, reduction="sum").backward()
    q = scores.grad[0].numpy() + brute.matrix(HEADS[0].numpy())
    assert q == pytest.approx(
        trees.project((scores[0].detach().numpy() - trees.project(q / 2)) / 2), abs=0.01
    )


@pytest.mark.parametrize("mask", [-np.inf, np.nan, -1e9])
def test_padding_and_masks_do_not_count(mask):
    plain, masked = random_scores(), random_scores()
    with torch.no_grad():
        masked[1, 3:], masked[1, :, 3:], masked[:, :, 0], masked[:, range(5), range(5)] = (mask,) * 4
    losses = robust_tree_loss(plain, HEADS), robust_tree_loss(masked, HEADS.clamp(0), [4, 2, 3])
    sum(losses).backward()
    assert losses[0] == losses[1]
    assert torch.equal(plain.grad, masked.grad)


def test_a_forbidden_arc_is_never_played():
    scores = torch.zeros(1, 3, 3)
    scores[0, 2, 1] = -np.inf  # which leaves one tree
    assert robust_tree_loss(scores, torch.tensor([[0, 1]])) == 0


def test_an_arc_far_behind_counts_when_the_single_root_needs_it():
    scores = torch.zeros(1, 4, 4, dtype=torch.float64)
    scores[0, 0, 1], scores[0, 0, 2] = 3e6, 2e6
    assert robust_tree_loss(scores, [[2, 0, 2]]).item() == pytest.approx(1_000_001, abs=0.02)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_scores_that_overflowed_give_nan_for_their_sentence(bad):
    scores = random_scores().detach().half()
    scores[0, 1, 2] = bad
    assert robust_tree_loss(scores, HEADS, reduction="none").isnan().tolist() == [True, False, False]


def test_a_network_learns_its_trees_from_the_loss():
    torch.manual_seed(0)
    words, net = torch.randn(3, 5, 8), torch.nn.Linear(8, 32)
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(150):
        as_head, as_dependent = net(words).tanh().chunk(2, dim=-1)
        scores = as_head @ as_dependent.mT
        optimiser.zero_grad()
        (loss := robust_tree_loss(scores, HEADS)).backward()
        optimiser.step()
    assert loss < 0.05
    assert trees.best_tree(scores[0].detach()).tolist() == HEADS[0].tolist()


@pytest.mark.parametrize(
    ("heads", "lengths", "problem"),
    [
        (HEADS[:, :3], None, "must be"),
        (HEADS, [4, 2], "length"),
        (HEADS, [4, 2, 5], "length"),
        (HEADS, [4, 3, 3], r"heads\[1\]: word 3 has the head -100"),
        (HEADS.flip(1), None, r"heads\[0\]: the heads form a cycle"),
    ],
)
def test_bad_heads_are_refused(heads, lengths, problem):
    with pytest.raises(ValueError, match=problem):
        robust_tree_loss(random_scores(), heads, lengths)
