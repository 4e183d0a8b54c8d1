"""In-painting on unseen masks, beside three baselines.

python -m benchmarks.inpainting DATA
"""

from collections import defaultdict

import numpy as np
import torch
from filelock import FileLock
from scipy.ndimage import distance_transform_edt

from benchmarks.tables import store_table
from benchmarks.tasks import create_parser, link_cases, train_prior_once
from nnunet_mlm.data.masks import MaskDataset
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.networks.masked_autoencoder import patchify, unpatchify
from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.runtime.devices import select_device
from nnunet_mlm.transforms.masking import expand_patch_mask

PANCREAS_DATASET = "nnUNet_raw/Dataset512_PancreasShapes"
DRAW_COUNT = 10
# The mean of so variable an organ is faint, so it gets the threshold that suits the unseen masks best.
MEAN_SHAPE_THRESHOLDS = np.arange(0.02, 0.55, 0.02)


def copy_nearest_visible_patch(cubes, patch_mask, patch_size, *, foreground_only):
    side, copies = cubes.shape[1] // patch_size, []
    for patches, is_masked in zip(patchify(cubes, patch_size), patch_mask, strict=True):
        is_unusable = is_masked | ~(patches > 0.5).any(-1) if foreground_only else is_masked
        nearest = distance_transform_edt(
            is_unusable.view(side, side, side), return_distances=False, return_indices=True
        )
        copies.append(patches[np.ravel_multi_index(nearest, (side,) * 3).ravel()])
    return unpatchify(torch.stack(copies), patch_size)


def compute_masked_dice(predictions, cubes, voxel_masks):
    cases = zip(predictions, cubes > 0.5, voxel_masks, strict=True)
    return float(
        np.mean([compute_dice(predicted[mask].numpy(), true[mask].numpy()) for predicted, true, mask in cases])
    )


def train_pancreas_prior(data_directory, output_directory):
    """Train the `paper` prior on three masks in four. Returns its file, those masks, and the others."""
    dataset = data_directory.resolve() / PANCREAS_DATASET
    masks, directory = MaskDataset.find(dataset).read(), output_directory / "inpainting"
    test_names = list(masks)[::4]
    training_names = [name for name in masks if name not in test_names]
    with FileLock(directory / "linking.lock"):
        training = link_cases(dataset, training_names, directory / dataset.name)
    path = train_prior_once(training, directory / "paper.safetensors", recipe="paper")
    return path, [masks[name] for name in training_names], [masks[name] for name in test_names]


def sample_cubes(prior, masks):
    return torch.cat([prior.sample_cube(*example) for example in prior.create_examples(masks)]).cpu()


@torch.no_grad()
def compute_inpainting_dice(prior, cubes, organ_index=0, draw_count=3):
    scores = []
    for seed in range(draw_count):
        output, patch_mask = prior.inpaint(
            cubes.to(prior.device), [organ_index] * len(cubes), np.random.default_rng(seed)
        )
        voxel_masks = expand_patch_mask(patch_mask.cpu(), prior.config.size.patch)
        scores.append(compute_masked_dice(output.cpu() > 0.5, cubes, voxel_masks))
    return float(np.mean(scores))


def main():
    args = create_parser(__doc__).parse_args()
    path, training_masks, test_masks = train_pancreas_prior(args.data, args.out)
    prior = load_prior(path).to(select_device())
    patch_size, cubes = prior.config.size.patch, sample_cubes(prior, test_masks)
    mean_shape, scores = sample_cubes(prior, training_masks).mean(0).expand_as(cubes), defaultdict(list)
    for seed in range(DRAW_COUNT):
        output, patch_mask = prior.inpaint(cubes.to(prior.device), [0] * len(cubes), np.random.default_rng(seed))
        patch_mask = patch_mask.cpu()
        predictors = {
            "the prior": [output.cpu() > 0.5],
            "filling every masked patch": [torch.ones_like(cubes, dtype=bool)],
            "copying the nearest visible patch": [
                copy_nearest_visible_patch(cubes, patch_mask, patch_size, foreground_only=flag) > 0.5
                for flag in (True, False)
            ],
            "the mean shape": [mean_shape > threshold for threshold in MEAN_SHAPE_THRESHOLDS],
        }
        voxel_masks = expand_patch_mask(patch_mask, patch_size)
        for name, variants in predictors.items():
            scores[name].append([compute_masked_dice(variant, cubes, voxel_masks) for variant in variants])
    best_variants = {name: max(np.transpose(draws), key=np.mean) for name, draws in scores.items()}
    rows = [[name, draws.mean(), draws.std(ddof=1)] for name, draws in best_variants.items()]
    store_table("inpainting", ["predictor", "Dice on masked patches", "standard deviation over draws"], rows)


if __name__ == "__main__":
    main()
