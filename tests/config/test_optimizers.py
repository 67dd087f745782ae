"""LightningCLI's `optimizer` and `lr_scheduler` keys."""

from pathlib import Path

import pytest
import timm
from safetensors.torch import save_file

from tests.processes import FAULT_INJECTOR_ARGS
from tests.samples import have_same_weights, read_checkpoint, read_metrics

SGD_FLAGS = ["--optimizer", "SGD", "--optimizer.lr", 0.1, "--optimizer.momentum", 0.9]
STEP_LR_FLAGS = ["--lr_scheduler", "StepLR", "--lr_scheduler.step_size", 2, "--lr_scheduler.gamma", 0.5]
PLATEAU_YAML = """
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1, momentum: 0.9}
lr_scheduler:
  class_path: ReduceLROnPlateau
  init_args: {monitor: val/loss, patience: 0, factor: 0.5, threshold: 99, threshold_mode: abs}
"""


def read_learning_rates(run_directory):
    return [row["lr"] for row in read_metrics(run_directory)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected_rates"),
    [
        ([*SGD_FLAGS, *STEP_LR_FLAGS], [0.1, 0.1, 0.05, 0.05]),
        (["--config", "plateau.yaml"], [0.1, 0.1, 0.05, 0.025]),
    ],
)
def test_scheduler_steps_each_epoch_and_resumes_exactly(
    cli, tiny_run_args, run_until_sigterm, flags, expected_rates
):
    Path("plateau.yaml").write_text(PLATEAU_YAML)
    fit = ["fit", *tiny_run_args, *flags, *FAULT_INJECTOR_ARGS, "--trainer.max_epochs", 4]
    cli(*fit, "--run_dir", "uninterrupted")
    assert read_learning_rates("uninterrupted") == expected_rates
    (group,) = read_checkpoint("uninterrupted")["optimizer_states"][0]["param_groups"]
    assert (group["momentum"], group["weight_decay"]) == (0.9, 0)

    for step in (9, 11):  # at the end of an epoch, and inside one
        run_until_sigterm(*fit, "--run_dir", "resumed", step=step)
    cli("fit", "--ckpt_path", "resumed", "--trust", "tests")
    assert have_same_weights("uninterrupted", "resumed")
    assert "optimizer.lr" in cli(*fit, "--optimizer.lr", 0.2, "--run_dir", "resumed", status=2).err


def test_optimizer_alone_follows_the_model_schedule(cli, tiny_run_args):
    flags = [*tiny_run_args, *SGD_FLAGS, "--trainer.log_every_n_steps", 1]
    assert "model.schedule" in cli("fit", *flags, "--model.min_lr", 0.001, "--run_dir", "cosine").out
    rates = read_learning_rates("cosine")
    assert (max(rates), rates[-1]) == (0.1, 0.001)
    cli("fit", *flags, "--model.schedule", "constant", "--model.warmup", 0.2, "--run_dir", "constant")
    assert read_learning_rates("constant") == [0.05, *[0.1] * 9]
    cli("test", "--ckpt_path", "constant")


def test_scheduler_alone_starts_from_the_model_lr(cli, tiny_run_args):
    cli(
        "fit",
        *tiny_run_args,
        *STEP_LR_FLAGS,
        "--model.warmup",
        0.5,
        "--trainer.max_epochs",
        3,
        "--run_dir",
        "run",
    )
    assert read_learning_rates("run") == [0.01, 0.01, 0.005]


def test_optimizer_trains_lora_adapters_at_their_scaled_rate(cli, tiny_data):
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), "weights.safetensors")
    model_flags = ["--model", "TimmClassifier", "--model.name", "test_vit", "--model.lora_rank", 2]
    model_flags += ["--model.weights", "weights.safetensors", "--model.schedule", "constant"]
    data_flags = ["--data.source", tiny_data, "--data.image_size", 32]
    optimizer_flags = ["--optimizer", "Adam", "--optimizer.lr", 1e-4]
    cli("fit", *model_flags, *data_flags, *optimizer_flags, "--trainer.max_steps", 1, "--run_dir", "run")
    checkpoint = read_checkpoint("run")
    rates = sorted(group["lr"] for group in checkpoint["optimizer_states"][0]["param_groups"])
    assert rates == pytest.approx([1e-4, 3e-3])
    assert all(tensor.any() for name, tensor in checkpoint["lora"].items() if name.endswith("lora_B"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*SGD_FLAGS, "--model.optimizer", "torch.optim.Adam"], "set only one"),
        (["--optimizer", "SGD", "--optimizer.lr", -1], "cannot build optimizer torch.optim.SGD"),
        (["--config", "plateau.yaml", "--trainer.check_val_every_n_epoch", 2], "check_val_every_n_epoch 1"),
    ],
)
def test_invalid_optimizer_settings_are_rejected_before_training(cli, tiny_run_args, flags, message):
    Path("plateau.yaml").write_text(PLATEAU_YAML)
    result = cli("fit", *tiny_run_args, *flags, status=2)
    assert message in result.err
    assert "Epoch" not in result.out


def test_one_cycle_spans_the_run_or_is_rejected(cli, tiny_run_args):
    fit = ["fit", *tiny_run_args, "--lr_scheduler", "OneCycleLR", "--lr_scheduler.max_lr", 0.1]
    assert "--lr_scheduler.total_steps 10" in cli(*fit, "--lr_scheduler.total_steps", 99, status=2).err
    cli(*fit, "--lr_scheduler.total_steps", 10, "--trainer.log_every_n_steps", 1, "--run_dir", "run")
    rates = read_learning_rates("run")
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((0.004, 0.1, 4e-7))
