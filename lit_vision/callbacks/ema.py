"""An exponential moving average (EMA) of the weights, which replaces them in evaluation and checkpoints."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor


class EMA(Callback):
    """Averages with a decay warm-up. Without one, Lightning's callback keeps a short run's initial weights.

    The model holds the average from a validation until the next training batch, so every callback sees it.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.model_weights: dict[str, Tensor] = {}  # references to the model's tensors
        self.shadow_weights: dict[str, Tensor] = {}  # the average, or the trained weights while it is swapped
        self.model_holds_average = False
        self.step = 0

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        frozen_names = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        self.model_weights = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if tensor.is_floating_point() and name not in frozen_names
        }
        self.shadow_weights = {
            name: self.shadow_weights.get(name, tensor).to(tensor.device, copy=True)
            for name, tensor in self.model_weights.items()
        }
        self.model_holds_average = True  # as a checkpoint's state_dict does
        self.step = trainer.global_step

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._swap_weights(use_average=False)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            decay = min(self.decay, self.step / (self.step + 9))
            averages = list(self.shadow_weights.values())
            torch._foreach_lerp_(averages, list(self.model_weights.values()), 1 - decay)

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self._swap_weights(use_average=True)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._swap_weights(use_average=True)
        self.model_weights = {}

    def _swap_weights(self, use_average: bool) -> None:
        if self.model_weights and use_average != self.model_holds_average:
            for name, tensor in self.model_weights.items():
                previous = tensor.clone()
                tensor.copy_(self.shadow_weights[name])
                self.shadow_weights[name].copy_(previous)
            self.model_holds_average = use_average

    def on_save_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.model_weights and not self.model_holds_average:
            checkpoint["state_dict"].update(self.shadow_weights)
            checkpoint["trained_weights"] = self.model_weights
        else:
            checkpoint["trained_weights"] = self.shadow_weights

    def on_load_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.shadow_weights = checkpoint.get("trained_weights", {})
