"""`predict`: segments new scans with a trained model, and estimates each mask's Dice."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch

from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.orientation import get_array_axes, parse_orientation
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.io.files import lock_directory
from nnunet_mlm.io.outputs import OutputDirectory
from nnunet_mlm.nnunet.model_archive import open_source
from nnunet_mlm.nnunet.model_loading import load_model, load_unchanged_source
from nnunet_mlm.nnunet.prediction_writer import PredictionWriter
from nnunet_mlm.nnunet.reorientation import READER, Reorientation
from nnunet_mlm.nnunet.scan_dataset import ScanDataset
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.nnunet.source_orientation import build_orientation_error, find_recorded_orientation
from nnunet_mlm.nnunet.stored_prior import find_stored_prior
from nnunet_mlm.nnunet.target_dataset import TargetDataset
from nnunet_mlm.nnunet.validation_labels import LabelTranslation
from nnunet_mlm.prior.serialization import find_prior, load_prior, read_metadata
from nnunet_mlm.quality.assessment import assess_labels
from nnunet_mlm.quality.summary import QualitySummary
from nnunet_mlm.reporting.adaptation_report import write_prediction_report
from nnunet_mlm.runtime.devices import use_device
from nnunet_mlm.workflows.validation import match_prior_labels

_logger = logging.getLogger(__name__)
_OTHER_OUTPUTS = ("dataset.json", "plans.json", "report.html", "scores.csv")


def predict(
    *,
    model: str | Path,
    images: str | Path,
    out: str | Path,
    prior: str | Path | None = None,
    source_orientation: str | None = None,
    organ_map: Mapping[str, str] | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Path:
    """Segment a directory of scans with all folds of `model`, and report which masks to check.

    Args:
        model: An nnU-Net model's directory or zip, such as `OUT/model` of `adapt`.
        images: A directory of scans.
        out: The output directory.
        prior: The prior to score with. Default: the one that an adapted model carries. Without any, nothing is scored.
        source_orientation: The orientation code of a stock model's training scans. Default: inferred.
        organ_map: Pairs of names for one organ.
        overwrite: Whether to replace an earlier result.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available.

    Returns:
        `out`, which contains one mask per scan, `report.html` and `scores.csv`.
    """
    out, outputs = Path(out), OutputDirectory(Path(out))
    if out.resolve() == Path(images).resolve():
        raise InputError(f"{out} contains the scans themselves. Give another directory as --out.")
    with use_device(device) as selected_device, open_source(Path(model)) as source:
        orientation = parse_orientation(source_orientation) if source_orientation else find_recorded_orientation(source)
        if orientation is None:
            raise build_orientation_error(source, "`predict` does not search for it")
        scoring = _match_prior(source, Path(prior), organ_map or {}) if prior else find_stored_prior(source)
        target = TargetDataset.inspect(Path(images), source, has_steps=False)
        names = [*(name + extension for name, extension in target.extensions.items()), *_OTHER_OUTPUTS]
        outputs.check_writable(names, overwrite=overwrite)
        with lock_directory(out), outputs.stage_files() as staging:
            _write_results(_create_writer(source, orientation, target, selected_device), source, scoring, staging)
    return out


def _match_prior(source: SourceModel, prior: Path, organ_map: Mapping[str, str]) -> tuple[Path, dict[int, int]]:
    path = find_prior(prior)
    return path, match_prior_labels(read_metadata(path), source, organ_map, prior)


def _create_writer(
    source: SourceModel, orientation: str, target: TargetDataset, device: torch.device
) -> PredictionWriter:
    reorientation = Reorientation.from_orientation(source, orientation)
    source_axes, plans = get_array_axes(orientation, source.plans["transpose_forward"]), reorientation.create_plans()
    model = load_unchanged_source(load_model(reorientation, device), source_axes)
    dataset = ScanDataset(target.files, plans)
    return PredictionWriter(
        model, dataset, plans, source.dataset_json, target.extensions, target.read_geometries(), READER
    )


def _write_results(
    writer: PredictionWriter, source: SourceModel, scoring: tuple[Path, dict[int, int]] | None, directory: Path
) -> None:
    model, dataset = writer.model, cast(ScanDataset, writer.dataset)
    outputs = {directory: LabelTranslation.make_identity(source.labels)}
    prior, label_mapping = (load_prior(scoring[0]).to(model.device), scoring[1]) if scoring else (None, {})
    summary = QualitySummary(model.organs, set(label_mapping.values()))
    writer.write_descriptions(outputs)
    for name in dataset.iterate_names(dataset.names, "Predicting"):
        labels = writer.write_case(name, outputs, postprocessing=source.postprocessing)
        if prior:
            image = dataset.load_case(name).load_image(model.axes)
            resampled = Volume(labels.sample(image.grid, model.device, "nearest").to(torch.uint8).cpu(), image.grid)
            assessment = assess_labels(prior, label_mapping, resampled, image.to(model.device))
            summary.add_case(name, image, assessment, assessment, dataset.get_file_grid(name))
    if prior:
        write_prediction_report(directory, summary, {"model": source.description, "folds": model.source_fold_count})
    else:
        _logger.warning("There are no scores and no report: %s carries no prior. Give --prior.", source.directory)
