"""Formats `--help` with plain types, choices and defaults."""

import json
import re
from argparse import SUPPRESS, Action
from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from jsonargparse import DefaultHelpFormatter

TYPE_NAMES = {bool: "true|false", int: "INT", float: "FLOAT", str: "TEXT", dict: "DICT", list: "LIST"}


class CompactHelpFormatter(DefaultHelpFormatter):
    """jsonargparse's formatter prints each annotation in full, and all of Lightning's docstrings."""

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, **{"max_help_position": 38, "width": 120} | options)

    def start_section(self, heading: str | None) -> None:
        # A group of subclasses is titled with the repr of its base class.
        base_class = re.match(r"\(?<class '[\w.]*?(\w+)'>", heading or "")
        super().start_section(f"The {base_class[1]}" if base_class else heading)

    def add_arguments(self, actions: Iterable[Action]) -> None:
        super().add_arguments([action for action in actions if not is_redundant(action)])

    def _format_action_invocation(self, action: Action) -> str:
        flags = ", ".join(flag for flag in action.option_strings if not re.search("[+:]", flag))
        if not flags or action.nargs == 0:
            return flags or str(action.metavar or action.dest)
        annotation = getattr(action, "_typehint", None)
        return f"{flags} {format_type(annotation) if annotation else action.metavar or 'TEXT'}"

    def _expand_help(self, action: Action) -> str:
        text = " ".join(re.split(r"\n\s*\n| Default:", action.help or "")[0].replace("``", "").split())
        text = text.replace("%%", "%").replace("_EMPTY_HELP_", "")
        if action.dest.startswith("trainer."):  # Lightning's descriptions run to several paragraphs
            text = re.split(r"(?<=[a-z)]{2}\.) (?=[A-Z])", text)[0]
        if action.default in (SUPPRESS, [], None) or action.nargs == 0 or getattr(action, "required", False):
            return text
        return f"{text} (default: {_format_value(action.default)})"


def format_type(annotation: Any) -> str:
    """Return a placeholder for a value of this type, such as "FLOAT" or "cosine|linear"."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return format_type(arguments[0])
    if origin is Literal:
        return "|".join(map(str, arguments))
    if origin in (Union, UnionType):
        names = dict.fromkeys(format_type(argument) for argument in arguments if argument is not NoneType)
        return "|".join(names) if len("|".join(names)) <= 40 else "VALUE"
    cls = origin or annotation
    if cls in (tuple, Sequence):
        return "LIST"
    if "Path" in getattr(cls, "__name__", ""):
        return "PATH"
    return TYPE_NAMES.get(cls, "CLASS")


def _format_value(value: Any) -> str:
    if class_path := getattr(value, "class_path", None):
        return class_path
    is_json = isinstance(value, bool) or value == ""
    return json.dumps(value) if is_json else str(value)


def is_redundant(action: Action) -> bool:
    """Return whether the action only loads a section from a file, or prints help for a Trainer option."""
    is_nested_help = action.dest.endswith(".help") and action.dest.count(".") > 1
    return is_nested_help or type(action).__name__ == "_ActionConfigLoad"
