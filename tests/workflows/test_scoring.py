"""`score` and `refine`."""

import csv

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import binary_dilation, binary_erosion

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.data.phantoms import LABELS, generate_phantom
from nnunet_mlm.io.files import write_json
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.prior.serialization import read_metadata
from nnunet_mlm.transforms.corruption import corrupt_labels
from tests.helpers import ORIENTATIONS, read_voxels, save_voxels

KIDNEY = LABELS["right_kidney"]


def generate_labels(seed=9):
    return generate_phantom("CT", np.random.default_rng(seed))[1]


def replace_kidney(mask):
    return np.where(mask, KIDNEY, np.where(generate_labels() == KIDNEY, 0, generate_labels())).astype(np.uint8)


def compute_score_rows(phantom_assets, directory, **options):
    options.setdefault("labels", LABELS)
    return {(row.case, row.organ): row for row in nnunet_mlm.score(directory, prior=phantom_assets.prior, **options)}


def test_the_score_correlates_with_dice_and_refine_raises_it(phantom_assets, tmp_path):
    for seed in range(12):
        save_voxels(
            corrupt_labels(generate_labels(seed), 4, np.random.default_rng(seed)), tmp_path / "masks" / f"{seed}.nii.gz"
        )
    nnunet_mlm.refine(tmp_path / "masks", prior=phantom_assets.prior, out=tmp_path / "refined", labels=LABELS)
    rows = compute_score_rows(phantom_assets, tmp_path / "masks").values()

    def compute_true_dice(directory):
        masks = (
            (read_voxels(directory / f"{row.case}.nii.gz"), generate_labels(int(row.case)), LABELS[row.organ])
            for row in rows
        )
        return [compute_dice(mask == label, reference == label) for mask, reference, label in masks]

    assert np.corrcoef([row.score for row in rows], compute_true_dice(tmp_path / "masks"))[0, 1] > 0.75
    assert np.mean(compute_true_dice(tmp_path / "refined")) > np.mean(compute_true_dice(tmp_path / "masks")) + 0.01


def test_each_kind_of_error_has_its_reason(phantom_assets, tmp_path):
    kidney = generate_labels() == KIDNEY
    center_index = int(np.nonzero(kidney)[0].mean())
    corrupted = {
        "missing": replace_kidney(False),
        "fragmented": replace_kidney(kidney | np.roll(kidney, -16, 1)),
        "cut by the scan's edge": generate_labels()[center_index + 1 :],
        "too large": replace_kidney(binary_dilation(kidney, iterations=3)),
        "too small": replace_kidney(kidney & np.roll(kidney, 3, 2)),
        "wrong place": replace_kidney(np.roll(kidney, (0, -14, 9), (0, 1, 2))),
    }
    for name, labels in (corrupted | {"good": generate_labels()}).items():
        save_voxels(labels, tmp_path / f"{name}.nii.gz")
    rows = {
        case: row
        for (case, organ), row in compute_score_rows(phantom_assets, tmp_path).items()
        if organ == "right_kidney"
    }
    assert (rows["good"].reason, rows["missing"].score) == ("", 0)
    assert {name: rows[name] for name in corrupted if name not in rows[name].reason} == {}


@settings(max_examples=8)
@given(st.sampled_from(ORIENTATIONS), st.sampled_from([".nii", ".nii.gz", ".nrrd", ".mha"]), st.integers(0, 99))
def test_score_and_refine_are_invariant_to_orientation_and_format(
    phantom_assets, tmp_path_factory, orientation, extension, seed
):
    masks, out = tmp_path_factory.mktemp("masks"), tmp_path_factory.mktemp("out")
    clean = save_voxels(corrupt_labels(generate_labels(seed), 4, np.random.default_rng(seed)), masks / "clean.nii.gz")
    other = masks / f"é b.1{extension}"
    sitk.WriteImage(sitk.Cast(sitk.DICOMOrient(sitk.ReadImage(clean), orientation), sitk.sitkFloat32), other)
    first, second = np.reshape([row.score for row in compute_score_rows(phantom_assets, masks).values()], (2, -1))
    assert second == pytest.approx(first, abs=0.02)
    nnunet_mlm.refine(masks, prior=phantom_assets.prior, out=out, labels=LABELS)
    assert (read_voxels(out / clean.name) == read_voxels(out / other.name)).mean() > 0.999
    for getter in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection", "GetPixelID"):
        assert getattr(sitk.ReadImage(out / other.name), getter)() == getattr(sitk.ReadImage(other), getter)()


def test_a_whole_body_scan_scores_as_its_abdomen_does(phantom_assets, tmp_path):
    save_voxels(generate_labels(), tmp_path / "abdomen.nii.gz")
    save_voxels(np.pad(generate_labels(), ((170, 70), (0, 0), (0, 0))), tmp_path / "body.nii.gz")
    abdomen, body = np.reshape([row.score for row in compute_score_rows(phantom_assets, tmp_path).values()], (2, -1))
    assert body == pytest.approx(abdomen, abs=0.05)


def test_an_organ_that_always_touches_the_border_is_not_penalized(phantom_assets, tmp_path):
    for seed in range(3):
        save_voxels(generate_labels(seed)[:22], tmp_path / "labelsTr" / f"{seed}.nii.gz")
    write_json(tmp_path / "dataset.json", {"labels": LABELS})
    prior = nnunet_mlm.train_prior(tmp_path, tmp_path / "prior", recipe="paper", steps=1)
    assert [organ.border_fraction for organ in read_metadata(prior).organs[:2]] == [1, 1]
    assert "cut" in compute_score_rows(phantom_assets, tmp_path / "labelsTr")["0", "liver"].reason
    assert nnunet_mlm.score(tmp_path / "labelsTr", prior=prior)[0].reason == ""


def test_the_table_has_its_columns_and_keeps_names_as_text(phantom_assets, tmp_path):
    save_voxels(generate_labels(), tmp_path / "masks" / "=cmd(),x.nii.gz")
    nnunet_mlm.score(tmp_path / "masks", prior=phantom_assets.paper_prior, out=tmp_path / "scores.csv", labels=LABELS)
    header, first, *others = csv.reader((tmp_path / "scores.csv").read_text().splitlines())
    assert (header, first[:2], len(others)) == (["case", "organ", "score", "reason"], ["'=cmd(),x", "liver"], 3)
    with pytest.raises(InputError, match="--overwrite"):
        nnunet_mlm.score(tmp_path / "masks", prior=phantom_assets.prior, out=tmp_path / "scores.csv", labels=LABELS)


def test_a_size_that_all_organs_share_is_no_fault(phantom_assets, tmp_path):
    labels = read_voxels(phantom_assets.mr / "labelsTr/mr_00.nii.gz")
    eroded = labels * binary_erosion(labels > 0, iterations=2)
    for name, voxels, spacing in (("adult", labels, 6), ("child", labels, 4), ("eroded", eroded, 6)):
        save_voxels(voxels, tmp_path / f"{name}.nii.gz", spacing)
    rows = nnunet_mlm.score(tmp_path, prior=phantom_assets.prior, labels=phantom_assets.mr / "dataset.json")
    adult, child, eroded = np.reshape([row.score for row in rows], (3, 4))
    assert child == pytest.approx(adult, abs=0.05)
    assert eroded.mean() < adult.mean() - 0.2
