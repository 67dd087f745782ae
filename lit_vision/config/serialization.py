"""Converts parsed settings to plain values that parse back to the same settings."""

import json
import warnings
from enum import Enum
from numbers import Number
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import register_type

PLACEHOLDER_PREFIX = "Unable to serialize instance"  # jsonargparse writes this instead of raising

# The defaults of some callbacks, such as Timer's interval, are enums that --print_config must write.
yaml.SafeDumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))
# With these, --print_config writes the device of StochasticWeightAveraging, and flags can set torchvision's
# `numbers.Number` arguments.
register_type(torch.device, serializer=str, deserializer_exceptions=RuntimeError)
register_type(
    Number,
    serializer=lambda value: value,
    deserializer=json.loads,
    type_check=lambda value, cls: isinstance(value, cls),
)


def dump_plain_values(parser: ArgumentParser, namespace: Namespace) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # about the placeholders
        text = parser.dump(namespace, format="json", skip_none=False, skip_validation=True)
    return _replace_placeholders(json.loads(text), namespace)


def _replace_placeholders(dumped: Any, parsed: Any) -> Any:
    """Restore the plain values that jsonargparse could not write, and omit the objects.

    A plain value gets a placeholder if its annotation is abstract, such as `numbers.Real`. An object can
    only be a constructor's default, which applies again if the key is absent.
    """
    if _is_placeholder(dumped):
        return parsed if isinstance(parsed, int | float | str) else dumped
    if isinstance(dumped, list) and isinstance(parsed, list | tuple):
        return list(map(_replace_placeholders, dumped, parsed, strict=False))
    if isinstance(dumped, dict) and isinstance(parsed, dict | Namespace):
        values = {name: _replace_placeholders(value, parsed.get(name)) for name, value in dumped.items()}
        return {name: value for name, value in values.items() if not _is_placeholder(value)}
    return dumped


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(PLACEHOLDER_PREFIX)
