"""The teacher: an exponential moving average (EMA) of the student's weights."""

from copy import deepcopy

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


def create_frozen_copy[Network: nn.Module](network: Network) -> Network:
    """Return a copy in evaluation mode that takes no gradients."""
    return deepcopy(network).eval().requires_grad_(False)


def update_ema(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    """Set teacher = decay * teacher + (1 - decay) * student, for parameters and floating-point buffers."""
    # Not `AveragedModel`: its first update copies the student, and it would average flags and counters too.
    get_ema_multi_avg_fn(decay)(_list_float_tensors(teacher), _list_float_tensors(student), None)


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    # Not from `state_dict()`, where nnU-Net's networks list each tensor several times.
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
