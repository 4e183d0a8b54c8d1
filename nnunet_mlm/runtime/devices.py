"""Device selection, mixed precision and tensor transfers."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.errors import InputError

MAX_CHUNK_ELEMENTS = 2**24
"""The element count per chunk, where all label channels of a scan or a batch would need too much memory."""
_MAX_BUFFER_MEMORY_FRACTION = 1 / 3
_MAX_CACHE_MEMORY_FRACTION, _MAX_CACHE_BYTES = 0.2, 3 * 2**30
_MAX_PINNED_BYTES = 2**26  # torch never frees pinned memory, so whole scans are not pinned.
_MIN_BFLOAT16_CAPABILITY = (8, 0)


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`: `cpu`, `cuda` or `cuda:N`. By default, CUDA if it is available."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]{0,2}))?", str(name))):
        raise InputError(f"The device {name} is not supported. Give --device cpu, cuda or cuda:N.")
    if match[0] != "cpu" and int(match[1] or 0) >= (gpu_count := torch.cuda.device_count()):
        raise InputError(f"There is no device {name}: torch finds {gpu_count} GPU(s). Give another --device, or cpu.")
    return torch.device(name)


@contextmanager
def use_device(name: str | None) -> Iterator[torch.device]:
    """Yield `select_device(name)`. Meanwhile a GPU is the current one, and cuDNN benchmarks its kernels."""
    device = select_device(name)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # Not `cudnn.flags`, which would also reset the caller's other settings, such as `deterministic`.
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
        yield device


def select_buffer_device(device: torch.device, size: int) -> torch.device:
    """Return `device` for a buffer of `size` bytes, or the CPU if the network would lack GPU memory."""
    if device.type != "cuda":
        return device
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    available_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    return device if size < available_bytes * _MAX_BUFFER_MEMORY_FRACTION else torch.device("cpu")


def get_cache_budget(device: torch.device) -> int:
    """Return the bytes of `device` that cached images may take. A CPU reads them from the system's file cache."""
    if device.type != "cuda":
        return 0
    return min(_MAX_CACHE_BYTES, int(torch.cuda.mem_get_info(device)[0] * _MAX_CACHE_MEMORY_FRACTION))


def to_float32(logits: Tensor) -> Tensor:
    """Convert (B, C, X, Y, Z) logits to contiguous float32, the fastest layout for a softmax over few channels."""
    return logits.to(torch.float32, memory_format=torch.contiguous_format)


def select_precision(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware has it. Otherwise a GPU gets float16, and a CPU float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= _MIN_BFLOAT16_CAPABILITY else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16", False) else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    """Return a context in which networks run in `select_precision(device)`."""
    precision = select_precision(device)
    return torch.autocast(device.type, precision, enabled=precision != torch.float32)


def create_gradient_scaler(device: torch.device) -> torch.GradScaler:
    """Return a scaler that is enabled only for float16, whose small gradients would underflow."""
    return torch.GradScaler(device.type, enabled=select_precision(device) == torch.float16)


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy `array` to `device`. A small one goes through pinned memory, so the host does not wait for the GPU."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes <= _MAX_PINNED_BYTES:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def one_hot(labels: Tensor, count: int) -> Tensor:
    """Encode labels of shape (B, X, Y, Z) as float32 of shape (B, count, X, Y, Z)."""
    return (labels[:, None] == torch.arange(count, device=labels.device).view(-1, 1, 1, 1)).float()
