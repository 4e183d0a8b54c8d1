"""Exports the trainers for `nnUNetv2_train -tr`. nnU-Net unloads this module, so it defines no class itself."""

from nnunet_mlm.nnunet.adaptation_trainer import nnUNetTrainerMLMAdapt
from nnunet_mlm.nnunet.backbone_trainers import nnUNetTrainerPaperUNet, nnUNetTrainerSwinUNETR
from nnunet_mlm.nnunet.prior_trainer import nnUNetTrainerMLM
from nnunet_mlm.runtime.allocator import reuse_freed_memory
from nnunet_mlm.runtime.console import configure_console_logging, install_exception_hook

__all__ = ["nnUNetTrainerMLM", "nnUNetTrainerMLMAdapt", "nnUNetTrainerPaperUNet", "nnUNetTrainerSwinUNETR"]

install_exception_hook()
configure_console_logging()
reuse_freed_memory()
