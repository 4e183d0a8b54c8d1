"""Adapt a trained nnU-Net to unlabeled scans with a shape prior learned from masks."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nnunet_mlm.errors import InputError

if TYPE_CHECKING:
    from nnunet_mlm.workflows.adaptation import adapt, prepare
    from nnunet_mlm.workflows.comparison import compare
    from nnunet_mlm.workflows.demo import demo
    from nnunet_mlm.workflows.prediction import predict
    from nnunet_mlm.workflows.priors import prepare_prior, train_prior
    from nnunet_mlm.workflows.refinement import refine
    from nnunet_mlm.workflows.scoring import score
    from nnunet_mlm.workflows.training import train

__all__ = [
    "InputError",
    "adapt",
    "compare",
    "demo",
    "predict",
    "prepare",
    "prepare_prior",
    "refine",
    "score",
    "train",
    "train_prior",
]

_MODULE_BY_FUNCTION = {
    "adapt": "adaptation",
    "prepare": "adaptation",
    "compare": "comparison",
    "demo": "demo",
    "predict": "prediction",
    "refine": "refinement",
    "score": "scoring",
    "prepare_prior": "priors",
    "train_prior": "priors",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    # torch and nnU-Net take seconds to import, so `--help` must not import them.
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    was_gc_enabled = gc.isenabled()
    gc.disable()  # The collector would traverse torch's new objects repeatedly, and find no garbage.
    try:
        return getattr(import_module(f"{__name__}.workflows.{_MODULE_BY_FUNCTION[name]}"), name)
    finally:
        if was_gc_enabled:
            gc.enable()
