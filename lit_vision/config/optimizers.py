"""Applies LightningCLI's `optimizer` and `lr_scheduler` keys. Each replaces the model's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from lit_vision.config.schema import Config
from lit_vision.modules.classifier import Classifier
from lit_vision.support.errors import InputError, require

ClassConfig = dict[str, Any]  # class_path and init_args


def override_optimizers(
    config: Config, model: LightningModule, build_trainer_config: Callable[..., Any]
) -> None:
    """Replace `model.configure_optimizers` if the config has either key.

    LightningCLI builds the optimizer at once, which would miss parameters that `setup` adds, such as LoRA's,
    and it ignores an `lr_scheduler` that has no `optimizer`.

    Args:
        build_trainer_config: `LightningCLI.configure_optimizers`, which wraps an optimizer and a scheduler.
    """
    optimizer_config = config.settings.get("optimizer")
    scheduler_config = config.settings.get("lr_scheduler")
    require(
        optimizer_config or is_overridden("configure_optimizers", model),
        f"{type(model).__name__} has no configure_optimizers; define it, or add --optimizer AdamW",
    )
    require(
        not (optimizer_config and isinstance(model, Classifier) and model.build_custom_optimizer),
        "optimizer and model.optimizer both select the optimizer; set only one",
    )
    if optimizer_config or scheduler_config:
        vars(model)["configure_optimizers"] = partial(
            _configure_optimizers,
            model,
            optimizer_config,
            scheduler_config,
            has_builtin_schedule=config.has_builtin_schedule,
            monitor=config.run.monitor,
            # A closure is not deep-copied with the model, as a method of the CLI would be by SWA.
            build_trainer_config=lambda *args: build_trainer_config(*args),
        )


def _configure_optimizers(
    model: LightningModule,
    optimizer_config: ClassConfig | None,
    scheduler_config: ClassConfig | None,
    has_builtin_schedule: bool,
    monitor: str,
    build_trainer_config: Callable[..., Any],
) -> Any:
    optimizer = _build_optimizer(model, optimizer_config) if optimizer_config else _get_own_optimizer(model)
    if not scheduler_config:
        if isinstance(model, Classifier) and has_builtin_schedule:
            peak_lr = optimizer.defaults["lr"]
            return {"optimizer": optimizer, "lr_scheduler": model.build_scheduler(optimizer, peak_lr)}
        return build_trainer_config(model, optimizer)

    scheduler = _instantiate("lr_scheduler", optimizer, scheduler_config)
    if isinstance(scheduler, OneCycleLR):
        interval = _get_cycle_interval(scheduler, model.trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}
    if not isinstance(scheduler, ReduceLROnPlateau):
        return build_trainer_config(model, optimizer, scheduler)
    monitor = getattr(scheduler, "monitor", monitor)  # torch's own class has no such argument
    require(monitor, "ReduceLROnPlateau needs a metric; add --lr_scheduler.monitor")
    require(
        not monitor.startswith("val") or model.trainer.check_val_every_n_epoch == 1,
        f"ReduceLROnPlateau reads {monitor} after every epoch; add --trainer.check_val_every_n_epoch 1",
    )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor}}


def _get_cycle_interval(scheduler: OneCycleLR, trainer: Trainer) -> str:
    """Return the interval at which the cycle spans the run. Per epoch, it would usually never anneal."""
    step_count = int(trainer.estimated_stepping_batches)
    require(
        scheduler.total_steps in (step_count, trainer.max_epochs),
        f"OneCycleLR has {scheduler.total_steps} steps, but the run has {step_count}; "
        f"add --lr_scheduler.total_steps {step_count}",
    )
    return "step" if scheduler.total_steps == step_count else "epoch"


def _build_optimizer(model: LightningModule, optimizer_config: ClassConfig) -> Optimizer:
    """Build the optimizer over all trainable parameters. Layer decay and LoRA still scale its rates."""
    scales: dict[nn.Parameter, float] = {}
    if isinstance(model, Classifier):
        scales = {model.net.get_parameter(name): scale for name, scale in model.get_lr_scales().items()}
    parameters_by_scale: dict[float, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad or not isinstance(model, Classifier):  # others may unfreeze layers later
            parameters_by_scale.setdefault(scales.get(parameter, 1.0), []).append(parameter)
    groups = [{"params": parameters} for parameters in parameters_by_scale.values()]
    optimizer = _instantiate("optimizer", groups, optimizer_config)
    for group, scale in zip(optimizer.param_groups, parameters_by_scale, strict=True):
        if scale != 1:
            group["lr"] *= scale
    return optimizer


def _get_own_optimizer(model: LightningModule) -> Optimizer:
    """Return the optimizer from the model's `configure_optimizers`, without the effect of its scheduler."""
    optimizer: Any = type(model).configure_optimizers(model)
    if isinstance(optimizer, list | tuple) and isinstance(optimizer[0], list | tuple):
        optimizer = optimizer[0]  # (optimizers, schedulers)
    if isinstance(optimizer, list | tuple) and len(optimizer) == 1:
        optimizer = optimizer[0]
    if isinstance(optimizer, dict):
        optimizer = optimizer["optimizer"]
    require(isinstance(optimizer, Optimizer), "lr_scheduler needs a model with exactly one optimizer")
    for group in optimizer.param_groups:
        group["lr"] = group.pop("initial_lr", group["lr"])
    return optimizer


def _instantiate(key: str, first_argument: Any, class_config: ClassConfig) -> Any:
    arguments = class_config.get("init_args", {}) | class_config.get("dict_kwargs", {})
    try:
        return instantiate_class((first_argument,), class_config | {"init_args": arguments})
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot build {key} {class_config['class_path']}: {error}") from error
