"""A run's length, and what happens at each of its steps."""

from dataclasses import dataclass

from nnunet_mlm.config.schema import AdaptationConfig
from nnunet_mlm.training.optimization import compute_lr_factor

MIN_STEP_COUNT, MAX_GPU_STEP_COUNT, GPU_STEPS_PER_CASE = 1200, 4000, 50


def resolve_step_count(
    config: AdaptationConfig, case_count: int, device_type: str, *, rank_count: int = 1, has_replay: bool = False
) -> int:
    """Return the recipe's `steps`, or if it leaves them open, a count that suits the data and the device."""
    if config.steps is not None:
        return config.steps
    gpu_step_count = min(GPU_STEPS_PER_CASE * case_count, MAX_GPU_STEP_COUNT) if device_type == "cuda" else 0
    # The target keeps its number of samples, in at most twice the steps.
    target_fraction = max(1 - config.replay_fraction * has_replay, 1 / 2)
    # With more ranks than samples the batch grows, and a step takes no less time.
    batch_growth = max(1, rank_count / config.batch_size)
    return round(max(MIN_STEP_COUNT, gpu_step_count) / target_fraction / batch_growth**0.5)


@dataclass(frozen=True)
class Schedule:
    """An optional distillation stage (eq. 3), then the mean-teacher stage (eq. 6). Rounds span both."""

    config: AdaptationConfig
    case_count: int
    step_count: int

    @property
    def distillation_step_count(self) -> int:
        return round(self.step_count * self.config.distillation_fraction)

    @property
    def cases_per_round(self) -> int:
        return min(self.config.scans_per_round or self.case_count, self.case_count)

    def is_stage_start(self, step: int) -> bool:
        return step in (0, self.distillation_step_count)

    def is_round_start(self, step: int) -> bool:
        """Whether the teacher labels the cases again before `step`."""
        rounds = self.config.rounds
        return self.is_stage_start(step) or step in (self.step_count * index // rounds for index in range(rounds))

    def is_first_round(self, step: int) -> bool:
        return step < self.step_count // self.config.rounds

    def is_ema_step(self, step: int) -> bool:
        """Whether the teacher is updated after `step`."""
        interval = self.config.ema_every or max(1, self.case_count // self.config.batch_size)
        return step >= self.distillation_step_count and (step + 1 - self.distillation_step_count) % interval == 0

    def get_loss_weights(self, step: int) -> dict[str, float]:
        """Return the nonzero weights, by the names of `LOSS_FUNCTIONS`."""
        if step < self.distillation_step_count:
            return {"distill": 1.0}
        weights = {"pseudo": self.config.pseudo_weight, "recon": self.config.recon_weight}
        return {name: weight for name, weight in weights.items() if weight}

    def get_learning_rate(self, step: int) -> float:
        factor = compute_lr_factor(step, self.step_count) if self.config.lr_schedule == "cosine" else 1
        return self.config.learning_rate * factor
