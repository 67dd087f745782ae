"""The entry point: dispatches to a command, and returns its exit status."""

import os
import sys
from pkgutil import resolve_name

from lit_vision.commands.process import configure_process, exit_on_error
from lit_vision.support.errors import format_suggestion

COMMANDS = {
    "fit": "Train, then evaluate the best checkpoint on the test split.",
    "validate": "Evaluate a checkpoint on the validation split.",
    "test": "Evaluate a checkpoint on the test split.",
    "prepare": "Download and cache a recipe's data and weights.",
    "predict": "Classify an image or a directory of images, into a CSV file.",
    "explain": "Render saliency maps.",
    "export": "Export a model as ONNX, or as a directory that timm loads.",
    "audit": "Check a dataset for unreadable files, duplicates and leaks.",
    "sweep": "Train a grid of settings with several seeds, and rank them.",
    "crossval": "Cross-validate a recipe, and list suspect labels.",
    "report": "Write an HTML report of one run, or a comparison of several.",
}
USAGE = "\n".join(
    [
        "usage: lit-vision COMMAND [options]\n",
        *(f"  {name:<10}{description}" for name, description in COMMANDS.items()),
        "\nStart with `lit-vision fit --config demo`. `lit-vision COMMAND --help` lists the options.",
    ]
)


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return 0
    if command not in COMMANDS:
        print(
            f"error: no command {command!r}{format_suggestion(command, COMMANDS)}\n\n{USAGE}", file=sys.stderr
        )
        return 2
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # torch reads it on import
    try:
        with exit_on_error(), configure_process():
            _run_command(command, arguments)
    except SystemExit as error:
        if not isinstance(error.code, int):
            raise
        return error.code
    return 0


def _run_command(command: str, arguments: list[str]) -> None:
    """Import only the chosen command, and run it."""
    if command in ("fit", "validate", "test"):
        resolve_name("lit_vision.commands.cli:VisionCLI")(args=[command, *arguments])
        return
    function = resolve_name(f"lit_vision.commands.{command}:{command}")
    if command == "prepare":
        function(resolve_name("lit_vision.config.loading:parse_config")(command, arguments))
    else:
        function(**resolve_name("lit_vision.commands.options:parse_options")(function, arguments))
