"""More cases, and more classes."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

import nnunet_mlm
from benchmarks.speed.large_inputs import (
    copy_geometry,
    create_standard_source,
    paint_labels,
    read_enlarged,
    write_image,
)
from benchmarks.speed.measurement import Cost, Row, measure_command
from benchmarks.tasks import read_labels
from nnunet_mlm.data.phantoms import write_phantoms
from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.io.files import write_json
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from nnunet_mlm.nnunet.paths import RAW, RESULTS, get_root_directory, use_workspace

SMALL_CASE_COUNT = 10
_SLABS_PER_ORGAN = 9


def measure_case_scaling(task, data, directory):
    """On phantoms, from the start to the report."""
    costs = []
    with use_workspace(directory):
        for number, count in ((1, SMALL_CASE_COUNT), (2, 10 * SMALL_CASE_COUNT)):
            write_phantoms(get_root_directory(RAW) / f"Dataset00{number}_Phantoms", "MR", count, seed=0)
            nnunet_mlm.prepare(number, source=task.model, prior=task.get_prior(), steps=40)
            run_cost = measure_command("nnunet-mlm", "train", number)
            (path,) = get_root_directory(RESULTS).glob(f"Dataset00{number}_*/*/fold_all/checkpoint_final.pth")
            costs.append(
                Cost(sum(epoch["seconds"] for epoch in read_checkpoint(path)["mlm"]["history"]) / 40, run_cost.gib)
            )
    yield Row(
        f"a step of `nnunet-mlm train`, {10 * SMALL_CASE_COUNT} cases",
        f"{SMALL_CASE_COUNT} cases",
        *costs,
        "40 steps, labeling included",
    )


def _split_organs(mask):
    """Each organ is cut into slabs, with a label each."""
    voxels = sitk.GetArrayFromImage(mask)
    slabs = np.zeros_like(voxels)
    for label in compute_label_boxes(voxels):
        indices = np.flatnonzero(voxels == label)
        slabs.flat[indices] = (
            (label - 1) * _SLABS_PER_ORGAN + 1 + np.arange(len(indices)) * _SLABS_PER_ORGAN // len(indices)
        )
    return copy_geometry(mask, slabs)


def measure_class_scaling(task, data, directory):
    """One round with one view, and two steps: more of either would only repeat them."""
    dataset = data / "nnUNet_raw" / "Dataset511_AbdomenShapes"
    names = [f"{organ}_{slab}" for organ in read_labels(dataset).organs for slab in range(_SLABS_PER_ORGAN)]
    organs = {name: label for label, name in enumerate(names, 1)}
    write_json(directory / "masks" / "dataset.json", {"labels": {"background": 0} | organs})
    for path in sorted((dataset / "labelsTr").iterdir())[:3]:
        write_image(_split_organs(sitk.ReadImage(path)), last := directory / "masks" / "labelsTr" / path.name)
    scan = paint_labels(read_enlarged(last), len(organs))
    write_image(scan, directory / "scans" / "large.nii")
    source = create_standard_source(task.model, scan.GetSpacing(), organs=organs, stub=True)
    replace(source, mirror_axes=()).copy_to(directory / "source")  # TotalSegmentator's do not mirror either.
    (directory / "short.yaml").write_text("extends: default\nadaptation: {rounds: 1, first_views: [{high: 1}]}")

    prior = directory / "prior.safetensors"
    cost = measure_command("nnunet-mlm", "train-prior", directory / "masks", "--out", prior, "--steps", 10)
    yield Row(f"`train-prior`, {len(organs)} classes, 10 steps", "", None, cost)
    inputs = ("--source", directory / "source", "--images", directory / "scans", "--prior", prior)
    cost = measure_command(
        "nnunet-mlm", "adapt", *inputs, "--recipe", directory / "short.yaml", "--steps", 2, "--out", directory / "run"
    )
    yield Row(f"`adapt`, {len(organs)} classes, a large scan, 2 steps", "", None, cost)
