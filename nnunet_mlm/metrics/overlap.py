"""Dice coefficients."""

import numpy as np

_UINT8_VALUE_COUNT = 256


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice of two boolean masks. It is NaN if both are empty, as in nnU-Net's evaluator."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return float(2 * np.count_nonzero(first & second) / total) if total else float("nan")


def compute_dice_per_label(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Dice of each value in two uint8 label maps, shape (256,). Background and absent values get 0."""
    first_counts, second_counts, overlap_counts = (
        np.bincount(labels[labels > 0], minlength=_UINT8_VALUE_COUNT)
        for labels in (first, second, first * (first == second))
    )
    return 2 * overlap_counts / np.maximum(first_counts + second_counts, 1)
