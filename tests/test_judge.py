"""The benchmarks' judge, whose forward and backward passes are also written in C++."""

from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("width", "layers"), [(64, 2), (96, 4)])
def test_the_fast_judge_has_pytorchs_loss_and_gradient(monkeypatch, width, layers):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import fast_judge
    import judge

    if not fast_judge.IS_AVAILABLE or judge.DEVICE != "cpu":
        pytest.skip("needs g++ and AVX-512 VNNI, and no GPU")
    monkeypatch.setattr(judge, "BFLOAT16", False)
    monkeypatch.setattr(judge, "PRODUCT_TYPE", torch.float32)
    torch.manual_seed(0)
    model = judge.Transformer(width, layers)
    with torch.no_grad():  # so that no gain is 1, and no bias 0
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    fast = fast_judge.FastTransformer(model)
    windows = torch.randint(50, (4, judge.CONTEXT + 1))
    windows[1, 100:] = -1

    loss = model(windows)
    loss.backward()
    fast.backward(windows, 1)
    assert fast(windows) == pytest.approx(loss.item(), rel=1e-3)
    # Rounding to 16 bits switches some ReLUs, which moves a gradient by several percent.
    gradients = fast.weights.grad.split([parameter.numel() for parameter in model.parameters()])
    for (name, parameter), gradient in zip(model.named_parameters(), gradients, strict=True):
        assert (gradient - parameter.grad.flatten()).norm() < 0.15 * parameter.grad.norm(), name
