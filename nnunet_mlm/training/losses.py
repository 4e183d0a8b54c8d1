"""The supervised segmentation loss."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nnunet_mlm.runtime.devices import MAX_CHUNK_ELEMENTS, one_hot, to_device, to_float32

MASKED_LOGIT = -1e4
_DICE_EPSILON = 1e-5


def merge_into_background(logits: Tensor, labels: list[int]) -> Tensor:
    """Merge the channels `labels` of `logits` (C, X, Y, Z) into the background, for masks that do not annotate them.

    A loss on the result is independent of where those labels are predicted.
    """
    if not labels:
        return logits
    indices = to_device(torch.tensor(labels), logits.device)
    background = torch.cat([logits[:1], logits[indices]]).logsumexp(0, keepdim=True)
    return torch.cat([background, logits.index_fill(0, indices, MASKED_LOGIT)[1:]])


def compute_dice_ce_loss(
    logits: Tensor,
    labels: Tensor,
    valid_mask: Tensor,
    convert: Callable[[int, Tensor], Tensor] = lambda _, logits: logits,
    weights: Tensor | None = None,
) -> Tensor:
    """Compute nnU-Net's loss: cross-entropy minus the mean foreground batch Dice.

    Args:
        logits: Shape (B, heads, X, Y, Z).
        labels: Shape (B, X, Y, Z).
        valid_mask: Shape (B, X, Y, Z), True for the voxels that count.
        convert: Maps a sample's index and a chunk of its logits (heads, X, Y, Z) to one logit per label.
        weights: Shape (B, X, Y, Z), a factor on each voxel's cross-entropy.
    """
    weights = valid_mask if weights is None else weights

    def compute_sums(sample: int, logits: Tensor, labels: Tensor, valid_mask: Tensor, weights: Tensor) -> Tensor:
        log_probabilities = convert(sample, to_float32(logits)).log_softmax(0).flatten(1)
        target = one_hot(labels.masked_fill(~valid_mask, -1)[None], len(log_probabilities))[0].flatten(1)
        predicted = log_probabilities.exp()
        intersection = (predicted * target).sum(1)
        cross_entropy_sum = (-log_probabilities * target) @ weights.flatten().float()
        return torch.stack([intersection, cross_entropy_sum, predicted @ valid_mask.flatten().float(), target.sum(1)])

    # With many labels, the loss's own tensors would need more memory than the network's, so they are recomputed.
    chunk_count = -(-logits[0].numel() // MAX_CHUNK_ELEMENTS)
    compute_chunk_sums = partial(checkpoint, compute_sums, use_reentrant=False) if chunk_count > 1 else compute_sums
    chunk_sums = [
        compute_chunk_sums(sample, *chunk)
        for sample, tensors in enumerate(zip(logits, labels, valid_mask, weights, strict=True))
        for chunk in zip(*(tensor.chunk(chunk_count, -3) for tensor in tensors), strict=True)
    ]
    intersection, cross_entropy_sum, predicted, target_sum = torch.stack(chunk_sums).sum(0)
    cross_entropy = cross_entropy_sum.sum() / target_sum.sum().clamp(min=1)
    dice = 2 * intersection / (predicted + target_sum + _DICE_EPSILON)
    return cross_entropy - dice[1:].mean()
