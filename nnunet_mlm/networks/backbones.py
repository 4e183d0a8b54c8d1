"""The paper's two segmentation networks (sections 4.2 and 4.3.1)."""

from itertools import pairwise

from torch import Tensor, nn

from nnunet_mlm.errors import InputError

_WIDTHS = (8, 16, 32, 64, 128, 256)
_SIZE_MULTIPLE = 32


def _build_block(resample: type[nn.Conv3d | nn.ConvTranspose3d], in_channels: int, out_channels: int) -> nn.Module:
    layers: list[nn.Module] = [resample(in_channels, in_channels, 2, 2)]
    for width in (in_channels, out_channels, out_channels):
        # The paper says batch normalization, but trains on batches of one.
        layers += [
            nn.Conv3d(width, out_channels, 3, padding=1),
            nn.InstanceNorm3d(out_channels, affine=True),
            nn.ReLU(True),
        ]
    return nn.Sequential(*layers)


class PaperUNet(nn.Module):
    """The paper's U-Net: five downsampling stages with additive skip connections."""

    def __init__(self, channels: int, head_count: int) -> None:
        super().__init__()
        self.stem = nn.Conv3d(channels, _WIDTHS[0], 3, padding=1)
        self.down = nn.ModuleList(_build_block(nn.Conv3d, *widths) for widths in pairwise(_WIDTHS))
        self.up = nn.ModuleList(_build_block(nn.ConvTranspose3d, *widths) for widths in pairwise(_WIDTHS[::-1]))
        self.head = nn.Conv3d(_WIDTHS[0], head_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` (B, C, X, Y, Z) to logits (B, head_count, X, Y, Z). X, Y and Z are multiples of 32."""
        features, skips = self.stem(images), []
        for block in self.down:
            skips.append(features)
            features = block(features)
        for block in self.up:
            features = block(features) + skips.pop()
        return self.head(features)


def build_swin_unetr(channels: int, head_count: int) -> nn.Module:
    """Build MONAI's SwinUNETR with `channels` inputs and `head_count` outputs."""
    try:
        from monai.networks.nets import SwinUNETR
    except ImportError:
        raise InputError("SwinUNETR comes from MONAI. In a clone of nnunet-mlm, run: pip install '.[swin]'") from None
    return SwinUNETR(channels, head_count)


class PaddedNetwork(nn.Module):
    """Pads the input: both backbones downsample five times, and instance normalization needs more than one voxel."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` (B, C, X, Y, Z) of any size to logits (B, heads, X, Y, Z)."""
        x, y, z = images.shape[2:]
        padding = [-size % _SIZE_MULTIPLE for size in (x, y, z)]
        padding[2] += _SIZE_MULTIPLE * (max(x, y, z) <= _SIZE_MULTIPLE)
        return self.network(nn.functional.pad(images, (0, padding[2], 0, padding[1], 0, padding[0])))[..., :x, :y, :z]
