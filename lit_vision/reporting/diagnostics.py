"""Checks for common training problems. Each reports a finding only if it exceeds the sampling error."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lit_vision.metrics.formatting import PERCENTAGE_TITLES
from lit_vision.metrics.intervals import compute_wilson_interval
from lit_vision.modules.multilabel_task import MultilabelTask
from lit_vision.modules.task import Task
from lit_vision.reporting.run_record import FinishedRun, SplitReport, find_task_class
from lit_vision.support.errors import format_list

MIN_DIFFERENCE = 0.1  # between two accuracies, or between confidence and accuracy, for a finding
RARE_CLASS_FRACTION = 1 / 3  # of the largest class's training sample count
SPLIT_TITLES = {"val": "validation", "test": "test", "fold": "out-of-fold"}
CHANCE_ADVICE = "Train for longer, try another model.lr, and check the labels."


class Finding(NamedTuple):
    title: str
    text: str  # the measured values, and what to try


def diagnose_run(run: FinishedRun) -> list[Finding]:
    findings = convert_data_warnings(run.summary["warnings"])
    if regression := describe_regression(run.summary):
        findings.append(Finding("Training did not improve the model", _format_sentence(regression)))
    if run.summary["val"]:
        findings += CHANCE_CHECKS[run.task_class](run)
        findings += _check_overfitting(run)
    return findings + diagnose_predictions(run, calibrated=run.summary.get("temperature", 1) != 1)


def convert_data_warnings(warnings: list[str]) -> list[Finding]:
    return [Finding("Data warning", _format_sentence(warning)) for warning in warnings]


def diagnose_predictions(report: SplitReport, calibrated: bool) -> list[Finding]:
    """Run the checks for which `report.report_data` has the statistics."""
    if not report.report_data:
        return []
    findings = list(_check_unpredicted_classes(report))
    if "confusion" in report.report_data:
        findings += _check_rare_class_recall(report)
    if "confidence" in report.report_data:
        findings += _check_calibration(report, report.report_data["confidence"], calibrated)
    return findings


def is_best_at_step_zero(summary: dict[str, Any]) -> bool:
    return summary["best_step"] == 0 < summary["steps"]


def has_collapsed(summary: dict[str, Any]) -> bool:
    """Return whether the last validation is significantly below the best, which the best's metrics hide."""
    best_metrics = summary["val"]
    if not best_metrics:
        return False
    name = _select_collapse_metric(summary)
    best_value = best_metrics[name]
    last_value = (summary.get("last_val") or best_metrics)[name]
    _, last_upper_bound = _compute_val_interval(summary, last_value, best_metrics["count"])
    return best_value - last_value >= MIN_DIFFERENCE and last_upper_bound < best_value


def _select_collapse_metric(summary: dict[str, Any]) -> str:
    """Avoid accuracy at a target recall, which varies widely with a few validation images."""
    if summary.get("threshold") is not None and "auroc" in summary["val"]:
        return "auroc"
    return find_task_class(summary["val"]).primary_metric


def describe_regression(summary: dict[str, Any]) -> str:
    """Return a warning if training collapsed or never improved on the probe, and otherwise ''."""
    origin = f"from step {summary['best_step']:,}"
    if is_best_at_step_zero(summary):
        origin = "the probe's, from before the first step"
    if has_collapsed(summary):
        name = _select_collapse_metric(summary)
        title = PERCENTAGE_TITLES.get(name, name)
        return (
            f"training collapsed: validation {title} fell from {summary['val'][name]:.1%} "
            f"to {summary['last_val'][name]:.1%}. The metrics are {origin}; try a lower model.lr"
        )
    if is_best_at_step_zero(summary):
        return f"training never beat the probe on the --monitor metric, so the metrics are {origin}"
    return ""


def _compute_val_interval(summary: dict[str, Any], value: float, sample_count: int) -> tuple[float, float]:
    """Return the interval of a logged value, with the design effect of the best checkpoint's validation."""
    return compute_wilson_interval(value, sample_count / summary.get("val_design_effect", 1))


def _check_chance_loss(run: FinishedRun) -> Iterator[Finding]:
    """Compare the best validation with a model that predicts the class priors."""
    counts = [row.support for row in run.class_metrics if row.support] or [1] * len(run.classes)
    if len(counts) < 2:  # a single class has no chance level
        return
    total_count = sum(counts)
    priors = [count / total_count for count in counts]
    prior_loss = -sum(prior * math.log(prior) for prior in priors)
    metrics = run.summary["val"]
    lower_bound, _ = _compute_val_interval(run.summary, metrics["acc"], metrics["count"])
    if metrics["loss"] > 0.95 * prior_loss and lower_bound <= max(priors):
        yield Finding(
            "The loss is at chance level",
            f"Validation loss is {metrics['loss']:.2f} and accuracy {metrics['acc']:.1%}; predicting the "
            f"class priors gives {prior_loss:.2f} and {max(priors):.1%}. {CHANCE_ADVICE}",
        )


def _check_chance_ranking(run: FinishedRun) -> Iterator[Finding]:
    """Compare mAP with a random ranking, whose average precision is about each label's prevalence."""
    prevalences = [row.support / run.metrics["count"] for row in run.class_metrics if row.support]
    if not prevalences:
        return
    chance_map = sum(prevalences) / len(prevalences)
    if run.interval[0] <= chance_map < 1:
        yield Finding(
            "mAP is at chance level",
            f"mAP is {run.metrics['map']:.1%}; a random ranking gives about {chance_map:.1%}. "
            f"{CHANCE_ADVICE}",
        )


CHANCE_CHECKS: dict[type[Task], Callable[[FinishedRun], Iterator[Finding]]] = {
    Task: _check_chance_loss,
    MultilabelTask: _check_chance_ranking,
}


def _check_overfitting(run: FinishedRun) -> Iterator[Finding]:
    train_curve = run.get_curve(f"train/{run.primary_metric}")
    val_curve = run.get_curve(f"val/{run.primary_metric}")
    common_steps = train_curve.keys() & val_curve.keys()
    if not common_steps:
        return
    train_value = train_curve[max(common_steps)]
    val_value = val_curve[max(common_steps)]
    val_count = run.summary["val"]["count"]
    train_count = min(val_count, run.summary["train_sample"])
    train_lower_bound, _ = _compute_val_interval(run.summary, train_value, train_count)
    _, val_upper_bound = _compute_val_interval(run.summary, val_value, val_count)
    if train_value - val_value < MIN_DIFFERENCE or train_lower_bound <= val_upper_bound:
        return
    if not run.config["data"]["augment"].get("trivial"):
        remedy = "more augmentation (--data.augment.trivial true)"
    elif not run.config["data"]["mix"]["mixup"]:
        remedy = "MixUp (--data.mix.mixup 0.2)"
    else:
        remedy = "more images"
    yield Finding(
        "Overfitting",
        f"The final {run.metric_title} is {train_value:.1%} on training images and {val_value:.1%} on "
        f"validation. Try {remedy} first, then more weight decay, or a smaller model.",
    )


def _check_unpredicted_classes(report: SplitReport) -> Iterator[Finding]:
    # With many classes, some that have one or two samples are never predicted by chance.
    min_support = 1 if len(report.classes) <= 20 else 3
    names = [
        row.name for row in report.class_metrics if row.support >= min_support and not row.predicted_count
    ]
    if not names:
        return
    advice = "Train for longer, and check the labels."
    if _find_rare_classes(report) & set(names):
        advice = _format_imbalance_advice(report)
    if isinstance(report, FinishedRun) and report.summary.get("false_positive_rate") == 1:
        advice = "The threshold flags every image; lower --target_recall, or improve the model."
    yield Finding(
        "A class is never predicted" if len(names) == 1 else f"{len(names):,} classes are never predicted",
        f"The model predicts {format_list(names)} for no {SPLIT_TITLES[report.split]} image. {advice}",
    )


def _check_rare_class_recall(report: SplitReport) -> Iterator[Finding]:
    rare_classes = _find_rare_classes(report)
    accuracy = report.metrics["acc"]
    descriptions = []
    for row in report.sorted_class_metrics:
        if row.name in rare_classes and row.predicted_count and row.recall is not None:
            effective_count = row.support / report.compute_recall_design_effect(row.name)
            _, upper_bound = compute_wilson_interval(row.recall, effective_count)
            if accuracy - row.recall >= MIN_DIFFERENCE and upper_bound < accuracy:
                descriptions.append(f"{row.name} ({row.recall:.0%})")
    if descriptions:
        yield Finding(
            "Low recall on a rare class",
            f"Accuracy is {accuracy:.1%}, but recall is low for {format_list(descriptions)}. "
            f"{_format_imbalance_advice(report)}",
        )


def _find_rare_classes(report: SplitReport) -> set[str]:
    train_counts = (report.report_data or {}).get("train_counts", [])
    max_count = RARE_CLASS_FRACTION * max(train_counts, default=0)
    return {name for name, count in zip(report.classes, train_counts, strict=False) if count <= max_count}


def _format_imbalance_advice(report: SplitReport) -> str:
    if report.balanced:
        return "data.balance is already enabled, so more images are needed."
    monitor_hint = ", and --monitor val/balanced_acc" if "balanced_acc" in report.metrics else ""
    return f"It has few training images; try --data.balance true{monitor_hint}."


def _check_calibration(
    report: SplitReport, bins: list[dict[str, float]], calibrated: bool
) -> Iterator[Finding]:
    accuracy = report.metrics["acc"]
    sample_count = report.metrics["count"]
    confidence = sum(row["confidence"] * row["count"] for row in bins) / sample_count
    lower_bound, upper_bound = report.interval
    if abs(confidence - accuracy) >= MIN_DIFFERENCE and not lower_bound <= confidence <= upper_bound:
        advice = "This model is not calibrated; run fit with a validation split to calibrate it."
        if calibrated:
            advice = (
                "The validation split that calibrated it is too small or has another distribution; "
                "add validation images like these."
            )
        yield Finding(
            "Overconfidence" if confidence > accuracy else "Underconfidence",
            f"Mean confidence is {confidence:.1%}, but accuracy is {accuracy:.1%}. {advice}",
        )


def _format_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
