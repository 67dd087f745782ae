"""Finds the modules that settings would import. Parsing imports them, so this runs before the parser."""

import re
from collections.abc import Iterator
from functools import cache
from os.path import isfile
from typing import Any

from lit_vision.checkpoint.allowlist import get_module_name, is_allowlisted
from lit_vision.data.datamodule import ImageData
from lit_vision.modules.classifier import Classifier
from lit_vision.support.plugins import find_subclasses
from lit_vision.support.settings import get_annotated_parameters, get_init_parameters

CLASS_KEYS = {"class_path", "model", "optimizer", "lr_scheduler", "callbacks", "logger", "train_transforms"}
# Under these keys the parser reads any string as a class, or as the path of another config file.
OBJECT_KEYS = CLASS_KEYS | {"config", "data", "trainer", "augment", "mix", "plugins"}
# The parser never interprets the strings under these keys.
STRING_KEYS = {"init_from", "candidates", "monitor", "save_dir", "default_root_dir", "exclude", "label_files"}


def find_named_modules(text: str) -> list[str]:
    """Return the modules that the user's own flags and config files name, and thereby trust."""
    keys = "|".join(CLASS_KEYS | _get_import_path_keys())
    return re.findall(rf"""\b(?:{keys})\+?["']?[:= ]\s*["']?([\w.]+)\.\w+""", text)


def find_custom_modules(settings: dict[str, Any]) -> list[str]:
    """Return the modules outside the allowlist from which `settings` could import code."""
    paths = [
        path
        for key, path in _find_interpreted_strings(settings)
        if not is_allowlisted(path, key == "class_path")
    ]
    return sorted(set(map(get_module_name, paths)))


def select_evaluation_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that `validate`, `test` and `export` parse. The others need no --trust there."""
    return {"model": settings["model"], "data": settings["data"] | {"train_transforms": None}}


def select_inference_settings(settings: dict[str, Any], model_class: type) -> dict[str, Any]:
    """Return the settings whose code `predict` and `explain` import: those that define the network."""
    training_names = get_annotated_parameters(model_class, "training_only")
    arguments = {
        name: value for name, value in settings["model"]["init_args"].items() if name not in training_names
    }
    return {"model": settings["model"] | {"init_args": arguments}}


def format_trust_flags(settings: dict[str, Any]) -> list[str]:
    """Return the --trust flags that a command needs in order to load `settings` from a checkpoint."""
    return [argument for module in find_custom_modules(settings) for argument in ("--trust", module)]


def _find_interpreted_strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield (key, string) for each string that the parser might import or parse further."""
    if isinstance(value, dict):
        # The arguments of custom code are covered by trusting that code.
        skipped_keys = {
            f"{name}_args"
            for name, path in value.items()
            if name in _get_import_path_keys() and isinstance(path, str) and "." in path
            if not is_allowlisted(path)
        }
        for child_key, child in value.items():
            if not str(child_key).isidentifier():
                yield key, f"{child_key}: ..."
            if not (isinstance(child, dict) and child_key in skipped_keys):
                yield from _find_interpreted_strings(child, child_key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_interpreted_strings(item, key)
    elif isinstance(value, str) and key not in _get_string_keys():
        is_plain_word = re.fullmatch(r"[\w,-]*|[\d:]+", value) and not isfile(value)  # noqa: PTH113
        if key in OBJECT_KEYS or not is_plain_word:
            yield key, value


def _get_configurable_classes() -> list[type]:
    return [ImageData, *find_subclasses(Classifier)]


@cache
def _get_import_path_keys() -> set[str]:
    return {
        name for cls in _get_configurable_classes() for name in get_annotated_parameters(cls, "import_path")
    }


@cache
def _get_string_keys() -> set[str]:
    string_keys = {
        name
        for cls in _get_configurable_classes()
        for name, parameter in get_init_parameters(cls).items()
        if getattr(parameter.annotation, "__origin__", parameter.annotation) in (str, str | None)
    }
    return (string_keys - _get_import_path_keys()) | STRING_KEYS
