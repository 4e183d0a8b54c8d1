"""The interface between a trainer and a training method."""

from typing import Any, Protocol

from torch import Tensor, nn


class TrainingMethod(Protocol):
    conclusion: str
    """After `finish`, which weights are the result, and why."""

    @property
    def step_count(self) -> int: ...

    @property
    def network(self) -> nn.Module:
        """After `finish`, the result."""

    def run_step(self, step: int) -> dict[str, Tensor]:
        """Run one step and return its scalar losses by name. They depend only on `step` and the state."""

    def finish(self) -> None:
        """Select the result, after the last step."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
