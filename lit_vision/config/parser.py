"""The argument parser of every command: LightningCLI's, with compact help and suggestions for typos."""

import re
from argparse import ArgumentError
from collections.abc import Callable, Mapping
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lit_vision.config.help import CompactHelpFormatter
from lit_vision.support.errors import InputError

TRUST_HELP = "Allow a checkpoint to import this module. It may be repeated."


class CommandParser(LightningArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        defaults: dict[str, Any] = {"description": "", "exit_on_error": False, "allow_abbrev": False}
        options["formatter_class"] = CompactHelpFormatter
        super().__init__(*args, **defaults | options)
        self.extra_help: Callable[[], str] | None = None  # evaluated only for --help

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        return super().format_help(*args, **kwargs) + (self.extra_help() if self.extra_help else "")


def parse_arguments(
    parser: LightningArgumentParser,
    argv: list[str],
    get_suggestions: Callable[[], Mapping[str, str]],
    defaults: dict[str, Any] | None = None,
) -> Namespace:
    """Parse `argv` on top of `defaults`, and raise InputError for a mistake.

    Args:
        get_suggestions: Returns what to suggest for a misspelled setting, by the last part of its name.
    """
    try:
        namespace = parser.parse_object(deepcopy(defaults)) if defaults else None
        return parser.parse_args(argv, namespace=namespace)
    except ArgumentError as error:
        message = str(error).strip()
        if 'key "data.image_size"' in message:
            message = (
                "data.image_size must be an integer or [height, width], as in --data.image_size '[128, 384]'"
            )
        elif "Option 'probe' is not accepted" in message:
            message += "; it is a setting of TimmClassifier, so put --config finetune first"
        elif match := re.search(
            r"(?:(?:[Oo]ption|[Kk]ey) '|[Uu]nrecognized arguments: --)(?:\w+\.)*(\w+)", message
        ):
            suggestions = get_suggestions()
            if nearest := get_close_matches(match[1], suggestions, n=1):
                message += f"; did you mean {suggestions[nearest[0]]}?"
        raise InputError(f"{message}\n`{parser.prog} --help` lists the options") from error
