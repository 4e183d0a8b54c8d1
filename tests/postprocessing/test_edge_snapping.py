import math

import pytest
import torch

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.inference.probabilities import TopKProbabilities
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.postprocessing.edge_snapping import snap_to_edges
from nnunet_mlm.prior.metadata import RobustStatistics


def test_a_boundary_moves_to_a_strong_edge_and_stays_where_there_is_none(device):
    organ = torch.zeros(24, 24, 24, device=device)
    organ[6:18, 6:18, 6:18] = 1
    noise = torch.randn(organ.shape, generator=torch.Generator().manual_seed(0)).to(device)
    shifted, grid = organ.roll(2, 0), Grid.create_axis_aligned(organ.shape, 1)
    prediction = TopKProbabilities.from_logits([((), torch.stack([1 - shifted, shifted]).log())], grid)
    snapped = snap_to_edges(prediction, (10 + 30 * organ + noise)[None], 60, {}).data[0]
    assert compute_dice(snapped.numpy() == 1, organ.cpu().numpy() == 1) > 0.92  # From 0.83.
    assert torch.equal(snap_to_edges(prediction, (10 + noise)[None], 60, {}).data, prediction.argmax_labels.data)


@pytest.mark.parametrize("scale", [1, 4])
@pytest.mark.parametrize("end", [17, 23])
def test_an_organ_grows_or_shrinks_to_its_edges_at_any_resolution(device, end, scale):
    organ, predicted = torch.zeros(2, *[30 * scale] * 3, device=device)
    organ[tuple([slice(6 * scale, 20 * scale)] * 3)] = 1
    predicted[6 * scale : end * scale, 6 * scale : end * scale, 6 * scale : 20 * scale] = 1
    noise = torch.randn(organ.shape, generator=torch.Generator().manual_seed(0)).to(device)
    grid = Grid.create_axis_aligned(organ.shape, 1 / scale)
    prediction = TopKProbabilities.from_logits([((), torch.stack([1 - predicted, predicted]).log())], grid)
    log_volume = RobustStatistics(median=math.log(14**3), deviation=0.3)
    snapped = snap_to_edges(prediction, (10 + 30 * organ + noise)[None], 150, {1: log_volume}).data[0]
    assert compute_dice(snapped.numpy() == 1, organ.cpu().numpy() == 1) > 0.94  # From 0.76 and 0.81.
