"""nnUNetTrainerMLMAdapt, called as `nnUNetv2_train` calls it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import get_trainer_from_args

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.base_trainer import BaseTrainer
from nnunet_mlm.nnunet.baseline import preprocess_small_configuration
from nnunet_mlm.nnunet.plans import Storage
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel
from tests.helpers import (
    are_weights_equal,
    hash_files,
    keep_first_cases,
    read_voxels,
    read_weights,
    train,
    write_student_recipe,
)


@pytest.fixture(params=["paper", "default"])
def recipe(request, phantom_assets, tmp_path):
    """Neither recipe runs model selection, so a few steps change the exported weights."""
    return "paper" if request.param == "paper" else write_student_recipe(phantom_assets, tmp_path)


def prepare(phantom_assets, dataset=902, recipe="paper", steps=4, **options):
    if recipe == "paper":
        options |= {"prior": phantom_assets.paper_prior, "recipe": recipe}
    else:
        options |= {"prior": phantom_assets.prior, "recipe": recipe, "source_data": phantom_assets.ct}
    nnunet_mlm.prepare(dataset, source=phantom_assets.source, steps=steps, **options)


def load_source_weights(phantom_assets):
    source = SourceModel.load(phantom_assets.source)
    return Reorientation.from_orientation(source, "LPS").convert(source.load_network()).state_dict()


def read_plans(workspace, dataset):
    return read_json(workspace.preprocessed / dataset.name / "nnUNetMLMPlans.json")


def test_weights_are_the_same_whether_labels_are_real_scrambled_or_absent(phantom_assets, workspace, recipe):
    keep_first_cases(workspace.mr, 2)
    scrambled = shutil.copytree(workspace.mr, workspace.mr.with_name("Dataset903_Scrambled"))
    for path in (scrambled / "labelsTr").iterdir():
        image = sitk.ReadImage(path)
        shuffled = sitk.GetImageFromArray(np.random.default_rng(0).permuted(sitk.GetArrayFromImage(image)))
        shuffled.CopyInformation(image)
        sitk.WriteImage(shuffled, path)
    shutil.copytree(
        workspace.mr, workspace.mr.with_name("Dataset904_Absent"), ignore=shutil.ignore_patterns("labelsTr")
    )

    folds = []
    for dataset in (902, 903, 904):
        prepare(phantom_assets, dataset, recipe)
        folds.append(train(dataset))
    prepare(phantom_assets, 902, recipe, seed=1, plans_name="nnUNetMLMOtherSeed")
    assert are_weights_equal(read_weights(folds[0]), read_weights(folds[1]))
    assert are_weights_equal(read_weights(folds[0]), read_weights(folds[2]))
    assert not are_weights_equal(read_weights(folds[0]), read_weights(train(plans="nnUNetMLMOtherSeed")))

    real, shuffled, absent = (read_json(fold / "validation" / "summary.json") for fold in folds)
    assert real["foreground_mean"]["Dice"] > shuffled["foreground_mean"]["Dice"]
    assert absent == {"num_cases": 2}
    assert len(list((folds[2] / "validation").glob("*.nii.gz"))) == 2


def test_an_interrupted_run_resumes_to_the_same_weights(phantom_assets, workspace, recipe, monkeypatch, capsys):
    keep_first_cases(workspace.mr, 2)
    for name in ("nnUNetMLMPlans", "nnUNetMLMUninterrupted"):
        prepare(phantom_assets, recipe=recipe, steps=15, plans_name=name)
    run_epoch = BaseTrainer._run_epoch

    def interrupt_second_epoch(self, stop, *arguments):
        if self.next_step == 10:
            raise KeyboardInterrupt
        return run_epoch(self, stop, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BaseTrainer, "_run_epoch", interrupt_second_epoch)
        train()
    resumed = read_weights(train(continue_training=True))
    assert "resumed at step 10" in capsys.readouterr().out
    assert not are_weights_equal(resumed, load_source_weights(phantom_assets))
    assert are_weights_equal(resumed, read_weights(train(plans="nnUNetMLMUninterrupted")))


def test_a_numbered_fold_validates_on_held_out_scans_and_val_repeats_it(phantom_assets, workspace, recipe, device):
    prepare(phantom_assets, recipe=recipe)
    fold = train(fold=2, device=device)
    (prediction,) = (fold / "validation").glob("*.nii.gz")
    first = read_voxels(prediction)
    shutil.rmtree(fold / "validation")
    train(fold=2, device=device, only_run_validation=True, export_validation_probabilities=True)
    assert (read_voxels(prediction) == first).mean() > 0.999
    assert len(list((fold / "validation").glob("*.npz"))) == 1
    assert (fold / "progress.png").stat().st_size > 5000
    assert any("Adapting to 4 scans" in log.read_text() for log in fold.glob("training_log_*"))
    assert not list(workspace.preprocessed.glob("Dataset902*/splits_final.json"))


def test_a_finished_run_is_neither_overwritten_nor_continued_with_other_inputs(phantom_assets, workspace):
    keep_first_cases(workspace.mr, 1)
    prepare(phantom_assets)
    fold = train()
    before = read_weights(fold)
    with pytest.raises(InputError, match="finished run"):
        train()
    prepare(phantom_assets, seed=5)
    with pytest.raises(InputError, match="other inputs"):
        train(continue_training=True)
    assert are_weights_equal(read_weights(fold), before)


def test_a_ct_window_is_kept_for_ct_and_never_clips_mri(phantom_assets, workspace):
    # Even when the dataset.json was copied from the source's.
    write_json(workspace.mr / "dataset.json", read_json(workspace.ct / "dataset.json"))
    for dataset, scheme in ((workspace.ct, "CTNormalization"), (workspace.mr, "ZScoreNormalization")):
        prepare(phantom_assets, dataset.name)
        plans = read_plans(workspace, dataset)
        assert plans["configurations"]["3d_small"]["normalization_schemes"] == [scheme]
    cases = PreprocessedDataset(workspace.preprocessed / workspace.mr.name, Storage(**plans["mlm"]["storage"]))
    raw = read_voxels(workspace.mr / "imagesTr" / "mr_00_0000.nii.gz", "RAS")
    assert np.allclose(cases.load_case("mr_00").image.data[0], (raw - raw.mean()) / raw.std(), atol=1e-4)


def test_stock_preprocessed_data_is_reused_unless_it_is_stale_or_label_dependent(phantom_assets, workspace):
    prepare(phantom_assets, plans_name="nnUNetMLMOwnData", steps=0)
    preprocess_small_configuration(902)
    directory = workspace.preprocessed / workspace.mr.name
    before = hash_files(directory)
    prepare(phantom_assets, steps=0)
    assert read_plans(workspace, workspace.mr)["mlm"]["storage"]["data_identifier"] == "nnUNetPlans_3d_small"
    reused, separate = train(), train(plans="nnUNetMLMOwnData")
    assert before.items() <= hash_files(directory).items()
    for path in (separate / "validation").glob("*.nii.gz"):
        assert (read_voxels(path) == read_voxels(reused / "validation" / path.name)).mean() > 0.99

    stock_plans = read_json(directory / "nnUNetPlans.json")
    masked = read_json(directory / "nnUNetPlans.json")
    masked["configurations"]["3d_small"]["use_mask_for_norm"] = [True]
    write_json(directory / "nnUNetPlans.json", masked)
    prepare(phantom_assets)
    assert read_plans(workspace, workspace.mr)["mlm"]["storage"]["data_identifier"].startswith("nnUNetMLMData_")

    write_json(directory / "nnUNetPlans.json", stock_plans)
    shutil.copyfile(workspace.mr / "imagesTr/mr_01_0000.nii.gz", workspace.mr / "imagesTr/mr_00_0000.nii.gz")
    prepare(phantom_assets)
    assert read_plans(workspace, workspace.mr)["mlm"]["storage"]["data_identifier"].startswith("nnUNetMLMData_")


def test_stock_training_works_after_adaptation(phantom_assets, workspace, monkeypatch):
    keep_first_cases(workspace.ct, 1)
    before = hash_files(workspace.ct) | hash_files(workspace.preprocessed)
    prepare(phantom_assets, 901)
    train(901)
    assert before.items() <= (hash_files(workspace.ct) | hash_files(workspace.preprocessed)).items()
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    stock = get_trainer_from_args("901", "3d_small", "all", "nnUNetTrainer", device=torch.device("cpu"))
    stock.num_epochs = stock.num_iterations_per_epoch = stock.num_val_iterations_per_epoch = 1
    stock.run_training()
    assert Path(stock.output_folder, "checkpoint_final.pth").is_file()


def test_a_checkpoint_that_would_run_code_is_rejected(phantom_assets, workspace, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source = shutil.copytree(phantom_assets.source, tmp_path / "source")
    torch.save({"network_weights": Payload()}, source / "fold_all" / "checkpoint_final.pth")
    with pytest.raises(InputError, match="could run code"):
        nnunet_mlm.prepare(902, source=source, prior=phantom_assets.paper_prior)
    assert not (tmp_path / "ran").exists()
