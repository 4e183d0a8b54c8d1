"""Preprocesses scans for the source network, or reuses equivalent stock preprocessed data."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.configuration import default_num_processes
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mlm.data.masks import UNLABELED
from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.orientation import get_array_axes
from nnunet_mlm.io.files import compute_digest, merge_directory, read_json
from nnunet_mlm.io.outputs import remove_matching_files
from nnunet_mlm.io.volumes import accept_rounded_sforms
from nnunet_mlm.nnunet.labeled_dataset import LabeledDataset
from nnunet_mlm.nnunet.paths import CASE_FILES
from nnunet_mlm.nnunet.plans import Storage
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.nnunet.reorientation import READER_ORIENTATION
from nnunet_mlm.nnunet.resampling import FastConfigurationManager
from nnunet_mlm.nnunet.source_model import MAX_LABEL
from nnunet_mlm.runtime.progress import track_progress
from nnunet_mlm.runtime.threads import prefetch_map

_DATA_PREFIX = "nnUNetMLMData_"
_DIGEST_LENGTH = 12
_UNLABELED_PLACEHOLDER = MAX_LABEL + 1
_VOXEL_SETTINGS = (
    "preprocessor_name",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_data_kwargs",
)


def select_normalization_schemes(source_schemes: list[str], is_ct: list[bool]) -> list[str]:
    """Use z-scores for channels that are not CT, which a CT window would clip, often to a single value."""
    return [
        "ZScoreNormalization" if scheme == "CTNormalization" and not ct else scheme
        for scheme, ct in zip(source_schemes, is_ct, strict=True)
    ]


def get_voxel_settings(plans: dict[str, Any], configuration_name: str) -> dict[str, Any]:
    """Return the settings that determine a preprocessed voxel's value, except spacing and orientation."""
    manager = PlansManager(plans)
    configuration = manager.get_configuration(configuration_name).configuration
    settings = {key: configuration[key] for key in _VOXEL_SETTINGS}
    if "CTNormalization" in configuration["normalization_schemes"]:
        settings["window"] = manager.foreground_intensity_properties_per_channel
    return settings


def find_reusable_storage(
    dataset_directory: Path, plans: dict[str, Any], configuration_name: str, files: dict[str, list[Path]]
) -> Storage | None:
    """Return stock preprocessed data that equals what `preprocess_cases` would write, or None.

    Stock data depends on labels if it was normalized within a mask, which labels extend, or with a CT window,
    which comes from labeled voxels. The target's own window differs from the source's, so it does not match.
    """
    expected = get_voxel_settings(plans, configuration_name)
    if any(expected["use_mask_for_norm"]) or len(plans["configurations"][configuration_name]["spacing"]) == 2:
        return None
    for path in sorted(dataset_directory.glob("[!.]*.json")):
        stock_plans = read_json(path)
        if not isinstance(stock_plans, dict) or "configurations" not in stock_plans or "mlm" in stock_plans:
            continue
        for name in stock_plans["configurations"]:
            configuration = PlansManager(stock_plans).get_configuration(name)
            if len(configuration.spacing) != 3 or get_voxel_settings(stock_plans, name) != expected:
                continue
            storage = Storage.from_plans(stock_plans, configuration.data_identifier)
            try:
                if _is_reusable(PreprocessedDataset(dataset_directory, storage), plans, configuration_name, files):
                    return storage
            except InputError:
                continue
    return None


def _is_reusable(
    dataset: PreprocessedDataset, plans: dict[str, Any], configuration_name: str, files: dict[str, list[Path]]
) -> bool:
    if dataset.names != sorted(files):
        return False
    axes = get_array_axes(READER_ORIENTATION, plans["transpose_forward"])
    spacing = plans["configurations"][configuration_name]["spacing"]
    for name in dataset.names:
        if max(path.stat().st_ctime for path in files[name]) > (dataset.directory / f"{name}.pkl").stat().st_mtime:
            return False
        grid = dataset.load_case(name).get_grid(axes)
        if (np.round(grid.spacing * grid.shape / spacing) != grid.shape).any():
            return False
    return True


def preprocess_cases(
    dataset_directory: Path,
    plans: dict[str, Any],
    configuration_name: str,
    scans: dict[str, list[Path]] | LabeledDataset,
) -> Storage:
    """Preprocess `scans` into a directory named after their digest, unless that directory is complete.

    Args:
        scans: Each case's channel files, or a `LabeledDataset`, whose masks are then stored too.
    """
    labeled_dataset, files = (scans, scans.images) if isinstance(scans, LabeledDataset) else (None, scans)
    manager = PlansManager(plans)
    configuration = manager.get_configuration(configuration_name)
    settings = [
        get_voxel_settings(plans, configuration_name),
        configuration.spacing,
        manager.transpose_forward,
        [*files],
    ]
    image_paths = [path for paths in files.values() for path in paths]
    digest = compute_digest(image_paths, [settings, labeled_dataset and labeled_dataset.digest])
    storage = Storage.from_plans(plans, f"{_DATA_PREFIX}{digest[:_DIGEST_LENGTH]}")
    directory = dataset_directory / storage.data_identifier
    if all((directory / f"{name}{suffix}").is_file() for name in files for suffix in (".b2nd", "_seg.b2nd", ".pkl")):
        return storage

    def preprocess_named_case(name: str) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        labels = labeled_dataset.read_labels(name, get_array_axes(READER_ORIENTATION)) if labeled_dataset else None
        return preprocess_case(files[name], plans, configuration_name, labels)

    cases = prefetch_map(preprocess_named_case, files, default_num_processes)
    with merge_directory(directory) as staging, accept_rounded_sforms(), closing(cases):
        for name, (data, mask, properties) in zip(track_progress(files, "Preprocessing"), cases, strict=True):
            blocks, chunks = comp_blosc2_params(data.shape, tuple(configuration.patch_size), data.itemsize)
            try:
                nnUNetDatasetBlosc2.save_case(data, mask, properties, str(staging / name), chunks, blocks)
            except RuntimeError:  # blosc2 reports a full disk as a plain RuntimeError.
                raise InputError(f"{dataset_directory} cannot be written to. Free some space, and run again.") from None
    return storage


def preprocess_case(
    files: list[Path], plans: dict[str, Any], configuration_name: str, labels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Run nnU-Net's preprocessing on one case.

    Args:
        files: One file per channel.
        labels: Shape (Z, Y, X), along the reader's axes. Values may be `UNLABELED`.

    Returns:
        The image (C, Z, Y, X), the mask (1, Z, Y, X) and nnU-Net's properties.
    """
    manager = PlansManager(plans)
    configuration = FastConfigurationManager(
        manager.get_configuration(configuration_name).configuration, has_labels=labels is not None
    )
    with accept_rounded_sforms():
        image, properties = manager.image_reader_writer_class().read_images(list(map(str, files)))
    # nnU-Net uses -1 for voxels outside the body, so unlabeled voxels get a placeholder value meanwhile.
    segmentation = None if labels is None else np.where(labels == UNLABELED, _UNLABELED_PLACEHOLDER, labels)[None]
    image, mask, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
        image, segmentation, properties, manager, configuration, {"labels": {"background": 0}}
    )
    if labels is not None:
        mask = np.where(mask == _UNLABELED_PLACEHOLDER, UNLABELED, mask.clip(min=0))
    return image, mask, properties


def remove_unused_data(dataset_directory: Path) -> None:
    """Delete the outputs of `preprocess_cases` that no plans file refers to."""
    plans = b"".join(path.read_bytes() for path in dataset_directory.glob("*.json"))
    for directory in dataset_directory.glob(f"{_DATA_PREFIX}*"):
        if directory.name.encode() not in plans:
            remove_matching_files(directory, CASE_FILES)
