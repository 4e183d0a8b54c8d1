"""The loop under different recipes, on the phantoms' source."""

from copy import deepcopy

import pytest
import torch

from nnunet_mlm.adaptation.losses import LOSS_FUNCTIONS
from nnunet_mlm.adaptation.mean_teacher import MeanTeacherAdaptation
from nnunet_mlm.adaptation.schedule import Schedule
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.prior.serialization import load_prior
from tests.helpers import are_weights_equal, load_model_and_cases


def create_method(assets, recipe="paper", device="cpu", step_count=8, loss_functions=LOSS_FUNCTIONS, **changes):
    model, cases = load_model_and_cases(assets, torch.device(device))
    prior = load_prior(assets.paper_prior if recipe == "paper" else assets.prior).to(device)
    schedule = Schedule(load_recipe(recipe).adaptation.model_copy(update=changes), len(cases), step_count)
    label_mapping = prior.metadata.match_labels(model.organs)
    return MeanTeacherAdaptation(model, prior, label_mapping, cases, schedule, seed=0, loss_functions=loss_functions)


def test_student_and_teacher_start_as_the_source_heads_included(phantom_assets):
    source, method = SourceModel.load(phantom_assets.source).weights, create_method(phantom_assets)
    assert any("seg_layers" in key for key in source)
    assert are_weights_equal(method.student.network.state_dict(), source)
    assert are_weights_equal(method.teacher.network.state_dict(), source)


def test_distillation_comes_first_and_then_eq_6(phantom_assets, device):
    method = create_method(phantom_assets, device=device)
    prior_weights = deepcopy(method.prior.state_dict())
    losses = [{name: loss.item() for name, loss in method.run_step(step).items()} for step in range(3)]
    assert [set(row) - {"loss"} for row in losses] == [{"distill"}, {"distill"}, {"pseudo", "recon"}]
    assert losses[2]["loss"] == pytest.approx(3.6 * losses[2]["pseudo"] + losses[2]["recon"])
    assert min(row["distill"] for row in losses[:2]) < -0.3
    assert are_weights_equal(method.prior.state_dict(), prior_weights)


@pytest.mark.parametrize(
    ("recipe", "changes", "expected"),
    [
        ("paper", {"distillation_fraction": 0, "recon_weight": 0}, {"pseudo"}),
        ("paper", {"distillation_fraction": 0, "pseudo_weight": 0}, {"recon"}),
        ("paper", {"distillation_fraction": 1}, {"distill"}),
        ("default", {}, {"pseudo"}),
        ("default", {"distillation_fraction": 0.5, "recon_weight": 1}, {"distill", "pseudo", "recon"}),
    ],
)
def test_the_recipe_selects_the_losses(phantom_assets, recipe, changes, expected, device):
    short = {"rounds": 1, "first_views": (), "later_views": (), "result": "student"}
    method = create_method(phantom_assets, recipe, device, step_count=2, **short, **changes)
    assert {name for step in range(2) for name in method.run_step(step)} == {"loss", *expected}


def test_a_loss_can_be_replaced(phantom_assets):
    loss_functions = {"distill": lambda outputs: outputs.probabilities.sum(1).mean()}
    assert create_method(phantom_assets, loss_functions=loss_functions).run_step(0)["distill"].item() == pytest.approx(
        1
    )


def test_the_teacher_is_the_distilled_network_and_is_updated_every_m_steps(phantom_assets):
    method = create_method(phantom_assets, ema_every=3, ema_decay=0.5)
    method.run_step(0), method.run_step(1)
    distilled = deepcopy(method.student.state_dict())
    method.run_step(2), method.run_step(3)
    assert are_weights_equal(method.teacher.state_dict(), distilled)
    assert not are_weights_equal(method.student.state_dict(), distilled)
    method.run_step(4)
    for key, weight in method.student.named_parameters():
        assert torch.allclose(method.teacher.state_dict()[key], (distilled[key] + weight) / 2, atol=1e-6)


@pytest.mark.parametrize("result", ["student", "teacher"])
def test_the_recipe_selects_the_result(phantom_assets, result):
    method = create_method(phantom_assets, result=result)
    method.run_step(0)
    expected = deepcopy(getattr(method, result).state_dict())
    assert not are_weights_equal(method.student.state_dict(), method.teacher.state_dict())
    method.finish()
    assert are_weights_equal(method.network.state_dict(), expected)


def test_a_step_in_float16_has_the_loss_of_the_default_precision(phantom_assets, device, monkeypatch):
    def run_first_step():
        method = create_method(phantom_assets, "default", device, first_views=(), edge_iterations=0, result="student")
        method.cases = method.cases[:1]
        return method.run_step(0)["loss"].item(), method.optimizer.scaler.is_enabled()

    expected, _ = run_first_step()
    monkeypatch.setattr("nnunet_mlm.runtime.devices.select_precision", lambda _: torch.float16)
    assert run_first_step() == (pytest.approx(expected, abs=0.02), True)
