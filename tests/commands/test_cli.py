import io
import subprocess
import sys

import pytest

from lit_vision.commands.main import COMMANDS, main
from tests.samples import PROJECT_ROOT

RECIPE_COMMANDS = ("fit", "validate", "test", "prepare")


def test_top_level_help_does_not_import_torch():
    code = "import sys, lit_vision.commands.main as cli; cli.main(['--help']); print('torch' in sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", code], cwd=PROJECT_ROOT, capture_output=True, text=True
    ).stdout
    assert all(command in output for command in COMMANDS)
    assert output.endswith("False\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_describes_the_options(cli, command):
    help_text = " ".join(cli(command, "--help").out.split())
    assert ("total over all devices" if command in RECIPE_COMMANDS else "--output PATH The") in help_text


def test_fit_help_lists_the_settings_of_every_model(cli):
    help_text = cli("fit", "--help").out
    assert all(f"--model.{name} " in help_text for name in ("lr", "patch_size", "name", "net_args"))


def test_unknown_command_gets_a_suggestion(cli):
    assert "did you mean test" in cli("tset", status=2).err


def test_characters_outside_the_stdout_encoding_are_escaped(tiny_run_args, monkeypatch):
    stdout_buffer = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(stdout_buffer, "ascii"))
    assert main(["fit", *tiny_run_args, "--run_dir", "Zoë"]) == 0
    assert rb"Zo\xeb" in stdout_buffer.getvalue()
