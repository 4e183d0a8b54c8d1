"""The HTML report and the CSV files of `compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_mlm.metrics.comparison import Comparison
from nnunet_mlm.reporting.html import write_html
from nnunet_mlm.reporting.tables import write_csv

COMPARISON_FILE_NAMES = ("report.html", "metrics.csv", "summary.csv")
METRICS_COLUMNS = ("model", "case", "organ", "dice", "surface_dice", "hd95")
SUMMARY_COLUMNS = ("model", "organ", "metric", "mean", "cases", "change", "change_low", "change_high")


def write_comparison(
    directory: Path,
    comparison: Comparison,
    labels: Mapping[str, int],
    galleries: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Write the files of `COMPARISON_FILE_NAMES` to `directory`.

    Args:
        labels: Each organ's label value in the rendered images, which determines its color.
        galleries: By case, the organ that the planes intersect and the result of `render_gallery`.
        settings: The rows of the report's settings table.
    """
    rows = (
        (model, case, organ, *metrics)
        for model, cases in comparison.metrics.items()
        for case, organs in cases.items()
        for organ, metrics in organs.items()
    )
    write_csv(directory / "metrics.csv", METRICS_COLUMNS, rows)
    summaries = comparison.compute_summaries()
    summary_rows = (
        (row.model, row.organ, row.metric, row.mean, row.cases, row.change.mean, row.change.low, row.change.high)
        for row in summaries
    )
    write_csv(directory / "summary.csv", SUMMARY_COLUMNS, summary_rows)
    write_html(
        directory / "report.html",
        "comparison.html",
        comparison=comparison,
        summaries=summaries,
        case_dice={model: comparison.compute_case_dice(model) for model in comparison.metrics},
        labels=labels,
        galleries=galleries,
        settings=settings,
    )
