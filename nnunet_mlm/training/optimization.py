"""The learning-rate schedule and the optimizer step that all methods share."""

import math
from typing import Any

import torch
from torch import Tensor

from nnunet_mlm.runtime.devices import create_gradient_scaler

LR_SCALE_KEY = "lr_scale"
"""A parameter group's factor for the learning rate. Checkpoints store it."""
WARMUP_FRACTION = 0.05
MAX_GRADIENT_NORM = 12


def compute_lr_factor(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate: a linear warmup, then cosine decay."""
    return min(1.0, (step + 1) / (WARMUP_FRACTION * step_count + 1)) * (1 + math.cos(math.pi * step / step_count)) / 2


class Optimizer:
    """AdamW with gradient clipping, and with loss scaling if the device computes in float16."""

    def __init__(self, parameters: Any, device: torch.device, **options: Any) -> None:
        """`parameters` and `options` are those of `torch.optim.AdamW`."""
        self.adamw = torch.optim.AdamW(parameters, fused=True, **options)
        self.scaler = create_gradient_scaler(device)

    def run_step(self, loss: Tensor, learning_rate: float) -> None:
        """Backpropagate the scalar `loss`, clip each group's gradient, and update the weights unless it overflowed."""
        self.adamw.zero_grad(set_to_none=True)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.adamw)
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate * group.get(LR_SCALE_KEY, 1)
            torch.nn.utils.clip_grad_norm_(group["params"], MAX_GRADIENT_NORM)
        self.scaler.step(self.adamw)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """Return AdamW's state, with the scaler's under `gradient_scaler`."""
        return self.adamw.state_dict() | {"gradient_scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. A run that was saved in another precision has no scaler state."""
        self.adamw.load_state_dict(state)
        if scaler_state := state.get("gradient_scaler"):
            self.scaler.load_state_dict(scaler_state)
