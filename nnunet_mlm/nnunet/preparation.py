"""Writes the inputs of nnUNetTrainerMLMAdapt to a dataset's preprocessed directory."""

import shutil
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from nnunet_mlm.config.schema import Recipe
from nnunet_mlm.io.files import compute_digest, merge_directory, remove_path, write_json
from nnunet_mlm.io.outputs import remove_matching_files
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.migrations.recipes import get_canonical_adaptation
from nnunet_mlm.nnunet.labeled_dataset import LabeledDataset
from nnunet_mlm.nnunet.paths import EXTENSIONS_NAME, GEOMETRY_NAME, INPUT_FILES
from nnunet_mlm.nnunet.plans import (
    AdaptationRun,
    LabeledStorage,
    Storage,
    check_plans_replaceable,
    get_inputs_directory,
    get_plans_path,
    write_plans,
)
from nnunet_mlm.nnunet.preprocessing import (
    find_reusable_storage,
    preprocess_cases,
    remove_unused_data,
    select_normalization_schemes,
)
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.nnunet.target_dataset import TargetDataset
from nnunet_mlm.prior.serialization import PRIOR_FILE_NAME

SOURCE_CHECK_COUNT = 5


@dataclass(frozen=True)
class AdaptationInputs:
    """The validated inputs of one adaptation."""

    target: TargetDataset
    source: SourceModel
    source_data: LabeledDataset | None
    source_orientation: str
    prior: Path
    recipe: Recipe
    label_mapping: LabelMapping
    """From the prior's organs to the source's labels. Nothing downstream matches their names again."""
    organ_map: dict[str, str] = field(default_factory=dict)
    new_organ_data: LabeledDataset | None = None
    """The dataset in which the source's new organs are labeled."""
    target_labels: LabeledDataset | None = None
    all_folds: bool = False

    @cached_property
    def digest(self) -> str:
        """A digest of every input and setting that affects the result."""
        source, target = self.source, self.target
        files = [source.checkpoint, *source.other_folds, self.prior, *chain(*target.files.values())]
        adaptation = get_canonical_adaptation(self.recipe.adaptation.model_dump(mode="json"))
        recipe = {"adaptation": adaptation, "seed": self.recipe.seed}
        replay, new_organ_data, target_labels = (
            data and compute_digest(chain(*data.images.values()), data.digest)
            for data in (self.source_data, self.new_organ_data, self.target_labels)
        )
        optional = [new_organ_data, target_labels and {"target_labels": target_labels}, self.all_folds]
        settings = [
            source.plans,
            source.organs,
            self.source_orientation,
            target.extensions,
            target.is_ct,
            recipe,
            replay,
        ]
        return compute_digest(files, [*settings, *sorted(self.organ_map.items()), *filter(None, optional)])


def prepare_adaptation(dataset_name: str, plans_name: str, inputs: AdaptationInputs) -> dict[str, Any]:
    """Preprocess the cases, copy the source and the prior, and write and return the plans."""
    source, target, orientation = inputs.source, inputs.target, inputs.source_orientation
    plans = Reorientation.from_orientation(source, orientation).create_plans()
    plans.update(dataset_name=dataset_name, plans_name=plans_name)
    configuration = plans["configurations"][source.configuration_name]
    directory = get_plans_path(plans).parent
    check_plans_replaceable(get_plans_path(plans))

    def store_target() -> Storage:
        reusable = find_reusable_storage(directory, plans, source.configuration_name, target.files)
        return reusable or preprocess_cases(directory, plans, source.configuration_name, target.files)

    schemes = select_normalization_schemes(configuration["normalization_schemes"], target.is_ct)
    source_normalized_storage = store_target() if schemes != configuration["normalization_schemes"] else None
    configuration["normalization_schemes"] = schemes
    storage = store_target()
    configuration["data_identifier"] = storage.data_identifier

    def store_labeled(data: LabeledDataset, schemes: list[str]) -> LabeledStorage:
        configurations = {source.configuration_name: configuration | {"normalization_schemes": schemes}}
        stored = preprocess_cases(
            directory, plans | {"configurations": configurations}, source.configuration_name, data
        )
        return LabeledStorage(**stored.model_dump(), unlabeled=data.unlabeled)

    replay = source_check = new_organ_storage = None
    if data := inputs.source_data:
        replay = store_labeled(data, schemes)
        source_check = store_labeled(data.subsample(SOURCE_CHECK_COUNT), source.configuration["normalization_schemes"])
    if data := inputs.new_organ_data:
        new_organ_storage = store_labeled(data, select_normalization_schemes(schemes, data.is_ct))

    extensions = list(target.extensions.values())
    run = AdaptationRun(
        recipe=inputs.recipe,
        label_mapping=inputs.label_mapping,
        source_orientation=orientation,
        storage=storage,
        replay=replay,
        new_organ_data=new_organ_storage,
        target_labels=store_labeled(inputs.target_labels, schemes) if inputs.target_labels else None,
        source_check=source_check,
        all_folds=inputs.all_folds,
        new_labels=[source.organs[name] for name in source.new_organs],
        source_normalized_storage=source_normalized_storage,
        organ_map=inputs.organ_map,
        dataset_json={
            "channel_names": target.channel_names,
            **{key: value for key, value in source.dataset_json.items() if key in ("labels", "regions_class_order")},
            "numTraining": len(extensions),
            "file_ending": max(extensions, key=extensions.count),
        },
        digest=inputs.digest,
    )
    # Remove the plans first and write them last, so that an interruption never pairs them with other inputs.
    remove_path(get_plans_path(plans))
    with merge_directory(get_inputs_directory(plans)) as staging:
        source.copy_to(staging / "source")
        shutil.copyfile(inputs.prior, staging / PRIOR_FILE_NAME)
        write_json(staging / EXTENSIONS_NAME, target.extensions)
        write_json(staging / GEOMETRY_NAME, target.read_geometries())
        remove_matching_files(get_inputs_directory(plans), INPUT_FILES)
    plans["mlm"] = run.model_dump(mode="json")
    write_plans(plans, target.dataset_json)
    remove_unused_data(directory)
    return plans
