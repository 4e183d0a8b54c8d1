"""Predicts and writes the masks that stock prediction with the exported model would, on each file's grid."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import insert_crop_into_image
from batchgenerators.utilities.file_and_folder_operations import save_pickle
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import Tensor

from nnunet_mlm.geometry.orientation import compute_reordering, get_array_axes
from nnunet_mlm.geometry.volume import reorient
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.inference.predictor import Slab
from nnunet_mlm.io.discovery import split_extension
from nnunet_mlm.io.volumes import VolumeReader, accept_rounded_sforms
from nnunet_mlm.nnunet.preprocessed_dataset import CaseDataset
from nnunet_mlm.nnunet.reorientation import READER_ORIENTATION
from nnunet_mlm.nnunet.resampling import compute_source_coordinates, find_thick_axis, uses_default_resampling
from nnunet_mlm.runtime.devices import to_device


class Prediction(NamedTuple):
    """Labels (Z, Y, X) and probabilities (heads, Z, Y, X) on the file's grid, along the preprocessing reader's axes."""

    labels: np.ndarray
    probabilities: np.ndarray | None


def predict_case(
    model: SegmentationModel,
    dataset: CaseDataset,
    name: str,
    plans: dict[str, Any],
    dataset_json: dict[str, Any],
    *,
    with_probabilities: bool,
) -> Prediction:
    """Predict the case `name`, and undo its resampling, cropping and transposition.

    With default resampling and no probabilities, logits are resampled plane by plane to bound memory.

    Args:
        plans: The exported model's plans, with a single configuration.
        dataset_json: The exported model's `dataset.json`.
    """
    case, properties, storage = dataset.load_case(name), dataset.read_properties(name), dataset.storage
    image = case.load_image(model.axes).data
    slabs = model.predictor.predict_slabs(model.network, image, mirroring=True)
    ((configuration_name, configuration),) = plans["configurations"].items()
    if (order := compute_reordering(model.axes, case.axes)[0]) != sorted(order):
        configuration = configuration | {"spacing": [configuration["spacing"][axis] for axis in order]}
    storage_plans = {
        "transpose_backward": np.argsort(storage.transpose_forward).tolist(),
        "configurations": {configuration_name: configuration},
    }
    manager = PlansManager(plans | storage.model_dump() | storage_plans)

    if with_probabilities or not uses_default_resampling(configuration, "probabilities", order=1):
        logits = torch.empty((model.predictor.head_count, *image.shape[1:]), dtype=torch.half)
        for slab in slabs:
            logits[:, *slab.box] = slab.logits.cpu()
        result = convert_predicted_logits_to_segmentation_with_correct_shape(
            reorient(logits, model.axes, case.axes),
            manager,
            manager.get_configuration(configuration_name),
            manager.get_label_manager(dataset_json),
            properties,
            with_probabilities,
            torch.get_num_threads(),
        )
        return Prediction(*result) if with_probabilities else Prediction(result, None)

    original_spacing = [properties["spacing"][axis] for axis in storage.transpose_forward]
    spacing = [original_spacing[0], *configuration["spacing"]][-3:]
    thick_axis = find_thick_axis(configuration["resampling_fn_probabilities_kwargs"], spacing, original_spacing)
    order = compute_reordering(case.axes, model.axes)[0]
    shape = [properties["shape_after_cropping_and_before_resampling"][axis] for axis in order]
    coordinates = [
        compute_source_coordinates(source_size, target_size, nearest=axis == thick_axis)
        for source_size, target_size, axis in zip(image.shape[1:], shape, order, strict=True)
    ]
    axis, planes = _resample_planes(slabs, coordinates)
    label_manager = manager.get_label_manager(dataset_json)

    def convert_to_labels(plane: Tensor) -> Tensor:
        # nnU-Net's argmax uses NumPy, which is faster on a CPU and impossible on a GPU.
        if plane.device.type == "cuda" and not label_manager.has_regions:
            return plane.argmax(0)
        return torch.as_tensor(label_manager.convert_logits_to_segmentation(plane.cpu()))

    labels = torch.stack([convert_to_labels(plane).to(torch.uint8) for plane in planes], axis).cpu()

    uncropped = insert_crop_into_image(
        np.zeros(properties["shape_before_cropping"], np.uint8),
        reorient(labels, model.axes, case.axes).numpy(),
        properties["bbox_used_for_cropping"],
    )
    return Prediction(uncropped.transpose(manager.transpose_backward), None)


def write_labels(labels: np.ndarray, dataset: CaseDataset, name: str, path: Path) -> None:
    """Write `Prediction.labels` with the header of the case's scan."""
    writer = recursive_find_reader_writer_by_name(dataset.storage.image_reader_writer)()
    writer.write_seg(labels, str(path), dataset.read_properties(name))


def write_probabilities(probabilities: np.ndarray, axes: str, mask_path: Path, reader_name: str) -> None:
    """Write the `.npz` and `.pkl` files that a stock model with the reader `reader_name` would.

    `nnUNetv2_ensemble` adds such arrays without looking at their orientation.

    Args:
        probabilities: Shape (heads, Z, Y, X), along `axes`.
        mask_path: The case's predicted mask, which supplies the geometry.
    """
    with accept_rounded_sforms():
        properties = recursive_find_reader_writer_by_name(reader_name)().read_seg(str(mask_path))[1]
    is_reoriented = reader_name.endswith("WithReorient")
    reader_axes = get_array_axes(READER_ORIENTATION) if is_reoriented else VolumeReader.open(mask_path).axes
    reoriented = reorient(torch.from_numpy(probabilities), axes, reader_axes).numpy()
    stem = mask_path.with_name(split_extension(mask_path)[0])
    np.savez_compressed(f"{stem}.npz", probabilities=reoriented)
    save_pickle(properties, f"{stem}.pkl")


def _resample_planes(slabs: Iterator[Slab], coordinates: list[np.ndarray]) -> tuple[int, Iterator[Tensor]]:
    """Return the slabs' axis, and the resampled logits (heads, rows, columns) of each plane along it."""
    first = next(slabs)
    axis = first.axis
    in_plane_coordinates = [values for index, values in enumerate(coordinates) if index != axis]

    def iterate_planes(source_planes: Iterable[Tensor]) -> Iterator[Tensor]:
        previous = None
        for index, plane in enumerate(source_planes):
            # Channels last, so that `index_select` copies contiguous rows and the argmax reads sequentially.
            plane = plane.permute(1, 2, 0).contiguous()
            for plane_axis in (1, 0):
                plane = _interpolate_axis(plane, plane_axis, in_plane_coordinates[plane_axis])
            for coordinate in coordinates[axis][np.ceil(coordinates[axis]) == index]:
                is_exact = coordinate == index
                interpolated = plane if previous is None or is_exact else plane.lerp(previous, index - coordinate)
                yield interpolated.permute(2, 0, 1)
            previous = plane

    return axis, iterate_planes(plane for slab in chain([first], slabs) for plane in slab.logits.unbind(axis + 1))


def _interpolate_axis(plane: Tensor, axis: int, coordinates: np.ndarray) -> Tensor:
    if len(coordinates) == plane.shape[axis]:
        return plane
    low, high = (
        plane.index_select(axis, to_device(round_function(coordinates).astype(int), plane.device))
        for round_function in (np.floor, np.ceil)
    )
    return low.lerp_(high, to_device((coordinates % 1).astype(np.float32), plane.device).view(-1, *[1] * (2 - axis)))
