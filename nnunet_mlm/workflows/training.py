"""`train`: a prepared dataset's run, in one process or in those that `torchrun` starts."""

from pathlib import Path

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import read_json
from nnunet_mlm.nnunet.adaptation_trainer import nnUNetTrainerMLMAdapt
from nnunet_mlm.nnunet.base_trainer import run_or_resume
from nnunet_mlm.nnunet.paths import PREPROCESSED, RESULTS, find_dataset, get_root_directory
from nnunet_mlm.nnunet.plans import ADAPT_PLANS, PriorRun, check_plans_name, read_run
from nnunet_mlm.nnunet.prior_trainer import nnUNetTrainerMLM
from nnunet_mlm.runtime import distributed
from nnunet_mlm.runtime.devices import use_device


def train(
    dataset: int | str, *, fold: int | str = "all", plans_name: str = ADAPT_PLANS, device: str | None = None
) -> Path:
    """Run or resume training and then validate, as `nnUNetv2_train --c` does.

    Args:
        dataset: The number or name of a dataset that `prepare` or `prepare_prior` has prepared.
        fold: The fold's number, or `all`.
        plans_name: The name that was given to `prepare` or `prepare_prior`.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available. Under `torchrun`, give no index.

    Returns:
        The fold's output directory.
    """
    check_plans_name(plans_name)
    if fold != "all" and not str(fold).isdecimal():
        raise InputError(f"There is no fold {fold}. Give a number, or `all`.")
    get_root_directory(RESULTS)
    plans_path = find_dataset(dataset, PREPROCESSED) / f"{plans_name}.json"
    if not plans_path.is_file():
        raise InputError(
            f"{plans_path} does not exist. First run `nnunet-mlm prepare`, or give the plans' --plans-name."
        )
    plans = read_json(plans_path) | {"continue_training": True}
    trainer_class = nnUNetTrainerMLM if isinstance(read_run(plans), PriorRun) else nnUNetTrainerMLMAdapt
    (configuration,) = plans["configurations"]
    with use_device(device) as selected_device, distributed.join_torchrun(selected_device):
        trainer = trainer_class(plans, configuration, "all" if fold == "all" else int(fold), {}, selected_device)
        run_or_resume(trainer)
        trainer.perform_actual_validation()
    return trainer.fold_directory
