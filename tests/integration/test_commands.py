"""The installed commands, each in a separate process."""

import socket
import sys
import sysconfig
import zipfile
from importlib.metadata import version

from nnunet_mlm.io.files import read_json
from nnunet_mlm.prior.serialization import find_prior, read_metadata
from tests.helpers import keep_first_cases, read_voxels, run_command

# Starts Python without `site`, so that our `.pth` file is not read, and makes any import of the plugin fail.
WITHOUT_PLUGIN = f"""
import os, sys
sys.path.append({sysconfig.get_path("purelib")!r})
sys.modules["nnunet_mlm"] = sys.modules["nnunet_mlm_trainers"] = None
assert "nnUNet_extTrainer" not in os.environ
from nnunetv2.inference.predict_from_raw_data import predict_entry_point
predict_entry_point()
"""


def test_from_masks_to_a_shared_model_through_nnunets_commands(phantom_assets, workspace, tmp_path):
    for path in (workspace.ct / "imagesTr").iterdir():
        path.unlink()
    run_command(run_command("nnunet-mlm prepare-prior 901 --recipe paper --steps 3").stdout.splitlines()[-1])
    prior = workspace.results / workspace.ct.name / "nnUNetTrainerMLM__nnUNetMLMPriorPlans__masks"
    assert read_metadata(find_prior(prior)).config.steps == 3

    keep_first_cases(workspace.mr, 1)
    options = ["--source", phantom_assets.source, "--prior", prior, "--recipe", "paper", "--steps", 3]
    run_command(run_command(["nnunet-mlm", "prepare", 902, *options]).stdout.splitlines()[-1])

    names = ["-d", "902", "-c", "3d_small", "-f", "all", "-tr", "nnUNetTrainerMLMAdapt", "-p", "nnUNetMLMPlans"]
    run_command(["nnUNetv2_export_model_to_zip", *names, "-o", tmp_path / "model.zip"])
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    for private in ("mr_00", str(tmp_path), str(phantom_assets.directory), f'"{socket.gethostname()}"'):
        assert private.encode() not in contents

    other_environment = {
        "nnUNet_results": str(tmp_path / "elsewhere"),
        "nnUNet_raw": "none",
        "nnUNet_preprocessed": "none",
    }
    run_command(["nnUNetv2_install_pretrained_model_from_zip", tmp_path / "model.zip"], **other_environment)
    directories = ["-i", workspace.mr / "imagesTr", "-o", tmp_path / "out", "-device", "cpu", "-npp", 0, "-nps", 0]
    run_command([sys.executable, "-I", "-S", "-c", WITHOUT_PLUGIN, *names, *directories], **other_environment)
    (prediction,) = workspace.results.glob("Dataset902*/*/fold_all/validation/mr_00.nii.gz")
    assert read_voxels(prediction).any()
    assert (read_voxels(prediction) == read_voxels(tmp_path / "out" / prediction.name)).mean() > 0.999


def test_stock_plans_give_an_error_that_names_prepare(workspace):
    result = run_command("nnUNetv2_train 901 3d_small all -tr nnUNetTrainerMLMAdapt -device cpu", check=False)
    assert result.returncode == 1
    assert "nnunet-mlm prepare Dataset901_PhantomCT --source MODEL_DIRECTORY --prior PRIOR_FILE" in result.stderr
    assert "Traceback" not in result.stderr
    assert not workspace.results.exists()


def test_adapt_needs_no_environment_variables(phantom_assets, tmp_path):
    short_run_options = ["--recipe", "paper", "--steps", 2, "--seed", 4]
    run_command(["nnunet-mlm", "train-prior", phantom_assets.ct, "--out", tmp_path / "prior", *short_run_options])
    inputs = ["--source", phantom_assets.source, "--prior", tmp_path / "prior"]
    command = ["nnunet-mlm", "adapt", *inputs, "--out", tmp_path / "out"]
    assert (
        "leaked" not in run_command([*command, "--images", phantom_assets.mr / "imagesTr", *short_run_options]).stderr
    )
    assert read_json(tmp_path / "out" / "model" / "plans.json")["mlm"]["recipe"]["seed"] == 4
    assert len(list((tmp_path / "out" / "predictions").glob("*.nii.gz"))) == 5

    failure = run_command([*command, "--images", phantom_assets.mr], check=False)
    assert failure.returncode == 1
    assert f"error: {phantom_assets.mr}" in failure.stderr
    assert "is a dataset, not a directory of scans" in failure.stderr
    assert "Traceback" not in failure.stderr


def test_help_imports_neither_torch_nor_nnunet():
    imports = run_command("nnunet-mlm adapt --help", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "typer" in imports
    assert "torch" not in imports
    assert "nnunetv2" not in imports


def test_the_users_own_trainer_directory_is_kept():
    script = "import os; print(os.environ['nnUNet_extTrainer'])"
    first = run_command([sys.executable, "-c", script], nnUNet_extTrainer="mine").stdout.strip()
    assert first.startswith("mine")
    assert first.endswith("nnunet_mlm_trainers")
    assert run_command([sys.executable, "-c", script], nnUNet_extTrainer=first).stdout.strip() == first


def test_the_version_is_printed():
    assert run_command("nnunet-mlm --version").stdout == f"nnunet-mlm {version('nnunet-mlm')}\n"
