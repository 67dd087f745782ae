"""Distribution-free tolerance bounds (Wilks, 1941): thresholds that a fraction of future samples passes."""

import math

import numpy as np
from scipy.special import bdtr


def find_tolerance_rank(sample_count: int, coverage: float, confidence: float) -> int:
    """Return the largest k for which the k-th lowest sample is a lower bound of `coverage` of the population.

    The bound holds with probability `confidence`. The result is 0 if there are too few samples.
    """
    failure_probabilities = bdtr(np.arange(sample_count), sample_count, 1 - coverage)
    return int((failure_probabilities <= 1 - confidence + 1e-12).sum())


def count_required_samples(coverage: float, confidence: float) -> int:
    """Return the smallest sample count for which `find_tolerance_rank` is positive."""
    return math.ceil(math.log(1 - confidence + 1e-12) / math.log(coverage))
