"""The interface of a shape prior."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_mlm.data.masks import Mask
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.prior.inputs import OrganReconstruction, PriorInput
from nnunet_mlm.prior.metadata import PriorMetadata


class OrganAnalysis(NamedTuple):
    """One organ of a finished label map, against the prior's correction of it."""

    agreement: float
    """Their Dice."""
    probability: Volume
    """The corrected organ, of shape (1, X, Y, Z) on the prior's own grid, on the CPU."""


class ShapePrior(Protocol):
    """A trained prior. Results are by the input's label value."""

    metadata: PriorMetadata
    can_rank: ClassVar[bool]
    """Whether its agreement separates wrong masks from correct ones. A prior that only inpaints accepts both."""

    @property
    def device(self) -> torch.device:
        """The device of the prior's parameters."""

    def reconstruct(
        self, prior_input: PriorInput, grid: Grid, rng: np.random.Generator
    ) -> Iterator[OrganReconstruction]:
        """Reconstruct each organ that the input contains, on `grid`."""

    def compute_agreement(self, prior_input: PriorInput) -> dict[int, float]:
        """Compute the Dice between each organ and its reconstruction."""

    def analyze_organs(self, labels: np.ndarray, grid: Grid, label_mapping: dict[int, int]) -> dict[int, OrganAnalysis]:
        """Analyze a label map of shape `grid.shape` at any resolution. Empty unless `can_rank`."""


class TrainablePrior(nn.Module, ABC):
    """The base class of the implementations, which adds training to `ShapePrior`. Calling it computes the loss."""

    metadata: PriorMetadata
    can_rank: ClassVar[bool]

    @classmethod
    @abstractmethod
    def count_min_parameters(cls, metadata: PriorMetadata) -> int:
        """Return a lower bound, without building the network: torch's meta device takes seconds to import."""

    @property
    def device(self) -> torch.device:
        """The device of the prior's parameters."""
        return next(self.parameters()).device

    @abstractmethod
    def reconstruct(
        self, prior_input: PriorInput, grid: Grid, rng: np.random.Generator
    ) -> Iterator[OrganReconstruction]:
        """See `ShapePrior.reconstruct`."""

    @abstractmethod
    def compute_agreement(self, prior_input: PriorInput) -> dict[int, float]:
        """See `ShapePrior.compute_agreement`."""

    def analyze_organs(self, labels: np.ndarray, grid: Grid, label_mapping: dict[int, int]) -> dict[int, OrganAnalysis]:
        """See `ShapePrior.analyze_organs`. The default is for a prior that cannot rank."""
        return {}

    @abstractmethod
    def create_examples(self, masks: list[Mask]) -> list[Any]:
        """Split the training masks into the items that `compute_loss` takes."""

    @abstractmethod
    def compute_loss(self, examples: list[Any], rng: np.random.Generator) -> Tensor:
        """Augment and corrupt a batch of examples, and return the scalar training loss."""

    @abstractmethod
    def load_pretrained_weights(self, pretrained: Self) -> None:
        """Copy the weights of a prior whose organs are the first of this one's."""

    def forward(self, examples: list[Any], rng: np.random.Generator) -> Tensor:
        """Call `compute_loss`."""
        return self.compute_loss(examples, rng)  # DDP synchronizes gradients only through `forward`.
