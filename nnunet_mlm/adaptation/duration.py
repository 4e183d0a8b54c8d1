"""Estimates how long a run takes, from the time of one forward pass."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from nnunet_mlm.adaptation.model_selection import MAX_SCORED_CASES
from nnunet_mlm.adaptation.pseudo_labels import KEPT_VIEW_COUNT
from nnunet_mlm.adaptation.schedule import Schedule
from nnunet_mlm.data.cases import UnlabeledCase
from nnunet_mlm.inference.model import SegmentationModel

# In forward passes: a training sample with its augmentation and backward pass, and a case's prediction and report.
_PASSES_PER_SAMPLE, _FINAL_PASSES_PER_CASE = 4.5, 3


@torch.no_grad()
def estimate_run_seconds(model: SegmentationModel, schedule: Schedule, cases: Sequence[UnlabeledCase]) -> float:
    """Return a rough time for labeling, training, prediction and the report, in one process."""
    patch = torch.zeros((1, cases[0].image.data.shape[0], *model.patch.shape), device=model.device)
    for _ in range(2):  # The first pass selects kernels.
        start_time = time.monotonic()
        model.network.eval()(patch).sum().item()
    pass_seconds, config = time.monotonic() - start_time, schedule.config

    tile_count = np.mean([model.predictor.count_tiles(case.get_grid(model.axes).shape) for case in cases])
    view_count = (1 + len(config.first_views[:KEPT_VIEW_COUNT])) * model.source_fold_count
    view_count += (config.rounds - 1) * (1 + len(config.later_views))
    scan_pass_count = view_count * schedule.cases_per_round + _FINAL_PASSES_PER_CASE * len(cases)
    scan_pass_count += (2 + bool(model.mirror_axes)) * min(MAX_SCORED_CASES, len(cases))
    sample_count = schedule.step_count * config.batch_size
    return pass_seconds * (_PASSES_PER_SAMPLE * sample_count + scan_pass_count * float(tile_count))
