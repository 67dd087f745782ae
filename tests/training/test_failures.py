import errno
import os
from pathlib import Path

import pytest
import torch

from lit_vision import Classifier
from lit_vision.training.trainer import translate_exceptions
from tests import processes
from tests.samples import TINY_RUN_ARGS, have_same_weights, read_checkpoint, write_classes


def corrupt_loss(monkeypatch, first_step, corrupt):
    """Apply `corrupt` to the loss of `first_step` and of every later step."""
    compute_loss = Classifier.loss

    def compute_corrupted_loss(model, *batch):
        loss = compute_loss(model, *batch)
        return corrupt(loss) if model.global_step >= first_step else loss

    monkeypatch.setattr(Classifier, "loss", compute_corrupted_loss)


@pytest.mark.parametrize(
    ("step", "corrupt", "flags"),
    [
        (6, lambda loss: loss * torch.nan, []),
        (5, lambda loss: loss + torch.inf, ["--save_minutes", 0]),
        (9, lambda loss: loss + (loss - loss).sqrt(), []),  # a finite loss whose gradient is not
    ],
)
def test_divergence_stops_with_advice_and_keeps_the_last_finite_checkpoint(
    cli, tiny_run_args, monkeypatch, step, corrupt, flags
):
    corrupt_loss(monkeypatch, step, corrupt)
    assert "lower --model.lr" in cli("fit", *tiny_run_args, *flags, "--run_dir", "run", status=1).err
    for name in ("last", "best"):
        assert read_checkpoint("run", name)["global_step"] == 5
        assert all(tensor.isfinite().all() for tensor in read_checkpoint("run", name)["state_dict"].values())


def test_out_of_memory_error_suggests_low_memory_config(cli, tiny_run_args, monkeypatch):
    corrupt_loss(monkeypatch, 0, lambda loss: torch.empty(2**60, dtype=torch.uint8))
    assert "--config low_memory" in cli("fit", *tiny_run_args, status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_failed_checkpoint_write_is_reported_and_run_resumes_exactly(
    cli, tiny_run_args, monkeypatch, error_code
):
    fsync = os.fsync
    partial_files = []

    def fail_second_write(descriptor):
        partial_files.extend(Path("run").rglob(".last.ckpt.partial"))
        if len(partial_files) > 1:
            raise OSError(error_code, os.strerror(error_code))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_second_write)
        assert os.strerror(error_code) in cli("fit", *tiny_run_args, "--run_dir", "run", status=1).err
    assert read_checkpoint("run")["global_step"] == 5
    for name in ("run", "reference"):
        cli("fit", *tiny_run_args, "--run_dir", name)
    assert have_same_weights("run", "reference")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "worker_count", "message"),
    [
        ({"kill_worker": True}, 1, "a loader worker was killed"),
        ({"remove": "data/red"}, 1, "was moved or changed while in use"),
        ({"remove": "data/red"}, 0, "was moved or changed while in use"),
    ],
)
def test_killed_worker_or_deleted_image_prints_error_and_resume_command(faults, worker_count, message):
    write_classes(Path("data"), count=20)
    data_flags = ["--data.source", "data", "--data.image_size", 8, "--data.augment.crop_scale", 0.5]
    fit = [
        "fit",
        *TINY_RUN_ARGS,
        *data_flags,
        "--data.num_workers",
        worker_count,
        "--trainer.max_epochs",
        9,
        *processes.FAULT_INJECTOR_ARGS,
    ]
    output = processes.run_process(*fit, step=5, signals=[], status=1, **faults)
    assert message in output
    assert "Resume with" in output


def test_only_dead_worker_errors_are_suppressed_in_loader_finalizer(monkeypatch):
    class Loader(str):
        def __del__(self):
            raise RuntimeError(str(self))

    reported_errors = []
    monkeypatch.setattr(
        "sys.unraisablehook", lambda unraisable: reported_errors.append(str(unraisable.exc_value))
    )
    with translate_exceptions(None):
        Loader("DataLoader worker (pid 1) is killed by signal: Killed.")
        Loader("another fault")
    assert reported_errors == ["another fault"]
