"""95% confidence intervals for metrics between 0 and 1, for independent or grouped samples."""

import math

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

Z_95 = 1.959964
# The weight, in errors, of a prior that a group's samples are perfectly correlated. Without it, a split with
# few errors underestimates the correlation, and one with no errors cannot estimate it.
PRIOR_ERROR_COUNT = 0.5


class SampleGroups:
    """A partition of samples into independent groups, within which scores may be correlated.

    Args:
        group_hashes: The hash of each sample's group. A sample with hash 0 forms a group of its own.
    """

    def __init__(self, group_hashes: np.ndarray) -> None:
        singleton_ids = np.where(group_hashes == 0, np.arange(len(group_hashes)), -1)
        _, self.group_indices, self.sizes = np.unique(
            np.stack([group_hashes, singleton_ids], axis=1), axis=0, return_inverse=True, return_counts=True
        )

    @staticmethod
    def from_hashes(group_hashes: np.ndarray | None) -> SampleGroups | None:
        """Return None if no two samples share a group."""
        if group_hashes is None or not group_hashes.any():
            return None
        groups = SampleGroups(group_hashes)
        return groups if groups.count < len(group_hashes) else None

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def effective_count(self) -> float:
        """Kish's effective number of groups, which is below `count` if their sizes differ."""
        return float(self.sizes.sum() ** 2 / np.square(self.sizes).sum())

    @property
    def degrees_of_freedom(self) -> float:
        return max(1, self.effective_count - 1)

    def compute_variance_of_mean(self, values: np.ndarray) -> float:
        """Return the delete-one-group jackknife variance of the mean of `values`, given 2 or more groups."""
        residual_sums = np.bincount(self.group_indices, weights=values - values.mean())
        mean_shifts = residual_sums / (len(values) - self.sizes)
        return float((self.count - 1) / self.count * np.square(mean_shifts).sum())


def compute_wilson_interval(proportion: float, sample_count: float) -> tuple[float, float]:
    """Return the Wilson score interval, which unlike the normal approximation is valid near 0 and 1."""
    z_squared_over_n = Z_95**2 / sample_count
    center = proportion + z_squared_over_n / 2
    half_width = math.sqrt(z_squared_over_n * (proportion * (1 - proportion) + z_squared_over_n / 4))
    denominator = 1 + z_squared_over_n
    return max(0.0, (center - half_width) / denominator), min(1.0, (center + half_width) / denominator)


def compute_score_interval(sample_scores: Tensor, groups: SampleGroups | None = None) -> tuple[float, float]:
    """Return the Wilson interval of the mean, at the sample size that gives a proportion its variance."""
    effective_count = _compute_binomial_count(sample_scores) / compute_design_effect(sample_scores, groups)
    return compute_wilson_interval(float(sample_scores.mean().clamp(0, 1)), effective_count)


def compute_design_effect(sample_scores: Tensor, groups: SampleGroups | None) -> float:
    """Return the factor by which `groups` reduce the effective sample size (Korn and Graubard, 1998)."""
    if groups is None:
        return 1.0
    sample_count = len(sample_scores)
    if groups.count == 1:
        return float(sample_count)
    mean = float(sample_scores.mean().clamp(0, 1))
    independent_variance = float(sample_scores.var(correction=0)) / sample_count
    variance_ratio = groups.compute_variance_of_mean(sample_scores.numpy()) / max(independent_variance, 1e-24)
    # For an accuracy near 1, this is about the number of errors.
    error_count = _compute_binomial_count(sample_scores) * mean * (1 - mean)
    prior_ratio = sample_count / groups.effective_count
    design_effect = float(np.average([variance_ratio, prior_ratio], weights=[error_count, PRIOR_ERROR_COUNT]))
    # The variance is estimated from the groups, so Student's quantile replaces the normal one.
    quantile_ratio = float(stdtrit(groups.degrees_of_freedom, 0.975)) / Z_95
    return min(float(sample_count), max(1, design_effect) * quantile_ratio**2)


def _compute_binomial_count(sample_scores: Tensor) -> float:
    """Return the number of Bernoulli trials whose mean has the same variance as that of the scores."""
    mean = float(sample_scores.mean().clamp(0, 1))
    variance = float(sample_scores.var(correction=0))
    if variance > 1e-12 and mean > 1e-12:
        return len(sample_scores) * mean * (1 - mean) / variance
    return len(sample_scores)
