import shlex
import sys
from pathlib import Path

import pytest

from tests.samples import COLORS, TINY_RUN_ARGS, write_classes

CUSTOM_MODULES = {
    "my_norm": "from torch.nn import LayerNorm as Norm",
    "my_loss": "from torch.nn.functional import cross_entropy as compute_loss",
    "my_callback": "from lightning import Callback\n\nclass Hook(Callback): ...",
}


def parse_next_commands(output):
    """Return the arguments of each lit_vision command that follows "Next:", by command name."""
    commands = [shlex.split(line) for line in output.partition("Next:\n")[2].splitlines()]
    return {arguments[3]: arguments[3:] for arguments in commands if arguments[2] == "lit_vision"}


def get_trusted_modules(arguments):
    return [arguments[index + 1] for index, argument in enumerate(arguments) if argument == "--trust"]


@pytest.fixture
def custom_modules(tmp_path, monkeypatch):
    for name, source in CUSTOM_MODULES.items():
        Path(f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in CUSTOM_MODULES:
        sys.modules.pop(name, None)


def test_next_commands_use_a_placeholder_input_for_data_without_image_files(cli, finished_run):
    commands = parse_next_commands(cli("fit", "--ckpt_path", finished_run).out)
    assert list(commands) == ["test", "predict", "explain", "export"]
    assert "path/to/images" in commands["predict"]


@pytest.mark.slow
def test_next_commands_run_and_trust_only_the_modules_that_they_import(cli, custom_modules):
    write_classes(Path("photos"), count=10, size=(8, 8))
    rows = [f"{name}/{index}.png,{name}" for name in COLORS for index in range(10)]
    Path("photos/review.csv").write_text("\n".join(["path,label", *rows]))
    flags = [
        *("--data.source", "photos", "--data.label_files", "review.csv"),  # a file name, not module.name
        *("--model.norm", "my_norm.Norm", "--model.loss", "my_loss.compute_loss"),
        "--trainer.callbacks+=my_callback.Hook",
    ]
    commands = parse_next_commands(cli("fit", *TINY_RUN_ARGS, *flags, "--run_dir", "run").out)
    assert {name: get_trusted_modules(arguments) for name, arguments in commands.items()} == {
        "test": ["my_loss", "my_norm"],
        "predict": ["my_norm"],
        "explain": ["my_norm"],
        "export": ["my_loss", "my_norm"],
    }
    outputs = {name: cli(*arguments).out for name, arguments in commands.items()}
    assert "evaluated on 3 images" in outputs["export"]
    assert len(Path("run/predictions.csv").read_text().splitlines()) == 2
