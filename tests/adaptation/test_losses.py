"""The paper's equations against values that follow from their formulas."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_mlm.adaptation.losses import compute_soft_dice_loss, compute_total_loss
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.prior.mlm import compute_mse_loss
from nnunet_mlm.training.ema import create_frozen_copy, update_ema


def to_batch(*rows):
    return torch.tensor(rows).view(1, len(rows), -1, 1, 1)


def test_eq_2_is_the_mean_squared_error_over_valid_voxels():
    output, cube = torch.tensor([0.5, 1.0, 0.0, 2.0]), torch.tensor([1.0, 1.0, 1.0, 0.0])
    assert compute_mse_loss(output, cube, torch.ones(4)) == pytest.approx((0.25 + 0 + 1 + 4) / 4)
    assert compute_mse_loss(output, cube, torch.tensor([1, 1, 1, 0])) == pytest.approx(1.25 / 3)


def test_eq_1_3_4_and_5_are_negative_soft_dice():
    # Overlap 0.8 + 0.2, sizes 1.4 and 1.5.
    assert compute_soft_dice_loss(to_batch([0.8, 0.4, 0.2]), to_batch([1.0, 0.5, 0.0])) == pytest.approx(-2 / 2.9)


def test_each_organ_has_equal_weight():
    loss = compute_soft_dice_loss(to_batch([1.0, 1, 1, 1], [1.0, 0, 0, 0]), to_batch([1.0, 1, 1, 1], [0.0, 1, 0, 0]))
    assert loss == pytest.approx(-0.5)


def test_the_gradient_reaches_the_prediction_and_not_the_target():
    predicted, target = to_batch([0.5, 0.5]).requires_grad_(), to_batch([1.0, 0.0]).requires_grad_()
    compute_soft_dice_loss(predicted, target).backward()
    # -2 t / 2 + 2 * 0.5 / 2 ** 2
    assert predicted.grad.flatten().tolist() == pytest.approx([-0.75, 0.25])
    assert target.grad is None


def test_eq_6_weighs_the_pseudo_loss():
    losses = {"pseudo": torch.tensor(-0.5), "recon": torch.tensor(-0.8)}
    assert compute_total_loss(losses, {"pseudo": 3.6, "recon": 1.0}) == pytest.approx(-2.6)


def test_ema_updates_each_weight_of_an_nnunet_once(phantom_assets):
    student = SourceModel.load(phantom_assets.source).load_network()
    assert len(student.state_dict()) > len(list(student.parameters())), "nnU-Net no longer lists tensors twice"
    teacher = create_frozen_copy(student)
    for network, value in ((teacher, 1.0), (student, 3.0)):
        for weight in network.parameters():
            nn.init.constant_(weight, value)
    update_ema(teacher, student, decay=0.75)
    assert {value for weight in teacher.parameters() for value in weight.unique().tolist()} == {1.5}


def test_ema_includes_batch_statistics():
    teacher = nn.BatchNorm3d(1)
    student = deepcopy(teacher)
    student.running_mean.fill_(4)
    update_ema(teacher, student, decay=0.75)
    assert teacher.running_mean.item() == 1
