"""Queries and updates of a Trainer through its public attributes."""

import math
from collections.abc import Sequence

from lightning import Callback, Trainer


def get_callbacks[T](trainer: Trainer, cls: type[T]) -> list[T]:
    return [callback for callback in trainer.callbacks if isinstance(callback, cls)]  # type: ignore[attr-defined]


def attach_callbacks(trainer: Trainer, callbacks: Sequence[Callback], replaced_type: type[Callback]) -> None:
    """Put the missing `callbacks` first, and remove the other instances of `replaced_type`.

    Those are left over from a model or DataModule that the Trainer ran before.
    """
    kept = [
        callback
        for callback in get_callbacks(trainer, Callback)
        if callback in callbacks or not isinstance(callback, replaced_type)
    ]
    missing = [callback for callback in callbacks if callback not in kept]
    trainer.callbacks = [*missing, *kept]  # type: ignore[attr-defined]


def count_epochs(trainer: Trainer) -> int:
    """Return the length of the run in epochs, also if it is set by `max_steps`."""
    steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    return math.ceil(trainer.estimated_stepping_batches / steps_per_epoch)


def log_optimizer_step(trainer: Trainer, on_step: bool = False) -> None:
    """Make Lightning log the pending metrics at `global_step`. Its own counter lags, and counts batches."""
    # All ranks have the same value, and a float32 mean over them would round it, so it is not synchronized.
    step = float(trainer.global_step)
    trainer.lightning_module.log("step", step, on_step=on_step, on_epoch=not on_step, rank_zero_only=True)
