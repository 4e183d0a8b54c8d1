"""The validated schema of the recipe files in `plans/`."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MAX_EDGE_LENGTH = 256
MAX_STEPS = 10**7
_MAX_PATCHES_PER_SIDE = 32
_MAX_PARAMETERS = 10**9
_MAX_BATCH_ELEMENTS = 2**31

Fraction = Annotated[float, Field(ge=0, le=1)]
PriorSteps = Annotated[int, Field(gt=0, le=MAX_STEPS)]
AdaptationSteps = Annotated[int, Field(ge=0, le=MAX_STEPS)]
BatchSize = Annotated[int, Field(gt=0, le=1024)]


class Config(BaseModel):
    """A validated, stored record. Where a field has an alias, that is its key in files."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )


def _check_limit(expression: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{expression} is {value:,}, over the limit of {limit:,}")


class TransformerSize(Config):
    """The embedding width, block count and attention head count of a transformer."""

    width: Annotated[int, Field(gt=0, le=2048, multiple_of=6)]
    depth: Annotated[int, Field(gt=0, le=64)]
    heads: PositiveInt

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class MLMSize(Config):
    """The masked autoencoder's architecture. `cube` and `patch` are edge lengths in voxels."""

    cube: Annotated[int, Field(gt=0, le=MAX_EDGE_LENGTH)]
    patch: Annotated[int, Field(gt=0, le=MAX_EDGE_LENGTH)]
    encoder: TransformerSize
    decoder: TransformerSize

    @model_validator(mode="after")
    def _check_patch_size(self) -> Self:
        if self.cube % self.patch:
            raise ValueError("cube must be a multiple of patch")
        return self

    @property
    def min_parameter_count(self) -> int:
        """The parameter count of the blocks' and patch projections' weight matrices, nearly the network's total."""
        return sum(size.width * (12 * size.width * size.depth + self.patch**3) for size in (self.encoder, self.decoder))

    @model_validator(mode="after")
    def _check_network_size(self) -> Self:
        _check_limit("cube / patch", self.cube // self.patch, _MAX_PATCHES_PER_SIDE)
        _check_limit("the parameter count from width, depth and patch", self.min_parameter_count, _MAX_PARAMETERS)
        return self


MLM_SIZES = {
    "paper": MLMSize(
        cube=128,
        patch=16,
        encoder=TransformerSize(width=768, depth=12, heads=12),
        decoder=TransformerSize(width=384, depth=8, heads=6),
    ),
    "small": MLMSize(
        cube=48,
        patch=6,
        encoder=TransformerSize(width=96, depth=2, heads=3),
        decoder=TransformerSize(width=96, depth=3, heads=3),
    ),
}


def _expand_preset(size: Any) -> Any:
    if isinstance(size, str) and size not in MLM_SIZES:
        raise ValueError(f"the presets are {', '.join(MLM_SIZES)}")
    return MLM_SIZES[size] if isinstance(size, str) else size


class MLMPriorConfig(Config):
    """The architecture and training settings of `MLMPrior`."""

    kind: Literal["inpainter"]
    size: Annotated[MLMSize, BeforeValidator(_expand_preset)]
    sparse: bool = False
    mask_ratio: Annotated[float, Field(gt=0, le=1)]
    steps: PriorSteps
    batch_size: BatchSize
    learning_rate: PositiveFloat

    @model_validator(mode="after")
    def _check_batch_elements(self) -> Self:
        size = self.size
        feature_count = sum(transformer.width * transformer.depth for transformer in (size.encoder, size.decoder))
        element_count = self.batch_size * (size.cube**3 + (size.cube // size.patch) ** 3 * feature_count)
        _check_limit("batch_size x (cube^3 + patches x width x depth)", element_count, _MAX_BATCH_ELEMENTS)
        return self


class DenoisingPriorConfig(Config):
    """The architecture and training settings of `DenoisingPrior`. `side` is the input's edge length in voxels."""

    kind: Literal["repairer"]
    side: Annotated[int, Field(ge=16, le=MAX_EDGE_LENGTH)]
    width: Annotated[int, Field(gt=0, le=256)]
    mask_ratio: Fraction
    steps: PriorSteps
    batch_size: BatchSize
    learning_rate: PositiveFloat

    @model_validator(mode="after")
    def _check_batch_elements(self) -> Self:
        _check_limit("batch_size x width x side^3", self.batch_size * self.width * self.side**3, _MAX_BATCH_ELEMENTS)
        return self


PriorConfig = Annotated[MLMPriorConfig | DenoisingPriorConfig, Field(discriminator="kind")]


class View(Config):
    """An intensity window between two quantiles of a scan's tissue. A `low` of 0 starts it at the minimum."""

    low: Fraction = 0
    high: Fraction = 0.995
    gamma: PositiveFloat = 1
    equalize: bool = False
    bias_field_width: Fraction = 0
    """If positive, the scan is first divided by a Gaussian blur of this fraction of its width."""
    cutoff: Fraction | None = None
    """If set, intensities above `high` fall back to the darkest value, which they reach at this quantile."""

    @model_validator(mode="after")
    def _check_window_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        if self.cutoff is not None and self.cutoff <= self.high:
            raise ValueError("cutoff must be greater than high")
        return self


class AugmentationConfig(Config):
    """Random changes to a training patch. A `Fraction` is a probability per patch."""

    curve: Fraction = 0
    non_monotonic_curve: Fraction = 0
    """The probability that a curve does not preserve the order of intensities."""
    class_intensity: Fraction = 0
    random_convolution: Fraction = 0
    bias_field: Fraction = 0
    coil_falloff: Fraction = 0
    blur: Fraction = 0.3
    zero_padding: Fraction = 0.5
    """The probability that voxels outside the scan are 0, as in prediction. Otherwise they are air."""
    noise_scale: NonNegativeFloat = 0.35
    """The noise's standard deviation is the square of a uniform draw from 0 to this."""
    gain_range: Annotated[float, Field(ge=0, lt=1)] = 0
    scale_range: Annotated[float, Field(ge=0, le=1)] = 0.2
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] = 20


ScoreTerm = Literal["agreement", "confidence", "plausibility"]


class AdaptationConfig(Config):
    """The mean-teacher loop's settings. docs/recipes.md describes each."""

    steps: AdaptationSteps | None
    batch_size: Annotated[int, Field(gt=0, le=256)]
    learning_rate: PositiveFloat
    lr_schedule: Literal["cosine", "constant"] = "cosine"
    weight_decay: NonNegativeFloat
    ema_decay: Fraction
    ema_every: PositiveInt | None = 1

    distillation_fraction: Fraction = 0
    pseudo_weight: NonNegativeFloat = 1
    recon_weight: NonNegativeFloat = 0
    distant_background_weight: PositiveFloat = 1
    pseudo_target: Literal["pseudo_labels", "teacher"] = "pseudo_labels"

    rounds: Annotated[int, Field(gt=0, le=10_000)] = 1
    scans_per_round: PositiveInt | None = None
    first_views: Annotated[tuple[View, ...], Field(max_length=64)] = ()
    later_views: Annotated[tuple[View, ...], Field(max_length=64)] = ()
    score_terms: tuple[ScoreTerm, ...] = get_args(ScoreTerm)
    view_inverse_temperature: Annotated[float, Field(ge=0, le=500)] = 0
    scan_inverse_temperature: Annotated[float, Field(ge=0, le=500)] = 0
    edge_iterations: Annotated[int, Field(ge=0, le=10_000)] = 0
    reconstruct_pseudo_labels: bool = True
    component_selection: Literal["plausible", "largest"] = "plausible"
    false_positive_repeat_count: Annotated[int, Field(ge=0, le=100)] = 2

    replay_fraction: Fraction = 0.125
    mirroring: bool = False
    source_augmentation: AugmentationConfig = AugmentationConfig()
    target_augmentation: AugmentationConfig = AugmentationConfig()

    result: Literal["selected", "student", "teacher"] = "selected"
    selection_margin: Fraction = 0.03

    @model_validator(mode="after")
    def _check_loss_weights(self) -> Self:
        if self.distillation_fraction < 1 and not (self.pseudo_weight or self.recon_weight):
            raise ValueError("with pseudo_weight and recon_weight both 0, distillation_fraction must be 1")
        return self

    @property
    def requires_ranking(self) -> bool:
        """Whether the prior must rank predictions, to fuse views or to select the result."""
        return self.pseudo_target == "pseudo_labels" or self.result == "selected"


class Recipe(Config):
    """All settings of prior training and adaptation."""

    prior: PriorConfig
    adaptation: AdaptationConfig
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
