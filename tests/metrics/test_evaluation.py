import copy
import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import (
    MulticlassAUROC,
    MulticlassMatthewsCorrCoef,
    MulticlassRecall,
    MultilabelAUROC,
)
from torchmetrics.functional.classification import (
    multiclass_accuracy,
    multiclass_auroc,
    multiclass_f1_score,
    multiclass_matthews_corrcoef,
    multilabel_auroc,
)

from lit_vision.data.sampler import PADDING
from lit_vision.metrics.formatting import format_metrics
from lit_vision.modules.evaluation import Evaluator, evaluate_model
from lit_vision.modules.multilabel_task import MultilabelTask
from lit_vision.modules.task import Task
from lit_vision.support.errors import InputError
from tests.samples import read_summary

CLASS_COUNT = 7


class ExtendedTask(Task):
    def build_metrics(self):
        metrics = super().build_metrics()
        metrics["auroc"] = MulticlassAUROC(self.num_classes)
        metrics["mcc"] = MulticlassMatthewsCorrCoef(self.num_classes)
        return metrics


class ExtendedMultilabelTask(MultilabelTask):
    def build_metrics(self):
        metrics = super().build_metrics()
        metrics["auroc"] = MultilabelAUROC(self.num_classes)
        return metrics


def compute_metrics(*batches):
    return evaluate_model(nn.Identity(), Task(batches[0][0].shape[1], 0.0, None), batches).metrics


def generate_samples(sample_count, multi_label=False):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(sample_count, CLASS_COUNT, generator=generator)
    if multi_label:
        labels = torch.randint(2, (sample_count, CLASS_COUNT), generator=generator, dtype=torch.int8)
        return noise + labels, labels
    labels = torch.randint(CLASS_COUNT, (sample_count,), generator=generator)
    return noise + F.one_hot(labels, CLASS_COUNT), labels


def split_batches(logits, labels):
    return zip(logits.split(16), labels.split(16), strict=True)


def test_metrics_match_manual_counts_and_ignore_padding():
    pairs = [([0, 0, 0], [0, 0, 0]), ([1, 1, 3, 2], [0, 1, 1, PADDING])]
    batches = [
        (math.log(3) * F.one_hot(torch.tensor(predictions), 4), torch.tensor(labels))
        for predictions, labels in pairs
    ]
    metrics = compute_metrics(*batches)
    assert metrics == pytest.approx(
        {
            "acc": 4 / 6,
            "balanced_acc": (3 / 4 + 1 / 2) / 2,  # class 3 is predicted, but has no samples
            "f1": (6 / 7 + 1 / 2 + 0) / 3,
            "auroc": (7 / 8 + 5 / 8) / 2,  # of classes 0 and 1, with ties counted as half
            "loss": (4 * math.log(2) + 2 * math.log(6)) / 6,
            # The optimal confidence is 2/3.
            "calibrated_loss": pytest.approx((4 * math.log(3 / 2) + 2 * math.log(9)) / 6, rel=0.01),
            "count": 6,
        }
    )
    assert metrics["acc"] == 4 / 6
    assert type(metrics["count"]) is int


@pytest.mark.parametrize(("class_count", "expected"), [(5, None), (6, 5 / 6), (10, 0.5)])
def test_top5_accuracy_requires_six_classes(class_count, expected):
    logits = torch.arange(float(class_count)).repeat(class_count, 1)
    assert compute_metrics((logits, torch.arange(class_count))).get("top5_acc") == expected


@pytest.mark.parametrize("label", [0, 1])
def test_a_single_sample_is_evaluated(label):
    metrics = compute_metrics((torch.tensor([[1.0, 0.0]]), torch.tensor([label])))
    assert (metrics["count"], metrics["acc"]) == (1, 1 - label)


def test_builtin_and_added_multiclass_metrics_match_torchmetrics():
    logits, labels = generate_samples(200)
    result = evaluate_model(
        nn.Identity(), ExtendedTask(CLASS_COUNT, 0.0, None), split_batches(logits, labels)
    )
    expected = {
        "acc": multiclass_accuracy(logits, labels, CLASS_COUNT, average="micro"),
        "top5_acc": multiclass_accuracy(logits, labels, CLASS_COUNT, average="micro", top_k=5),
        "balanced_acc": multiclass_accuracy(logits, labels, CLASS_COUNT, average="macro"),
        "f1": multiclass_f1_score(logits, labels, CLASS_COUNT),
        "auroc": multiclass_auroc(logits, labels, CLASS_COUNT),
        "mcc": multiclass_matthews_corrcoef(logits, labels, CLASS_COUNT),
        "loss": F.cross_entropy(logits, labels),
    }
    for name, value in expected.items():
        assert result.metrics[name] == pytest.approx(value.item()), name
    assert result.compute_metrics(CLASS_COUNT).items() <= result.metrics.items()


def test_multilabel_metrics_use_the_thresholds_fitted_in_the_same_pass():
    logits, labels = generate_samples(200, multi_label=True)
    evaluator = Evaluator(ExtendedMultilabelTask(CLASS_COUNT, 0.0, None))
    for batch in split_batches(logits, labels):
        evaluator.update(*batch)
    uncalibrated = evaluator.compute()
    calibrated = evaluator.compute(calibrate=True)
    assert calibrated.metrics["f1"] > uncalibrated.metrics["f1"]
    assert calibrated.compute_metrics(CLASS_COUNT).items() <= calibrated.metrics.items()
    expected_auroc = multilabel_auroc(logits, labels.long(), CLASS_COUNT)
    assert calibrated.metrics["auroc"] == pytest.approx(expected_auroc.item())


def test_an_added_metric_reaches_the_csv_summary_and_report(cli, tiny_run_args, monkeypatch):
    build_metrics = Task.build_metrics

    def build_with_auroc(task):
        metrics = build_metrics(task)
        metrics["auroc"] = MulticlassAUROC(task.num_classes)
        return metrics

    monkeypatch.setattr(Task, "build_metrics", build_with_auroc)
    cli("fit", *tiny_run_args, "--run_dir", "run")
    assert 0.5 < read_summary("run")["test"]["auroc"] <= 1
    assert "val/auroc" in Path("run/metrics.csv").read_text(encoding="utf-8")
    assert "val/auroc by optimizer step" in Path("run/report.html").read_text(encoding="utf-8")


def test_a_non_scalar_metric_is_rejected_by_name():
    evaluator = Evaluator(Task(CLASS_COUNT, 0.0, None))
    evaluator.metrics["recall"] = MulticlassRecall(CLASS_COUNT, average=None)
    evaluator.update(*generate_samples(8))
    with pytest.raises(InputError, match=r"recall .* scalar"):
        evaluator.compute()


@pytest.mark.parametrize("task_class", [Task, MultilabelTask])
def test_evaluator_supports_deepcopy_dtype_casts_and_reset(task_class):
    batch = generate_samples(50, task_class.multi_label)
    evaluator = Evaluator(task_class(CLASS_COUNT, 0.0, None))
    with torch.inference_mode():
        evaluator.update(*batch)
        expected = evaluator.compute().metrics
        assert not evaluator.state_dict()
        evaluator.reset()
    evaluator_copy = copy.deepcopy(evaluator).to(torch.bfloat16)
    assert evaluator_copy.batch_count == 0
    evaluator_copy.update(*batch)
    assert evaluator_copy.compute().metrics == expected
    evaluator_copy.compute(calibrate=True)
    assert evaluator_copy.task.temperature != evaluator.task.temperature == 1


@pytest.mark.parametrize("task_class", [Task, MultilabelTask])
def test_update_reads_no_tensor_values_on_the_host(task_class):
    """A meta tensor has no values, so it raises wherever a GPU would sync with the host."""
    logits, labels = generate_samples(8, task_class.multi_label)
    evaluator = Evaluator(task_class(CLASS_COUNT, 0.0, None))
    for _ in range(2):
        evaluator.update(logits.to("meta"), labels.to("meta"))
    assert evaluator.batch_count == 2


def test_memory_is_linear_in_the_class_count():
    class_count = 1_000_000  # a confusion matrix would take 8 TB
    logits = torch.zeros(2, class_count)
    logits[:, 3] = 1
    assert compute_metrics((logits, torch.tensor([3, 4])))["f1"] == pytest.approx(1 / 3)


def evaluate_shards(rank, world_size):
    """Return the metrics and calibration of each task, for 1 and for 41 samples."""
    results = []
    for task_class in (ExtendedTask, ExtendedMultilabelTask):
        for sample_count in (1, 41):
            logits, labels = generate_samples(sample_count, task_class.multi_label)
            shard = torch.arange(sample_count).tensor_split(world_size)[rank]
            evaluator = Evaluator(task_class(CLASS_COUNT, 0.0, None))
            if len(shard):
                evaluator.update(logits[shard], labels[shard])
            else:
                evaluator.update(logits, torch.full_like(labels, PADDING))
            result = evaluator.compute(calibrate=True)
            assert len(result.labels) == sample_count
            results.append(result.metrics | {"temperature": evaluator.task.temperature})
    return results


def run_rank(rank, directory):
    dist.init_process_group("gloo", (directory / "store").as_uri(), rank=rank, world_size=2)
    (directory / f"{rank}.json").write_text(json.dumps(evaluate_shards(rank, 2)))
    if rank == 0:
        assert compute_metrics(generate_samples(5))["count"] == 5  # without the other rank
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
def test_two_ranks_match_one_process_even_if_a_rank_has_only_padding(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected_results = evaluate_shards(0, 1)
    for rank in range(2):
        actual_results = json.loads((tmp_path / f"{rank}.json").read_text())
        for actual, expected in zip(actual_results, expected_results, strict=True):
            assert actual == pytest.approx(expected, rel=1e-6)
            assert actual["count"] == expected["count"]
            assert actual.get("acc") == expected.get("acc")


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (
            {"acc": 0.5, "auroc": 0.75, "loss": 1.0, "calibrated_loss": 0.9, "count": 1200},
            "accuracy 50.00%, AUROC 0.7500, loss 1.0000 (1,200 images)",
        ),
        ({"f1": 0.25, "map": 0.5, "count": 4}, "mAP 50.00%, macro F1 25.00% (4 images)"),
        ({"psnr": 31.25, "acc": 93.0}, "psnr 31.25, acc 93"),
        ({}, "no metrics"),
    ],
)
def test_format_metrics_accepts_any_metrics(metrics, expected):
    assert format_metrics(metrics) == expected
