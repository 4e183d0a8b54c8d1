"""`compare`: several directories of predictions against reference masks."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_mlm.data.masks import remap_labels
from nnunet_mlm.errors import InputError, map_collecting_errors
from nnunet_mlm.geometry.volume import Volume, subsample_to_spacing
from nnunet_mlm.io.outputs import OutputDirectory
from nnunet_mlm.io.scans import find_scans
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.matching import match_organs
from nnunet_mlm.labels.options import LabelsOption
from nnunet_mlm.metrics.comparison import Comparison, Metrics
from nnunet_mlm.metrics.segmentation import extract_mask_pairs
from nnunet_mlm.reporting.comparison_report import COMPARISON_FILE_NAMES, write_comparison
from nnunet_mlm.reporting.gallery import render_gallery
from nnunet_mlm.reporting.rendering import SLICE_SIZE
from nnunet_mlm.runtime.progress import track_progress
from nnunet_mlm.workflows.comparison_inputs import ComparedDirectory, ComparisonInputs

_logger = logging.getLogger(__name__)
_RENDERED_CASE_COUNT = 4


def compare(
    predictions: Mapping[str, str | Path],
    *,
    reference: str | Path,
    out: str | Path | None = None,
    images: str | Path | None = None,
    labels: LabelsOption | Sequence[LabelsOption] | None = None,
    organ_map: Mapping[str, str] | None = None,
    tolerance: float = 2.0,
    overwrite: bool = False,
) -> Comparison:
    """Compute each model's metrics against `reference`, and its paired differences from the first model.

    Args:
        predictions: Directories of masks, by model name. The first is the baseline.
        reference: A directory with the reference masks of some or all cases.
        out: The directory for `report.html`, `metrics.csv` and `summary.csv`. If None, nothing is written.
        images: A directory of scans, which the report draws under the masks.
        labels: Label names, or a list of them. Text that starts with `NAME:` or `reference:` applies to that
            directory alone. Without a prefix, they apply to the masks that have no names of their own.
        organ_map: Pairs of names for one organ.
        tolerance: The surface Dice tolerance, in millimeters.
        overwrite: Whether to replace an earlier result.

    Returns:
        Dice, surface Dice and HD95, by model, case and organ.
    """
    if not predictions or not tolerance >= 0:
        raise InputError("Give at least one NAME=DIRECTORY, and a tolerance of 0 mm or more.")
    inputs = ComparisonInputs.open(predictions, Path(reference), labels, organ_map or {})
    scans = find_scans(Path(images)) if images else {}
    if out is not None:
        OutputDirectory(Path(out)).check_writable(COMPARISON_FILE_NAMES, overwrite=overwrite)

    def measure_case(case: str) -> list[dict[str, Metrics]]:
        reader, reference_voxels, reference_labels = inputs.reference.masks.read_case(case)

        def measure_model(model: ComparedDirectory) -> dict[str, Metrics]:
            _, predicted_voxels, model_labels = model.masks.read_case(case, reader)
            values = {
                organ: (model_labels.get_region_values(model.organs[organ]), reference_labels.get_region_values(names))
                for organ, names in inputs.reference.organs.items()
            }
            pairs = extract_mask_pairs(predicted_voxels, reference_voxels, reader.grid, values, reference_labels.ignore)
            return {
                organ: Metrics(pair.dice, *pair.compute_surface_metrics(tolerance)) for organ, pair in pairs.items()
            }

        return map_collecting_errors(measure_model, inputs.models.values())

    results = map_collecting_errors(measure_case, track_progress(inputs.cases, "Measuring", logs_start=False))
    by_model = zip(inputs.models, zip(*results, strict=True), strict=True)
    comparison = Comparison({name: dict(zip(inputs.cases, metrics, strict=True)) for name, metrics in by_model})
    settings = {"surface Dice tolerance": f"{tolerance:g} mm"}
    for name, cases in inputs.find_resampled_cases().items():
        _logger.warning("%s: resampled onto the reference's grid by nearest neighbor: %s", name, ", ".join(cases))
        settings[f"{name}: resampled onto the reference's grid"] = ", ".join(cases)
    if out is not None:
        display_values = {organ: value for value, organ in enumerate(inputs.reference.organs, 1)}
        galleries = _render_galleries(comparison, inputs, display_values, scans)
        with OutputDirectory(Path(out)).stage_files() as staging:
            write_comparison(staging, comparison, display_values, galleries, settings)
    return comparison


def _render_galleries(
    comparison: Comparison, inputs: ComparisonInputs, display_values: dict[str, int], scans: dict[str, list[Path]]
) -> dict[str, Any]:
    reference, models = inputs.reference, inputs.models

    def read_label_map(directory: ComparedDirectory, case: str) -> Volume:
        reference_reader = reference.masks.open_reader(case)
        _, voxels, labels = directory.masks.read_case(case, reference_reader)
        organs = {name: organ for organ, names in directory.organs.items() for name in names}
        value_mapping = {
            value: display_values[organs[name]]
            for spelling, name in match_organs(labels.regions, organs).items()
            for value in labels.regions[spelling]
        }
        pixel_spacing = reference_reader.grid.extent.min() / SLICE_SIZE
        voxels, grid = subsample_to_spacing(voxels, reference_reader.grid, pixel_spacing)
        return Volume(torch.from_numpy(remap_labels(voxels, value_mapping))[None], grid)

    last_model = list(models)[-1]
    case_dice, galleries = comparison.compute_case_dice(last_model), {}
    for case in sorted(case_dice, key=lambda case: np.nan_to_num(case_dice[case], nan=1))[:_RENDERED_CASE_COUNT]:
        scores = comparison.get_scores(last_model)[case]
        organ = min(scores, key=lambda organ: np.nan_to_num(scores[organ], nan=1))
        label_maps = {"reference labels": read_label_map(reference, case)}
        label_maps |= {name: read_label_map(model, case) for name, model in models.items()}
        image = None
        if case in scans:
            reader = VolumeReader.open(scans[case][0])
            reader.check_same_grid(reference.masks.open_reader(case))
            image = Volume(torch.from_numpy(reader.read_voxels().astype(np.float32))[None], reader.grid)
        focus_maps, grid = list(label_maps.values()), reference.masks.open_reader(case).grid
        galleries[case] = (organ, render_gallery(image, label_maps, display_values[organ], focus_maps, grid))
    return galleries
