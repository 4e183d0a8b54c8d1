"""The `mlm` entry of checkpoints of version 1 (up to 0.3.1)."""

from collections.abc import Iterable
from typing import Any

_PSEUDO_LABEL_KEYS = ("labels", "score", "false_positive_points", "teacher_score")


def migrate_progress(progress: dict[str, Any], step_counts: Iterable[int]) -> dict[str, Any]:
    """Upgrade to version 2.

    Args:
        step_counts: The run's length on each kind of device.
    """
    if progress["version"] > 1:
        return progress
    state, step_count = progress["state"], progress["next_step"]
    if "optimizer" in state:
        # No schedule was stored, but an epoch was a twentieth of the run, from 10 to 250 steps.
        epoch_steps = progress["history"][0]["step"]
        step_count = min(step_counts, key=lambda count: abs(min(max(count // 20, 10), 250) - epoch_steps))
        state = _migrate_training_state(state)
    schedule = {"step_count": step_count}
    return {"conclusion": ""} | progress | {"state": state, "schedule": schedule, "is_source_kept": False}


def _migrate_training_state(state: dict[str, Any]) -> dict[str, Any]:
    groups = [
        {"lr_scale" if key == "share" else key: value for key, value in group.items()}
        for group in state["optimizer"]["param_groups"]
    ]
    state = state | {"optimizer": state["optimizer"] | {"param_groups": groups}}
    if "student" not in state:
        return state
    rows = state.get("pseudo_labels") or {
        case: (labels, 1.0, []) for case, labels in enumerate(state.get("context", ()))
    }
    return state | {
        "model_selection": state.get("choice", {"scores": {}, "weights": {}}),
        "pseudo_labels": {
            case: dict(zip(_PSEUDO_LABEL_KEYS, (*row, None), strict=False)) for case, row in rows.items()
        },
    }
