"""Searches for a source's orientation: a network predicts plausible anatomy only in its training orientation."""

from itertools import permutations, product
from pathlib import Path

import numpy as np
import torch

from nnunet_mlm.config.schema import View
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.orientation import get_array_axes, get_direction_matrix
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.nnunet.model_loading import load_model
from nnunet_mlm.nnunet.preprocessing import preprocess_case, select_normalization_schemes
from nnunet_mlm.nnunet.reorientation import READER_ORIENTATION, Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.nnunet.target_dataset import TargetDataset
from nnunet_mlm.quality.shape_scorer import ShapeScorer
from nnunet_mlm.runtime.progress import track_progress
from nnunet_mlm.transforms.views import apply_view

_ORIENTATIONS = ["".join(code) for axes in permutations(["RL", "AP", "SI"]) for code in product(*axes)]
_VIEWS = (View(high=0.95, gamma=0.5), View(bias_field_width=0.15, equalize=True))
# The number of best orientations that are scored on each successive case.
_CANDIDATE_COUNTS = (48, 12, 6, 4, 4, 4)
MIN_SCORE_MARGIN = 0.08


def rank_orientations(source: SourceModel, scorer: ShapeScorer, target: TargetDataset) -> dict[str, float]:
    """Return the mean score of each orientation that was scored on every sampled case, best first."""
    # Orientations that differ only along mirrored axes are the same to the network.
    distinct = {}
    for name in reversed(_ORIENTATIONS):
        reorientation = Reorientation.from_orientation(source, name)
        distinct[*reorientation.transpose, *reorientation.flip_axes] = name
    model = load_model(Reorientation(source, [0, 1, 2], []), scorer.prior.device)
    scores: dict[str, list[float]] = {name: [] for name in distinct.values()}
    cases = list(target.files.values())
    stride = max(1, len(cases) // len(_CANDIDATE_COUNTS))
    for candidate_count, files in zip(_CANDIDATE_COUNTS, cases[::stride], strict=False):
        scores = {name: scores[name] for name in sorted(scores, key=lambda name: -sum(scores[name]))[:candidate_count]}
        images = _create_views(source, model, files, target.is_ct)
        for name in track_progress(scores, "Trying orientations"):
            axes = get_array_axes(name, source.plans["transpose_forward"])
            scores[name].append(_score_orientation(model, scorer, images, axes))
    means = {name: float(np.mean(case_scores)) for name, case_scores in scores.items()}
    return dict(sorted(means.items(), key=lambda item: -item[1]))


def select_orientation(ranking: dict[str, float]) -> str | None:
    """Return the first orientation of `ranking`, or None if it leads by less than `MIN_SCORE_MARGIN`."""
    (name, best), (_, second), *_ = ranking.items()
    return name if best - second >= MIN_SCORE_MARGIN else None


def _create_views(source: SourceModel, model: SegmentationModel, files: list[Path], is_ct: list[bool]) -> list[Volume]:
    """Return a case's normalized image and its views. The spacing is isotropic, since the axis order is unknown."""
    spacing = float(np.median(model.patch.spacing))
    configuration = source.configuration | {
        "spacing": [spacing] * 3,
        "normalization_schemes": select_normalization_schemes(source.configuration["normalization_schemes"], is_ct),
    }
    plans = Reorientation(source, [0, 1, 2], []).create_plans() | {"configurations": {"trial": configuration}}
    data = torch.from_numpy(preprocess_case(files, plans, "trial")[0]).to(model.device)
    image = Volume(data, Grid.create_axis_aligned(data.shape[1:], spacing, get_array_axes(READER_ORIENTATION)))
    return [image, *(apply_view(view, image, model.intensity_ranges) for view in _VIEWS)]


def _score_orientation(model: SegmentationModel, scorer: ShapeScorer, images: list[Volume], axes: str) -> float:
    """Return the mean over organs of each organ's best score among the views `images`."""
    extent = images[0].grid.extent @ np.abs(get_direction_matrix(axes))
    grid = Grid.create_axis_aligned(np.maximum(extent // model.patch.spacing, 1), model.patch.spacing, axes)
    predictions = (
        model.predict_probabilities(model.network, Volume(image.sample(grid, model.device), grid), top_k=1)
        for image in images
    )
    return float(np.max([scorer.score_organs(prediction) for prediction in predictions], 0).mean())
