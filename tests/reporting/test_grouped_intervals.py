"""Every command that reports an interval counts the dataset's groups."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_vision.commands.main import main
from lit_vision.experiments import launcher
from lit_vision.experiments.comparison import compare_paired_runs
from lit_vision.metrics.intervals import compute_wilson_interval
from lit_vision.metrics.predictions import Predictions, write_predictions
from lit_vision.metrics.results import MulticlassResult
from lit_vision.reporting.diagnostics import diagnose_run
from lit_vision.reporting.run_record import FinishedRun
from tests.samples import COLORS, TINY_RUN_ARGS, generate_image, write_image


@pytest.fixture(scope="module")
def grouped_run_args(tmp_path_factory):
    """Write two patients per class and split, with five images each, and return the flags of a `fit`."""
    directory = tmp_path_factory.mktemp("grouped")
    lines = ["path,label,split,patient"]
    for index in range(90):
        label = index // 10 % 3
        split = ["train", "val", "test"][index // 30]
        write_image(directory / f"{index}.png", generate_image(label, index))
        lines.append(f"{index}.png,{COLORS[label]},{split},patient{index // 5}")
    (directory / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    source_args = ["--data.source", str(directory / "labels.csv"), "--data.group_column", "patient"]
    return [*TINY_RUN_ARGS, *source_args, "--trainer.max_epochs", "6"]


@pytest.fixture(scope="module")
def grouped_run(grouped_run_args, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grouped_run")
    assert main(["fit", *grouped_run_args, "--run_dir", str(directory)]) == 0
    return directory


@pytest.fixture
def fit_in_process(monkeypatch):
    monkeypatch.setattr(launcher, "_run_fit_subprocess", lambda run, _: main(["fit", *run.argv]))


def read_headline(path):
    """Return a page's lower bound as a fraction, and the description of its samples."""
    match = re.search(
        r"95% interval ([\d.]+)% to [\d.]+%, on ([^<]*)", Path(path).read_text(encoding="utf-8")
    )
    return float(match[1]) / 100, match[2]


def replace_test_predictions(run, labels, predicted_labels, group_hashes):
    confidences = torch.full([len(labels)], 0.98)
    result = MulticlassResult(
        {}, torch.tensor(labels), torch.tensor(predicted_labels), confidences, confidences, confidences
    )
    run.predictions["test"] = Predictions(np.arange(len(labels))[::-1], result, group_hashes)
    return result


def test_fit_and_test_report_the_same_interval_over_groups(cli, grouped_run):
    lower_bound, description = read_headline(grouped_run / "report.html")
    assert description == "30 images in 6 groups"
    assert FinishedRun(grouped_run).metrics["acc"] == 1
    assert lower_bound < compute_wilson_interval(1, 6)[0]
    cli("test", "--ckpt_path", grouped_run, "--output", "test.html")
    assert read_headline("test.html") == (lower_bound, description)


def test_group_names_are_stored_as_hashes(grouped_run):
    with np.load(grouped_run / "outcomes.npz") as arrays:
        for split in ("val", "test"):
            assert arrays[f"{split}/group_hashes"].dtype == np.int64
            assert np.unique_counts(arrays[f"{split}/group_hashes"]).counts.tolist() == [5] * 6


def test_run_without_stored_groups_opens_and_uses_the_groups_of_the_other_run(cli, grouped_run):
    shutil.copytree(grouped_run, "old")
    predictions = FinishedRun(grouped_run).predictions
    write_predictions(
        Path("old/outcomes.npz"),
        {split: values._replace(group_hashes=None) for split, values in predictions.items()},
    )
    cli("report", "old")
    assert read_headline("report.html")[1] == "30 images"
    assert "points, on 6 groups; not significant" in cli("report", "old", grouped_run).out
    assert "on 30 images in 6 groups" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("group_hashes", "is_significant"), [(None, True), (np.arange(200) // 20 + 1, False)]
)
def test_errors_in_one_group_are_not_a_significant_difference(grouped_run, group_hashes, is_significant):
    candidate_run = FinishedRun(grouped_run)
    baseline_run = FinishedRun(grouped_run)
    replace_test_predictions(candidate_run, [0] * 200, [1] * 20 + [0] * 180, group_hashes)
    replace_test_predictions(baseline_run, [0] * 200, [0] * 200, group_hashes)
    assert compare_paired_runs([candidate_run], [baseline_run], "test").is_significant == is_significant


@pytest.mark.parametrize(
    ("group_hashes", "expected_titles"),
    [
        (None, ["Low recall on a rare class", "Overconfidence"]),
        (np.arange(160) // 20 + 1, []),
    ],
)
def test_errors_in_one_group_give_no_finding(grouped_run, group_hashes, expected_titles):
    run = FinishedRun(grouped_run)
    labels = [0] * 60 + [1] * 60 + [2] * 40
    result = replace_test_predictions(run, labels, labels[:140] + [0] * 20, group_hashes)
    run.summary["warnings"] = []
    run.metrics |= {"acc": 140 / 160, "count": 160}
    run.report_data = result.compute_statistics() | {"train_counts": [500, 500, 40]}
    assert [finding.title for finding in diagnose_run(run)] == expected_titles


def test_findings_about_curves_use_the_validation_design_effect(grouped_run):
    run = FinishedRun(grouped_run)
    run.summary["warnings"] = []
    run.rows[run.summary["steps"]] |= {"train/acc": "1", "val/acc": "0.65"}
    assert "Overfitting" not in dict(diagnose_run(run))
    del run.summary["val_design_effect"]
    assert "Overfitting" in dict(diagnose_run(run))


def test_crossval_counts_groups(cli, grouped_run_args, fit_in_process):
    stdout = cli("crossval", *grouped_run_args, "--folds", 2, "--data.val_fraction", 0, "--output", "out").out
    assert "(60 images in 12 groups)" in stdout
    lower_bound, description = read_headline("out/report.html")
    assert description == "60 images in 12 groups"
    assert lower_bound < compute_wilson_interval(1, 12)[0]


def test_sweep_counts_groups(cli, grouped_run_args, fit_in_process):
    grid_args = ["--grid", "{model.lr: [1e-6, 1e-2]}", "--trainer.max_epochs", 1]
    stdout = cli("sweep", *grouped_run_args, *grid_args, "--output", "out").out
    assert "The validation intervals count 6 groups." in stdout
    assert "The test intervals count 6 groups." in Path("out/report.html").read_text(encoding="utf-8")
