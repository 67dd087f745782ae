"""Parses the arguments of a command that is a typed function. Its docstring is the help."""

import json
import re
from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

from lit_vision.config.parser import TRUST_HELP, CommandParser, parse_arguments
from lit_vision.data.datamodule import ImageData
from lit_vision.support.settings import get_init_parameters

# The arguments of ImageData that determine the samples, labels and splits.
DATA_OPTION_PATTERN = (
    r"reader.*|label_.*|.*_column|layout|multi_label|exclude|group_by|.*(?<!crop)_fraction|split_seed"
)


def build_options_parser(function: Callable[..., None]) -> CommandParser:
    """Return a parser with one option for each parameter of `function`.

    Four parameter names are special: `runs` is positional, `trust` may be repeated, `data_options` receives
    the arguments that select samples and splits, and `fit_flags` receives all unrecognized arguments.
    """
    parameters = signature(function).parameters
    parser = CommandParser(prog=f"lit-vision {function.__name__}", usage="%(prog)s [options]")
    if "runs" in parameters:
        parser.usage = "%(prog)s RUN [RUN ...] [options]"
        parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run directory.")
    special_names = {"runs", "trust", "fit_flags", "data_options"}
    parser.add_function_arguments(function, skip=set(special_names), as_positional=False)
    if "trust" in parameters:
        parser.add_argument("--trust", action="append", default=[], metavar="MODULE", help=TRUST_HELP)
    if "data_options" in parameters:
        skipped_names = get_init_parameters(ImageData).keys() - _get_data_parameters().keys()
        parser.add_class_arguments(ImageData, skip=skipped_names, instantiate=False)
    return parser


def _get_data_parameters() -> dict[str, Parameter]:
    parameters = get_init_parameters(ImageData)
    return {name: item for name, item in parameters.items() if re.fullmatch(DATA_OPTION_PATTERN, name)}


def parse_options(function: Callable[..., None], argv: list[str]) -> dict[str, Any]:
    """Return the keyword arguments for `function`."""
    parser = build_options_parser(function)
    parameters = signature(function).parameters
    data_parameters = _get_data_parameters() if "data_options" in parameters else {}
    known_parameters = {**parameters, **data_parameters}
    for name, parameter in parameters.items():
        if parameter.annotation == Path | list[Path]:
            argv = _merge_flag_values(argv, f"--{name}")
    arguments, fit_flags = _split_arguments(argv, known_parameters)
    suggestions = {name: f"--{name}" for name in known_parameters}
    options = parse_arguments(parser, arguments, lambda: suggestions).as_dict()
    options = {
        name: value.expanduser() if isinstance(value, Path) else value for name, value in options.items()
    }
    if "data_options" in parameters:
        options["data_options"] = {name: options.pop(name) for name in data_parameters}
    if "fit_flags" in parameters:
        options["fit_flags"] = fit_flags
    return options


def _merge_flag_values(argv: list[str], flag: str) -> list[str]:
    """Rewrite `--flag A B` and `--flag A --flag B`, of which the parser would keep only B, as one list."""
    values = []
    other_arguments = []
    is_after_flag = False
    for argument in argv:
        if argument.startswith("-"):
            name, _, value = argument.partition("=")
            is_after_flag = name == flag
        else:
            value = argument
        if not is_after_flag:
            other_arguments.append(argument)
        elif value:
            values.append(value)
    return [f"{flag}={json.dumps(values, ensure_ascii=False)}", *other_arguments] if len(values) > 1 else argv


def _split_arguments(argv: list[str], parameters: Mapping[str, Parameter]) -> tuple[list[str], list[str]]:
    """Return the command's own arguments, normalized, and those that it passes on to `fit`."""
    flags = {f"--{name}": parameter for name, parameter in parameters.items()}
    arguments = []
    fit_flags = []
    for previous, argument, following in zip(["", *argv], argv, [*argv[1:], "--"], strict=False):
        is_flag = argument.partition("=")[0] in (*flags, "-h", "--help")
        is_value = previous in flags and not argument.startswith("--")
        if "fit_flags" in parameters and not (is_flag or is_value):
            fit_flags.append(argument)
        elif argument in flags and flags[argument].annotation is bool and following.startswith("--"):
            arguments.append(f"{argument}=true")
        else:
            arguments.append(re.sub(r"^--data\.", "--", argument))  # error messages spell them with "data."
    return arguments, fit_flags
