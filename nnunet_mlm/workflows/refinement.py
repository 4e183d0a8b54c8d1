"""`refine`: corrects finished masks from any tool."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nnunet_mlm.errors import InputError, map_collecting_errors
from nnunet_mlm.geometry.grid import MM3_PER_ML
from nnunet_mlm.geometry.volume import reorient
from nnunet_mlm.io.outputs import OutputDirectory
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.matching import match_organs
from nnunet_mlm.postprocessing.refinement import Refinement, refine_labels
from nnunet_mlm.reporting.tables import write_csv
from nnunet_mlm.runtime.progress import track_progress
from nnunet_mlm.workflows.mask_directory import MaskDirectory
from nnunet_mlm.workflows.mask_inputs import MaskInputs

_logger = logging.getLogger(__name__)
EDITS_FILE_NAME = "edits.csv"
EDITS_COLUMNS = ("case", "organ", "action", "volume_ml", "new_organ", "reason")
UNCHANGED = "unchanged"


class EditRow(NamedTuple):
    """One row of `edits.csv`, in the order of `EDITS_COLUMNS`."""

    case: str
    organ: str
    """Empty if the row is about the whole case."""
    action: str
    volume_ml: float
    new_organ: str = ""
    reason: str = ""


def refine(
    predictions: str | Path,
    *,
    prior: str | Path,
    out: str | Path,
    labels: str | Path | Mapping[str, int] | None = None,
    organ_map: Mapping[str, str] | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> list[str]:
    """Remove stray components, correct swapped labels and fill cavities in a directory of masks.

    A case outside the prior's distribution is copied byte for byte. Every edit and every such case is printed, and
    listed in `out/edits.csv`.

    Args:
        predictions: Directory of masks.
        prior: Prior file, or the results directory that contains it.
        out: Output directory. It receives every mask under its own file name.
        labels: Label names, as a mapping, a `dataset.json` or text such as `liver=1,spleen=2`.
        organ_map: Pairs of names for one organ.
        overwrite: Whether to replace existing output files.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available.

    Returns:
        The names of the cases that changed.
    """
    predictions, out = Path(predictions), Path(out)
    inputs = MaskInputs.open(predictions, Path(prior), labels, organ_map or {}, device)
    if out.is_file() or out.resolve() == predictions.resolve():
        raise InputError(f"{out} is a file, or contains the masks themselves. Give another directory as --out.")
    metadata_paths = [path] if (path := inputs.dataset_json) else []
    organ_files, copies = inputs.directory.organ_files, _list_outputs(inputs.directory)
    output_names = [*(name for files in copies.values() for name in files), *(path.name for path in metadata_paths)]
    matched_names = [name for names in inputs.matches.values() for name in names]
    outputs = OutputDirectory(out)
    outputs.check_writable([*output_names, EDITS_FILE_NAME], overwrite=overwrite)

    def refine_case(case: str) -> list[EditRow]:
        original = inputs.read_case(case)
        reader, merged = original.reader, original.merge_values()
        refinement = refine_labels(inputs.prior, merged.labels, reader.grid, merged.label_mapping)
        refined = original.restore_values(refinement.labels) if refinement.edits else original.labels
        regions = inputs.directory.read_case(case)[2].regions if organ_files and refinement.edits else {}
        for (name, path), organ in zip(copies[case].items(), organ_files.get(case, [""]), strict=True):
            (staging / name).parent.mkdir(exist_ok=True)
            if refinement.edits and not organ_files:
                reader.write_with_header(refined, staging / name)
                continue
            shutil.copyfile(path, staging / name)
            if refinement.edits and match_organs([organ], matched_names):
                _write_organ_file(path, np.isin(refined, regions[organ]), reader.axes, staging / name)
        return _build_rows(case, refinement, {label: name for name, label in merged.organs.items()})

    with outputs.stage_files() as staging:
        rows_by_case = map_collecting_errors(refine_case, track_progress(inputs.files, "Refining", logs_start=False))
        rows = [row for case_rows in rows_by_case for row in case_rows]
        write_csv(staging / EDITS_FILE_NAME, EDITS_COLUMNS, rows)
        for path in metadata_paths:
            shutil.copyfile(path, staging / path.name)
    for row in rows:
        _logger.info("%s", _format_row(row))
    return list(dict.fromkeys(row.case for row in rows if row.action != UNCHANGED))


def _list_outputs(directory: MaskDirectory) -> dict[str, dict[str, Path]]:
    """Return each case's input files, by the relative path of their refined copies."""
    outputs = {}
    for case, first_path in directory.files.items():
        paths = directory.organ_files.get(case, {"": first_path}).values()
        prefix = f"{case}/" if directory.organ_files and (directory.path / case).is_dir() else ""
        outputs[case] = {prefix + path.name: path for path in paths}
    return outputs


def _write_organ_file(path: Path, mask: np.ndarray, axes: str, destination: Path) -> None:
    """Write `mask`, which lies along `axes`, with the header and the foreground value of the binary mask `path`."""
    reader = VolumeReader.open(path)
    voxels = reader.read_labels()
    mask = reorient(torch.from_numpy(mask), axes, reader.axes).numpy()
    if (mask != (voxels > 0)).any():
        reader.write_with_header(mask.astype(voxels.dtype) * max(1, voxels.max()), destination)


def _build_rows(case: str, refinement: Refinement, names: dict[int, str]) -> list[EditRow]:
    """Return one row per organ and action, and one per out-of-distribution case or organ."""
    organ_reasons = {names[label]: reason for label, reason in refinement.organ_reasons.items()}
    if refinement.case_reason:
        details = (f"{name}: {reason}" for name, reason in organ_reasons.items())
        return [EditRow(case, "", UNCHANGED, 0, reason="; ".join([refinement.case_reason, *details]))]
    volumes: dict[tuple[str, str, str], float] = defaultdict(float)
    for edit in refinement.edits:
        new_organ = names[edit.new_label] if edit.action == "relabeled" else ""
        volumes[names[edit.old_label or edit.new_label], edit.action, new_organ] += edit.region.volume / MM3_PER_ML
    return [
        *(EditRow(case, organ, action, volume, new_organ) for (organ, action, new_organ), volume in volumes.items()),
        *(EditRow(case, organ, UNCHANGED, 0, reason=reason) for organ, reason in organ_reasons.items()),
    ]


def _format_row(row: EditRow) -> str:
    subject = f"{row.case}: {row.organ}" if row.organ else row.case
    if row.action == UNCHANGED:
        return f"{subject}: unchanged, outside the prior's distribution: {row.reason}"
    volume = f"{row.volume_ml:.1f}" if row.volume_ml >= 1 else f"{row.volume_ml:.2g}"
    return f"{subject}: {row.action} {volume} mL" + (f" as {row.new_organ}" if row.new_organ else "")
