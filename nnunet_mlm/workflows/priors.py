"""`prepare-prior` and `train-prior`: prior training through `nnUNetv2_train`, or in one call."""

import shutil
from pathlib import Path

import torch

from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.masks import MaskDataset
from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import compute_digest, lock_directory, write_atomically
from nnunet_mlm.io.outputs import remove_matching_files
from nnunet_mlm.nnunet.base_trainer import format_train_command, run_or_resume
from nnunet_mlm.nnunet.paths import WORKSPACE_FILES, find_dataset, use_workspace
from nnunet_mlm.nnunet.plans import (
    PRIOR_CONFIGURATION,
    PRIOR_PLANS,
    PriorRun,
    check_plans_name,
    create_prior_plans,
    write_plans,
)
from nnunet_mlm.nnunet.prior_trainer import nnUNetTrainerMLM
from nnunet_mlm.prior.fine_tuning import FINE_TUNING_STEPS
from nnunet_mlm.prior.serialization import PRIOR_FILE_NAME, find_prior, read_metadata
from nnunet_mlm.runtime.devices import select_device, use_device

_DIGEST_LENGTH = 12


def prepare_prior(
    dataset: int | str,
    *,
    start_from: str | Path | None = None,
    recipe: str | Path | None = None,
    steps: int | None = None,
    seed: int | None = None,
    plans_name: str = PRIOR_PLANS,
) -> str:
    """Write the plans for `nnUNetTrainerMLM`, for a raw dataset that needs no images.

    Args:
        dataset: A dataset's number or name in `nnUNet_raw`.
        start_from: A prior to fine-tune. It keeps its own settings, so `recipe` must be None.
        recipe: A built-in recipe's name, or a YAML file.
        steps: The number of training steps. Default: the recipe's.
        seed: The random seed. Default: the recipe's.
        plans_name: The name of the plans file. Runs under different names do not replace each other.

    Returns:
        The `nnUNetv2_train` command that trains the prior.
    """
    check_plans_name(plans_name)
    directory = find_dataset(dataset)
    run = _create_prior_run(directory, start_from, recipe, steps, seed)
    write_plans(create_prior_plans(directory.name, plans_name, run), MaskDataset.find(directory).dataset_json)
    return format_train_command(dataset, PRIOR_CONFIGURATION, nnUNetTrainerMLM, plans_name, select_device())


def train_prior(
    dataset_folder: str | Path,
    out: str | Path,
    *,
    start_from: str | Path | None = None,
    recipe: str | Path | None = None,
    steps: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Path:
    """Train or fine-tune a shape prior on masks. Repeating the call resumes an interrupted run.

    Args:
        dataset_folder: A directory with `dataset.json` and `labelsTr`.
        out: The prior file to write.
        start_from: A prior to fine-tune. It keeps its own settings, so `recipe` must be None.
        recipe: A built-in recipe's name, or a YAML file.
        steps: The number of training steps. Default: the recipe's.
        seed: The random seed. Default: the recipe's.
        overwrite: Whether to replace an earlier result.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available.

    Returns:
        `out`, as a path.
    """
    out = Path(out)
    if out.is_dir():
        raise InputError(f"{out} is a directory. Give a file name, such as {out / PRIOR_FILE_NAME}.")
    run = _create_prior_run(Path(dataset_folder), start_from, recipe, steps, seed)
    if run.start == str(out.resolve()):
        raise InputError(f"{out} is the prior that is to be fine-tuned. Choose another --out.")
    _check_replaceable(out, overwrite)
    with use_device(device) as selected_device:
        fit_prior(run, out, selected_device)
    return out


def _check_replaceable(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    try:
        read_metadata(out)
    except InputError:
        raise InputError(f"{out} exists and is not a prior, so it is never replaced. Choose another --out.") from None
    if not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or add --overwrite.")


def _create_prior_run(
    dataset: Path, start_from: str | Path | None, recipe: str | Path | None, steps: int | None, seed: int | None
) -> PriorRun:
    loaded_recipe = load_recipe(recipe, prior_steps=steps, seed=seed)
    if start_from is None:
        return PriorRun(recipe=loaded_recipe, masks=str(dataset.resolve()))
    if recipe is not None:
        raise InputError(f"{start_from} keeps its own settings when it is fine-tuned. Leave out --recipe.")
    start = find_prior(Path(start_from)).resolve()
    prior_config = read_metadata(start).config.model_copy(update={"steps": steps or FINE_TUNING_STEPS})
    fine_tuning_recipe = loaded_recipe.model_copy(update={"prior": prior_config})
    return PriorRun(recipe=fine_tuning_recipe, masks=str(dataset.resolve()), start=str(start))


def fit_prior(run: PriorRun, out: Path, device: torch.device) -> None:
    """Run or resume `run` in a hidden workspace next to `out`, and write the prior to `out`."""
    dataset = Path(run.masks)
    dataset_json = MaskDataset.find(dataset).dataset_json
    plans = create_prior_plans(dataset.name, PRIOR_PLANS, run) | {"continue_training": True}
    # The name has the inputs' digest, so that the same command resumes and any other starts at step 0.
    work_directory = out.with_name(f".{out.name}-{compute_prior_digest(run)}")
    with lock_directory(work_directory), use_workspace(work_directory):
        trainer = nnUNetTrainerMLM(plans, PRIOR_CONFIGURATION, "all", dataset_json, device)
        run_or_resume(trainer)
        with write_atomically(out) as staging:
            shutil.copyfile(trainer.fold_directory / PRIOR_FILE_NAME, staging)
    remove_matching_files(work_directory, WORKSPACE_FILES)


def compute_prior_digest(run: PriorRun) -> str:
    """Return a digest of the masks, the pretrained prior and the settings that determine the trained prior."""
    masks = MaskDataset.find(Path(run.masks))
    files = [*masks.files.values(), *([Path(run.start)] if run.start else [])]
    recipe = {"prior": run.recipe.prior.model_dump(mode="json", exclude_defaults=True), "seed": run.recipe.seed}
    return compute_digest(files, [masks.labels.organs, recipe])[:_DIGEST_LENGTH]
