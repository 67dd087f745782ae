import csv
import shutil
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lit_vision
from lit_vision import ImageData
from lit_vision.commands.main import main
from lit_vision.data.splits.folds import assign_folds
from lit_vision.data.splits.holdout import SplitInputs
from lit_vision.data.splits.lineage import EMPTY_LINEAGE
from lit_vision.experiments import crossval_probe, launcher
from lit_vision.experiments.crossval import _pool_results
from lit_vision.modules.evaluation import evaluate_model
from lit_vision.modules.task import Task
from tests.samples import (
    COLORS,
    TINY_RUN_ARGS,
    generate_image,
    read_checkpoint,
    read_summary,
    write_classes,
    write_image,
)

PROBE_ARGS = ["--model", "TimmClassifier", "--model.name", "test_resnet", "--model.pretrained", "false"]


@pytest.fixture(autouse=True)
def launched_runs(monkeypatch):
    run_directories = []

    def fit_in_process(run, environment):
        run_directories.append(run.directory.path)
        return main(["fit", *run.argv])

    monkeypatch.setattr(launcher, "_run_fit_subprocess", fit_in_process)
    return run_directories


@pytest.fixture
def mislabeled_data_args():
    for seed, split in enumerate(["train", "val", "test"]):
        write_classes(Path("data", split), count=15 if split == "train" else 3, seed=seed, size=(8, 8))
    write_image(Path("data/train/red/wrong.png"), generate_image(2, 99))
    return ["--data.source", "data", "--folds", 3, "--output", "out"]


def read_csv_rows(name):
    with Path("out", name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_each_image_is_evaluated_once_by_a_model_not_trained_on_it(cli, mislabeled_data_args, launched_runs):
    command = [
        "crossval",
        *TINY_RUN_ARGS,
        "--trainer.max_epochs",
        5,
        "--seed_everything",
        7,
        *mislabeled_data_args,
    ]
    cli(*command, "--index", 1)
    assert not Path("out/predictions.csv").exists()
    for _ in range(2):
        stdout = cli(*command).out
    assert [str(path) for path in launched_runs] == [f"out/data.fold={fold}/seed7" for fold in (1, 0, 2)]
    dataset_index = ImageData("data").index
    predictions = read_csv_rows("predictions.csv")
    digests = {
        dataset_index.get_name(index): digest for index, digest in enumerate(dataset_index.digests.tolist())
    }
    assert sorted(row["path"] for row in predictions) == sorted(
        name for name in digests if "/test/" not in name[-20:]
    )
    for fold in range(3):
        run = f"out/data.fold={fold}/seed7"
        fold_rows = [row for row in predictions if row["fold"] == str(fold)]
        data_state = read_checkpoint(run, "best")["ImageData"]
        used_digests = set(torch.cat([data_state["train"], data_state["val"]]).tolist())
        assert used_digests == {digests[row["path"]] for row in predictions if row not in fold_rows}
        recomputed_predictions = lit_vision.load(run)([row["path"] for row in fold_rows])
        assert [prediction.confidence for prediction in recomputed_predictions] == pytest.approx(
            [float(row["confidence"]) for row in fold_rows], abs=1e-5
        )
    top_suspect = read_csv_rows("suspects.csv")[0]
    assert (Path(top_suspect["path"]).name, top_suspect["label"], top_suspect["suggested"]) == (
        "wrong.png",
        "red",
        "blue",
    )
    assert f"{np.mean([row['label'] == row['predicted'] for row in predictions]):.2%}, 95% interval" in stdout
    assert "wrong.png" in Path("out/report.html").read_text(encoding="utf-8").partition("Suspect labels")[2]
    assert "data.folds (3 -> 4)" in cli(*command, "--folds", 4, status=2).err
    assert f"({len(fold_rows)} images)" in cli("test", "--ckpt_path", run).out


def test_probe_folds_share_one_feature_pass(cli, mislabeled_data_args, launched_runs, monkeypatch):
    torch.manual_seed(0)
    torch.save(
        lit_vision.TimmClassifier(COLORS, {"size": 32}, "test_resnet", False).net.state_dict(), "w.pth"
    )
    feature_passes = []
    extract_features = crossval_probe.extract_features
    monkeypatch.setattr(
        crossval_probe,
        "extract_features",
        lambda *args: feature_passes.append(1) or extract_features(*args),
    )
    flags = [*PROBE_ARGS, "--model.weights", "w.pth", "--data.image_size", 32, "--config", "linear_probe"]
    cli("crossval", *flags, *mislabeled_data_args)
    assert (feature_passes, launched_runs, len(read_csv_rows("predictions.csv"))) == ([1], [], 55)
    assert Path(read_csv_rows("suspects.csv")[0]["path"]).name == "wrong.png"


def test_folds_are_stratified_and_keep_groups_and_duplicates_together():
    write_classes(Path("data"), count=24)
    shutil.copy("data/red/0.png", "data/red/24.png")
    write_image(Path("data/singleton/0.png"), generate_image(0, 77))
    lines = [
        f"{path.relative_to('data')},{path.parent.name},{path.parent.name}{int(path.stem) // 2}"
        for path in Path("data").glob("*/*")
    ]
    Path("data/labels.csv").write_text("\n".join(["path,label,patient", *lines]), encoding="utf-8")
    unfolded_data = ImageData("data/labels.csv", group_column="patient")
    splits_by_key = defaultdict(set)
    for fold in range(4):
        data = ImageData("data/labels.csv", group_column="patient", fold=fold, folds=4)
        dataset_index = data.index
        splits = data.splits
        assert sorted(np.concatenate([*splits.values()])) == unfolded_data.splits.non_test_indices.tolist()
        counts = Counter(dataset_index.classes[label] for label in dataset_index.labels[splits["test"]])
        assert counts.keys() == set(COLORS)
        assert all(4 <= count <= 7 for count in counts.values())
        for split, indices in splits.items():
            for index in indices:
                splits_by_key[fold, dataset_index.groups[index]].add(split)
                splits_by_key[fold, dataset_index.digests[index]].add(split)
    assert {len(split_names) for split_names in splits_by_key.values()} == {1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--folds", 1], "folds"),
        (["--folds", 99], "fill only"),
        (["--index", 3], "between 0 and 2"),
        (["--data.fold", 1], "sets data.fold"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(
    cli, mislabeled_data_args, launched_runs, flags, message
):
    assert message in cli("crossval", *TINY_RUN_ARGS, *mislabeled_data_args, *flags, status=2).err
    assert not launched_runs


def test_user_file_is_not_replaced(cli, mislabeled_data_args):
    Path("out").mkdir()
    Path("out/suspects.csv").write_text("my notes", encoding="utf-8")
    assert "--overwrite" in cli("crossval", *TINY_RUN_ARGS, *mislabeled_data_args, status=2).err


@pytest.mark.parametrize("has_test", [True, False])
def test_final_fit_includes_validation_images_and_keeps_the_last_weights(cli, mislabeled_data_args, has_test):
    if not has_test:
        shutil.rmtree("data/test")
    flags = [
        "fit",
        *TINY_RUN_ARGS,
        "--data.source",
        "data",
        "--data.val_fraction",
        0,
        "--ema",
        0.9,
        "--run_dir",
        "run",
    ]
    assert f"55 train, 0 val, {9 * has_test} test" in cli(*flags).out
    stdout = cli(*flags, "--trainer.max_epochs", 3).out
    assert "55 train, 0 val" in stdout
    assert "no report" not in stdout
    torch.testing.assert_close(*(read_checkpoint("run", name)["state_dict"] for name in ("best", "last")))
    summary = read_summary("run")
    assert (summary["val"], summary["temperature"], summary["best_step"]) == (None, 1, 15)
    assert bool(summary["test"]) == has_test
    assert "not calibrated" in Path("run/report.html").read_text(encoding="utf-8")
    assert "no validation images" in cli("validate", "--ckpt_path", "run", status=2).err
    cli("report", "run", "run")


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.05, 3), (0.3, 18)])
def test_val_fraction_does_not_change_the_test_split(fraction, count):
    write_classes(Path("data"), count=20)
    default_splits = ImageData("data").splits
    changed_splits = ImageData("data", val_fraction=fraction).splits
    assert (changed_splits["test"].tolist(), len(changed_splits["val"])) == (
        default_splits["test"].tolist(),
        count,
    )


def test_corrected_label_changes_few_fold_assignments():
    def get_folds_by_digest():
        data = ImageData("data", test_fraction=0)
        fold_ids = assign_folds(data.splits, 5, 0, SplitInputs.from_index(data.index, EMPTY_LINEAGE))
        return dict(zip(data.index.digests.tolist(), fold_ids, strict=True))

    write_classes(Path("data"), count=60)
    original_folds = get_folds_by_digest()
    Path("data/red/7.png").rename("data/blue/corrected.png")
    assert sum(fold != original_folds[digest] for digest, fold in get_folds_by_digest().items()) <= 15


def test_folds_with_and_without_probabilities_are_pooled():
    batch = (torch.eye(2), torch.arange(2))
    result = evaluate_model(torch.nn.Identity(), Task(2, 0.0, None), [batch])
    pooled = _pool_results([result, replace(result, probabilities=None)], np.array([0, 0, 1, 1]))
    assert pooled.predictions.tolist() == [0, 1, 0, 1]
