"""nnU-Net's three root directories, and the files that nnunet-mlm writes in them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import LOCK_NAME, STAGING_PREFIX
from nnunet_mlm.runtime.environment import override_environment

RAW, PREPROCESSED, RESULTS = "nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"
EXTENSIONS_NAME = "endings.json"
GEOMETRY_NAME = "nifti_geometry.json"
DUPLICATE_FOLD_MARKER = "same_as_fold_0.txt"
"""In a kept source with several folds, this file prevents `fold_all` from counting twice in the ensemble."""

# Glob patterns of the files that nnunet-mlm writes in each kind of directory.
CASE_FILES = ("*.b2nd", "*.pkl")
MODEL_FILES = (
    "plans.json",
    "dataset.json",
    "dataset_fingerprint.json",
    "postprocessing.json",
    "postprocessing.pkl",
    "fold_*/checkpoint_final.pth",
    "fold_*/training_log_*.txt",
    "fold_*/progress.png",
    f"fold_all/{DUPLICATE_FOLD_MARKER}",
)
INPUT_FILES = ("prior.safetensors", EXTENSIONS_NAME, GEOMETRY_NAME, *(f"source/{pattern}" for pattern in MODEL_FILES))
WORKSPACE_FILES = (
    f"**/{LOCK_NAME}",
    f"**/{STAGING_PREFIX}*",
    f"**/{STAGING_PREFIX}*/**/*",
    f"{PREPROCESSED}/*/dataset.json",
    f"{PREPROCESSED}/*/nnUNetMLMPlans.json",
    *(f"{PREPROCESSED}/*/nnUNetMLMData_*/{pattern}" for pattern in CASE_FILES),
    *(f"{PREPROCESSED}/*/nnUNetMLMPlans_inputs/{pattern}" for pattern in INPUT_FILES),
    *(
        f"{RESULTS}/*/*/{pattern}"
        for pattern in (*MODEL_FILES, "fold_all/checkpoint_latest.pth", "*/prior.safetensors")
    ),
)


def get_root_directory(variable: str) -> Path:
    """Return the directory in the environment variable `variable`. Raises `InputError` if it is not set."""
    if not os.environ.get(variable):
        raise InputError(
            f"{variable} is not set. Set nnU-Net's variables, or use `nnunet-mlm train-prior` and "
            "`nnunet-mlm adapt`, which need none."
        )
    return Path(os.environ[variable])


def find_dataset_directory(variable: str, name: str) -> Path | None:
    """Return the directory of the dataset `name`, or None if `variable` is not set or the dataset is missing."""
    directory = Path(os.environ.get(variable, "")) / name
    return directory if os.environ.get(variable) and directory.is_dir() else None


def find_dataset(dataset: int | str, variable: str = RAW) -> Path:
    """Return the directory of a dataset, given by number or full name. Raises `InputError` unless it is unique."""
    parent = get_root_directory(variable)
    text = str(dataset)
    matches = sorted(parent.glob(f"Dataset{int(text):03d}_*")) if text.isdecimal() else [parent / Path(text).name]
    matches = [directory for directory in matches if directory.is_dir()]
    if not matches:
        raise InputError(f"{parent} has no dataset {dataset}. Give its number or its directory's name.")
    if len(matches) > 1:
        raise InputError(f"{parent} has several datasets numbered {dataset}. Give the directory's full name.")
    return matches[0]


@contextmanager
def use_workspace(directory: Path) -> Iterator[None]:
    """Point nnU-Net's variables at `directory`, so that the user's directories are neither needed nor modified."""
    variables = {variable: str(directory.resolve() / variable) for variable in (RAW, PREPROCESSED, RESULTS)}
    with override_environment(variables):
        yield
