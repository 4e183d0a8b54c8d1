"""Labels whole cases with the teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.config.schema import AdaptationConfig, View
from nnunet_mlm.data.cases import UnlabeledCase
from nnunet_mlm.geometry.points import sample_organ_points
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.postprocessing.edge_snapping import snap_to_edges
from nnunet_mlm.postprocessing.pseudo_label_filter import PseudoLabelFilter
from nnunet_mlm.quality.shape_scorer import ShapeScorer
from nnunet_mlm.runtime import distributed
from nnunet_mlm.runtime.devices import to_device
from nnunet_mlm.transforms.views import apply_view

# Voxels along an axis, for a label map that only places patches and completes the prior's input.
MAX_CONTEXT_SIZE = 128
VIEW_TRIAL_CASE_COUNT, KEPT_VIEW_COUNT = 4, 3


class PseudoLabels(TypedDict):
    """One case's entry in a checkpoint."""

    labels: Tensor
    """A uint8 CPU tensor of shape (1, X, Y, Z), over the case's whole extent."""
    score: float
    false_positive_points: list[Tensor]
    """At most one set of points (N, 3) in millimeters, where the teacher predicts an organ that `labels` lacks."""
    teacher_score: float | None
    """The score of the teacher's own prediction, if model selection can reuse it."""


@dataclass(frozen=True)
class PseudoLabeler:
    model: SegmentationModel
    scorer: ShapeScorer
    label_filter: PseudoLabelFilter
    config: AdaptationConfig

    def label_cases(
        self, teacher: SegmentationNetwork, cases: Sequence[UnlabeledCase], *, is_first_round: bool
    ) -> list[PseudoLabels]:
        """Label `cases` across ranks. After the first few, only the views that had the most weight are predicted."""
        views = self.config.first_views if is_first_round else self.config.later_views

        def label_all(cases: Sequence[UnlabeledCase], views: Sequence[View]) -> list[tuple[PseudoLabels, np.ndarray]]:
            label = partial(self.label_case, teacher, views=views, is_first_round=is_first_round)
            return distributed.map_across_ranks(label, cases, "Labeling") if cases else []

        trial_count = VIEW_TRIAL_CASE_COUNT if len(views) > KEPT_VIEW_COUNT else len(cases)
        results = label_all(cases[:trial_count], views)
        if remaining := cases[trial_count:]:
            ranking = np.argsort(-np.sum([weights for _, weights in results], 0), kind="stable")
            results += label_all(remaining, [views[index] for index in ranking[:KEPT_VIEW_COUNT]])
        return [pseudo_labels for pseudo_labels, _ in results]

    def label_case(
        self, teacher: SegmentationNetwork, case: UnlabeledCase, views: Sequence[View], *, is_first_round: bool
    ) -> tuple[PseudoLabels, np.ndarray]:
        """Fuse the teacher's predictions under several views, snap them to edges, and filter them.

        If the pseudo-label loss takes the teacher's output directly, its plain prediction at a low resolution suffices.

        Returns:
            The pseudo-labels, and each view's fraction of the weight, summed over organs.
        """
        model, config = self.model, self.config
        image = case.load_image(model.axes)
        if config.pseudo_target == "teacher":
            labels = model.predict_labels(teacher, image).downsample(MAX_CONTEXT_SIZE)
            return {"labels": labels.data, "score": 1.0, "false_positive_points": [], "teacher_score": None}, np.zeros(
                len(views)
            )

        image = image.to(model.device)
        # After its first round, the teacher expects z-scores.
        intensity_ranges = [each if is_first_round else None for each in model.intensity_ranges]
        # A running mean, so that only one view's prediction is held at a time. The unchanged scan is the first view.
        fused = model.predict_probabilities(teacher, image)
        teacher_labels, teacher_scores = fused.argmax_labels, self.scorer.score_organs(fused)
        total_weights = compute_score_weights(teacher_scores, config.view_inverse_temperature)
        view_weights = np.zeros((len(views), len(total_weights)))
        for view, weights in zip(views, view_weights, strict=True):
            prediction = model.predict_probabilities(teacher, apply_view(view, image, intensity_ranges))
            weights[:] = compute_score_weights(self.scorer.score_organs(prediction), config.view_inverse_temperature)
            total_weights += weights
            fused.interpolate_towards(prediction, to_device((weights / total_weights).astype(np.float32), model.device))
            del prediction
        organs = self.scorer.prior.metadata.organs
        log_volumes = {label: organs[index].log_volume for index, label in self.scorer.label_mapping.items()}
        labels = self.label_filter.filter_labels(snap_to_edges(fused, image.data, config.edge_iterations, log_volumes))
        false_positives = ((teacher_labels.data > 0) & (labels.data == 0))[0].to(torch.uint8)
        # The first teacher is the ensemble of all folds, and a model that mirrors is scored with mirroring.
        is_reusable = not (is_first_round or config.mirroring)
        return {
            "labels": labels.data,
            "score": float(self.scorer.score_organs(fused).mean()),
            "false_positive_points": list(map(torch.from_numpy, sample_organ_points(false_positives, image.grid))),
            "teacher_score": float(teacher_scores.mean()) if is_reusable else None,
        }, (view_weights / total_weights).sum(1)


def compute_score_weights(scores: np.ndarray, inverse_temperature: float) -> np.ndarray:
    """Return the unnormalized softmax weights of `scores`, which lie from 0 to 1."""
    return np.exp(inverse_temperature * (scores - 1))
