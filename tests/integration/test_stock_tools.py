"""nnU-Net's evaluation, postprocessing and ensembling, on our output."""

import shutil

import nibabel
import numpy as np
import pytest
from nnunetv2.ensembling.ensemble import ensemble_folders
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder2
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing_to_folder, determine_postprocessing

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.nnunet.validation_labels import LabelTranslation
from nnunet_mlm.runtime.devices import select_device
from tests.helpers import adapt, keep_first_cases, read_voxels, save_voxels, train


def test_validation_has_the_targets_label_values_and_stock_tools_agree(phantom_assets, workspace, tmp_path):
    keep_first_cases(workspace.ct, 2)
    references = workspace.ct / "labelsTr"
    for path in references.iterdir():
        save_voxels(np.array([0, 3, 0, 2, 1], np.uint8)[read_voxels(path)], path)
    labels = {"background": 0, "Kidney Left": 1, "Kidney Right": 2, "Liver": 3}
    write_json(workspace.ct / "dataset.json", read_json(workspace.ct / "dataset.json") | {"labels": labels})
    nnunet_mlm.prepare(901, source=phantom_assets.source, prior=phantom_assets.prior, steps=0)
    fold = train(901, export_validation_probabilities=True)
    validation = fold / "validation"

    description = str(workspace.ct / "dataset.json"), str(fold.parent / "plans.json")
    compute_metrics_on_folder2(str(references), str(validation), *description, str(tmp_path / "stock.json"), 1)
    plugin, stock = read_json(validation / "summary.json"), read_json(tmp_path / "stock.json")
    assert min(metrics["Dice"] for metrics in stock["mean"].values()) > 0.7
    assert plugin["mean"] == {key: {"Dice": pytest.approx(metrics["Dice"])} for key, metrics in stock["mean"].items()}
    assert plugin["foreground_mean"]["Dice"] == pytest.approx(stock["foreground_mean"]["Dice"])
    probabilities = np.load(validation / "ct_00.npz")["probabilities"]
    assert (probabilities.argmax(0) == read_voxels(validation / "ct_00.nii.gz")).mean() > 0.999
    assert set(np.unique(read_voxels(fold / "predictions/ct_00.nii.gz"))) == {0, 1, 2, 3, 4}

    functions = determine_postprocessing(str(validation), str(references), None, None, 1)
    apply_postprocessing_to_folder(str(validation), str(tmp_path / "processed"), *functions, num_processes=1)
    assert (read_voxels(tmp_path / "processed/ct_00.nii.gz") == read_voxels(validation / "ct_00.nii.gz")).mean() > 0.99


def test_our_probabilities_ensemble_with_a_stock_models_in_either_order(phantom_assets, workspace, tmp_path):
    keep_first_cases(workspace.ct, 2)
    nnunet_mlm.prepare(901, source=phantom_assets.source, prior=phantom_assets.prior, steps=0)
    plugin, stock = train(901, export_validation_probabilities=True) / "validation", tmp_path / "stock"
    predictor = nnUNetPredictor(device=select_device(), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(phantom_assets.source), ("all",))
    stock.mkdir()
    predictor.predict_from_files_sequential(str(workspace.ct / "imagesTr"), str(stock), save_probabilities=True)
    for name, members in (("ours first", [plugin, stock]), ("stock first", [stock, plugin])):
        ensemble_folders(list(map(str, members)), str(tmp_path / name), num_processes=1)
        ensembled = read_voxels(tmp_path / name / "ct_00.nii.gz")
        assert (ensembled == read_voxels(stock / "ct_00.nii.gz")).mean() > 0.999, name


def test_probabilities_of_regions_are_not_saved_under_plain_labels():
    regions = LabelSet({"liver": 1, "tumor": 2}, {"liver": [1, 2], "tumor": [2]})
    translation = LabelTranslation(
        regions, LabelSet.from_values({"tumor": 1, "liver": 2}), {"liver": "liver", "tumor": "tumor"}
    )
    assert translation.translate_labels(np.arange(3)).tolist() == [0, 2, 1]
    with pytest.raises(InputError, match="without --npz"):
        translation.translate_probabilities(np.zeros((2, 1, 1, 1)))


def test_a_prediction_has_both_transforms_of_its_scan(phantom_assets, tmp_path):
    scan = nibabel.load(shutil.copy(phantom_assets.ct / "imagesTr/ct_00_0000.nii.gz", tmp_path))
    scan.set_sform(nibabel.affines.from_matvec(np.eye(3), [40, 0, 0]) @ scan.affine, "aligned")
    (tmp_path / "scans").mkdir()
    scan.to_filename(tmp_path / "scans/ct.nii.gz")
    out = adapt(phantom_assets, tmp_path / "out", images=tmp_path / "scans", steps=0)
    mask = nibabel.load(out / "predictions/ct.nii.gz")
    assert np.allclose([mask.get_sform(), mask.get_qform()], [scan.get_sform(), scan.get_qform()], atol=1e-4)
    assert (out / "predictions/plans.json").is_file()
