"""Console summary of a dataset: its classes, and where its labels, splits and groups came from."""

import numpy as np

from lit_vision.data.index import UNSPLIT
from lit_vision.data.splits.assignment import Splits
from lit_vision.support.console import log_info
from lit_vision.support.errors import pluralize

MAX_LISTED_CLASSES = 12


def print_label_summary(splits: Splits) -> None:
    index = splits.index
    counts = [
        f"{name} {count:,}" for name, count in zip(index.classes, index.count_class_samples(), strict=True)
    ]
    if len(counts) > MAX_LISTED_CLASSES:
        counts[5:-5] = [f"... {len(counts) - 10:,} more ..."]
    log_info(", ".join(counts), topic="Classes")
    details = ""
    if index.multi_label:
        label_counts = index.labels.sum(axis=1)
        details = f"; {label_counts.mean():.1f} per image, and {(label_counts == 0).sum():,} images have none"
    log_info(f"from {index.origins.labels}{details}", topic="Labels")
    if index.groups is not None:
        is_grouped = index.group_hashes != 0
        groups = pluralize(len(np.unique(index.group_hashes[is_grouped])), "group")
        message = f"{groups} from {index.origins.groups}; no generated split divides one"
        if not is_grouped.all():
            message += f". Without a group: {pluralize(int((~is_grouped).sum()), 'image')}"
        log_info(message, topic="Groups")


def print_dataset_summary(splits: Splits) -> None:
    index = splits.index
    print_label_summary(splits)
    log_info(
        f"val: {_describe_split(splits, 'val')}; test: {_describe_split(splits, 'test')}", topic="Splits"
    )
    if index.white_level:
        log_info(f"the 16-bit files use {index.white_level.bit_length()} bits", topic="Depth")


def _describe_split(splits: Splits, split: str) -> str:
    index = splits.index
    if split == "val" and not splits.has_validation:
        return "none"
    if splits.is_fold:
        return "generated from the other folds" if split == "val" else "one fold"
    if split in index.splits:
        return f"from {index.origins.splits}"
    if not len(splits[split]):
        return "none"
    return f"generated from {'all the images' if UNSPLIT in index.splits else 'train'}"
