"""Commands preserve the user's files, and tolerate I/O errors and truncated files."""

import csv
import errno
import os
import shutil
from pathlib import Path

import pytest

from lit_vision import ImageData
from lit_vision.support.output_manifest import MANIFEST_NAME
from lit_vision.support.outputs import OutputWriter
from tests.processes import FAULT_INJECTOR_ARGS
from tests.samples import (
    TINY_RUN_ARGS,
    generate_image,
    have_same_weights,
    read_checkpoint,
    read_metrics,
    read_summary,
    write_classes,
)

SMALL_IMAGE_ARGS = [*TINY_RUN_ARGS, "--data.image_size", 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict --ckpt_path run --input a.png --output out/x.csv", "x.csv"),
        ("explain --ckpt_path run --input a.png --output out", "a.png.rollout.png"),
        ("export --ckpt_path run --output out/x.onnx", "x.onnx"),
        ("audit --source images --output out/x.json", "x.json"),
        ("report run --output out/x.html", "x.html"),
        ("test --ckpt_path run --output out/x.html", "x.html"),
    ],
)
def test_command_replaces_unrecorded_or_edited_file_only_with_overwrite(cli, finished_run, command, name):
    shutil.copytree(finished_run, "run")
    write_classes(Path("images"))
    generate_image(0, 0).save("a.png")
    output_path = Path("out", name)
    output_path.parent.mkdir()
    user_content = b"path,label\na.png,red\n"
    output_path.write_bytes(user_content)
    assert "--overwrite true" in cli(*command.split(), status=2).err
    assert output_path.read_bytes() == user_content

    cli(*command.split(), "--overwrite", "true")
    cli(*command.split())
    assert output_path.read_bytes() != user_content

    edited_content = output_path.read_bytes() + b"\r\n"
    output_path.write_bytes(edited_content)
    assert "--overwrite true" in cli(*command.split(), status=2).err
    assert output_path.read_bytes() == edited_content


def test_run_files_and_user_files_are_not_replaced_by_other_outputs(cli, finished_run, tiny_run_args):
    shutil.copytree(finished_run, "run")
    generate_image(0, 0).save("a.png")
    cli("predict", "--ckpt_path", "run", "--input", "a.png", "--output", "run/metrics.csv", status=2)
    cli("audit", "--source", "shapes", "--output", "run/summary.json", status=2)
    cli("report", "run", finished_run, "--output", "run/report.html", status=2)
    cli("report", finished_run, "--output", "run/report.html", status=2)
    cli("report", "run", "--output", "run/report.html")
    cli("report", "run", finished_run, "--output", "run/report.html", status=2)
    Path("results.csv").write_text("user notes")
    assert "results.csv exists" in cli("sweep", *tiny_run_args, "--output", ".", status=2).err


def test_predictions_used_as_training_data_or_resaved_are_not_replaced(cli, finished_run):
    write_classes(Path("images"), count=10)
    cli("predict", "--ckpt_path", finished_run, "--input", "images")
    cli("fit", *SMALL_IMAGE_ARGS, "--data.source", "predictions.csv", "--run_dir", "student")
    for overwrite in ("false", "true"):
        flags = ["--ckpt_path", "student", "--input", "images", "--overwrite", overwrite]
        assert "was trained on" in cli("predict", *flags, status=2).err
    rows = list(csv.reader(Path("predictions.csv").read_text().splitlines()))
    with Path("predictions.csv").open("w", newline="") as file:  # A spreadsheet drops the quotes.
        csv.writer(file).writerows(rows)
    cli("predict", "--ckpt_path", finished_run, "--input", "images", status=2)


def test_label_corrected_in_text_editor_is_not_replaced(cli, finished_run):
    generate_image(0, 0).save("a.png")
    command = ["predict", "--ckpt_path", finished_run, "--input", "a.png"]
    cli(*command)
    path = Path("predictions.csv")
    corrected_content = path.read_bytes().replace(b'"red"', b'"pink"')
    assert corrected_content != path.read_bytes()
    path.write_bytes(corrected_content)
    assert "--overwrite true" in cli(*command, status=2).err
    assert path.read_bytes() == corrected_content


def test_concurrent_csv_writers_do_not_interleave_rows():
    def generate_slow_rows():
        yield from [["slow"]] * 5000
        OutputWriter("predict").write_csv(Path("both.csv"), ["writer"], [["fast"]] * 9000)
        yield ["slow"]

    OutputWriter("predict").write_csv(Path("both.csv"), ["writer"], generate_slow_rows())
    assert Path("both.csv").read_text().split() == ["writer", *['"slow"'] * 5001]
    assert sorted(os.listdir()) == [MANIFEST_NAME, "both.csv"]  # noqa: PTH208


def test_fit_completes_and_keeps_rows_when_metrics_csv_is_locked(cli, tiny_run_args, monkeypatch):
    replace_file = os.replace

    def replace_unless_locked(source, target):
        if Path(target).name == "metrics.csv":
            raise PermissionError(errno.EACCES, "in use by another process")
        replace_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_unless_locked)
        assert cli("fit", *tiny_run_args, "--run_dir", "run").out.count("cannot write a log") == 1
    assert read_checkpoint("run")["global_step"] == 10
    cli("fit", "--ckpt_path", "run", "--trainer.max_epochs", 3)
    assert [row["step"] for row in read_metrics("run")] == [5, 10, 15]


@pytest.mark.parametrize(
    "patch_target",
    [
        "tensorboard.summary.writer.record_writer.RecordWriter.write",
        "lightning.fabric.loggers.csv_logs._ExperimentWriter.save",
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_fit_completes_when_logger_raises_enospc(cli, tiny_run_args, monkeypatch, patch_target):
    def raise_disk_full(*_):
        if Path("run/checkpoints").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(patch_target, raise_disk_full)
    logger = "{class_path: CSVLogger, init_args: {save_dir: custom_logs}}"
    cli("fit", *tiny_run_args, "--trainer.logger", logger, "--run_dir", "run")
    assert read_summary("run")["steps"] == 10


def test_outputs_inside_data_directory_are_not_scanned_as_data(cli):
    write_classes(Path(), count=10)
    cli("fit", *SMALL_IMAGE_ARGS, "--data.source", ".", "--samples", 3)
    (run_directory,) = Path("runs").glob("*/*")
    cli("explain", "--ckpt_path", run_directory, "--input", "red/0.png")
    assert (ImageData(".").classes, len(ImageData(".").index)) == (["blue", "green", "red"], 30)
    assert "(3 images)" in cli("test", "--ckpt_path", run_directory).out
    cli("predict", "--ckpt_path", run_directory, "--input", run_directory / "samples")


@pytest.mark.slow
@pytest.mark.parametrize("is_finished", [False, True])
def test_fit_resumes_when_best_checkpoint_is_truncated(cli, tiny_run_args, monkeypatch, is_finished):
    cli("fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--run_dir", "uninterrupted")
    with monkeypatch.context() as patch:
        patch.setenv("FAULT_INJECTION", "{}" if is_finished else '{"step": 6, "signals": ["SIGTERM"]}')
        cli("fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--run_dir", "run", status=0 if is_finished else 143)
    os.truncate("run/checkpoints/best.ckpt", 900)
    assert "is truncated" in cli("fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--run_dir", "run").out
    assert have_same_weights("run", "uninterrupted")
    assert read_checkpoint("run", "best")["global_step"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_cache_files_are_rebuilt(cli, tiny_run_args, monkeypatch, tmp_path, kept_fraction):
    monkeypatch.setenv("LIT_VISION_CACHE", str(tmp_path / "cache"))
    cli("fit", *tiny_run_args, "--run_dir", "before")
    for path in Path("cache").glob("*/*"):
        content = path.read_bytes()
        path.unlink()  # Unlinking keeps existing memory maps of the file valid.
        path.write_bytes(content[: int(kept_fraction * len(content))])
    cli("fit", *tiny_run_args, "--run_dir", "after")
    assert have_same_weights("before", "after")
