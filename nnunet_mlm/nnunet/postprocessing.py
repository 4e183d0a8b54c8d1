"""Carries the result of `nnUNetv2_determine_postprocessing` over. Its JSON file is read, and never its pickle."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from batchgenerators.utilities.file_and_folder_operations import save_pickle
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.components import keep_largest_components
from nnunet_mlm.io.files import read_json, write_atomically, write_json

_logger = logging.getLogger(__name__)
_FUNCTION = remove_all_but_largest_component_from_segmentation
Postprocessing = list[list[int]]
"""For each step, the label values of whose union only the largest connected component is kept."""


def read_postprocessing(model_directory: Path) -> Postprocessing:
    """Read the steps in the model's directory, or else those of its cross-validation with the most folds."""
    cross_validations = sorted(model_directory.glob("crossval_results_folds_*"), key=lambda path: -len(path.name))
    for directory in (model_directory, *cross_validations):
        if (path := directory / "postprocessing.json").is_file():
            return _parse_steps(read_json(path), path)
        if (pickle_path := path.with_suffix(".pkl")).is_file():
            _logger.warning("Leaving out %s: a pickle can run code, and there is no %s.", pickle_path, path.name)
    return []


def _parse_steps(content: Any, path: Path) -> Postprocessing:
    try:
        if set(content["postprocessing_fns"]) <= {_FUNCTION.__name__}:
            steps = [options["labels_or_regions"] for options in content["postprocessing_kwargs"]]
            return [
                np.unique(np.hstack(step) if isinstance(step, list) else step).astype(int).tolist() for step in steps
            ]
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"{path} lists other steps than {_FUNCTION.__name__}. Move it to go without postprocessing.")


def write_postprocessing(steps: Postprocessing, directory: Path) -> None:
    """Write `postprocessing.json`, and a new pickle for `nnUNetv2_apply_postprocessing`, if there are any steps."""
    if not steps:
        return
    options = [{"labels_or_regions": values} for values in steps]
    content = {"postprocessing_fns": [_FUNCTION.__name__] * len(steps), "postprocessing_kwargs": options}
    write_json(directory / "postprocessing.json", content)
    with write_atomically(directory / "postprocessing.pkl") as staging:
        save_pickle(([_FUNCTION] * len(steps), options), str(staging))


def apply_postprocessing(labels: np.ndarray, steps: Postprocessing) -> np.ndarray:
    """Return the label map that nnU-Net's function would give for `steps`."""
    for values in steps:
        if (mask := np.isin(labels, values)).any():
            labels = labels * (~mask | keep_largest_components(mask, 1))
    return labels
