"""Starting up, `score` and `refine`, and `predict`."""

import shutil
import sys
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

import nnunet_mlm
from benchmarks.methods import METHODS
from benchmarks.runs import build_trainer
from benchmarks.speed.large_inputs import (
    copy_geometry,
    create_standard_source,
    paint_labels,
    read_enlarged,
    write_image,
)
from benchmarks.speed.measurement import Row, measure_command, measure_function, run_in_subprocess, time_call
from benchmarks.tasks import link_cases, list_cases
from nnunet_mlm.io.discovery import find_masks
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.nnunet.base_trainer import run_or_resume
from nnunet_mlm.nnunet.paths import use_workspace
from nnunet_mlm.runtime.devices import select_device
from nnunet_mlm.transforms.corruption import corrupt_labels

MASK_COUNT = 20
_COPY = """
import pathlib, sys, SimpleITK
for path in pathlib.Path(sys.argv[1]).glob("*.nii.gz"):
    SimpleITK.WriteImage(SimpleITK.ReadImage(path), pathlib.Path(sys.argv[2], path.name))
"""


def measure_startup(task, data, directory):
    def measure_median(*arguments, status=0):
        return sorted(measure_command(*arguments, status=status) for _ in range(3))[1]

    baseline_cost = measure_median(sys.executable, "-c", "import nnunetv2.training.nnUNetTrainer.nnUNetTrainer")
    invalid_command = ("nnunet-mlm", "train-prior", "--out", directory / "prior")
    for title, cost in (
        ("`--help`", measure_median("nnunet-mlm", "--help")),
        ("refusing a missing directory", measure_median(*invalid_command, directory / "missing", status=2)),
        ("refusing an unknown recipe", measure_median(*invalid_command, directory, "--recipe", "missing", status=1)),
    ):
        yield Row(title, "importing nnU-Net's trainer", baseline_cost, cost)


def _time_copying(files, out):
    def copy_masks():
        for path in files.glob("*.nii.gz"):
            sitk.WriteImage(sitk.ReadImage(path), out / path.name)

    return time_call(copy_masks, warm_up=True)


def _time_mask_command(name, files, prior, out):
    return time_call(lambda: getattr(nnunet_mlm, name)(files, prior=prior, out=out, overwrite=True), warm_up=True)


def measure_mask_commands(task, data, directory):
    """The source's masks, as they are and enlarged. Every second large one is corrupted."""
    prior, files = (
        task.get_prior(),
        link_cases(task.source, list_cases(task.source)[:MASK_COUNT], directory / "small") / "labelsTr",
    )
    for number, path in enumerate(find_masks(files).values()):
        mask = sitk.ReadImage(path)
        if number % 2:
            mask = copy_geometry(mask, corrupt_labels(sitk.GetArrayFromImage(mask), 4, np.random.default_rng(number)))
        write_image(mask, directory / "temporary" / path.name)
        write_image(read_enlarged(directory / "temporary" / path.name), directory / "large" / path.name)
    shutil.copy(task.source / "dataset.json", directory / "large")
    for size, masks in (("small", files), ("large", directory / "large")):
        title, baseline = f"{len(find_masks(masks))} {size} masks", "SimpleITK reads and writes them"
        in_python = measure_function(_time_copying, masks, directory / "temporary")
        as_command = measure_command(sys.executable, "-c", _COPY, masks, directory / "temporary")
        for name, out in (("score", directory / f"{size}.csv"), ("refine", directory / f"{size}-refined")):
            yield Row(
                f"`{name}`, {title}, Python",
                baseline,
                in_python,
                measure_function(_time_mask_command, name, masks, prior, out),
            )
            cost = measure_command("nnunet-mlm", name, masks, "--prior", prior, "--out", out, "--overwrite")
            yield Row(f"`{name}`, {title}, command", baseline, as_command, cost)


def _export_model(task, directory, target):
    trainer = build_trainer(replace(task, directory=directory), METHODS["z-score"], 0, directory / "run", target)
    run_or_resume(trainer)
    return trainer.fold_directory.parent


def _measure_exported_model(title, task, directory, target):
    """An exported model carries its prior, so `predict` also scores and reports."""
    directory.mkdir(exist_ok=True)
    shutil.copy(task.get_prior(), directory)
    model, _ = run_in_subprocess(_export_model, task, directory, target)
    return compare_prediction_commands(f"with its report, {title}", model, target / "imagesTr", directory)


def measure_prediction(task, data, directory):
    yield _measure_exported_model("12 small scans", task, directory / "small", task.target)
    scan = min((task.held_out / "imagesTr").iterdir())
    write_image(read_enlarged(scan, sitk.sitkLinear), directory / "large" / "imagesTr" / scan.name)
    yield _measure_exported_model("a large scan, small network", task, directory / "large", directory / "large")


def measure_standard_prediction(task, data, directory):
    scan = paint_labels(read_enlarged(min((task.held_out / "labelsTr").iterdir())), 4)[:192, 192:320, 128:256]
    write_image(scan, directory / "imagesTr" / "scan.nii.gz")
    create_standard_source(task.model, scan.GetSpacing(), stub=False).copy_to(directory / "standard")
    standard_task = replace(task, model=directory / "standard")
    yield _measure_exported_model("two tiles of the large network, mirrored", standard_task, directory, directory)


def compare_prediction_commands(title, model, images, directory):
    """Time `predict` beside nnU-Net's command with its default workers, and compare their masks."""
    ours, stock = directory / "ours", directory / "stock"
    cost = measure_command("nnunet-mlm", "predict", "--model", model, "--images", images, "--out", ours, "--overwrite")
    options = ("-i", images, "-o", stock, "-m", model, "-f", "all", "-device", select_device().type)
    with use_workspace(directory):
        baseline_cost = measure_command("nnUNetv2_predict_from_modelfolder", *options)
    equal = min(
        (VolumeReader.open(first).read_labels() == VolumeReader.open(second).read_labels()).mean()
        for first, second in zip(find_masks(ours).values(), find_masks(stock).values(), strict=True)
    )
    remark = f"{equal:.3%} of the worst scan's voxels equal"
    return Row(f"`predict`, {title}", "`nnUNetv2_predict`", baseline_cost, cost, remark)
