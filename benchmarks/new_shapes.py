"""Fine-tunes a pancreas prior on one mask of each other abdominal organ.

python -m benchmarks.new_shapes DATA
"""

import numpy as np
import torch

from benchmarks.inpainting import compute_inpainting_dice, sample_cubes, train_pancreas_prior
from benchmarks.partial_sources import copy_with_organs
from benchmarks.tables import store_table
from benchmarks.tasks import create_parser, list_cases, train_prior_once
from nnunet_mlm.data.masks import MaskDataset
from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.runtime.devices import select_device

TRAINING_CASE_COUNT = 2
"""Each in turn is the one mask. None of them is scored."""


def main():
    args = create_parser(__doc__).parse_args()
    path, _, pancreas_masks = train_pancreas_prior(args.data, args.out)
    pretrained, dataset = (
        load_prior(path).to(select_device()),
        args.data.resolve() / "nnUNet_raw/Dataset511_AbdomenShapes",
    )
    pancreas_cubes, masks, cases = (
        sample_cubes(pretrained, pancreas_masks),
        MaskDataset.find(dataset),
        list_cases(dataset),
    )
    test_masks = [mask for case, mask in masks.read().items() if case in cases[TRAINING_CASE_COUNT:]]
    pancreas_dice, rows = compute_inpainting_dice(pretrained, pancreas_cubes), []
    for index, organ in enumerate(masks.labels.organs):
        if organ in pretrained.metadata.names:
            continue
        organ_masks = [(mask, voxels) for mask in test_masks if (voxels := mask.get_organ(index)).any()]
        cubes = torch.cat(
            [
                pretrained.sample_cube(mask, index, pretrained.compute_cube(voxels, mask.grid, 0))
                for mask, voxels in organ_masks
            ]
        ).cpu()
        scores = []
        for case in cases[:TRAINING_CASE_COUNT]:
            single = copy_with_organs(dataset, [case], [organ], args.out / "new-shapes" / f"{organ}-{case}")
            tuned = load_prior(train_prior_once(single, single / "prior.safetensors", start_from=path)).to(
                select_device()
            )
            scores.append((compute_inpainting_dice(tuned, cubes, 1), compute_inpainting_dice(tuned, pancreas_cubes)))
        cells = (", ".join(f"{value:.3f}" for value in column) for column in np.transpose(scores))
        rows.append([organ, compute_inpainting_dice(pretrained, cubes), *cells])
    store_table("new-shapes", ["organ", "before", "after, by mask", f"pancreas after, from {pancreas_dice:.3f}"], rows)


if __name__ == "__main__":
    main()
