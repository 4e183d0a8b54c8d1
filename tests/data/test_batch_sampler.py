from dataclasses import replace

import numpy as np
import pytest
import torch

from nnunet_mlm.config.schema import AugmentationConfig
from nnunet_mlm.data.batch_sampler import BatchSampler, CaseSource
from nnunet_mlm.data.cases import LabeledCase
from nnunet_mlm.data.patch_sampler import PatchSampler
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume

NO_AUGMENTATION = AugmentationConfig(blur=0, noise_scale=0, scale_range=0, rotation_degrees=0, zero_padding=1)


def create_case(label):
    """Its image and its labels are `label` everywhere."""
    volume = Volume(torch.full((1, 4, 4, 4), label), Grid.create_axis_aligned((4, 4, 4), 1))
    return LabeledCase.from_volumes(volume, volume, [])


def sample_batch(sources, sample_count, device="cpu"):
    sampler = BatchSampler(PatchSampler(Grid.create_axis_aligned((6, 6, 6), 1), "RAS", ()), 5, torch.device(device))
    return sampler.sample_batch(sources, range(sample_count), np.random.default_rng(0))


def test_sources_and_cases_are_drawn_by_their_weights():
    sources = [
        CaseSource([create_case(1)], NO_AUGMENTATION, 0.25, is_evenly_spaced=True),
        CaseSource([], NO_AUGMENTATION, 0.9),
        CaseSource([create_case(2)], NO_AUGMENTATION, 0.5),
        CaseSource([create_case(3), create_case(4)], NO_AUGMENTATION, sampling_probabilities=np.array([0.8, 0.2])),
    ]
    labels = sample_batch(sources, 400).labels[:, 3, 3, 3]
    assert (labels == 1).nonzero().flatten().tolist() == list(range(3, 400, 4))
    assert (labels.bincount()[2:] / 300).tolist() == pytest.approx([0.5, 0.4, 0.1], abs=0.07)


def test_padding_and_ignored_voxels_are_not_valid(device):
    case = create_case(2)
    ignored = replace(case, labels=replace(case.labels, data=-torch.ones_like(case.labels.data)))
    batch = sample_batch([CaseSource([case], NO_AUGMENTATION)], 2, device)
    assert batch.valid_mask.sum((1, 2, 3)).tolist() == [64, 64]
    assert torch.allclose(batch.images[:, 0], 2.0 * batch.valid_mask)
    assert not sample_batch([CaseSource([ignored], NO_AUGMENTATION)], 1, device).valid_mask.any()
