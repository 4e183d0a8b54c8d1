"""Scores a finished run against masks. It is the only reader of target masks that were not given for training."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.evaluation.evaluate_predictions import label_or_region_to_key

from nnunet_mlm.data.masks import UNLABELED
from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.volume import reorient
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.io.discovery import find_masks, list_volume_files
from nnunet_mlm.io.files import write_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.labels.matching import Aliases
from nnunet_mlm.metrics.segmentation import (
    Scores,
    compute_nan_mean,
    compute_organ_means,
    compute_overall_mean,
    extract_mask_pairs,
    score_directory,
)
from nnunet_mlm.nnunet.paths import PREPROCESSED, RAW, find_dataset_directory
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.nnunet.validation_labels import LabelTranslation
from nnunet_mlm.runtime import distributed

_logger = logging.getLogger(__name__)


def write_summary(predictions: Path, translation: LabelTranslation, dataset_name: str) -> tuple[Scores, str]:
    """Write the summary in the layout of nnU-Net's evaluator, and return the scores and a line for the log.

    Case names stay out of it, since it goes into an exported zip.
    """
    summary: dict[str, Any] = {"num_cases": len(find_masks(predictions))}
    write_json(predictions / "summary.json", summary)
    scores = _score_predictions(predictions, translation, dataset_name)
    matched_scores = {
        case: {name: dice for name, dice in organs.items() if name in translation.names.values()}
        for case, organs in scores.items()
    }
    if not (means := compute_organ_means(matched_scores)):
        return {}, "The target has no labels for these cases and organs, so there is no Dice."
    keys = {
        name: label_or_region_to_key(values[0] if len(values) == 1 else tuple(values))
        for name, values in translation.target.regions.items()
    }
    summary["metric_per_case"] = [
        {"metrics": {key: {"Dice": organs[name]} for name, key in keys.items()}} for organs in scores.values()
    ]
    mean_dice = {key: compute_nan_mean(organs[name] for organs in scores.values()) for name, key in keys.items()}
    summary["mean"] = {key: {"Dice": dice} for key, dice in mean_dice.items()}
    summary["foreground_mean"] = {"Dice": float(np.mean(list(mean_dice.values())))}
    write_json(predictions / "summary.json", summary)
    write_json(predictions / "dice_per_case.json", matched_scores)
    per_organ = ", ".join(f"{name} {value:.3f}" for name, value in means.items())
    return matched_scores, f"Mean Validation Dice: {compute_overall_mean(matched_scores):.4f} ({per_organ})"


def _score_predictions(predictions: Path, translation: LabelTranslation, dataset_name: str) -> Scores:
    if translation.target is translation.source:  # The target names none of the source's organs.
        return {}
    for variable, references in ((RAW, "labelsTr"), (PREPROCESSED, "gt_segmentations")):
        directory = find_dataset_directory(variable, dataset_name)
        if directory and list_volume_files(directory / references):
            return score_directory(predictions, translation.target, directory / references, translation.target)
    return {}


def score_against_sibling_masks(predictions: Path, labels: LabelSet, images: Path, aliases: Aliases) -> Scores:
    """Score `predictions` if `images` is the `imagesTr` or `imagesTs` of a raw dataset that has masks for it."""
    images = images.absolute()
    references, path = images.with_name(images.name.replace("images", "labels", 1)), images.with_name("dataset.json")
    if images.name not in ("imagesTr", "imagesTs") or not (path.is_file() and list_volume_files(references)):
        return {}
    try:
        return score_directory(predictions, labels, references, LabelSet.read(path), aliases)
    except InputError as error:  # An unreadable reference mask must not discard the predictions.
        _logger.warning("There is no Dice: %s", error)
        return {}


def measure_dice(
    model: SegmentationModel,
    network: SegmentationNetwork,
    dataset: PreprocessedDataset,
    names: list[str],
    organs: dict[str, int],
) -> float:
    """Return the mean Dice of `network` for `organs` on the labeled cases `names`, on the network's grid."""

    def score_case(name: str) -> dict[str, float]:
        case = dataset.load_case(name)
        predicted = model.predict_labels(network, case.load_image(model.axes), mirroring=True).data[0]
        reference = dataset.load_labeled_case(name, []).labels.data[:][0]
        values = {organ: ([label], [label]) for organ, label in organs.items()}
        predicted_voxels = reorient(predicted, model.axes, case.axes).numpy()
        pairs = extract_mask_pairs(predicted_voxels, reference, case.image.grid, values, UNLABELED)
        return {organ: pair.dice for organ, pair in pairs.items()}

    scores = distributed.map_across_ranks(score_case, names, "Scoring source scans")
    return compute_overall_mean(dict(zip(names, scores, strict=True)))
