from pathlib import Path

import numpy as np
import pytest
import torch

import lit_vision
from lit_vision.commands.main import main
from lit_vision.support.errors import InputError
from tests.inference.test_predict import read_csv_rows
from tests.samples import COLORS, read_checkpoint, write_classes

OPERATING_POINT = {
    "positive_class": "red",
    "positive_index": 0,
    "target_recall": 0.9,
    "recall_confidence": 0.9,
}


@pytest.fixture(scope="module")
def other_run(tiny_run_args, tmp_path_factory):
    """Return a run with another image size than `finished_run`."""
    directory = tmp_path_factory.mktemp("other")
    assert main(["fit", *tiny_run_args, "--data.image_size", "6", "--run_dir", str(directory)]) == 0
    return directory


@pytest.fixture(autouse=True)
def write_photos(use_temporary_directory):
    write_classes(Path("photos"), count=2, seed=3)


def write_variant(run_directory, path, reverse_classes=False, **metadata):
    """Write a copy of a run's checkpoint with other metadata, or with its logits in reverse order."""
    content = read_checkpoint(run_directory, "best")
    content["lit_vision"] |= metadata
    if reverse_classes:
        content["lit_vision"]["classes"].reverse()
        for name in ("net.head.weight", "net.head.bias"):
            content["state_dict"][name] = content["state_dict"][name].flip(0)
    torch.save(content, path)
    return path


def predict_probabilities(path, **options):
    return np.array([result.probabilities for result in lit_vision.load(path).predict("photos", **options)])


@pytest.mark.parametrize("spelling", ["{} {}", "{} --ckpt_path {}", "[{},{}]"])
def test_predict_averages_members_with_different_preprocessing(cli, finished_run, other_run, spelling):
    paths = spelling.format(finished_run, other_run).split()
    cli("predict", "--ckpt_path", *paths, "--input", "photos", "--probabilities", "--flip")
    members = [predict_probabilities(run, flip=True) for run in (finished_run, other_run)]
    actual = [[float(row[f"p({name})"]) for name in COLORS] for row in read_csv_rows()]
    assert not np.allclose(*members, atol=1e-3)
    np.testing.assert_allclose(actual, np.mean(members, axis=0), atol=1e-6)


def test_scores_are_averaged_and_features_concatenated(finished_run, other_run):
    members = [lit_vision.load(run) for run in (finished_run, other_run)]
    ensemble = lit_vision.load([finished_run, other_run])
    scores = [
        [result.ood_score for result in model.predict("photos", reject_ood=True)]
        for model in [ensemble, *members]
    ]
    np.testing.assert_allclose(scores[0], np.mean(scores[1:], axis=0), atol=1e-4)
    features = ensemble.embed(iter(["photos"]))
    np.testing.assert_array_equal(features, np.hstack([member.embed("photos") for member in members]))
    assert ensemble.predict("missing.png")[0].error
    with pytest.raises(InputError, match=r"last\.ckpt has no feature summary"):
        lit_vision.load([finished_run, other_run / "checkpoints/last.ckpt"]).predict(
            "photos", reject_ood=True
        )


def test_classes_are_matched_by_name(finished_run):
    reversed_path = write_variant(finished_run, "reversed.ckpt", reverse_classes=True)
    actual = predict_probabilities([finished_run, reversed_path])
    np.testing.assert_allclose(actual, predict_probabilities(finished_run), atol=1e-6)


def test_thresholds_are_averaged(finished_run):
    paths = [
        write_variant(finished_run, f"{value}.ckpt", **OPERATING_POINT, threshold=value)
        for value in (0.2, 0.6)
    ]
    with pytest.warns(UserWarning, match="0.4; its recall has not been validated"):
        ensemble = lit_vision.load(paths)
    labels, _ = ensemble.task.predict_labels(torch.tensor([[0.41, 0.59, 0], [0.39, 0.3, 0.31]]))
    assert labels.tolist() == [0, 2]
    assert [member.task.threshold for member in ensemble.members] == [0.2, 0.6]


def test_multilabel_thresholds_are_averaged_by_class_name(finished_run):
    first = write_variant(finished_run, "first.ckpt", multi_label=True, thresholds=[0, 1, 0.2])
    second = write_variant(finished_run, "second.ckpt", True, multi_label=True, thresholds=[0.4, 1, 0])
    for result in lit_vision.load([first, second]).predict("photos"):
        assert result.labels == (("red", "blue") if result.top["blue"] >= 0.3 else ("red",))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"classes": ["red", "green", "teal"]}, "only one of them has the classes blue, teal"),
        ({"multi_label": True}, "only one of them is multi-label"),
        (OPERATING_POINT | {"threshold": 0.1}, "no target_recall, and the other target_recall 0.9 for red"),
    ],
)
def test_incompatible_members_are_rejected(cli, finished_run, metadata, message):
    other = write_variant(finished_run, "other.ckpt", **metadata)
    assert message in cli("predict", "--ckpt_path", finished_run, other, "--input", "photos", status=2).err


@pytest.mark.slow
def test_crossval_directory_is_an_ensemble_of_its_finished_folds(cli, tiny_run_args):
    cli("crossval", *tiny_run_args, "--folds", 2, "--output", "folds")
    runs = sorted(path.parent for path in Path("folds").rglob("summary.json"))
    assert len(runs) == 2
    expected = np.mean([predict_probabilities(run) for run in runs], axis=0)
    np.testing.assert_allclose(predict_probabilities("folds"), expected, atol=1e-6)
    (runs[1] / "summary.json").unlink()
    assert "have not finished: 1" in cli("predict", "--ckpt_path", "folds", "--input", "photos", status=2).err
