"""The results that a run directory stores, and the values that reports derive from them."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.checkpoint.run_migrations import migrate_summary
from lit_vision.metrics.formatting import METRIC_HEADINGS, PERCENTAGE_TITLES
from lit_vision.metrics.intervals import (
    SampleGroups,
    compute_design_effect,
    compute_score_interval,
    compute_wilson_interval,
)
from lit_vision.metrics.predictions import Predictions, read_predictions
from lit_vision.metrics.results import ClassMetrics, read_confusion
from lit_vision.modules.multilabel_task import MultilabelTask
from lit_vision.modules.task import Task
from lit_vision.support.errors import InputError, pluralize, require
from lit_vision.support.settings import flatten_settings
from lit_vision.training.loggers import read_rows
from lit_vision.training.run_directory import RunDirectory


def find_task_class(metric_names: Collection[str]) -> type[Task]:
    """Return the task whose primary metric is among `metric_names`, or else the default task."""
    return next((task for task in (Task, MultilabelTask) if task.primary_metric in metric_names), Task)


@dataclass
class SplitReport:
    """A model's metrics on one split, with the report data if it was collected."""

    classes: list[str]
    source: str
    split: str
    metrics: dict[str, Any]
    report_data: dict[str, Any] | None
    balanced: bool = False  # whether training sampled the classes equally often
    predictions: dict[str, Predictions | None] = field(default_factory=dict)  # by split

    @property
    def task_class(self) -> type[Task]:
        return find_task_class(self.metrics)

    @property
    def primary_metric(self) -> str:
        """The key of the primary metric."""
        return self.task_class.primary_metric

    @property
    def metric_title(self) -> str:
        """The name of the primary metric within a sentence."""
        return PERCENTAGE_TITLES[self.primary_metric]

    @property
    def metric_heading(self) -> str:
        return METRIC_HEADINGS[self.primary_metric]

    @cached_property
    def groups(self) -> SampleGroups | None:
        predictions = self.predictions.get(self.split)
        return predictions.groups if predictions else None

    @property
    def sample_description(self) -> str:
        """The sample count, with the group count if the samples are grouped."""
        group_clause = f" in {pluralize(self.groups.count, 'group')}" if self.groups else ""
        return f"{self.metrics['count']:,} images{group_clause}"

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the primary metric."""
        if self.groups and (predictions := self.predictions[self.split]):
            return compute_score_interval(predictions.result.sample_scores, self.groups)
        stored_interval = (self.report_data or {}).get("interval")
        return stored_interval or compute_wilson_interval(
            self.metrics[self.primary_metric], self.metrics["count"]
        )

    def compute_recall_design_effect(self, class_name: str) -> float:
        """Return the design effect among the samples of one class of a multi-class task."""
        predictions = self.predictions.get(self.split)
        if predictions is None or predictions.group_hashes is None:
            return 1.0
        is_in_class = predictions.result.labels == self.classes.index(class_name)
        groups = SampleGroups.from_hashes(predictions.group_hashes[is_in_class.numpy()])
        return compute_design_effect(predictions.result.sample_scores[is_in_class], groups)

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]]:
        """The sample count for each (label, prediction) pair."""
        return read_confusion(self.report_data or {})

    @cached_property
    def class_metrics(self) -> list[ClassMetrics]:
        return self.task_class.result_class.read_class_metrics(self.report_data or {}, self.classes)

    @property
    def sorted_class_metrics(self) -> list[ClassMetrics]:
        """Ascending by average precision or recall. Classes without samples come last."""
        return sorted(
            self.class_metrics, key=lambda row: (not row.support, row.average_precision or row.recall or 0)
        )


class FinishedRun(SplitReport):
    """A run's results on the test split, or else on validation. With neither, its metrics are empty."""

    def __init__(self, path: Path) -> None:
        self.directory = RunDirectory(path)
        require(
            self.directory.is_run_directory(), f"{path} is not a run directory; give one that `fit` wrote"
        )
        require(
            self.directory.summary.exists(),
            f"{path} has not finished; resume it with: fit --ckpt_path {path}",
        )
        checkpoint = Checkpoint.read(self.directory.best_checkpoint)
        require(
            checkpoint.is_classifier,
            f"{path} trained a plain LightningModule; only classifiers have a report",
        )
        self.config = checkpoint.config
        self.summary = _read_json(self.directory.summary)
        self.rows = read_rows(self.directory.metrics)
        report_data = _read_json(self.directory.report_data) if self.directory.report_data.exists() else None
        migrate_summary(self.summary, report_data, self.rows)
        split = "test" if self.summary["test"] else "val"
        balanced = self.config["data"].get("balance", False)
        metrics = self.summary[split] or {}
        predictions = {name: read_predictions(self.directory.predictions, name) for name in ("val", "test")}
        super().__init__(
            checkpoint.classes, checkpoint.data_source, split, metrics, report_data, balanced, predictions
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The flattened config.yaml. The best checkpoint's config may predate an extension of the run."""
        return flatten_settings(self.directory.read_settings())

    def get_custom_metrics(self) -> dict[str, float]:
        """Return the final value of each metric that is not built in."""
        builtin_names = {*self.task_class.metric_names, "count"}
        return {
            f"{split}/{name}": value
            for split in ("train", "val", "test")
            for name, value in (self.summary.get(split) or {}).items()
            if name not in builtin_names
        }

    def get_curve(self, name: str) -> dict[int, float]:
        """Return a column of metrics.csv by optimizer step."""
        return {step: float(row[name]) for step, row in sorted(self.rows.items()) if row.get(name)}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
