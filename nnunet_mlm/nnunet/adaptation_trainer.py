"""`nnUNetv2_train -tr nnUNetTrainerMLMAdapt`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_mlm.adaptation.duration import estimate_run_seconds
from nnunet_mlm.adaptation.losses import LOSS_FUNCTIONS, LossFunction
from nnunet_mlm.adaptation.mean_teacher import MeanTeacherAdaptation
from nnunet_mlm.adaptation.schedule import Schedule, resolve_step_count
from nnunet_mlm.data.cases import LabeledCase, LabeledData, UnlabeledCase
from nnunet_mlm.data.image_cache import ImageCache
from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.orientation import get_array_axes
from nnunet_mlm.inference.model import FoldEnsemble
from nnunet_mlm.io.files import compute_digest, lock_directory, read_json, write_json
from nnunet_mlm.io.outputs import OutputDirectory
from nnunet_mlm.metrics.segmentation import Scores
from nnunet_mlm.migrations.plans import migrate_label_mapping
from nnunet_mlm.nnunet.base_trainer import BaseTrainer
from nnunet_mlm.nnunet.evaluation import write_summary
from nnunet_mlm.nnunet.model_directory import can_export_folds, check_shared_plans, export_folds
from nnunet_mlm.nnunet.model_loading import load_model, load_unchanged_source
from nnunet_mlm.nnunet.paths import EXTENSIONS_NAME, GEOMETRY_NAME
from nnunet_mlm.nnunet.plans import ADAPT_PLANS, AdaptationRun, LabeledStorage, get_inputs_directory, read_run
from nnunet_mlm.nnunet.postprocessing import write_postprocessing
from nnunet_mlm.nnunet.prediction_writer import PredictionWriter
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.run_assessment import DatasetPair, assess_cases, measure_source_domain
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.nnunet.stored_prior import create_prior_entry
from nnunet_mlm.nnunet.validation_labels import LabelTranslation
from nnunet_mlm.prior.serialization import PRIOR_FILE_NAME, load_prior
from nnunet_mlm.quality.summary import AdaptationEffect, QualitySummary
from nnunet_mlm.reporting.adaptation_report import RunDetails, write_adaptation_report
from nnunet_mlm.runtime import distributed
from nnunet_mlm.runtime.progress import format_duration

_logger = logging.getLogger(__name__)
_PREDICTION_DIRECTORIES = ("validation", "predictions")


class nnUNetTrainerMLMAdapt(BaseTrainer):
    """Adapts the source that `nnunet-mlm prepare` recorded in the plans to this dataset's images."""

    training: MeanTeacherAdaptation
    loss_functions: Mapping[str, LossFunction] = LOSS_FUNCTIONS
    """Set it before `initialize` to replace a loss."""

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device,
    ) -> None:
        if not isinstance(run := read_run(plans), AdaptationRun):
            raise InputError(
                f"{plans['plans_name']} names no source model and no prior. First run\n"
                f"    nnunet-mlm prepare {plans['dataset_name']} --source MODEL_DIRECTORY --prior PRIOR_FILE\n"
                f"and then the command that it prints, which ends in `-p {ADAPT_PLANS}`."
            )
        super().__init__(plans, configuration, fold, run.dataset_json, device)
        self.run, self.recipe, self.inputs_directory = run, run.recipe, get_inputs_directory(plans)

    def initialize(self) -> None:
        """Load the source, the prior and the cases, and build the mean-teacher method."""
        run = self.run
        self.source = SourceModel.load(self.inputs_directory / "source")
        self.reorientation = Reorientation.from_orientation(self.source, run.source_orientation)
        if run.all_folds and not can_export_folds(self.fold_directory):
            raise InputError(
                f"--all-folds writes fold_0, fold_1 and so on in {self.fold_directory.parent}. "
                "Train the fold `all`, under a --plans-name that has no numbered folds."
            )
        self.model = load_model(self.reorientation, self.device, all_folds=run.all_folds)
        self.network = self.model.network.network
        self.prior = load_prior(self.inputs_directory / PRIOR_FILE_NAME).to(self.device)
        self.label_mapping = migrate_label_mapping(
            run.label_mapping, lambda: self.prior.metadata.match_labels(self.model.organs, run.organ_map)
        )
        self.dataset = PreprocessedDataset(self.dataset_directory, run.storage)
        self.source_normalized_dataset = PreprocessedDataset(
            self.dataset_directory, run.source_normalized_storage or run.storage
        )
        training_names, self.validation_names = self.split_cases(self.dataset.names)
        self.digest = compute_digest([], [run.digest, training_names])
        self.image_cache = ImageCache(self.device)
        self.cases = [self.image_cache.load_case(self._load_case(name)) for name in training_names]
        step_count = resolve_step_count(
            self.recipe.adaptation,
            len(self.cases),
            self.device.type,
            rank_count=distributed.get_world_size(),
            has_replay=run.replay is not None,
        )
        self._build_method(
            step_count * (self.model.source_fold_count if run.all_folds else 1), self._load_labeled_data()
        )
        self.was_initialized = True
        self.log(f"Adapting to {len(self.cases)} scans.")

    def log_start(self) -> None:
        """Log an estimate of the remaining time."""
        seconds = estimate_run_seconds(self.model, self.training.schedule, self.cases)
        seconds *= (1 - self.next_step / self.training.step_count) / distributed.get_world_size()
        self.log(f"Labeling, training, prediction and the report will take roughly {format_duration(seconds)}.")

    def _load_case(self, name: str) -> UnlabeledCase:
        case = self.dataset.load_case(name)
        if self.run.source_normalized_storage is None:
            return case
        return replace(case, source_normalized=self.source_normalized_dataset.load_case(name))

    def _load_labeled_cases(self, storage: LabeledStorage | None) -> dict[str, LabeledCase]:
        if storage is None:
            return {}
        dataset = PreprocessedDataset(self.dataset_directory, storage)
        return {
            name: self.image_cache.load_case(dataset.load_labeled_case(name, storage.unlabeled))
            for name in dataset.names
        }

    def _load_target_labels(self) -> dict[str, LabeledCase]:
        """Load all but a numbered fold's validation cases. An organ that a mask lacks may not have been drawn."""
        return {
            name: replace(
                case, unlabeled_organs=np.setdiff1d([*self.model.organs.values()], case.labels.data[:]).tolist()
            )
            for name, case in self._load_labeled_cases(self.run.target_labels).items()
            if self.fold == "all" or name not in self.validation_names
        }

    def _load_labeled_data(self) -> LabeledData:
        run = self.run
        return LabeledData(
            list(self._load_labeled_cases(run.replay).values()),
            list(self._load_labeled_cases(run.new_organ_data).values()),
            self._load_target_labels(),
            run.new_labels,
            self.source.get_head_parameter_names() if run.new_labels else [],
        )

    def _build_method(self, step_count: int, labeled_data: LabeledData) -> None:
        self.training = MeanTeacherAdaptation(
            self.model,
            self.prior,
            self.label_mapping,
            self.cases,
            Schedule(self.recipe.adaptation, len(self.cases), step_count),
            seed=self.recipe.seed,
            labeled_data=labeled_data,
            loss_functions=self.loss_functions,
            log=self.log,
        )

    def list_step_counts(self) -> list[int]:
        """Return the step count on a CPU and on a GPU, for one rank and without replay."""
        return [resolve_step_count(self.recipe.adaptation, len(self.cases), kind) for kind in ("cpu", "cuda")]

    def get_metadata(self) -> dict[str, Any]:
        """Return the step count, and whether model selection kept the source."""
        return {"schedule": {"step_count": self.training.step_count}, "is_source_kept": self.training.is_source_kept}

    def restore_metadata(self, progress: dict[str, Any]) -> None:
        """Restore the entries of `get_metadata`. The stored step count overrides the current device's."""
        if (step_count := progress["schedule"]["step_count"]) != self.training.step_count:
            self._build_method(step_count, self.training.labeled_data)
        self.training.is_source_kept = progress["is_source_kept"]

    @property
    def exported_plans(self) -> dict[str, Any]:
        """The exported model's plans. A kept source uses its original normalization."""
        plans = self.plans_manager.plans
        if not self.training.is_source_kept:
            return plans
        changes = {
            "normalization_schemes": self.source.configuration["normalization_schemes"],
            "data_identifier": self.source_normalized_dataset.storage.data_identifier,
        }
        configurations = {name: configuration | changes for name, configuration in plans["configurations"].items()}
        return plans | {"configurations": configurations}

    def write_results(self) -> dict[str, Any]:
        """Write the model directory's JSON files, and return the entries that stock prediction reads."""
        check_shared_plans(self.fold_directory, self.exported_plans)
        self.write_model_description(self.exported_plans)
        # nnU-Net's export to zip requires a fingerprint. The network's plans came from the source's.
        path = self.inputs_directory / "source" / "dataset_fingerprint.json"
        write_json(self.fold_directory.parent / path.name, read_json(path) if path.is_file() else {})
        write_postprocessing(self.source.postprocessing, self.fold_directory.parent)
        networks = list(self.network.members) if isinstance(self.network, FoldEnsemble) else [self.network]
        if self.training.is_source_kept and not self.run.all_folds:
            networks += map(self.source.load_network, self.source.other_folds)
        checkpoints = [
            self.source.create_checkpoint(
                self.reorientation.convert(network).state_dict(), bool(self.model.network.mirrors)
            )
            for network in networks
        ]
        prior_entry = create_prior_entry(self.inputs_directory / PRIOR_FILE_NAME)
        if len(checkpoints) > 1:
            self.log(instruction := export_folds([each | prior_entry for each in checkpoints], self.fold_directory))
            self.training.conclusion += f" {instruction}"
        return checkpoints[0] | prior_entry

    def create_prediction_writer(self) -> PredictionWriter:
        """Return a writer for the selected model, on the cases under its normalization."""
        model, dataset = self.model, self.dataset
        if self.training.is_source_kept:
            axes = get_array_axes(self.run.source_orientation, self.source.plans["transpose_forward"])
            model, dataset = load_unchanged_source(self.model, axes), self.source_normalized_dataset
        path = self.dataset_directory / "nnUNetPlans.json"
        stock_reader = (read_json(path) if path.is_file() else self.source.plans)["image_reader_writer"]
        extensions = read_json(self.inputs_directory / EXTENSIONS_NAME)
        geometries = read_json(path) if (path := self.inputs_directory / GEOMETRY_NAME).is_file() else {}
        return PredictionWriter(
            model, dataset, self.exported_plans, self.dataset_json, extensions, geometries, stock_reader
        )

    def write_predictions(self, directory: Path) -> None:
        """Write the validation cases' masks under the source's label values, with its postprocessing."""
        outputs = {directory: LabelTranslation.make_identity(self.source.labels)}
        self.create_prediction_writer().write_cases(
            self.validation_names, outputs, postprocessing=self.source.postprocessing
        )

    def assess_cases(self) -> QualitySummary:
        """Estimate the quality of the source and of the result on each validation case, without labels."""
        datasets = DatasetPair(self.source_normalized_dataset, self.dataset)
        return assess_cases(self.training, datasets, self.validation_names)

    def _measure_source_domain(self) -> tuple[float, float] | None:
        if self.run.source_check is None or self.run.replay is None:
            return None
        storages = self.run.source_check, self.run.replay
        datasets = DatasetPair(*(PreprocessedDataset(self.dataset_directory, each) for each in storages))
        return measure_source_domain(self.training, datasets)

    def write_report(self, directory: Path, true_dice: Scores | None = None) -> None:
        """Write `report.html` and `scores.csv`. `true_dice` is by case and by the model's organ names."""
        summary, metadata = self.assess_cases(), self.prior.metadata
        trained_names = self.training.labeled_data.target_cases
        schemes = self.exported_plans["configurations"][self.configuration_name]["normalization_schemes"]
        settings = {
            "source": self.source.description,
            "source folds": self.model.source_fold_count,
            "source orientation": self.run.source_orientation,
            "source scans replayed": "yes" if self.run.replay else "no",
            "prior": f"{metadata.config.kind}, from {metadata.dataset}",
            "normalization": ", ".join(schemes),
            "steps": self.training.step_count,
            "device": self.device.type,
        }
        details = RunDetails(
            self.training.conclusion,
            self.history,
            self.recipe,
            {name: scores for name, scores in (true_dice or {}).items() if name not in trained_names},
            list(trained_names),
            self._measure_source_domain(),
        )
        distributed.run_on_rank_zero(lambda: write_adaptation_report(directory, summary, settings, details))
        self.log(AdaptationEffect.from_cases(summary.cases).summary_text)
        if details.source_dice:
            self.log("Dice on replayed source scans: {:.3f} before, {:.3f} after.".format(*details.source_dice))

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Write the validation masks, the report and, if the target has labels, the Dice summary."""
        translation = LabelTranslation.find(self.source.labels, self.plans_manager.dataset_name, self.run.organ_map)
        with distributed.enter_on_rank_zero(self._stage_validation()) as staging:
            outputs = {staging / "validation": translation}
            if dropped := translation.dropped_organs:
                outputs[staging / "predictions"] = LabelTranslation.make_identity(self.source.labels)
                self.log(
                    f"The target dataset has no label for {', '.join(dropped)}, so validation/ leaves that out. "
                    "predictions/ has every organ, under the source's label values."
                )
            writer = self.create_prediction_writer()
            writer.write_cases(self.validation_names, outputs, save_probabilities=save_probabilities)
            true_dice = distributed.run_on_rank_zero(lambda: self._evaluate(staging / "validation", translation))
            self.write_report(staging, true_dice)

    @contextmanager
    def _stage_validation(self) -> Iterator[Path]:
        outputs = OutputDirectory(self.fold_directory)
        with lock_directory(self.fold_directory):
            outputs.create_missing_manifest(_PREDICTION_DIRECTORIES)
            recorded = outputs.list_recorded_files(_PREDICTION_DIRECTORIES)
            outputs.check_writable([*recorded, "report.html", "scores.csv"], overwrite=True)
            with outputs.stage_files() as staging:
                yield staging
                outputs.remove_owned_files(_PREDICTION_DIRECTORIES)
        # Not through `self.log`: the log file is shared with the model, and must contain no paths.
        _logger.info("Predictions are in %s", self.fold_directory / "validation")
        _logger.info("The report is %s", self.fold_directory / "report.html")

    def _evaluate(self, directory: Path, translation: LabelTranslation) -> Scores:
        try:
            scores, message = write_summary(directory, translation, self.plans_manager.dataset_name)
        except InputError as error:  # An unreadable reference mask must not discard the predictions.
            _logger.warning("There is no Dice: %s", error)
            return {}
        self.log(message)
        return {case: {name: dice[other] for name, other in translation.names.items()} for case, dice in scores.items()}
