"""Unusual scans, end to end through `adapt`."""

import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import nnunet_mlm
from nnunet_mlm.adaptation.pseudo_labels import PseudoLabeler
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.io.files import read_json
from nnunet_mlm.io.volumes import accept_rounded_sforms
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.nnunet.plans import LabeledStorage
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.postprocessing.pseudo_label_filter import PseudoLabelFilter
from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.quality.shape_scorer import ShapeScorer
from tests.helpers import (
    adapt,
    load_model_and_cases,
    read_voxels,
    save_reoriented,
    save_voxels,
    train,
)


def test_each_unusual_scan_gets_an_accurate_mask_on_its_own_grid(phantom_assets, adapted, tmp_path):
    image_voxels, truth = (
        read_voxels(phantom_assets.mr / name) for name in ("imagesTr/mr_00_0000.nii.gz", "labelsTr/mr_00.nii.gz")
    )
    images, padding = tmp_path / "images", ((40, 20), (0, 0), (0, 0))
    expected = dict.fromkeys(["tiny values", "huge values", "oblique", "rounded", "reoriented"], truth)
    expected |= {"cropped": truth[10:26], "long": np.pad(truth, padding), "thick": truth[::2]}
    for name, array in {
        "tiny values": image_voxels * 1e-7,
        "huge values": image_voxels * 1e6,
        "cropped": image_voxels[10:26],
    }.items():
        save_voxels(array, images / f"{name}.nii.gz")
    long_path = save_voxels(np.pad(image_voxels, padding, "edge"), tmp_path / "long" / "long.nii.gz")
    original = sitk.ReadImage(phantom_assets.mr / "imagesTr/mr_00_0000.nii.gz")
    sitk.WriteImage(original[:, :, ::2], images / "thick.mha")
    save_reoriented(phantom_assets.mr / "imagesTr/mr_00_0000.nii.gz", images / "reoriented.nrrd", "IAR")
    original.SetDirection(Rotation.from_euler("xz", [12, 8], degrees=True).as_matrix().ravel())
    sitk.WriteImage(original, images / "oblique.nii")
    skewed = np.diag([-6, -6, 6, 1.0]) + np.eye(4, k=1) * 0.01
    nibabel.Nifti1Image(image_voxels.T, skewed).to_filename(images / "rounded.nii.gz")

    out = adapt(phantom_assets, tmp_path / "out", source=adapted / "model", images=images, steps=4)
    # The source has seen no tile without organs, and must learn to predict none there.
    long_out = adapt(phantom_assets, tmp_path / "long-out", source=adapted / "model", images=long_path.parent, steps=60)
    shutil.copy(long_out / "predictions" / long_path.name, out / "predictions")
    for path in [*images.iterdir(), long_path]:
        with accept_rounded_sforms():
            mask, image = sitk.ReadImage(out / "predictions" / path.name), sitk.ReadImage(path)
            liver = read_voxels(out / "predictions" / path.name) == 1
        for getter in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
            assert np.allclose(getattr(mask, getter)(), getattr(image, getter)(), atol=1e-4), path.name
        assert compute_dice(liver, expected[path.name.split(".")[0]] == 1) > 0.75, path.name


def test_a_patient_with_one_kidney_gets_no_second_in_the_pseudo_labels(phantom_assets, device):
    model, (case, *_) = load_model_and_cases(phantom_assets, device)
    kidney = read_voxels(phantom_assets.ct / "labelsTr" / "ct_00.nii.gz") == 4
    image = case.image.data[:]
    # Replace the left kidney with the median intensity of the surrounding tissue.
    box = np.s_[:, 1:18, 20:32, 26:38]
    assert kidney[box[1:]].sum() > 0.99 * kidney.sum()
    image[box] = np.median(image[box][:, ~kidney[box[1:]]])
    case = replace(case, image=replace(case.image, data=image))
    prior, config = load_prior(phantom_assets.prior).to(device), load_recipe().adaptation
    label_mapping = prior.metadata.match_labels(model.organs, {})
    label_filter = PseudoLabelFilter(prior, label_mapping, config)
    labeler = PseudoLabeler(model, ShapeScorer(prior, label_mapping), label_filter, config)
    labels = labeler.label_case(model.network, case, config.first_views, is_first_round=True)[0]["labels"]
    assert (labels == 4).sum() < 0.1 * kidney.sum()
    assert (labels == 3).sum() > 0.5 * kidney.sum()


def test_a_few_labels_among_unlabeled_scans_are_evaluated_and_a_report_is_written(phantom_assets, workspace):
    for path in sorted((workspace.mr / "labelsTr").iterdir())[2:]:
        path.unlink()
    text = (workspace.mr / "dataset.json").read_text().replace("channel_names", "modality")
    (workspace.mr / "dataset.json").write_text(text, "utf-8-sig")
    masks = shutil.copytree(phantom_assets.ct, workspace.ct.with_name("Dataset905_Floats"))
    for path in (masks / "labelsTr").iterdir():
        save_voxels(read_voxels(path) * np.float32(0.9999), path)
        save_reoriented(path, path, "RIA")
    nnunet_mlm.prepare(
        902,
        source=phantom_assets.source,
        prior=phantom_assets.prior,
        recipe=phantom_assets.recipe,
        steps=2,
        source_data=masks,
    )
    fold = train()
    assert list(read_json(fold / "validation" / "dice_per_case.json")) == ["mr_00", "mr_01"]
    assert "Estimated Dice on 5 scans" in (fold / "report.html").read_text()

    replay = LabeledStorage(**read_json(fold.parent / "plans.json")["mlm"]["replay"])
    replayed = PreprocessedDataset(workspace.preprocessed / workspace.mr.name, replay).read_labels("ct_00")
    assert replayed == pytest.approx(read_voxels(phantom_assets.ct / "labelsTr" / "ct_00.nii.gz", "RAS"))
