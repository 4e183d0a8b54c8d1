"""The trained model that adaptation starts from."""

import inspect
import logging
import pydoc
import shutil
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.nnunet.checkpoints import find_checkpoints, get_network_weights, read_checkpoint, write_checkpoint
from nnunet_mlm.nnunet.postprocessing import Postprocessing, read_postprocessing, write_postprocessing

_logger = logging.getLogger(__name__)
PRIOR_KEY = "mlm_prior"
_STOCK_TRAINER = "nnUNetTrainer"
MAX_LABEL = 255  # The reorienting reader writes one byte per voxel.
_NEW_LABEL_LOGIT_OFFSET = 4.0  # In logits, below the background's.


@dataclass(frozen=True)
class SourceModel:
    """An nnU-Net model directory. `checkpoint` and `weights` belong to the student's fold."""

    directory: Path
    checkpoint: Path
    other_folds: list[Path]
    plans: dict[str, Any]
    dataset_json: dict[str, Any]
    trainer_name: str
    configuration_name: str
    mirror_axes: tuple[int, ...]
    weights: dict[str, torch.Tensor]
    new_organs: tuple[str, ...] = ()
    """The organs of the last labels, for which the checkpoints have no outputs."""
    prior_bytes: torch.Tensor | None = None
    """The prior file that an adapted model carries, as uint8."""
    postprocessing: Postprocessing = field(default_factory=list)

    @classmethod
    def load(cls, directory: Path, fold: int | str | None = None) -> "SourceModel":
        """Load a model directory, or a single fold's directory. Raises `InputError` if it is invalid or unsupported.

        Args:
            fold: The student's fold. None selects `all`, or else the first fold.
        """
        path, *other_folds = find_checkpoints(directory, fold)
        directory, checkpoint = path.parent.parent, read_checkpoint(path)
        try:
            plans, name_parts = read_json(directory / "plans.json"), directory.resolve().name.split("__")
            source = cls(
                directory,
                path,
                other_folds,
                plans,
                read_json(directory / "dataset.json"),
                checkpoint.get("trainer_name") or (name_parts[0] if name_parts[2:] else _STOCK_TRAINER),
                checkpoint.get("init_args", {}).get("configuration") or _infer_configuration(path, plans, name_parts),
                tuple(checkpoint.get("inference_allowed_mirroring_axes") or ()),
                get_network_weights(checkpoint),
                prior_bytes=checkpoint.get(PRIOR_KEY),
                postprocessing=read_postprocessing(directory),
            )
            source._check_supported()
        except (AttributeError, KeyError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{path} and its plans.json are not as nnU-Net v2 writes them ({error!r}). Copy the model again."
            ) from None
        return source._resolve_trainer()

    def _resolve_trainer(self) -> "SourceModel":
        """Replace a trainer that is not installed by the stock one, if the plans' own network takes the weights."""
        try:
            recursive_find_trainer_class_by_name(self.trainer_name)
        except RuntimeError:
            cause = f"{self.checkpoint} was made by {self.trainer_name}, which nnU-Net cannot find"
            fix = "Add that trainer's directory to nnUNet_extTrainer"
            source = replace(self, trainer_name=_STOCK_TRAINER)
            try:
                source.load_network()
            except InputError:
                raise InputError(f"{cause}. {fix}.") from None
            _logger.warning("%s. Using the network of its plans, which the weights fit. %s if it differs.", cause, fix)
            return source
        return self

    def _check_supported(self) -> None:
        if self.configuration.get("previous_stage"):
            raise InputError(
                f"{self.directory} is a cascade, which is not supported. Use a 3d_fullres or 3d_lowres model."
            )
        max_label = max(self.organs.values())
        if max_label > MAX_LABEL:
            raise InputError(f"{self.directory / 'dataset.json'} has the label {max_label}; the limit is {MAX_LABEL}.")
        # A softmax network writes the index of its output, whatever the dataset.json says.
        if not self.labels.has_regions and max_label != len(self.organs):
            raise InputError(
                f"{self.directory / 'dataset.json'}: labels must run from 1 without gaps, as the network's outputs do. "
                "Restore the file that it was trained with."
            )
        # nnU-Net calls whatever the plans name, with the arguments that they give.
        architecture = self.configuration["architecture"]
        layers = [architecture["arch_kwargs"][key] for key in architecture.get("_kw_requires_import", ())]
        for name in filter(None, [architecture["network_class_name"], *layers]):
            located = pydoc.locate(name)
            if located is not None and not (isinstance(located, type) and issubclass(located, nn.Module)):
                raise InputError(
                    f"{self.directory / 'plans.json'} would run {name}, which is not a torch module. Do not use it."
                )

    @cached_property
    def configuration(self) -> dict[str, Any]:
        """The plans' configuration, with inheritance resolved and old layouts converted."""
        with warnings.catch_warnings(action="ignore"):  # nnU-Net warns of each old layout that it converts.
            resolved = PlansManager(self.plans).get_configuration(self.configuration_name).configuration
        return {key: value for key, value in resolved.items() if key not in ("inherits_from", "next_stage")}

    @cached_property
    def labels(self) -> LabelSet:
        """The labels of the model's `dataset.json`."""
        return LabelSet.from_dataset_json(self.dataset_json, self.directory / "dataset.json")

    @property
    def organs(self) -> dict[str, int]:
        """The label value of each organ, by name."""
        return self.labels.organs

    @property
    def description(self) -> str:
        """The model's dataset, trainer and configuration, for a report."""
        return f"{self.plans['dataset_name']}, {self.trainer_name}, {self.configuration_name}"

    @property
    def channel_count(self) -> int:
        """The number of input channels."""
        return len(self.configuration["normalization_schemes"])

    @property
    def is_2d(self) -> bool:
        """Whether the network takes slices."""
        return len(self.configuration["patch_size"]) == 2

    @property
    def mirrored_volume_axes(self) -> tuple[int, ...]:
        """`mirror_axes` as axes of a volume. A 2D network is invariant to the order of slices."""
        return (0, *(axis + 1 for axis in self.mirror_axes)) if self.is_2d else self.mirror_axes

    def build_network(self, plans: dict[str, Any]) -> nn.Module:
        """Build an untrained network through the source's trainer, since some trainers define the architecture."""
        build = recursive_find_trainer_class_by_name(self.trainer_name).build_network_architecture
        manager = PlansManager(plans)
        configuration = manager.get_configuration(self.configuration_name)
        head_count = manager.get_label_manager(self.dataset_json).num_segmentation_heads
        description: tuple[Any, ...] = (manager, configuration)
        if (
            "plans_manager" not in inspect.signature(build).parameters
        ):  # As stock prediction tells the two signatures apart.
            description = (
                configuration.network_arch_class_name,
                configuration.network_arch_init_kwargs,
                configuration.network_arch_init_kwargs_req_import,
            )
        return build(*description, self.channel_count, head_count, enable_deep_supervision=False)

    def add_organs(self, names: list[str]) -> "SourceModel":
        """Return a source that predicts the same labels, with an untrained output for each of `names`."""
        if self.labels.has_regions:
            raise InputError(
                f"{self.directory} predicts regions, to which no organ can be added. Leave out --new-organs."
            )
        order = ["background", *self.organs, *names, *(() if self.labels.ignore is None else ["ignore"])]
        dataset_json = self.dataset_json | {"labels": {name: value for value, name in enumerate(order)}}
        extended = replace(self, dataset_json=dataset_json, new_organs=tuple(names))
        extended._check_supported()
        return extended

    def get_head_parameter_names(self) -> list[str]:
        """Return the names of the parameters whose shape depends on the number of labels."""
        parameters, extended_parameters = (
            dict(source._build_untrained_network().named_parameters()) for source in (self, self.add_organs([" "]))
        )
        return [name for name, weight in parameters.items() if weight.shape != extended_parameters[name].shape]

    def _build_untrained_network(self) -> nn.Module:
        return self.build_network(self.plans | {"configurations": {self.configuration_name: self.configuration}})

    def load_network(self, other_fold: Path | None = None) -> nn.Module:
        """Return the network with the weights of the checkpoint `other_fold`, by default the student's."""
        network = self._build_untrained_network()
        try:
            weights = get_network_weights(read_checkpoint(other_fold)) if other_fold else self.weights
            if self.new_organs:
                weights = {
                    key: _add_output_channels(weights[key], initial_weight.shape)
                    for key, initial_weight in network.state_dict().items()
                }
            network.load_state_dict(weights)
        except (RuntimeError, KeyError):
            raise InputError(
                f"{other_fold or self.checkpoint} does not fit the plans.json and dataset.json in {self.directory}. "
                "Restore the files that it was trained with."
            ) from None
        return network

    def create_checkpoint(self, weights: dict[str, torch.Tensor], mirrors: bool = True) -> dict[str, Any]:
        """Return the entries that stock prediction reads. They name the source's trainer, so no plugin is needed."""
        return {
            "network_weights": weights,
            "trainer_name": self.trainer_name,
            "init_args": {"configuration": self.configuration_name},
            "inference_allowed_mirroring_axes": self.mirror_axes if mirrors and self.mirror_axes else None,
        }

    def copy_to(self, directory: Path) -> None:
        """Write the model to `directory`, with the student's fold as `fold_all`."""
        for fold, path in (("all", None), *enumerate(self.other_folds)):
            weights = self.load_network(path).state_dict()
            write_checkpoint(directory / f"fold_{fold}" / "checkpoint_final.pth", self.create_checkpoint(weights))
        write_json(directory / "plans.json", self.plans)
        write_json(directory / "dataset.json", self.dataset_json)
        write_postprocessing(self.postprocessing, directory)
        if (self.directory / "dataset_fingerprint.json").is_file():
            shutil.copyfile(self.directory / "dataset_fingerprint.json", directory / "dataset_fingerprint.json")


def _infer_configuration(checkpoint: Path, plans: dict[str, Any], name_parts: list[str]) -> str:
    """Return the configuration of a weights-only checkpoint: the end of its directory's name, or the only one."""
    names = list(plans["configurations"])
    if name_parts[-1] in names:
        return name_parts[-1]
    if len(names) > 1:
        raise InputError(
            f"{checkpoint} holds only weights, and its plans have the configurations {', '.join(names)}. "
            f"Name the model's directory as nnU-Net does, such as nnUNetTrainer__nnUNetPlans__{names[-1]}."
        )
    return names[0]


def _add_output_channels(weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Extend `weight` to `shape` with copies of the background's channel, whose lower bias keeps the argmax."""
    for axis, (size, new_size) in enumerate(zip(weight.shape, shape, strict=False)):
        if new_size > size:
            added = weight.narrow(axis, 0, 1).repeat_interleave(new_size - size, axis)
            return torch.cat([weight, added - _NEW_LABEL_LOGIT_OFFSET * (weight.ndim == 1)], axis)
    return weight
