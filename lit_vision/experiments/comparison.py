"""Paired comparisons of runs, with confidence intervals that include sampling and seed variance."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from lit_vision.metrics.intervals import SampleGroups
from lit_vision.metrics.predictions import sort_by_content
from lit_vision.reporting.diagnostics import SPLIT_TITLES
from lit_vision.reporting.run_record import FinishedRun
from lit_vision.support.errors import pluralize
from lit_vision.support.files import hash_values


class Difference(NamedTuple):
    """A difference in a metric, with the bounds of its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return "{:+.2f} ({:+.2f} to {:+.2f})".format(*(100 * fraction for fraction in self))


def compute_mean_difference(
    candidate_scores: np.ndarray, baseline_scores: np.ndarray, groups: SampleGroups | None = None
) -> Difference:
    """Return the candidate's mean minus the baseline's, with seeds and samples as crossed random effects.

    With one seed, the interval includes only the sampling variance.

    Args:
        candidate_scores: Per-sample scores, shape (seed_count, sample_count).
        baseline_scores: Scores of the same samples. The seed count may differ.
        groups: The groups of the samples, which replace them as the independent units.
    """
    sample_count = candidate_scores.shape[1]
    sample_differences = candidate_scores.mean(axis=0) - baseline_scores.mean(axis=0)
    mean = float(sample_differences.mean())
    if groups and groups.count == 1:  # the variance between groups is unknown
        return Difference(mean, -1, 1)
    if groups:
        sampling_degrees = groups.degrees_of_freedom
        sampling_variance = groups.compute_variance_of_mean(sample_differences)
    else:
        sampling_degrees = max(1, sample_count - 1)
        sampling_variance = sample_differences.var() / sampling_degrees
    # One discordant pseudo-observation is added, because agreement on a few samples does not prove equality.
    sampling_variance += 1 / sample_count**2
    components = [(sampling_variance, sampling_degrees)]  # variances of the mean, with degrees of freedom
    for scores in (candidate_scores, baseline_scores):
        if (seed_count := len(scores)) > 1:
            components.append((_estimate_seed_variance(scores, groups) / seed_count, seed_count - 1))
    total_variance = sum(variance for variance, _ in components)
    # The Welch-Satterthwaite equation.
    degrees_of_freedom = total_variance**2 / sum(variance**2 / degrees for variance, degrees in components)
    half_width = float(stdtrit(degrees_of_freedom, 0.975) * total_variance**0.5)
    return Difference(mean, max(-1, mean - half_width), min(1, mean + half_width))


def _estimate_seed_variance(scores: np.ndarray, groups: SampleGroups | None) -> float:
    """Return the variance between seeds, minus the interaction that the sampling variance includes."""
    seed_count, sample_count = scores.shape
    residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
    if groups:
        interaction = sum(map(groups.compute_variance_of_mean, residuals)) / (seed_count - 1)
    else:
        interaction = np.square(residuals).sum() / (
            (seed_count - 1) * max(1, sample_count - 1) * sample_count
        )
    return max(0, scores.mean(axis=1).var(ddof=1) - interaction)


def compare_paired_runs(
    candidate_runs: Collection[FinishedRun], baseline_runs: Collection[FinishedRun], split: str
) -> Difference | None:
    """Return the difference on `split`, or None unless all runs evaluated the same images and labels."""
    runs = [*candidate_runs, *baseline_runs]
    run_scores = []
    sample_sets = set()
    for run in runs:
        predictions = run.predictions[split]
        if predictions is None:
            return None
        labels = predictions.result.labels.numpy()
        order = sort_by_content(predictions.digests, labels)
        sample_sets.add((predictions.digests[order].tobytes(), labels[order].tobytes()))
        run_scores.append(predictions.result.sample_scores.numpy()[order])
    if len(sample_sets) != 1 or not candidate_runs or not baseline_runs:
        return None
    candidate_scores, baseline_scores = np.split(np.stack(run_scores), [len(candidate_runs)])
    return compute_mean_difference(candidate_scores, baseline_scores, find_groups(runs, split))


def find_groups(runs: Collection[FinishedRun], split: str) -> SampleGroups | None:
    """Return the groups of `split` in content order. If the runs disagree, use the fewest groups."""
    groupings = []
    for run in runs:
        predictions = run.predictions[split]
        if predictions and predictions.group_hashes is not None:
            order = sort_by_content(predictions.digests, predictions.result.labels.numpy())
            groupings.append(SampleGroups.from_hashes(predictions.group_hashes[order]))
    return min(filter(None, groupings), key=lambda groups: groups.count, default=None)


def compare_runs(runs: list[FinishedRun]) -> list[str]:
    """Return sentences that compare each configuration with the first."""
    configurations = _group_by_configuration(runs)
    baseline_runs = configurations[0]
    baseline_name = _format_name(baseline_runs)
    comparisons = []
    pairing_errors = []
    for candidate_runs in configurations[1:]:
        name = _format_name(candidate_runs)
        differences = {
            split: difference
            for split in ("val", "test")
            if (difference := compare_paired_runs(candidate_runs, baseline_runs, split))
        }
        for split, difference in differences.items():
            metric_title = f"{SPLIT_TITLES[split]} {baseline_runs[0].metric_title}"
            conclusion = "statistically significant" if difference.is_significant else "not significant"
            groups = find_groups([*candidate_runs, *baseline_runs], split)
            group_clause = f", on {pluralize(groups.count, 'group')}" if groups else ""
            comparisons.append(
                f"{name} minus {baseline_name}, in {metric_title}: {difference} points{group_clause}; "
                f"{conclusion}."
            )
        if not differences:
            reason = "were not evaluated on the same images"
            if not all(run.directory.predictions.exists() for run in [*candidate_runs, *baseline_runs]):
                reason = "do not both store per-image predictions"
            pairing_errors.append(f"{name} and {baseline_name} {reason}, so they cannot be paired.")
    if not comparisons:
        return pairing_errors
    note = "The 95% intervals include sampling variance and seed variance."
    if min(map(len, configurations)) == 1:
        note = "The 95% intervals exclude seed variance; to include it, give several seeds of each setting."
    return [*comparisons, *pairing_errors, note]


def _group_by_configuration(runs: list[FinishedRun]) -> list[list[FinishedRun]]:
    """Group the runs that differ only in their seed. If all of them do, keep each run separate."""
    runs_by_hash: dict[str, list[FinishedRun]] = {}
    distinct_runs = {run.directory.path.resolve(): run for run in runs}
    for run in distinct_runs.values():
        settings = run.settings | {"seed_everything": None}
        runs_by_hash.setdefault(hash_values(settings, run.summary.get("code_fingerprints")), []).append(run)
    return list(runs_by_hash.values()) if len(runs_by_hash) > 1 else [[run] for run in runs]


def _format_name(runs: list[FinishedRun]) -> str:
    return str(runs[0].directory.path) + (f" ({len(runs)} seeds)" if len(runs) > 1 else "")
