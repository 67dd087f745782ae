"""Out-of-distribution (OOD) scores, from the distance to the nearest training features (Sun et al., 2022)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_vision.metrics.tolerance import find_tolerance_rank
from lit_vision.support.errors import require

METADATA_KEY = "feature_summary"  # the checkpoint's entry for the arguments of OODDetector
MAX_REFERENCE_BYTES = 1_900_000
PASS_RATE = 0.95  # the fraction of in-distribution images whose score is at most 0
PASS_RATE_CONFIDENCE = 0.8
# An unknown class that resembles the known ones has a small distance, but often a low maximum logit.
LOGIT_WEIGHT = 3.0
MIN_STD = 1e-3
ROUNDING_MARGIN = 1e-3  # so that the image that sets the threshold passes at any batch size


class OODDetector(nn.Module):
    """Scores an image by its features and logits. A score above 0 means out of distribution.

    The score is the cosine distance to the nearest reference, plus a penalty if the centered maximum logit
    is below its validation mean. Both are in units of their standard deviation on validation. A high logit
    does not lower the score, because networks are often very confident on OOD images.

    Args:
        references: The int8 features of training images, shape (references, features), at any row scale.
        distance_scale: The factor on the distance.
        logit_mean: The centered maximum logit below which the penalty applies.
        logit_scale: The factor on the penalty.
        offset: The threshold, which is subtracted from the score.
    """

    references: Tensor

    def __init__(
        self,
        references: Tensor,
        distance_scale: float = 1.0,
        logit_mean: float = 0.0,
        logit_scale: float = 0.0,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.register_buffer("references", F.normalize(references.float()), persistent=False)
        self.distance_scale = distance_scale
        self.logit_mean = logit_mean
        self.logit_scale = logit_scale
        self.offset = offset

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return (batch,) scores. `logits` are at temperature 1."""
        distances = 1 - (F.normalize(features) @ self.references.T).amax(dim=1)
        penalties = F.relu(self.logit_mean - _compute_max_logits(logits))
        return self.distance_scale * distances + self.logit_scale * penalties - self.offset


def fit_feature_summary(
    train_features: Tensor, val_logits: Tensor, val_features: Tensor, use_logits: bool
) -> dict[str, Any]:
    """Return the arguments of an `OODDetector` that passes about PASS_RATE of images like validation's.

    Args:
        train_features: In descending priority, since only the first MAX_REFERENCE_BYTES are kept.
        use_logits: Whether a low maximum logit is evidence of OOD. Between two classes it marks a borderline
            image, and in a multi-label task one without labels.
    """
    require(
        all(values.isfinite().all() for values in (train_features, val_logits, val_features)),
        "the features are not finite",
    )
    feature_count = train_features.shape[1]
    require(feature_count <= MAX_REFERENCE_BYTES, f"the head has too many inputs ({feature_count:,})")
    train_features = train_features[: MAX_REFERENCE_BYTES // feature_count]
    references = (127 * F.normalize(train_features, p=torch.inf)).round().to(torch.int8)
    distances = OODDetector(references)(val_logits, val_features)
    max_logits = _compute_max_logits(val_logits)
    summary: dict[str, Any] = {
        "references": references,
        "distance_scale": 1 / _compute_std(distances),
        "logit_mean": float(max_logits.mean()),
        "logit_scale": LOGIT_WEIGHT / _compute_std(max_logits) if use_logits else 0.0,
    }
    scores = OODDetector(**summary)(val_logits, val_features)
    return summary | {"offset": fit_ood_threshold(scores)}


def fit_ood_threshold(scores: Tensor, margin: float = ROUNDING_MARGIN) -> float:
    """Return a score that at least PASS_RATE of future images are below. With few `scores`, their maximum."""
    rank = max(1, find_tolerance_rank(len(scores), PASS_RATE, PASS_RATE_CONFIDENCE))
    return float(scores.topk(rank).values[-1]) + margin


def _compute_max_logits(logits: Tensor) -> Tensor:
    return logits.amax(dim=1) - logits.mean(dim=1)


def _compute_std(values: Tensor) -> float:
    return max(MIN_STD, float(values.std(correction=0)))
