"""Collects the contents and the defects of a dataset, for the `audit` command."""

from collections import defaultdict
from typing import Any

import numpy as np

from lit_vision.data.splits.assignment import Splits
from lit_vision.data.splits.duplicates import get_duplicate_group_ids
from lit_vision.support.errors import InputError


def audit_dataset(splits: Splits) -> dict[str, Any]:
    index = splits.index
    sample_splits = {sample: split for split, samples in splits.items() for sample in samples.tolist()}

    def describe_sample(sample: int) -> dict[str, str]:
        return {
            "path": index.get_name(sample),
            "label": index.get_label(sample),
            "split": sample_splits[sample],
        }

    def describe_groups(groups: list[list[int]]) -> list[list[dict[str, str]]]:
        return [list(map(describe_sample, group)) for group in groups]

    duplicate_groups = _group_equal_keys(get_duplicate_group_ids(index))
    near_duplicates = [group for group in duplicate_groups if len(set(index.digests[group])) > 1]
    leaks = [group for group in duplicate_groups if len({sample_splits[sample] for sample in group}) > 1]
    label_conflicts = [group for group in duplicate_groups if len(set(map(index.get_label, group))) > 1]
    class_counts = {split: index.count_class_samples(samples).tolist() for split, samples in splits.items()}
    layout = index.layout_summary
    return {
        "images": len(index),
        "splits": {split: len(samples) for split, samples in splits.items()},
        "held_out_by_fit": [
            split for split in ("val", "test") if len(splits[split]) and split not in index.splits
        ],
        "classes": {
            name: {split: class_counts[split][class_index] for split in splits}
            for class_index, name in enumerate(index.classes)
        },
        "labels_from": layout["labels"],
        "splits_from": layout["splits"],
        "groups_from": layout["groups"],
        "unused_files": layout["unused_files"],
        "warnings": [*index.warnings, *_find_training_errors(splits)],
        "sizes": _describe_sizes(index.sizes),
        "unreadable": [{"path": name, "error": reason} for name, reason in index.unreadable.items()],
        "exact_duplicates": describe_groups(_group_equal_keys(index.digests)),
        "near_duplicates": describe_groups(near_duplicates),
        "leaks": describe_groups(leaks),
        "label_conflicts": describe_groups(label_conflicts),
    }


def _find_training_errors(splits: Splits) -> list[str]:
    """Return the error with which `fit` would reject these splits, if there is one."""
    try:
        splits.require_trainable(splits.index.classes)
    except InputError as error:
        return [f"fit would stop: {error}"]
    return []


def _group_equal_keys(keys: np.ndarray) -> list[list[int]]:
    """Return the indices of each key that occurs more than once."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys.tolist()):
        indices_by_key[key].append(index)
    return [indices for indices in indices_by_key.values() if len(indices) > 1]


def _describe_sizes(sizes: np.ndarray) -> dict[str, list[int]]:
    """Return the width and height of the smallest, median and largest image by area."""
    sorted_sizes = sizes[np.argsort(sizes.prod(axis=1, dtype=np.int64))].tolist()
    return {"smallest": sorted_sizes[0], "median": sorted_sizes[len(sizes) // 2], "largest": sorted_sizes[-1]}
