"""Rejects, before training, the settings under which a run could not end with a usable checkpoint."""

from lightning import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_vision.callbacks.class_weights import require_single_correction
from lit_vision.callbacks.compatibility import validate_callbacks
from lit_vision.config.build import build_data_and_classifier, build_operating_point
from lit_vision.config.monitor_check import require_logged_monitor
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.data.multilabel import count_class_samples
from lit_vision.metrics.monitor import METRIC_MODES
from lit_vision.metrics.ranking import RANKING_METRICS
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.hook_check import (
    CHECKPOINT_HOOKS,
    EVALUATION_HOOKS,
    LOOP_HOOKS,
    reject_empty_overrides,
    require_super_calls,
)
from lit_vision.support.errors import format_list, require
from lit_vision.training.trainer import to_list


def validate_trainer_arguments(config: Config) -> None:
    """Check what needs neither the data nor the model."""
    settings = config.settings["trainer"]
    require(
        settings["max_epochs"] not in (None, -1) or settings["max_steps"] != -1,
        "the run has no length; set --trainer.max_epochs, or use a recipe such as --config demo",
    )
    require(settings["accumulate_grad_batches"] > 0, "trainer.accumulate_grad_batches must be above 0")
    for name in ("limit_train_batches", "limit_val_batches"):
        require(
            settings[name] != 0, f"trainer.{name} must be above 0: validation selects the best checkpoint"
        )
    require(not settings["barebones"], "trainer.barebones disables the checkpoints and logs that a run needs")
    require(not settings["fast_dev_run"], "instead of trainer.fast_dev_run, add --config debug")


def build_validated_classifier(config: Config) -> tuple[ImageData, Classifier]:
    """Build and check a new run as `fit` does, for the commands that plan several runs."""
    validate_trainer_arguments(config)
    require_logged_monitor(config)
    data, model = build_data_and_classifier(config)
    validate_callbacks(to_list(config.get_arguments("trainer")["callbacks"]), has_ema=bool(config.run.ema))
    validate_run(config, model, data)
    return data, model


def validate_run(config: Config, model: LightningModule, data: ImageData, is_resuming: bool = False) -> None:
    data.splits.require_trainable(data.input_spec.classes)
    trainer_settings = config.settings["trainer"]
    has_steps = 0 not in (trainer_settings["max_epochs"], trainer_settings["max_steps"])
    require(
        has_steps or is_resuming or has_pending_probe(model),
        "a run of no steps needs a probe, which only a pretrained timm model has; add --trainer.max_epochs 1",
    )
    if isinstance(model, Classifier):
        _validate_classifier(config, model)
        _validate_class_counts(config, model, data)
        return
    name = type(model).__name__
    require(is_overridden("training_step", model), f"{name} has no training_step")
    require(
        not config.run.hard_examples,
        f"hard_examples needs a classifier, not {name}; add --hard_examples null",
    )
    require(
        config.run.target_recall is None and config.run.positive_class is None,
        f"target_recall and positive_class need a classifier, not {name}; remove them",
    )
    require(
        not config.build_monitor() or is_overridden("validation_step", model),
        f"--monitor {config.run.monitor} needs a validation_step, which {name} lacks; add --monitor ''",
    )


def has_pending_probe(model: LightningModule) -> bool:
    return isinstance(model, Classifier) and model.probe is not None and model.probe.is_pending


def _validate_classifier(config: Config, model: Classifier) -> None:
    require_super_calls(type(model), Classifier, EVALUATION_HOOKS + CHECKPOINT_HOOKS)
    reject_empty_overrides(type(model), LOOP_HOOKS)
    monitor = config.build_monitor()
    if monitor and monitor.key in METRIC_MODES:
        available = format_list(f"val/{name}" for name in model.task.metric_names)
        require(
            monitor.key in model.task.metric_names,
            f"the {model.task.name} task has no {monitor.name}; --monitor takes {available}",
        )
        require(
            monitor.key != "top5_acc" or len(model.classes) > 5,
            "top-5 needs six classes; use --monitor val/acc",
        )
        require(
            monitor.key != "average_precision"
            or model.task.positive_index is not None
            or config.run.positive_class,
            f"--monitor {monitor.name} needs two classes or --positive_class",
        )


def _validate_class_counts(config: Config, model: Classifier, data: ImageData) -> None:
    """Check that validation has the samples that the operating point and the monitor need."""
    if model.balances_classes:
        require_single_correction(data)
    monitor = config.build_monitor()
    is_ranking_monitor = monitor and monitor.key in RANKING_METRICS and data.splits.has_validation
    point = build_operating_point(config, model.classes)
    if not (is_ranking_monitor or point):
        return
    labels = data.dataset.labels[data.splits["val"]]
    counts = count_class_samples(labels, len(model.classes))
    if point:
        point.require_enough_positives(int(counts[point.positive_index]))
    if monitor and is_ranking_monitor:
        is_defined = (counts > 0) & (counts < len(labels))
        positive_index = point.positive_index if point else model.task.positive_index
        require(
            is_defined.any() if monitor.key == "auroc" else is_defined[positive_index],
            f"--monitor {monitor.name} needs positive and negative validation images; use val/loss",
        )
