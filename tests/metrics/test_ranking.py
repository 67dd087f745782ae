import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import mannwhitneyu
from torch import nn
from torchmetrics.functional.classification import binary_average_precision, multiclass_auroc

from lit_vision.metrics.ranking import compute_curves
from lit_vision.modules.evaluation import Evaluator, evaluate_model
from lit_vision.modules.multilabel_task import MultilabelTask
from lit_vision.modules.task import Task
from tests.samples import read_summary


def generate_samples(sample_count, class_count, margin=1.0):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(class_count, (sample_count,), generator=generator)
    noise = torch.randn(sample_count, class_count, generator=generator)
    return noise + margin * F.one_hot(labels, class_count), labels


def compute_metrics(task, logits, labels):
    return evaluate_model(nn.Identity(), task, zip(logits.split(64), labels.split(64), strict=True)).metrics


def compute_mann_whitney_auroc(scores, is_positive):
    statistic = mannwhitneyu(scores[is_positive], scores[~is_positive]).statistic
    return statistic / int(is_positive.sum() * (~is_positive).sum())


@pytest.mark.parametrize("scale", [1, 100])
def test_two_class_metrics_handle_ties_and_saturated_probabilities(scale):
    logits, labels = generate_samples(300, 2)
    logits = logits.round()
    metrics = compute_metrics(Task(2, 0.0, None), scale * logits, labels)
    margins = logits[:, 1] - logits[:, 0]
    assert metrics["auroc"] == pytest.approx(compute_mann_whitney_auroc(margins.double(), labels == 1))
    assert metrics["average_precision"] == pytest.approx(binary_average_precision(margins, labels).item())


def test_macro_auroc_uses_calibrated_probabilities_and_skips_absent_classes():
    logits, labels = generate_samples(300, 5)
    labels = labels.clamp(max=3)
    task = Task(5, 0.0, None)
    task.temperature = 0.5
    probabilities = (logits.double() / 0.5).softmax(dim=1)
    aurocs = [compute_mann_whitney_auroc(probabilities[:, index], labels == index) for index in range(4)]
    metrics = compute_metrics(task, logits, labels)
    assert metrics["auroc"] == pytest.approx(np.mean(aurocs))
    assert "average_precision" not in metrics


def test_multilabel_auroc_is_the_mean_over_labels():
    logits, labels = generate_samples(300, 3)
    targets = F.one_hot(labels)
    aurocs = [compute_mann_whitney_auroc(logits[:, index].double(), labels == index) for index in range(3)]
    metrics = compute_metrics(MultilabelTask(3, 0.0, None), logits, targets)
    assert metrics["auroc"] == pytest.approx(np.mean(aurocs))


@pytest.mark.parametrize("class_count", [2, 200])
def test_auroc_is_omitted_for_a_single_class(class_count):
    logits, labels = generate_samples(10, class_count)
    metrics = compute_metrics(Task(class_count, 0.0, None), logits, 0 * labels)
    assert not {"auroc", "average_precision"} & metrics.keys()


@pytest.mark.parametrize("scale", [0.1, 3])
def test_many_classes_get_an_approximation_without_stored_logits(scale):
    logits, labels = generate_samples(2000, 200, margin=2)
    evaluator = Evaluator(Task(200, 0.0, None))
    evaluator.update(scale * logits, labels)
    assert all(column.ndim == 1 for column in evaluator.sample_buffer.columns.values())
    expected = multiclass_auroc(scale * logits, labels, 200).item()
    assert evaluator.compute().metrics["auroc"] == pytest.approx(expected, abs=1e-4)


def test_subsampled_roc_curve_has_the_area_of_the_auroc():
    logits, labels = generate_samples(5000, 2)
    for curve in compute_curves(F.one_hot(labels).bool(), logits.softmax(dim=1)):
        false_positive_rates, recalls = curve["roc"]
        assert len(recalls) <= 200
        assert np.trapezoid(recalls, false_positive_rates) == pytest.approx(curve["auroc"], abs=1e-3)


def test_run_reports_auroc_and_curves(finished_run):
    summary = read_summary(finished_run)
    curves = json.loads(Path(finished_run, "evidence.json").read_bytes())["curves"]
    assert summary["test"]["auroc"] == pytest.approx(np.mean([curve["auroc"] for curve in curves]))
    assert 0.5 < summary["val"]["auroc"] <= 1
    page = Path(finished_run, "report.html").read_text(encoding="utf-8")
    for title, axis_label in [("ROC", b"false positive rate"), ("Precision-recall", b"precision")]:
        assert axis_label in base64.b64decode(re.search(f'base64,([^"]+)" alt="{title} curves"', page)[1])
