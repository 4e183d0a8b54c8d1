"""The plugin's plans files: stock plans, plus an `mlm` entry that records the run."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from nnunet_mlm.config.schema import Config, Recipe
from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.migrations.plans import migrate_run_record
from nnunet_mlm.nnunet.paths import PREPROCESSED, get_root_directory

ADAPT_PLANS = "nnUNetMLMPlans"
PRIOR_PLANS = "nnUNetMLMPriorPlans"
PRIOR_CONFIGURATION = "masks"
PLANS_VERSION = 3


class Storage(Config):
    """A directory of preprocessed cases, with the reader and transposition that export must undo."""

    data_identifier: str
    image_reader_writer: str
    transpose_forward: list[int]

    @classmethod
    def from_plans(cls, plans: dict[str, Any], data_identifier: str) -> "Storage":
        """Describe the directory `data_identifier`, preprocessed with `plans`."""
        return cls(
            data_identifier=data_identifier,
            image_reader_writer=plans["image_reader_writer"],
            transpose_forward=plans["transpose_forward"],
        )


class LabeledStorage(Storage):
    """A `Storage` whose cases have masks."""

    unlabeled: Annotated[list[int], Field(alias="unlabelled")]
    """The model's labels that these scans' masks count as background."""


class AdaptationRun(Config):
    """The `mlm` entry of an adaptation. It is exported with the model, so it has no paths and no case names."""

    version: int = PLANS_VERSION
    kind: Literal["adaptation"] = "adaptation"
    recipe: Recipe
    label_mapping: LabelMapping
    source_orientation: str
    storage: Storage
    replay: LabeledStorage | None
    """The source's labeled cases, if any were given."""
    new_organ_data: Annotated[LabeledStorage | None, Field(alias="examples")] = None
    """The cases in which the new organs are labeled."""
    target_labels: LabeledStorage | None = None
    """The target's cases whose masks were given for training."""
    source_check: LabeledStorage | None = None
    """A few of the cases of `replay` under the source's own normalization, to measure forgetting."""
    all_folds: bool = False
    new_labels: list[int] = Field(default_factory=list)
    source_normalized_storage: Annotated[Storage | None, Field(alias="as_before")] = None
    """The scans under the source's own normalization, if the target's differs."""
    organ_map: dict[str, str] = Field(default_factory=dict)
    dataset_json: dict[str, Any]
    """The exported model's: the source's labels, with the target's channels and file extension."""
    digest: Annotated[str, Field(alias="identity")]
    """A digest of the inputs and the settings."""


class PriorRun(Config):
    """The `mlm` entry of a prior's training."""

    version: int = PLANS_VERSION
    kind: Literal["prior"] = "prior"
    recipe: Recipe
    masks: str
    """The raw dataset's directory, which is read in place."""
    start: str | None = None
    """The file of a prior to fine-tune."""


def read_run(plans: dict[str, Any]) -> AdaptationRun | PriorRun | None:
    """Return the run that the plans' `mlm` entry records, or None for stock plans."""
    if "mlm" not in plans:
        return None
    try:
        record = migrate_run_record(plans["mlm"])
        if record["version"] > PLANS_VERSION:
            raise InputError(f"{plans['plans_name']} was written by a newer nnunet-mlm. Upgrade nnunet-mlm to use it.")
        return (PriorRun if record["kind"] == "prior" else AdaptationRun).model_validate(record)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{plans['plans_name']} has an invalid `mlm` entry. Prepare it again. Cause: {error}"
        ) from None


def get_inputs_directory(plans: dict[str, Any]) -> Path:
    """Return the directory with copies of the source and the prior, which make a prepared dataset portable."""
    return get_root_directory(PREPROCESSED) / plans["dataset_name"] / f"{plans['plans_name']}_inputs"


def get_plans_path(plans: dict[str, Any]) -> Path:
    """Return the path of the plans file in the preprocessed dataset."""
    return get_root_directory(PREPROCESSED) / plans["dataset_name"] / f"{plans['plans_name']}.json"


def check_plans_name(name: str) -> None:
    """Raise `InputError` unless `name` is a valid name for the plugin's plans."""
    # The prefix prevents overwriting stock plans or their data. nnU-Net splits directory names at `__`.
    if not name.startswith("nnUNetMLM") or not name.isidentifier() or "__" in name:
        raise InputError(f"The plans name {name!r} must start with nnUNetMLM, and hold only letters, digits and one _.")


def check_plans_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` exists and has no `mlm` entry."""
    if path.exists() and not (isinstance(content := read_json(path), dict) and "mlm" in content):
        raise InputError(f"{path} exists, and nnunet-mlm did not write it. Choose another --plans-name.")


def write_plans(plans: dict[str, Any], dataset_json: dict[str, Any]) -> None:
    """Write the plans file, and `dataset.json` unless it exists."""
    check_plans_replaceable(path := get_plans_path(plans))
    if not path.with_name("dataset.json").exists():
        write_json(path.with_name("dataset.json"), dataset_json)
    write_json(path, plans)


def create_prior_plans(dataset_name: str, plans_name: str, run: PriorRun) -> dict[str, Any]:
    """Return the minimal plans that nnU-Net's trainer accepts, with `run` as the `mlm` entry."""
    return {
        "dataset_name": dataset_name,
        "plans_name": plans_name,
        "label_manager": "LabelManager",
        "configurations": {PRIOR_CONFIGURATION: {"data_identifier": plans_name, "architecture": {}}},
        "mlm": run.model_dump(mode="json"),
    }
