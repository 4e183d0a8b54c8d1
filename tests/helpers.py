import hashlib
import locale
import os
import shlex
import shutil
import subprocess
import sys
from itertools import permutations, product
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import run_training

import nnunet_mlm
from nnunet_mlm.data.masks import Mask
from nnunet_mlm.data.phantoms import SPACING
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.metrics.segmentation import compute_overall_mean, score_directory
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from nnunet_mlm.nnunet.model_loading import load_model
from nnunet_mlm.nnunet.plans import Storage
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel

ORIENTATIONS = ["".join(code) for pairs in permutations(["RL", "AP", "SI"]) for code in product(*pairs)]


def run_command(command, *, check=True, **variables):
    """Run an installed command without `nnUNet_extTrainer`, as a user would."""
    arguments = shlex.split(command) if isinstance(command, str) else [str(argument) for argument in command]
    environment = {name: value for name, value in os.environ.items() if name != "nnUNet_extTrainer"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    result = subprocess.run(arguments, env=environment | variables, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def train(dataset=902, fold="all", plans="nnUNetMLMPlans", device="cpu", **options):
    """Run `nnUNetv2_train -tr nnUNetTrainerMLMAdapt` in this process, and return the fold's directory."""
    run_training(str(dataset), "3d_small", fold, "nnUNetTrainerMLMAdapt", plans, device=torch.device(device), **options)
    results = Path(os.environ["nnUNet_results"])  # noqa: SIM112
    return next(results.glob(f"Dataset{dataset}_*/nnUNetTrainerMLMAdapt__{plans}__3d_small/fold_{fold}"))


def read_weights(fold_directory):
    return read_checkpoint(fold_directory / "checkpoint_final.pth")["network_weights"]


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def hash_files(directory):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in directory.rglob("*") if path.is_file()}


def save_reoriented(source, destination, orientation):
    destination.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(source), orientation), destination)


def read_voxels(path, orientation="LPS"):
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), orientation))


def save_voxels(array, path, spacing=SPACING):
    """Write `array` in LPS, the phantoms' orientation, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(np.broadcast_to(spacing, 3).tolist())
    sitk.WriteImage(image, path)
    return path


def save_dicom_series(voxels, directory, spacing, series_number=1, origins=None):
    """Write an axial series, whose file names are not in the order of its slices."""
    directory.mkdir(parents=True, exist_ok=True)
    original_locale = locale.setlocale(locale.LC_ALL)
    for index, plane in enumerate(voxels):
        image = sitk.GetImageFromArray(plane)
        image.SetSpacing(spacing[:2])
        origin = origins[index] if origins else (0, 0, index * spacing[2])
        tags = {
            "0008|0060": "CT",
            "0020|000e": f"2.25.{series_number}",
            "0020|0011": str(series_number),
            "0020|0032": "\\".join(map(str, origin)),
            "0020|0037": "1\\0\\0\\0\\1\\0",
        }
        for key, value in tags.items():
            image.SetMetaData(key, value)
        writer = sitk.ImageFileWriter()
        writer.KeepOriginalImageUIDOn()
        writer.SetFileName(str(directory / f"{index * 37 % 101}-{series_number}.dcm"))
        writer.Execute(image)
    locale.setlocale(locale.LC_ALL, original_locale)  # The DICOM writer resets it, and with it the text encoding.


def read_mask(path, labels):
    reader = VolumeReader.open(path)
    return Mask.from_label_map(reader.read_labels(), reader.grid, labels)


def compute_mean_dice(predictions, dataset):
    labels = LabelSet.read(dataset / "dataset.json")
    return compute_overall_mean(score_directory(predictions, labels, dataset / "labelsTr", labels))


def adapt(phantom_assets, out, **changes):
    """Run `adapt` with the default recipe on the MR phantoms. `changes` override its arguments."""
    options = {
        "source": phantom_assets.source,
        "images": phantom_assets.mr / "imagesTr",
        "prior": phantom_assets.prior,
        "recipe": phantom_assets.recipe,
    }
    return nnunet_mlm.adapt(out=out, **options | {"steps": 2} | changes)


def write_short_recipe(directory, monkeypatch):
    """Write a recipe for untrained networks. It keeps the last student, and float32 decides their near-ties."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    (directory / "short.yaml").write_text("extends: default\nadaptation: {rounds: 1, first_views: [], result: student}")
    return directory / "short.yaml"


def write_student_recipe(phantom_assets, directory):
    """Write the tests' default recipe without model selection, so that a few steps change the exported weights."""
    path = directory / "student.yaml"
    path.write_text(f"extends: {phantom_assets.recipe}\nadaptation: {{result: student}}")
    return path


def keep_first_cases(dataset, case_count):
    """Delete all but the first `case_count` images and masks of a raw dataset."""
    for subdirectory in ("imagesTr", "labelsTr"):
        for path in sorted((dataset / subdirectory).iterdir())[case_count:]:
            path.unlink()
    return dataset


def copy_first_scan(dataset, directory):
    directory.mkdir(parents=True)
    shutil.copy(min((dataset / "imagesTr").iterdir()), directory)
    return directory


def load_model_and_cases(phantom_assets, device):
    """Return the source model and its first three preprocessed cases."""
    source = SourceModel.load(phantom_assets.source)
    storage = Storage.from_plans(source.plans, source.configuration["data_identifier"])
    dataset = PreprocessedDataset(phantom_assets.directory / "nnUNet_preprocessed" / phantom_assets.ct.name, storage)
    cases = [dataset.load_case(name) for name in dataset.names[:3]]
    return load_model(Reorientation.from_orientation(source, "LPS"), device), cases
