"""Runs of formats 1 and 2 keep their labels, splits and groups, or stop with flags that restore them."""

import shlex
from pathlib import Path

import pytest
import torch

from tests.samples import COLORS, TINY_RUN_ARGS, read_summary, write_classes


def fit_as_format_2(cli, *layout_flags):
    """Write the run that format 2 made without flags, by giving the flags and then removing them."""
    data_args = ["--data.source", "data", "--data.image_size", 8, *layout_flags]
    cli("fit", *TINY_RUN_ARGS, *data_args, "--trainer.max_epochs", 1, "--run_dir", "run")
    for path in Path("run/checkpoints").glob("*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        checkpoint["lit_vision"]["format"] = 2
        settings = checkpoint["lit_vision"]["config"]["data"]
        settings["label_files"] = None
        for name in ("exclude", "split_column", "group_by", "label_separator"):
            del settings[name]
        torch.save(checkpoint, path)
    return read_summary("run")


def test_subdirectories_stay_ungrouped_only_for_the_runs_own_data(cli):
    write_classes(Path("data"), 3, names=[f"{color}/clip{index}" for color in COLORS for index in range(4)])
    summary = fit_as_format_2(cli, "--data.group_by", "none")
    assert f"({summary['test']['count']} images)" in cli("test", "--ckpt_path", "run").out
    Path("data").rename("moved")
    assert "--data.group_by none" in cli("test", "--ckpt_path", "run", "--data.source", "moved", status=2).err
    cli("fit", "--ckpt_path", "run", "--data.source", "moved", "--trainer.max_epochs", 2)
    assert read_summary("run")["data_fingerprint"] == summary["data_fingerprint"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "header", "layout_flags"),
    [
        ("TestImages.txt", "", ["--data.label_files", "TestImages.txt"]),
        ("labels.csv", "path,label,confidence\n", ["--data.exclude", '["labels.csv"]']),
    ],
)
def test_changed_file_selection_stops_with_restoring_flags(cli, name, header, layout_flags):
    write_classes(Path("data"), 10)
    rows = [f"{color}/{index}.png{',red,0.5' if header else ''}" for color in COLORS for index in range(2)]
    Path("data", name).write_text(header + "\n".join(rows))
    summary = fit_as_format_2(cli, *layout_flags)
    error = cli("test", "--ckpt_path", "run", status=2).err
    resume_args = ["fit", "--ckpt_path", "run", "--trainer.max_epochs", 2]
    flags = shlex.split(error.rpartition(", add ")[2])
    assert shlex.join(flags) in cli(*resume_args, status=2).err
    assert f"({summary['test']['count']} images)" in cli("test", "--ckpt_path", "run", *flags).out
    cli(*resume_args, *flags)
    assert read_summary("run")["data_fingerprint"] == summary["data_fingerprint"]
    assert read_summary("run")["data_layout"] == summary["data_layout"]


def test_class_that_was_ignored_as_masks_stops_with_exclude(cli):
    write_classes(Path("data"), 10, names=["pallet", "parcel", "shipping_label"])
    fit_as_format_2(cli, "--data.exclude", '["shipping_label"]')
    assert """--data.exclude '["**/shipping_label"]'""" in cli("test", "--ckpt_path", "run", status=2).err
