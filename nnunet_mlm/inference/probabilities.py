"""A whole scan's probabilities, in memory that does not grow with the number of labels."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.geometry.grid import Box, Grid
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.runtime.devices import MAX_CHUNK_ELEMENTS, to_float32

DEFAULT_TOP_K = 3
_MAX_LOGIT_GAP = 7  # A label further below the maximum logit in every voxel of a tile is no candidate.
_TYPICAL_CANDIDATE_COUNT = 16


@dataclass(frozen=True)
class TopKProbabilities:
    """Each voxel's most probable labels and their probabilities, both (top_k, X, Y, Z), in descending order."""

    labels: Tensor
    probabilities: Tensor
    label_count: int
    """Includes the background."""
    grid: Grid

    @classmethod
    def from_logits(
        cls, tiles: Iterable[tuple[Box, Tensor]], grid: Grid, top_k: int = DEFAULT_TOP_K
    ) -> "TopKProbabilities":
        """Build from `tiles`: boxes that cover `grid`, each with its logits (label_count, X, Y, Z)."""
        prediction = None
        for box, logits in tiles:
            if prediction is None:
                labels = logits.new_empty((top_k, *grid.shape), dtype=torch.uint8)
                prediction = cls(labels, torch.empty_like(labels, dtype=torch.half), len(logits), grid)
            # Softmax and top-k are slow over many labels, and few labels are probable in any one tile.
            candidate_labels = torch.arange(len(logits), device=logits.device)
            if len(logits) > _TYPICAL_CANDIDATE_COUNT:
                # Subsampling suffices: a voxel's top label is also a candidate in the neighboring voxels.
                sampled = logits[:, ::2, ::2, ::2].movedim(0, -1).float()
                gaps = (sampled - sampled.amax(-1, keepdim=True)).flatten(0, 2).amax(0)
                candidate_labels = candidate_labels[gaps > -_MAX_LOGIT_GAP]
                logits = logits[candidate_labels]
            prediction._store_top_k(box, candidate_labels, to_float32(logits).softmax(0))
        assert prediction is not None
        return prediction

    def _store_top_k(self, box: Box, candidate_labels: Tensor, probabilities: Tensor) -> None:
        # torch's `max` is many times slower than `amax`, which gives no index. So each float's last byte becomes its
        # label, inverted so that the first label wins a tie.
        inverted = (255 - candidate_labels).int().view(-1, 1, 1, 1)
        packed = probabilities.view(torch.int32).bitwise_and_(~255).bitwise_or_(inverted)
        for rank, (labels, rank_probabilities) in enumerate(zip(self.labels, self.probabilities, strict=True), 1):
            maximum = packed.amax(0)
            rank_probabilities[box], labels[box] = maximum.view(torch.float32), ~maximum.to(torch.uint8)
            if rank < len(self.labels):
                packed.masked_fill_(packed == maximum, 255)

    @property
    def argmax_labels(self) -> Volume:
        """The most probable label of each voxel, shape (1, X, Y, Z), on the CPU."""
        return Volume(self.labels[:1].to("cpu", copy=True), self.grid)

    def subsample(self, max_voxel_count: int) -> "TopKProbabilities":
        """Return a view of at most `max_voxel_count` voxels. The axis with the finest spacing is subsampled first."""
        strides = np.ones(3, int)
        while np.ceil(self.grid.shape / strides).prod() > max_voxel_count:
            strides[np.argmin(self.grid.spacing * strides)] += 1
        slices, grid = self.grid.subsample(strides)
        return TopKProbabilities(self.labels[:, *slices], self.probabilities[:, *slices], self.label_count, grid)

    def get_label_probability(self, label: int, box: Box) -> Tensor:
        """Return the probability (X, Y, Z) of `label` in `box`. It is 0 where the label is not among the top k."""
        return (self.probabilities[:, *box] * (self.labels[:, *box] == label)).sum(0).float()

    def compute_soft_dice(self) -> list[float]:
        """Return for each label the Dice between its probabilities and its argmax mask: 1 if they are certain."""
        sums = []
        for labels, probabilities in zip(self.labels, self.probabilities, strict=True):
            is_organ = labels > 0
            sums.append(labels[is_organ].bincount(probabilities[is_organ].double(), self.label_count))
        voxel_counts = self.labels[0].flatten().bincount(minlength=self.label_count)
        return (2 * sums[0] / (torch.stack(sums).sum(0) + voxel_counts).clamp(min=1)).tolist()

    def _to_dense(self, box: Box, candidate_labels: Tensor) -> Tensor:
        rows = candidate_labels.new_zeros(self.label_count).index_copy_(0, candidate_labels, candidate_labels.argsort())
        top_k_probabilities = self.probabilities[:, *box].float()
        dense = top_k_probabilities.new_zeros((len(candidate_labels), *top_k_probabilities.shape[1:]))
        return dense.scatter_add_(0, rows[self.labels[:, *box].long()], top_k_probabilities)

    def interpolate_towards(self, other: "TopKProbabilities", weights: Tensor) -> None:
        """Interpolate each organ's probability towards `other`, in place. The background gets the remainder.

        Args:
            other: Probabilities on the same grid.
            weights: The weight of `other` for each organ, shape (label_count - 1,).
        """
        depth = max(1, MAX_CHUNK_ELEMENTS // (_TYPICAL_CANDIDATE_COUNT * self.labels[0, 0].numel()))
        for start in range(0, self.grid.shape[0], depth):
            box = (slice(start, start + depth),)
            counts = torch.cat([self.labels[:, *box], other.labels[:, *box]]).flatten().bincount()
            counts[0] = 1
            candidate_labels = counts.nonzero()[:, 0]
            mean = self._to_dense(box, candidate_labels)
            mean[1:].lerp_(
                other._to_dense(box, candidate_labels)[1:], weights[candidate_labels[1:] - 1].view(-1, 1, 1, 1)
            )
            mean[0] = (1 - mean[1:].sum(0)).clamp(min=0)
            self._store_top_k(box, candidate_labels, mean)
