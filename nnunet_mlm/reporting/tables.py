"""CSV files that are safe to open in a spreadsheet."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunet_mlm.io.files import write_atomically


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Write a header and `rows` atomically. NaN becomes an empty cell, and formulas are escaped."""
    with write_atomically(path) as staging, staging.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows([columns, *(map(_format_cell, row) for row in rows)])


def _format_cell(value: str | float) -> str:
    if isinstance(value, str):
        # A spreadsheet would evaluate such text as a formula.
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if math.isnan(value) else str(round(value, 6))
