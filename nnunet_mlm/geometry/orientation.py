"""Three-letter codes for the direction in which each axis runs.

An *orientation* lists a file's axes (x, y, z), as ITK and nibabel do: "LPS".
*Axes* list an array's, in the array's order. SimpleITK and nnU-Net reverse the file's, so "LPS" is read as "SPL".
"""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from nnunet_mlm.errors import InputError

DIRECTIONS = {
    "R": (1, 0, 0),
    "L": (-1, 0, 0),
    "A": (0, 1, 0),
    "P": (0, -1, 0),
    "S": (0, 0, 1),
    "I": (0, 0, -1),
}


def get_direction_matrix(axes: str) -> np.ndarray:
    """Return a (3, 3) matrix whose column i is the direction of axis i in RAS space."""
    return np.array([DIRECTIONS[letter] for letter in axes], dtype=float).T


def parse_orientation(text: str) -> str:
    """Return `text` as an uppercase orientation code. Raises `InputError` if it is invalid."""
    code = text.strip().upper()
    if len(code) != 3 or not set(code) <= set(DIRECTIONS) or np.linalg.det(get_direction_matrix(code)) == 0:
        raise InputError(f"{text!r} is not an orientation code. Give one letter each of R/L, A/P and S/I, such as LPS.")
    return code


def get_orientation(itk_direction: Sequence[float]) -> str:
    """Return the orientation code nearest to a flattened SimpleITK direction matrix."""
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(itk_direction)


def get_array_axes(orientation: str, transpose: Sequence[int] = (0, 1, 2)) -> str:
    """Return the axes of a file's array after nnU-Net has read it and applied `transpose`."""
    return "".join(orientation[::-1][axis] for axis in transpose)


def compute_reordering(axes: str, expected: str) -> tuple[list[int], list[int]]:
    """Return the permutation, and the axes to flip after it, that convert an array from `axes` to `expected`."""
    cosines = get_direction_matrix(expected).T @ get_direction_matrix(axes)
    order = np.abs(cosines).argmax(1).tolist()
    return order, [axis for axis in range(3) if cosines[axis, order[axis]] < 0]
