"""`prepare` and `adapt`: adaptation through `nnUNetv2_train`, or in one call."""

import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import lock_directory, read_json, write_json
from nnunet_mlm.io.outputs import OutputDirectory, remove_matching_files
from nnunet_mlm.migrations.recipes import EARLIER_DEFAULT_RECIPE
from nnunet_mlm.nnunet.adaptation_trainer import nnUNetTrainerMLMAdapt
from nnunet_mlm.nnunet.base_trainer import format_train_command, run_or_resume
from nnunet_mlm.nnunet.evaluation import score_against_sibling_masks
from nnunet_mlm.nnunet.model_archive import open_source
from nnunet_mlm.nnunet.paths import (
    MODEL_FILES,
    PREPROCESSED,
    RESULTS,
    WORKSPACE_FILES,
    find_dataset,
    find_dataset_directory,
    get_root_directory,
    use_workspace,
)
from nnunet_mlm.nnunet.plans import ADAPT_PLANS, check_plans_name
from nnunet_mlm.nnunet.preparation import AdaptationInputs, prepare_adaptation
from nnunet_mlm.nnunet.target_dataset import TargetDataset
from nnunet_mlm.runtime.devices import use_device
from nnunet_mlm.workflows.validation import AdaptationOptions, StrPath, check_inputs

_RESULT_NAMES = ("model", "report.html", "scores.csv", "predictions")
_FINAL_CHECKPOINT = "model/fold_all/checkpoint_final.pth"  # Written last, so it marks a finished run.
_TARGET_DATASET_NAME = "Dataset000_Target"


def prepare(
    dataset: int | str,
    *,
    source: StrPath,
    prior: StrPath | None = None,
    masks: StrPath | None = None,
    fold: int | str | None = None,
    source_data: StrPath | None = None,
    new_organs: StrPath | None = None,
    target_labels: StrPath | None = None,
    all_folds: bool = False,
    source_orientation: str | None = None,
    organ_map: Mapping[str, str] | None = None,
    recipe: StrPath | None = None,
    steps: int | None = None,
    seed: int | None = None,
    plans_name: str = ADAPT_PLANS,
    device: str | None = None,
) -> str:
    """Preprocess a raw dataset, which needs no labels, and write the plans for `nnUNetTrainerMLMAdapt`.

    Args:
        dataset: A dataset's number or name in `nnUNet_raw`.
        source: A trained nnU-Net's model directory, or its zip.
        prior: A prior file, or the results directory that contains it.
        masks: Instead of `prior`: a directory with `dataset.json` and `labelsTr` to train a prior on.
            Without either, the prior learns from the source's own predictions.
        fold: The source's fold to adapt. The first pseudo-labels come from all of its folds.
        source_data: The source's labeled raw dataset, to replay during adaptation.
        new_organs: A labeled raw dataset with organs to add to the model.
        target_labels: A dataset with masks of a few target scans, to train on.
        all_folds: Whether to adapt every fold of the source, and so keep its ensemble.
        source_orientation: The orientation code of the source's training scans, such as `LPS`. Default: inferred.
        organ_map: Pairs of names for one organ.
        recipe: A built-in recipe's name, or a YAML file.
        steps: The number of training steps. Default: the recipe's.
        seed: The random seed. Default: the recipe's.
        plans_name: The name of the plans file. Runs under different names do not replace each other.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available.

    Returns:
        The `nnUNetv2_train` command that adapts `source` to the dataset.
    """
    check_plans_name(plans_name)
    loaded_recipe = load_recipe(recipe, adaptation_steps=steps, seed=seed)
    raw_directory = find_dataset(dataset)
    directory = get_root_directory(PREPROCESSED) / raw_directory.name
    options = AdaptationOptions(
        prior, masks, source_data, new_organs, target_labels, source_orientation, dict(organ_map or {}), all_folds
    )
    has_steps = loaded_recipe.adaptation.steps != 0
    with use_device(device) as selected_device, open_source(Path(source), fold) as source_model, ExitStack() as locks:
        target = TargetDataset.inspect(
            raw_directory / "imagesTr", source_model, raw_directory / "dataset.json", has_steps=has_steps
        )
        pending_inputs = check_inputs(target, source_model, loaded_recipe, directory / "nnUNetMLMPriors", options)
        # Preparation replaces the data of any active run under `plans_name`, so lock the folds too.
        results_directory = find_dataset_directory(RESULTS, raw_directory.name)
        fold_directories = results_directory.glob(f"*__{plans_name}__*/fold_*") if results_directory else ()
        for locked_directory in (directory, *fold_directories):
            locks.enter_context(lock_directory(locked_directory))
        prepare_adaptation(raw_directory.name, plans_name, pending_inputs.resolve(selected_device))
    return format_train_command(
        dataset, source_model.configuration_name, nnUNetTrainerMLMAdapt, plans_name, selected_device
    )


def adapt(
    *,
    source: StrPath,
    images: StrPath,
    out: StrPath,
    prior: StrPath | None = None,
    masks: StrPath | None = None,
    fold: int | str | None = None,
    source_data: StrPath | None = None,
    new_organs: StrPath | None = None,
    target_labels: StrPath | None = None,
    all_folds: bool = False,
    source_orientation: str | None = None,
    organ_map: Mapping[str, str] | None = None,
    recipe: StrPath | None = None,
    steps: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Path:
    """Adapt `source` to a directory of scans, and segment them. Repeating the call resumes an interrupted run.

    Args:
        source: A trained nnU-Net's model directory, or its zip.
        images: A directory of unlabeled scans.
        out: The output directory.
        prior: A prior file, or the results directory that contains it.
        masks: Instead of `prior`: a directory with `dataset.json` and `labelsTr` to train a prior on.
            Without either, the prior learns from the source's own predictions.
        fold: The source's fold to adapt. The first pseudo-labels come from all of its folds.
        source_data: The source's labeled raw dataset, to replay during adaptation.
        new_organs: A labeled raw dataset with organs to add to the model.
        target_labels: A dataset with masks of a few target scans, to train on.
        all_folds: Whether to adapt every fold of the source, and so keep its ensemble.
        source_orientation: The orientation code of the source's training scans, such as `LPS`. Default: inferred.
        organ_map: Pairs of names for one organ.
        recipe: A built-in recipe's name, or a YAML file.
        steps: The number of training steps. Default: the recipe's.
        seed: The random seed. Default: the recipe's.
        overwrite: Whether to replace an earlier result.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available.

    Returns:
        `out`, which contains `model`, `predictions`, `report.html` and `scores.csv`.
    """
    out = Path(out)
    loaded_recipe = load_recipe(recipe, adaptation_steps=steps, seed=seed)
    outputs = OutputDirectory(out)
    paths = (source, images, prior, masks, source_data, new_organs, target_labels)
    _check_inputs_outside(out, [Path(path) for path in paths if path])
    _read_run_digest(out)  # Rejects another tool's outputs before anything is written.
    options = AdaptationOptions(
        prior, masks, source_data, new_organs, target_labels, source_orientation, dict(organ_map or {}), all_folds
    )
    with use_device(device) as selected_device, open_source(Path(source), fold) as source_model:
        target = TargetDataset.inspect(Path(images), source_model, has_steps=loaded_recipe.adaptation.steps != 0)
        pending_inputs = check_inputs(target, source_model, loaded_recipe, out / "priors", options)
        with lock_directory(out):
            inputs = pending_inputs.resolve(selected_device)
            if not overwrite and (run_digest := _read_run_digest(out)) not in (None, inputs.digest):
                earlier = load_recipe(recipe, adaptation_steps=steps, seed=seed, default=EARLIER_DEFAULT_RECIPE)
                if (earlier_inputs := replace(inputs, recipe=earlier)).digest == run_digest:
                    inputs = earlier_inputs
            if _claim_directory(outputs, inputs, overwrite):
                _run_adaptation(inputs, Path(images), outputs, selected_device)
            remove_matching_files(out / "work", WORKSPACE_FILES)
    return out


def _check_inputs_outside(out: Path, inputs: list[Path]) -> None:
    for output in (out / name for name in (*_RESULT_NAMES, "work")):
        if any(path.resolve().is_relative_to(output.resolve()) for path in inputs):
            raise InputError(f"{output} contains one of this run's inputs. Choose another --out.")


def _read_run_digest(out: Path) -> str | None:
    """Return the digest of the run in `out`, or None. Raises `InputError` for another tool's outputs."""
    path = out / "run.json"
    if path.exists():
        record = read_json(path)
        run_digest = record["identity"] if isinstance(record, dict) and set(record) == {"identity"} else None
        if isinstance(run_digest, str) and re.fullmatch("[0-9a-f]{64}", run_digest):
            return run_digest
    for name in ("run.json", *_RESULT_NAMES, "work"):
        if (out / name).exists():
            raise InputError(f"{out / name} exists, and nnunet-mlm did not write it. Choose another --out.")
    return None


def _claim_directory(outputs: OutputDirectory, inputs: AdaptationInputs, overwrite: bool) -> bool:
    """Delete the outputs of an earlier run, and return whether this run is incomplete."""
    out = outputs.path
    is_other_run = _read_run_digest(out) not in (None, inputs.digest)
    if is_other_run and not overwrite:
        raise InputError(f"{out} holds a run with other inputs or settings. Choose another --out, or add --overwrite.")
    is_finished = (out / _FINAL_CHECKPOINT).is_file()
    if is_finished and not overwrite and (out / "predictions").is_dir():
        return False
    outputs.create_missing_manifest(["model", "predictions"])
    masks = [f"predictions/{name}{extension}" for name, extension in inputs.target.extensions.items()]
    metadata = [f"{directory}/{name}.json" for directory in ("model", "predictions") for name in ("plans", "dataset")]
    outputs.check_writable(["report.html", "scores.csv", _FINAL_CHECKPOINT, *metadata, *masks], overwrite=True)
    outputs.remove_owned_files(_RESULT_NAMES)
    # A command with --overwrite resumes its own unfinished run, as a command without it does.
    if is_other_run or is_finished:
        remove_matching_files(out / "work", WORKSPACE_FILES)
    write_json(out / "run.json", {"identity": inputs.digest})
    return True


def _run_adaptation(inputs: AdaptationInputs, images: Path, outputs: OutputDirectory, device: torch.device) -> None:
    with use_workspace(outputs.path / "work"):
        plans = prepare_adaptation(_TARGET_DATASET_NAME, ADAPT_PLANS, inputs) | {"continue_training": True}
        trainer = nnUNetTrainerMLMAdapt(plans, inputs.source.configuration_name, "all", {}, device)
        run_or_resume(trainer)
        with outputs.stage_files() as staging:
            trainer.write_predictions(staging / "predictions")
            labels, aliases = inputs.source.labels, inputs.organ_map
            trainer.write_report(staging, score_against_sibling_masks(staging / "predictions", labels, images, aliases))
    model_directory = trainer.fold_directory.parent
    with outputs.stage_files() as staging:
        for path in (path for pattern in MODEL_FILES for path in model_directory.glob(pattern)):
            destination = staging / "model" / path.relative_to(model_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
