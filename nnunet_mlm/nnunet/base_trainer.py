"""The loop that both trainers share: steps, log, `progress.png`, checkpoints and folds."""

import logging
import shlex
import time
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.crossval_split import generate_crossval_split
from tqdm import tqdm

from nnunet_mlm.config.schema import Recipe
from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import lock_directory, read_json, remove_path, write_json
from nnunet_mlm.migrations.checkpoints import migrate_progress
from nnunet_mlm.nnunet.checkpoints import read_checkpoint, write_checkpoint
from nnunet_mlm.reporting.plots import plot_progress
from nnunet_mlm.runtime import distributed
from nnunet_mlm.runtime.progress import format_duration
from nnunet_mlm.runtime.seeding import create_step_rng, seed_torch
from nnunet_mlm.training.method import TrainingMethod

_logger = logging.getLogger(__name__)
CHECKPOINT_VERSION = 2
_FOLD_COUNT = 5
# An epoch is the interval between log lines and between checkpoints.
_TARGET_EPOCH_COUNT, _MIN_EPOCH_STEPS, _MAX_EPOCH_STEPS = 20, 10, 250
_SEED_LIMIT = 2**62


class BaseTrainer(nnUNetTrainer):
    """Runs a `TrainingMethod` step by step. A subclass's `initialize` sets `digest` and `training`."""

    recipe: Recipe
    digest: str
    """A digest of the inputs and settings. A checkpoint resumes only a run with the same digest."""
    training: TrainingMethod

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device,
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"The device {device.type} is not supported. Use `-device cpu` or `-device cuda`.")
        if device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("torch finds no GPU. Add `-device cpu`.")
        if configuration not in plans["configurations"]:
            available = ", ".join(plans["configurations"])
            raise InputError(f"{plans['plans_name']} has no configuration {configuration}. Use one of: {available}.")
        super().__init__(plans, configuration, fold, dataset_json, device)
        # nnU-Net uses the global rank as the CUDA index, which is valid only on a single node with GPUs.
        self.device = torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
        self.fold_directory = Path(self.output_folder)
        self.dataset_directory = Path(self.preprocessed_dataset_folder_base)
        self.next_step = 0
        self.history: list[dict[str, float]] = []
        self.was_resumed = self.is_finished = False

    def write_results(self) -> dict[str, Any]:
        """Write the finished run's outputs, and return the entries to add to its final checkpoint."""
        raise NotImplementedError

    def write_model_description(self, plans: dict[str, Any]) -> None:
        """Write `plans.json` and `dataset.json` to the model directory, which all folds share."""
        write_json(self.fold_directory.parent / "plans.json", plans)
        write_json(self.fold_directory.parent / "dataset.json", self.dataset_json)

    def log_start(self) -> None:
        """Log whatever precedes the first remaining step."""

    def get_metadata(self) -> dict[str, Any]:
        """Return the trainer's own entries for a checkpoint's `mlm` entry."""
        return {}

    def list_step_counts(self) -> list[int]:
        """Return the lengths that the run can have had, for a checkpoint that does not record its own."""
        return [self.training.step_count]

    def restore_metadata(self, progress: dict[str, Any]) -> None:
        """Restore the entries of `get_metadata` from a checkpoint's `mlm` entry, before its state is loaded."""

    def split_cases(self, names: list[str]) -> tuple[list[str], list[str]]:
        """Return the fold's training and validation names, as nnU-Net does but never writing `splits_final.json`."""
        if self.fold == "all":
            return names, names
        path = self.dataset_directory / "splits_final.json"
        if not path.is_file() and len(names) < _FOLD_COUNT:
            raise InputError(f"{len(names)} cases are too few for {_FOLD_COUNT} folds. Use the fold `all`.")
        splits = read_json(path) if path.is_file() else generate_crossval_split(names, n_splits=_FOLD_COUNT)
        if not 0 <= self.fold < len(splits):
            raise InputError(f"There is no fold {self.fold}. Use 0 to {len(splits) - 1}, or `all`.")
        training, validation = ([str(name) for name in splits[self.fold][subset]] for subset in ("train", "val"))
        if missing := sorted({*training, *validation} - set(names)):
            raise InputError(
                f"{path} names cases that the dataset lacks: {missing}. Correct it, or use the fold `all`."
            )
        # Cases added since the split was made, such as unlabeled ones, join the training set.
        split_names = {name for split in splits for subset in ("train", "val") for name in split[subset]}
        return training + [name for name in names if name not in split_names], validation

    def run_training(self) -> None:
        """Run the remaining steps and write the final checkpoint, holding the fold directory's lock."""
        with distributed.enter_on_rank_zero(lock_directory(self.fold_directory)):
            self._run_steps()

    def _run_steps(self) -> None:
        final_path, latest_path = (self.fold_directory / f"checkpoint_{name}.pth" for name in ("final", "latest"))
        if final_path.is_file() and not self.was_resumed:
            raise InputError(
                f"{self.fold_directory} holds a finished run. Add --val to predict, or delete it to train again."
            )
        if not self.was_initialized:
            self.initialize()
        elif not self.was_resumed:
            raise InputError("The plans name this run's starting weights. Leave out -pretrained_weights.")
        if self.is_finished and final_path.is_file():
            distributed.run_on_rank_zero(lambda: remove_path(latest_path))
            return

        step_count = self.training.step_count
        epoch_step_count = int(np.clip(step_count // _TARGET_EPOCH_COUNT, _MIN_EPOCH_STEPS, _MAX_EPOCH_STEPS))
        if self.next_step < step_count:
            self.log_start()
        durations: list[float] = []
        disable_progress = distributed.get_rank() > 0 or None
        with tqdm(
            desc="Training",
            total=step_count,
            initial=self.next_step,
            unit="step",
            leave=False,
            disable=disable_progress,
        ) as progress_bar:
            while self.next_step < step_count:
                row = self._run_epoch(min(step_count, self.next_step + epoch_step_count), progress_bar, durations)
                # The first step includes the first round's labeling, which is far longer than any other.
                step_seconds = float(np.mean(durations[1:] or durations))
                remaining_time = format_duration(step_seconds * (step_count - self.next_step))
                values = ", ".join(
                    f"{name} {value:.4f}" for name, value in row.items() if name not in ("step", "seconds")
                )
                self.log(f"step {self.next_step}/{step_count}: {values}; {remaining_time} left")
                if self.next_step < step_count:
                    distributed.run_on_rank_zero(lambda: self._write_checkpoint(latest_path, {}))
        self.training.finish()
        self.is_finished = True
        self.log(self.training.conclusion)
        distributed.run_on_rank_zero(lambda: self._write_checkpoint(final_path, self.write_results()))
        distributed.run_on_rank_zero(lambda: remove_path(latest_path))
        self.log("Training done.")

    def _run_epoch(self, stop: int, progress_bar: tqdm, durations: list[float]) -> dict[str, float]:
        """Run the steps up to `stop`, append each one's seconds to `durations`, and return the history's new row."""
        start_time = time.monotonic()
        step_losses = []
        for index in range(self.next_step, stop):
            step_start_time = time.monotonic()
            rng = create_step_rng(self.recipe.seed, index, distributed.get_rank())
            with seed_torch(int(rng.integers(_SEED_LIMIT))):
                step_losses.append(self.training.run_step(index))
            durations.append(time.monotonic() - step_start_time)
            progress_bar.update()
        # Reading a loss waits for the GPU, so they are read once in an epoch.
        values: dict[str, list[float]] = {}
        for name, loss in chain.from_iterable(losses.items() for losses in step_losses):
            values.setdefault(name, []).append(loss.item())
        values_by_rank = distributed.gather_objects(values)
        means = {name: float(np.mean([rank_values[name] for rank_values in values_by_rank])) for name in values}
        if not np.isfinite([*means.values()]).all():
            raise InputError(f"The loss diverged before step {stop}. Lower learning_rate in the recipe.")
        self.next_step = stop
        self.history.append({"step": stop, "seconds": time.monotonic() - start_time, **means})
        return self.history[-1]

    def log(self, message: str) -> None:
        """On rank 0, write `message` to nnU-Net's log file and to the logger."""
        if distributed.get_rank() == 0:
            self.print_to_log_file(message, also_print_to_console=False)
            _logger.info(message)

    def _write_checkpoint(self, path: Path, results: dict[str, Any]) -> None:
        plot_progress(self.history, self.fold_directory / "progress.png")
        if self.disable_checkpointing:
            return
        # A finished model may be shared, so it keeps the weights and nothing that was derived from a scan.
        saved_module = self.training.network if self.is_finished else self.training
        progress = {
            "version": CHECKPOINT_VERSION,
            "identity": self.digest,
            "next_step": self.next_step,
            "history": self.history,
            "conclusion": self.training.conclusion,
            "state": saved_module.state_dict(),
            **self.get_metadata(),
        }
        write_checkpoint(path, results | {"mlm": progress})

    def load_checkpoint(self, filename: str) -> None:
        """Resume from a checkpoint. Raises `InputError` if it has another run's digest or a newer version."""
        if (progress := read_checkpoint(Path(filename)).get("mlm")) is None:
            raise InputError(f"{filename} is not a checkpoint of this trainer. Prepare under another --plans-name.")
        if progress["version"] > CHECKPOINT_VERSION:
            raise InputError(f"{filename} was written by a newer nnunet-mlm. Upgrade nnunet-mlm to use it.")
        if not self.was_initialized:
            self.initialize()
        if progress["identity"] != self.digest:
            raise InputError(
                f"{filename} comes from a run with other inputs or settings. Restore them, "
                f"or delete {self.fold_directory} to start again."
            )
        progress = migrate_progress(progress, self.list_step_counts())
        self.next_step, self.history, self.was_resumed = progress["next_step"], progress["history"], True
        self.restore_metadata(progress)
        self.is_finished = self.next_step == self.training.step_count
        if self.is_finished:
            self.training.network.load_state_dict(progress["state"])
            self.training.conclusion = progress["conclusion"]
        else:
            self.training.load_state_dict(progress["state"])
        self.log(f"resumed at step {self.next_step}")


def run_or_resume(trainer: BaseTrainer) -> None:
    """Train, resuming from a checkpoint if there is one, as `nnUNetv2_train --c` does before validation."""
    for name in ("final", "latest"):
        if (path := trainer.fold_directory / f"checkpoint_{name}.pth").is_file():
            trainer.load_checkpoint(str(path))
            break
    trainer.run_training()


def format_train_command(
    dataset: int | str, configuration: str, trainer: type[BaseTrainer], plans_name: str, device: torch.device
) -> str:
    """Return the shell command that trains the fold `all` on the kind of `device`."""
    options = [*(["-device", "cpu"] if device.type == "cpu" else []), "-tr", trainer.__name__, "-p", plans_name]
    return shlex.join(["nnUNetv2_train", str(dataset), configuration, "all", *options])
