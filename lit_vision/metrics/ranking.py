"""One-versus-rest AUROC, and ROC and precision-recall curves. Scores have shape (samples, classes)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_precision_recall_curve, binary_roc

from lit_vision.metrics.multilabel import compute_average_precisions

RANKING_METRICS = ("auroc", "average_precision")
MAX_EXACT_CLASSES = 128  # with more classes, evaluation keeps histograms instead of every sample's logits
HISTOGRAM_CELLS = 2**19  # over all classes
MAX_CURVES = 8
MAX_CURVE_POINTS = 200


def compute_log_odds(logits: Tensor) -> Tensor:
    """Return scores in the order of the softmax probabilities, which unlike those do not saturate at 1."""
    logits = logits.double()  # rounding the result to fp32 then keeps equal probabilities tied
    log_probabilities = logits.log_softmax(dim=1)
    log_odds = log_probabilities - torch.log1p(-log_probabilities.exp())
    top_logits, top_indices = logits.max(dim=1, keepdim=True)
    other_logits = logits.scatter(1, top_indices, -math.inf).logsumexp(dim=1, keepdim=True)
    return log_odds.scatter(1, top_indices, top_logits - other_logits).float()


def to_target_matrix(labels: Tensor, class_count: int) -> Tensor:
    """Return (samples, classes) booleans for class indices or multi-hot labels."""
    return labels[:, None] == torch.arange(class_count) if labels.ndim == 1 else labels.bool()


def compute_aurocs(targets: Tensor, scores: Tensor) -> dict[int, float]:
    """Return the AUROC of each class that has positives and negatives, by index. A tie counts as half."""
    aurocs = {}
    for index, (is_positive, column) in enumerate(zip(targets.T.numpy(), scores.T.numpy(), strict=True)):
        positives = column[is_positive]
        negatives = np.sort(column[~is_positive])
        if len(positives) and len(negatives):
            ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
            aurocs[index] = float(ranks.mean() / (2 * len(negatives)))
    return aurocs


def compute_ranking_metrics(targets: Tensor, scores: Tensor, positive_index: int | None) -> dict[str, float]:
    """Return the macro `auroc`, and `average_precision` for `positive_index`, unless they are undefined."""
    aurocs = compute_aurocs(targets, scores)
    metrics = {"auroc": sum(aurocs.values()) / len(aurocs)} if aurocs else {}
    if positive_index in aurocs:
        precisions = compute_average_precisions(targets[:, [positive_index]], scores[:, [positive_index]])
        metrics["average_precision"] = float(precisions)
    return metrics


def compute_curves(targets: Tensor, probabilities: Tensor) -> list[dict[str, Any]]:
    """Return the curves of the MAX_CURVES classes with the lowest AUROC, as (x, y) lists."""
    aurocs = compute_aurocs(targets, probabilities)
    curves = []
    for index in sorted(sorted(aurocs, key=aurocs.__getitem__)[:MAX_CURVES]):
        scores = probabilities[:, index]
        labels = targets[:, index]
        false_positive_rates, true_positive_rates, _ = binary_roc(scores, labels.long())
        precisions, recalls, _ = binary_precision_recall_curve(scores, labels.long())
        curves.append(
            {
                "class_index": index,
                "auroc": aurocs[index],
                "average_precision": float(compute_average_precisions(labels[:, None], scores[:, None])),
                "roc": _subsample_curve(false_positive_rates, true_positive_rates),
                "precision_recall": _subsample_curve(recalls, precisions),
            }
        )
    return curves


def _subsample_curve(x: Tensor, y: Tensor) -> list[list[float]]:
    """Return up to MAX_CURVE_POINTS points that are evenly spaced along the curve, including its ends."""
    points = torch.stack([x, y]).double()
    lengths = points.diff(prepend=points[:, :1]).abs().sum(dim=0).cumsum(dim=0)
    positions = torch.linspace(0, 1, MAX_CURVE_POINTS, dtype=torch.float64) * lengths[-1]
    indices = torch.searchsorted(lengths, positions).unique()
    return points[:, indices].round(decimals=4).tolist()


class BinnedAUROC(Metric):
    """An approximate macro AUROC at temperature 1, in memory that is independent of the sample count.

    torchmetrics' binned version compares each batch with every threshold, and spaces them linearly, which
    puts nearly all probabilities of many classes in the first bin.
    """

    higher_is_better = True
    full_state_update = False
    counts: Tensor  # (2, classes, bins): of all samples, and of the positives

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.bin_count = max(32, HISTOGRAM_CELLS // num_classes)
        counts = torch.zeros(2, num_classes, self.bin_count, dtype=torch.int32)
        self.add_state("counts", counts, dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        class_count = logits.shape[1]
        # The bins are narrowest at the uniform probability, and cover 27 nats on either side of it.
        scores = logits.log_softmax(dim=1).add_(math.log(class_count)).asinh_().nan_to_num_()
        cells = scores.add_(4).mul_(self.bin_count / 8).clamp_(0, self.bin_count - 1).int()
        cells += self.bin_count * torch.arange(class_count, dtype=torch.int32, device=logits.device)
        for histogram, indices in zip(self.counts, [cells, cells.gather(1, labels[:, None])], strict=True):
            histogram.view(-1).index_add_(0, indices.flatten(), indices.new_ones(1).expand(indices.numel()))

    def compute(self) -> dict[str, Tensor]:
        totals, positives = self.counts.cpu().double()
        negatives = totals - positives
        ranks = negatives.cumsum(dim=1) - negatives / 2
        auroc = ((positives * ranks).sum(dim=1) / (positives.sum(dim=1) * negatives.sum(dim=1))).nanmean()
        return {} if auroc.isnan() else {"auroc": auroc}
