"""The files of an exported model that its folds share."""

from pathlib import Path
from typing import Any

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import read_json
from nnunet_mlm.nnunet.checkpoints import write_checkpoint
from nnunet_mlm.nnunet.paths import DUPLICATE_FOLD_MARKER


def check_shared_plans(fold_directory: Path, plans: dict[str, Any]) -> None:
    """Raise `InputError` if writing `plans` would change the normalization of another finished fold."""
    path = fold_directory.parent / "plans.json"
    other_folds = [
        checkpoint.parent.name
        for checkpoint in path.parent.glob("fold_*/checkpoint_final.pth")
        if checkpoint.parent != fold_directory
    ]
    if other_folds and path.is_file() and _get_schemes(read_json(path)) != _get_schemes(plans):
        raise InputError(
            f"The result of {fold_directory} needs another normalization than {', '.join(sorted(other_folds))}, "
            f"and all folds share {path}. Move the other folds and a copy of that file elsewhere, and resume with --c."
        )


def _get_schemes(plans: dict[str, Any]) -> list[list[str]]:
    return [configuration["normalization_schemes"] for configuration in plans["configurations"].values()]


def export_folds(checkpoints: list[dict[str, Any]], fold_directory: Path) -> str:
    """Write an ensemble's folds beside `fold_all`, and return a sentence on how to predict with them."""
    marker = fold_directory / DUPLICATE_FOLD_MARKER
    if not can_export_folds(fold_directory):
        return (
            f"The predictions use its {len(checkpoints)} folds. This fold holds one, so predict with the source itself."
        )
    marker.write_text("fold_all holds the weights of fold_0.\n")
    for fold, checkpoint in enumerate(checkpoints):
        write_checkpoint(fold_directory.with_name(f"fold_{fold}") / "checkpoint_final.pth", checkpoint)
    return f"To predict with all of its folds, use `-f {' '.join(map(str, range(len(checkpoints))))}`."


def can_export_folds(fold_directory: Path) -> bool:
    """Return whether the numbered folds beside `fold_directory` are free for an ensemble's members."""
    has_other_runs = (
        any(fold_directory.parent.glob("fold_[0-9]*/checkpoint_*.pth"))
        and not (fold_directory / DUPLICATE_FOLD_MARKER).exists()
    )
    return fold_directory.name == "fold_all" and not has_other_runs
