"""Two CPU processes under `torchrun`, over gloo."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.runtime import distributed
from tests.helpers import are_weights_equal, compute_mean_dice, read_weights, run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun's CPU jobs need Linux")
TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
# As `-m nnunet_mlm train`, and each rank saves its own student and the scans that it labeled.
INSTRUMENTED_SCRIPT = """
import os, sys, torch, nnunet_mlm
from nnunet_mlm.adaptation.mean_teacher import MeanTeacherAdaptation
from nnunet_mlm.adaptation.pseudo_labels import PseudoLabeler

labeled_names, label_case, finish = [], PseudoLabeler.label_case, MeanTeacherAdaptation.finish

def record_and_label_case(self, teacher, case, **options):
    labeled_names.append(case.name)
    return label_case(self, teacher, case, **options)

def save_and_finish(self):
    torch.save((self.student.state_dict(), labeled_names), f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    finish(self)

PseudoLabeler.label_case, MeanTeacherAdaptation.finish = record_and_label_case, save_and_finish
nnunet_mlm.train(902, plans_name="nnUNetMLMUninterrupted")
"""


def test_ranks_split_the_labeling_end_with_equal_weights_and_resume_after_a_kill(phantom_assets, workspace, tmp_path):
    for name in ("nnUNetMLMPlans", "nnUNetMLMUninterrupted"):
        nnunet_mlm.prepare(
            902,
            source=phantom_assets.source,
            prior=phantom_assets.prior,
            recipe=phantom_assets.recipe,
            steps=60,
            plans_name=name,
        )
    (tmp_path / "instrumented.py").write_text(INSTRUMENTED_SCRIPT)
    run_command([*TORCHRUN, tmp_path / "instrumented.py", tmp_path], **CPU_ENVIRONMENT)
    (first, first_names), (second, second_names) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert are_weights_equal(first, second)
    for names in (first_names[:3] + second_names[:2], first_names[3:] + second_names[2:]):
        assert sorted(names) == [f"mr_0{index}" for index in range(5)]  # Each round labels each scan once.

    command = [*TORCHRUN, "-m", "nnunet_mlm", "train", "902"]
    with subprocess.Popen(command, env=os.environ | CPU_ENVIRONMENT, stdout=subprocess.PIPE, text=True) as launcher:
        next(line for line in launcher.stdout if line.startswith("step 50/"))
        for process in [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]:
            process.kill()
    assert run_command(command, **CPU_ENVIRONMENT).stdout.count("resumed at step") == 1
    resumed, uninterrupted = sorted(workspace.results.glob("*/*/fold_all"))
    assert "Kept the last weights" in (resumed / "report.html").read_text()
    assert are_weights_equal(read_weights(resumed), read_weights(uninterrupted))
    assert len(list((resumed / "validation").glob("*.nii.gz"))) == 5
    assert compute_mean_dice(resumed / "validation", phantom_assets.mr) > 0.5
    score_rows = (resumed / "scores.csv").read_text().splitlines()[1:]
    assert {row.split(",")[0] for row in score_rows} == {f"mr_0{index}" for index in range(5)}


@pytest.mark.slow
def test_two_ranks_train_a_prior(workspace):
    nnunet_mlm.prepare_prior(901, recipe="paper", steps=3)
    run_command([*TORCHRUN, "-m", "nnunet_mlm", "train", 901, "--plans-name", "nnUNetMLMPriorPlans"], **CPU_ENVIRONMENT)
    assert len(list(workspace.results.glob("*/*/fold_all/prior.safetensors"))) == 1


def test_ranks_split_a_batch_and_each_gets_a_sample(monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 3)
    monkeypatch.setattr(distributed, "get_rank", lambda: 2)
    assert [list(distributed.get_sample_indices(1, size)) for size in (2, 6)] == [[5], [10, 11]]


def test_train_without_plans_names_prepare(workspace):
    with pytest.raises(InputError, match="First run `nnunet-mlm prepare`"):
        nnunet_mlm.train(901)
