import csv
import shutil
from pathlib import Path

import pytest
import torch
from lightning import Trainer

import lit_vision
from lit_vision import ImageData, ViTClassifier
from lit_vision.metrics.calibration import compute_calibration_error
from lit_vision.modules.evaluation import Evaluator
from lit_vision.modules.task import Task
from tests.samples import PROJECT_ROOT, generate_image, read_summary, write_image


def calibrate_task(logits, labels):
    evaluator = Evaluator(Task(logits.shape[1], 0, None))
    evaluator.update(logits, labels)
    evaluator.compute(calibrate=True)
    return evaluator.task


@pytest.mark.parametrize("temperature", [0.06, 0.3, 0.9, 2.5])
def test_calibration_recovers_the_sampling_temperature(temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(20_000, 10, generator=generator)
    labels = logits.softmax(dim=1).multinomial(1, generator=generator)[:, 0]
    assert calibrate_task(logits * temperature, labels).temperature == pytest.approx(temperature, rel=0.03)


@pytest.mark.parametrize(("count", "low", "high"), [(2, 0.7, 0.9), (10, 0.9, 0.97), (200, 0.99, 0.999)])
def test_confidence_on_separable_samples_grows_with_their_count(count, low, high):
    labels = torch.arange(count) % 2
    logits = 2 * torch.eye(2)[labels]
    assert low < calibrate_task(logits, labels).compute_probabilities(logits).max() < high


def test_temperature_is_one_for_constant_logits():
    assert calibrate_task(torch.zeros(6, 3), torch.arange(6) % 3).temperature == 1


def test_calibration_error_matches_a_manual_computation():
    confidences = torch.tensor([0.5, 0.5, 0.9, 1.0])
    is_correct = torch.tensor([True, True, False, True])
    assert compute_calibration_error(confidences, is_correct) == pytest.approx((2 * 0.5 + 0.9) / 4)


def test_predict_uses_the_best_checkpoints_temperature_and_marks_low_confidence(cli, tiny_run_args):
    cli("fit", *tiny_run_args, "--model.label_smoothing", 0.6, "--trainer.max_epochs", 5, "--run_dir", "run")
    predictor = lit_vision.load("run")
    assert predictor.model.task.temperature == read_summary("run")["temperature"] < 0.7
    write_image(Path("new/color.png"), generate_image(0, 500))
    write_image(Path("new/gray.png"), generate_image(0, 501).convert("L"))
    calibrated = predictor("new")
    predictor.model.task.temperature = 1
    uncalibrated = predictor("new")
    assert [prediction.label for prediction in uncalibrated] == [
        prediction.label for prediction in calibrated
    ]
    assert uncalibrated[0].confidence < 0.7 < 0.8 < calibrated[0].confidence
    for _ in range(2):  # the second call replaces the output of the first
        cli("predict", "--ckpt_path", "run", "--input", "new", "--min_confidence", 0.8)
    with Path("predictions.csv").open(newline="", encoding="utf-8") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["ok", "unsure"]
    assert "before calibration it is" in Path("run/report.html").read_text(encoding="utf-8")


def test_a_plain_trainer_calibrates_in_fit_but_not_in_validate(tiny_data):
    data = ImageData(str(tiny_data), batch_size=12)
    model = ViTClassifier.for_data(data, patch_size=2, width=16, depth=1, heads=2, lr=1e-2)
    trainer_args = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(**trainer_args).validate(model, data, verbose=False)
    assert model.task.temperature == 1
    Trainer(max_epochs=2, **trainer_args).fit(model, data)
    assert model.task.temperature != 1


def test_a_format_1_checkpoint_has_temperature_one():
    shutil.copytree(PROJECT_ROOT / "tests/checkpoint/format_1", "old")
    assert lit_vision.load("old/run").model.task.temperature == 1
