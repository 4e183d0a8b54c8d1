"""`nnUNetv2_train -tr nnUNetTrainerMLM`."""

import hashlib
import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.masks import Mask, MaskDataset, drop_unused_organs, remap_labels
from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.io.files import compute_digest, write_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.metrics.segmentation import compute_organ_means
from nnunet_mlm.nnunet.base_trainer import BaseTrainer
from nnunet_mlm.nnunet.plans import AdaptationRun, PriorRun, Storage, read_run
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.prior.base import TrainablePrior
from nnunet_mlm.prior.fine_tuning import extend_metadata, order_labels_as_prior
from nnunet_mlm.prior.metadata import compute_metadata
from nnunet_mlm.prior.serialization import PRIOR_FILE_NAME, load_prior, save_prior
from nnunet_mlm.prior.training import MIN_MASK_COUNT, PriorTraining, compute_reconstruction_dice
from nnunet_mlm.runtime import distributed
from nnunet_mlm.runtime.progress import track_progress

_logger = logging.getLogger(__name__)
_NO_LABELS = {"labels": {"background": 0}}


class nnUNetTrainerMLM(BaseTrainer):
    """Learns a shape prior from masks: a preprocessed dataset's, or those that `prepare-prior` named."""

    training: PriorTraining

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device,
    ) -> None:
        run = read_run(plans)
        if isinstance(run, AdaptationRun):
            raise InputError(
                f"{plans['plans_name']} is for nnUNetTrainerMLMAdapt. Use stock plans, or `prepare-prior`."
            )
        # `prepare-prior` takes forms of dataset.json that nnU-Net would not, and they are read again with the masks.
        super().__init__(plans, configuration, fold, _NO_LABELS if run else dataset_json, device)
        self.run = run
        self.recipe = self.run.recipe if self.run else load_recipe()

    def initialize(self) -> None:
        """Read the masks, compute the prior's metadata and the run's digest, and build the training method."""
        initial_paths = [Path(self.run.start)] if self.run and self.run.start else []
        initial_prior = next(map(load_prior, initial_paths), None)
        labels, masks, names, orientation = (
            self._read_raw_masks(self.run, initial_prior) if self.run else self._read_preprocessed_masks()
        )
        if not initial_prior:
            labels, masks = drop_unused_organs(labels, masks)
        training, validation = ([name for name in subset if name in masks] for subset in self.split_cases(names))
        self.validation_masks = {name: masks[name] for name in validation}
        if not training:
            raise InputError(f"Every training mask of fold {self.fold} is empty. Use the fold `all`.")
        training_masks = [masks[name] for name in training]
        arguments = (labels, training_masks, self.recipe, self.plans_manager.dataset_name)
        if initial_prior:
            metadata = extend_metadata(initial_prior.metadata, *arguments)
        else:
            metadata = compute_metadata(*arguments, orientation)
        initial_digest = compute_digest(initial_paths) if initial_prior else ""
        hasher = hashlib.sha256((metadata.to_json() + initial_digest).encode())
        for mask in training_masks:
            hasher.update(mask.labels.data.numpy())
        self.digest = hasher.hexdigest()
        self.training = PriorTraining(metadata, training_masks, self.device, initial_prior)
        if initial_prior and not self.training.step_count:
            advice = f"To train its weights, give at least {MIN_MASK_COUNT} masks that together show all of its organs."
            if metadata.names == initial_prior.metadata.names:
                raise InputError(f"{initial_paths[0]} already knows every organ of these masks. {advice}")
            self.log(f"This prior learns only the new organs' size and position. {advice}")
        self.was_initialized = True
        self.log(f"Learning {', '.join(metadata.names)} from {len(training)} masks.")

    def _read_raw_masks(
        self, run: PriorRun, initial_prior: TrainablePrior | None
    ) -> tuple[LabelSet, dict[str, Mask], list[str], str]:
        mask_dataset = MaskDataset.find(Path(run.masks))
        if initial_prior:
            mask_dataset = replace(
                mask_dataset, labels=order_labels_as_prior(initial_prior.metadata, mask_dataset.labels)
            )
        return mask_dataset.labels, mask_dataset.read(), [*mask_dataset.files], mask_dataset.orientation

    def _read_preprocessed_masks(self) -> tuple[LabelSet, dict[str, Mask], list[str], str]:
        labels = LabelSet.from_dataset_json(self.dataset_json, self.dataset_directory / "dataset.json")
        storage = Storage.from_plans(self.plans_manager.plans, self.configuration_manager.data_identifier)
        dataset = PreprocessedDataset(self.dataset_directory, storage)
        masks = {}
        for name in track_progress(dataset.names, "Reading masks"):
            voxels = dataset.read_labels(name)
            replacements = labels.resolve_values(dataset.directory / name, compute_label_boxes(voxels).keys())
            voxels = remap_labels(voxels, replacements) if replacements else voxels
            masks[name] = Mask.from_label_map(voxels, dataset.load_case(name).image.grid, labels)
        return labels, masks, dataset.names, Counter(map(dataset.read_orientation, dataset.names)).most_common(1)[0][0]

    def write_results(self) -> dict[str, Any]:
        """Write the model directory's JSON files and the prior. The checkpoint gets no extra entries."""
        self.write_model_description(self.plans_manager.plans)
        save_prior(self.training.network, self.fold_directory / PRIOR_FILE_NAME)
        return {}

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Write each organ's mean reconstruction Dice on the validation masks."""
        distributed.run_on_rank_zero(self._write_validation_summary)

    def _write_validation_summary(self) -> None:
        prior = self.training.network.eval()
        means = compute_organ_means(
            {name: compute_reconstruction_dice(prior, mask) for name, mask in self.validation_masks.items()}
        )
        write_json(self.fold_directory / "validation" / "summary.json", {"reconstruction_dice": means})
        per_organ = ", ".join(f"{name} {dice:.3f}" for name, dice in means.items())
        self.log(f"Dice of masks with their reconstructions: {per_organ}")
        _logger.info("The prior is %s", self.fold_directory / PRIOR_FILE_NAME)
