"""Renders the HTML reports. Jinja escapes every value, and the pages allow no scripts or requests."""

import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from lit_vision.metrics.formatting import METRIC_HEADINGS
from lit_vision.metrics.monitor import get_metric_key
from lit_vision.modules.selection_summary import build_score_table
from lit_vision.reporting.diagnostics import (
    SPLIT_TITLES,
    convert_data_warnings,
    diagnose_predictions,
    diagnose_run,
)
from lit_vision.reporting.plots import (
    COLORS,
    TradeoffCurve,
    plot_confusion,
    plot_curves,
    plot_tradeoff_curves,
)
from lit_vision.reporting.run_record import FinishedRun, SplitReport
from lit_vision.support.console import shell_join
from lit_vision.support.image_size import format_size

MAX_CONFUSION_TABLE_CLASSES = 20  # a larger confusion matrix is rendered as an image
MAX_CONFUSED_PAIRS = 10
TRAIN_COLOR = COLORS[-1]
VAL_COLOR = COLORS[0]


def render_run_page(run: FinishedRun) -> str:
    """Render the report of one run."""
    best_step = run.summary["best_step"]

    def plot_metric(name: str, as_percent: bool) -> str:
        curves = [(run.get_curve(f"train/{name}"), TRAIN_COLOR), (run.get_curve(f"val/{name}"), VAL_COLOR)]
        return plot_curves(curves, as_percent, best_step)

    plots = {}
    if run.summary["val"]:
        plots[run.metric_heading] = plot_metric(run.primary_metric, as_percent=True)
    plots["Loss"] = plot_metric("loss", as_percent=False)
    if auroc_curve := run.get_curve("val/auroc"):
        plots["val/auroc"] = plot_curves([(auroc_curve, VAL_COLOR)], marked_step=best_step)
    for name in _find_custom_columns(run):
        plots[name] = plot_curves([(run.get_curve(name), VAL_COLOR)], marked_step=best_step)
    return _render_template(
        "run.html",
        **_build_evaluation_context(run),
        name=Path(*run.directory.path.resolve().parts[-2:]),
        findings=diagnose_run(run),
        candidate_rows=build_score_table(run.summary.get("selection")),
        plots=plots,
        train_color=TRAIN_COLOR,
        val_color=VAL_COLOR,
        command=shell_join("python", "-m", "lit_vision", "fit", "--config", run.directory.config),
        config=run.directory.config.read_text(encoding="utf-8", errors="replace"),
    )


def render_evaluation_page(
    name: str,
    report: SplitReport,
    warnings: list[str],
    interval: tuple[float, float],
    folds: Sequence[dict[str, Any]] = (),
    calibrated: bool = True,
) -> str:
    """Render the report of `validate`, `test` or `crossval`."""
    findings = convert_data_warnings(warnings) + diagnose_predictions(report, calibrated)
    context = _build_evaluation_context(report)
    return _render_template(
        "evaluation.html", **context, name=name, findings=findings, interval=interval, folds=folds
    )


def render_comparison_page(
    groups: Sequence[Sequence[FinishedRun]], comparisons: Sequence[str], table: Sequence[dict[str, Any]] = ()
) -> str:
    """Render a comparison in which each group of runs has one color, and one row in a sweep's `table`."""
    runs = [run for group in groups for run in group]
    run_colors = [COLORS[index % len(COLORS)] for index, group in enumerate(groups) for _ in group]
    paths = [run.directory.path.resolve() for run in runs]
    common_directory = os.path.commonpath([path.parent for path in paths])
    run_names = [path.relative_to(common_directory) for path in paths]

    primary_titles = {
        f"val/{run.primary_metric}": f"Validation {run.metric_title}" for run in runs if run.metrics
    }
    titles = primary_titles | {"val/loss": "Validation loss", "train/loss": "Training loss"}
    titles |= {name: name for run in runs for name in _find_custom_columns(run)}
    plots = {}
    for name, title in titles.items():
        curves = [(run.get_curve(name), color) for run, color in zip(runs, run_colors, strict=True)]
        plots[title] = plot_curves(curves, as_percent=name in primary_titles or name.endswith("acc"))

    fingerprints = {run.summary["data_fingerprint"] for run in runs}
    val_counts = {run.summary["val"]["count"] for run in runs if run.summary["val"]}
    return _render_template(
        "comparison.html",
        runs=list(zip(runs, run_names, run_colors, strict=True)),
        table=table,
        group_colors=COLORS,
        comparisons=comparisons,
        is_same_data=len(fingerprints) == 1 and len(val_counts) < 2,
        differing_settings=_find_differing_settings(runs),
        plots=plots,
    )


def _find_differing_settings(runs: Sequence[FinishedRun]) -> dict[str, list[Any]]:
    """Return every run's value of each setting that is not the same in all runs."""
    run_settings = [run.settings for run in runs]
    names = dict.fromkeys(name for settings in run_settings for name in settings)
    columns = {name: [settings.get(name) for settings in run_settings] for name in names}
    return {name: values for name, values in columns.items() if values.count(values[0]) < len(values)}


def _find_custom_columns(run: FinishedRun) -> list[str]:
    """Return the training and validation columns of metrics.csv that are not built in."""
    custom_metrics = run.get_custom_metrics()
    columns = dict.fromkeys(name for row in run.rows.values() for name in row)
    return [
        name
        for name in columns
        if any(f"{split}/{get_metric_key(name, split)}" in custom_metrics for split in ("train", "val"))
    ]


def _build_evaluation_context(report: SplitReport) -> dict[str, Any]:
    confusion_uri = None
    if report.confusion and len(report.classes) > MAX_CONFUSION_TABLE_CLASSES:
        confusion_uri = plot_confusion(report.confusion, len(report.classes))
    confused_pairs = [
        (label, prediction, count)
        for (label, prediction), count in report.confusion.most_common()
        if label != prediction
    ]
    secondary_metric = report.task_class.secondary_metric
    curves = list(zip((report.report_data or {}).get("curves", []), COLORS, strict=False))
    return {
        "run": report,
        "split": SPLIT_TITLES[report.split],
        "secondary_metric": secondary_metric,
        "secondary_heading": METRIC_HEADINGS[secondary_metric],
        "confusion_uri": confusion_uri,
        "confused_pairs": confused_pairs[:MAX_CONFUSED_PAIRS],
        "class_rows": report.sorted_class_metrics,
        "curves": curves,
        "curve_plots": _plot_class_curves(report, curves) if curves else {},
    }


def _plot_class_curves(report: SplitReport, curves: list[tuple[dict[str, Any], str]]) -> dict[str, str]:
    """Return the ROC and precision-recall plots by title. Each of `curves` comes with its color."""
    roc_curves = []
    precision_recall_curves = []
    for curve, color in curves:
        row = report.class_metrics[curve["class_index"]]
        false_positive_rate = (row.predicted_count - row.true_positives) / (
            report.metrics["count"] - row.support
        )
        roc_curves.append(TradeoffCurve(curve["roc"], (false_positive_rate, row.recall), color))
        precision_recall_curves.append(
            TradeoffCurve(curve["precision_recall"], (row.recall, row.precision), color)
        )
    return {
        "ROC": plot_tradeoff_curves(roc_curves, "false positive rate", "recall"),
        "Precision-recall": plot_tradeoff_curves(precision_recall_curves, "recall", "precision"),
    }


def _render_template(template_name: str, **context: Any) -> str:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "percent": lambda fraction: "\N{EN DASH}" if fraction is None else f"{fraction:.1%}",
        "image_size": format_size,
        "number": "{:,}".format,
        "duration": lambda seconds: timedelta(seconds=round(seconds)),
        "si_prefix": _format_with_si_prefix,
        "relative_to": lambda path, source: path.removeprefix(f"{source}{os.sep}"),
    }
    return environment.get_template(template_name).render(**context)


def _format_with_si_prefix(count: float) -> str:
    for scale, prefix in [(1e9, "G"), (1e6, "M"), (1e3, "k")]:
        if count >= scale:
            return f"{count / scale:.3g} {prefix}"
    return f"{count:.3g}"
