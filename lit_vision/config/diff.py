"""Compares settings, classified by the effect that their annotations declare."""

from pathlib import Path
from typing import Any, NamedTuple

from lit_vision.callbacks.distillation import hash_teacher
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.config.schema import Config, RunConfig
from lit_vision.data.datamodule import ImageData
from lit_vision.support.errors import format_list, require
from lit_vision.support.settings import flatten_settings, get_annotated_parameters, get_init_parameters

TRAINER_TAGS = {  # the Trainer's parameters cannot carry annotations
    "runtime_only": [
        *("accelerator", "devices", "num_nodes", "strategy", "benchmark", "deterministic"),
        *("detect_anomaly", "profiler", "logger", "log_every_n_steps", "enable_progress_bar"),
    ],
    "affects_numerics": ["precision"],
    "schedule_length": ["max_epochs", "max_steps"],
    "time_limit": ["max_time"],
}
LENGTH_TAGS = ("schedule_length", "time_limit")
RESUMABLE_TAGS = ("runtime_only", "affects_numerics", "init_only", "relocatable")  # may change on resume


class ConfigChange(NamedTuple):
    name: str  # as a flag, such as "model.lr"
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name} ({self.old} -> {self.new})"


def diff_settings(
    config: Config, old_settings: dict[str, Any], new_settings: dict[str, Any], *ignored_tags: str
) -> list[ConfigChange]:
    """Return the settings that differ, except those with any of `ignored_tags`."""
    owners: dict[str, type] = {"": RunConfig, "model.": config.model_class, "data.": ImageData}
    ignored_names = {
        prefix + name
        for prefix, cls in owners.items()
        for name in get_annotated_parameters(cls, *ignored_tags)
    }
    ignored_names |= {f"trainer.{name}" for tag in ignored_tags for name in TRAINER_TAGS.get(tag, [])}
    old = flatten_settings(old_settings)
    new = flatten_settings(new_settings)
    return [
        ConfigChange(name, old.get(name), new.get(name))
        for name in old | new
        if old.get(name) != new.get(name) and ".".join(name.split(".")[:2]) not in ignored_names
    ]


def require_same_network(config: Config, checkpoint: Checkpoint, allow_other_class: bool = False) -> None:
    """Raise if the model settings define another network than the checkpoint's.

    With `allow_other_class`, only the settings that both classes have are compared, so that a subclass can
    start from its parent's weights, and the reverse.
    """
    stored_model = config.with_defaults({"model": checkpoint.config["model"]})["model"]
    stored = flatten_settings({"model": stored_model})
    requested = flatten_settings({"model": config.settings["model"]})
    changes = diff_settings(config, stored, requested, "training_only", *RESUMABLE_TAGS)
    if allow_other_class:
        shared_names = stored_model["init_args"].keys() & get_init_parameters(config.model_class).keys()
        changes = [change for change in changes if change.name.split(".")[1] in shared_names]
    require(not changes, f"{checkpoint.path} holds another network; these differ: {format_list(changes)}")


def diff_teacher(config: Config, checkpoint: Checkpoint) -> list[str]:
    """Return a description if the teacher is not the checkpoint's. A missing one fails only in training."""
    path = config.settings["model"]["init_args"].get("teacher")
    stored_hash = checkpoint.metadata.get("teacher")
    if (
        path
        and stored_hash
        and Path(path).exists()
        and hash_teacher(Checkpoint.read(Path(path))) != stored_hash
    ):
        return ["model.teacher (different weights)"]
    return []
