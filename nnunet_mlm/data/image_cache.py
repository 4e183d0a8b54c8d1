"""Keeps training images on the GPU, so that a step neither decompresses nor transfers them."""

import math
from dataclasses import replace

import torch

from nnunet_mlm.data.cases import LabeledCase, UnlabeledCase
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.runtime.devices import get_cache_budget


class ImageCache:
    """Moves images to `device` in float16 while its memory budget lasts. Later ones stay on disk."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.free_bytes = device, get_cache_budget(device)

    def load_case[Case: (LabeledCase, UnlabeledCase)](self, case: Case) -> Case:
        """Return `case` with its image on the device, or unchanged if that exceeds the budget or float16's range."""
        if (size := math.prod(case.image.data.shape) * torch.half.itemsize) > self.free_bytes:
            return case
        data = torch.as_tensor(case.image.data[:]).to(self.device).half()
        if not data.isfinite().all():
            return case
        self.free_bytes -= size
        return replace(case, image=Volume(data, case.image.grid))
