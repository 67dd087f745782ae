"""`VisionCLI` as a LightningCLI: from Python, with a plain LightningModule, and with other loggers."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, Logger
from torch import nn

from lit_vision import ImageData, VisionCLI, ViTClassifier
from lit_vision.nets.vit import ViT
from lit_vision.support.errors import InputError
from lit_vision.support.settings import get_defaults
from tests.processes import FAULT_INJECTOR_ARGS, PROCESS_ENVIRONMENT, run_process
from tests.samples import (
    COLORS,
    have_same_weights,
    read_checkpoint,
    read_docs_example,
    read_metrics,
    read_summary,
)

MODULE = "tests.commands.test_vision_cli"


class Autoencoder(LightningModule):
    def __init__(self, hidden=8, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(192, hidden), nn.Dropout(0.1), nn.Linear(hidden, 192))

    def compute_loss(self, batch):
        images = batch[0].flatten(1)
        return F.mse_loss(self.layers(images), images)

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(batch), sync_dist=True)
        self.log("val_rank", float(self.global_rank))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.compute_loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class TrainingOnly(LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.head = nn.Linear(192, len(classes))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(batch[0].flatten(1)), batch[1])


class RecordingLogger(Logger):
    """Has the interface of WandbLogger."""

    name = "recording"
    version = 0

    def __init__(self, api_key: str = ""):
        super().__init__()
        self.hyperparameters = {}
        self.metric_names = set()
        self.image_tags = set()

    def log_hyperparams(self, params):
        self.hyperparameters |= params

    def log_metrics(self, metrics, step=None):
        self.metric_names |= metrics.keys()

    def log_image(self, key, images, step=None):
        assert images[0].shape[2] == 3
        self.image_tags.add(key)


@pytest.fixture
def autoencoder_args(tiny_data):
    data_flags = ["--data.source", tiny_data, "--data.batch_size", 12, "--data.augment.flip", True]
    return ["fit", "--model", f"{MODULE}.Autoencoder", *data_flags, "--trainer.max_epochs", 3]


def test_subclass_can_use_lightning_cli_hooks(tiny_run_args):
    events = []

    class CustomCLI(VisionCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--note", default="none")

        def before_fit(self):
            events.append(self.config.fit.note)

        def after_fit(self):
            events.append(self.trainer.global_step)

    assert issubclass(VisionCLI, LightningCLI)
    arguments = ["fit", *tiny_run_args, "--note", "first", "--run_dir", "run"]
    vision_cli = CustomCLI(args=arguments, trainer_defaults={"limit_train_batches": 2})
    assert events == ["first", 4]
    assert (type(vision_cli.model), type(vision_cli.datamodule)) == (ViTClassifier, ImageData)
    assert "note: first" in Path("run/config.yaml").read_text()


def test_run_false_only_instantiates(tiny_data):
    arguments = ["--data.source", str(tiny_data), "--model.hidden", "3", "--trainer.max_steps", "2"]
    vision_cli = VisionCLI(Autoencoder, args=arguments, run=False)
    assert not Path("runs").exists()
    vision_cli.trainer.fit(vision_cli.model, vision_cli.datamodule)
    assert (vision_cli.model.hparams.hidden, vision_cli.trainer.global_step) == (3, 2)


def test_plain_module_gets_a_monitor_checkpoints_and_exact_resume(cli, autoencoder_args, run_until_sigterm):
    fit = [*autoencoder_args, *FAULT_INJECTOR_ARGS, "--monitor", "val_loss"]
    cli(*fit, "--run_dir", "uninterrupted")
    run_until_sigterm(*fit, "--run_dir", "resumed", step=6)
    cli("fit", "--ckpt_path", "resumed", "--trust", "tests")
    assert have_same_weights("uninterrupted", "resumed")

    rows = read_metrics("resumed")
    summary = read_summary("resumed")
    assert [row["step"] for row in rows] == [5, 10, 15]
    best_row = min(rows, key=lambda row: row["val_loss"])
    assert summary["best_step"] == best_row["step"]
    assert summary["val"]["loss"] == pytest.approx(best_row["val_loss"])
    assert not Path("resumed/report.html").exists()

    assert (
        f"loss {summary['test']['loss']:.4f}" in cli("test", "--ckpt_path", "resumed", "--trust", "tests").out
    )
    restored = Autoencoder.load_from_checkpoint("resumed/checkpoints/best.ckpt")
    torch.testing.assert_close(restored.state_dict(), read_checkpoint("resumed", "best")["state_dict"])
    assert "only classifiers" in cli("report", "resumed", status=2).err
    assert (
        "not a lit_vision classifier"
        in cli("export", "--ckpt_path", "resumed", "--output", "a.onnx", status=2).err
    )


def test_plain_module_follows_monitor_mode(cli, autoencoder_args):
    cli(*autoencoder_args, "--monitor", "val_loss", "--monitor_mode", "max", "--run_dir", "run")
    assert read_summary("run")["best_step"] == 5
    error = cli(*autoencoder_args, "--monitor", "val/psnr", "--monitor_mode", "max", status=2).err
    assert "it logs loss" in error


def test_plain_module_without_a_monitor_keeps_the_last_weights(cli, tiny_data):
    fit = ["fit", "--model", f"{MODULE}.TrainingOnly", "--data.source", tiny_data, "--trainer.max_epochs", 2]
    assert "--optimizer AdamW" in cli(*fit, status=2).err
    assert "validation_step" in cli(*fit, "--optimizer", "AdamW", "--monitor", "val/loss", status=2).err
    assert "the last weights are kept" in cli(*fit, "--optimizer", "AdamW", "--run_dir", "run").out
    best_weights = read_checkpoint("run", "best")["state_dict"]
    torch.testing.assert_close(best_weights, read_checkpoint("run")["state_dict"])
    assert len(best_weights["head.bias"]) == len(COLORS)


@pytest.mark.slow
def test_plain_module_resumes_exactly_on_two_ranks(autoencoder_args):
    fit = [*autoencoder_args, *FAULT_INJECTOR_ARGS, "--monitor", "val_loss", "--trainer.devices", 2]
    run_process(*fit, "--run_dir", "uninterrupted")
    run_process(*fit, "--run_dir", "resumed", step=6, signals=["SIGTERM"], status=143)
    run_process(*fit, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")
    assert read_summary("resumed")["val"]["rank"] == 0.5


SCRIPT = """
import os
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch
from lightning import Trainer

from lit_vision import ImageData, VisionCLI, ViTClassifier

{statements}
"""


def run_script(statements):
    Path("script.py").write_text(SCRIPT.format(statements=statements))
    subprocess.run(
        [sys.executable, "script.py"], env=os.environ | PROCESS_ENVIRONMENT, check=True, timeout=240
    )


@pytest.mark.slow
def test_ranks_of_a_script_with_explicit_args_share_the_run_directory(tiny_run_args):
    run_script(f"VisionCLI(args={['fit', *tiny_run_args, '--trainer.devices', '2']})")
    (run_directory,) = Path("runs/run").iterdir()
    assert read_summary(run_directory)["test"]["count"] == 21


@pytest.mark.slow
def test_unseeded_ranks_of_a_plain_trainer_share_the_sampler_seed(tiny_data):
    run_script(
        "torch.manual_seed(os.getpid())\n"
        f"data = ImageData({str(tiny_data)!r})\n"
        "trainer = Trainer(max_steps=1, accelerator='cpu', devices=2, logger=False)\n"
        "trainer.fit(ViTClassifier.for_data(data, patch_size=2, width=8, depth=1, heads=1), data)\n"
        "Path(f'seed{trainer.global_rank}').write_text(str(trainer.train_dataloader.sampler.seed))\n"
        "trainer.strategy.barrier()"
    )
    assert Path("seed0").read_text() == Path("seed1").read_text()


def test_documented_autoencoder_and_transforms_train(cli, tiny_data, monkeypatch):
    Path("my_autoencoder.py").write_text(read_docs_example("extending.md", "# my_autoencoder.py"))
    Path("augmentation.yaml").write_text(read_docs_example("extending.md", "# my_augmentation.yaml", "yaml"))
    monkeypatch.syspath_prepend(Path.cwd())
    arguments = shlex.split(read_docs_example("extending.md", "my_autoencoder.Autoencoder", "sh"))[3:]
    cli(*arguments, "--config", "augmentation.yaml", "--data.source", tiny_data, "--run_dir", "run")
    first_row, second_row = read_metrics("run")
    assert second_row["val/loss"] < first_row["val/loss"]


def test_other_loggers_get_settings_metrics_and_images(tiny_run_args):
    logger_flags = ["--trainer.logger", f"{MODULE}.RecordingLogger", "--trainer.logger.api_key", "secret"]
    logger = VisionCLI(args=["fit", *tiny_run_args, *logger_flags, "--run_dir", "run"]).trainer.loggers[-1]
    assert (logger.hyperparameters["model.width"], logger.hyperparameters["data.batch_size"]) == (16, 12)
    assert "secret" not in str(logger.hyperparameters)
    assert {"train/loss", "val/acc", "test/acc"} <= logger.metric_names
    assert {"train/augmented", "val/heat_maps", "verdict/test_confusion"} <= logger.image_tags


def test_plain_trainer_logs_the_model_settings(tiny_data):
    data = ImageData(tiny_data)
    model = ViTClassifier.for_data(data, patch_size=2, width=16, depth=1, heads=2)
    logger = CSVLogger("logs")
    Trainer(max_steps=1, logger=logger, enable_checkpointing=False).fit(model, data)
    assert "width: 16" in Path(logger.log_dir, "hparams.yaml").read_text()


def test_help_shows_plain_types_choices_and_defaults(cli):
    output = cli("fit", "--help").out
    assert len(output.splitlines()) < 300
    for text in (output, cli("fit", "--model.help", "ViTClassifier").out):
        assert "Annotated" not in text
        assert "<class" not in text
        assert "schedule cosine|linear|constant" in text
        assert "width INT The embedding dimension. (default: 256)" in " ".join(text.split())


def test_vit_and_its_classifier_have_the_same_defaults():
    assert get_defaults(ViT).items() <= get_defaults(ViTClassifier).items()


@pytest.mark.parametrize("command", ["fit", "test"])
def test_print_config_prints_a_reusable_config_and_runs_nothing(cli, command):
    flags = ["--config", "demo", "--optimizer", "SGD", "--trainer.callbacks+=Timer"]
    flags += ["--trainer.callbacks+=StochasticWeightAveraging", "--trainer.callbacks.swa_lrs", 0.1]
    flags += ["--data.train_transforms+=torchvision.transforms.v2.RandomRotation"]
    printed = cli(command, *flags, "--data.train_transforms.degrees", 10, "--print_config").out
    assert yaml.safe_load(printed)["data"]["train_transforms"][0]["init_args"]["degrees"] == 10
    assert "Unable to serialize" not in printed
    assert not Path("runs").exists()
    Path("printed.yaml").write_text(printed)
    assert cli(command, "--config", "printed.yaml", "--print_config").out == printed


def test_default_seed_and_best_checkpoint_idioms_work(tiny_run_args):
    vision_cli = VisionCLI(args=["fit", *tiny_run_args, "--run_dir", "run"], seed_everything_default=7)
    assert "seed_everything: 7" in Path("run/config.yaml").read_text()
    callback = vision_cli.trainer.checkpoint_callback
    summary = read_summary("run")
    assert (callback.best_model_path, callback.best_model_score) == (
        "run/checkpoints/best.ckpt",
        summary["val"]["acc"],
    )
    (metrics,) = vision_cli.trainer.test(ckpt_path="best", datamodule=vision_cli.datamodule, verbose=False)
    assert metrics["test/loss"] == pytest.approx(summary["test"]["loss"])


def test_run_false_keeps_the_batch_size_and_rejects_what_it_would_ignore(tiny_run_args):
    vision_cli = VisionCLI(args=[*tiny_run_args, "--micro_batches", "2"], run=False)
    assert (vision_cli.datamodule.batch_size, vision_cli.trainer.accumulate_grad_batches) == (6, 2)
    with pytest.raises(InputError, match="--ema null"):
        VisionCLI(args=[*tiny_run_args, "--ema", "0.9"], run=False)


def test_resume_hint_names_the_users_script(tiny_run_args, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", *tiny_run_args, *FAULT_INJECTOR_ARGS])
    monkeypatch.setenv("FAULT_INJECTION", '{"step": 1, "signals": ["SIGTERM"]}')
    with pytest.raises(SystemExit, match="143"):
        VisionCLI()
    assert " main.py fit --ckpt_path " in capsys.readouterr().out
