"""Attaches a model's own callbacks to the Trainer, in a way that no overridden hook can undo."""

from typing import Any

from lightning import LightningModule, Trainer

from lit_vision.callbacks.base import ModelCallback
from lit_vision.callbacks.training_metrics import TrainingMetricsLogger
from lit_vision.modules.hook_check import CHECKPOINT_HOOKS, require_super_calls
from lit_vision.support.trainer_state import attach_callbacks, get_callbacks


class ModelCallbacksMixin(LightningModule):
    """Attaches `model_callbacks` when a Trainer takes the model, leaving `configure_callbacks` free."""

    model_callbacks: list[ModelCallback]

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        vars(LightningModule)["trainer"].fset(self, trainer)
        # A classifier inside another LightningModule is only a layer, and gets none of the hooks.
        if trainer is not None and trainer.lightning_module is self:
            require_super_calls(type(self), ModelCallbacksMixin, CHECKPOINT_HOOKS)
            attach_callbacks(trainer, self.model_callbacks, replaced_type=ModelCallback)
            if not get_callbacks(trainer, TrainingMetricsLogger):
                attach_callbacks(trainer, [TrainingMetricsLogger()], replaced_type=TrainingMetricsLogger)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        for callback in self.model_callbacks:
            callback.update_saved_checkpoint(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for callback in self.model_callbacks:
            callback.update_loaded_checkpoint(self, checkpoint)
