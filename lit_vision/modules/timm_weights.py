"""Local pretrained weights for a timm network: a single file, or a model directory with a config.json."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from timm.models import PretrainedCfg, resolve_model_input_args
from timm.models._hub import load_state_dict_from_path

from lit_vision.checkpoint.paths import resolve_weights_path
from lit_vision.checkpoint.transfer import resize_position_embeddings, transfer_weights
from lit_vision.modules import timm_nets
from lit_vision.support.errors import InputError, require
from lit_vision.support.image_size import Size, format_size, normalize_size

DIRECTORY_PREFIX = "local-dir:"
# These follow from the data and from model.drop_path, whatever a directory's config.json specifies.
IGNORED_MODEL_ARGUMENTS = ("num_classes", "drop_path_rate")


@dataclass(frozen=True)
class ModelDirectoryConfig:
    """The contents of a model directory's config.json."""

    architecture: str
    model_arguments: dict[str, Any]
    pretrained_config: PretrainedCfg


def read_directory_config(directory: Path) -> ModelDirectoryConfig:
    config_path = directory / "config.json"
    require(
        config_path.is_file(),
        f"{config_path} does not exist; a timm model directory contains config.json and model.safetensors",
    )
    try:
        arguments = resolve_model_input_args(f"{DIRECTORY_PREFIX}{directory}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{config_path} is not a valid timm model config: {error!r}") from error
    pretrained_config = PretrainedCfg(**arguments["pretrained_cfg"])
    channel_count = pretrained_config.input_size[0]
    require(
        channel_count == 3,
        f"{config_path} has in_chans {channel_count}, but the input is always RGB; use 3-channel weights",
    )
    model_arguments = arguments.get("pretrained_model_args", {})
    return ModelDirectoryConfig(arguments["model_name"], model_arguments, pretrained_config)


def resolve_model_source(
    name: str, pretrained: bool = True, weights: str | None = None, timm_args: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the canonical values of the `TimmClassifier` arguments that `name` determines.

    `local-dir:DIR` expands to the architecture as `name`, its arguments as `timm_args`, and DIR as `weights`.
    Restoring a checkpoint ignores `weights`, so it does not need the directory.
    """
    if not name.startswith(DIRECTORY_PREFIX):
        return {"name": timm_nets.resolve_model_name(name)[0]}
    directory = resolve_weights_path(name.removeprefix(DIRECTORY_PREFIX))
    require(
        weights is None or resolve_weights_path(weights) == directory,
        f"model.name {name} and model.weights {weights} both select weights; add --model.weights null",
    )
    directory_config = read_directory_config(Path(directory))
    canonical_name, registry_config = timm_nets.resolve_model_name(directory_config.architecture)
    model_arguments = {
        key: value
        for key, value in directory_config.model_arguments.items()
        if key not in IGNORED_MODEL_ARGUMENTS
    }
    if registry_config.fixed_input_size:  # data.image_size sets it
        model_arguments.pop("img_size", None)
    return {
        "name": canonical_name,
        "weights": directory if pretrained else weights,
        "timm_args": model_arguments | (timm_args or {}) or None,
    }


def get_pretrained_config(name: str, weights: str | None) -> PretrainedCfg:
    """Return the config of the model directory in `name` or `weights`, or else timm's config for `name`."""
    if name.startswith(DIRECTORY_PREFIX):
        return read_directory_config(Path(name.removeprefix(DIRECTORY_PREFIX)).expanduser()).pretrained_config
    if weights and (path := Path(weights).expanduser()).is_dir():
        return read_directory_config(path).pretrained_config
    return timm_nets.resolve_model_name(name)[1]


def load_weights(net: Any, path: Path, classes: Sequence[str], image_size: Size) -> None:
    """Load a weights file or a model directory strictly, whereas timm silently skips mismatched keys.

    The output layer is loaded only for those `classes` that are among a directory's `label_names`.
    """
    require(path.exists(), f"model.weights {path} does not exist")
    require(
        path.suffix != ".ckpt",
        f"to start from a checkpoint, use --init_from {path} instead of model.weights",
    )
    source_size = _read_image_size(net, path)
    is_square = isinstance(source_size, int)
    require(
        is_square or source_size == image_size or not net.pretrained_cfg["fixed_input_size"],
        f"timm resizes only square position embeddings, and {path} is for {format_size(source_size)} px; "
        "keep that data.image_size, or use --init_from with the run that it was exported from",
    )
    source_classes = _read_label_names(path) if path.is_dir() else []
    try:
        if path.is_dir():
            state_dict = load_state_dict_from_path(path, weights_only=True)
        else:
            state_dict = timm.models.load_state_dict(str(path), weights_only=True)
        # This function renames the original authors' keys and resizes position embeddings, which it takes
        # to be square.
        filter_state_dict = getattr(sys.modules[type(net).__module__], "checkpoint_filter_fn", None)
        if filter_state_dict and (is_square or source_size != image_size):
            state_dict = filter_state_dict(state_dict, net)
    except Exception as error:  # the formats' readers share no other exception class
        raise InputError(f"{path} contains no .safetensors or .pth weights for this network") from error
    state_dict = resize_position_embeddings(state_dict, net, source_size, image_size)
    output_prefixes = tuple(f"{name}." for name in timm_nets.find_output_layers(net))
    axes = {name: 0 for name in (*net.state_dict(), *state_dict) if name.startswith(output_prefixes)}
    has_labeled_head = all(len(state_dict.get(name, ())) == len(source_classes) for name in axes)
    transfer_weights(state_dict, net, axes, source_classes if has_labeled_head else [], classes)


def _read_image_size(net: Any, path: Path) -> Size:
    """Return the image size of a model directory or, for a file, that of timm's weights for `net`."""
    if path.is_dir():
        return normalize_size(read_directory_config(path).pretrained_config.input_size[1:])
    return normalize_size(net.pretrained_cfg["input_size"][1:])


def _read_label_names(directory: Path) -> list[str]:
    label_names = read_directory_config(directory).pretrained_config.label_names
    return list(label_names) if isinstance(label_names, list | tuple) else []
