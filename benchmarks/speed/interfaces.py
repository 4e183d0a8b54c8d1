"""One short job through nnU-Net's command, ours and Python, and `compare` beside nnU-Net's evaluator."""

import shlex
from functools import partial

import numpy as np
import SimpleITK as sitk

import nnunet_mlm
from benchmarks.speed.large_inputs import copy_geometry, read_enlarged, write_image
from benchmarks.speed.measurement import Cost, Row, measure_command, measure_function, time_call
from benchmarks.tasks import link_cases, list_cases, read_labels
from nnunet_mlm.nnunet.paths import RAW, get_root_directory, use_workspace

STEP_COUNT = 20
SCAN_COUNT = 2


def _measure_nnunet_route(preparation, get_command):
    """nnU-Net's route is two commands."""
    first, second = measure_command("nnunet-mlm", *preparation), measure_command(*shlex.split(get_command()))
    return Cost(first.seconds + second.seconds, max(first.gib, second.gib))


def measure_trainers(task, data, directory):
    prior = task.get_prior()
    with use_workspace(directory):
        masks = link_cases(task.source, list_cases(task.source), get_root_directory(RAW) / "Dataset001_Masks")
        scans = (
            link_cases(task.target, list_cases(task.target)[:SCAN_COUNT], get_root_directory(RAW) / "Dataset002_Scans")
            / "imagesTr"
        )
        model = {"source": task.model, "prior": prior, "steps": STEP_COUNT}
        model_arguments = [word for name, value in model.items() for word in (f"--{name}", value)]
        for title, baseline_cost, arguments, function in (
            (
                "`train-prior`",
                _measure_nnunet_route(
                    ("prepare-prior", 1, "--steps", STEP_COUNT), partial(nnunet_mlm.prepare_prior, 1, steps=STEP_COUNT)
                ),
                ("train-prior", masks, "--steps", STEP_COUNT, "--out", directory / "command.safetensors"),
                partial(nnunet_mlm.train_prior, masks, directory / "python.safetensors", steps=STEP_COUNT),
            ),
            (
                f"`adapt`, {SCAN_COUNT} scans",
                _measure_nnunet_route(("prepare", 2, *model_arguments), partial(nnunet_mlm.prepare, 2, **model)),
                ("adapt", "--images", scans, *model_arguments, "--out", directory / "command"),
                partial(nnunet_mlm.adapt, images=scans, out=directory / "python", **model),
            ),
        ):
            baseline = "through `nnUNetv2_train`"
            yield Row(
                f"{title}, {STEP_COUNT} steps, command",
                baseline,
                baseline_cost,
                measure_command("nnunet-mlm", *arguments),
            )
            yield Row("the same, Python", baseline, baseline_cost, measure_function(time_call, function))


def measure_comparison(task, data, directory):
    """The source's held-out masks, against copies that are moved by a voxel. Only ours measures surfaces."""
    organs = read_labels(task.source).organs
    labels = ",".join(f"{name}={number}" for name, number in organs.items())
    for path in (task.held_out / "labelsTr").iterdir():
        mask = sitk.ReadImage(path)
        for name, image in (
            ("true", mask),
            ("moved", copy_geometry(mask, np.roll(sitk.GetArrayFromImage(mask), 1, 1))),
        ):
            small = write_image(image, directory / "small" / name / path.name) / path.name
            write_image(read_enlarged(small), directory / "large" / name / path.name)
    for size in ("small", "large"):
        true, moved, out = (directory / size / name for name in ("true", "moved", "out"))
        title, baseline = f"`compare`, {len(list_cases(task.held_out))} {size} masks", "`nnUNetv2_evaluate_simple`"
        baseline_cost = measure_command("nnUNetv2_evaluate_simple", true, moved, "-l", *organs.values(), "-np", 2)
        cost = measure_command(
            "nnunet-mlm", "compare", f"moved={moved}", "--reference", true, "--labels", labels, "--out", out
        )
        yield Row(f"{title}, command", baseline, baseline_cost, cost)
        function = partial(nnunet_mlm.compare, {"moved": moved}, reference=true, labels=labels, out=out, overwrite=True)
        yield Row("the same, Python", baseline, baseline_cost, measure_function(time_call, function))
