import shlex
import shutil
import signal
from functools import cache
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_vision.callbacks import checkpointing
from lit_vision.checkpoint.io import AtomicCheckpointIO
from lit_vision.training import run_directory
from tests.processes import FAULT_INJECTOR_ARGS, run_process
from tests.samples import have_same_weights, read_checkpoint, read_metrics, read_summary, write_parquet

# Enables every source of randomness and of state. An epoch of 54 images has 5 steps.
STATEFUL_FLAGS = [
    *("--model.dropout", 0.1, "--model.drop_path", 0.1, "--data.mix.mixup", 0.4, "--data.mix.cutmix", 1),
    *("--data.augment.trivial", "true", "--data.augment.flip", "true", "--data.balance", "true"),
    *("--micro_batches", 2, "--ema", 0.9, "--trainer.gradient_clip_val", 1, "--trainer.log_every_n_steps", 2),
    *FAULT_INJECTOR_ARGS,
]
WORKER_FLAGS = ["--data.augment.crop_scale", 0.5, "--data.num_workers", 1]
FLAG_VARIANTS = [
    WORKER_FLAGS,
    ["--data.batches_per_chunk", 3, "--data.augment.erase", 0.5, "--hard_examples", 0.6],
    ["--trainer.max_steps", 8],
    ["--trainer.max_steps", 12, "--trainer.max_epochs", -1],
    ["--trainer.val_check_interval", 4],
    ["--trainer.check_val_every_n_epoch", 2, "--trainer.limit_train_batches", 7],
    ["--trainer.precision", "bf16-mixed"],
    ["--model.muon_lr", 0.02, "--model.stem", "conv", "--model.rotary", True, "--model.pool", "mean"],
    [
        *("--hard_examples", 0.6, "--trainer.max_epochs", 4, "--model.stem", "whitening", *WORKER_FLAGS),
        *("--model.muon_lr", 0.01, "--model.muon_args", "{even_rows: true, kernel_rate: 10}"),
    ],
]
EARLY_STOPPING_FLAGS = [  # stops after the third epoch
    *("--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val/acc"),
    *("--trainer.callbacks.min_delta=2", "--trainer.callbacks.patience=2"),
]
slow = pytest.mark.slow


def build_fit_command(tiny_run_args, devices):
    return ["fit", *tiny_run_args, *STATEFUL_FLAGS, *WORKER_FLAGS, "--trainer.devices", devices]


@pytest.fixture(scope="session")
def get_reference_run(tiny_run_args, tmp_path_factory):
    """Return a function that gives the uninterrupted run of `build_fit_command`, trained once."""

    @cache
    def train_reference(devices):
        directory = tmp_path_factory.mktemp("reference")
        command = build_fit_command(tiny_run_args, devices)
        # A fresh interpreter has another hash seed than the forked processes that are compared with it.
        run_process(*command, "--run_dir", directory, fresh_interpreter=True)
        return directory

    return train_reference


def assert_same_run(expected_run, actual_run):
    assert have_same_weights(expected_run, actual_run)
    for key in ("val", "test", "best_step", "steps"):
        assert read_summary(expected_run)[key] == read_summary(actual_run)[key]
    expected_rows = [row | {"images_per_second": 0} for row in read_metrics(expected_run)]
    actual_rows = [row | {"images_per_second": 0} for row in read_metrics(actual_run)]
    assert expected_rows == [pytest.approx(row, rel=1e-5) for row in actual_rows]
    events = EventAccumulator(str(actual_run)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [row["step"] for row in expected_rows if "train/loss" in row]


@slow
@pytest.mark.parametrize("flags", [[], *FLAG_VARIANTS])
def test_run_interrupted_at_every_step_equals_uninterrupted_run(cli, run_until_sigterm, tiny_run_args, flags):
    fit = ["fit", *tiny_run_args, *STATEFUL_FLAGS, *flags]
    cli(*fit, "--run_dir", "reference")
    step = 0
    while step < read_summary("reference")["steps"]:
        run_until_sigterm(*fit, "--run_dir", "interrupted", step=step)
        assert read_checkpoint("interrupted")["global_step"] > step
        step = read_checkpoint("interrupted")["global_step"]
    assert "Resuming" in cli(*fit, "--run_dir", "interrupted").out
    assert_same_run("reference", "interrupted")


@slow
@pytest.mark.parametrize(
    ("devices", "faults", "status"),
    [
        (1, {"step": 6, "signals": ["SIGINT"], "group": True}, 130),
        (2, {"step": 6, "signals": ["SIGTERM"], "rank": 1}, 143),
        (1, {"step": 8, "signals": ["SIGKILL"]}, -signal.SIGKILL),
        (1, {"step": 4, "signals": ["SIGTERM"], "group": True}, 143),
        (2, {"step": 4, "signals": ["SIGTERM"], "group": True}, 143),
        (2, {"step": 2, "signals": ["SIGINT"]}, 130),
        (2, {"step": 8, "signals": ["SIGKILL"], "group": True}, -signal.SIGKILL),
        (3, {"step": 6, "signals": ["SIGTERM"], "rank": 2}, 143),
    ],
)
def test_real_processes_resume_bit_for_bit(tiny_run_args, get_reference_run, devices, faults, status):
    fit = build_fit_command(tiny_run_args, devices)
    output = run_process(*fit, status=status, **faults)
    (interrupted,) = Path("runs").glob("*/*")
    if status > 0:
        assert read_checkpoint(interrupted)["global_step"] == faults["step"] + 1
        run_process(*shlex.split(output.partition("-m lit_vision")[2]))
    else:
        assert read_checkpoint(interrupted)["global_step"] == 5
        run_process(*fit, "--run_dir", interrupted)
    assert_same_run(get_reference_run(devices), interrupted)


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_timed_checkpoint_resumes_mid_epoch_after_sigkill(tiny_run_args, get_reference_run, devices):
    fit = build_fit_command(tiny_run_args, devices)
    kill_options = {"step": 8, "signals": ["SIGKILL"], "group": True, "status": -signal.SIGKILL}
    run_process(*fit, "--save_minutes", 0, "--run_dir", "interrupted", **kill_options)
    assert read_checkpoint("interrupted")["global_step"] == 8
    run_process(*fit, "--run_dir", "interrupted")
    assert_same_run(get_reference_run(devices), "interrupted")


@pytest.mark.parametrize(
    ("seconds", "flags", "expected_steps"),
    [
        (0, [], [5, 10, 15, 20]),
        (1000, [], [5, 20]),
        (1000, ["--trainer.max_steps", 13], [5, 13]),
        (1000, EARLY_STOPPING_FLAGS, [5, 15]),
    ],
)
def test_gpu_run_throttles_epoch_checkpoints_but_saves_the_final_step(
    cli, tiny_run_args, monkeypatch, seconds, flags, expected_steps
):
    monkeypatch.setattr(checkpointing, "_is_on_gpu", lambda trainer: True)
    monkeypatch.setattr(checkpointing, "GPU_SAVE_SECONDS", seconds)
    save_checkpoint = AtomicCheckpointIO.save_checkpoint
    actual_steps = []

    def record_save(self, checkpoint, path, **options):
        if Path(path).name == "last.ckpt":
            actual_steps.append(checkpoint["global_step"])
        save_checkpoint(self, checkpoint, path, **options)

    monkeypatch.setattr(AtomicCheckpointIO, "save_checkpoint", record_save)
    cli("fit", *tiny_run_args, "--trainer.max_epochs", 4, *flags, "--run_dir", "run")
    assert actual_steps == expected_steps


@slow
def test_second_sigint_exits_without_saving(tiny_run_args):
    run_process(
        "fit",
        *tiny_run_args,
        *FAULT_INJECTOR_ARGS,
        "--run_dir",
        "run",
        step=7,
        signals=["SIGINT"] * 2,
        status=130,
    )
    assert read_checkpoint("run")["global_step"] == 5


def test_finished_run_is_reported_and_not_modified(cli, finished_run):
    shutil.copytree(finished_run, "run")
    original_files = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    assert "already finished" in cli("fit", "--ckpt_path", "run").out
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == original_files


def test_extending_a_run_recomputes_schedule_and_keeps_best_checkpoint(cli, tiny_run_args):
    cli("fit", *tiny_run_args, "--trainer.max_steps", 7, "--run_dir", "run")
    checkpoint = read_checkpoint("run", "best")
    checkpoint["lit_vision"]["val"] |= {"acc": 1.0, "loss": 0.0}
    torch.save(checkpoint, "run/checkpoints/best.ckpt")
    extension_flags = ["--trainer.max_steps", -1, "--trainer.max_epochs", 4, "--trainer.log_every_n_steps", 1]
    assert (
        "schedule is recomputed"
        in cli("fit", "--ckpt_path", "run/checkpoints/last.ckpt", *extension_flags).out
    )
    lr_by_step = {row["step"]: row["lr"] for row in read_metrics("run")}
    assert list(lr_by_step) == [5, *range(7, 21)]
    assert lr_by_step[8] > 5e-3
    assert lr_by_step[20] == pytest.approx(1e-5)
    assert read_summary("run")["best_step"] == checkpoint["global_step"]


@slow
def test_resume_is_exact_after_changing_worker_count_and_data_path(
    cli, run_until_sigterm, tiny_run_args, tiny_data
):
    fit = ["fit", *tiny_run_args, *STATEFUL_FLAGS, *WORKER_FLAGS]
    cli(*fit, "--run_dir", "reference")
    run_until_sigterm(*fit, "--run_dir", "interrupted", step=2)
    shutil.copytree(tiny_data, "moved")
    cli(*fit, "--run_dir", "interrupted", "--data.source", "moved", "--data.num_workers", 0)
    assert_same_run("reference", "interrupted")


@slow
def test_standalone_checkpoint_resumes_in_new_run_directory(cli, run_until_sigterm, tiny_run_args):
    cli("fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--run_dir", "reference")
    run_until_sigterm("fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--run_dir", "interrupted", step=2)
    shutil.move("interrupted/checkpoints/last.ckpt", "standalone.ckpt")
    cli("fit", "--ckpt_path", "standalone.ckpt", "--trust", "tests")
    assert have_same_weights("reference", *Path("runs").glob("*/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.lr", 0.5], "model.lr (0.01 -> 0.5)"),
        (["--data.batch_size", 6], "data.batch_size (12 -> 6)"),
        (["--seed_everything", 1], "seed_everything"),
        (["--data.source", "other"], "different images or labels"),
        (["--trainer.max_epochs", 3], "below the 4 already run"),
        (["--ckpt_path", "run/checkpoints/best.ckpt"], "--init_from"),
    ],
)
def test_resume_rejects_and_names_changed_setting(cli, finished_run, tmp_path, flags, message):
    shutil.copytree(finished_run, "run")
    write_parquet(tmp_path / "other/train.parquet", 60, seed=9)
    assert message in cli("fit", "--ckpt_path", "run", *flags, status=2).err
    assert read_summary("run") == read_summary(finished_run)


def test_fit_rejects_locked_run_directory(cli, tiny_run_args, monkeypatch):
    monkeypatch.setattr(run_directory, "LOCK_TIMEOUT_SECONDS", 0)
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "another run is using" in cli("fit", *tiny_run_args, "--run_dir", "run", status=2).err


def test_run_with_deleted_last_checkpoint_is_not_restarted(cli, tiny_run_args, finished_run):
    shutil.copytree(finished_run, "run", ignore=shutil.ignore_patterns("last.ckpt"))
    assert "already finished" in cli("fit", *tiny_run_args, "--trainer.max_epochs", 4, "--run_dir", "run").out
    assert (
        "last.ckpt is missing"
        in cli("fit", *tiny_run_args, "--trainer.max_epochs", 9, "--run_dir", "run", status=2).err
    )


def test_edited_config_is_neither_ignored_nor_overwritten(cli, finished_run):
    shutil.copytree(finished_run, "run")
    edited_config = Path("run/config.yaml").read_text().replace(" lr: 0.01", " lr: 0.1")
    Path("run/config.yaml").write_text(edited_config)
    assert (
        "model.lr (0.01 -> 0.1)" in cli("fit", "--ckpt_path", "run", "--trainer.max_epochs", 5, status=2).err
    )
    assert Path("run/config.yaml").read_text() == edited_config
