"""Finds, reads and writes nnU-Net's checkpoints."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import write_atomically
from nnunet_mlm.nnunet.paths import DUPLICATE_FOLD_MARKER

# Stock checkpoints log NumPy scalars. These globals unpickle them, from NumPy 1 or 2, and run no other code.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    (_NUMPY_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in "?bhilqBHILQefd"),
]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU without running pickled code. Raises `InputError` if that fails."""
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise InputError(
            f"{path} is missing or damaged, or holds objects that could run code. Copy it again, or save it with "
            "only tensors, numbers and text."
        ) from None


def get_network_weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return the weights of a stock or a weights-only checkpoint, without the prefixes of `torch.compile` and DDP."""
    weights = checkpoint.get("network_weights", checkpoint.get("state_dict", checkpoint))
    if not all(isinstance(weight, torch.Tensor) for weight in weights.values()):
        raise KeyError("network_weights")
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if all(key.startswith(prefix) for key in weights):
            weights = {key.removeprefix(prefix): weight for key, weight in weights.items()}
    return weights


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Save `content` to `path` atomically."""
    # Serialize in memory first, since torch reports a full disk as an internal error.
    torch.save(content, buffer := io.BytesIO())
    with write_atomically(path) as staging:
        staging.write_bytes(buffer.getbuffer())


def find_checkpoints(directory: Path, fold: int | str | None) -> list[Path]:
    """Return one checkpoint per fold, the student's first. Unfinished folds are included only if none finished.

    Args:
        directory: A model directory, or one fold's directory.
        fold: The student's fold. None selects `all`, or else the first fold.
    """
    if any(next(directory.glob(pattern), None) for pattern in ("plans.pkl", "*.model", "*/*.model")):
        raise InputError(f"{directory} is an nnU-Net v1 model, which v2 cannot load. Train it again with nnU-Net v2.")
    numbered_folds = sorted(set(directory.glob("fold_*")) - {directory / "fold_all"})
    folds = [directory] if directory.name.startswith("fold_") else [directory / "fold_all", *numbered_folds]
    if numbered_folds and (directory / "fold_all" / DUPLICATE_FOLD_MARKER).is_file():
        folds, fold = numbered_folds, 0 if fold == "all" else fold
    final_paths, best_paths = (
        [path for fold_directory in folds if (path := fold_directory / name).is_file()]
        for name in ("checkpoint_final.pth", "checkpoint_best.pth")
    )
    if not final_paths + best_paths:
        raise InputError(
            f"{directory} holds no fold_*/checkpoint_final.pth. Give an nnU-Net v2 model directory, "
            "such as nnUNet_results/Dataset001_Name/nnUNetTrainer__nnUNetPlans__3d_fullres."
        )
    paths = final_paths + best_paths
    student = next((path for path in paths if fold is None or path.parent.name == f"fold_{fold}"), None)
    if student is None:
        available = ", ".join(sorted({path.parent.name.removeprefix("fold_") for path in paths}))
        raise InputError(f"{directory} has no trained fold {fold}. Give one of: {available}.")
    return [student, *(path for path in final_paths or best_paths if path.parent != student.parent)]
