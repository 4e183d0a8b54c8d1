"""Label-free assessment of a prediction: its shape, its fit to the image's edges, and the network's confidence."""

from typing import NamedTuple

from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.prior.base import ShapePrior
from nnunet_mlm.prior.inputs import PriorInput
from nnunet_mlm.quality.dice_estimation import QualityFeatures, compute_quality_features
from nnunet_mlm.quality.edges import EdgeRegion, compute_log_intensity, find_region_box
from nnunet_mlm.runtime.devices import to_device


class PredictionAssessment(NamedTuple):
    """A predicted label map with its quality features."""

    labels: Volume
    features: dict[int, QualityFeatures]
    """By label, for the prior's organs that the prediction contains."""
    losses: dict[int, tuple[float, float]]
    """By label: the negated Dice with the network's probabilities, and with the prior's reconstruction."""


def assess_labels(
    prior: ShapePrior, label_mapping: LabelMapping, labels: Volume, image: Volume
) -> PredictionAssessment:
    """Compute each organ's features from a CPU label map (1, X, Y, Z) and its `image` (C, X, Y, Z), with no network."""
    voxels, grid = labels.data[0].numpy(), labels.grid
    features = compute_quality_features(prior, voxels, grid, label_mapping)
    boxes, log_intensity = compute_label_boxes(voxels), compute_log_intensity(image.data)
    for label, organ_features in features.items():
        box, shape = find_region_box(voxels[boxes[label]] == label, boxes[label], grid)
        mask = to_device(voxels[box] == label, log_intensity.device)
        region = EdgeRegion.create(mask, log_intensity[:, *box], grid.crop(box), shape)
        organ_features["contrast"] = region.compute_weak_fraction()
    return PredictionAssessment(labels, features, {})


def assess_prediction(
    model: SegmentationModel,
    network: SegmentationNetwork,
    prior: ShapePrior,
    label_mapping: LabelMapping,
    image: Volume,
    unclipped: Volume,
) -> PredictionAssessment:
    """Predict one case with `network`, and add its uncertainty to the features of `assess_labels`.

    Args:
        image: The network's input, shape (C, X, Y, Z).
        unclipped: The same scan without intensity clipping, since a wrong window removes edges.
    """
    image, unclipped = image.to(model.device), unclipped.to(model.device)
    prediction = model.predict_probabilities(network, image, mirroring=True)
    assessment = assess_labels(prior, label_mapping, prediction.argmax_labels, unclipped)
    agreement = prior.compute_agreement(PriorInput(assessment.labels, label_mapping))
    soft_dice = prediction.compute_soft_dice()
    for label, features in assessment.features.items():
        features["uncertainty"] = 1 - soft_dice[label]
        assessment.losses[label] = (-soft_dice[label], -agreement[label])
    return assessment
