"""A run keeps the length that its first device gave it."""

import pytest
import torch

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.migrations.checkpoints import migrate_progress
from nnunet_mlm.nnunet.base_trainer import BaseTrainer
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from tests.helpers import train


def test_a_run_resumes_and_validates_on_a_device_with_another_schedule(phantom_assets, workspace, monkeypatch):
    def set_step_count(step_count):
        monkeypatch.setattr("nnunet_mlm.nnunet.adaptation_trainer.resolve_step_count", lambda *_, **__: step_count)

    def interrupt_second_epoch(self, stop, *arguments, run_epoch=BaseTrainer._run_epoch):
        if self.next_step == 10 and not self.was_resumed:
            raise KeyboardInterrupt
        return run_epoch(self, stop, *arguments)

    nnunet_mlm.prepare(902, source=phantom_assets.source, prior=phantom_assets.prior, recipe=phantom_assets.recipe)
    monkeypatch.setattr(BaseTrainer, "_run_epoch", interrupt_second_epoch)
    set_step_count(12)
    with pytest.raises(KeyboardInterrupt):
        train(fold=0)
    set_step_count(8)
    fold = train(fold=0, continue_training=True)
    progress = read_checkpoint(fold / "checkpoint_final.pth")["mlm"]
    assert (progress["next_step"], progress["conclusion"][:4]) == (12, "Kept")
    assert "pseudo_labels" not in progress["state"]
    set_step_count(20)
    train(fold=0, only_run_validation=True)
    assert "steps</th><td>12<" in (fold / "report.html").read_text()


@pytest.mark.parametrize(("state", "next_step"), [({"optimizer": {"param_groups": []}}, 75), ({}, 1500)])
def test_a_version_1_checkpoint_from_a_gpu_keeps_its_length_on_a_cpu(state, next_step):
    progress = {"version": 1, "state": state, "next_step": next_step, "history": [{"step": 75}]}
    assert migrate_progress(progress, [1200, 1500])["schedule"] == {"step_count": 1500}


def test_an_unsupported_device_is_rejected(phantom_assets, workspace):
    nnunet_mlm.prepare(902, source=phantom_assets.source, prior=phantom_assets.prior)
    with pytest.raises(InputError, match="mps is not supported"):
        train(device=torch.device("mps"))
