"""Recipes of version 1 (up to 0.3.1), whose adaptation section had a `kind`, and the form that digests hash."""

from typing import Any

EARLIER_DEFAULT_RECIPE = "default-0.3"
_RENAMED_KEYS = {
    "distillation_share": "distillation_fraction",
    "replay_share": "replay_fraction",
    "view_sharpness": "view_inverse_temperature",
    "scan_sharpness": "scan_inverse_temperature",
    "source_contrast": "source_augmentation",
    "target_contrast": "target_augmentation",
    "scramble": "non_monotonic_curve",
    "organ_levels": "class_intensity",
    "convolutions": "random_convolution",
    "shading": "bias_field",
    "coil": "coil_falloff",
    "equalise": "equalize",
    "flatten": "bias_field_width",
}
_VERSION_1_NAMES = {new: old for old, new in _RENAMED_KEYS.items()}

_PROBABILITY_KEYS = (
    "curve",
    "non_monotonic_curve",
    "class_intensity",
    "random_convolution",
    "bias_field",
    "coil_falloff",
)
_AUGMENTATION = {
    "blur": 0.3,
    "zero_padding": 0.5,
    "noise_scale": 0.35,
    "gain_range": 0,
    "scale_range": 0.2,
    "rotation_degrees": 20,
}
_VIEW_KEYS, _VIEW = ("first_views", "later_views"), {"cutoff": None}
_PAPER_AUGMENTATION = {"blur": 0, "zero_padding": 1, "noise_scale": 0, "gain_range": 0.15, "scale_range": 0}
_SHARED_VALUES = {
    "score_terms": ["agreement", "confidence", "plausibility"],
    "reconstruct_pseudo_labels": True,
    "component_selection": "plausible",
    "false_positive_repeat_count": 2,
    "selection_margin": 0.03,
    "distant_background_weight": 1,
}
# For each kind, the values of the keys that it lacked. A key that is added to the schema gets its neutral value here,
# which keeps it out of the digests of stored runs.
_IMPLIED_VALUES: dict[str, dict[str, Any]] = {
    "judged": _SHARED_VALUES
    | {
        "lr_schedule": "cosine",
        "ema_every": 1,
        "distillation_fraction": 0,
        "pseudo_weight": 1,
        "recon_weight": 0,
        "pseudo_target": "pseudo_labels",
        "mirroring": False,
        "source_augmentation": _AUGMENTATION,
        "target_augmentation": _AUGMENTATION,
        "result": "selected",
    },
    "paper": _SHARED_VALUES
    | {
        "lr_schedule": "constant",
        "pseudo_target": "teacher",
        "rounds": 1,
        "scans_per_round": None,
        "first_views": [],
        "later_views": [],
        "view_inverse_temperature": 0,
        "scan_inverse_temperature": 0,
        "edge_iterations": 0,
        "replay_fraction": 0.125,
        "mirroring": True,
        "source_augmentation": dict.fromkeys(_PROBABILITY_KEYS, 0) | _AUGMENTATION,
        "target_augmentation": dict.fromkeys(_PROBABILITY_KEYS, 0) | _AUGMENTATION | _PAPER_AUGMENTATION,
        "result": "student",
    },
}
_JUDGED_DEFAULTS: dict[str, Any] = {"replay_fraction": 0.5}


def migrate_recipe(recipe: dict[str, Any], base: dict[str, Any] | None = None) -> dict[str, Any]:
    """Upgrade one recipe, before it is merged into `base`, the upgraded recipe that it extends.

    Raises:
        ValueError: If a key appears under both of its names.
    """
    if not isinstance(recipe.get("adaptation"), dict):
        return recipe
    section, parent = _rename_keys(recipe["adaptation"], _RENAMED_KEYS), (base or {}).get("adaptation")
    if (kind := str(section.get("kind"))) in _IMPLIED_VALUES:
        del section["kind"]
        if not isinstance(parent, dict) or _get_kind(parent) != kind:
            implied = _IMPLIED_VALUES[kind] | (_JUDGED_DEFAULTS if kind == "judged" else {})
            section = implied | {
                key: implied[key] | value if isinstance(value, dict) and isinstance(implied.get(key), dict) else value
                for key, value in section.items()
            }
    return recipe | {"adaptation": section}


def get_canonical_adaptation(section: dict[str, Any]) -> dict[str, Any]:
    """Return the form of a dumped adaptation section that digests hash: version 1's, plus any values that it lacked."""
    kind = _get_kind(section)
    section = section | {key: [_remove_implied_values(view, _VIEW) for view in section[key]] for key in _VIEW_KEYS}
    return {"kind": kind} | _rename_keys(_remove_implied_values(section, _IMPLIED_VALUES[kind]), _VERSION_1_NAMES)


def _get_kind(section: dict[str, Any]) -> str:
    return "paper" if section.get("pseudo_target") == "teacher" else "judged"


def _remove_implied_values(values: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_implied_values(value, implied.get(key, {})) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in implied or value != implied[key]
    }


def _rename_keys(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_rename_keys(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    if duplicates := [key for key in value if key in names and names[key] in value]:
        raise ValueError(f"{duplicates[0]} is an earlier name of {names[duplicates[0]]}. Keep one of them.")
    return {names.get(key, key): _rename_keys(item, names) for key, item in value.items()}
