"""The task: its targets, loss and metrics, and how logits become predictions."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lit_vision.metrics.calibration import CalibrationLoss
from lit_vision.metrics.multiclass import BalancedAccuracy, MacroF1, TopKAccuracy, rank_classes
from lit_vision.metrics.operating_point import OPERATING_POINT_KEYS, OperatingPoint
from lit_vision.metrics.ranking import (
    MAX_EXACT_CLASSES,
    RANKING_METRICS,
    BinnedAUROC,
    compute_log_odds,
    compute_ranking_metrics,
    to_target_matrix,
)
from lit_vision.metrics.results import MAX_PROBABILITY_CLASSES, ClassMetrics, MulticlassResult, Result
from lit_vision.support.errors import require


class Task:
    """Multi-class classification. Targets are class indices, or (batch, classes) soft targets after MixUp."""

    name = "multiclass"  # selects the report's per-class template
    multi_label = False
    result_class: type[Result] = MulticlassResult
    metric_names: tuple[str, ...] = (
        "acc",
        "balanced_acc",
        "f1",
        "top5_acc",
        *RANKING_METRICS,
        "loss",
        "calibrated_loss",
    )
    primary_metric = "acc"
    secondary_metric = "balanced_acc"  # shown next to the primary metric in reports
    saliency_per_label = False  # whether `explain` renders a map for each predicted label

    def __init__(
        self, num_classes: int, label_smoothing: float, custom_loss: Callable[[Tensor, Tensor], Tensor] | None
    ) -> None:
        if isinstance(custom_loss, nn.Module):
            require(
                not any(parameter.requires_grad for parameter in custom_loss.parameters()),
                "the loss has parameters, which would not be trained; put them in the model",
            )
        self.num_classes = num_classes
        self.label_smoothing = label_smoothing
        self.custom_loss = custom_loss  # not a submodule of the model, so a checkpoint loads without it
        self.temperature = 1.0  # fitted during validation; it changes confidences, but not their order
        self.class_weights: Tensor | None = None  # of the training loss
        self.operating_point: OperatingPoint | None = None

    @property
    def threshold(self) -> float | None:
        """The minimum probability of the positive class, if one has been fitted for a target recall."""
        return self.operating_point.threshold if self.operating_point else None

    @property
    def positive_index(self) -> int | None:
        """The class of `average_precision`. Of two classes, the default is the second, as in scikit-learn."""
        if self.operating_point:
            return self.operating_point.positive_index
        return 1 if self.num_classes == 2 and not self.multi_label else None

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the training loss, with label smoothing."""
        if self.class_weights is not None:
            # The default reduction divides by the batch's weights, which depends on how a batch is split.
            return F.cross_entropy(
                logits.float(),
                targets,
                self.class_weights,
                reduction="none",
                label_smoothing=self.label_smoothing,
            ).mean()
        if self.custom_loss is None:
            return F.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)
        soft_targets = F.one_hot(targets, self.num_classes).float() if targets.ndim == 1 else targets
        soft_targets = soft_targets * (1 - self.label_smoothing) + self.label_smoothing / self.num_classes
        return self._compute_mean_loss(logits, soft_targets)

    def _compute_mean_loss(self, logits: Tensor, soft_targets: Tensor) -> Tensor:
        if isinstance(self.custom_loss, nn.Module):
            self.custom_loss.to(logits.device)
        compute_loss = self.custom_loss or self.compute_sample_losses
        return compute_loss(logits.float(), soft_targets).mean()

    def compute_sample_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute each sample's loss, without label smoothing or `custom_loss`."""
        return F.cross_entropy(logits.float(), targets, reduction="none")

    def compute_logit_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute each sample's loss on uniform targets minus its loss on `labels`, for calibration."""
        return logits.gather(1, labels[:, None])[:, 0] - logits.mean(dim=1)

    def build_metrics(self) -> MetricCollection:
        """Build the evaluation metrics, which are updated with (logits, labels).

        Any scalar metric can be added, such as `"kappa": MulticlassCohenKappa(self.num_classes)`.
        """
        metrics: dict[str, Metric | MetricCollection] = {
            "acc": TopKAccuracy(top_k=1),
            "balanced_acc": BalancedAccuracy(self.num_classes),
            "f1": MacroF1(self.num_classes),
            # This one also returns calibrated_loss and count.
            "loss": CalibrationLoss(self.compute_sample_losses, self.compute_logit_margins),
        }
        if self.num_classes > 5:
            metrics["top5_acc"] = TopKAccuracy(top_k=5)
        if self.num_classes > MAX_EXACT_CLASSES:  # otherwise, `build_result` computes it exactly
            metrics["auroc"] = BinnedAUROC(self.num_classes)
        # Compute groups would merge top-1 and top-5 accuracy whenever they are equal on the first batch.
        return MetricCollection(metrics, compute_groups=False)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Compute calibrated probabilities."""
        return self.apply_activation(logits.float() / self.temperature)

    def predict_labels(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's predicted label and its confidence."""
        if self.operating_point and self.threshold is not None:
            labels = self.operating_point.predict_classes(probabilities)
            return labels, probabilities.gather(1, labels[:, None])[:, 0]
        confidences, labels = probabilities.topk(1)
        return labels[:, 0], confidences[:, 0]

    def compute_sample_outputs(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Reduce a batch to the per-sample values that `calibrate` and `build_result` need."""
        outputs = self._summarize_predictions(logits, labels, rank_classes(logits)[:, 0])
        if self.num_classes <= MAX_EXACT_CLASSES or self.operating_point:
            outputs["logits"] = logits
        return outputs

    def _summarize_predictions(
        self, logits: Tensor, labels: Tensor, predictions: Tensor
    ) -> dict[str, Tensor]:
        probabilities = self.compute_probabilities(logits)
        return {
            "labels": labels,
            "predictions": predictions,
            "confidences": probabilities.gather(1, predictions[:, None])[:, 0],
            "raw_confidences": self.apply_activation(logits).gather(1, predictions[:, None])[:, 0],
            # The padding samples of DDP have label -1.
            "label_confidences": probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0],
        }

    def calibrate(self, temperature: float, sample_outputs: dict[str, Tensor]) -> None:
        """Set the temperature, and fit whatever else the task takes from the validation samples."""
        self.temperature = temperature
        if self.operating_point:
            index = self.operating_point.positive_index
            probabilities = self.compute_probabilities(sample_outputs["logits"])
            targets = to_target_matrix(sample_outputs["labels"], self.num_classes)
            self.operating_point = self.operating_point.fit(probabilities[:, index], targets[:, index])

    def build_result(self, metrics: dict[str, float], sample_outputs: dict[str, Tensor]) -> Result:
        """Add the metrics that depend on the calibration, which is fitted only after the last batch."""
        outputs = dict(sample_outputs)
        if (logits := outputs.pop("logits", None)) is None:
            return MulticlassResult(metrics, **outputs)
        labels = outputs["labels"]
        metrics = self._add_ranking_metrics(metrics, labels, compute_log_odds(logits / self.temperature))
        if self.threshold is not None:
            predictions, _ = self.predict_labels(self.compute_probabilities(logits))
            outputs = self._summarize_predictions(logits, labels, predictions)
            metrics |= MulticlassResult({}, **outputs).compute_metrics(self.num_classes)
        if self.num_classes <= MAX_PROBABILITY_CLASSES:
            outputs["probabilities"] = self.compute_probabilities(logits)
        return MulticlassResult(metrics, **outputs)

    def _add_ranking_metrics(
        self, metrics: dict[str, float], labels: Tensor, scores: Tensor
    ) -> dict[str, float]:
        """Add `auroc` and `average_precision`, unless `build_metrics` has a metric of that name."""
        values = compute_ranking_metrics(
            to_target_matrix(labels, self.num_classes), scores, self.positive_index
        )
        return metrics | {name: value for name, value in values.items() if name not in metrics}

    def get_prediction_columns(self, top_k: int) -> list[str]:
        """Return the CSV columns of `predict`: a label and a confidence for each of the `top_k` ranks."""
        ranks = range(2, min(top_k, self.num_classes) + 1)
        ranked_columns = [f"{name}_{rank}" for rank in ranks for name in ("label", "confidence")]
        return ["label", "confidence", *ranked_columns]

    @staticmethod
    def format_class_columns(row: ClassMetrics) -> dict[str, str]:
        """Return the task's columns of the console's per-class table, for a class that has samples."""
        return {"most confused with": row.most_confused_with or ""}

    def get_decision_parameters(self) -> dict[str, Any]:
        """Return the values that turn probabilities into predictions, which an export stores."""
        return asdict(self.operating_point) if self.operating_point else {}

    def state_dict(self) -> dict[str, Any]:
        """Return the calibration, which validation fits and a checkpoint stores."""
        return {"temperature": self.temperature, **self.get_decision_parameters()}

    def load_state_dict(self, metadata: Mapping[str, Any]) -> None:
        """Restore the calibration values that `metadata` has, and ignore its other keys."""
        for name in self.state_dict().keys() & metadata.keys():
            if name not in OPERATING_POINT_KEYS:
                setattr(self, name, metadata[name])
        if "positive_class" in metadata:
            self.operating_point = OperatingPoint(
                **{name: metadata[name] for name in OPERATING_POINT_KEYS if name in metadata}
            )
