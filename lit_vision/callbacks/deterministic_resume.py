"""Corrects the parts of Lightning's loop that would make a resumed run differ from an uninterrupted one."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks

from lit_vision.support.lightning_compat import normalize_loop_state, take_over_plateau_steps
from lit_vision.support.trainer_state import get_callbacks


class DeterministicResume(callbacks.Checkpoint):
    """As a `Checkpoint` callback, it runs after the model's hooks. It must precede `LastCheckpoint`."""

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        # Lightning steps ReduceLROnPlateau after the epoch's checkpoint, and not in a resumed epoch.
        self.step_plateau_schedulers = take_over_plateau_steps(trainer)

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        self.step_plateau_schedulers()

    def on_save_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        normalize_loop_state(trainer, checkpoint)
        stoppers = get_callbacks(trainer, callbacks.EarlyStopping)
        if trainer.should_stop and any(stopper.stopping_reason_message for stopper in stoppers):
            checkpoint["early_stop_limits"] = (trainer.max_epochs, trainer.max_steps)

    def on_load_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning forgets an early stop. It remains in effect unless the run has been extended.
        if checkpoint.get("early_stop_limits") == (trainer.max_epochs, trainer.max_steps):
            trainer.should_stop = True
