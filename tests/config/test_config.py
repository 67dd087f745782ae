from pathlib import Path

import pytest
import torch

from lit_vision.config.loading import RECIPES, parse_config
from lit_vision.support.settings import flatten_settings


def parse_settings(*argv):
    return flatten_settings(parse_config("fit", [str(argument) for argument in argv]).settings)


def test_recipe_is_resolved_by_name_and_later_settings_take_precedence():
    settings = parse_settings("--config", "vit_cifar", "--config=debug", "--model.lr", "3e-4")
    assert (settings["model.lr"], settings["model.width"], settings["trainer.max_epochs"]) == (3e-4, 256, 1)


def test_bom_and_crlf_do_not_affect_parsing():
    text = (RECIPES / "vit_cifar_tutorial.yaml").read_text()
    assert "lr: 5e-4" in text
    for name, content in [("commented", text), ("uncommented", text[text.index("\ncpu_bf16:") + 1 :])]:
        Path(name).write_text(content, encoding="utf-8-sig", newline="\r\n")
        assert parse_settings("--config", name) == parse_settings("--config", "vit_cifar_tutorial")
    assert parse_settings("--config", "uncommented")["model.lr"] == 5e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.image_size", 30, "--model.patch_size", 4], "not a multiple of patch_size 4; use 28 or 32"),
        (["--model.heads", 3], "width 16 is not a multiple of heads 3; use 15 or 18"),
        (["--model.widht", 3], "did you mean model.width"),
        (["--data.batchsize", 3], "did you mean data.batch_size"),
        (["--data.source", "nowhere"], "nowhere does not exist"),
        (["--data.batch_size", 0], "batch_size must be at least 1"),
        (["--data.batch_size", "many"], "data.batch_size"),
        (["--data.image_size", "48x96"], "--data.image_size '[128, 384]'"),
        (["--config", "linear_probe"], "put --config finetune first"),
        (["--data.mean", "[125, 123, 114]"], "scale of 0 to 1"),
        (["--data.augment.erase", 25], "erase must be between 0 and 1"),
        (["--model.warmup", 5], "warmup must be between 0 and 1"),
        (["--model.lr", "nan"], "lr"),
        (["--config", "vit_cfar"], "did you mean vit_cifar"),
        (["--monitor", "test/acc"], "val/acc"),
        (["--monitor", "val/top5_acc"], "top-5 needs six classes"),
        (["--trainer.max_epochs", -1], "set --trainer.max_epochs"),
        (["--trainer.accelerator", "cuda"], "cuda"),
        (["--trainer.limit_val_batches", 0], "limit_val_batches"),
        (["--trainer.limit_train_batches", 0.01], "limit_train_batches"),
        (["--trainer.val_check_interval", 999], "val_check_interval"),
        (["--seed_everything", -1], "seed_everything"),
    ],
)
def test_invalid_setting_exits_2_and_creates_no_run_directory(cli, tiny_run_args, flags, message):
    error = cli("fit", *tiny_run_args, *flags, status=2).err
    assert message.lower() in error.lower()
    assert len(error.splitlines()) < 16
    assert not list(Path().glob("runs/*/*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"data:\n  sorce: shapes\n", "did you mean data.source"),
        (b"data:\n\tsource: shapes\n", "line 2"),
        (b"data:\n  augment:\n    flip:\n", "flip has no value in malformed.yaml"),
        (b"model:\n  init_args:\n    lr: null\n", "model.lr cannot be null"),
        (b"# nothing\n", "holds no settings"),
        (b"- a list\n", "unexpected config"),
        ("data: {}".encode("utf-16"), "utf-8"),
    ],
)
def test_malformed_config_file_exits_2(cli, content, message):
    Path("malformed.yaml").write_bytes(content)
    assert message in cli("fit", "--config", "malformed.yaml", status=2).err.lower()


def test_invalid_checkpoint_file_exits_2(cli, finished_run):
    Path("text.ckpt").write_text("hello")
    Path("empty.ckpt").touch()
    Path("truncated.ckpt").write_bytes((finished_run / "checkpoints/best.ckpt").read_bytes()[:-500])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    for path in Path().glob("*.ckpt"):
        assert f"{path} is not a lit_vision checkpoint" in cli("test", "--ckpt_path", path, status=2).err


def test_image_size_hint_does_not_replace_an_unrecognized_argument_error(cli, finished_run):
    arguments = ["predict", "--ckpt_path", finished_run, "--input", "photos", "--data.image_size", 64]
    assert "nrecognized arguments" in cli(*arguments, status=2).err
