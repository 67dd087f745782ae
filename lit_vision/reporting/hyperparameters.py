"""Sends a run's settings to its loggers."""

from typing import Any

from lightning import Trainer

from lit_vision.config.diff import diff_settings
from lit_vision.config.schema import Config
from lit_vision.support.settings import flatten_settings, get_defaults
from lit_vision.training.loggers import RunLogger, RunTensorBoardLogger

ALWAYS_LOGGED = ("model.lr", "data.batch_size", "trainer.max_epochs", "seed_everything")


def log_settings(trainer: Trainer, config: Config) -> None:
    """Send every setting to the user's loggers, except the loggers' own, which may hold credentials."""
    settings = flatten_settings(config.settings)
    settings = {name: value for name, value in settings.items() if not name.startswith("trainer.logger")}
    for logger in trainer.loggers:
        if not isinstance(logger, RunLogger):
            logger.log_hyperparams(settings)


def log_tensorboard_hparams(
    trainer: Trainer, config: Config, summary: dict[str, Any], metric_key: str
) -> None:
    """Add a row to TensorBoard's table: the non-default settings that affect results, and the metric."""
    settings = flatten_settings(config.settings)
    defaults = config.with_defaults({}) | {"model": get_defaults(config.model_class)}
    changed_names = [
        change.name for change in diff_settings(config, defaults, config.settings, "runtime_only")
    ]
    hparams = {name: settings[name] for name in [*ALWAYS_LOGGED, *changed_names] if name in settings}
    metrics = {
        f"verdict/{split}_{metric_key}": summary[split][metric_key]
        for split in ("val", "test")
        if metric_key in (summary[split] or {})
    }
    for logger in trainer.loggers:
        if isinstance(logger, RunTensorBoardLogger):
            logger.log_hyperparams(hparams, metrics, summary["best_step"])
