"""The settings that the training images determine: `--model.name auto`, and the length under `auto_epochs`.

They are resolved before a run starts, into the plain settings that config.yaml stores.
"""

import json
import math
from pathlib import Path
from typing import Any

from filelock import FileLock

from lit_vision.config.build import build_data, build_data_and_model
from lit_vision.config.schema import Config
from lit_vision.config.validation import has_pending_probe, validate_run, validate_trainer_arguments
from lit_vision.modules.backbone_selection import (
    AUTO,
    Selection,
    build_candidates,
    round_image_size,
    select_backbone,
)
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.timm import TimmClassifier
from lit_vision.support.errors import require
from lit_vision.support.files import hash_values, write_text
from lit_vision.support.outputs import translate_write_errors
from lit_vision.support.settings import get_annotated_parameters
from lit_vision.training.trainer import build_trainer

LONGEST_RUN_ERROR_RATE = 0.5  # a probe with at least this error rate gets the most epochs
# The probes do not depend on these.
TRAINING_DATA_SETTINGS = ("batch_size", "num_workers", "augment", "mix", "train_transforms", "balance")

Overrides = dict[str, Any]  # values by flag name


def has_auto_name(config: Config) -> bool:
    is_timm = issubclass(config.model_class, TimmClassifier)
    return is_timm and config.settings["model"]["init_args"].get("name") == AUTO


def has_auto_length(config: Config) -> bool:
    limits = config.settings["trainer"]
    return config.run.auto_epochs is not None and limits["max_epochs"] is None and limits["max_steps"] == -1


def has_auto_settings(config: Config) -> bool:
    return has_auto_name(config) or has_auto_length(config)


def compute_epoch_count(epoch_range: tuple[int, int], error_rate: float | None) -> int:
    """Interpolate in `epoch_range` by the probe's `error_rate`. Without a probe, return the most epochs."""
    min_epochs, max_epochs = epoch_range
    difficulty = 1 if error_rate is None else min(1, error_rate / LONGEST_RUN_ERROR_RATE)
    return min_epochs + math.floor(difficulty * (max_epochs - min_epochs))


def inherit_backbone(config: Config) -> Config:
    """Under --ckpt_path or --init_from, replace `auto` with the backbone of that checkpoint."""
    if has_auto_name(config) and (checkpoint := config.checkpoint or config.read_init_checkpoint()):
        return config.with_overrides(_get_backbone_overrides(config, checkpoint.config))
    return config


def inherit_run_settings(config: Config, run_settings: dict[str, Any], selection: Selection | None) -> Config:
    """Replace the automatic settings with those of a run that has already started."""
    overrides = _get_backbone_overrides(config, run_settings) if has_auto_name(config) else {}
    if has_auto_length(config):
        overrides["trainer.max_epochs"] = run_settings.get("trainer", {}).get("max_epochs")
    return config.with_overrides(overrides, selection)


def _get_backbone_overrides(config: Config, stored_settings: dict[str, Any]) -> Overrides:
    stored = stored_settings["model"]["init_args"]
    requested = config.settings["model"]["init_args"]
    require("name" in stored, "model.name auto takes the checkpoint's backbone, but that is not a timm model")
    backbone = {"name": stored["name"]}
    for name in ("weights", "timm_args"):  # a local-dir: candidate has set these too
        if stored.get(name) and not requested.get(name):
            backbone[name] = stored[name]
    if size := config.settings["data"]["image_size"]:
        size = round_image_size(size, requested | backbone)
    overrides = {f"model.{name}": value for name, value in backbone.items()}
    return overrides | {"data.image_size": size or stored_settings.get("data", {}).get("image_size")}


def apply_selection(config: Config, selection: Selection | None) -> Config:
    """Replace the automatic settings according to the result of `run_selection`."""
    return config.with_overrides(get_overrides(config, selection), selection)


def get_overrides(config: Config, selection: Selection | None) -> Overrides:
    """Return the settings that replace the automatic ones of `config`."""
    overrides: Overrides = {}
    if selection and has_auto_name(config):
        overrides = {"model.name": selection["name"], "data.image_size": selection["image_size"]}
    if config.run.auto_epochs and has_auto_length(config):
        error_rate = selection["error_rate"] if selection else None
        overrides["trainer.max_epochs"] = compute_epoch_count(config.run.auto_epochs, error_rate)
    return overrides


def run_selection(config: Config) -> Selection | None:
    """Probe the candidates, or for `auto_epochs` alone the given model. Return None if there is no need.

    The settings are validated first, so that an error does not wait for the probes.
    """
    if not has_auto_settings(config):
        return None
    config = apply_selection(config, None).with_overrides({"trainer.callbacks": None, "trainer.logger": None})
    validate_trainer_arguments(config)
    trainer = build_trainer(config.get_arguments("trainer"), cpu_bf16=config.run.cpu_bf16)
    skipped: dict[str, str] = {}
    if has_auto_name(config):
        data = build_data(config)
        model_class: Any = config.model_class
        models, skipped = build_candidates(model_class, data, config.get_arguments("model"))
        first_model = next(iter(models.values()))
        first_model.open_teacher(config.trusted)
        data.set_input_spec(first_model.get_input_spec())
    else:
        data, model = build_data_and_model(config)
        if not (isinstance(model, Classifier) and has_pending_probe(model)):
            return None
        first_model = model
        models = {model.describe(): model}
    validate_run(config, first_model, data)
    with trainer.precision_plugin.forward_context():
        return select_backbone(models, skipped, data, trainer.strategy.root_device)


def load_shared_selection(config: Config, output_directory: Path) -> Selection | None:
    """Run `run_selection` once for all runs and jobs of a sweep that have the same data and candidates."""
    optimization_names = get_annotated_parameters(Classifier, "training_only", "runtime_only")
    model_settings = config.settings["model"]["init_args"]
    key = hash_values(
        build_data(config).index.fingerprint,
        {
            name: value
            for name, value in config.settings["data"].items()
            if name not in TRAINING_DATA_SETTINGS
        },
        {name: value for name, value in model_settings.items() if name not in optimization_names},
        config.settings["model"]["class_path"],
        config.run.init_from,
    )
    path = output_directory / ".selections" / f"{key}.json"
    with translate_write_errors(output_directory):
        path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            write_text(path, json.dumps(run_selection(config)))
        return json.loads(path.read_bytes())
