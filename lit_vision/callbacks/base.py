"""The base class of the callbacks that implement a classifier's own settings."""

from typing import Any

from lightning import Callback, LightningModule


class ModelCallback(Callback):
    """A callback that a `Classifier` holds, and attaches to every Trainer that runs it.

    Lightning skips a callback's checkpoint hooks for weights-only checkpoints, and calls them only after the
    weights are loaded. The classifier calls the two methods below from its own hooks instead.
    """

    def update_saved_checkpoint(self, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Modify `checkpoint` before it is written."""

    def update_loaded_checkpoint(self, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Modify `checkpoint` before its weights are loaded into `model`."""
