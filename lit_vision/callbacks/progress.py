"""Prints one line for each epoch and, on a terminal, a progress bar with the remaining time."""

import time
from datetime import timedelta
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lit_vision.callbacks.evaluation_metrics import EvaluationRecorder
from lit_vision.callbacks.training_metrics import TrainingMetricsLogger
from lit_vision.support.console import create_progress_bar, log_info
from lit_vision.support.trainer_state import count_epochs

PERCENT_LABELS = {"acc": "", "map": "mAP "}


class EpochProgressBar(Callback):
    def __init__(
        self, training: TrainingMetricsLogger, evaluation: EvaluationRecorder, show_bar: bool
    ) -> None:
        self.training = training
        self.evaluation = evaluation
        self.bar = create_progress_bar()
        self.bar.disable |= not show_bar
        self.is_validation_current = False

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        self.total_steps = int(trainer.estimated_stepping_batches)
        self.epoch_count = count_epochs(trainer)
        self.first_step = trainer.global_step
        self.start_time = time.monotonic()
        self.task_id = self.bar.add_task("Training", total=self.total_steps, completed=self.first_step)
        self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.is_validation_current = False
        if not self.bar.disable:
            self.bar.update(self.task_id, completed=trainer.global_step)

    def on_validation_end(self, trainer: Trainer, model: LightningModule) -> None:
        self.is_validation_current = True

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        training_metrics = self.training.latest_metrics
        fields = []
        if "train/loss" in training_metrics:
            fields.append(f"loss {training_metrics['train/loss']:.3f}")
        if self.is_validation_current:
            fields += self._format_evaluation_metrics()
        if training_metrics:
            fields.append(f"{training_metrics['images_per_second']:,.0f} images/s")
        if (remaining_steps := self.total_steps - trainer.global_step) > 0:
            step_seconds = (time.monotonic() - self.start_time) / max(
                1, trainer.global_step - self.first_step
            )
            fields.append(f"{timedelta(seconds=round(step_seconds * remaining_steps))} left")
        log_info("  ".join(fields), topic=f"Epoch {trainer.current_epoch + 1}/{self.epoch_count}")

    def _format_evaluation_metrics(self) -> list[str]:
        metrics = self.evaluation.metrics
        val_metrics = metrics.get("val", {})
        if self.evaluation.results is None:  # a plain LightningModule
            return [f"val {key} {value:.4g}" for key, value in val_metrics.items()]
        fields = [
            f"{split} {label}{metrics[split][key]:6.1%}"
            for split in ("train", "val")
            for key, label in PERCENT_LABELS.items()
            if key in metrics.get(split, {})
        ]
        return [*fields, f"val loss {val_metrics['loss']:.3f}"]

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if not self.bar.disable:
            self.bar.stop()

    on_exception = on_train_end
