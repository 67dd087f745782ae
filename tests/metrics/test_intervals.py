"""Confidence intervals and significance tests on grouped samples, checked by simulation."""

import numpy as np
import pytest
import torch

from lit_vision.experiments.comparison import compute_mean_difference
from lit_vision.metrics.intervals import SampleGroups, compute_score_interval, compute_wilson_interval
from lit_vision.metrics.results import MultilabelResult

REPETITION_COUNT = 4000
CORRELATION = 0.2
EQUAL_SIZES = [20] * 25
UNEQUAL_SIZES = np.geomspace(2, 80, 25).round().astype(int).tolist()
SCENARIOS = [
    pytest.param(EQUAL_SIZES, 0.8, 0.97, id="equal sizes"),
    pytest.param(EQUAL_SIZES, 0.95, 0.97, id="high accuracy"),
    pytest.param(UNEQUAL_SIZES, 0.8, 0.97, id="unequal sizes"),
    pytest.param([20] * 8, 0.8, 0.975, id="eight groups"),
    # With few groups or few errors, the intervals are conservative.
    pytest.param([20] * 5, 0.8, 0.995, id="five groups"),
    pytest.param(UNEQUAL_SIZES, 0.95, 0.99, id="unequal sizes and high accuracy"),
]


def build_groups(group_sizes):
    return SampleGroups(np.repeat(np.arange(1, len(group_sizes) + 1), group_sizes))


def simulate_scores(rng, group_sizes, accuracy, shape):
    """Draw from a beta-binomial model whose intraclass correlation is CORRELATION."""
    concentration = 1 / CORRELATION - 1
    group_accuracies = rng.beta(
        accuracy * concentration, (1 - accuracy) * concentration, (*shape, len(group_sizes))
    )
    probabilities = group_accuracies.repeat(group_sizes, axis=-1)
    return (rng.random(probabilities.shape) < probabilities).astype(float)


def compute_coverage(intervals, true_value):
    return np.mean([low <= true_value <= high for low, high in intervals])


@pytest.mark.slow
@pytest.mark.parametrize(("group_sizes", "accuracy", "max_coverage"), SCENARIOS)
def test_accuracy_interval_has_nominal_coverage(group_sizes, accuracy, max_coverage):
    scores = simulate_scores(np.random.default_rng(0), group_sizes, accuracy, [REPETITION_COUNT])
    groups = build_groups(group_sizes)
    intervals = [compute_score_interval(row, groups) for row in torch.from_numpy(scores)]
    assert 0.93 <= compute_coverage(intervals, accuracy) <= max_coverage


@pytest.mark.parametrize(("group_sizes", "accuracy", "max_coverage"), SCENARIOS)
def test_equal_models_differ_significantly_at_the_nominal_rate(group_sizes, accuracy, max_coverage):
    scores = simulate_scores(np.random.default_rng(0), group_sizes, accuracy, [REPETITION_COUNT, 2, 1])
    groups = build_groups(group_sizes)
    differences = [compute_mean_difference(*pair, groups) for pair in scores]
    assert 0.93 <= np.mean([not difference.is_significant for difference in differences]) <= max_coverage


def test_three_seed_difference_has_nominal_coverage():
    rng = np.random.default_rng(0)
    candidate_scores = simulate_scores(rng, EQUAL_SIZES, 0.85, [1000, 3])
    baseline_scores = simulate_scores(rng, EQUAL_SIZES, 0.8, [1000, 3])
    groups = build_groups(EQUAL_SIZES)
    differences = [
        compute_mean_difference(*pair, groups) for pair in zip(candidate_scores, baseline_scores, strict=True)
    ]
    assert 0.93 <= compute_coverage([(low, high) for _, low, high in differences], 0.05) <= 0.98


def test_map_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)

    def generate_result(group_count):
        """Give each group its own prevalence and its own shift of the logits, for each of three labels."""
        prevalences = rng.beta(1.2, 2.8, (group_count, 3)).repeat(20, axis=0)
        shifts = rng.normal(0, 0.5, (group_count, 3)).repeat(20, axis=0)
        labels = torch.from_numpy(rng.random(prevalences.shape) < prevalences)
        probabilities = (1.5 * labels + torch.from_numpy(rng.normal(shifts))).sigmoid()
        return MultilabelResult({}, labels, probabilities > 0.5, probabilities.amax(dim=1), probabilities)

    population_map = float(generate_result(10_000).sample_scores.mean())
    groups = build_groups(EQUAL_SIZES)
    intervals = [compute_score_interval(generate_result(25).sample_scores, groups) for _ in range(1000)]
    assert 0.93 <= compute_coverage(intervals, population_map) <= 0.97


def test_variance_equals_an_explicit_jackknife():
    values = np.random.default_rng(0).random(8)
    groups = SampleGroups(np.array([7, -3, 0, 7, 0, -3, 7, 9]))
    means = [np.delete(values, indices).mean() for indices in ([0, 3, 6], [1, 5], [2], [4], [7])]
    assert groups.count == 5
    assert groups.compute_variance_of_mean(values) == pytest.approx(
        4 / 5 * np.square(means - values.mean()).sum()
    )


@pytest.mark.parametrize("group_hashes", [None, np.zeros(4, int), np.array([0, 0, 1, 2])])
def test_samples_that_share_no_group_are_independent(group_hashes):
    assert SampleGroups.from_hashes(group_hashes) is None


def test_split_without_errors_counts_each_group_as_at_most_one_sample():
    low, high = compute_score_interval(torch.ones(500, dtype=torch.float64), build_groups(EQUAL_SIZES))
    assert 0.85 < low < compute_wilson_interval(1, 25)[0]
    assert high == pytest.approx(1)


def test_single_group_supports_no_conclusion():
    groups = build_groups([50])
    assert compute_score_interval(torch.ones(50, dtype=torch.float64), groups) == compute_wilson_interval(
        1, 1
    )
    assert not compute_mean_difference(np.ones((1, 50)), np.full((1, 50), 0.1), groups).is_significant
