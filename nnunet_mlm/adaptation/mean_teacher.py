"""The adaptation loop: a student, its EMA teacher, and the prior. Every recipe is a configuration of it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from nnunet_mlm.adaptation.losses import LOSS_FUNCTIONS, LossFunction, compute_total_loss
from nnunet_mlm.adaptation.model_selection import ModelSelector, score_network
from nnunet_mlm.adaptation.pseudo_labels import PseudoLabeler, PseudoLabels, compute_score_weights
from nnunet_mlm.adaptation.schedule import Schedule
from nnunet_mlm.adaptation.targets import StepOutputs
from nnunet_mlm.data.batch_sampler import BatchSampler, CaseSource
from nnunet_mlm.data.cases import LabeledCase, LabeledData, UnlabeledCase
from nnunet_mlm.data.patch_sampler import PatchSampler
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.postprocessing.pseudo_label_filter import PseudoLabelFilter
from nnunet_mlm.prior.base import ShapePrior
from nnunet_mlm.quality.shape_scorer import ShapeScorer
from nnunet_mlm.runtime import distributed
from nnunet_mlm.runtime.seeding import create_step_rng
from nnunet_mlm.training.ema import create_frozen_copy, update_ema
from nnunet_mlm.training.optimization import LR_SCALE_KEY, Optimizer

# The new-organ cases' fraction of the samples: in the first round, when no pseudo-label has that organ, and later.
FIRST_NEW_ORGAN_FRACTION, LATER_NEW_ORGAN_FRACTION = 0.5, 0.2
# The labeled target cases' fraction of the samples.
TARGET_LABEL_FRACTION = 0.4
# A new organ's output starts as the background's, and would otherwise take thousands of steps to differ from it.
NEW_HEAD_LR_SCALE = 40

_logger = logging.getLogger(__name__)


class MeanTeacherAdaptation:
    """Trains `model.network` in place. It implements `TrainingMethod`."""

    def __init__(
        self,
        model: SegmentationModel,
        prior: ShapePrior,
        label_mapping: LabelMapping,
        cases: list[UnlabeledCase],
        schedule: Schedule,
        *,
        seed: int,
        labeled_data: LabeledData | None = None,
        loss_functions: Mapping[str, LossFunction] = LOSS_FUNCTIONS,
        log: Callable[[str], None] = _logger.info,
    ) -> None:
        """
        Args:
            label_mapping: From the prior's organs to the model's labels.
            loss_functions: By the names of `Schedule.get_loss_weights`.
        """
        self.model, self.prior, self.label_mapping, self.cases = model, prior, label_mapping, cases
        self.schedule, self.seed, self.loss_functions, self.log = schedule, seed, loss_functions, log
        self.config = config = schedule.config
        self.labeled_data = labeled_data or LabeledData()

        self.network = self.student = model.network
        self.teacher = create_frozen_copy(self.student)
        self.ddp_student = distributed.wrap_ddp(self.student)
        self.optimizer = self._create_optimizer()

        patch_sampler = PatchSampler(model.patch, model.axes, model.mirror_axes if config.mirroring else ())
        self.batch_sampler = BatchSampler(patch_sampler, model.label_count, model.device)
        self.scorer = ShapeScorer(prior, label_mapping, config.score_terms)
        self.labeler = PseudoLabeler(model, self.scorer, PseudoLabelFilter(prior, label_mapping, config), config)
        # The prior's score cannot see what true labels teach.
        has_new_labels = bool(self.labeled_data.new_labels or self.labeled_data.target_cases)
        self.selector = ModelSelector(config.selection_margin, can_keep_source=not has_new_labels)
        self.conclusion, self.is_source_kept = "", False
        self.set_pseudo_labels({})

    @property
    def step_count(self) -> int:
        return self.schedule.step_count

    def _create_optimizer(self) -> Optimizer:
        parameters = dict(self.student.network.named_parameters())
        heads = [
            {"params": [parameters.pop(name)], LR_SCALE_KEY: NEW_HEAD_LR_SCALE}
            for name in self.labeled_data.head_parameter_names
        ]
        groups: list[Any] = [{"params": list(parameters.values())}, *heads]
        return Optimizer(groups, self.model.device, weight_decay=self.config.weight_decay)

    def run_step(self, step: int) -> dict[str, torch.Tensor]:
        """Run one optimizer step, and return the total loss and each of its terms."""
        if self.schedule.is_round_start(step):
            self._start_round(step)
        rng = create_step_rng(self.seed, step, distributed.get_rank())
        sample_indices = distributed.get_sample_indices(step, self.config.batch_size)
        batch = self.batch_sampler.sample_batch(self._list_case_sources(step), sample_indices, rng)

        logits = self.ddp_student.train()(batch.images)
        outputs = StepOutputs(
            batch,
            logits,
            self.model,
            self.teacher,
            self.prior,
            self.label_mapping,
            self.config,
            rng,
            step / self.step_count,
        )
        weights = self.schedule.get_loss_weights(step)
        losses = {name: self.loss_functions[name](outputs) for name in weights}
        total_loss = compute_total_loss(losses, weights)

        self.optimizer.run_step(total_loss, self.schedule.get_learning_rate(step))
        distributed.average_batch_norm_statistics(self.student)
        if self.schedule.is_ema_step(step):
            update_ema(self.teacher, self.student, self.config.ema_decay)
        return {name: loss.detach() for name, loss in {"loss": total_loss, **losses}.items()}

    def _list_case_sources(self, step: int) -> list[CaseSource]:
        data, augmentation = self.labeled_data, self.config.source_augmentation
        fraction = FIRST_NEW_ORGAN_FRACTION if self.schedule.is_first_round(step) else LATER_NEW_ORGAN_FRACTION
        return [
            CaseSource(data.replay_cases, augmentation, self.config.replay_fraction, is_evenly_spaced=True),
            CaseSource(data.new_organ_cases, augmentation, fraction),
            CaseSource(
                list(data.target_cases.values()),
                self.config.target_augmentation,
                TARGET_LABEL_FRACTION if self.target_source.cases else 1,
            ),
            self.target_source,
        ]

    def _start_round(self, step: int) -> None:
        if self.schedule.is_stage_start(step):
            self.teacher.load_state_dict(self.student.state_dict())
            self.optimizer.adamw.state.clear()
        if not (self.labeled_data.replay_cases and self.config.replay_fraction == 1):
            self._update_pseudo_labels(step)
        if self.config.result == "selected":
            self._add_candidate(step, {index: each["teacher_score"] for index, each in self.pseudo_labels.items()})
        if not self.config.mirroring:
            # Mirroring hides on which side of an organ a similar structure lies.
            self.student.mirrors.fill_(False)
            self.teacher.mirrors.fill_(False)

    def _update_pseudo_labels(self, step: int) -> None:
        permutation = create_step_rng(self.seed, step).permutation(len(self.cases))
        unlabeled = [
            index for index in permutation.tolist() if self.cases[index].name not in self.labeled_data.target_cases
        ]
        indices = unlabeled[: self.schedule.cases_per_round]
        uses_all_folds = step == 0 and self.config.pseudo_target == "pseudo_labels"
        teacher = self.model.load_source() if uses_all_folds else self.teacher
        self.set_pseudo_labels({})  # Frees the previous round's memory first.
        entries = self.labeler.label_cases(teacher, [self.cases[index] for index in indices], is_first_round=step == 0)
        self.set_pseudo_labels(dict(sorted(zip(indices, entries, strict=True))))

    def set_pseudo_labels(self, pseudo_labels: dict[int, PseudoLabels]) -> None:
        """Replace the target cases that batches are drawn from. Keys are indices into `cases`."""
        labeled_cases = []
        for index, entry in pseudo_labels.items():
            case, labels = self.cases[index], entry["labels"]
            grid = case.get_grid(self.model.axes).resize(labels.shape[1:])
            # A new organ that the teacher has not found can still be in the scan.
            unlabeled_organs = [label for label in self.labeled_data.new_labels if label not in labels]
            labeled_cases.append(LabeledCase.from_volumes(case.image, Volume(labels, grid), unlabeled_organs))
            # The patch sampler picks a point set uniformly, so repeating a set multiplies its sampling probability.
            repeat_count = self.config.false_positive_repeat_count * max(1, len(labeled_cases[-1].point_sets))
            point_sets = [points.numpy() for points in entry["false_positive_points"]]
            labeled_cases[-1].false_positive_sets.extend(point_sets * repeat_count)
        scores = np.array([entry["score"] for entry in pseudo_labels.values()])
        weights = compute_score_weights(scores, self.config.scan_inverse_temperature)
        self.pseudo_labels = pseudo_labels
        self.target_source = CaseSource(
            labeled_cases, self.config.target_augmentation, sampling_probabilities=weights / weights.sum()
        )

    def _add_candidate(self, step: int, cached_scores: Mapping[int, float | None]) -> None:
        score = score_network(self.model, self.teacher, self.scorer, self.cases, cached_scores)
        self.selector.add_candidate(step, score, self.teacher)
        self.log(f"At step {step} the prior scores the model {score:.3f}.")

    def finish(self) -> None:
        """Load the result into `network`, and set `conclusion` and `is_source_kept`."""
        is_renormalized = self.cases[0].source_normalized is not None
        if self.step_count == 0 and not is_renormalized:
            self.conclusion, self.is_source_kept = "Kept the source model: there were no steps.", True
        elif self.config.result == "selected":
            self._add_candidate(self.step_count, {})
            is_first_candidate_source = not is_renormalized and self.model.source_fold_count == 1
            source_score = self.selector.scores[0] if is_first_candidate_source else self._score_source()
            step, self.conclusion = self.selector.select_step(source_score)
            self.is_source_kept = step is None
            self.student.load_state_dict(self.selector.weights[step or 0])
        else:
            self.conclusion = f"Kept the last weights of the {self.config.result}, as the recipe specifies."
            if self.config.result == "teacher":
                self.student.load_state_dict(self.teacher.state_dict())

    def _score_source(self) -> float:
        """Score the source with its own normalization, folds and mirroring."""
        cases = [case.source_normalized or case for case in self.cases]
        return score_network(self.model, self.model.load_source(), self.scorer, cases, {})

    def _get_stateful_parts(self) -> dict[str, Any]:
        return {
            "student": self.student,
            "teacher": self.teacher,
            "optimizer": self.optimizer,
            "model_selection": self.selector,
        }

    def state_dict(self) -> dict[str, Any]:
        parts = {key: part.state_dict() for key, part in self._get_stateful_parts().items()}
        return parts | {"pseudo_labels": self.pseudo_labels}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, part in self._get_stateful_parts().items():
            part.load_state_dict(state[key])
        self.set_pseudo_labels(state["pseudo_labels"])
