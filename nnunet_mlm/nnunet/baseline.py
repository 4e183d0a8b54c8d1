"""Unmodified nnU-Net runs: the demo's source model, and baseline predictions."""

from pathlib import Path

import numpy as np
import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler

from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.paths import PREPROCESSED, find_dataset, get_root_directory
from nnunet_mlm.runtime.devices import select_device
from nnunet_mlm.runtime.environment import override_environment
from nnunet_mlm.runtime.seeding import seed_torch

SMALL_CONFIGURATION = "3d_small"
_EPOCH_STEP_COUNT, _VALIDATION_STEP_COUNT, _LEARNING_RATE = 100, 2, 0.01


def preprocess_small_configuration(dataset: int) -> None:
    """Run stock planning and preprocessing for a network that trains in a minute on a CPU."""
    plan_and_preprocess_api.extract_fingerprints([dataset], num_processes=1, verbose=False)
    plan_and_preprocess_api.plan_experiments([dataset])
    path = get_root_directory(PREPROCESSED) / find_dataset(dataset).name / "nnUNetPlans.json"
    plans = read_json(path)
    architecture = read_json(path)["configurations"]["3d_fullres"]["architecture"]
    architecture["arch_kwargs"] |= {
        "n_stages": 4,
        "features_per_stage": [8, 16, 32, 48],
        "kernel_sizes": [[3, 3, 3]] * 4,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 3,
        "n_conv_per_stage": [1, 2, 2, 2],
        "n_conv_per_stage_decoder": [1, 1, 1],
    }
    plans["configurations"][SMALL_CONFIGURATION] = {
        "inherits_from": "3d_fullres",
        "data_identifier": f"nnUNetPlans_{SMALL_CONFIGURATION}",
        "patch_size": [32, 32, 40],
        "batch_size": 2,
        "architecture": architecture,
    }
    write_json(path, plans)
    plan_and_preprocess_api.preprocess([dataset], "nnUNetPlans", [SMALL_CONFIGURATION], [1])


def train_small_model(dataset: int, epochs: int) -> Path:
    """Train `SMALL_CONFIGURATION` for `epochs` epochs of 100 steps, and return the model directory."""
    with override_environment({"nnUNet_n_proc_DA": "0", "nnUNet_compile": "false"}), seed_torch(0):
        np.random.seed(0)  # The stock loader draws from NumPy's global generator.
        trainer = get_trainer_from_args(
            str(dataset), SMALL_CONFIGURATION, "all", "nnUNetTrainerNoMirroring", device=select_device()
        )
        trainer.num_epochs = epochs
        trainer.num_iterations_per_epoch = _EPOCH_STEP_COUNT
        trainer.num_val_iterations_per_epoch = _VALIDATION_STEP_COUNT
        trainer.initialize()
        # Stock SGD needs thousands of steps to find the smaller organs.
        trainer.optimizer = torch.optim.AdamW(trainer.network.parameters())
        trainer.lr_scheduler = PolyLRScheduler(trainer.optimizer, _LEARNING_RATE, epochs)
        trainer.run_training()
    return Path(trainer.output_folder_base)


def predict_stock(model: Path, images: Path, out: Path, *folds: int | str) -> None:
    """Run the equivalent of `nnUNetv2_predict_from_modelfolder` in this process. `folds` defaults to `all`."""
    thread_count = torch.get_num_threads()
    predictor = nnUNetPredictor(device=select_device(), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), folds or ("all",))
    out.mkdir(parents=True, exist_ok=True)
    predictor.predict_from_files_sequential(str(images), str(out))
    torch.set_num_threads(thread_count)
