"""Weights the training loss by the inverse frequency of each class."""

from typing import TYPE_CHECKING

import torch
from lightning import Trainer

from lit_vision.callbacks.base import ModelCallback
from lit_vision.data.datamodule import ImageData
from lit_vision.data.multilabel import count_class_samples
from lit_vision.support.errors import InputError, require

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier


class BalancedClassWeights(ModelCallback):
    """Sets the weights of scikit-learn's class_weight="balanced", whose mean over the training split is 1."""

    def on_fit_start(self, trainer: Trainer, model: Classifier) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, ImageData):
            raise InputError("class_weights needs an ImageData; with other loaders, weight a custom loss")
        require_single_correction(data)
        labels = data.dataset.labels[data.splits["train"]]
        counts = torch.from_numpy(count_class_samples(labels, len(model.classes)))
        weights = counts.sum() / (counts.count_nonzero() * counts)
        model.task.class_weights = weights.where(counts > 0, 0).to(model.device, torch.float32)


def require_single_correction(data: ImageData) -> None:
    require(
        not data.balance,
        "model.class_weights and data.balance would correct the imbalance twice; add --data.balance false",
    )
