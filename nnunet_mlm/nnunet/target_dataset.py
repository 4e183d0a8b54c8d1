"""The unlabeled scans that a model is adapted to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_mlm.errors import InputError, map_collecting_errors
from nnunet_mlm.io.discovery import split_extension
from nnunet_mlm.io.files import read_json
from nnunet_mlm.io.scans import find_scans, inspect_scan
from nnunet_mlm.io.volumes import MAX_VOXELS, VolumeReader
from nnunet_mlm.nnunet.normalization import select_ct_channels
from nnunet_mlm.nnunet.source_model import SourceModel


@dataclass(frozen=True)
class TargetDataset:
    """The validated target scans. `files` maps each case name to its channel files."""

    files: dict[str, list[Path]]
    is_ct: list[bool]
    """Per channel."""
    channel_names: dict[str, str]
    dataset_json: dict[str, Any]

    @classmethod
    def inspect(
        cls, images: Path, source: SourceModel, dataset_json_file: Path | None = None, *, has_steps: bool = True
    ) -> "TargetDataset":
        """Validate the scans in `images` against `source`, and decide which channels are CT.

        Args:
            dataset_json_file: The target's `dataset.json`, which need not exist.
            has_steps: Whether the run has any training steps.
        """
        files = find_scans(images)
        dataset_json = read_json(dataset_json_file) if dataset_json_file and dataset_json_file.is_file() else {}
        if not isinstance(dataset_json, dict):
            raise InputError(f"{dataset_json_file} is not a JSON object. Write it as nnU-Net's, or remove it.")

        def inspect_case(paths: list[Path]) -> list[bool | None]:
            _check_resampled_size(VolumeReader.open(paths[0]), source)
            return inspect_scan(paths, source.channel_count)

        hounsfield_flags = map_collecting_errors(inspect_case, files.values())
        # Undecided channels get z-scores, which clip nothing, unless the source stays untrained and needs its window.
        is_ct = select_ct_channels(files, hounsfield_flags, source, default=not has_steps)
        names = _get_channel_names(dataset_json)
        if len(names) != source.channel_count:
            names = ["CT" if ct else "image" for ct in is_ct]
        channel_names = {str(channel): name for channel, name in enumerate(names)}
        defaults = {"channel_names": channel_names, "labels": {"background": 0}}
        return cls(files, is_ct, channel_names, defaults | dataset_json)

    @property
    def extensions(self) -> dict[str, str]:
        """Each case's file extension."""
        return {name: split_extension(paths[0])[1] for name, paths in self.files.items()}

    def read_geometries(self) -> dict[str, dict[str, Any]]:
        """Return each case's NIfTI header fields, which its predicted mask gets."""
        return {name: VolumeReader.open(paths[0]).read_nifti_geometry() for name, paths in self.files.items()}


def _get_channel_names(dataset_json: dict[str, Any]) -> list[str]:
    names = dataset_json.get("channel_names") or dataset_json.get("modality")
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=lambda key: (len(key), key))]
    return [str(name).strip() for name in names] if isinstance(names, list) else []


def _check_resampled_size(reader: VolumeReader, source: SourceModel) -> None:
    spacing = source.configuration["spacing"]
    voxel_volume = np.prod(spacing) * (reader.grid.spacing.max() if source.is_2d else 1)
    if (voxel_count := reader.grid.extent.prod() / voxel_volume) > MAX_VOXELS:
        raise InputError(
            f"{reader.path} would have {voxel_count:,.0f} voxels at the model's spacing, "
            f"over the limit of {MAX_VOXELS:,}. Crop it, or correct its spacing if that is not in millimeters."
        )
