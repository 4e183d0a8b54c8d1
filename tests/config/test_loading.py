import json

import pytest

from nnunet_mlm import InputError
from nnunet_mlm.config.loading import load_recipe


def test_paper_full_has_the_papers_size():
    recipe = load_recipe("paper-full")
    size = recipe.prior.size
    assert (size.cube, size.patch) == (128, 16)
    assert (size.encoder.depth, size.encoder.width, size.decoder.width) == (12, 768, 384)
    assert recipe.adaptation == load_recipe("paper").adaptation


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_extends_another_and_arguments_override_it(tmp_path, encoding):
    path = tmp_path / "custom.yaml"
    path.write_text("extends: paper\r\nseed: 1\r\nadaptation:\r\n  learning_rate: 1e-4\r\n  steps: 5\r\n", encoding)
    recipe = load_recipe(path, adaptation_steps=9, seed=3)
    assert (recipe.adaptation.learning_rate, recipe.adaptation.steps, recipe.seed) == (1e-4, 9, 3)
    assert recipe.adaptation.pseudo_weight == 3.6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("extends: paper\nadaptation: {lerning_rate: 1}", "lerning_rate"),
        ("extends: paper\nadaptation: {ema_decay: 2}", "ema_decay"),
        ("extends: paper\nadaptation: {pseudo_weight: 0, recon_weight: 0}", "distillation_fraction must be 1"),
        ("extends: paper\nprior: {size: huge}", "the presets are"),
        ("extends: custom.yaml", "extends itself"),
        ("extends: [paper", "not valid YAML"),
        ("", "no settings"),
        ("extends: default\nprior: {steps: 5}\nprior: {width: 8}", "duplicate key 'prior', first on line 2"),
        ("extends: default\nseed: 2027-13-45", "not a valid timestamp\n.*line 2"),
        ("extends: default\nprior: {width: 100000}", "width.* 256"),
        ("extends: default\nprior: {width: 256, side: 256}", "batch_size x width x side"),
        ("extends: default\nprior: {batch_size: 100000}", "batch_size.* 1024"),
        ("extends: default\nadaptation: {batch_size: 100000}", "batch_size.* 256"),
        ("extends: default\nadaptation: {rounds: 1000000000000}", "rounds.* 10000"),
        ("extends: default\nadaptation: {edge_iterations: 1000000000}", "edge_iterations.* 10000"),
        ("extends: default\nadaptation: {first_views: [" + "{}, " * 65 + "]}", "first_views.* 64"),
        ("extends: paper\nadaptation: {batch_size: 100000}", "batch_size.* 256"),
        ("extends: paper\nadaptation: {steps: 1000000000000}", "steps.* 10000000"),
        ("extends: paper-full\nprior: {batch_size: 1024}", "batch_size x"),
    ],
)
def test_recipe_errors_name_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(InputError, match=f"custom.yaml.*{cause}"):
        load_recipe(tmp_path / "custom.yaml")


def write_mlm_recipe(path, *, cube=128, patch=16, width=768, depth=12):
    transformer = {"width": width, "depth": depth, "heads": 6}
    size = {"cube": cube, "patch": patch, "encoder": transformer, "decoder": transformer | {"depth": 2}}
    path.write_text(json.dumps({"extends": "paper", "prior": {"size": size}}))
    return path


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ({"cube": 4096}, "cube.* 256"),
        ({"patch": 1}, "cube / patch is 128"),
        ({"width": 60_000}, "width.* 2048"),
        ({"depth": 10**6}, "depth.* 64"),
        ({"patch": 128}, "parameter count"),
        ({"width": 2046, "depth": 64}, "parameter count"),
    ],
)
def test_an_mlm_prior_that_would_exhaust_memory_is_refused(tmp_path, size, cause):
    with pytest.raises(InputError, match=cause):
        load_recipe(write_mlm_recipe(tmp_path / "custom.yaml", **size))


def test_an_mlm_prior_of_vit_huge_size_is_accepted(tmp_path):
    recipe = load_recipe(write_mlm_recipe(tmp_path / "custom.yaml", width=1284, depth=32))
    assert recipe.prior.size.encoder.depth == 32


def test_the_extends_chain_has_a_length_limit(tmp_path):
    for index in range(1, 18):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index - 1}.yaml" if index > 1 else "extends: default")
    assert load_recipe(tmp_path / "16.yaml") == load_recipe()
    with pytest.raises(InputError, match=r"17\.yaml.*limit of 16 files"):
        load_recipe(tmp_path / "17.yaml")


def test_a_section_may_be_commented_out(tmp_path):
    (tmp_path / "custom.yml").write_text("extends: default\nprior:\n  # steps: 5\n")
    assert load_recipe(tmp_path / "custom.yml") == load_recipe()
