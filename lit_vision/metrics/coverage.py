"""Warnings about classes that a split covers poorly, and the log prefix of each evaluation loader."""

import numpy as np

from lit_vision.data.multilabel import count_class_samples
from lit_vision.support.errors import format_list

MIN_CLASS_SAMPLES = 5  # a per-class metric is unreliable with fewer samples


def describe_coverage_gaps(split: str, labels: np.ndarray, classes: list[str]) -> list[str]:
    """Return warnings for the classes that have no sample in `labels`, or fewer than MIN_CLASS_SAMPLES."""
    counts = dict(zip(classes, count_class_samples(labels, len(classes)).tolist(), strict=True))
    absent_classes = [name for name, count in counts.items() if not count]
    rare_classes = [f"{name} ({count})" for name, count in counts.items() if 0 < count < MIN_CLASS_SAMPLES]
    warnings = []
    if absent_classes:
        warnings.append(
            f"the {split} metrics, including averages over classes, "
            f"cover no image of {format_list(absent_classes)}"
        )
    if rare_classes:
        warnings.append(f"the {split} metrics cover too few images to evaluate {format_list(rare_classes)}")
    return warnings
