"""Every use of Lightning's private state. An upgrade of Lightning should affect only this file."""

from collections.abc import Callable, Iterable
from subprocess import Popen
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor


def normalize_loop_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Rewrite the loop counters in `checkpoint` to record only how many batches are complete.

    Lightning saves the counters as they are inside the hook that requested the save, and infers that hook on
    resume. A wrong inference repeats or skips batches.
    """
    total_batch_count = trainer.fit_loop.epoch_loop.batch_progress.total.ready
    epoch_count, batch_index = divmod(total_batch_count, int(trainer.num_training_batches))
    epoch_progress = _build_progress(started=epoch_count + bool(batch_index), completed=epoch_count)
    loop_state = checkpoint["loops"]["fit_loop"]
    loop_state["epoch_progress"] = {"total": epoch_progress, "current": epoch_progress}
    loop_state["epoch_loop.batch_progress"] = {
        "total": _build_progress(total_batch_count, total_batch_count),
        "current": _build_progress(batch_index, batch_index),
        "is_last_batch": False,
    }
    loop_state["epoch_loop.state_dict"]["_batches_that_stepped"] = trainer.global_step
    del loop_state["epoch_loop.val_loop.batch_progress"]


def _build_progress(started: int, completed: int) -> dict[str, int]:
    return {"ready": started, "started": started, "processed": completed, "completed": completed}


def is_between_steps(trainer: Trainer) -> bool:
    """Return whether the batch that just ended stepped the optimizer, with no validation or epoch end due."""
    loop = trainer.fit_loop.epoch_loop
    batch_index = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
    is_validation_due = trainer.val_check_batch and (batch_index + 1) % trainer.val_check_batch == 0
    return not (loop._should_accumulate() or trainer.is_last_batch or is_validation_due)


def take_over_plateau_steps(trainer: Trainer) -> Callable[[], None]:
    """Stop Lightning from stepping per-epoch plateau schedulers, and return a function that steps them."""
    loop = trainer.fit_loop.epoch_loop

    def update_other_schedulers(interval: str, update_plateau_schedulers: bool) -> None:
        if not (interval == "epoch" and update_plateau_schedulers):
            type(loop).update_lr_schedulers(loop, interval, update_plateau_schedulers)

    def update_plateau_schedulers() -> None:
        if loop._num_ready_batches_reached():
            type(loop).update_lr_schedulers(loop, "epoch", update_plateau_schedulers=True)

    vars(loop)["update_lr_schedulers"] = update_other_schedulers
    return update_plateau_schedulers


def count_started_epochs(checkpoint: dict[str, Any]) -> int:
    return checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["ready"]


def get_saved_position(checkpoint: dict[str, Any]) -> tuple[int, int, int]:
    """Return the total batch count, and the epoch and batch index of the next batch."""
    loop_state = checkpoint["loops"]["fit_loop"]
    batch_progress = loop_state["epoch_loop.batch_progress"]
    total_batch_count = batch_progress["total"]["ready"]
    epoch = loop_state["epoch_progress"]["current"]["completed"]
    if batch_progress["is_last_batch"]:
        return total_batch_count, epoch + 1, 0
    return total_batch_count, epoch, batch_progress["current"]["ready"]


def has_trained(trainer: Trainer) -> bool:
    return trainer.fit_loop.total_batch_idx >= 0


def get_logged_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """Return what `self.log` received in this step or, at the end of an evaluation, in the entire pass."""
    return {name: value for name, value in trainer._logger_connector.metrics["log"].items() if name != "step"}


def get_epoch_metric_names(trainer: Trainer) -> set[str]:
    """Return the names that the running loop sends to the loggers only at the end of an epoch."""
    results: dict[str, Any] = trainer._results or {}
    return {result.meta.name for result in results.values() if result.meta.logger and not result.meta.on_step}


def get_current_batch_size(trainer: Trainer) -> int:
    """Return the weight that `self.log` gives to a value, which is 1 outside a step."""
    batch = getattr(trainer._results, "batch", None)
    return 1 if batch is None else extract_batch_size(batch)


def get_train_loader(trainer: Trainer) -> Iterable[Any] | None:
    """Return the loader that `fit` received, directly or in a DataModule, before the loop requests it."""
    data_source = trainer.fit_loop._data_source
    return data_source.dataloader() if data_source.is_defined() else None


def disable_signal_handlers(trainer: Trainer) -> None:
    """Disable Lightning's handlers, which save nothing and deadlock unless rank 0 receives the signal."""
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None


def adjust_ddp(strategy: DDPStrategy, find_unused_parameters: bool, layer_sync: LayerSync | None) -> None:
    """Set the options that depend on the device and the world size, which only the Trainer knows."""
    if find_unused_parameters:
        strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
    if layer_sync:
        strategy._layer_sync = layer_sync


def get_subprocesses(trainer: Trainer) -> list[Popen]:
    return getattr(trainer.strategy.launcher, "procs", [])
