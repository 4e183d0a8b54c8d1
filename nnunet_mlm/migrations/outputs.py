"""Output directories of adaptations up to 0.3.1, which had no manifest."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

# The model was copied just after the report was written.
_MAX_WRITE_DELAY_SECONDS = 60
_CASE_EXTENSION = re.compile(r"\.(nii|nii\.gz|nrrd|mha|npz|pkl)$")
_OTHER_FILE_NAME = re.compile(
    r"(dataset|dataset_fingerprint|plans|summary|dice_per_case)\.json|checkpoint_final\.pth|progress\.png"
    r"|training_log_.*\.txt"
)


def find_unlisted_outputs(directory: Path, subdirectories: Iterable[str]) -> list[Path]:
    """List the files that have the names that the run wrote, and were not modified after its report.

    Args:
        directory: Holds a run that the caller has shown to be ours.
    """
    scores_path, report_path = directory / "scores.csv", directory / "report.html"
    if not (scores_path.is_file() and report_path.is_file()):
        return []
    with scores_path.open(encoding="utf-8", errors="replace", newline="") as file:
        cases = {row[0].removeprefix("'") for row in csv.reader(file) if row}
    paths = [scores_path, report_path] + [
        path
        for name in subdirectories
        for path in (directory / name).rglob("*")
        if _OTHER_FILE_NAME.fullmatch(path.name) or _CASE_EXTENSION.sub("", path.name) in cases
    ]
    deadline = min(scores_path.stat().st_mtime, report_path.stat().st_mtime) + _MAX_WRITE_DELAY_SECONDS
    return [path for path in paths if path.is_file() and path.stat().st_mtime <= deadline]
