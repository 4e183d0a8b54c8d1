"""Checks that an adaptation's inputs are compatible, before any expensive work."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from nnunet_mlm.config.schema import Recipe
from nnunet_mlm.errors import InputError, map_collecting_errors
from nnunet_mlm.geometry.orientation import parse_orientation
from nnunet_mlm.io.files import compute_digest
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.matching import Aliases, LabelMapping, check_aliases, match_organs
from nnunet_mlm.nnunet.labeled_dataset import LabeledDataset
from nnunet_mlm.nnunet.orientation_search import rank_orientations, select_orientation
from nnunet_mlm.nnunet.plans import PriorRun
from nnunet_mlm.nnunet.predicted_masks import write_predicted_masks
from nnunet_mlm.nnunet.preparation import AdaptationInputs
from nnunet_mlm.nnunet.reorientation import READER_ORIENTATION, Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.nnunet.source_orientation import build_orientation_error, find_recorded_orientation
from nnunet_mlm.nnunet.stored_prior import find_stored_prior
from nnunet_mlm.nnunet.target_dataset import TargetDataset
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.prior.serialization import find_prior, get_prior_class, load_prior, read_metadata
from nnunet_mlm.quality.shape_scorer import ShapeScorer
from nnunet_mlm.workflows.priors import compute_prior_digest, fit_prior

_logger = logging.getLogger(__name__)
_REPORTED_ORIENTATION_COUNT = 3
StrPath = str | Path


class AdaptationOptions(NamedTuple):
    """The unvalidated arguments that `prepare` and `adapt` share."""

    prior: StrPath | None
    masks: StrPath | None
    source_data: StrPath | None
    new_organs: StrPath | None
    target_labels: StrPath | None
    source_orientation: str | None
    organ_map: dict[str, str]
    all_folds: bool


@dataclass(frozen=True)
class PendingInputs:
    """Inputs that passed every cheap check. The prior can be untrained, and the source's orientation unknown."""

    inputs: AdaptationInputs
    """If the orientation is unknown, `source_orientation` is empty. Without masks yet, so is `label_mapping`."""
    prior_run: PriorRun | None

    def resolve(self, device: torch.device) -> AdaptationInputs:
        """Predict masks, train the prior and search for the source's orientation, where each is needed."""
        inputs = self.inputs
        if self.prior_run and not inputs.prior.is_file():
            if not (masks := Path(self.prior_run.masks)).exists():
                _logger.info("There are no masks, so the prior learns from the source's most consistent predictions.")
                reorientation = Reorientation.from_orientation(inputs.source, inputs.source_orientation)
                write_predicted_masks(reorientation, inputs.target, inputs.recipe.adaptation.first_views, masks, device)
            fit_prior(self.prior_run, inputs.prior, device)
        label_mapping = inputs.label_mapping or match_prior_labels(
            read_metadata(inputs.prior), inputs.source, {}, inputs.prior
        )
        orientation = inputs.source_orientation or self._search_orientation(device)
        return replace(inputs, label_mapping=label_mapping, source_orientation=orientation)

    def _search_orientation(self, device: torch.device) -> str:
        _logger.info("The orientation of the source's training scans is not recorded. Scoring each orientation.")
        source = self.inputs.source
        scorer = ShapeScorer(load_prior(self.inputs.prior).to(device), self.inputs.label_mapping)
        ranking = rank_orientations(source, scorer, self.inputs.target)
        top_scores = ", ".join(
            f"{name} {score:.2f}" for name, score in list(ranking.items())[:_REPORTED_ORIENTATION_COUNT]
        )
        if (orientation := select_orientation(ranking)) is None:
            raise build_orientation_error(source, f"the prior's scores are inconclusive ({top_scores})")
        _logger.info("The source's orientation is %s: the prior scores %s.", orientation, top_scores)
        Reorientation.from_orientation(source, orientation).verify()
        return orientation


class _PriorChoice(NamedTuple):
    path: Path
    metadata: PriorMetadata | None
    """None if its masks are yet to be predicted."""
    run: PriorRun | None = None
    label_mapping: LabelMapping | None = None


def check_inputs(
    target: TargetDataset, source: SourceModel, recipe: Recipe, priors_directory: Path, options: AdaptationOptions
) -> PendingInputs:
    """Validate the inputs, and resolve the label mapping. Raises `InputError` for incompatible inputs.

    Args:
        priors_directory: The cache of the priors that are trained for this run.
    """
    _check_options(options, recipe, source)
    organ_map, new_organ_data = options.organ_map, None
    orientation = options.source_orientation
    orientation = parse_orientation(orientation) if orientation else find_recorded_orientation(source)
    if options.new_organs:
        new_organ_data, source = LabeledDataset.inspect_new_organs(Path(options.new_organs), source, organ_map)
    replay = LabeledDataset.inspect(Path(options.source_data), source, organ_map) if options.source_data else None
    if orientation is None and replay:
        orientation = replay.masks.orientation
    target_labels = None
    if options.target_labels:
        target_labels = LabeledDataset.inspect_target(Path(options.target_labels), target.files, source, organ_map)

    prior = _choose_prior(target, source, recipe, priors_directory, options, orientation)
    metadata, label_mapping = prior.metadata, {}
    if metadata:
        prior_name = options.prior or options.masks or options.source_data or prior.path
        _check_prior(metadata, prior_name, target, source, recipe, options)
        label_mapping = prior.label_mapping or match_prior_labels(metadata, source, organ_map, prior_name)
        if orientation is None and metadata.dataset == source.plans["dataset_name"]:
            orientation = metadata.orientation
        if orientation is None and not get_prior_class(metadata).can_rank:
            raise build_orientation_error(source, "a prior that only in-paints cannot find it")
    datasets = filter(None, (replay, new_organ_data, target_labels))
    names = [*(name for data in datasets for name in data.masks.labels.organs), *(metadata.names if metadata else ())]
    check_aliases(organ_map, [*source.organs, *names, *target.dataset_json["labels"]])

    Reorientation.from_orientation(source, orientation or READER_ORIENTATION).verify()
    inputs = AdaptationInputs(
        *(target, source, replay, orientation or "", prior.path, recipe, label_mapping, organ_map, new_organ_data),
        target_labels=target_labels,
        all_folds=options.all_folds,
    )
    return PendingInputs(inputs, prior.run)


def _check_options(options: AdaptationOptions, recipe: Recipe, source: SourceModel) -> None:
    if options.prior and options.masks:
        raise InputError("Give either --prior, a trained prior, or --masks, a dataset to train one on, and not both.")
    labeled = {
        "--source-data": options.source_data,
        "--new-organs": options.new_organs,
        "--target-labels": options.target_labels,
    }
    if recipe.adaptation.pseudo_target == "teacher" and (given := [name for name, path in labeled.items() if path]):
        raise InputError(
            "A recipe whose pseudo_target is `teacher` uses no labeled scans. "
            f"Leave out {given[0]}, or use the default recipe."
        )
    if options.all_folds and not source.other_folds:
        raise InputError(f"{source.directory} has one trained fold. Leave out --all-folds.")
    if options.all_folds and options.new_organs:
        raise InputError("--new-organs extends one fold. Leave out --all-folds.")
    if options.new_organs and not (options.prior or options.masks):
        raise InputError("--new-organs needs a prior that knows them. Give --prior or --masks.")


def _choose_prior(
    target: TargetDataset,
    source: SourceModel,
    recipe: Recipe,
    directory: Path,
    options: AdaptationOptions,
    orientation: str | None,
) -> _PriorChoice:
    """Take the first of: `--prior`, `--masks`, an adapted source's prior, `--source-data`, and predicted masks."""
    if options.prior:
        return _PriorChoice(path := find_prior(Path(options.prior)), read_metadata(path))
    if not options.masks and (stored := find_stored_prior(source)):
        return _PriorChoice(stored[0], read_metadata(stored[0]), label_mapping=stored[1])
    if masks := options.masks or options.source_data:
        run = PriorRun(recipe=recipe, masks=str(Path(masks).resolve()))
        path = directory / f"{compute_prior_digest(run)}.safetensors"
        metadata = read_metadata(path) if path.is_file() else PriorMetadata.from_dataset(Path(masks), recipe)
        return _PriorChoice(path, metadata, run)
    if orientation is None:
        raise build_orientation_error(source, "without --prior or --masks it cannot be found")
    files = [source.checkpoint, *source.other_folds, *chain(*target.files.values())]
    settings = [
        source.plans,
        orientation,
        recipe.model_dump(mode="json", include={"prior": True, "seed": True, "adaptation": {"first_views"}}),
    ]
    name = f"predicted-{compute_digest(files, settings)[:12]}"
    run = PriorRun(recipe=recipe, masks=str(directory.resolve() / name))
    return _PriorChoice(directory / f"{name}.safetensors", None, run)


def _check_prior(
    metadata: PriorMetadata,
    name: StrPath,
    target: TargetDataset,
    source: SourceModel,
    recipe: Recipe,
    options: AdaptationOptions,
) -> None:
    matched_organs = match_organs(source.new_organs, metadata.names, options.organ_map)
    if unmatched_organs := [organ for organ in source.new_organs if organ not in matched_organs]:
        raise InputError(
            f"Neither {source.directory} nor {name} knows {', '.join(unmatched_organs)}. "
            f"Teach the prior with `nnunet-mlm train-prior {options.new_organs} --from PRIOR`, "
            "or pair other names with --organ-map."
        )
    map_collecting_errors(metadata.check_scale, [VolumeReader.open(paths[0]) for paths in target.files.values()])
    if recipe.adaptation.requires_ranking and not get_prior_class(metadata).can_rank:
        raise InputError(
            f"{name} gives a prior that only in-paints, and cannot rank predictions. "
            "Train it with the default recipe, or adapt with --recipe paper."
        )


def match_prior_labels(metadata: PriorMetadata, source: SourceModel, organ_map: Aliases, name: StrPath) -> LabelMapping:
    """Map the organs of the prior `name` to the source's labels. Raises `InputError` if they share none."""
    if not (label_mapping := metadata.match_labels(source.organs, organ_map)):
        raise metadata.build_no_common_organ_error(source.organs, name, source.directory)
    return label_mapping
