import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_vision import Classifier
from lit_vision.config.loading import RECIPES
from tests.samples import PROJECT_ROOT, have_same_weights, read_checkpoint, read_metrics, read_summary

STOCHASTIC_ARGS = ["--model.dropout", 0.1, "--data.augment.crop_padding", 1, "--data.mix.cutmix", 1]
PARTIAL_RECIPES = {"debug", "linear_probe", "ddp", "low_memory"}


def test_fit_converges_and_writes_summary_metrics_and_checkpoint(finished_run):
    summary = read_summary(finished_run)
    assert (summary["val"]["count"], summary["test"]["count"]) == (6, 21)
    assert summary["test"]["acc"] == summary["test"]["balanced_acc"] == 1
    assert {"seconds", "versions", "git_commit", "hardware", "data_fingerprint"} <= summary.keys()
    rows = read_metrics(finished_run)
    assert [row["step"] for row in rows] == [5, 10, 15, 20]
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert rows[-1]["lr"] == pytest.approx(1e-5)
    assert read_checkpoint(finished_run, "best")["lit_vision"]["classes"] == ["red", "green", "blue"]


def test_tensorboard_events_hold_scalars_images_and_hyperparameters(finished_run):
    events = EventAccumulator(str(finished_run)).Reload()
    for tag in ["train/loss", "train/acc", "val/loss", "val/acc", "vitals/lr", "vitals/grad_norm"]:
        assert [event.step for event in events.Scalars(tag)] == [5, 10, 15, 20]
    assert set(events.Tags()["images"]) == {
        "train/augmented",
        "val/heat_maps",
        "verdict/test_confusion",
    }
    assert events.Scalars("verdict/val_acc")[0].value == read_summary(finished_run)["val"]["acc"]
    tag_prefixes = {tag.partition("/")[0] for tag in events.Tags()["scalars"]}
    assert tag_prefixes == {"train", "val", "verdict", "vitals"}
    assert "val/count" not in events.Tags()["scalars"]
    hyperparameters = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert b"model.lr" in hyperparameters
    assert b"model.width" in hyperparameters
    assert b"num_nodes" not in hyperparameters


@pytest.mark.slow
def test_seed_determines_the_weights(cli, tiny_run_args):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        cli("fit", *tiny_run_args, *STOCHASTIC_ARGS, "--seed_everything", seed, "--run_dir", name)
    assert have_same_weights("a", "b")
    assert not have_same_weights("a", "c")


def test_saved_config_reproduces_the_run_in_a_new_directory(cli, finished_run):
    for _ in range(2):
        cli("fit", "--config", finished_run / "config.yaml")
    first_run, second_run = Path("runs").glob("*/*")
    assert have_same_weights(first_run, finished_run)
    assert have_same_weights(second_run, finished_run)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted({path.stem for path in RECIPES.glob("*.yaml")} - PARTIAL_RECIPES))
def test_every_recipe_trains_for_one_step(cli, tiny_data, recipe):
    flags = ["--data.source", tiny_data, "--data.batch_size", 2, "--trainer.max_steps", 1]
    if "TimmClassifier" in (RECIPES / f"{recipe}.yaml").read_text():
        flags += ["--model.pretrained", "false", "--data.image_size", 28 if recipe == "finetune" else 32]
    cli("fit", "--config", recipe, "--config", "debug", *flags, "--run_dir", "run")
    assert read_metrics("run")[-1]["grad_norm"] > 0
    shutil.rmtree("run")  # some checkpoints are large


@pytest.mark.slow
@pytest.mark.parametrize(("monitor", "best_step"), [("val/acc", 10), ("val/loss", 15), ("val/f1", 5)])
def test_monitor_selects_the_only_checkpoint_that_is_tested(
    cli, tiny_run_args, monkeypatch, monitor, best_step
):
    metrics_by_step = {5: (0.8, 0.9, 0.9), 10: (0.8, 0.7, 0.1), 15: (0.5, 0.2, 0.1), 20: (0.1, 0.9, 0.1)}
    original_hook = Classifier.on_validation_epoch_end
    tested_biases = []

    def override_metrics(model):
        original_hook(model)
        model.results["val"].metrics.update(
            zip(["acc", "loss", "f1"], metrics_by_step[model.global_step], strict=True)
        )

    monkeypatch.setattr(Classifier, "on_validation_epoch_end", override_metrics)
    monkeypatch.setattr(
        Classifier, "on_test_start", lambda model: tested_biases.append(model.net.head.bias.tolist())
    )
    cli("fit", *tiny_run_args, "--trainer.max_epochs", 4, "--monitor", monitor, "--run_dir", "run")
    assert read_summary("run")["best_step"] == best_step
    assert tested_biases == [read_checkpoint("run", "best")["state_dict"]["net.head.bias"].tolist()]
    assert read_checkpoint("run")["global_step"] == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected_steps"),
    [
        (["--trainer.max_steps", 3], 3),
        (["--trainer.check_val_every_n_epoch", 5], 10),
        (["--trainer.val_check_interval", 2], 10),
        (["--trainer.num_sanity_val_steps", 2], 10),
        (["--data.batch_size", 4096], 2),
    ],
)
def test_final_weights_are_always_validated(cli, tiny_run_args, flags, expected_steps):
    cli("fit", *tiny_run_args, *flags, "--run_dir", "run")
    validated_steps = [row["step"] for row in read_metrics("run") if "val/acc" in row]
    assert validated_steps[-1] == read_summary("run")["steps"] == expected_steps
    assert 0 not in validated_steps


def test_custom_callbacks_and_loggers_are_added_to_the_builtin_ones(cli, tiny_run_args):
    early_stopping = "{class_path: EarlyStopping, init_args: {monitor: val/loss, min_delta: 9, patience: 1}}"
    logger = "{class_path: CSVLogger, init_args: {save_dir: custom_logs}}"
    flags = [
        "--trainer.callbacks+=Timer",
        f"--trainer.callbacks+={early_stopping}",
        "--trainer.logger",
        logger,
    ]
    cli("fit", *tiny_run_args, *flags, "--trainer.max_epochs", 9, "--run_dir", "run")
    assert read_summary("run")["steps"] == read_metrics("run")[-1]["step"] == 10
    assert "train/loss" in next(Path("custom_logs").rglob("metrics.csv")).read_text()


def test_fit_does_not_overwrite_another_run_or_a_user_file(cli, tiny_run_args, finished_run):
    original_bytes = (finished_run / "checkpoints/best.ckpt").read_bytes()
    cli("fit", *tiny_run_args, "--model.lr", 0.5, "--run_dir", finished_run, status=2)
    assert (finished_run / "checkpoints/best.ckpt").read_bytes() == original_bytes
    Path("config.yaml").write_text("user content")
    assert "not from a lit_vision run" in cli("fit", *tiny_run_args, "--run_dir", ".", status=2).err
    assert Path("config.yaml").read_text() == "user content"


@pytest.mark.slow
def test_subprocess_prints_plain_output_and_a_runnable_next_command(tiny_run_args):
    def run_command(command):
        environment = os.environ | {"PYTHONPATH": str(PROJECT_ROOT)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    fit_args = ["fit", *tiny_run_args, "--samples", "12", "--run_dir", "user's run"]
    process = run_command([sys.executable, "-m", "lit_vision", *fit_args])
    lines = process.stdout.splitlines()
    assert [line for line in process.stderr.splitlines() if "NVIDIA" not in line] == []
    assert [line.split()[1] for line in lines if line.startswith("Epoch")] == ["1/2", "2/2"]
    assert "54 train, 6 val, 21 test; 3 classes" in process.stdout
    assert "\x1b" not in process.stdout
    assert len(list(Path("user's run/samples").glob("*.png"))) == 12
    test_line = next(line for line in lines if line.startswith("Test"))
    assert test_line in run_command(shlex.split(lines[lines.index("Next:") + 1])).stdout
