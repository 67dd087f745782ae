"""The `sweep` command: planning, launching, resuming and ranking."""

import csv
import os
import re
import signal
import statistics
import time
from pathlib import Path

import pytest

from lit_vision.commands.main import main
from lit_vision.experiments import launcher
from tests import processes
from tests.samples import TINY_RUN_ARGS, read_summary, write_classes

GRID_ARGS = ["--grid", "{model.lr: [1e-5, 1e-2]}", "--seeds", "[0, 1]"]


@pytest.fixture
def launched_runs(monkeypatch):
    """Train a sweep's runs in this process, for speed, and return the list of their directories."""
    run_directories = []

    def fit_in_process(run, environment):
        run_directories.append(str(run.directory.path))
        return main(["fit", *run.argv])

    monkeypatch.setattr(launcher, "_run_fit_subprocess", fit_in_process)
    return run_directories


def read_results(output_directory="out"):
    with Path(output_directory, "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_runs_launched_by_index_join_one_table_ranked_by_validation(cli, tiny_run_args, launched_runs):
    cli("sweep", *tiny_run_args, *GRID_ARGS, "--output", "out", "--index", 2)
    assert launched_runs == ["out/model.lr=0.01/seed0"]
    assert not Path("out/results.csv").exists()
    for _ in range(2):
        stdout = cli("sweep", *tiny_run_args, *GRID_ARGS, "--output", "out").out
    assert len(launched_runs) == 4
    best_row, worst_row = read_results()
    assert (best_row["model.lr"], worst_row["model.lr"], worst_row["seeds"]) == ("0.01", "1e-05", "2")
    losses = [read_summary(f"out/model.lr=0.01/seed{seed}")["val"]["loss"] for seed in (0, 1)]
    assert float(best_row["val_loss_mean"]) == pytest.approx(statistics.mean(losses), abs=1e-6)
    assert float(best_row["val_loss_std"]) == pytest.approx(abs(losses[0] - losses[1]) / 2**0.5, abs=1e-6)
    assert "Ranked by val/acc" in stdout
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "Settings, ranked by validation" in page
    assert 'model.lr=0.01/seed1</td><td class="name">1</td><td class="name">0.01</td></tr>' in page


@pytest.mark.slow
@pytest.mark.parametrize("name", ["results.csv", "results.tex", "curves.pdf", "report.html"])
def test_edited_result_file_requires_overwrite(cli, tiny_run_args, launched_runs, name):
    command = ["sweep", *tiny_run_args, "--output", "out"]
    cli(*command)
    path = Path("out", name)
    edited_content = path.read_bytes() + b"\r\n"
    path.write_bytes(edited_content)
    assert f"{name} exists" in cli(*command, "--seeds", "[0, 1]", status=2).err
    assert path.read_bytes() == edited_content
    assert len(launched_runs) == 1
    cli(*command, "--overwrite", "true")
    assert path.read_bytes() != edited_content


def test_failed_run_does_not_stop_remaining_runs(cli, tiny_run_args, launched_runs):
    stderr = cli(
        "sweep", *tiny_run_args, "--grid", "{model.lr: [1e30, 1e-2]}", "--output", "out", status=1
    ).err
    assert "1 of 2 runs failed" in stderr
    assert [(row["rank"], row["seeds"]) for row in read_results()] == [("1", "1"), ("", "0")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid", "{model.patch_size: [2, 3]}"], "with model.patch_size 3: image_size 8"),
        (["--grid", "{model.lrr: [1]}"], "lrr"),
        (["--grid", "{trainer.precision: [32, 16-mixed]}"], "needs a GPU"),
        (["--grid", "{model.lr: 1e-3}"], "needs a list"),
        (["--grid", "{model.lr: [1e-3, 0.001]}"], "the same settings"),
        (["--grid", "{data.split_seed: [0, 1]}"], "cannot be ranked"),
        (["--seed_everything", 3], "use --seeds"),
        (["--seeds", "[1, 1]"], "twice"),
        (["--data.val_fraction", 0], "ranked by validation"),
        (["--baseline", "{model.lr: 1}"], "not in the grid"),
        (["--index", 1], "between 0 and 0"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(cli, tiny_run_args, launched_runs, flags, message):
    assert message in cli("sweep", *tiny_run_args, "--output", "out", *flags, status=2).err
    assert not launched_runs
    assert not Path("out").exists()


def test_existing_run_with_different_settings_code_or_data_is_rejected(
    cli, launched_runs, tmp_path, monkeypatch
):
    write_classes(Path("data"), count=8, size=(8, 8))
    code = "from torch.nn.functional import cross_entropy as loss\n"
    Path("swept_loss.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    command = [
        "sweep",
        *TINY_RUN_ARGS,
        "--data.source",
        "data",
        "--model.loss",
        "swept_loss.loss",
        "--output",
        "out",
    ]
    cli(*command)
    command += ["--seeds", "[0, 1]"]
    assert "trainer.max_epochs (2 -> 3)" in cli(*command, "--trainer.max_epochs", 3, status=2).err
    Path("swept_loss.py").write_text(code + "changed = True")
    assert "before a change to swept_loss.py" in cli(*command, status=2).err
    Path("swept_loss.py").write_text(code)
    Path("data/red/0.png").unlink()
    assert "differ: the data" in cli(*command, status=2).err
    assert len(launched_runs) == 1


@pytest.mark.slow
def test_grid_can_be_extended_after_comment_edits_and_accepted_code_changes(
    cli, tiny_run_args, launched_runs, monkeypatch
):
    source_path = Path("custom_loss.py")
    source_path.write_text(
        "from torch.nn.functional import cross_entropy\ndef compute_loss(x, y): return cross_entropy(x, y)\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    command = [
        "sweep",
        *tiny_run_args,
        "--model.loss",
        "custom_loss.compute_loss",
        "--output",
        "out",
        "--grid",
    ]
    cli(*command, "{model.lr: [1e-2]}")
    source_path.write_text(
        source_path.read_text().replace(": return", ':\n    """Plain."""\n    # a comment\n    return')
    )
    cli(*command, "{model.lr: [1e-2, 3e-3]}")
    assert [row["note"] for row in read_results()] == ["", ""]
    source_path.write_text(source_path.read_text() + "alias = compute_loss\n")
    assert "--accept_changes" in cli(*command, "{model.lr: [1e-2, 1e-3]}", status=2).err
    cli(*command, "{model.lr: [1e-2, 1e-3]}", "--accept_changes", "true")
    notes = {row["model.lr"]: row["note"] for row in read_results()}
    assert notes == {"0.01": "run before a change to custom_loss.py", "0.001": ""}
    assert len(launched_runs) == 3


@pytest.mark.slow
def test_rows_are_compared_with_the_baseline(cli, tiny_run_args, launched_runs):
    grid = ["--grid", "{model.lr: [1e-6, 1e-2, 1.1e-2]}", "--seeds", "[0, 1]", "--trainer.max_epochs", 4]
    stdout = cli("sweep", *tiny_run_args, *grid, "--baseline", "{model.lr: 1e-2}", "--output", "out").out
    rows = {row["model.lr"]: row for row in read_results()}
    low_lr_row = rows["1e-06"]
    baseline_row = rows["0.01"]
    for prefix, split in [("", "val"), ("test_", "test")]:
        expected_difference = float(low_lr_row[f"{split}_acc_mean"]) - float(
            baseline_row[f"{split}_acc_mean"]
        )
        low, mean, high = (
            float(low_lr_row[f"{prefix}difference{suffix}"]) for suffix in ("_low", "", "_high")
        )
        assert low < mean == pytest.approx(expected_difference, abs=1e-5)
        assert mean < min(0, high)
    assert float(baseline_row["difference"]) == 0
    assert float(low_lr_row["val_acc_seed1"]) == pytest.approx(
        read_summary("out/model.lr=1e-06/seed1")["val"]["acc"], abs=1e-6
    )
    assert float(low_lr_row["parameters"]) == read_summary("out/model.lr=1e-06/seed1")["parameters"]
    assert re.search(
        r"baseline \(model.lr 0.01\) does not differ significantly from: .*model.lr 0.011", stdout
    )
    latex = Path("out/results.tex").read_text(encoding="utf-8")
    assert r"test\_difference" in latex
    assert r"100.00\% $\pm$ 0.00\%" in latex
    assert Path("out/curves.pdf").read_bytes().startswith(b"%PDF")
    stdout = cli("report", *Path("out").glob("model.lr=0.01*/seed*")).out
    assert re.search(r"\(2 seeds\), in test accuracy: \+0.00 .* not significant", stdout)


@pytest.mark.slow
def test_run_prints_one_line_and_writes_its_output_to_fit_log(cli, tiny_run_args):
    stdout = cli("sweep", *tiny_run_args, "--output", "out").out
    assert re.search(r"Run 0 +out/recipe/seed0: val \d+", stdout)
    assert "Epoch" not in stdout
    assert "Epoch 2/2" in Path("out/recipe/seed0/fit.log").read_text(encoding="utf-8")


@pytest.mark.slow
def test_resumed_sweep_matches_uninterrupted_sweep(tiny_run_args):
    command = ["sweep", *tiny_run_args, *GRID_ARGS, "--trainer.max_epochs", 12, "--output"]
    interruptions = [("1e-05/seed1", signal.SIGKILL, -9), ("0.01/seed0", signal.SIGINT, 130)]
    for run_name, signal_number, expected_status in interruptions:
        process = processes.start_process(*command, "resumed")
        checkpoint_path = Path(f"resumed/model.lr={run_name}/checkpoints/last.ckpt")
        while process.poll() is None and not checkpoint_path.exists():
            time.sleep(0.01)
        send_signal = os.killpg if signal_number == signal.SIGKILL else os.kill
        send_signal(process.pid, signal_number)
        processes.wait_for_process(process, expected_status)
    processes.run_process(*command, "resumed")
    processes.run_process(*command, "uninterrupted")
    resumed_rows = [row | {"seconds": ""} for row in read_results("resumed")]
    expected_rows = [row | {"seconds": ""} for row in read_results("uninterrupted")]
    assert resumed_rows == expected_rows
