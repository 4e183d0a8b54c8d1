"""Top-k storage of probabilities."""

import torch

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.inference.probabilities import TopKProbabilities


def test_top_3_storage_keeps_the_weighted_mean_of_three_among_many_labels(monkeypatch):
    monkeypatch.setattr("nnunet_mlm.inference.probabilities.MAX_CHUNK_ELEMENTS", 50)
    logits = torch.full((2, 40, 5, 4, 3), -20.0)
    logits[:, [0, 7, 30]] = torch.randn(2, 3, 5, 4, 3, generator=torch.Generator().manual_seed(0))
    first, second = logits.softmax(1)
    grid = Grid.create_axis_aligned((5, 4, 3), 1)
    mean, other = (TopKProbabilities.from_logits([((), sample)], grid) for sample in logits)
    mean.interpolate_towards(other, torch.ones(39).index_fill(0, torch.tensor(6), 0.25))
    assert torch.allclose(mean.get_label_probability(7, ()), 0.75 * first[7] + 0.25 * second[7], atol=2e-3)
    assert torch.allclose(mean.get_label_probability(30, ()), second[30], atol=2e-3)


def test_subsampling_starts_with_the_finest_axis_and_keeps_world_coordinates():
    grid, logits = Grid.create_axis_aligned((8, 9, 10), (5, 1, 1), "LPS"), torch.zeros(2, 8, 9, 10)
    logits[1, 3, 4, 6] = 1
    subsampled = TopKProbabilities.from_logits([((), logits)], grid, top_k=1).subsample(200)
    assert subsampled.grid.shape == (8, 5, 5)
    (index,) = subsampled.labels[0].nonzero().numpy()
    assert subsampled.grid.to_millimeters(index).tolist() == grid.to_millimeters((3, 4, 6)).tolist()
