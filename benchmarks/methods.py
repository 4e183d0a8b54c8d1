"""The compared methods. Each is a recipe for the one adaptation loop."""

from dataclasses import dataclass, field

from nnunet_mlm.adaptation.schedule import MIN_STEP_COUNT


@dataclass(frozen=True)
class Method:
    changes: dict = field(default_factory=dict)
    """Overrides for the recipe's `adaptation` section."""
    recipe: str = "default"
    prior_recipe: str = "default"
    uses_source_data: bool = False
    step_count: int | None = MIN_STEP_COUNT
    """The default's length on a CPU, on any device, so that all rows compare. None is the recipe's."""


REPLAY_STEP_COUNT = 2000
"""The default's length on a CPU with source scans."""
MILD_AUGMENTATION = {"curve": 0.5, "class_intensity": 0, "random_convolution": 0, "bias_field": 0.5}
STRONG_AUGMENTATION = {
    "curve": 0.8,
    "class_intensity": 0.5,
    "bias_field": 0.7,
    "non_monotonic_curve": 0.3,
    "random_convolution": 0.5,
    "coil_falloff": 0.3,
}
LABELED_ONLY = {"replay_fraction": 1, "distant_background_weight": 1, "result": "teacher"}
NO_PRIOR = {
    "score_terms": [],
    "reconstruct_pseudo_labels": False,
    "component_selection": "largest",
    "result": "teacher",
}

METHODS = {
    "source": None,
    "stock": None,
    "z-score": Method({"result": "student"}, step_count=0),
    "histogram": Method({"result": "student"}, uses_source_data=True, step_count=0),
    "self-training": Method(NO_PRIOR | {"first_views": [], "later_views": [], "edge_iterations": 0}),
    "random-contrast": Method(LABELED_ONLY | {"source_augmentation": STRONG_AUGMENTATION}, uses_source_data=True),
    "paper": Method(recipe="paper", prior_recipe="paper"),
    "no-prior": Method(NO_PRIOR),
    "no-prior-replay": Method(
        NO_PRIOR | {"replay_fraction": 0.5, "source_augmentation": STRONG_AUGMENTATION},
        uses_source_data=True,
        step_count=REPLAY_STEP_COUNT,
    ),
    "default": Method(),
    "default-replay": Method(uses_source_data=True, step_count=REPLAY_STEP_COUNT),
    "fast": Method(recipe="fast", prior_recipe="fast", step_count=None),
}
ABLATIONS = {
    "no-reconstruction": Method({"reconstruct_pseudo_labels": False}),
    "no-plausibility": Method({"score_terms": ["agreement", "confidence"], "component_selection": "largest"}),
    "no-edges": Method({"edge_iterations": 0}),
    "no-scan-weights": Method({"scan_inverse_temperature": 0}),
    "no-false-positives": Method({"false_positive_repeat_count": 0}),
    "no-distant-weight": Method({"distant_background_weight": 1}),
    "no-later-views": Method({"later_views": []}),
    "eight-scans": Method({"scans_per_round": 8}),
    "reconstruction-loss": Method({"recon_weight": 1 / 3.6}),
    "distillation-loss": Method({"distillation_fraction": 0.1}),
    "all-losses": Method({"distillation_fraction": 0.1, "recon_weight": 1 / 3.6}),
}
DIVERGED = {"diverged": Method({"learning_rate": 0.05}, recipe="paper", step_count=30)}
"""A harmful run, on which to test the report's verdict."""
