"""Rejects a --monitor that validation cannot log, before the data is read."""

import pkgutil
import re
from collections.abc import Iterable
from inspect import unwrap

from lightning.pytorch.callbacks import LambdaCallback

from lit_vision.config.schema import Config
from lit_vision.modules.classifier import get_task_class
from lit_vision.support.errors import format_list, format_suggestion, require
from lit_vision.training.trainer import to_list

VALIDATION_METHOD_PATTERN = re.compile("validation|evaluat|configure_callbacks")
LOG_NAMES = {"log", "log_dict"}
METRIC_SOURCE_NAMES = {"task", "evaluators", "model_callbacks"}  # a subclass may add metrics through these


def require_logged_monitor(config: Config, other_callback_classes: Iterable[type] = ()) -> None:
    """Raise for an unknown metric, unless custom code may log it. The first validation then checks it.

    Args:
        other_callback_classes: Of the callbacks that are not in `trainer.callbacks`.
    """
    monitor = config.build_monitor()
    if not (monitor and config.is_classifier):
        return
    callback_settings = to_list(config.settings["trainer"]["callbacks"])
    classes = [config.model_class, *other_callback_classes]
    classes += [pkgutil.resolve_name(callback["class_path"]) for callback in callback_settings]
    task = get_task_class(config.settings["data"]["multi_label"])(10, 0.0, None)
    metrics = task.build_metrics()
    # A fork's metric may return a dict with other keys.
    has_custom_metric = any(not _is_in_package(type(metric), "lit_vision") for metric in metrics.values())
    if has_custom_metric or any(map(_may_log_in_validation, classes)):
        return
    names = [f"val/{key}" for key in task.metric_names]
    require(
        monitor.key in (*task.metric_names, *metrics),
        f"validation does not log --monitor {monitor.name}; it logs {format_list(names, 20)}"
        f"{format_suggestion(monitor.name, names)}",
    )


def _may_log_in_validation(cls: type) -> bool:
    if issubclass(cls, LambdaCallback):  # it takes its hooks as arguments
        return True
    for base in cls.__mro__:
        if _is_in_package(base, "lightning", "torch", "builtins"):
            continue
        for name, method in vars(base).items():
            code = getattr(unwrap(method), "__code__", None)
            used_names = set(code.co_names if code else ())
            is_validation_method = bool(VALIDATION_METHOD_PATTERN.search(name))
            if _is_in_package(base, "lit_vision"):  # a fork may have added a call
                if is_validation_method and used_names & LOG_NAMES:
                    return True
            elif is_validation_method or used_names & (LOG_NAMES | METRIC_SOURCE_NAMES):
                return True
    return False


def _is_in_package(cls: type, *package_names: str) -> bool:
    return cls.__module__.partition(".")[0] in package_names
