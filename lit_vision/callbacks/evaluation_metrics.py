"""Records everything that was logged in the latest validation and test passes."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lit_vision.metrics.monitor import get_metric_key
from lit_vision.metrics.results import Result
from lit_vision.support.errors import format_list, require
from lit_vision.support.lightning_compat import get_logged_metrics


class EvaluationRecorder(Callback):
    """Provides the metrics that select the best checkpoint and fill summary.json.

    Args:
        results: A classifier's `results`, whose exact values take precedence over the logged float32 ones.
            None for a plain LightningModule.
    """

    def __init__(self, results: Mapping[str, Result] | None) -> None:
        self.results = results
        self.metrics: dict[str, dict[str, float]] = {}  # by split, then by key

    def on_validation_end(self, trainer: Trainer, model: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._record(trainer, "val")

    def on_test_end(self, trainer: Trainer, model: LightningModule) -> None:
        self._record(trainer, "test")

    def _record(self, trainer: Trainer, split: str) -> None:
        results = self.results or {}
        other_prefixes = tuple(f"{name}/" for name in results if name != split)
        logged = {
            name: float(value)
            for name, value in get_logged_metrics(trainer).items()
            if not name.startswith(other_prefixes)
        }
        is_classifier = self.results is not None
        if not is_classifier and trainer.world_size > 1:  # it may have logged without sync_dist
            logged = _average_over_ranks(logged, trainer.world_size)
        metrics = {get_metric_key(name, split, is_classifier): value for name, value in logged.items()}
        require(
            len(metrics) == len(logged),
            f"two of {format_list(logged, 30)} would have the same key in summary.json; rename one",
        )
        self.metrics[split] = metrics | (results[split].metrics if split in results else {})
        if split == "val" and "train" in results:
            self.metrics["train"] = results["train"].metrics


def _average_over_ranks(metrics: dict[str, float], world_size: int) -> dict[str, float]:
    """Return each metric's mean over the ranks that have logged it, so that all ranks agree."""
    rank_metrics: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(rank_metrics, metrics)
    values_by_name: dict[str, list[float]] = {}
    for logged in rank_metrics:
        for name, value in logged.items():
            values_by_name.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in values_by_name.items()}
