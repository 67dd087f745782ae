import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy.stats import binom
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

import lit_vision
from lit_vision.commands.main import main
from lit_vision.metrics.operating_point import OperatingPoint
from lit_vision.metrics.tolerance import count_required_samples, find_tolerance_rank
from lit_vision.modules.evaluation import Evaluator
from lit_vision.modules.multilabel_task import MultilabelTask
from tests.processes import run_process
from tests.samples import TINY_RUN_ARGS, read_checkpoint, read_docs_example, read_summary, write_image

TARGET_FLAGS = ["--target_recall", "0.9", "--positive_class", "defect"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Write two classes whose redness overlaps, so that the threshold changes predictions."""
    directory = tmp_path_factory.mktemp("overlapping")
    generator = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for name, redness in [("defect", 130), ("good", 100)]:
            for index in range(30):
                pixels = generator.integers(0, 60, (8, 8, 3))
                pixels[..., 0] += int(np.clip(generator.normal(redness, 25), 0, 195))
                write_image(directory / split / name / f"{index}.png", Image.fromarray(np.uint8(pixels)))
    return directory


@pytest.fixture(scope="module")
def run_args(data_directory):
    return ["fit", *TINY_RUN_ARGS, "--data.source", str(data_directory), "--data.num_workers", "0"]


@pytest.fixture(scope="module")
def run_directory(run_args, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert main([*run_args, *TARGET_FLAGS, "--run_dir", str(directory)]) == 0
    return directory


@pytest.mark.parametrize(
    ("coverage", "confidence", "expected"), [(0.95, 0.9, 45), (0.95, 0.95, 59), (0.5, 0.75, 2)]
)
def test_required_sample_counts_match_wilks(coverage, confidence, expected):
    assert count_required_samples(coverage, confidence) == expected
    assert [find_tolerance_rank(count, coverage, confidence) for count in (expected - 1, expected)] == [0, 1]


def test_threshold_meets_the_recall_with_the_stated_confidence():
    """The probabilities are uniform, so the true recall at a threshold is one minus that threshold."""
    generator = torch.Generator().manual_seed(0)
    point = OperatingPoint("defect", 0, target_recall=0.95, recall_confidence=0.9)
    is_positive = torch.arange(2100) < 100
    recalls = [
        1 - point.fit(torch.rand(2100, generator=generator), is_positive).threshold for _ in range(500)
    ]
    expected_rate = binom.sf(1, 100, 0.05)  # of the second lowest positive, as the third would give 0.88
    assert np.mean(np.array(recalls) >= 0.95) == pytest.approx(expected_rate, abs=0.025)


def test_threshold_lies_between_separable_classes():
    probabilities = torch.cat([torch.linspace(0.9, 1, 200), torch.linspace(0, 0.1, 50)])
    point = OperatingPoint("defect", 0, target_recall=0.9).fit(probabilities, torch.arange(250) < 200)
    assert point.threshold == pytest.approx(0.5)


def test_below_the_threshold_the_most_probable_other_class_is_predicted():
    probabilities = torch.tensor([[0.1, 0.7, 0.2], [0.15, 0.8, 0.05], [0.3, 0.6, 0.1]])
    assert OperatingPoint("b", 1, threshold=0.8).predict_classes(probabilities).tolist() == [2, 1, 0]


def test_multilabel_target_replaces_only_its_own_threshold():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (400, 2), generator=generator)
    logits = torch.randn(400, 2, generator=generator) + 2 * labels - 1
    results = []
    for point in (None, OperatingPoint("b", 1, target_recall=0.98)):
        evaluator = Evaluator(MultilabelTask(2, 0.0, None))
        evaluator.task.operating_point = point
        evaluator.update(logits, labels)
        results.append(evaluator.compute(calibrate=True).predictions)
    assert torch.equal(results[0][:, 0], results[1][:, 0])
    default_recall, recall = (predictions[labels[:, 1] == 1, 1].float().mean() for predictions in results)
    assert default_recall < 0.98 <= recall


@pytest.mark.parametrize(("split", "command"), [("val", "validate"), ("test", "test")])
def test_all_commands_apply_the_stored_threshold(cli, run_directory, data_directory, split, command):
    summary = read_summary(run_directory)
    cli("predict", "--ckpt_path", run_directory, "--input", data_directory / split, "--probabilities")
    with Path("predictions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    probabilities = torch.tensor([float(row["p(defect)"]) for row in rows])
    is_detected = torch.tensor([row["label"] == "defect" for row in rows])
    is_defect = torch.arange(60) < 30
    assert torch.equal(is_detected, probabilities >= summary["threshold"])
    assert not torch.equal(is_detected, probabilities >= 0.5)
    assert all({row["label"], row["label_2"]} == {"defect", "good"} for row in rows)
    results = lit_vision.load(run_directory).predict(data_directory / split)
    assert [result.label for result in results] == [row["label"] for row in rows]

    metrics = summary[split]
    assert metrics["acc"] == pytest.approx((is_detected == is_defect).float().mean().item())
    assert metrics["auroc"] == pytest.approx(binary_auroc(probabilities, is_defect).item())
    assert metrics["average_precision"] == pytest.approx(
        binary_average_precision(probabilities, is_defect).item()
    )
    assert split == "test" or is_detected[is_defect].all()  # 30 positives allow no miss
    assert split == "test" or summary["false_positive_rate"] == int(is_detected[~is_defect].sum()) / 30
    stdout = cli(command, "--ckpt_path", run_directory).out
    assert f"accuracy {metrics['acc']:.2%}" in stdout
    assert f"defect from a probability of {summary['threshold']:.4g}" in stdout
    assert f"{summary['threshold']:.4g}" in Path(run_directory, "report.html").read_text(encoding="utf-8")


def find_detection_below_half(run_directory, data_directory):
    """Return the path of an image that is a defect only because of the threshold."""
    results = lit_vision.load(run_directory).predict(data_directory / "test")
    return Path(
        next(result.path for result in results if result.label == "defect" and result.confidence < 0.5)
    )


def test_gradcam_explains_the_class_that_the_threshold_predicts(cli, run_directory, data_directory):
    path = find_detection_below_half(run_directory, data_directory)
    arguments = ["explain", "--ckpt_path", run_directory, "--input", path, "--gradcam", True]
    for flags in ([], ["--target_class", "defect"], ["--target_class", "good"]):
        cli(*arguments, *flags)
    predicted, defect, good = (
        Path(f"heat_maps/{path.name}.{prefix}gradcam.png").read_bytes()
        for prefix in ("", "0_defect.", "1_good.")
    )
    assert predicted == defect != good


def test_recall_is_not_claimed_for_flipped_or_ensemble_predictions(cli, run_directory, data_directory):
    arguments = ["predict", "--input", data_directory / "test/good/0.png", "--ckpt_path", run_directory]
    assert "for a recall of 90%" in cli(*arguments).out
    stdout = cli(*arguments, "--flip", True).out
    assert "for a recall" not in stdout
    assert "has not been validated" in stdout
    shutil.copytree(run_directory, "copy")
    assert "for a recall" not in cli(*arguments, "copy").out


@pytest.mark.slow
def test_onnx_metadata_and_docs_example_have_the_threshold(cli, run_directory, data_directory):
    summary = read_summary(run_directory)
    stdout = cli("export", "--ckpt_path", run_directory, "--output", "model.onnx", "--ood_score", True).out
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    for name in ("threshold", "positive_class", "positive_index", "target_recall"):
        assert json.loads(metadata[name]) == summary[name]
    assert f"{summary['val']['acc']:.2%}" in stdout
    shutil.copy(find_detection_below_half(run_directory, data_directory), "photo.jpg")
    exec(read_docs_example("using.md", "onnxruntime"), example := {})
    assert example["label"] == "defect"


@pytest.mark.slow
def test_two_ranks_store_the_threshold_and_feature_summary_of_one_process(cli, run_args):
    arguments = [*run_args, *TARGET_FLAGS, "--model.class_weights", "balanced"]
    arguments += ["--data.exclude", '["train/defect/1*"]']
    cli(*arguments, "--run_dir", "single")
    run_process(*arguments, "--trainer.devices", 2, "--run_dir", "distributed")
    assert read_summary("distributed")["test"] == pytest.approx(read_summary("single")["test"], abs=1e-3)
    expected, actual = (read_checkpoint(run, "best")["lit_vision"] for run in ("single", "distributed"))
    assert actual["threshold"] == pytest.approx(expected["threshold"], abs=1e-3)
    torch.testing.assert_close(actual["feature_summary"], expected["feature_summary"], atol=1, rtol=0.01)


def test_borderline_images_of_two_classes_are_not_rejected_as_ood(run_directory):
    detector = lit_vision.load(run_directory).ood_detector
    scores = detector(torch.tensor([[0.0, 0.0], [9.0, -9.0]]), detector.references[[0, 0]])
    assert scores[0] == scores[1] < 0


def test_resume_keeps_the_target(cli, run_directory):
    shutil.copytree(run_directory, "run")
    assert "target_recall" in cli("fit", "--ckpt_path", "run", "--target_recall", 0.8, status=2).err
    cli("fit", "--ckpt_path", "run", "--trainer.max_epochs", 3)
    metadata = read_checkpoint("run")["lit_vision"]
    assert (metadata["positive_class"], metadata["target_recall"]) == ("defect", 0.9)
    assert metadata["threshold"] != read_checkpoint(run_directory)["lit_vision"]["threshold"]
    assert read_summary("run")["threshold"] == read_checkpoint("run", "best")["lit_vision"]["threshold"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target_recall", 0.95, "--positive_class", "defect"], "needs 45 validation images of defect"),
        (["--target_recall", 0.9], "needs --positive_class, one of defect, good"),
        (["--positive_class", "defects"], "did you mean defect?"),
        (["--target_recall", 95], "target_recall must be between"),
        (["--monitor", "val/auc", "--monitor_mode", "max"], "does not log --monitor val/auc"),
        (["--model.class_weights", "balanced", "--data.balance", True], "twice"),
    ],
)
def test_invalid_settings_are_rejected_before_the_run_starts(cli, run_args, flags, message):
    assert message in cli(*run_args, *flags, "--run_dir", "run", status=2).err
    assert not Path("run/config.yaml").exists()


def test_evaluation_rejects_another_target(cli, run_directory):
    result = cli("test", "--ckpt_path", run_directory, "--target_recall", 0.5, status=2)
    assert "uses the checkpoint's target_recall" in result.err
