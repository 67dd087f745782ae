"""The result table of a sweep: metrics over seeds, ranked by validation and compared with a baseline."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lit_vision.experiments import latex
from lit_vision.experiments.comparison import Difference, compare_paired_runs, find_groups
from lit_vision.metrics.formatting import PERCENTAGE_TITLES
from lit_vision.metrics.monitor import METRIC_MODES, Monitor
from lit_vision.reporting.diagnostics import SPLIT_TITLES, has_collapsed, is_best_at_step_zero
from lit_vision.reporting.html import render_comparison_page
from lit_vision.reporting.run_record import FinishedRun, find_task_class
from lit_vision.support.console import log_info, log_table
from lit_vision.support.errors import format_list, pluralize
from lit_vision.support.outputs import OutputWriter

RESULT_FILES = ("results.csv", "report.html", "results.tex", "curves.pdf")
DIFFERENCE_COLUMNS = {"val": "difference", "test": "test_difference"}


@dataclass(frozen=True)
class GridPoint:
    """One combination of grid values, which is one row of the table.

    Attributes:
        overrides: The value for each grid key.
        runs: The finished runs, by seed.
        code_changes: The source files and libraries that have changed since any of `runs` was trained.
    """

    overrides: dict[str, Any]
    runs: dict[int, FinishedRun]
    code_changes: list[str]

    @property
    def override_cells(self) -> dict[str, Any]:
        return {
            name: value if type(value) in (str, int, float) else json.dumps(value)
            for name, value in self.overrides.items()
        }

    @property
    def label(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.override_cells.items()) or "the recipe"

    def get_values_by_seed(self, metric: str) -> dict[int, float]:
        """Return the value of `metric`, such as "val/acc", for each run that logged it."""
        split, name = metric.split("/", 1)
        return {
            seed: run.summary[split][name] for seed, run in self.runs.items() if name in run.summary[split]
        }

    def compute_mean_std(self, metric: str) -> tuple[float | None, float | None]:
        """Return the mean and sample standard deviation over seeds, each `None` if there are too few."""
        values = list(self.get_values_by_seed(metric).values())
        mean = statistics.fmean(values) if values else None
        std = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return mean, std

    def compute_difference(self, reference: GridPoint, split: str) -> Difference | None:
        """Return this point's primary metric minus that of `reference`, or `None` if they are not paired."""
        if reference is self:
            return Difference(0, 0, 0) if self.runs else None
        return compare_paired_runs(self.runs.values(), reference.runs.values(), split)

    def compute_costs(self) -> dict[str, float | None]:
        """Return the parameter count, the FLOPs per image and the mean training time."""
        runs = list(self.runs.values())
        return {
            "parameters": runs[0].summary["parameters"] if runs else None,
            "flops": next((run.report_data.get("flops") for run in runs if run.report_data), None),
            "seconds": statistics.fmean(run.summary["seconds"] for run in runs) if runs else None,
        }

    def format_note(self) -> str:
        """Describe the problems that the metrics of the best checkpoints do not show."""
        notes = []
        summaries = [run.summary for run in self.runs.values()]
        collapsed_values = [
            summary["last_val"][find_task_class(summary["val"]).primary_metric]
            for summary in summaries
            if has_collapsed(summary)
        ]
        if collapsed_values:
            mean = statistics.mean(collapsed_values)
            notes.append(f"training collapsed to {mean:.1%} in {len(collapsed_values)} of {len(summaries)}")
        if probe_count := sum(map(is_best_at_step_zero, summaries)):
            notes.append(f"the probe stayed best in {probe_count} of {len(summaries)}")
        if self.code_changes:
            notes.append(f"run before a change to {format_list(self.code_changes)}")
        return "; ".join(notes)


class SweepTable:
    """The grid points in rank order, and the metrics to report. At least one run must be finished."""

    def __init__(self, points: list[GridPoint], baseline: GridPoint) -> None:
        runs = [run for point in points for run in point.runs.values()]
        first_run = runs[0]
        self.baseline = baseline
        self.monitor = Monitor(first_run.config["monitor"], first_run.config.get("monitor_mode"))
        self.metric_title = PERCENTAGE_TITLES[first_run.primary_metric]
        self.splits = [split for split in DIFFERENCE_COLUMNS if first_run.summary[split]]
        self.seeds = sorted({seed for point in points for seed in point.runs})

        self.ranking_metric = f"val/{self.monitor.key}"
        primary_metrics = [f"{split}/{first_run.primary_metric}" for split in self.splits]
        custom_metrics = [name for run in runs for name in run.get_custom_metrics()]
        metrics = [self.ranking_metric, primary_metrics[0], "val/loss", *custom_metrics, *primary_metrics]
        self.metrics = list(dict.fromkeys(metrics))
        self.per_seed_metrics = list(dict.fromkeys([self.ranking_metric, *primary_metrics]))

        self.points = sorted(points, key=self._get_sort_key)
        self.finished_points = [point for point in self.points if point.runs]

    def build_rows(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the numeric rows for results.csv, and the formatted rows for the console, HTML and LaTeX."""
        csv_rows = []
        display_rows = []
        has_notes = any(point.format_note() for point in self.points)
        for rank, point in enumerate(self.points, start=1):
            key_cells = {"rank": rank if point.runs else "", **point.override_cells, "seeds": len(point.runs)}
            differences = {
                DIFFERENCE_COLUMNS[split]: point.compute_difference(self.baseline, split)
                for split in self.splits
            }
            note_cell = {"note": point.format_note()}
            csv_rows.append(key_cells | self._build_numeric_cells(point, differences) | note_cell)
            display_row = key_cells | self._build_display_cells(point, differences)
            display_rows.append(display_row | note_cell if has_notes else display_row)
        return csv_rows, display_rows

    def summarize_comparisons(self) -> list[str]:
        """Name the points that do not differ significantly from the baseline, or from the best point."""
        points = self.finished_points
        references = {"the baseline": self.baseline}
        if points[0] is not self.baseline and len(points) > 2:
            references["the best"] = points[0]
        sentences = []
        for title, reference in references.items():
            differences = [
                (point.label, point.compute_difference(reference, "val"))
                for point in points
                if point is not reference
            ]
            similar_labels = [
                label for label, difference in differences if difference and not difference.is_significant
            ]
            subject = f"In validation {self.metric_title}, {title} ({reference.label})"
            if similar_labels:
                sentences.append(
                    f"{subject} does not differ significantly from: {'; '.join(similar_labels)}."
                )
            elif differences and all(difference for _, difference in differences):
                sentences.append(f"{subject} differs significantly from every other grid point.")
        runs = [run for point in points for run in point.runs.values()]
        for split in self.splits:
            if len(points) > 1 and (groups := find_groups(runs, split)):
                sentences.append(
                    f"The {SPLIT_TITLES[split]} intervals count {pluralize(groups.count, 'group')}."
                )
        min_seed_count = min(len(point.runs) for point in points)
        hint = "add --seeds '[0, 1, 2]'"
        if len(points) > 1 and min_seed_count == 1:
            sentences.append(f"With one seed, the intervals exclude seed variance; {hint}.")
        elif len(points) > 1 and min_seed_count == 2:
            sentences.append(
                f"Two seeds estimate seed variance poorly, so the intervals may be wide; {hint}."
            )
        return sentences

    def _get_sort_key(self, point: GridPoint) -> tuple[float, ...]:
        """Sort points with missing seeds last, then by the monitor, with the losses breaking ties."""

        def get_mean(metric: str) -> float:
            return point.compute_mean_std(metric)[0] or 0

        sign = 1 if self.monitor.mode == "min" else -1
        return (
            -len(point.runs),
            sign * get_mean(self.ranking_metric),
            get_mean("val/loss"),
            get_mean("last_val/loss"),
        )

    def _build_numeric_cells(
        self, point: GridPoint, differences: dict[str, Difference | None]
    ) -> dict[str, Any]:
        values: dict[str, float | None] = {}
        for metric in self.metrics:
            values[f"{metric}_mean"], values[f"{metric}_std"] = point.compute_mean_std(metric)
        for column, difference in differences.items():
            values |= zip([column, f"{column}_low", f"{column}_high"], difference or [None] * 3, strict=True)
        for metric in self.per_seed_metrics:
            values_by_seed = point.get_values_by_seed(metric)
            values |= {f"{metric}_seed{seed}": values_by_seed.get(seed) for seed in self.seeds}
        values |= point.compute_costs()
        return {
            name.replace("/", "_"): "" if value is None else round(value, 6) for name, value in values.items()
        }

    def _build_display_cells(
        self, point: GridPoint, differences: dict[str, Difference | None]
    ) -> dict[str, str]:
        cells = {metric: _format_mean_std(metric, *point.compute_mean_std(metric)) for metric in self.metrics}
        for column, difference in differences.items():
            cells[column] = "baseline" if point is self.baseline else str(difference or "-")
        return cells


def write_ranking(table: SweepTable, output_directory: Path, writer: OutputWriter) -> None:
    """Write `RESULT_FILES` to `output_directory`, and print the table."""
    csv_rows, display_rows = table.build_rows()
    comparisons = table.summarize_comparisons()
    run_groups = [list(point.runs.values()) for point in table.finished_points]
    runs_by_label = {point.label: list(point.runs.values()) for point in table.finished_points}

    # Check all files first, so that an edit to one of them does not leave the others inconsistent.
    writer.require_replaceable(*(output_directory / name for name in RESULT_FILES))
    writer.write_csv(
        output_directory / "results.csv", list(csv_rows[0]), [list(row.values()) for row in csv_rows]
    )
    writer.write_text(
        output_directory / "report.html", render_comparison_page(run_groups, comparisons, display_rows)
    )
    latex.write_latex(display_rows, output_directory / "results.tex", writer)
    latex.write_curves(runs_by_label, output_directory / "curves.pdf", writer)

    log_info()
    log_table(display_rows)
    log_info()
    log_info(f"Ranked by {table.monitor.name}. Differences are in percentage points, with 95% intervals.")
    for sentence in comparisons:
        log_info(sentence)
    log_info(f"{format_list(RESULT_FILES)} in {output_directory}", topic="Written")


def _format_mean_std(metric: str, mean: float | None, std: float | None) -> str:
    format_spec = ".2%" if METRIC_MODES.get(metric.partition("/")[2]) == "max" else ".4f"
    return " +/- ".join(format(value, format_spec) for value in (mean, std) if value is not None) or "-"
