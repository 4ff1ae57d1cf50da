"""The PyTorch loss, against worked figures and the estimator."""

import io

import numpy as np
import pytest

import dsir
from dsir.shift import GroupDROClassifier

torch = pytest.importorskip("torch")
GroupDROLoss = pytest.importorskip("dsir.shift.torch").GroupDROLoss


def test_one_step_moves_the_weights_and_holds_them_constant_in_the_gradient():
    robust = GroupDROLoss([100, 4], group_adjustment=1, group_step_size=0.1)
    losses = torch.tensor([0.5, 2.0, 1.5], requires_grad=True)
    loss = robust(losses, torch.tensor([0, 1, 0]))
    loss.backward()
    assert robust.group_weights.tolist() == pytest.approx([0.465057, 0.534943], abs=1e-6)
    assert loss.item() == pytest.approx(1.534943, abs=1e-6)
    assert losses.grad.tolist() == pytest.approx([0.465057 / 2, 0.534943, 0.465057 / 2], abs=1e-6)


@pytest.mark.parametrize("objective", ["worst", "cvar", "balanced"])
def test_a_linear_layer_trains_as_the_estimator_does(objective):
    random = np.random.default_rng(0)
    X = random.normal(size=(90, 3))
    groups = np.repeat([0, 1, 2], [50, 30, 10])
    y = (X[:, 0] + (groups - 1) * X[:, 1] + random.normal(size=90) > 0) * 1.0
    shared = {"cvar_alpha": 0.5, "group_adjustment": 0.5, "group_step_size": 0.2}
    steps = {"solver": "sgd", "max_iter": 40, "batch_size": 90, "learning_rate": 0.5}
    wanted = GroupDROClassifier(objective, l2=0.1, fit_intercept=False, **shared, **steps).fit(X, y, groups)
    robust = GroupDROLoss(torch.tensor([50, 30, 10]), objective, **shared)
    theta = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    row_losses = torch.nn.BCEWithLogitsLoss(reduction="none")
    for _ in range(40):
        loss = robust(row_losses(torch.tensor(X) @ theta, torch.tensor(y)), torch.tensor(groups))
        theta = theta - 0.5 * (torch.autograd.grad(loss, theta)[0] + 0.1 * theta)
    assert theta.tolist() == pytest.approx(wanted.coef_[0])


def test_an_absent_group_has_no_loss():
    robust = GroupDROLoss([5, 5], group_step_size=1)
    assert robust(torch.ones(2), torch.tensor([0, 0])).item() == pytest.approx(0.731059, abs=1e-6)
    assert robust.group_weights.tolist() == pytest.approx([0.731059, 0.268941], abs=1e-6)


def test_cvar_is_unbiased_from_the_start_though_most_groups_miss_each_batch():
    """Losses that are spread evenly from 0 to 1 have a mean of 0.9 in their worst fifth."""
    robust = GroupDROLoss([50] * 1000, "cvar")
    random = torch.Generator().manual_seed(0)
    values = [
        robust(groups / 1000, groups).item() for groups in torch.randint(1000, (400, 32), generator=random)
    ]
    assert np.mean(values[:40]) == pytest.approx(0.9, abs=0.15)
    assert np.mean(values) == pytest.approx(0.9, abs=0.05)


def test_evaluation_and_an_overflow_leave_the_weights_alone():
    robust = GroupDROLoss([1, 1], group_step_size=1)
    groups = torch.tensor([False, True])
    assert robust(torch.tensor([torch.inf, 1]), groups).isinf()
    assert robust.eval()(torch.tensor([3, 1], dtype=torch.bfloat16), groups).item() == 2
    assert robust.group_weights.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("objective", ["worst", "cvar"])
def test_a_checkpoint_resumes_exactly_even_in_half_precision(objective):
    first, second = (torch.nn.Sequential(GroupDROLoss([9, 9, 9], objective)).half() for _ in range(2))
    first[0](torch.tensor([0.123456, 7, 3]), torch.arange(3))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(state)
    for mode in (False, True):
        values = [
            network.train(mode)[0](torch.tensor([5.0, 1, 2]), torch.arange(3)).item()
            for network in (first, second)
        ]
        assert values[0] == values[1] != pytest.approx(8 / 3)
    with pytest.raises(ValueError, match="other groups"):
        torch.nn.Sequential(GroupDROLoss([9, 9], objective)).load_state_dict(state)


def test_a_balanced_loss_takes_its_own_state_but_not_the_weights_of_the_worst_group():
    worst, balanced = (GroupDROLoss([9, 9, 9], objective) for objective in ("worst", "balanced"))
    losses = torch.tensor([0.0, 0, 9])
    groups = torch.arange(3)
    for robust in (worst, balanced):
        robust(losses, groups)
    balanced.load_state_dict(balanced.state_dict())
    with pytest.raises(ValueError, match="another objective"):
        balanced.load_state_dict(worst.state_dict())
    assert balanced(losses, groups).item() == pytest.approx(3)


def test_a_state_of_format_1_opens_and_a_later_one_is_refused():
    robust = GroupDROLoss([1, 1])
    weights = torch.tensor([0.25, 0.75], dtype=torch.float64)
    state = {"format_version": 1, "rule": "GroupDro", "state": torch.stack([weights, weights.log()])}
    robust.load_state_dict({"_extra_state": state})
    assert robust(torch.ones(2), torch.arange(2)).item() == pytest.approx(1)
    assert robust.group_weights.tolist() == pytest.approx([0.25, 0.75])
    with pytest.raises(dsir.DsirError, match="later version"):
        robust.load_state_dict({"_extra_state": state | {"format_version": 2}})


@pytest.mark.parametrize(
    ("sizes", "losses", "groups", "message"),
    [
        ([3, 0, 2], [1.0], [0], "group 1 is empty"),
        ([], [1.0], [0], "group_sizes is empty"),
        ([3, 2], 1.0, [0, 1], 'reduction="none"'),
        ([3, 2], [1.0, 1.0], [0], r"shape \(2,\) and the groups \(1,\)"),
        ([3, 2], [1.0], [2], "from 0 to 1"),
        ([3, 2], [1.0], [-1], "from 0 to 1"),
        ([3, 2], [1.0], [0.5], "whole numbers"),
    ],
)
def test_bad_groups_are_refused(sizes, losses, groups, message):
    with pytest.raises(ValueError, match=message):
        GroupDROLoss(sizes)(torch.tensor(losses), torch.tensor(groups))
