"""Stratified folds for cross-validation. Like the holdout splits, they keep each split group together."""

import numpy as np

from lit_vision.data.multilabel import count_class_samples
from lit_vision.data.splits.assignment import Splits
from lit_vision.data.splits.holdout import SplitInputs, iterate_shuffled_groups
from lit_vision.data.splits.lineage import DataLineage, SplitUsage
from lit_vision.support.errors import require, require_range

NO_FOLD = -1


def assign_folds(splits: Splits, fold_count: int, seed: int, inputs: SplitInputs) -> np.ndarray:
    """Return each sample's fold, or NO_FOLD.

    Test samples, samples that a checkpoint was trained or validated on, and the samples of a class that
    would be entirely in one fold get NO_FOLD.
    """
    require_range(2, folds=fold_count)
    pool_indices = splits.non_test_indices
    strata, digests, split_group_ids, prior_usages, labels = inputs.select(pool_indices)
    is_used = prior_usages >= SplitUsage.VAL
    groups = [
        group for group in iterate_shuffled_groups(split_group_ids, digests, seed) if not is_used[group].any()
    ]

    # The target counts are those of a round-robin assignment, stratum by stratum.
    target_counts = np.zeros((fold_count, strata.max() + 1), int)
    sorted_strata = np.sort(strata[~is_used])
    np.add.at(target_counts, (np.arange(len(sorted_strata)) % fold_count, sorted_strata), 1)
    counts = np.zeros_like(target_counts)
    pool_folds = np.full(len(pool_indices), NO_FOLD)
    # Filling one fold after another keeps most samples in their fold when a label is corrected.
    for group in sorted(groups, key=len, reverse=True):
        group_strata, group_counts = np.unique(strata[group], return_counts=True)
        excess_counts = counts[:, group_strata] + group_counts - target_counts[:, group_strata]
        fold = excess_counts.clip(min=0).sum(axis=1).argmin()
        counts[fold, group_strata] += group_counts
        pool_folds[group] = fold

    class_count = len(splits.index.classes)
    max_counts = np.max(
        [count_class_samples(labels[pool_folds == fold], class_count) for fold in range(fold_count)], axis=0
    )
    is_in_one_fold = (max_counts == count_class_samples(labels, class_count)) & (max_counts > 0)
    if is_in_one_fold.any():
        for group in groups:
            if count_class_samples(labels[group], class_count)[is_in_one_fold].any():
                pool_folds[group] = NO_FOLD

    filled_count = len(np.unique(pool_folds[pool_folds != NO_FOLD]))
    group_hint = "" if splits.index.groups is None else ", or ignore the groups with --data.group_by none"
    require(
        filled_count == fold_count,
        f"the images fill only {filled_count} of {fold_count} folds: duplicates and groups stay together, "
        "and images that a checkpoint has used stay in training. "
        f"Add images, or use fewer folds{group_hint}",
    )
    sample_folds = np.full(len(splits.index), NO_FOLD)
    sample_folds[pool_indices] = pool_folds
    return sample_folds


def build_fold_splits(
    splits: Splits, fold: int, fold_count: int, val_fraction: float, seed: int, lineage: DataLineage
) -> Splits:
    """Return splits in which `fold` replaces the test split, and validation comes from the other folds."""
    require_range(0, fold_count - 1, fold=fold)
    inputs = SplitInputs.from_index(splits.index, lineage)
    test_indices = np.flatnonzero(assign_folds(splits, fold_count, seed, inputs) == fold)
    remaining_indices = np.setdiff1d(splits.non_test_indices, test_indices)
    sample_splits = inputs.select(remaining_indices).assign_splits({"val": val_fraction}, seed)
    indices = {
        "train": remaining_indices[sample_splits == "train"],
        "val": remaining_indices[sample_splits == "val"],
        "test": test_indices,
    }
    return Splits(splits.index, indices, has_validation=val_fraction > 0, is_fold=True)
