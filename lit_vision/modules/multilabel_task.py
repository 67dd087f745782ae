"""The multi-label task: an independent binary classification for each class."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lit_vision.metrics.calibration import CalibrationLoss
from lit_vision.metrics.multilabel import DEFAULT_THRESHOLD, MultilabelMetrics, fit_threshold
from lit_vision.metrics.ranking import RANKING_METRICS
from lit_vision.metrics.results import ClassMetrics, MultilabelResult
from lit_vision.modules.task import Task


class MultilabelTask(Task):
    """Targets have shape (batch, classes), with values of 0 or 1, or between them after MixUp."""

    name = "multilabel"
    multi_label = True
    result_class = MultilabelResult
    metric_names = ("map", "f1", "exact_match", *RANKING_METRICS, "loss", "calibrated_loss")
    primary_metric = "map"
    secondary_metric = "exact_match"
    saliency_per_label = True
    thresholds: list[float] | None = None  # each class's minimum positive probability, once fitted

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        soft_targets = targets * (1 - self.label_smoothing) + self.label_smoothing / 2
        return self._compute_mean_loss(logits, soft_targets)

    def compute_sample_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits.float(), targets.float(), reduction="none")
        return losses.mean(dim=1)

    def compute_logit_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((labels - 0.5) * logits).mean(dim=1)

    def build_metrics(self) -> MetricCollection:
        """Build the metrics. Any scalar one can be added, such as `MultilabelHammingDistance`."""
        metrics: dict[str, Metric | MetricCollection] = {
            "multilabel": MultilabelMetrics(self.compute_probabilities, self.predict_labels),
            "loss": CalibrationLoss(self.compute_sample_losses, self.compute_logit_margins),
        }
        return MetricCollection(metrics, compute_groups=False)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def predict_labels(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return the multi-hot predictions, and each sample's lowest confidence in a binary prediction."""
        predictions = probabilities >= probabilities.new_tensor(self.thresholds or DEFAULT_THRESHOLD)
        return predictions, torch.where(predictions, probabilities, 1 - probabilities).amin(dim=1)

    def compute_sample_outputs(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"labels": labels, "logits": logits}

    def calibrate(self, temperature: float, sample_outputs: dict[str, Tensor]) -> None:
        super().calibrate(temperature, sample_outputs)
        probabilities = self.compute_probabilities(sample_outputs["logits"])
        labels = sample_outputs["labels"].long()
        self.thresholds = list(map(fit_threshold, probabilities.T, labels.T, strict=True))
        if self.operating_point and self.threshold is not None:
            self.thresholds[self.operating_point.positive_index] = self.threshold

    def build_result(self, metrics: dict[str, float], sample_outputs: dict[str, Tensor]) -> MultilabelResult:
        probabilities = self.compute_probabilities(sample_outputs["logits"])
        predictions, confidences = self.predict_labels(probabilities)
        labels = sample_outputs["labels"].bool()
        metrics = self._add_ranking_metrics(metrics, labels, sample_outputs["logits"])
        return MultilabelResult(metrics, labels, predictions, confidences, probabilities)

    def get_prediction_columns(self, top_k: int) -> list[str]:
        return ["labels", "confidence"]

    @staticmethod
    def format_class_columns(row: ClassMetrics) -> dict[str, str]:
        return {"average precision": f"{row.average_precision:.1%}"}

    def get_decision_parameters(self) -> dict[str, Any]:
        thresholds = self.thresholds or [DEFAULT_THRESHOLD] * self.num_classes
        return super().get_decision_parameters() | {"thresholds": thresholds}
