"""How the effect of importance weights fades in training (Byrd and Lipton 2019), beside resampling's.

Each experiment trains twins from one start by full-batch descent. One twin's positive class weighs ten times
the negative, and the other's a tenth. To resample instead, the lighter class keeps a tenth of its rows.
"""

import numpy as np
import torch
from sklearn.datasets import make_moons

# The L2 penalty of each run, and whether it resamples.
RUNS = {"weights": (0, False), "weights and L2": (0.01, False), "resampling": (0, True)}


def twin_shares(y, resampled):
    """Twins × rows, for rows that are in no order within a class."""
    lighter = np.array([y < 0, y > 0])
    kept = np.cumsum(lighter, axis=1) % 10 == 0 if resampled else 0.1
    weights = np.where(lighter, kept, 1)
    return weights / weights.sum(axis=1, keepdims=True)


def linear(l2, resampled, checkpoints, sets=10):
    """The mean angle in degrees between the twins' coefficients, after the steps in `checkpoints`."""
    y = np.repeat([1.0, -1.0], 20)
    X = np.random.default_rng(0).normal(0, 200**-0.5, (sets, len(y), 201))
    X[..., 0] += 0.1 * y
    X[..., -1] = 1
    signed = X * y[:, None]
    shares = twin_shares(y, resampled)
    theta = np.zeros((sets, 2, 201))
    angles = []
    for step in range(1, max(checkpoints) + 1):
        slopes = shares * np.exp(-np.logaddexp(0, theta @ signed.mT))
        theta += 2 * (slopes @ signed - l2 * theta)
        if step in checkpoints:
            unit = theta / np.linalg.norm(theta, axis=2, keepdims=True)
            angles.append(np.degrees(np.arccos(unit.prod(axis=1).sum(axis=1))).mean())
    return angles


def network(l2, resampled, checkpoints, sets=5, width=32):
    """The percentage of new rows on which the twins disagree, for one hidden layer on two moons."""
    torch.set_num_threads(1)
    samples = [make_moons(200, noise=0.1, shuffle=False, random_state=seed) for seed in range(sets)]
    order = np.random.default_rng(0).permutation(200)
    X = torch.tensor(np.array([X[order] for X, _ in samples]))[:, None]
    y = torch.tensor(2.0 * samples[0][1][order] - 1)
    shares = torch.tensor(twin_shares(y.numpy(), resampled))
    new_rows = torch.tensor(make_moons(2000, noise=0.1, random_state=sets)[0])
    random = torch.Generator().manual_seed(0)
    shapes = [(2, width), (1, width), (width, 1), (1, 1)]
    starts = [torch.randn(sets, 1, *shape, generator=random).double() / shape[0] ** 0.5 for shape in shapes]
    parameters = [start.repeat(1, 2, 1, 1).requires_grad_() for start in starts]
    inner, bias, outer, offset = parameters

    def outputs(rows):
        return (torch.relu(rows @ inner + bias) @ outer + offset)[..., 0]

    optimiser = torch.optim.SGD(parameters, lr=0.1, weight_decay=l2)
    differing = []
    for step in range(1, max(checkpoints) + 1):
        optimiser.zero_grad()
        (shares * torch.nn.functional.softplus(-y * outputs(X))).sum().backward()
        optimiser.step()
        if step in checkpoints:
            first, second = (outputs(new_rows) > 0).unbind(1)
            differing.append(100 * (first != second).double().mean().item())
    return differing
