"""Decides when best.ckpt and last.ckpt are written. Lightning runs these after all other callbacks."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks
from torch import nn

from lit_vision.callbacks.evaluation_metrics import EvaluationRecorder
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.metrics.monitor import Monitor
from lit_vision.support.console import log_info
from lit_vision.support.errors import DivergenceError, SignalExit, require
from lit_vision.support.lightning_compat import is_between_steps
from lit_vision.training.hardware import describe_hardware
from lit_vision.training.signals import StopSignals

GPU_POLL_STEPS = 10  # polling the other ranks forces a host-device sync, so it is not done in every step
GPU_SAVE_SECONDS = 10  # the minimum time between end-of-epoch saves, since an epoch can be as short as a save


class BestCheckpoint(callbacks.Checkpoint):
    """Writes the weights with the best monitored metric or, if `monitor` is None, the final weights.

    The value to beat is read from the file, so the two stay consistent. Lightning's ModelCheckpoint does not
    save before the first step, where a linear probe may be best.
    """

    def __init__(self, path: Path, monitor: Monitor | None, evaluation: EvaluationRecorder) -> None:
        self.path = path
        self.monitor = monitor
        self.evaluation = evaluation
        saved = Checkpoint.read_if_intact(path)
        self.best_metrics = saved.val_metrics if saved else None
        if monitor and self.best_metrics and monitor.key.removeprefix("own_") in self.best_metrics:
            # The file may predate a built-in metric that has taken the key of the monitored one.
            self.best_metrics.setdefault(monitor.key, self.best_metrics[monitor.key.removeprefix("own_")])
        self.validated_step: int | None = None

    @property
    def best_model_path(self) -> str:
        """As in ModelCheckpoint, for `Trainer.test(ckpt_path="best")`."""
        return str(self.path) if self.path.exists() else ""

    @property
    def best_model_score(self) -> float | None:
        return self.best_metrics[self.monitor.key] if self.best_metrics and self.monitor else None

    @property
    def is_latest_best(self) -> bool:
        """Whether the file holds the weights of the latest validation."""
        return self.best_metrics is self.evaluation.metrics["val"]

    def on_validation_end(self, trainer: Trainer, model: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.validated_step = trainer.global_step
        metrics = self.evaluation.metrics["val"]
        if not math.isfinite(metrics.get("loss", 0)):
            raise DivergenceError("the validation loss is", trainer.global_step)
        if self.monitor and trainer.strategy.broadcast(self.monitor.is_better(metrics, self.best_metrics)):
            self.best_metrics = metrics
            trainer.save_checkpoint(self.path, weights_only=True)

    def on_fit_end(self, trainer: Trainer, model: LightningModule) -> None:
        if not self.monitor:
            trainer.save_checkpoint(self.path, weights_only=True)
        elif self.best_metrics:
            require(
                not math.isnan(self.best_metrics[self.monitor.key]), f"{self.monitor.name} was always NaN"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"validated_step": self.validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.best_metrics is not None:  # without an intact best.ckpt, that step must be validated again
            self.validated_step = state_dict["validated_step"]


class LastCheckpoint(callbacks.Checkpoint):
    """Writes the resumable checkpoint after each epoch, every `interval_minutes`, and on a stop signal.

    On a GPU, an epoch that ends soon after a save is not saved, unless it is the last. Lightning's
    ModelCheckpoint updates its "last" file only when the monitored metric improves.
    """

    def __init__(self, path: Path, interval_minutes: float, signals: StopSignals, start_time: float) -> None:
        self.path = path
        self.interval_seconds = 60 * interval_minutes
        self.signals = signals
        self.start_time = start_time
        self.save_time = time.monotonic()
        self.has_validated = False

    @property
    def elapsed_seconds(self) -> float:
        """The duration of the run, over all its resumes."""
        return time.monotonic() - self.start_time

    def setup(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        self.max_epochs = trainer.max_epochs

    def on_validation_end(self, trainer: Trainer, model: LightningModule) -> None:
        self.has_validated |= not trainer.sanity_checking

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        self.signals.defer_exit = True
        if self.has_validated and not self.path.exists():  # so that a resume does not repeat the probe
            self._save(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_polling_slow = trainer.world_size > 1 and _is_on_gpu(trainer)
        if is_between_steps(trainer) and not (is_polling_slow and trainer.global_step % GPU_POLL_STEPS):
            is_due = time.monotonic() - self.save_time >= self.interval_seconds
            self._save_or_stop(trainer, is_due)

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        is_save_recent = self.path.exists() and time.monotonic() - self.save_time < GPU_SAVE_SECONDS
        is_last_epoch = (
            trainer.should_stop
            or trainer.global_step >= trainer.estimated_stepping_batches
            or trainer.current_epoch + 1 == self.max_epochs
        )
        self._save_or_stop(trainer, is_due=is_last_epoch or not (_is_on_gpu(trainer) and is_save_recent))

    def on_train_end(self, trainer: Trainer, model: LightningModule) -> None:
        self.signals.defer_exit = trainer.world_size > 1

    def on_fit_end(self, trainer: Trainer, model: LightningModule) -> None:
        if not trainer.strategy.broadcast(self.path.exists()):  # the run had no steps to take
            self._save(trainer)

    def _save_or_stop(self, trainer: Trainer, is_due: bool) -> None:
        """Save if that is due on any rank. Save and exit if any rank has received a signal."""
        signal_number = self.signals.received
        if trainer.world_size > 1:
            flags = torch.tensor([signal_number, is_due], device=trainer.strategy.root_device)
            signal_number, is_due = trainer.strategy.reduce(flags, reduce_op="max").tolist()
        # StochasticWeightAveraging appends an epoch for batch norm statistics, which cannot be resumed.
        is_extra_epoch = trainer.current_epoch == self.max_epochs
        if (signal_number or is_due) and not is_extra_epoch:
            self._save(trainer)
        if signal_number:
            raise SignalExit(signal_number)

    def _save(self, trainer: Trainer) -> None:
        if not nn.utils.get_total_norm(trainer.lightning_module.parameters()).isfinite():
            raise DivergenceError("the weights are", trainer.global_step)
        for logger in trainer.loggers:
            getattr(logger, "flush", logger.save)()  # so that the logs never lag behind the checkpoint
        trainer.save_checkpoint(self.path, weights_only=False)
        self.save_time = time.monotonic()

    def on_save_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["elapsed"] = {"seconds": self.elapsed_seconds, "hardware": describe_hardware(trainer)}

    def on_load_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        elapsed = checkpoint.get("elapsed", {"seconds": 0.0})
        self.start_time -= elapsed["seconds"]
        if (previous_hardware := elapsed.get("hardware")) not in (None, describe_hardware(trainer)):
            effect = "the batches stay the same, but rounding and random draws may differ"
            log_info(f"the run was on {previous_hardware}; {effect}", topic="Changed")


def _is_on_gpu(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type == "cuda"
