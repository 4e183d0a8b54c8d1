"""The segmentation model under adaptation, and its fold ensemble."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.inference.predictor import Predictor
from nnunet_mlm.inference.probabilities import DEFAULT_TOP_K, TopKProbabilities
from nnunet_mlm.runtime.devices import to_float32
from nnunet_mlm.training.losses import MASKED_LOGIT


class FoldEnsemble(nn.Module):
    """Averages logits, as nnU-Net does over folds. In training, each batch goes to one random member."""

    def __init__(self, members: list[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` (B, C, X, Y, Z) to the members' mean logits (B, heads, X, Y, Z)."""
        if self.training and torch.is_grad_enabled():
            return self.members[int(torch.randint(len(self.members), ()))](images)
        first, *others = self.members
        return sum((member(images) for member in others), first(images).float()) / len(self.members)


@dataclass(frozen=True)
class SegmentationModel:
    """A network with the source model's labels, patch geometry and sliding-window predictor."""

    network: SegmentationNetwork
    organs: dict[str, int]
    axes: str
    patch: Grid
    mirror_axes: tuple[int, ...]
    intensity_ranges: list[tuple[float, float] | None]
    """For each CT channel, the range of the normalized values that the network was trained on."""
    predictor: Predictor
    load_source: Callable[[], SegmentationNetwork]
    """All of the source's folds together, as they were trained."""
    region_labels: list[int] | None
    """If the network has a sigmoid head for each region: the label that each head writes."""
    source_fold_count: int

    @property
    def device(self) -> torch.device:
        """The device of the network's parameters."""
        return next(self.network.parameters()).device

    @property
    def label_count(self) -> int:
        """The number of label values from 0 to the largest."""
        return max(self.organs.values()) + 1

    def to_label_logits(self, logits: Tensor) -> Tensor:
        """Convert `logits` (..., heads, X, Y, Z) to float32 logits for a softmax over the background and the labels."""
        logits = to_float32(logits)
        if self.region_labels is None:
            return logits
        # A voxel gets a head's label if that head is active and no later head is.
        log_inactive = logsigmoid(-logits)
        log_suffix_inactive = log_inactive.flip(-4).cumsum(-4).flip(-4)
        label_logits = logsigmoid(logits) + log_suffix_inactive - log_inactive
        # Several heads can write one label, and a label value can be unused.
        channels = [torch.full_like(logits.select(-4, 0), MASKED_LOGIT)] * self.label_count
        channels[0] = log_suffix_inactive.select(-4, 0)
        for label, head_logits in zip(self.region_labels, label_logits.unbind(-4), strict=True):
            channels[label] = torch.logaddexp(channels[label], head_logits)
        return torch.stack(channels, -4)

    def predict_probabilities(
        self, network: SegmentationNetwork, image: Volume, *, mirroring: bool = False, top_k: int = DEFAULT_TOP_K
    ) -> TopKProbabilities:
        """Predict the `top_k` most probable labels of each voxel of `image` (C, X, Y, Z), with low window overlap."""
        tiles = self.predictor.predict_low_overlap(network, image.data, mirroring=mirroring)
        if self.region_labels is not None:
            tiles = ((box, self.to_label_logits(logits)) for box, logits in tiles)
        return TopKProbabilities.from_logits(tiles, image.grid, top_k)

    def predict_labels(self, network: SegmentationNetwork, image: Volume, *, mirroring: bool = False) -> Volume:
        """Predict a CPU label map (1, X, Y, Z) for `image` (C, X, Y, Z)."""
        return self.predict_probabilities(network, image, mirroring=mirroring, top_k=1).argmax_labels
