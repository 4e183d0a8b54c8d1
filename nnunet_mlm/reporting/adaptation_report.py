"""`report.html` and `scores.csv` of an adaptation, and of `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from matplotlib import style

from nnunet_mlm.config.schema import Recipe
from nnunet_mlm.metrics.segmentation import Scores, compute_nan_mean, compute_organ_means, compute_overall_mean
from nnunet_mlm.metrics.statistics import compute_paired_difference
from nnunet_mlm.quality.dice_estimation import LOW_SCORE
from nnunet_mlm.quality.summary import (
    MIN_SIGNIFICANT_CHANGE,
    AdaptationEffect,
    CaseQuality,
    QualitySummary,
    sort_by_score,
)
from nnunet_mlm.reporting.gallery import Gallery, render_gallery
from nnunet_mlm.reporting.html import encode_png, write_html
from nnunet_mlm.reporting.plots import plot_loss_scatter, plot_losses
from nnunet_mlm.reporting.tables import write_csv

PREDICTION_COLUMNS = ("case", "organ", "score", "reason", "volume_ml")
SCORE_COLUMNS = ("case", "organ", "score", "reason", "score_before", "reason_before", "volume_ml", "volume_ml_before")


@dataclass(frozen=True)
class RunDetails:
    """What an adaptation's report shows besides the estimates."""

    conclusion: str
    """The sentence that says which weights the run kept."""
    history: list[dict[str, float]]
    """One row of mean losses per epoch."""
    recipe: Recipe
    true_dice: Scores = field(default_factory=dict)
    """Of the result, on the cases that have masks which the run did not train on."""
    trained_cases: Sequence[str] = ()
    """The target cases whose masks the run trained on."""
    source_dice: tuple[float, float] | None = None
    """On replayed source scans, before and after."""


@style.context("default")  # nnU-Net's trainer sets a large global font size.
def write_adaptation_report(
    directory: Path, summary: QualitySummary, settings: dict[str, Any], details: RunDetails
) -> None:
    """Write `report.html` and `scores.csv` to `directory`. `settings` are the rows of the settings table."""
    rows = (
        (case.name, organ, *after, *case.before.estimates[organ], case.after.volumes[organ], case.before.volumes[organ])
        for case in summary.cases
        for organ, after in case.after.estimates.items()
    )
    write_csv(directory / "scores.csv", SCORE_COLUMNS, rows)
    points = {
        title: [
            (summary.organs[name], pseudo, reconstruction)
            for case in summary.cases
            for name, (pseudo, reconstruction) in getattr(case, stage).losses.items()
        ]
        for title, stage in (("source", "before"), ("adapted", "after"))
    }
    recipe = details.recipe.model_dump(mode="json", include={"adaptation", "seed"})
    _write_page(
        directory,
        summary,
        details,
        settings=settings,
        loss_curves=encode_png(plot_losses(details.history)) if details.history else None,
        loss_scatter=encode_png(plot_loss_scatter(points)),
        recipe=yaml.safe_dump(recipe, default_flow_style=None),
    )


def write_prediction_report(directory: Path, summary: QualitySummary, settings: dict[str, Any]) -> None:
    """Like `write_adaptation_report` for one model, whose quality is each case's `after`."""
    rows = (
        (case.name, organ, *estimate, case.after.volumes[organ])
        for case in summary.cases
        for organ, estimate in case.after.estimates.items()
    )
    write_csv(directory / "scores.csv", PREDICTION_COLUMNS, rows)
    _write_page(directory, summary, None, settings=settings)


def _write_page(directory: Path, summary: QualitySummary, run: RunDetails | None, **variables: Any) -> None:
    cases, true_dice = sort_by_score(summary.cases), run.true_dice if run else {}
    organ_dice = compute_organ_means(true_dice)
    organ_rows = [_build_organ_row(name, cases, organ_dice) for name in summary.scored_organs]
    write_html(
        directory / "report.html",
        "adaptation.html",
        run=run,
        effect=AdaptationEffect.from_cases(cases),
        low_score=LOW_SCORE,
        labels=summary.organs,
        organ_rows=[row for row in organ_rows if row["case_count"]],
        worse_organs=[row for row in organ_rows if row["change"].mean <= -MIN_SIGNIFICANT_CHANGE],
        absent_organs=[row["name"] for row in organ_rows if not row["case_count"]],
        unscored_organs=[name for name in summary.organs if name not in summary.scored_organs],
        cases=cases,
        case_dice={name: compute_nan_mean(scores.values()) for name, scores in true_dice.items()},
        mean_dice=compute_overall_mean(true_dice),
        galleries={
            case.name: _render_case_gallery(summary, case, has_before=run is not None)
            for case in cases
            if case.name in summary.rendered
        },
        **variables,
    )


def _build_organ_row(name: str, cases: list[CaseQuality], true_dice: dict[str, float]) -> dict[str, Any]:
    present_cases = [case for case in cases if name in case.present_organs]
    before = [case.before.estimates[name].score for case in present_cases]
    after = [case.after.estimates[name].score for case in present_cases]
    return {
        "name": name,
        "case_count": len(present_cases),
        "before": compute_nan_mean(before),
        "after": compute_nan_mean(after),
        "change": compute_paired_difference(before, after),
        "low_score_count": sum(score < LOW_SCORE for score in after),
        "volume": float(np.median([case.after.volumes[name] for case in present_cases] or [0])),
        "true_dice": true_dice.get(name, np.nan),
    }


def _render_case_gallery(summary: QualitySummary, case: CaseQuality, *, has_before: bool) -> Gallery:
    image, before, after, file_grid = summary.rendered[case.name]
    label_maps = {"before": before, "after": after} if has_before else {"prediction": after}
    return render_gallery(image, label_maps, summary.organs[case.lowest_estimate[0]], [after, before], file_grid)
