"""Recipes with the keys of 0.3.1, and the form that digests hash."""

import pytest
import yaml

from nnunet_mlm import InputError
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.migrations.recipes import get_canonical_adaptation

SHARED = {"steps": 9, "batch_size": 2, "learning_rate": 0.1, "weight_decay": 0.0, "ema_decay": 0.5}
CONTRAST = dict.fromkeys(["curve", "scramble", "organ_levels", "convolutions", "shading", "coil"], 0.25)
JUDGED = SHARED | {
    "kind": "judged",
    "rounds": 3,
    "scans_per_round": 7,
    "first_views": [{"low": 0.1, "high": 0.9, "gamma": 2.0, "equalise": True, "flatten": 0.2}],
    "later_views": [],
    "view_sharpness": 4.0,
    "scan_sharpness": 5.0,
    "edge_iterations": 6,
    "source_contrast": CONTRAST,
    "target_contrast": CONTRAST,
}
PAPER = SHARED | {"kind": "paper", "distillation_share": 0.5, "pseudo_weight": 2.0, "recon_weight": 3.0, "ema_every": 4}


def load_adaptation(directory, parent, section):
    (directory / "recipe.yaml").write_text(yaml.safe_dump({"extends": parent, "adaptation": section}))
    return load_recipe(directory / "recipe.yaml").adaptation


@pytest.mark.parametrize(
    ("parent", "section", "inherited"),
    [
        ("default-0.3", JUDGED, {"replay_share": 0.125}),
        ("paper", JUDGED, {"replay_share": 0.5}),
        ("default", PAPER, {}),
        ("paper", PAPER, {}),
    ],
)
def test_a_version_1_section_is_its_own_canonical_form(tmp_path, parent, section, inherited):
    """It fails if the schema gains a key that has no implied value, which would change every stored run's digest."""
    config = load_adaptation(tmp_path, parent, section)
    assert get_canonical_adaptation(config.model_dump(mode="json")) == section | inherited


@pytest.mark.parametrize("parent", ["default", "paper"])
@pytest.mark.parametrize("change", [{"selection_margin": 0.1}, {"target_augmentation": {"rotation_degrees": 5}}])
def test_a_key_that_version_1_lacked_changes_the_canonical_form(tmp_path, parent, change):
    configs = [load_adaptation(tmp_path, parent, section) for section in ({}, change)]
    unchanged, changed = (get_canonical_adaptation(config.model_dump(mode="json")) for config in configs)
    assert changed != unchanged


def test_a_key_under_both_names_is_refused(tmp_path):
    with pytest.raises(InputError, match="replay_share is an earlier name of replay_fraction"):
        load_adaptation(tmp_path, "default", {"replay_share": 0.1, "replay_fraction": 0.2})
