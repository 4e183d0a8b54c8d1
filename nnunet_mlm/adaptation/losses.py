"""The paper's eq. 3 to 6. Eq. 1 is the source's own loss, and eq. 2 is in `prior/mlm.py`."""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.nn.functional import interpolate, max_pool3d

from nnunet_mlm.adaptation.targets import StepOutputs
from nnunet_mlm.training.losses import compute_dice_ce_loss, merge_into_background

LossFunction = Callable[[StepOutputs], Tensor]
_EPSILON = 1e-6
_BLOCK_SIZE = 4  # In voxels. The background is distant beyond the blocks next to an organ's.


def compute_soft_dice_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Compute -2|p t| / (|p| + |t|) for each organ over the batch, and then the mean over organs.

    Args:
        predicted: Probabilities of shape (B, organs, X, Y, Z).
        target: The same shape. It gets no gradient.
    """
    axes = (0, 2, 3, 4)
    target = target.detach()
    return -(2 * (predicted * target).sum(axes) / (predicted.sum(axes) + target.sum(axes)).clamp(min=_EPSILON)).mean()


def compute_masked_dice_loss(outputs: StepOutputs, target: Tensor) -> Tensor:
    """Compute the soft Dice loss of the student's valid voxels against `target` (B, labels, X, Y, Z)."""
    valid_mask = outputs.batch.valid_mask[:, None]
    return compute_soft_dice_loss(outputs.probabilities[:, 1:] * valid_mask, target[:, 1:] * valid_mask)


def compute_reconstruction_loss(outputs: StepOutputs) -> Tensor:
    """Eq. 3 and eq. 4, which differ only in their stage: Dice against the prior's reconstruction."""
    return compute_masked_dice_loss(outputs, outputs.reconstruction)


def compute_pseudo_label_loss(outputs: StepOutputs) -> Tensor:
    """Eq. 5: Dice against the teacher's output, or Dice and cross-entropy against the batch's label maps."""
    if outputs.config.pseudo_target == "teacher":
        return compute_masked_dice_loss(outputs, outputs.teacher_probabilities)
    batch = outputs.batch

    def convert_logits(sample_index: int, logits: Tensor) -> Tensor:
        return merge_into_background(outputs.model.to_label_logits(logits), batch.cases[sample_index].unlabeled_organs)

    # It rises late, since the first pseudo-labels miss whole organs.
    distant_weight = 1 + (outputs.config.distant_background_weight - 1) * outputs.progress**2
    weights = compute_voxel_weights(batch.labels, distant_weight)
    return compute_dice_ce_loss(outputs.logits, batch.labels, batch.valid_mask, convert_logits, weights)


def compute_voxel_weights(labels: Tensor, distant_weight: float) -> Tensor:
    """Weigh the cross-entropy of `labels` (B, X, Y, Z): `distant_weight` away from all organs, and 1 near them.

    Pseudo-labels are reliable there, and a confident false positive gets almost no gradient from the Dice loss.
    """
    blocks = max_pool3d((labels[:, None] > 0).float(), _BLOCK_SIZE, ceil_mode=True)
    is_near = interpolate(max_pool3d(blocks, 3, 1, 1), labels.shape[1:])[:, 0]
    return distant_weight + (1 - distant_weight) * is_near


def compute_total_loss(losses: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Eq. 6, when the weights are lambda for `pseudo` and 1 for `recon`."""
    first, *others = (weights[name] * loss for name, loss in losses.items())
    return sum(others, first)


LOSS_FUNCTIONS: Mapping[str, LossFunction] = {
    "distill": compute_reconstruction_loss,
    "recon": compute_reconstruction_loss,
    "pseudo": compute_pseudo_label_loss,
}
