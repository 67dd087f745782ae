"""Multi-class metrics with integer states, float64 values and no host-device sync in `update`.

torchmetrics' per-class metrics build a confusion matrix for each batch, which takes 3.6 GiB with 21,841
classes. Its accuracies are float32, and its top-k accuracy one-hot encodes each batch.
"""

import torch
from torch import Tensor
from torchmetrics import Metric

MAX_TOP_K = 5


def rank_classes(logits: Tensor) -> Tensor:
    """Return the indices of the MAX_TOP_K largest logits. All metrics use it, so they break ties alike."""
    return logits.topk(min(MAX_TOP_K, logits.shape[1])).indices


class TopKAccuracy(Metric):
    """The fraction of samples whose label is among the `top_k` (at most MAX_TOP_K) largest logits."""

    higher_is_better = True
    full_state_update = False
    correct_count: Tensor
    sample_count: Tensor

    def __init__(self, top_k: int) -> None:
        super().__init__()
        if not 1 <= top_k <= MAX_TOP_K:
            raise ValueError(f"top_k must be from 1 to {MAX_TOP_K}, not {top_k}; use MulticlassAccuracy")
        self.top_k = top_k
        self.add_state("correct_count", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("sample_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        top_classes = rank_classes(logits)[:, : self.top_k]
        self.correct_count = self.correct_count + (top_classes == labels[:, None]).sum()
        self.sample_count = self.sample_count + len(labels)

    def compute(self) -> Tensor:
        return self.correct_count.cpu().double() / self.sample_count.cpu()


class ClassCountMetric(Metric):
    """The base of metrics that need only three counts for each class."""

    higher_is_better = True
    full_state_update = False
    true_positives: Tensor
    support: Tensor
    predicted_counts: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in ("true_positives", "support", "predicted_counts"):
            self.add_state(name, torch.zeros(num_classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, labels: Tensor) -> None:
        """Count a batch. `predictions` holds (batch, classes) logits or (batch,) class indices."""
        if predictions.ndim == 2:
            predictions = rank_classes(predictions)[:, 0]
        ones = torch.ones_like(labels)
        self.true_positives = self.true_positives.index_add(0, labels, (predictions == labels).long())
        self.support = self.support.index_add(0, labels, ones)
        self.predicted_counts = self.predicted_counts.index_add(0, predictions, ones)


class BalancedAccuracy(ClassCountMetric):
    """The mean recall of the classes that have samples."""

    def compute(self) -> Tensor:
        return (self.true_positives.cpu().double() / self.support.cpu()).nanmean()


class MacroF1(ClassCountMetric):
    """The mean F1 of the classes that have samples or predictions."""

    def compute(self) -> Tensor:
        denominators = (self.support + self.predicted_counts).cpu()
        return (2 * self.true_positives.cpu().double() / denominators).nanmean()
