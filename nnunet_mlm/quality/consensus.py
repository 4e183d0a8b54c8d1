"""Selects among several predictions of one scan without a prior, by their agreement with each other."""

from itertools import combinations

import numpy as np

from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.geometry.components import label_main_components
from nnunet_mlm.metrics.overlap import compute_dice_per_label


def select_consensus_labels(predictions: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """Take each organ from the prediction that agrees most with the others, and remove its islands.

    Args:
        predictions: uint8 label maps of one shape.

    Returns:
        The label map, and the sum over its organs of their mean Dice with the other predictions.
    """
    boxes = list(map(compute_label_boxes, predictions))
    agreement = np.zeros((len(predictions), 256))
    for first, second in combinations(range(len(predictions)), 2):
        dice = compute_dice_per_label(predictions[first], predictions[second])
        for label in boxes[first].keys() & boxes[second].keys():
            agreement[[first, second], label] += dice[label] / (len(predictions) - 1)
    labels, total = np.zeros_like(predictions[0]), 0.0
    for label in sorted(set().union(*boxes), key=lambda label: agreement[:, label].max()):
        best = max((index for index, each in enumerate(boxes) if label in each), key=lambda i: agreement[i, label])
        box = boxes[best][label]
        labels[box][label_main_components(predictions[best][box] == label) > 0] = label
        total += agreement[best, label]
    return labels, total
