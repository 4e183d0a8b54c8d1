"""Stock nnU-Net trainers with the paper's networks, for training source models."""

from collections.abc import Callable
from typing import Any

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerNoDeepSupervision import (
    nnUNetTrainerNoDeepSupervision,
)
from torch import nn

from nnunet_mlm.errors import InputError
from nnunet_mlm.networks.backbones import PaddedNetwork, PaperUNet, build_swin_unetr

# The AdamW settings that nnU-Net uses instead of SGD for its own transformer, Primus.
TRANSFORMER_LEARNING_RATE, TRANSFORMER_WEIGHT_DECAY = 3e-4, 0.05


class BackboneTrainer(nnUNetTrainerNoDeepSupervision):
    """Trains `backbone(input_channel_count, output_channel_count)` without deep supervision."""

    backbone: Callable[[int, int], nn.Module]

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: Any,
        configuration_manager: Any,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = False,
    ) -> nn.Module:
        """Build the backbone, with input padding. Raises `InputError` for a 2D configuration."""
        if len(configuration_manager.patch_size) != 3:
            raise InputError(f"{cls.__name__} has a 3D network. Use a configuration such as 3d_fullres.")
        return PaddedNetwork(cls.backbone(num_input_channels, num_output_channels))

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """Do nothing: the network has a single output."""


class nnUNetTrainerPaperUNet(BackboneTrainer):
    """Trains the paper's U-Net."""

    backbone = PaperUNet


class nnUNetTrainerSwinUNETR(BackboneTrainer):
    """Trains MONAI's SwinUNETR."""

    backbone = staticmethod(build_swin_unetr)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        """Return AdamW with a polynomial learning rate schedule."""
        optimizer = torch.optim.AdamW(
            self.network.parameters(), TRANSFORMER_LEARNING_RATE, weight_decay=TRANSFORMER_WEIGHT_DECAY
        )
        return optimizer, PolyLRScheduler(optimizer, TRANSFORMER_LEARNING_RATE, self.num_epochs)
