"""Reads a source's training orientation from its data, since the model does not record it."""

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.conversion import convert_volume
from nnunet_mlm.io.discovery import list_volume_files
from nnunet_mlm.io.volumes import find_most_common_orientation
from nnunet_mlm.nnunet.paths import PREPROCESSED, RAW, find_dataset_directory
from nnunet_mlm.nnunet.reorientation import READER_ORIENTATION
from nnunet_mlm.nnunet.source_model import SourceModel


def find_recorded_orientation(source: SourceModel) -> str | None:
    """Return the orientation that the source's reader or its raw or preprocessed dataset implies, or None."""
    if source.plans["image_reader_writer"].endswith("WithReorient"):
        return READER_ORIENTATION
    name = source.plans["dataset_name"]
    # nnU-Net's three directories usually share a parent.
    sibling_directory = source.directory.resolve().parent.parent.parent / RAW / name
    for raw in (find_dataset_directory(RAW, name), sibling_directory):
        if raw and (files := list_volume_files(raw / "imagesTr") or list_volume_files(raw / "labelsTr")):
            return find_most_common_orientation(map(convert_volume, files))
    preprocessed = find_dataset_directory(PREPROCESSED, name)
    if preprocessed and (files := list_volume_files(preprocessed / "gt_segmentations")):
        return find_most_common_orientation(map(convert_volume, files))
    return None


def build_orientation_error(source: SourceModel, reason: str) -> InputError:
    """Build the error for a source whose orientation is not recorded. `reason` says why it is not inferred."""
    return InputError(
        f"{source.directory} does not record how its training scans were stored, {source.plans['dataset_name']} is not "
        f"available, and {reason}. Give their orientation, as in --source-orientation LPS."
    )
