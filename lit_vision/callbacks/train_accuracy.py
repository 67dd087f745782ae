"""Measures train/acc on unaugmented images, since mixing and label smoothing hide overfitting."""

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from lightning import Trainer

from lit_vision.callbacks.base import ModelCallback
from lit_vision.data.datamodule import ImageData
from lit_vision.data.splits.assignment import Splits

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier


class CleanTrainAccuracy(ModelCallback):
    """Evaluates a fixed sample of the training split at the end of each validation during `fit`."""

    def on_validation_epoch_end(self, trainer: Trainer, model: Classifier) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if trainer.state.fn != "fit" or trainer.sanity_checking or not isinstance(data, ImageData):
            return
        loader = data.build_eval_loader(select_train_sample(data.splits))
        for images, labels in islice(loader, model.get_evaluator("val").batch_count):
            with trainer.precision_plugin.val_step_context():
                model.evaluate_batch("train", images.to(model.device), labels.to(model.device))


def select_train_sample(splits: Splits) -> np.ndarray:
    """Return a tenth of the training indices: from 100 to 1,000, and no more than validation has."""
    indices = np.random.default_rng(0).permutation(splits["train"])
    return indices[: min(np.clip(len(indices) // 10, 100, 1000), len(splits["val"]))]
