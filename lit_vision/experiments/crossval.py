"""The results of cross-validation: pooled metrics, out-of-fold predictions and suspect labels."""

import statistics
from pathlib import Path

import numpy as np
import torch
from scipy.special import stdtrit

from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.data.multilabel import format_label
from lit_vision.data.splits.folds import NO_FOLD
from lit_vision.experiments.sweep_grid import SweepRun
from lit_vision.metrics.intervals import SampleGroups, compute_score_interval
from lit_vision.metrics.predictions import sort_by_content
from lit_vision.metrics.results import MulticlassResult, MultilabelResult, Result
from lit_vision.reporting.console_summary import print_class_table
from lit_vision.reporting.diagnostics import describe_regression
from lit_vision.reporting.html import render_evaluation_page
from lit_vision.reporting.report_data import build_predictions, compute_class_metrics, render_examples
from lit_vision.reporting.run_record import FinishedRun, SplitReport
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import InputError, format_list
from lit_vision.support.outputs import OutputWriter, escape_csv_path

CSV_HEADERS = {
    "predictions.csv": ["path", "label", "predicted", "confidence", "label_confidence", "fold"],
    "suspects.csv": ["path", "label", "suggested", "confidence", "label_confidence", "fold"],
}
RESULT_FILES = (*CSV_HEADERS, "report.html")
MAX_SUSPECT_EXAMPLES = 48


def read_fold_results(
    runs: list[SweepRun], data: ImageData, fold_ids: np.ndarray
) -> tuple[list[Result], list[str]]:
    """Return each fold's result in dataset order, and warnings about problems that its metrics hide."""
    results: list[Result] = []
    warnings = []
    for fold, run in enumerate(runs):
        finished_run = FinishedRun(run.directory.path)
        predictions = finished_run.predictions["test"]
        digests = data.index.digests[fold_ids == fold]
        if not predictions or not np.array_equal(np.sort(predictions.digests), np.sort(digests)):
            raise InputError(
                f"{run.directory.path} did not evaluate its entire fold; remove trainer.limit_test_batches"
            )
        content_ranks = sort_by_content(digests, data.index.labels[fold_ids == fold]).argsort()
        order = sort_by_content(predictions.digests, predictions.result.labels.numpy())[content_ranks]
        state_dict = {name: values[order] for name, values in predictions.result.state_dict().items()}
        results.append(Result.from_state_dict(state_dict))
        if regression := describe_regression(finished_run.summary):
            warnings.append(f"in fold {fold}, {regression}")
        if code_changes := run.directory.find_code_changes(run.code):
            warnings.append(f"fold {fold} was run before a change to {format_list(code_changes)}")
    return results, warnings


def compute_pooled_interval(
    fold_means: list[float], pooled_result: Result, groups: SampleGroups | None
) -> tuple[float, float]:
    """Return the interval over all samples. Without `groups`, widen it to Student's t over the folds."""
    low, high = compute_score_interval(pooled_result.sample_scores, groups)
    if groups:  # the folds only approximate unknown groups, and a union of both intervals would be too wide
        return low, high
    fold_count = len(fold_means)
    half_width = float(stdtrit(fold_count - 1, 0.975)) * statistics.stdev(fold_means) / fold_count**0.5
    mean = float(pooled_result.sample_scores.mean())
    return max(0, min(low, mean - half_width)), min(1, max(high, mean + half_width))


def write_results(
    config: Config,
    data: ImageData,
    fold_ids: np.ndarray,
    fold_results: list[Result],
    fold_warnings: list[str],
    output_directory: Path,
    writer: OutputWriter,
) -> None:
    """Write `RESULT_FILES` to `output_directory`, and print the metrics."""
    writer.require_replaceable(*(output_directory / name for name in RESULT_FILES))
    indices = np.flatnonzero(fold_ids != NO_FOLD)
    result = _pool_results(fold_results, fold_ids[indices])
    confidence_order = result.label_confidences.argsort(stable=True)
    suspect_rows = confidence_order[~result.is_correct[confidence_order]].tolist()
    csv_rows = _build_csv_rows(data, indices, fold_ids, result)
    rows_by_file = {"predictions.csv": csv_rows, "suspects.csv": [csv_rows[row] for row in suspect_rows]}
    for name, rows in rows_by_file.items():
        writer.write_csv(output_directory / name, CSV_HEADERS[name], rows)

    warnings = [*data.index.warnings, *fold_warnings, *_describe_unassigned_samples(config, data, indices)]
    metrics = result.compute_metrics(len(data.classes)) | {"count": len(indices)}
    report_data = compute_class_metrics(data, result)
    report_data["suspects"] = render_examples(data, indices, result, suspect_rows[:MAX_SUSPECT_EXAMPLES])
    source = config.settings["data"]["source"]
    report = SplitReport(data.classes, source, "fold", metrics, report_data, data.balance)
    report.predictions["fold"] = build_predictions(data, indices, result)
    fold_means = [float(fold_result.sample_scores.mean()) for fold_result in fold_results]
    low, high = compute_pooled_interval(fold_means, result, report.groups)
    fold_table = [
        {"Fold": fold, "Images": f"{len(fold_result.labels):,}", report.metric_heading: f"{mean:.1%}"}
        for fold, (fold_result, mean) in enumerate(zip(fold_results, fold_means, strict=True))
    ]
    page = render_evaluation_page("Cross-validation", report, warnings, (low, high), fold_table)
    writer.write_text(output_directory / "report.html", page)

    log_info()
    print_class_table(report)
    log_warning(*warnings)
    log_info(", ".join(f"{mean:.1%}" for mean in fold_means), topic="Folds")
    log_info(
        f"{metrics[report.primary_metric]:.2%}, 95% interval {low:.1%} to {high:.1%} "
        f"({report.sample_description})",
        topic=report.metric_heading,
    )
    log_info(
        f"{len(suspect_rows):,} labels, by ascending probability, in {output_directory / 'suspects.csv'}",
        topic="Suspects",
    )
    log_info(str(output_directory / "report.html"), topic="Report")


def _pool_results(
    fold_results: list[Result], sample_folds: np.ndarray
) -> MulticlassResult | MultilabelResult:
    """Concatenate the folds' results in dataset order. `sample_folds` has the fold of each pooled sample."""
    order = sample_folds.argsort(kind="stable").argsort()
    state_dicts = [result.state_dict() for result in fold_results]
    names = set.intersection(*map(set, state_dicts))  # a fold of an earlier version has no probabilities
    return Result.from_state_dict(
        {name: torch.cat([state_dict[name] for state_dict in state_dicts])[order] for name in names}
    )


def _build_csv_rows(
    data: ImageData, indices: np.ndarray, fold_ids: np.ndarray, result: MulticlassResult | MultilabelResult
) -> list[list[object]]:
    label_confidences = result.label_confidences  # a multi-label result computes this on each access
    return [
        [
            escape_csv_path(data.index.get_name(index)),
            format_label(result.labels[row], data.classes),
            format_label(result.predictions[row], data.classes),
            round(float(result.confidences[row]), 6),
            round(float(label_confidences[row]), 6),
            int(fold_ids[index]),
        ]
        for row, index in enumerate(indices.tolist())
    ]


def _describe_unassigned_samples(config: Config, data: ImageData, assigned_indices: np.ndarray) -> list[str]:
    unassigned_indices = np.setdiff1d(data.splits.non_test_indices, assigned_indices)
    if not len(unassigned_indices):
        return []
    reason = "their class needs them for training"
    if config.run.init_from:
        reason += ", or they are in the training lineage of --init_from"
    names = format_list(map(data.index.get_name, unassigned_indices), 3)
    return [f"these images are in no fold, because {reason}: {names}"]
