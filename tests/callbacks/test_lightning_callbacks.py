"""Each of Lightning's callbacks has its effect in `fit`, or is rejected before training with the reason."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks

from tests.processes import FAULT_INJECTOR_ARGS
from tests.samples import have_same_weights, read_checkpoint, read_metrics, read_summary

MODULE = "tests.callbacks.test_lightning_callbacks"
SWA_ARGUMENTS = {"swa_lrs": 0.02, "swa_epoch_start": 2, "annealing_epochs": 3}
BATCH_NORM_FLAGS = ["--model.stem", "conv"]


class PredictionWriter(callbacks.BasePredictionWriter):
    """The base class is abstract in practice."""


class Finetuning(callbacks.BaseFinetuning):
    """The base class is abstract in practice."""


class MarkerCallback(callbacks.Callback):
    def on_train_end(self, trainer, model):
        write_marker()


class MarkerCheckpoint(callbacks.Checkpoint, MarkerCallback):
    pass


class MarkerProgressBar(callbacks.ProgressBar, MarkerCallback):
    def disable(self):
        pass


def write_marker(*args):
    Path("marker").touch()


def get_batch_size(batch):
    return len(batch[0])


def build_callback_flag(class_path, **arguments):
    return f"--trainer.callbacks+={json.dumps({'class_path': class_path, 'init_args': arguments})}"


def get_columns():
    return {name for row in read_metrics("run") for name in row}


def has_marker(output):
    return Path("marker").exists()


REJECTED = {  # the class path, its arguments, and a part of the reason
    "BackboneFinetuning": ("BackboneFinetuning", {}, "--model.train_blocks"),
    "BaseFinetuning": (f"{MODULE}.Finetuning", {}, "--model.train_blocks"),
    "BasePredictionWriter": (f"{MODULE}.PredictionWriter", {}, "predict command"),
    "BatchSizeFinder": ("BatchSizeFinder", {}, "--data.batch_size"),
    "EMAWeightAveraging": ("EMAWeightAveraging", {}, "--ema"),
    "GradientAccumulationScheduler": (
        "GradientAccumulationScheduler",
        {"scheduling": {1: 2}},
        "--trainer.accumulate_grad_batches",
    ),
    "LearningRateFinder": ("LearningRateFinder", {}, "Tuner.lr_find"),
    "ModelPruning": ("ModelPruning", {"pruning_fn": "l1_unstructured"}, "would not load"),
    "OnExceptionCheckpoint": ("OnExceptionCheckpoint", {"dirpath": "saved"}, "last.ckpt"),
    "WeightAveraging": ("WeightAveraging", {}, "--ema"),
}
SUPPORTED = {  # the class path, its arguments, and a check of its effect that receives the output
    "Callback": (f"{MODULE}.MarkerCallback", {}, has_marker),
    "Checkpoint": (f"{MODULE}.MarkerCheckpoint", {}, has_marker),
    "DeviceStatsMonitor": (
        "DeviceStatsMonitor",
        {},
        lambda output: any(name.startswith("DeviceStatsMonitor") for name in get_columns()),
    ),
    "EarlyStopping": (
        "EarlyStopping",
        {"monitor": "val/loss", "stopping_threshold": 99},
        lambda output: read_summary("run")["steps"] == 5,
    ),
    "LambdaCallback": ("LambdaCallback", {"on_train_end": f"{MODULE}.write_marker"}, has_marker),
    "LearningRateMonitor": ("LearningRateMonitor", {}, lambda output: "lr-AdamW/pg1" in get_columns()),
    "ModelCheckpoint": (
        "ModelCheckpoint",
        {"dirpath": "saved", "save_top_k": -1},
        lambda output: len(list(Path("saved").glob("*.ckpt"))) == 2,
    ),
    "ModelSummary": ("ModelSummary", {}, lambda output: "Trainable params" in output),
    "ProgressBar": (f"{MODULE}.MarkerProgressBar", {}, has_marker),
    "RichModelSummary": ("RichModelSummary", {}, lambda output: "Trainable params" in output),
    "RichProgressBar": ("RichProgressBar", {}, lambda output: "it/s" in output),
    "SpikeDetection": (
        "SpikeDetection",
        {"warmup": 99},
        lambda output: read_checkpoint("run")["callbacks"]["SpikeDetection"]["last_val"] > 0,
    ),
    "StochasticWeightAveraging": (
        "StochasticWeightAveraging",
        SWA_ARGUMENTS,
        lambda output: "\nSWA " in output,
    ),
    "ThroughputMonitor": (
        "ThroughputMonitor",
        {"batch_size_fn": f"{MODULE}.get_batch_size"},
        lambda output: "train/samples" in get_columns(),
    ),
    "Timer": ("Timer", {"duration": "00:00:00:00"}, lambda output: read_summary("run")["steps"] < 10),
    "TQDMProgressBar": ("TQDMProgressBar", {}, lambda output: "it/s" in output),
}


def test_every_lightning_callback_is_covered():
    assert REJECTED.keys() | SUPPORTED.keys() == set(callbacks.__all__)


@pytest.mark.parametrize("name", REJECTED)
def test_unsupported_callback_is_rejected_before_training(cli, tiny_run_args, name):
    class_path, arguments, reason = REJECTED[name]
    result = cli(
        "fit", *tiny_run_args, build_callback_flag(class_path, **arguments), "--run_dir", "run", status=2
    )
    assert reason in result.err
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", SUPPORTED)
def test_supported_callback_has_its_effect(cli, tiny_run_args, caplog, name):
    class_path, arguments, has_effect = SUPPORTED[name]
    flags = [build_callback_flag(class_path, **arguments), "--trainer.log_every_n_steps", 1]
    result = cli("fit", *tiny_run_args, *flags, "--run_dir", "run")
    assert has_effect(result.out + result.err + caplog.text)
    assert read_summary("run")["test"]["count"] == 21


class WeightRecorder(callbacks.Callback):
    def on_train_epoch_start(self, trainer, model):
        torch.save(model.net.head.weight.detach().clone(), f"head{trainer.current_epoch}.pt")


@pytest.mark.parametrize("model_flags", [[], BATCH_NORM_FLAGS])
def test_swa_average_is_validated_and_can_become_best(cli, tiny_run_args, model_flags):
    # With no validation during training, the average is the only candidate.
    flags = [*model_flags, "--trainer.max_epochs", 3, "--trainer.check_val_every_n_epoch", 99]
    swa_flag = build_callback_flag("StochasticWeightAveraging", **SWA_ARGUMENTS)
    recorder_flag = build_callback_flag(f"{MODULE}.WeightRecorder")
    cli("fit", *tiny_run_args, *flags, recorder_flag, swa_flag, "--run_dir", "run")
    expected_average = (torch.load("head1.pt") + torch.load("head2.pt")) / 2
    torch.testing.assert_close(
        read_checkpoint("run", "best")["state_dict"]["net.head.weight"], expected_average
    )
    assert f"loss {read_summary('run')['val']['loss']:.4f}" in cli("validate", "--ckpt_path", "run").out


@pytest.mark.slow
@pytest.mark.parametrize("model_flags", [[], BATCH_NORM_FLAGS])
def test_swa_resumes_exactly(cli, tiny_run_args, run_until_sigterm, model_flags):
    swa_flag = build_callback_flag("StochasticWeightAveraging", **SWA_ARGUMENTS)
    fit = ["fit", *tiny_run_args, *model_flags, *FAULT_INJECTOR_ARGS, swa_flag, "--trainer.max_epochs", 4]
    cli(*fit, "--run_dir", "uninterrupted")
    for step in (6, 9, 19):  # inside an epoch, at its end, and at the end of the run
        run_until_sigterm(*fit, "--run_dir", "resumed", step=step)
    cli(*fit, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")
    assert read_summary("resumed")["last_val"] == read_summary("uninterrupted")["last_val"]
    assert "already finished" in cli(*fit, "--run_dir", "resumed").out


def test_swa_with_ema_is_rejected(cli, tiny_run_args):
    swa_flag = build_callback_flag("StochasticWeightAveraging", **SWA_ARGUMENTS)
    assert "--ema null" in cli("fit", *tiny_run_args, swa_flag, "--ema", 0.9, status=2).err


def test_swa_is_not_reported_if_training_ends_early(cli, tiny_run_args):
    swa_flag = build_callback_flag("StochasticWeightAveraging", **SWA_ARGUMENTS)
    output = cli("fit", *tiny_run_args, swa_flag, "--trainer.max_epochs", 4, "--trainer.max_steps", 10).out
    assert "SWA has not loaded its average" in output
    assert "\nSWA " not in output


class MixingRecorder(callbacks.Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch[1].ndim == 2:
            Path(f"mixed{trainer.current_epoch}").touch()


def test_swa_statistics_epoch_does_not_count_as_an_epoch_without_mixing(cli, tiny_run_args):
    flags = [*BATCH_NORM_FLAGS, "--data.mix.mixup", 0.2, "--data.mix.off_epochs", 1]
    swa_flag = build_callback_flag("StochasticWeightAveraging", **SWA_ARGUMENTS)
    cli("fit", *tiny_run_args, *flags, swa_flag, build_callback_flag(f"{MODULE}.MixingRecorder"))
    assert [path.name for path in Path().glob("mixed*")] == ["mixed0"]


def test_early_stop_survives_an_interruption_but_not_an_extension(cli, tiny_run_args):
    flag = build_callback_flag("EarlyStopping", monitor="val/loss", stopping_threshold=99)
    cli("fit", *tiny_run_args, flag, "--run_dir", "run")
    Path("run/summary.json").unlink()  # as if it had been killed during the test
    cli("fit", "--ckpt_path", "run")
    assert read_summary("run")["steps"] == 5
    cli("fit", "--ckpt_path", "run", "--trainer.max_epochs", 3)
    assert read_summary("run")["steps"] == 10


def test_swa_validation_does_not_overwrite_the_last_epoch(cli, tiny_run_args):
    swa_flag = build_callback_flag("StochasticWeightAveraging", **SWA_ARGUMENTS)
    cli("fit", *tiny_run_args, swa_flag, "--run_dir", "run")
    last_row = read_metrics("run")[-1]
    assert last_row["val/loss"] == pytest.approx(read_summary("run")["last_val"]["loss"])
    assert last_row["val_swa/loss"] != pytest.approx(last_row["val/loss"])
