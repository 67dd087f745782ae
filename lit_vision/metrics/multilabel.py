"""Multi-label metrics and decision thresholds. Labels and probabilities have shape (samples, classes)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_precision_recall_curve, multilabel_f1_score
from torchmetrics.utilities import dim_zero_cat

from lit_vision.metrics.coverage import MIN_CLASS_SAMPLES

DEFAULT_THRESHOLD = 0.5


class MultilabelMetrics(Metric):
    """`map`, `f1` and `exact_match` at a temperature and thresholds that are fitted after the last batch.

    torchmetrics' multi-label metrics apply one threshold to all classes, during `update`.
    """

    higher_is_better = True
    full_state_update = False
    logits: list[Tensor]
    labels: list[Tensor]

    def __init__(
        self,
        compute_probabilities: Callable[[Tensor], Tensor],
        predict_labels: Callable[[Tensor], tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(compute_with_cache=False)  # the calibration may change between calls
        self.compute_probabilities = compute_probabilities
        self.predict_labels = predict_labels
        self.add_state("logits", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.logits.append(logits.clone())
        self.labels.append(labels.bool())

    def compute(self) -> dict[str, Tensor]:
        probabilities = self.compute_probabilities(dim_zero_cat(self.logits).cpu())
        predictions, _ = self.predict_labels(probabilities)
        return compute_multilabel_metrics(dim_zero_cat(self.labels).cpu(), predictions, probabilities)


def compute_multilabel_metrics(
    labels: Tensor, predictions: Tensor, probabilities: Tensor
) -> dict[str, Tensor]:
    """Average over the classes that have a positive sample. If there is none, `map` and `f1` are 0."""
    has_positives = labels.any(dim=0)
    f1_scores = multilabel_f1_score(predictions.long(), labels.long(), labels.shape[1], average="none")
    return {
        "map": compute_average_precisions(labels, probabilities)[has_positives].mean().nan_to_num(),
        "f1": f1_scores[has_positives].mean().nan_to_num(),
        "exact_match": (predictions == labels).all(dim=1).double().mean(),
    }


def compute_average_precisions(
    labels: Tensor, probabilities: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Return each class's average precision, or 0 without positives. It is differentiable in `weights`."""
    sorted_scores, order = (-probabilities.T).contiguous().sort()
    weights = torch.ones_like(sorted_scores, dtype=torch.float64) if weights is None else weights[order]
    positives = weights * labels.T.gather(1, order)
    last_tie_indices = (torch.searchsorted(sorted_scores, sorted_scores, right=True) - 1).clamp(min=0)
    precisions = (positives.cumsum(dim=1) / weights.cumsum(dim=1)).gather(1, last_tie_indices)
    return (positives * precisions).sum(dim=1) / positives.sum(dim=1).clamp(min=1e-9)


def fit_threshold(probabilities: Tensor, labels: Tensor) -> float:
    """Return the threshold that maximizes one class's F1, midway between the two adjacent probabilities.

    With fewer than MIN_CLASS_SAMPLES positives or negatives, return DEFAULT_THRESHOLD.
    """
    if min(labels.sum(), (1 - labels).sum()) < MIN_CLASS_SAMPLES or not probabilities.isfinite().all():
        return DEFAULT_THRESHOLD
    precision, recall, thresholds = binary_precision_recall_curve(probabilities, labels)
    f1_scores = (2 * precision * recall / (precision + recall)).nan_to_num()[:-1]
    upper = thresholds[f1_scores.argmax()]
    lower = probabilities.where(probabilities < upper, 0).max()
    if lower < DEFAULT_THRESHOLD <= upper:
        return DEFAULT_THRESHOLD
    return compute_midpoint(lower, upper)


def compute_midpoint(lower: Tensor, upper: Tensor) -> float:
    """Return a threshold that `upper` reaches and a smaller `lower` does not, even if they are adjacent."""
    return float(((lower + upper) / 2).clamp(min=lower.nextafter(upper)))
