"""`score`: estimates the Dice of finished masks from any tool."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.io.scans import find_scans
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.options import LabelsOption
from nnunet_mlm.quality.assessment import assess_labels
from nnunet_mlm.quality.dice_estimation import compute_quality_features, estimate_dice
from nnunet_mlm.reporting.tables import write_csv
from nnunet_mlm.runtime.progress import track_progress
from nnunet_mlm.workflows.mask_directory import MaskDirectory
from nnunet_mlm.workflows.mask_inputs import MaskInputs

SCORE_COLUMNS = ("case", "organ", "score", "reason")


class Score(NamedTuple):
    """One organ's estimated Dice in one case, in the order of `SCORE_COLUMNS`."""

    case: str
    organ: str
    score: float
    """An estimate of Dice."""
    reason: str
    """Empty unless the score is low."""


def score(
    predictions: str | Path,
    *,
    prior: str | Path,
    out: str | Path | None = None,
    images: str | Path | None = None,
    labels: LabelsOption | None = None,
    organ_map: Mapping[str, str] | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> list[Score]:
    """Estimate each organ's Dice in a directory of masks, without reference labels.

    Args:
        predictions: A directory of masks.
        prior: A prior file, or the results directory that contains it.
        out: The CSV file to write. If None, nothing is written.
        images: The directory of the masks' scans. With it, each boundary is also compared with the image's edges.
        labels: Label names, as a mapping, a `dataset.json` or text such as `liver=1,spleen=2`.
        organ_map: Pairs of names for one organ.
        overwrite: Whether to replace an earlier result.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available.

    Returns:
        One row per case and organ.
    """
    inputs = MaskInputs.open(Path(predictions), Path(prior), labels, organ_map or {}, device)
    if out is not None:
        _check_replaceable(Path(out), overwrite)
    scans = _find_case_scans(Path(images), inputs.directory) if images else {}

    def score_case(case: str) -> list[Score]:
        mask = inputs.read_case(case).merge_values()
        features = {}
        if mask.label_mapping and scans:
            label_map = Volume(torch.from_numpy(mask.labels)[None], mask.reader.grid)
            image = _read_image(scans[case], mask.reader)
            features = assess_labels(inputs.prior, mask.label_mapping, label_map, image).features
        elif mask.label_mapping:
            features = compute_quality_features(inputs.prior, mask.labels, mask.reader.grid, mask.label_mapping)
        by_index = {index: features.get(value) for index, value in mask.label_mapping.items()}
        return [Score(case, name, *estimate_dice(by_index.get(index))) for index, name in inputs.organ_names.items()]

    rows_by_case = map_collecting_errors(score_case, track_progress(inputs.files, "Scoring", logs_start=False))
    rows = [row for case_rows in rows_by_case for row in case_rows]
    if out is not None:
        write_csv(Path(out), SCORE_COLUMNS, rows)
    return rows


def _find_case_scans(directory: Path, masks: MaskDirectory) -> dict[str, list[Path]]:
    scans = find_scans(directory)
    # One case that is stored as a file per organ has only its directory's name.
    if [*masks.organ_files] == [masks.path.resolve().name] and len(scans) == 1:
        return dict(zip(masks.files, scans.values(), strict=True))
    if missing := [case for case in masks.files if case not in scans]:
        raise InputError(f"{directory} has no scan for the masks {format_list(missing)}. Give both the same case name.")
    return scans


def _read_image(paths: list[Path], mask: VolumeReader) -> Volume:
    """Read a scan's channels along the axes of `mask`, whose grid they must have."""
    channels = []
    for reader in map(VolumeReader.open, paths):
        reader.check_same_grid(mask)
        channels.append(reader.read_finite_voxels(mask.axes))
    return Volume(torch.from_numpy(np.stack(channels, dtype=np.float32)), mask.grid)


def _check_replaceable(out: Path, overwrite: bool) -> None:
    """Raise `InputError` if `out` exists, unless `overwrite` is set and its header is `SCORE_COLUMNS`."""
    if not out.exists():
        return
    header = ",".join(SCORE_COLUMNS).encode()
    if out.is_file():
        with out.open("rb") as file:
            if file.readline(len(header) + len(b"\r\n")).rstrip() == header:
                if overwrite:
                    return
                raise InputError(f"{out} exists. Choose another --out, or add --overwrite.")
    raise InputError(f"{out} exists and `score` did not write it, so it is never replaced. Choose another --out.")
