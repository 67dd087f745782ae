"""The run-level entries that `fit` adds to every checkpoint."""

from dataclasses import asdict
from typing import Any

from lit_vision.callbacks.evaluation_metrics import EvaluationRecorder
from lit_vision.checkpoint.migrations import FORMAT
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData


def add_run_metadata(
    config: Config, data: ImageData, evaluation: EvaluationRecorder, checkpoint: dict[str, Any]
) -> None:
    """Store all settings of the run, and everything that the latest validation logged."""
    if not config.is_classifier:  # a classifier stores these itself, also under a plain Trainer
        checkpoint["lit_vision"] = {
            "format": FORMAT,
            "is_classifier": False,
            "classes": data.input_spec.classes,
            "preprocess": asdict(data.input_spec.preprocess),
            "multi_label": data.input_spec.multi_label,
            "seen": data.get_training_lineage().to_tensors(),
        }
    checkpoint["lit_vision"] |= {
        "config": config.settings,
        "val": evaluation.metrics.get("val"),
        "selection": config.selection,
    }
