"""Confidence intervals of paired differences."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from nnunet_mlm.metrics.statistics import compute_paired_difference


def test_the_interval_matches_the_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 9))
    difference = compute_paired_difference([*first, np.nan], [*second, 1])
    assert (difference.low, difference.high, difference.cases) == pytest.approx(
        (*ttest_rel(second, first).confidence_interval(), 9)
    )
