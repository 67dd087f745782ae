"""The examples of docs/extending.md, run verbatim."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lit_vision
from lit_vision import ImageData, ViTClassifier
from lit_vision.commands.main import main
from lit_vision.data.preprocess import Preprocess
from lit_vision.experiments import launcher
from lit_vision.training.provenance import get_code_versions
from tests import processes
from tests.samples import (
    COLORS,
    PROJECT_ROOT,
    generate_image,
    have_same_weights,
    read_checkpoint,
    read_metrics,
    read_summary,
)
from tests.trainers import build_quiet_trainer

EXAMPLES = ["my_net", "my_attention", "my_loss", "my_optimizer", "my_transform", "my_reader", "my_trainer"]
EXAMPLES += ["my_paper"]


@pytest.fixture(autouse=True)
def write_examples(tmp_path, monkeypatch):
    page = (PROJECT_ROOT / "docs/extending.md").read_text(encoding="utf-8")
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", page, re.S):
        Path(name).write_text(text)
    images = [np.asarray(generate_image(row % 3, row)) for row in range(66)]
    np.savez("my_data.npz", images=images, labels=COLORS * 22)
    generate_image(2, 999).save("photo.png")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def build_example_args(tiny_run_args, *names):
    config_args = [argument for name in names for argument in ("--config", f"{name}.yaml")]
    return [*tiny_run_args, "--data.image_size", 8, *config_args]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_converges_resumes_exactly_predicts_and_is_reported(cli, tiny_run_args, monkeypatch, name):
    fit_args = [
        "fit",
        *build_example_args(tiny_run_args, name),
        *processes.FAULT_INJECTOR_ARGS,
        "--trainer.max_epochs",
        4,
    ]
    cli(*fit_args, "--run_dir", "uninterrupted")
    with monkeypatch.context() as patch:
        patch.setenv("FAULT_INJECTION", '{"step": 6, "signals": ["SIGTERM"]}')
        output = cli(*fit_args, "--run_dir", "resumed", status=143).out
    resume_command = output.splitlines()[-1].partition("lit_vision ")[2]
    cli(*resume_command.split())
    assert have_same_weights("uninterrupted", "resumed")
    assert read_summary("resumed")["test"]["acc"] == 1
    assert "Saliency maps" in Path("resumed/report.html").read_text(encoding="utf-8")

    predict_args = ["predict", "--ckpt_path", "resumed", "--input", "photo.png"]
    if name in ("my_net", "my_attention", "my_paper"):
        assert f"--trust {name}" in cli(*predict_args, status=2).err
        predict_args += ["--trust", name]
    assert "1 blue" in cli(*predict_args).out


@pytest.mark.slow
def test_each_custom_component_changes_the_weights(cli, tiny_run_args):
    names = ["my_loss", "my_optimizer", "my_transform"]
    cli("fit", *tiny_run_args, "--run_dir", "baseline")
    for name in names:
        cli("fit", *build_example_args(tiny_run_args, name), "--run_dir", f"with_{name}")
        assert not have_same_weights("baseline", f"with_{name}")


@pytest.mark.slow
@pytest.mark.parametrize("network", ["my_net", "my_attention", "my_paper"])
def test_combined_examples_resume_exactly_on_two_ranks(tiny_run_args, network):
    example_args = build_example_args(tiny_run_args, network, *EXAMPLES[2:-1])
    fit_args = ["fit", *example_args, *processes.FAULT_INJECTOR_ARGS, "--trainer.devices", 2]
    processes.run_process(*fit_args, "--run_dir", "uninterrupted")
    processes.run_process(*fit_args, "--run_dir", "resumed", step=6, signals=["SIGTERM"], status=143)
    processes.run_process(*fit_args, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")
    assert Path("resumed/report.html").exists()


def test_torch_optimizer_receives_lr_weight_decay_and_typed_arguments(cli, tiny_run_args):
    flags = ["--model.optimizer", "torch.optim.SGD", "--model.optimizer_args.momentum", "9e-1"]
    cli("fit", *tiny_run_args, *flags, "--run_dir", "run")
    groups = read_checkpoint("run")["optimizer_states"][0]["param_groups"]
    hyperparameters = {(group["initial_lr"], group["momentum"], group["weight_decay"]) for group in groups}
    assert hyperparameters == {(0.01, 0.9, 0.05), (0.01, 0.9, 0)}
    cli("test", "--ckpt_path", "run")


def test_custom_loss_receives_smoothed_targets():
    model = ViTClassifier(
        COLORS, {"size": 16}, label_smoothing=0.2, loss="my_loss.focal", loss_args={"gamma": 0}
    )
    logits = torch.randn(5, 3)
    labels = torch.tensor([0, 1, 2, 2, 0])
    expected = F.cross_entropy(logits, labels, label_smoothing=0.2)
    torch.testing.assert_close(model.task.loss(logits, labels), expected)


def test_custom_attention_keeps_its_initialization_and_loads_from_a_plain_trainer_checkpoint(tiny_data):
    Path("my_ones.py").write_text(
        "from torch import nn\n"
        "class Ones(nn.Module):\n"
        "    def __init__(self, width):\n"
        "        super().__init__(); self.out = nn.Linear(width, width); nn.init.ones_(self.out.weight)\n"
        "    def forward(self, tokens, grid): return self.out(tokens)\n"
    )
    model = ViTClassifier(
        COLORS,
        Preprocess(8),
        patch_size=2,
        width=8,
        depth=1,
        heads=1,
        attention="my_ones.Ones",
        zero_init=True,
    )
    assert model.net.blocks[0].attention.inner.out.weight.eq(1).all()
    trainer = build_quiet_trainer(max_steps=1)
    trainer.fit(model, ImageData(tiny_data))
    trainer.save_checkpoint("plain.ckpt")
    assert lit_vision.load("plain.ckpt", trust=["my_ones"]).classes == COLORS


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.loss", "my_los.focal"], "cannot import loss my_los.focal"),
        (["--model.loss", "focal"], "dotted name"),
        (["--config", "my_loss.yaml", "--model.loss_args.gama", 1], "'gama'"),
        (["--model.loss_args.gamma", 1], "but no loss"),
        (["--config", "my_optimizer.yaml", "--model.optimizer_args.lr", 1], "may not set lr"),
        (["--config", "my_optimizer.yaml", "--model.muon_lr", 1], "muon_lr null"),
        (["--model", "NetClassifier", "--model.net", "torch.nn.Flatten"], "(2, 3) logits"),
        (["--model", "NetClassifier"], "net"),
        (["--config", "my_reader.yaml", "--data.source", "nowhere"], "does not exist"),
    ],
)
def test_invalid_component_exits_2_and_creates_no_run_directory(cli, tiny_run_args, flags, message):
    assert message in cli("fit", *tiny_run_args, *flags, status=2).err
    assert not list(Path().glob("runs/*/*"))


def test_code_hash_covers_only_transitive_imports():
    Path("my_package").mkdir()
    Path("my_package/top.py").write_text("import torch, json\ndef import_lazily():\n    from . import deep")
    Path("my_package/deep.py").write_text("import my_loss")
    distinct_versions = {str(get_code_versions(["my_package.top"]))}
    for name, expected_count in [("my_net.py", 1), ("my_package/deep.py", 2), ("my_loss.py", 3)]:
        Path(name).write_text(Path(name).read_text() + "\nchanged = 1")
        distinct_versions.add(str(get_code_versions(["my_package.top"])))
        assert len(distinct_versions) == expected_count


@pytest.mark.slow
def test_custom_metric_is_logged_reported_and_ranked(cli, tiny_run_args, monkeypatch):
    monkeypatch.setattr(launcher, "_run_fit_subprocess", lambda run, _: main(["fit", *run.argv]))
    flags = ["--trainer.log_every_n_steps", 4, "--grid", "{model.lr: [1e-5, 1e-2]}", "--output", "out"]
    assert "Ranked by val/brier" in cli("sweep", *build_example_args(tiny_run_args, "my_paper"), *flags).out
    run_directory = Path("out/model.lr=0.01/seed0")
    rows = read_metrics(run_directory)
    assert [row["step"] for row in rows] == [4, 5, 8, 10]
    assert all("train/aux_loss" in row for row in rows)
    assert [row["step"] for row in rows if "val/brier" in row] == [5, 10]
    assert read_summary(run_directory)["train"] == {
        "aux_loss": rows[-1]["train/aux_loss"],
        "loss": rows[-1]["train/loss"],
        "acc": rows[-1]["train/acc"],
    }

    data = ImageData(tiny_run_args[-1])
    predictor = lit_vision.load(run_directory, trust=["my_paper"])
    images, labels = next(iter(data.val_dataloader()))
    errors = predictor.model(images).softmax(1).detach().numpy() - np.eye(3)[labels]
    assert read_summary(run_directory)["val"]["brier"] == pytest.approx(
        np.square(errors).sum(1).mean(), abs=1e-5
    )
    assert 'alt="val/brier by optimizer step"' in (run_directory / "report.html").read_text()
    header, best_row, _ = Path("out/results.csv").read_text().splitlines()
    assert "val_brier_mean" in header
    assert "train_aux_loss_mean" in header
    assert best_row.startswith("1,0.01,")


@pytest.mark.parametrize(("mode", "best_step"), [("min", 10), ("max", 5)])
def test_monitor_mode_selects_the_best_step(cli, tiny_run_args, mode, best_step):
    fit_args = ["fit", *build_example_args(tiny_run_args, "my_paper")]
    cli(*fit_args, "--monitor_mode", mode, "--run_dir", "run")
    assert read_summary("run")["best_step"] == best_step
    assert "--monitor_mode" in cli(*fit_args, "--monitor_mode", "null", status=2).err
    assert "it logs brier, acc" in cli(*fit_args, "--monitor", "val/bier", status=2).err


@pytest.mark.slow
def test_custom_metric_counts_each_sample_once_on_two_ranks(cli, tiny_run_args):
    cli(
        "fit", *build_example_args(tiny_run_args, "my_paper"), "--data.val_fraction", 0.35, "--run_dir", "run"
    )
    validate_args = ["validate", "--ckpt_path", "run", "--trust", "my_paper", "--data.batch_size", 10]
    line = cli(*validate_args).out.splitlines()[-1]
    assert "brier" in line
    assert line in processes.run_process(*validate_args, "--trainer.devices", 2)


def test_custom_block_is_trained_restored_and_explained(cli, tiny_run_args):
    Path("my_block.py").write_text(
        "from torch import nn\n"
        "class Mixer(nn.Module):\n"
        "    def __init__(self, width):\n"
        "        super().__init__(); self.mix = nn.Linear(width, width)\n"
        "    def forward(self, tokens, grid): return tokens + self.mix(tokens.mean(1, keepdim=True))\n"
    )
    cli("fit", *tiny_run_args, "--model.block", "my_block.Mixer", "--model.registers", 9, "--run_dir", "run")
    assert "net.blocks.1.inner.mix.weight" in read_checkpoint("run")["state_dict"]
    cli("explain", "--ckpt_path", "run", "--input", "photo.png", "--trust", "my_block")
    assert Path("heat_maps/photo.png.gradcam.png").exists()


@pytest.mark.slow
def test_model_added_to_the_package_is_discovered_and_trusted(tiny_run_args, tmp_path):
    shutil.copytree(PROJECT_ROOT / "lit_vision", "fork/lit_vision")
    Path("fork/lit_vision/modules/wide.py").write_text(
        "from lit_vision.modules.vit import ViTClassifier\n"
        "class Wide(ViTClassifier):\n"
        "    def __init__(self, note: str = 'from a paper, v1.2', **settings): super().__init__(**settings)\n"
    )
    environment = {"PYTHONPATH": str(tmp_path / "fork")}
    assert "--trust" not in processes.run_process(
        "fit", "--model", "Wide", *tiny_run_args, "--run_dir", "run", environment=environment
    )
    processes.run_process("predict", "--ckpt_path", "run", "--input", "photo.png", environment=environment)


ANNOTATED_MODULE = """
from typing import TYPE_CHECKING

from lit_vision import ViTClassifier
from torch import nn

if TYPE_CHECKING:
    from torch import Tensor

def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, targets)

class Model(ViTClassifier):
    def __init__(self, scale: float = 1.0, prior: Tensor | None = None, **settings):
        super().__init__(**settings)
"""


def test_annotations_may_reference_type_checking_imports(tiny_data):
    Path("annotated.py").write_text(ANNOTATED_MODULE, encoding="utf-8")
    flags = ["--config", "demo", "--config", "debug", "--data.source", str(tiny_data), "--run_dir", "run"]
    assert main(["fit", *flags, "--model", "annotated.Model", "--model.loss", "annotated.loss"]) == 0
