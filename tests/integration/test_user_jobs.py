"""The jobs of docs/how-to.md, on phantoms."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.data.phantoms import LABELS, SPACING
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.adaptation_trainer import nnUNetTrainerMLMAdapt
from nnunet_mlm.nnunet.checkpoints import read_checkpoint, write_checkpoint
from nnunet_mlm.nnunet.postprocessing import write_postprocessing
from tests.helpers import (
    adapt,
    are_weights_equal,
    compute_mean_dice,
    copy_first_scan,
    keep_first_cases,
    read_voxels,
    read_weights,
    run_command,
    save_dicom_series,
    save_voxels,
    train,
    write_student_recipe,
)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def create_two_fold_source(phantom_assets, directory):
    source = shutil.copytree(phantom_assets.source, directory)
    checkpoint = read_checkpoint((source / "fold_all").rename(source / "fold_0") / "checkpoint_final.pth")
    weights = {key: weight * 1.01 for key, weight in checkpoint["network_weights"].items()}
    write_checkpoint(source / "fold_1/checkpoint_final.pth", checkpoint | {"network_weights": weights})
    return source


def test_the_how_to_commands_run(phantom_assets, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "how-to.md").read_text()
    recipe, scans = tmp_path / "short.yaml", copy_first_scan(phantom_assets.ct, tmp_path / "scans")
    recipe.write_text(
        f"extends: {phantom_assets.recipe}\nprior: {{steps: 2}}\n"
        "adaptation: {steps: 2, rounds: 1, first_views: [{equalize: true}], result: student}"
    )
    model = create_two_fold_source(phantom_assets, tmp_path / "model")
    shutil.make_archive(tmp_path / "model", "zip", tmp_path, "model")
    corrected = keep_first_cases(shutil.copytree(phantom_assets.ct, tmp_path / "corrected"), 1)
    save_dicom_series(read_voxels(min(scans.iterdir())).astype(np.int16), tmp_path / "dicom/ct_00", [SPACING] * 3)
    paths = {"MODEL": model, "SCANS": scans, "NEW_SCANS": tmp_path / "dicom", "SOURCE_DATASET": corrected}
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    script = script.replace("nnunet-mlm adapt", f"nnunet-mlm adapt --recipe {recipe}")
    variables = {name: str(path) for name, path in paths.items()} | {"PRIOR": str(phantom_assets.prior)}
    output = run_command(["bash", "-ec", f"cd {tmp_path}\n{script}"], **variables).stdout

    for phase in ("Predicting masks: 0/1", "Preprocessing: 0/1", "will take roughly 0:", "Labeling: 0/1"):
        assert phase in output
    assert compute_mean_dice(tmp_path / "january", phantom_assets.ct) > 0.7
    assert len(read_rows(tmp_path / "january/scores.csv")) == len(read_rows(tmp_path / "scores.csv")) == 4
    assert "trained on the masks of ct_00" in (tmp_path / "round2/report.html").read_text()
    assert float(re.search(r"replayed source scans: (\S+) before", output)[1]) > 0.8
    assert 'id="source-dice"' in (tmp_path / "both/report.html").read_text()
    assert (tmp_path / "ensemble/model/fold_1/checkpoint_final.pth").is_file()


def test_predict_repeats_the_adaptations_masks_with_its_prior(phantom_assets, adapted, tmp_path):
    options = {"model": adapted / "model", "images": copy_first_scan(phantom_assets.mr, tmp_path / "scans")}
    out = nnunet_mlm.predict(out=tmp_path / "out", **options)
    mask = read_voxels(out / "mr_00.nii.gz")
    assert np.array_equal(mask, read_voxels(adapted / "predictions/mr_00.nii.gz"))
    volumes = {row["organ"]: float(row["volume_ml"]) for row in read_rows(out / "scores.csv")}
    assert volumes == pytest.approx({name: (mask == LABELS[name]).sum() * 0.216 for name in [*LABELS][1:]}, rel=0.02)
    with pytest.raises(InputError, match="add --overwrite"):
        nnunet_mlm.predict(out=out, **options)
    (out / "mr_00.nii.gz").write_text("corrected")
    with pytest.raises(InputError, match="never replaced"):
        nnunet_mlm.predict(out=out, overwrite=True, **options)


def test_the_image_exposes_a_plausible_mask_that_misses_its_organ(phantom_assets, tmp_path):
    scan = phantom_assets.mr / "imagesTr/mr_00_0000.nii.gz"
    labels = read_voxels(phantom_assets.mr / "labelsTr/mr_00.nii.gz")
    for name, shift in (("true", 0), ("moved", 4)):
        save_voxels(np.roll(labels, shift, 1), tmp_path / f"masks/{name}.nii.gz")
        save_voxels(read_voxels(scan), tmp_path / f"scans/{name}.nii.gz")

    def compute_gap(**options):
        rows = nnunet_mlm.score(tmp_path / "masks", prior=phantom_assets.prior, labels=LABELS, **options)
        return np.mean([row.score if row.case == "true" else -row.score for row in rows]) * 2

    assert abs(compute_gap()) < 0.05
    assert compute_gap(images=tmp_path / "scans") > 0.15
    with pytest.raises(InputError, match="no scan for the masks moved, true"):
        compute_gap(images=phantom_assets.mr / "imagesTr")
    (tmp_path / "masks/moved.nii.gz").unlink()
    (tmp_path / "scans/true.nii.gz").unlink()
    with pytest.raises(InputError, match="no scan for the masks true"):
        compute_gap(images=tmp_path / "scans")


def test_target_labels_replace_pseudo_labels_and_are_not_scored(phantom_assets, workspace, tmp_path):
    keep_first_cases(workspace.mr, 2)
    liver = read_voxels(workspace.mr / "labelsTr/mr_01.nii.gz") == 1
    save_voxels(liver * np.uint8(9), tmp_path / "partial/mr_01.seg.nrrd")
    write_json(tmp_path / "partial/dataset.json", {"labels": {"background": 0, "spleen": 5, "Liver": 9}})
    options = {"source": phantom_assets.source, "prior": phantom_assets.prior, "recipe": phantom_assets.recipe}
    nnunet_mlm.prepare(902, target_labels=tmp_path / "partial", steps=2, **options)
    plans = read_json(workspace.preprocessed / workspace.mr.name / "nnUNetMLMPlans.json") | {"continue_training": False}
    trainer = nnUNetTrainerMLMAdapt(plans, "3d_small", "all", {}, torch.device("cpu"))
    trainer.run_training()
    trainer.perform_actual_validation()

    case = trainer.training.labeled_data.target_cases["mr_01"]
    assert (case.unlabeled_organs, (case.labels.data[:] == 1).sum()) == ([2, 3, 4], liver.sum())
    assert list(trainer.training.pseudo_labels) == [0]
    assert not trainer.training.is_source_kept
    assert "True Dice on the 1 with masks" in (trainer.fold_directory / "report.html").read_text()

    (tmp_path / "partial/mr_01.seg.nrrd").rename(tmp_path / "partial/other.nrrd")
    with pytest.raises(InputError, match="masks without a scan of their name: other"):
        nnunet_mlm.prepare(902, target_labels=tmp_path / "partial", **options)


def test_every_fold_is_adapted_and_the_postprocessing_is_carried_over(phantom_assets, workspace, tmp_path):
    keep_first_cases(workspace.mr, 1)
    source = create_two_fold_source(phantom_assets, tmp_path / "source")
    write_postprocessing([[1, 2, 3, 4]], source / "crossval_results_folds_0_1")
    options = {"prior": phantom_assets.prior, "recipe": write_student_recipe(phantom_assets, tmp_path), "steps": 3}
    nnunet_mlm.prepare(902, source=source, all_folds=True, source_orientation="RAS", **options)
    with pytest.raises(InputError, match="Train the fold `all`"):
        train(fold=0)
    model = train().parent
    for fold in ("fold_0", "fold_1"):
        assert not are_weights_equal(read_weights(model / fold), read_weights(source / fold))
    assert not are_weights_equal(read_weights(model / "fold_0"), read_weights(model / "fold_1"))

    out = nnunet_mlm.predict(model=model, images=workspace.mr / "imagesTr", out=tmp_path / "out")
    raw, processed = (read_voxels(path / "mr_00.nii.gz") for path in (model / "fold_all/validation", out))
    assert 0 < np.count_nonzero(processed) < np.count_nonzero(raw)
    assert np.array_equal(raw[processed > 0], processed[processed > 0])
    with pytest.raises(InputError, match="has one trained fold"):
        adapt(phantom_assets, tmp_path / "single", all_folds=True)
