"""nnU-Net's tiles, weights and mirroring. Logits come slab by slab, since a large scan's would not fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, pairwise, product

import numpy as np
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from torch import Tensor

from nnunet_mlm.geometry.grid import Box
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.inference.predictor import Slab
from nnunet_mlm.runtime.devices import MAX_CHUNK_ELEMENTS, select_buffer_device, to_device

_STOCK_STEP = 0.5
_STOCK_GAUSSIAN_SCALE = 10
_MAX_FULL_OVERLAP_VOXELS = 32 * 128**3  # Summed over all tiles of a scan.


@dataclass(frozen=True)
class SlidingWindowPredictor:
    """A `Predictor` with nnU-Net's tile positions, Gaussian weights and test-time mirroring."""

    patch: tuple[int, ...]
    """For a 2D network, the first entry is the slice count."""
    head_count: int
    mirror_axes: tuple[int, ...]
    """Negative indices."""
    is_2d: bool

    def compute_tile_starts(self, shape: tuple[int, ...], *, low_overlap: bool) -> list[list[int]]:
        """Return the tiles' start indices by axis. `low_overlap` minimizes the overlap in a large scan."""
        padded = np.maximum(shape, self.patch)
        stock_starts, sparse_starts = (
            compute_steps_for_sliding_window(padded, self.patch, step) for step in (_STOCK_STEP, 1)
        )
        if self.is_2d:
            stock_starts[0] = sparse_starts[0]
        is_large = math.prod([*map(len, stock_starts), *self.patch]) > _MAX_FULL_OVERLAP_VOXELS
        return sparse_starts if low_overlap and is_large else stock_starts

    def count_tiles(self, shape: tuple[int, ...]) -> int:
        """See `Predictor.count_tiles`."""
        return math.prod(map(len, self.compute_tile_starts(shape, low_overlap=True)))

    @torch.no_grad()
    def predict_low_overlap(
        self, network: SegmentationNetwork, image: Tensor, *, mirroring: bool
    ) -> Iterator[tuple[Box, Tensor]]:
        """Yield disjoint boxes that cover `image` (C, X, Y, Z), each with its logits (heads, x, y, z).

        A small scan gets nnU-Net's tiles, and a large one minimally overlapping ones. Mirroring flips all axes at once.
        """
        shape = image.shape[1:]
        starts = self.compute_tile_starts(shape, low_overlap=True)
        flips, device = self._list_flips(network, mirroring)[-1:], next(network.eval().parameters()).device
        if starts == self.compute_tile_starts(shape, low_overlap=False):
            yield from ((slab.box, slab.logits) for slab in self._blend_tiles(network, image, flips))
            return
        # Tiles are not blended: each voxel takes the nearest tile's logits.
        image, (_, *unpadded_box) = pad_nd_image(image, self.patch, "constant", {"value": 0}, True)
        for spans in product(*map(_compute_tile_slices, starts, self.patch, unpadded_box)):
            tile, crop, box = zip(*spans, strict=True)
            yield box, self._predict_tile(network, to_device(image[:, *tile], device), flips)[:, *crop]

    def predict_slabs(self, network: SegmentationNetwork, image: Tensor, *, mirroring: bool) -> Iterator[Slab]:
        """Yield the blended float32 logits of `image` (C, X, Y, Z), in consecutive slabs along one axis."""
        return self._blend_tiles(network, image, self._list_flips(network, mirroring))

    @torch.no_grad()
    def _blend_tiles(self, network: SegmentationNetwork, image: Tensor, flips: list[tuple[int, ...]]) -> Iterator[Slab]:
        starts = self.compute_tile_starts(image.shape[1:], low_overlap=False)
        image, (_, *unpadded_box) = pad_nd_image(image, self.patch, "constant", {"value": 0}, True)
        # Sums are held for one layer of tiles, across the axis that has the most layers.
        axis = int(np.argmax(np.divide(image.shape[1:], self.patch)))
        size, tile_size, unpadded_slice = image.shape[axis + 1], self.patch[axis], unpadded_box[axis]
        plane_element_count = (self.head_count + 1) * image[0].numel() // size
        ends = [start + tile_size for start in starts[axis]]
        chunk_starts = range(0, size, max(1, MAX_CHUNK_ELEMENTS // plane_element_count))
        boundaries = sorted({*starts[axis], *ends, unpadded_slice.start, unpadded_slice.stop, *chunk_starts})
        device = next(network.eval().parameters()).device
        buffer_device = select_buffer_device(device, 2 * plane_element_count * tile_size)
        gaussian = self._compute_gaussian(buffer_device)
        sums: dict[tuple[int, int], Tensor] = {}

        for layer_start, next_layer_start in pairwise([*starts[axis], size]):
            for start, stop in pairwise(boundaries):
                is_in_layer = (
                    max(layer_start, unpadded_slice.start) <= start < min(layer_start + tile_size, unpadded_slice.stop)
                )
                if is_in_layer and (start, stop) not in sums:
                    shape = _replace_axis(image.shape[1:], axis, stop - start)
                    # Channels last, like the network's logits. The extra channel accumulates the weights.
                    sums[start, stop] = gaussian.new_zeros((*shape, self.head_count + 1)).movedim(-1, 0)
            for corner in product(*_replace_axis(starts, axis, [layer_start])):
                box = [slice(start, start + length) for start, length in zip(corner, self.patch, strict=True)]
                logits = self._predict_tile(network, to_device(image[:, *box], device), flips).to(buffer_device)
                for (start, stop), total in sums.items():
                    tile_slices = _replace_axis([slice(None)] * 3, axis, slice(start - layer_start, stop - layer_start))
                    accumulator = total[:, *_replace_axis(box, axis, slice(None))]
                    # As in nnU-Net, float32 logits are rounded only after weighting. Near a tile's corners the
                    # weights are subnormal in float16, and rounding twice would change the mean logit by up to 1.
                    dtype = torch.float32 if logits.dtype == torch.float32 else accumulator.dtype
                    accumulator[:-1].addcmul_(logits[:, *tile_slices].to(dtype), gaussian[tile_slices])
                    accumulator[-1] += gaussian[tile_slices]
            for start, stop in [span for span in sums if span[0] < next_layer_start]:
                total = sums.pop((start, stop))[:, *_replace_axis(unpadded_box, axis, slice(None))]
                mean = (total[:-1] / total[-1]).to(device, torch.float32).nan_to_num_()
                yield Slab(axis, start - unpadded_slice.start, mean)

    def _compute_gaussian(self, device: torch.device) -> Tensor:
        # In half precision, as in nnU-Net: far from a tile's center, its rounding and underflow decide the weights.
        shape = self.patch[1:] if self.is_2d else self.patch
        return compute_gaussian(shape, value_scaling_factor=_STOCK_GAUSSIAN_SCALE, device=device).expand(self.patch)

    def _list_flips(self, network: SegmentationNetwork, mirroring: bool) -> list[tuple[int, ...]]:
        allowed = self.mirror_axes if mirroring and network.mirrors else ()
        return [axes for count in range(len(allowed)) for axes in combinations(allowed, count + 1)]

    def _predict_tile(self, network: SegmentationNetwork, tile: Tensor, flips: list[tuple[int, ...]]) -> Tensor:
        logits = network(tile[None])[0]
        if not flips:
            return logits
        logits = logits.float()
        for axes in flips:
            logits += network(tile[None].flip(axes))[0].flip(axes)
        return logits.div_(len(flips) + 1)


def _compute_tile_slices(
    starts: list[int], tile_size: int, unpadded_slice: slice
) -> Iterator[tuple[slice, slice, slice]]:
    """Along one axis, yield each tile's slice of the padded scan, its crop, and that crop's slice of the scan."""
    boundaries = [
        unpadded_slice.start,
        *((start + tile_size + next_start) // 2 for start, next_start in pairwise(starts)),
        unpadded_slice.stop,
    ]
    for start, (low, high) in zip(starts, pairwise(boundaries), strict=True):
        output_slice = slice(low - unpadded_slice.start, high - unpadded_slice.start)
        yield slice(start, start + tile_size), slice(low - start, high - start), output_slice


def _replace_axis(values: tuple | list, axis: int, value: object) -> tuple:
    return (*values[:axis], value, *values[axis + 1 :])
