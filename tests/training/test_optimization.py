"""The optimizer step in each precision. A CPU runs the float16 path when the precision is overridden."""

import pytest
import torch

from nnunet_mlm.runtime.devices import autocast
from nnunet_mlm.training.optimization import MAX_GRADIENT_NORM, Optimizer


@pytest.fixture
def float16(monkeypatch):
    monkeypatch.setattr("nnunet_mlm.runtime.devices.select_precision", lambda _: torch.float16)


def run_step(optimizer, weight, gradient):
    """Run a step whose loss has the slope `gradient` for each element of `weight`."""
    with autocast(weight.device):
        output = torch.ones(1, 4, device=weight.device) @ weight
    optimizer.run_step(output.float().sum() * gradient, 0.1)


def create_optimizer(device):
    weight = torch.ones(4, 1, device=device, requires_grad=True)
    return Optimizer([weight], device, eps=1e-12, weight_decay=0), weight


def test_a_gradient_below_the_range_of_float16_still_updates_the_weights(float16, device):
    optimizer, weight = create_optimizer(device)
    run_step(optimizer, weight, 1e-9)
    assert weight.grad.flatten().tolist() == pytest.approx([1e-9] * 4, rel=0.01)
    assert weight.flatten().tolist() == pytest.approx([0.9] * 4, abs=1e-3)


def test_an_overflow_skips_the_step_and_lowers_the_scale_until_the_unscaled_gradient_is_clipped(float16, device):
    optimizer, weight = create_optimizer(device)
    run_step(optimizer, weight, 10)
    assert (weight == 1).all()
    for _ in range(4):
        run_step(optimizer, weight, 10)
    assert weight.grad.norm().item() == pytest.approx(MAX_GRADIENT_NORM)
    assert weight.flatten().tolist() == pytest.approx([0.9] * 4)


def test_the_scale_is_restored_and_a_state_loads_in_another_precision(float16, monkeypatch):
    cpu = torch.device("cpu")
    optimizer, weight = create_optimizer(cpu)
    run_step(optimizer, weight, 10)
    resumed = create_optimizer(cpu)[0]
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.scaler.get_scale() == 2**15
    monkeypatch.undo()
    unscaled = create_optimizer(cpu)[0]
    unscaled.load_state_dict(optimizer.state_dict())
    assert unscaled.scaler.get_scale() == 1
    optimizer.load_state_dict(unscaled.state_dict())
