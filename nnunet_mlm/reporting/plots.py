"""Plots of losses."""

from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunet_mlm.io.files import write_atomically
from nnunet_mlm.reporting.rendering import get_label_color

History = list[dict[str, float]]
"""A row per epoch: its last step, its duration and the mean of each loss."""
_DENSE_POINT_COUNT = 200
_MARKER_SIZE, _DENSE_MARKER_SIZE = 18, 5
_LOSS_AXIS_LIMITS = (-1.03, 0.03)  # Both losses are a negative Dice.


def _draw_losses(axes: Axes, history: History) -> None:
    for name in dict.fromkeys(name for row in history for name in row if name not in ("step", "seconds")):
        rows = [row for row in history if name in row]
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker=".", label=name)
    if history:
        axes.legend()
    axes.set(ylabel="mean over the epoch")


@style.context("default")
def plot_progress(history: History, path: Path) -> None:
    """Write a plot of the losses and the epoch durations to `path`."""
    figure = Figure(figsize=(8, 7), layout="constrained")
    loss_axes, time_axes = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    _draw_losses(loss_axes, history)
    time_axes.plot([row["step"] for row in history], [row["seconds"] for row in history], marker=".")
    time_axes.set(xlabel="step", ylabel="epoch time [s]", ylim=(0, None))
    with write_atomically(path) as staging:
        figure.savefig(staging)


def plot_losses(history: History) -> Figure:
    """Plot each loss against the step."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    _draw_losses(figure.add_subplot(xlabel="step"), history)
    return figure


def plot_loss_scatter(points: dict[str, list[tuple[int, float, float]]]) -> Figure:
    """Plot the paper's Figure 6. `points` has, by subplot title, rows of label, pseudo loss and reconstruction loss."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, 2, sharex=True, sharey=True), points.items(), strict=True):
        labels, pseudo, reconstruction = np.reshape(rows, (-1, 3)).T
        marker_size = _MARKER_SIZE if len(rows) < _DENSE_POINT_COUNT else _DENSE_MARKER_SIZE
        axes.scatter(pseudo, reconstruction, marker_size, get_label_color(labels), alpha=0.75, linewidths=0)
        axes.set(title=title, xlabel="pseudo loss", ylabel="reconstruction loss")
        axes.set(xlim=_LOSS_AXIS_LIMITS, ylim=_LOSS_AXIS_LIMITS)
        axes.label_outer()
    return figure
