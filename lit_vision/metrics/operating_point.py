"""A decision threshold for one class, fitted on validation to meet a target recall."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from torch import Tensor

from lit_vision.metrics.multilabel import compute_midpoint
from lit_vision.metrics.tolerance import count_required_samples, find_tolerance_rank
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import InputError

DEFAULT_RECALL_CONFIDENCE = 0.9


@dataclass(frozen=True)
class OperatingPoint:
    """Checkpoints, summary.json and the exports' metadata store these fields.

    Args:
        positive_class: The name of the class to detect.
        positive_index: Its index in the logits.
        target_recall: The minimum recall of that class. Without one, no threshold is fitted.
        recall_confidence: The probability, over validation splits, that the true recall meets the target.
        threshold: The minimum calibrated probability at which the class is predicted, once fitted.
        false_positive_rate: That of the threshold on validation, or None if it was not fitted there.
    """

    positive_class: str
    positive_index: int
    target_recall: float | None = None
    recall_confidence: float = DEFAULT_RECALL_CONFIDENCE
    threshold: float | None = None
    false_positive_rate: float | None = None

    def require_enough_positives(self, positive_count: int) -> None:
        if self.target_recall is None:
            return
        required_count = count_required_samples(self.target_recall, self.recall_confidence)
        if positive_count < required_count:
            raise InputError(
                f"--target_recall {self.target_recall:g} at --recall_confidence {self.recall_confidence:g} "
                f"needs {required_count:,} validation images of {self.positive_class}, but validation "
                f"evaluates {positive_count:,}; add validation images, raise --data.val_fraction or "
                "--trainer.limit_val_batches if they limit the count, or lower the target or the confidence"
            )

    def fit(self, probabilities: Tensor, is_positive: Tensor) -> Self:
        """Return a copy with the threshold for these (samples,) probabilities of the positive class."""
        if self.target_recall is None or not probabilities.isfinite().all():
            return self
        positives = probabilities[is_positive].sort().values
        self.require_enough_positives(len(positives))
        bound = positives[find_tolerance_rank(len(positives), self.target_recall, self.recall_confidence) - 1]
        # Any lower threshold also meets the target, so go as low as adds no false positive on validation.
        lower = probabilities.where(~is_positive & (probabilities < bound), 0).max()
        upper = positives.where(positives > lower, bound).min()
        threshold = compute_midpoint(lower, upper)
        is_false_positive = probabilities[~is_positive] >= threshold
        false_positive_rate = int(is_false_positive.sum()) / max(1, len(is_false_positive))
        return replace(self, threshold=threshold, false_positive_rate=false_positive_rate)

    def predict_classes(self, probabilities: Tensor) -> Tensor:
        """Return the positive class where it reaches the threshold, and else the most probable other one."""
        assert self.threshold is not None
        scores = probabilities.clone()
        is_detected = probabilities[:, self.positive_index] >= self.threshold
        scores[:, self.positive_index] = 3 * is_detected - 1  # above or below every probability
        return scores.argmax(dim=1)


OPERATING_POINT_KEYS = tuple(field.name for field in fields(OperatingPoint))


def print_operating_point(values: Mapping[str, Any], unvalidated_change: str = "") -> None:
    """Print the threshold in a summary or a task's state, if there is one.

    Args:
        unvalidated_change: A flag under which the probabilities differ from those of validation.
    """
    if values.get("threshold") is None:
        return
    description = f"{values['positive_class']} from a probability of {values['threshold']:.4g}"
    if values["false_positive_rate"] is not None and not unvalidated_change:
        description += (
            f", for a recall of {100 * values['target_recall']:g}% "
            f"with {100 * values['recall_confidence']:g}% confidence; "
            f"the false positive rate on validation is {values['false_positive_rate']:.1%}"
        )
    log_info(description, topic="Threshold")
    if values["false_positive_rate"] == 1:
        log_warning("the threshold flags every validation image; lower --target_recall, or improve the model")
    if unvalidated_change:
        log_warning(
            f"the threshold was fitted without {unvalidated_change}, so its recall has not been validated"
        )
