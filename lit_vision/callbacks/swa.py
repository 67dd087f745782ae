"""Makes Lightning's StochasticWeightAveraging (SWA) end with its exact average, also after a resume."""

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging

from lit_vision.support.console import log_warning


class SWASupport(Callback):
    def __init__(self, swa: StochasticWeightAveraging) -> None:
        self.swa = swa
        self.has_trained = False
        self.is_average_loaded = False

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        # SWA rebuilds its scheduler in on_train_epoch_start, which a mid-epoch resume skips, and the
        # scheduler's constructor changes the learning rates that the checkpoint has just restored.
        self.has_trained = True
        has_started = self.swa.state_dict()["latest_update_epoch"] >= 0
        if has_started and trainer.current_epoch <= self.swa.swa_end:
            groups = trainer.optimizers[0].param_groups
            restored_lrs = [group["lr"] for group in groups]
            self.swa.on_train_epoch_start(trainer, model)
            for group, lr in zip(groups, restored_lrs, strict=True):
                group["lr"] = lr

    def on_train_epoch_start(self, trainer: Trainer, model: LightningModule) -> None:
        # SWA's extra epoch for batch norm statistics ends with an optimizer step on any stale gradients.
        if trainer.current_epoch > self.swa.swa_end:
            model.zero_grad()

    def on_fit_end(self, trainer: Trainer, model: LightningModule) -> None:
        # SWA loads the average in on_train_end, which is skipped if the checkpoint had no steps left.
        if not self.has_trained:
            self.swa.on_train_end(trainer, model)
        has_started = self.swa.state_dict()["latest_update_epoch"] >= 0
        is_complete = trainer.max_epochs == -1 or trainer.current_epoch > self.swa.swa_end
        self.is_average_loaded = has_started and is_complete
        if not is_complete:
            log_warning("training ended before trainer.max_epochs, so SWA has not loaded its average")
