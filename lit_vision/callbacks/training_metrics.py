"""Logs the training loss, learning rate, gradient norm and throughput, and stops a run that diverges."""

import math
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_vision.support.errors import DivergenceError, require
from lit_vision.support.lightning_compat import get_epoch_metric_names, get_logged_metrics
from lit_vision.support.trainer_state import log_optimizer_step
from lit_vision.training.hardware import get_pending_scaler


class TrainingMetricsLogger(Callback):
    """Logs a row every `log_every_n_steps` and at each epoch's end. Other steps force no host-device sync.

    A metric that the model logs under one of the same names takes precedence.
    """

    def __init__(self) -> None:
        self.latest_metrics: dict[str, float] = {}
        self.loss_sum: Tensor | float = 0.0  # over the optimizer steps since the last row
        self.step_count = 0
        self.has_loss = False  # a module with manual optimization need not return one
        self.lr = 0.0
        self.grad_norm: Tensor | None = None  # set only in a step that gets a row
        self._reset_timer()

    def _reset_timer(self, *_: Any, **__: Any) -> None:
        self.image_count = 0
        self.start_time = time.perf_counter()

    on_train_start = on_train_epoch_start = on_validation_end = _reset_timer

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        log_optimizer_step(trainer)

    on_validation_epoch_end = on_test_epoch_end = on_train_epoch_end

    def on_train_batch_start(
        self, trainer: Trainer, model: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.image_count += len(batch[0]) * trainer.world_size

    def on_before_optimizer_step(
        self, trainer: Trainer, model: LightningModule, optimizer: Optimizer
    ) -> None:
        self.step_count += 1
        step = trainer.global_step + 1
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_row_due = trainer.is_last_batch or step == trainer.max_steps or (interval and step % interval == 0)
        if not (is_row_due or step == 1):
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        require(
            gradients or step > 1,
            "no parameter has a gradient in the first step; check that training_step returns the loss, that "
            "configure_optimizers returns an optimizer, and that any override of backward calls super()",
        )
        if is_row_due:
            norm = nn.utils.get_total_norm(gradients)
            scaler = get_pending_scaler(trainer, optimizer)
            self.grad_norm = norm / scaler.get_scale() if scaler else norm
            self.lr = max(group["lr"] for group in optimizer.param_groups)

    def on_train_batch_end(
        self, trainer: Trainer, model: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if outputs and "loss" in outputs:
            self.has_loss = True
            self.loss_sum = self.loss_sum + outputs["loss"]  # already divided by the accumulation steps
        if self.grad_norm is not None:
            self._log_row(trainer, self.grad_norm.item())

    def _log_row(self, trainer: Trainer, grad_norm: float) -> None:
        loss = self._reduce_loss_sum(trainer) / self.step_count
        self.latest_metrics = {
            "epoch": trainer.current_epoch,
            **({"train/loss": loss} if self.has_loss else {}),
            "lr": self.lr,
            "grad_norm": grad_norm,
            "images_per_second": self.image_count / (time.perf_counter() - self.start_time),
        }
        custom_metrics = {name: float(value) for name, value in get_logged_metrics(trainer).items()}
        if custom_metrics:  # Lightning may write them again, and must then use the same step
            log_optimizer_step(trainer, on_step=True)
        custom_names = custom_metrics.keys() | get_epoch_metric_names(trainer)
        builtin_metrics = {
            name: value for name, value in self.latest_metrics.items() if name not in custom_names
        }
        for logger in trainer.loggers:
            logger.log_metrics(builtin_metrics | custom_metrics, trainer.global_step)
        if "train/loss" in builtin_metrics:
            trainer.callback_metrics["train/loss"] = torch.tensor(loss)
        if not math.isfinite(loss):
            raise DivergenceError("the training loss is", trainer.global_step)
        self.loss_sum = 0.0
        self.step_count = 0
        self.grad_norm = None
        self._reset_timer()

    def _reduce_loss_sum(self, trainer: Trainer) -> float:
        """Return the sum of the losses since the last row, each averaged over the ranks."""
        loss_sum = torch.as_tensor(self.loss_sum, device=trainer.strategy.root_device).clone()
        return float(trainer.strategy.reduce(loss_sum, reduce_op="mean"))

    def on_save_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        loss_sum = self._reduce_loss_sum(trainer)
        if not math.isfinite(loss_sum):
            raise DivergenceError("the training loss is", trainer.global_step)
        checkpoint["curves"] = (loss_sum, self.step_count)

    def on_load_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.loss_sum, self.step_count = checkpoint.get("curves", (0.0, 0))
