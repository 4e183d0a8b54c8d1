"""The sliding-window interface."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from nnunet_mlm.geometry.grid import Box
from nnunet_mlm.inference.network import SegmentationNetwork


class Slab(NamedTuple):
    """The logits (heads, X, Y, Z) of consecutive slices along `axis`, from index `start`."""

    axis: int
    start: int
    logits: Tensor

    @property
    def box(self) -> Box:
        """The slab's position in the image."""
        return (*[slice(None)] * self.axis, slice(self.start, self.start + self.logits.shape[self.axis + 1]))


class Predictor(Protocol):
    """nnU-Net's sliding window. With `mirroring`, the network mirrors as it would if it were exported."""

    @property
    def head_count(self) -> int:
        """The number of the network's output channels."""

    def count_tiles(self, shape: tuple[int, ...]) -> int:
        """Return the number of tiles with which `predict_low_overlap` covers an image of `shape`."""

    def predict_slabs(self, network: SegmentationNetwork, image: Tensor, *, mirroring: bool) -> Iterator[Slab]:
        """Yield the logits of `image` (C, X, Y, Z) as slabs, in ascending order."""

    def predict_low_overlap(
        self, network: SegmentationNetwork, image: Tensor, *, mirroring: bool
    ) -> Iterator[tuple[Box, Tensor]]:
        """Yield boxes that tile `image`, with their logits. On a large image it is faster, but can show seams."""
