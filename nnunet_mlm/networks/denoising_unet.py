"""A small U-Net over all organs, with attention at the bottleneck to relate distant ones."""

import torch
from torch import Tensor, nn

from nnunet_mlm.networks.channels_last import use_channels_last
from nnunet_mlm.networks.masked_autoencoder import TransformerBlock

SIZE_MULTIPLE = 8
# The weight of the skip connection from the input to the logits.
_COPY_LOGIT = 3.0
# An added organ has few training steps, so it starts as a more confident copy of its input.
_ADDED_ORGAN_COPY_LOGIT = 4.0
_POSITION_EMBEDDING_STD = 0.3


def _build_convolution_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm3d(out_channels), nn.ReLU(True)
    )


class DenoisingUNet(nn.Module):
    """Maps a corrupted label map to the logits of the correct one.

    Args:
        added: For each organ, whether it was added by fine-tuning.
        width: Channel count at full resolution.
        shape: The input's spatial shape, in multiples of `SIZE_MULTIPLE`.
    """

    copy: Tensor

    def __init__(self, added: list[bool], width: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        organ_count = len(added)
        copy_logits = _COPY_LOGIT + _ADDED_ORGAN_COPY_LOGIT * torch.tensor([False, *added])
        self.register_buffer("copy", copy_logits.view(-1, 1, 1, 1), persistent=False)
        # The channel counts at strides 2, 4 and 8.
        width_2, width_4, width_8 = 2 * width, 4 * width, 6 * width
        self.stem = nn.Conv3d(organ_count + 2, width, 3, 1, 1)
        self.down = nn.ModuleList(
            nn.Sequential(
                _build_convolution_block(in_channels, out_channels, 2),
                _build_convolution_block(out_channels, out_channels),
            )
            for in_channels, out_channels in ((width, width_2), (width_2, width_4), (width_4, width_8))
        )
        token_count = shape[0] * shape[1] * shape[2] // SIZE_MULTIPLE**3
        self.positions = nn.Parameter(_POSITION_EMBEDDING_STD * torch.randn(token_count, width_8))
        self.attention = nn.Sequential(TransformerBlock(width_8, 3), TransformerBlock(width_8, 3))
        widths = ((width_8, width_4), (width_4, width_2), (width_2, width))
        self.up = nn.ModuleList(
            nn.ConvTranspose3d(in_channels, out_channels, 2, 2) for in_channels, out_channels in widths
        )
        self.merge = nn.ModuleList(
            [_build_convolution_block(width_4, width_4), _build_convolution_block(width_2, width_2), nn.ReLU(True)]
        )
        self.head = nn.Conv3d(width, organ_count + 1, 1)
        use_channels_last(self)

    def load_pretrained_weights(self, pretrained: "DenoisingUNet", positions: Tensor) -> None:
        """Copy the weights of a network with fewer organs. Added organs start from its background weights.

        Args:
            pretrained: Its organs are the first of this network's.
            positions: Its position embedding, resampled to this network's shape (tokens, channels).
        """
        head_count = pretrained.head.out_channels
        added_count = self.head.out_channels - head_count
        rows = [*range(head_count), *[0] * added_count]
        bias = pretrained.head.weight.new_tensor([0] * head_count + [_ADDED_ORGAN_COPY_LOGIT] * added_count)
        overrides = {
            "stem.weight": pretrained.stem.weight[:, [*rows, head_count]],
            "head.weight": pretrained.head.weight[rows],
            "head.bias": pretrained.state_dict()["head.bias"][rows] - bias,
            "positions": positions,
        }
        self.load_state_dict(pretrained.state_dict() | overrides)

    def forward(self, labels: Tensor) -> Tensor:
        """Map one-hot `labels` (B, organs + 2, X, Y, Z) to logits (B, organs + 1, X, Y, Z).

        The first input channel is the background, and the last marks unknown voxels.
        """
        features, skips = self.stem(labels).relu(), []
        for stage in self.down:
            skips.append(features)
            features = stage(features)
        tokens = self.attention(features.flatten(2).transpose(1, 2) + self.positions)
        features = tokens.transpose(1, 2).unflatten(2, features.shape[2:])
        for up, merge in zip(self.up, self.merge, strict=True):
            features = merge(up(features) + skips.pop())
        # Starting from a copy of the input, the network only has to learn what to change.
        return self.head(features) + self.copy * labels[:, :-1]
