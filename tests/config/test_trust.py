import sys
from pathlib import Path

import pytest
import torch

import lit_vision
from lit_vision.support.errors import InputError
from tests.samples import read_checkpoint

PLUGIN = """
from pathlib import Path
from lightning import Callback
from lit_vision import ViTClassifier

Path("imported").touch()

class Model(ViTClassifier): ...
class Hook(Callback): ...
"""


@pytest.fixture(autouse=True)
def write_plugin(tmp_path, monkeypatch):
    """Write a user module that creates the file `imported` when it is imported."""
    Path("my_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_plugin", None)


def write_modified_checkpoint(run_directory, section, key, value):
    checkpoint = read_checkpoint(run_directory)
    config = checkpoint["lit_vision"]["config"]
    (config[section] if section else config)[key] = value
    torch.save(checkpoint, "modified.ckpt")
    return "modified.ckpt"


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("model", "class_path", "my_plugin.Model"),
        ("trainer", "callbacks", [{"class_path": "my_plugin.Hook"}]),
        ("trainer", "callbacks", "my_plugin.Hook"),
        ("trainer", "strategy", '{"class_path": "my_plugin\\x2eHook"}'),
        (
            "trainer",
            "callbacks",
            [{"class_path": "LambdaCallback", "init_args": {"setup": "my_plugin.Hook"}}],
        ),
        (None, "trainer.callbacks+", "my_plugin.Hook"),
        (None, "config", "nested_config"),
        ("trainer", "strategy", "nested_config"),
        (None, "trainer", "nested_config"),
    ],
)
def test_checkpoint_config_does_not_import_untrusted_modules(cli, finished_run, section, key, value):
    Path("nested_config").write_text("callbacks: my_plugin.Hook")
    path = write_modified_checkpoint(finished_run, section, key, value)
    assert "--trust" in cli("fit", "--ckpt_path", path, status=2).err
    assert not Path("imported").exists()


def test_trust_flag_or_user_config_allows_the_import(cli, finished_run, tiny_run_args):
    path = write_modified_checkpoint(finished_run, "model", "class_path", "my_plugin.Model")
    assert "add --trust my_plugin" in cli("test", "--ckpt_path", path, status=2).err
    cli("test", "--ckpt_path", path, "--trust", "my", status=2)
    result = cli("fit", *tiny_run_args, "--config", "debug", "--init_from", path, status=2)
    assert "--trust my_plugin" in result.err
    assert not Path("imported").exists()
    Path("user.yaml").write_text("model:\n  class_path: my_plugin.Model\n")
    for flags in (["--trust", "my_plugin"], ["--config", "user.yaml"]):
        assert "accuracy 100.00%" in cli("test", "--ckpt_path", path, *flags).out


@pytest.mark.parametrize(
    ("settings", "trust"),
    [
        ({"net": "my_plugin.Hook"}, []),
        ({"net": "my_plugin"}, []),
        ({"net": "lit_vision.modules.classifier.partial"}, []),
        ({"net": "lit_vision.NetClassifier", "net_args": {"net": "my_plugin.Hook"}}, []),
        ({"net": "tests.processes.os.mkdir", "net_args": {"path": "imported"}}, ["tests.processes"]),
    ],
)
def test_checkpoint_import_paths_do_not_call_untrusted_code(finished_run, settings, trust):
    model = {"class_path": "lit_vision.NetClassifier", "init_args": settings}
    with pytest.raises(InputError, match="--trust|dotted name|cannot import"):
        lit_vision.load(write_modified_checkpoint(finished_run, None, "model", model), trust=trust)
    assert not Path("imported").exists()


class TouchOnUnpickle:
    def __reduce__(self):
        return Path("imported").touch, ()


def test_pickled_code_is_not_executed(cli, finished_run):
    cli(
        "test",
        "--ckpt_path",
        write_modified_checkpoint(finished_run, None, "samples", TouchOnUnpickle()),
        status=2,
    )
    assert not Path("imported").exists()
