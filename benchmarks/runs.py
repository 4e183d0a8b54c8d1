"""Runs one method on one task, and stores its result."""

import re
from dataclasses import asdict, replace

import numpy as np
import torch
import yaml
from filelock import FileLock

import nnunet_mlm
from benchmarks.methods import ABLATIONS, DIVERGED, METHODS
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.adaptation_trainer import nnUNetTrainerMLMAdapt
from nnunet_mlm.nnunet.base_trainer import run_or_resume
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.labeled_dataset import LabeledDataset
from nnunet_mlm.nnunet.paths import use_workspace
from nnunet_mlm.nnunet.preparation import AdaptationInputs, prepare_adaptation
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.nnunet.target_dataset import TargetDataset
from nnunet_mlm.prior.serialization import read_metadata
from nnunet_mlm.quality.summary import CaseQuality, ModelQuality
from nnunet_mlm.runtime.devices import select_device

ASSESSED_METHODS = ("default", "fast", "paper", "z-score", "diverged")
"""They also store the report's quality features."""
SOURCE_DOMAIN_METHODS = ("source", "default-replay")
"""Their first seed is also scored on the source's held-out cases."""
_HISTOGRAM_LEVELS = np.linspace(0, 1, 256)


class HistogramMatchedDataset(PreprocessedDataset):
    """Maps each image to the mean histogram of `reference_cases`."""

    def __init__(self, dataset_directory, storage, reference_cases):
        super().__init__(dataset_directory, storage)
        images = (torch.as_tensor(case.image.data[:]).float().cpu().numpy() for case in reference_cases)
        self.quantiles = np.mean([np.quantile(image, _HISTOGRAM_LEVELS) for image in images], 0)

    def load_case(self, name):
        case = super().load_case(name)
        image = case.image.data[:]
        # Equal values, such as air, take the middle of their ranks.
        _, inverse, counts = np.unique(image, return_inverse=True, return_counts=True)
        ranks = (counts.cumsum() - counts / 2) / image.size
        matched = np.interp(ranks, _HISTOGRAM_LEVELS, self.quantiles).astype(np.float32)[inverse].reshape(image.shape)
        return replace(case, image=Volume(matched, case.image.grid))


def get_result_path(output_directory, task_name, method_name, seed):
    return output_directory / task_name / "results" / f"{method_name}-{seed}.json"


def build_trainer(task, method, seed, directory, target, labeled_dataset=None, *, keeps_ct_window=False):
    """Prepare a run as `adapt` does, but with the preprocessed scans shared among a task's runs."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "recipe.yaml").write_text(yaml.safe_dump({"extends": method.recipe, "adaptation": method.changes}))
    source, prior = SourceModel.load(task.model), task.get_prior(method.prior_recipe)
    images = TargetDataset.inspect(target / "imagesTr", source)
    inputs = AdaptationInputs(
        replace(images, is_ct=[True] * source.channel_count) if keeps_ct_window else images,
        source,
        LabeledDataset.inspect(labeled_dataset, source) if labeled_dataset else None,
        task.source_orientation,
        prior,
        load_recipe(directory / "recipe.yaml", adaptation_steps=method.step_count, seed=seed),
        read_metadata(prior).match_labels(source.organs),
    )
    plans_name = "nnUNetMLM_" + re.sub(r"\W", "_", str(directory.relative_to(task.directory)))
    with use_workspace(task.directory):
        with FileLock(task.directory / "preparing.lock"):
            plans = prepare_adaptation("Dataset000_Target", plans_name, inputs) | {"continue_training": True}
        return nnUNetTrainerMLMAdapt(plans, source.configuration_name, "all", {}, select_device())


def train_and_predict(trainer, directory):
    run_or_resume(trainer)
    trainer.write_predictions(directory / "predictions")


def run_method(task, method_name, seed):
    """Return the run's result, with the Dice of each target case and organ. Concurrent callers wait for one run."""
    path = get_result_path(task.directory.parent, task.name, method_name, seed)
    with FileLock(task.directory / f"{path.stem}.lock"):
        if not path.exists():
            write_json(path, _compute_result(task, method_name, seed))
    return read_json(path)


def read_assessment(result):
    """Return the `CaseQuality` of each case of a result of one of `ASSESSED_METHODS`."""
    return [
        CaseQuality(case["name"], ModelQuality(**case["before"]), ModelQuality(**case["after"]))
        for case in result["assessment"]
    ]


def _compute_result(task, method_name, seed):
    method, directory = (METHODS | ABLATIONS | DIVERGED)[method_name], task.directory / f"{method_name}-{seed}"
    model, result = (task.model, task.fold), {"device": select_device().type}
    if method_name == "stock":
        predict_stock(task.model, task.target / "imagesTr", directory / "predictions", task.fold)
    elif method_name == "source":
        nnunet_mlm.predict(
            model=task.model,
            source_orientation=task.source_orientation,
            images=task.target / "imagesTr",
            out=directory / "predictions",
            overwrite=True,
        )
    else:
        source_data, is_histogram = task.source if method.uses_source_data else None, method_name == "histogram"
        trainer = build_trainer(task, method, seed, directory, task.target, source_data, keeps_ct_window=is_histogram)
        run_or_resume(trainer)
        if is_histogram:
            reference_cases = trainer.training.labeled_data.replay_cases
            matched = HistogramMatchedDataset(trainer.dataset_directory, trainer.run.storage, reference_cases)
            trainer.dataset = trainer.source_normalized_dataset = matched
        trainer.write_predictions(directory / "predictions")
        model, result["conclusion"] = (trainer.fold_directory.parent, "all"), trainer.training.conclusion
        if method_name in ASSESSED_METHODS:
            result["assessment"] = [asdict(case) for case in trainer.assess_cases().cases]
    result["dice"] = task.score_predictions(directory / "predictions", task.target)
    if seed == 0 and method_name in SOURCE_DOMAIN_METHODS and task.held_out != task.target:
        predict_stock(model[0], task.held_out / "imagesTr", directory / "held-out", model[1])
        result["source_domain_dice"] = task.score_predictions(directory / "held-out", task.held_out)
    return result
