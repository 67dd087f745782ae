"""Prepares a classifier for each training or evaluation pass, and records the samples that it trains on."""

from typing import TYPE_CHECKING

from lightning import Trainer

from lit_vision.callbacks.base import ModelCallback
from lit_vision.data.datamodule import ImageData

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier


class ClassifierSetup(ModelCallback):
    def setup(self, trainer: Trainer, model: Classifier, stage: str) -> None:
        if stage == "fit":
            model.prepare_for_training()

    def on_fit_start(self, trainer: Trainer, model: Classifier) -> None:
        if isinstance(data := trainer.datamodule, ImageData):  # type: ignore[attr-defined]
            model.record_lineage(data)

    def on_validation_start(self, trainer: Trainer, model: Classifier) -> None:
        model.reset_evaluators()  # an interrupted pass may have left batches in them

    on_test_start = on_validation_start  # type: ignore[assignment]
