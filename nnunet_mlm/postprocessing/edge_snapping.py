"""Moves the boundaries of a prediction to the image's edges."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.inference.probabilities import TopKProbabilities
from nnunet_mlm.prior.metadata import RobustStatistics
from nnunet_mlm.quality.edges import EdgeRegion, compute_log_intensity, find_region_box
from nnunet_mlm.transforms.masking import FOREGROUND_THRESHOLD

_MIN_CONTESTED_PROBABILITY = 0.2  # An organ can take another's voxel only where it has this probability.


def snap_to_edges(
    prediction: TopKProbabilities, image: Tensor, iterations: int, log_volumes: Mapping[int, RobustStatistics]
) -> Volume:
    """Apply `EdgeRegion.snap` to each organ. Where two then claim a voxel, the more probable one takes it.

    Args:
        image: Shape (C, X, Y, Z), on the grid and device of `prediction`.
        iterations: The number of diffusion steps. With 0, the argmax labels are returned.
        log_volumes: The prior's statistics, by label.

    Returns:
        A CPU label map of shape (1, X, Y, Z).
    """
    argmax_labels = prediction.argmax_labels
    if not iterations:
        return argmax_labels
    label_map, log_intensity = argmax_labels.data[0].numpy(), compute_log_intensity(image)
    labels, max_probability = prediction.labels[0].clone(), prediction.probabilities[0].clone()
    additions = []
    for label, label_box in compute_label_boxes(label_map).items():
        box, shape = find_region_box(label_map[label_box] == label, label_box, prediction.grid)
        probability = prediction.get_label_probability(label, box)
        region = EdgeRegion.create(probability, log_intensity[:, *box], prediction.grid.crop(box), shape)
        is_available = (prediction.labels[0][box] == 0) | (probability > _MIN_CONTESTED_PROBABILITY)
        snapped = region.snap(iterations, log_volumes.get(label), is_available)
        if not region.is_improvement(snapped):
            continue
        # Only the change is upsampled, so a boundary that stays keeps its detail.
        change = interpolate((snapped.float() - region.mask.float())[None, None], probability.shape, mode="trilinear")
        labels[box].masked_fill_((change[0, 0] < -FOREGROUND_THRESHOLD) & (labels[box] == label), 0)
        is_added = change[0, 0] > FOREGROUND_THRESHOLD
        corner = torch.tensor([span.start for span in box], device=labels.device)
        additions.append((label, tuple((is_added.nonzero() + corner).T), probability[is_added].half()))
    max_probability.masked_fill_(labels == 0, -1)
    for label, voxels, probability in additions:
        labels[voxels] = torch.where(probability > max_probability[voxels], label, labels[voxels])
        max_probability[voxels] = torch.maximum(probability, max_probability[voxels])
    return Volume(labels[None].cpu(), prediction.grid)
