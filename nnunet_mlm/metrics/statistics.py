"""Confidence intervals for paired differences between models."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_UPPER_QUANTILE = 0.975  # Of a two-sided 95% confidence interval.


class Difference(NamedTuple):
    """A mean over cases, with its 95% confidence interval. Unknown values are NaN."""

    mean: float
    low: float
    high: float
    cases: int


def compute_paired_difference(first: Iterable[float], second: Iterable[float]) -> Difference:
    """Return the mean of `second - first` with its Student's t interval, over the pairs without NaN."""
    differences = np.subtract([*second], [*first])
    differences = differences[~np.isnan(differences)]
    count = len(differences)
    mean = float(differences.mean()) if count else np.nan
    half_width = np.nan
    if count > 1:
        half_width = float(stdtrit(count - 1, _UPPER_QUANTILE) * differences.std(ddof=1) / count**0.5)
    return Difference(mean, mean - half_width, mean + half_width, count)
