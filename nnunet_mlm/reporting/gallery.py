"""One case's figures for a report: stacks of numbered slices in three planes, and the surfaces."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from nnunet_mlm.geometry.boxes import compute_bounding_box
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.orientation import get_direction_matrix
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.reporting.html import encode_jpeg
from nnunet_mlm.reporting.rendering import PLANES, SLICE_COUNT, VIEW_ANGLES, render_plane, render_surfaces

_FIELD_OF_VIEW_SCALE = 1.25
_CAPTION_SIZE = 14


class Figure(NamedTuple):
    """A JPEG data URL with its caption."""

    caption: str
    url: str


class Gallery(NamedTuple):
    """The figures of each label map, by its name."""

    slices: dict[str, list[list[Figure]]]
    """For each plane, `SLICE_COUNT` slices."""
    surfaces: dict[str, list[Figure]]
    overview_url: str
    """The middle slices of all label maps in one captioned image, to save."""


def render_gallery(
    image: Volume | None, label_maps: Mapping[str, Volume], label: int, focus_maps: Sequence[Volume], file_grid: Grid
) -> Gallery:
    """Render each label map in slices through `label`, and in 3D.

    Args:
        focus_maps: The label maps whose organs the field of view contains. The first that has `label` positions the
            slices.
        file_grid: The scan's grid along its file's axes, by which slices are numbered from 1.
    """
    masks = [(labels.data[0].numpy() == label, labels.grid) for labels in focus_maps]
    foregrounds = [(labels.data[0].numpy() > 0, labels.grid) for labels in focus_maps]
    focus = next(((mask, grid) for mask, grid in masks + foregrounds if mask.any()), None)
    boxes = [grid.crop(compute_bounding_box(mask)) for mask, grid in foregrounds if mask.any()]
    corners = np.concatenate([grid.get_corners() for grid in boxes or [file_grid]])
    planes = [_position_slices(name, focus, corners, file_grid) for name in PLANES]

    slices, surfaces, overview_rows = {}, {}, []
    for name, labels in label_maps.items():
        stacks = [[(caption, render_plane(image, labels, grid)) for caption, grid in plane] for plane in planes]
        slices[name] = [[Figure(caption, encode_jpeg(pixels)) for caption, pixels in stack] for stack in stacks]
        surfaces[name] = list(map(Figure, VIEW_ANGLES, map(encode_jpeg, render_surfaces(labels, focus_maps))))
        middle = [stack[SLICE_COUNT // 2] for stack in stacks]
        overview_rows.append(np.hstack([_draw_caption(pixels, f"{name}, {caption}") for caption, pixels in middle]))
    return Gallery(slices, surfaces, encode_jpeg(np.vstack(overview_rows)))


def _position_slices(
    plane: str, focus: tuple[np.ndarray, Grid] | None, corners: np.ndarray, file_grid: Grid
) -> list[tuple[str, Grid]]:
    """Return the caption and the extent of each slice. They lie at quantiles of the `focus` mask's voxels."""
    directions = np.abs(get_direction_matrix(PLANES[plane]))
    normal, axis = directions[:, 0], int(np.abs(directions[:, 0] @ file_grid.basis).argmax())
    points = focus[1].to_millimeters(np.argwhere(focus[0])) if focus else corners
    quantiles = np.quantile(file_grid.to_indices(points)[:, axis], (np.arange(SLICE_COUNT) + 0.5) / SLICE_COUNT)
    width = min(_FIELD_OF_VIEW_SCALE * np.ptp(corners, axis=0).max(), (file_grid.extent @ directions)[1:].max())
    center, slices = (corners.min(0) + corners.max(0)) / 2, []
    for index in quantiles.round().clip(0, file_grid.shape[axis] - 1).astype(int):
        slice_center = np.where(normal, file_grid.to_millimeters(np.full(3, index)), center)
        caption = f"{plane} slice {index + 1} of {file_grid.shape[axis]}"
        slices.append((caption, Grid.create_axis_aligned((1, 1, 1), width, PLANES[plane], slice_center)))
    return slices


def _draw_caption(pixels: np.ndarray, caption: str) -> np.ndarray:
    ImageDraw.Draw(image := Image.fromarray(pixels)).text(
        (4, 2), caption, font_size=_CAPTION_SIZE, stroke_width=2, stroke_fill="black"
    )
    return np.asarray(image)
