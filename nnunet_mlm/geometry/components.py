"""Connected components of boolean masks."""

from typing import Literal

import cc3d
import numpy as np

from nnunet_mlm.geometry.boxes import compute_bounding_box

_MAX_COMPONENT_SIZE_RATIO = 5
"""A component is an island if the largest has over this many times its voxels."""


def label_components(mask: np.ndarray, connectivity: Literal[6, 26] = 26) -> np.ndarray:
    """Return a map of the connected components of `mask`, numbered from 1."""
    # cc3d's path for booleans can crash on a box one voxel thick.
    return cc3d.connected_components(mask.view(np.uint8), connectivity=connectivity)


def label_main_components(mask: np.ndarray) -> np.ndarray:
    """Like `label_components`, but set islands to 0 and number the remaining components consecutively."""
    components = label_components(mask)
    sizes = np.bincount(components[mask], minlength=1)
    is_main = (sizes >= sizes.max() / _MAX_COMPONENT_SIZE_RATIO) & (sizes > 0)
    return (is_main.cumsum() * is_main).astype(components.dtype)[components]


def keep_largest_components(mask: np.ndarray, count: int) -> np.ndarray:
    """Return a copy of `mask` with only its `count` largest 26-connected components."""
    box = compute_bounding_box(mask)
    result = np.zeros_like(mask)
    result[box] = cc3d.largest_k(label_components(mask[box]), k=count, precomputed_ccl=True) > 0
    return result
