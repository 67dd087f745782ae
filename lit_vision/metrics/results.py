"""The result of evaluating a split: its metrics, and the prediction for each sample."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_vision.metrics.calibration import compute_calibration_error
from lit_vision.metrics.intervals import compute_score_interval
from lit_vision.metrics.multiclass import BalancedAccuracy, MacroF1
from lit_vision.metrics.multilabel import compute_average_precisions, compute_multilabel_metrics
from lit_vision.metrics.ranking import compute_curves, to_target_matrix

CONFIDENCE_BIN_EDGES = (0.0, 0.4, 0.6, 0.8, 0.9, 0.99, 1.0)
CONFIDENCE_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
MAX_PROBABILITY_CLASSES = 20  # checkpoints store a result, so its size is limited


class ClassMetrics(NamedTuple):
    """One row of a per-class table."""

    name: str
    support: int
    true_positives: int
    predicted_count: int
    most_confused_with: str | None = None  # multi-class only
    average_precision: float | None = None  # multi-label only

    @property
    def recall(self) -> float | None:
        return self.true_positives / self.support if self.support else None

    @property
    def precision(self) -> float | None:
        return self.true_positives / self.predicted_count if self.predicted_count else None


@dataclass(frozen=True)
class Result(ABC):
    """Each tensor has one row for each sample, in the split's order."""

    metrics: dict[str, float]
    labels: Tensor
    predictions: Tensor
    confidences: Tensor  # of the predictions, at the model's temperature

    @property
    def is_correct(self) -> Tensor:
        return self.labels == self.predictions

    @property
    def sample_scores(self) -> Tensor:
        """Per-sample values whose mean is the primary metric, and whose variance gives its uncertainty."""
        return self.is_correct.double()

    @property
    def error_confidences(self) -> Tensor:
        """The confidence of each misclassified sample's error, by which the report ranks them."""
        return self.confidences

    @abstractmethod
    def compute_metrics(self, num_classes: int) -> dict[str, float]:
        """Compute the built-in metrics that need no logits, as for the pooled folds of a cross-validation."""

    @abstractmethod
    def compute_statistics(self) -> dict[str, Any]:
        """Compute the per-class and confidence statistics, under the keys that evidence.json stores."""

    @staticmethod
    @abstractmethod
    def read_class_metrics(statistics: Mapping[str, Any], classes: list[str]) -> list[ClassMetrics]:
        """Return a row for each class from the output of `compute_statistics`, which may be empty."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the per-sample tensors, without the metrics."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @staticmethod
    def from_state_dict(state_dict: Mapping[str, Any]) -> MulticlassResult | MultilabelResult:
        tensors: dict[str, Any] = {name: torch.as_tensor(values) for name, values in state_dict.items()}
        if tensors["labels"].ndim == 1:
            return MulticlassResult({}, **tensors)
        return MultilabelResult({}, **tensors)


@dataclass(frozen=True)
class MulticlassResult(Result):
    """Labels and predictions are class indices."""

    raw_confidences: Tensor  # at temperature 1
    label_confidences: Tensor  # the probability of each sample's label
    probabilities: Tensor | None = None  # (samples, classes), for at most MAX_PROBABILITY_CLASSES

    def compute_metrics(self, num_classes: int) -> dict[str, float]:
        values = {"acc": self.sample_scores.mean().item()}
        for name, metric_class in [("balanced_acc", BalancedAccuracy), ("f1", MacroF1)]:
            values[name] = metric_class(num_classes)(self.predictions, self.labels.long()).item()
        return values

    def compute_statistics(self) -> dict[str, Any]:
        pair_counts = Counter(zip(self.labels.tolist(), self.predictions.tolist(), strict=True))
        return {
            "confusion": [[*pair, count] for pair, count in pair_counts.items()],
            "confidence": self._compute_confidence_bins(),
            "calibration_error": compute_calibration_error(self.confidences, self.is_correct),
            "raw_calibration_error": compute_calibration_error(self.raw_confidences, self.is_correct),
            "thresholds": self._compute_selective_accuracies(),
            "curves": self._compute_curves(),
        }

    def _compute_curves(self) -> list[dict[str, Any]]:
        if self.probabilities is None:
            return []
        return compute_curves(to_target_matrix(self.labels, self.probabilities.shape[1]), self.probabilities)

    def _compute_confidence_bins(self) -> list[dict[str, float]]:
        lower_edges = torch.tensor(CONFIDENCE_BIN_EDGES[:-1])
        bin_indices = torch.bucketize(self.confidences, lower_edges, right=True) - 1
        return [
            {
                "low": CONFIDENCE_BIN_EDGES[index],
                "high": CONFIDENCE_BIN_EDGES[index + 1],
                "count": int((bin_indices == index).sum()),
                "confidence": float(self.confidences[bin_indices == index].mean()),
                "acc": float(self.sample_scores[bin_indices == index].mean()),
            }
            for index in bin_indices.unique().tolist()
        ]

    def _compute_selective_accuracies(self) -> list[dict[str, float]]:
        rows = []
        for threshold in CONFIDENCE_THRESHOLDS:
            scores = self.sample_scores[self.confidences >= threshold]
            if len(scores):
                rows.append({"threshold": threshold, "count": len(scores), "acc": float(scores.mean())})
        return rows

    @staticmethod
    def read_class_metrics(statistics: Mapping[str, Any], classes: list[str]) -> list[ClassMetrics]:
        confusion = read_confusion(statistics)
        support: Counter[int] = Counter()
        predicted_counts: Counter[int] = Counter()
        confused_with: dict[int, str] = {}
        for (label, prediction), count in confusion.most_common():
            support[label] += count
            predicted_counts[prediction] += count
            if label != prediction:
                confused_with.setdefault(label, classes[prediction])
        return [
            ClassMetrics(
                name,
                support[index],
                confusion[index, index],
                predicted_counts[index],
                confused_with.get(index),
            )
            for index, name in enumerate(classes)
        ]


@dataclass(frozen=True)
class MultilabelResult(Result):
    """Labels, predictions and probabilities have shape (samples, classes)."""

    probabilities: Tensor

    @property
    def is_correct(self) -> Tensor:
        return (self.labels == self.predictions).all(dim=1)

    @property
    def label_confidences(self) -> Tensor:
        """For each sample, the lowest probability that the model gives to one of its binary labels."""
        return torch.where(self.labels, self.probabilities, 1 - self.probabilities).amin(dim=1)

    @property
    def error_confidences(self) -> Tensor:
        return 1 - self.label_confidences

    @property
    def sample_scores(self) -> Tensor:
        """Pseudo-values of the infinitesimal jackknife, from the gradient of mAP in the sample weights."""
        with torch.inference_mode(False), torch.enable_grad():
            weights = torch.ones(len(self.labels), dtype=torch.float64, requires_grad=True)
            precisions = compute_average_precisions(self.labels.clone(), self.probabilities.clone(), weights)
            mean = precisions.sum() / self.labels.any(dim=0).sum().clamp(min=1)
            return mean.detach() + len(weights) * torch.autograd.grad(mean, weights)[0]

    def compute_metrics(self, num_classes: int) -> dict[str, float]:
        values = compute_multilabel_metrics(self.labels, self.predictions, self.probabilities)
        return {name: value.item() for name, value in values.items()}

    def compute_statistics(self) -> dict[str, Any]:
        columns = zip(
            self.labels.sum(dim=0).tolist(),
            (self.labels & self.predictions).sum(dim=0).tolist(),
            self.predictions.sum(dim=0).tolist(),
            compute_average_precisions(self.labels, self.probabilities).tolist(),
            strict=True,
        )
        rows = [
            {
                "images": support,
                "right": true_positives,
                "predicted": predicted_count,
                "average_precision": average_precision if support else None,
            }
            for support, true_positives, predicted_count, average_precision in columns
        ]
        return {
            "tags": rows,
            "interval": compute_score_interval(self.sample_scores),
            "curves": compute_curves(self.labels, self.probabilities),
        }

    @staticmethod
    def read_class_metrics(statistics: Mapping[str, Any], classes: list[str]) -> list[ClassMetrics]:
        if "tags" not in statistics:
            return [ClassMetrics(name, 0, 0, 0) for name in classes]
        return [
            ClassMetrics(name, row["images"], row["right"], row["predicted"], None, row["average_precision"])
            for name, row in zip(classes, statistics["tags"], strict=True)
        ]


def read_confusion(statistics: Mapping[str, Any]) -> Counter[tuple[int, int]]:
    """Return the sample count for each (label, prediction) pair; it is empty without a confusion matrix."""
    return Counter(
        {(label, prediction): count for label, prediction, count in statistics.get("confusion", [])}
    )
