"""Seeded, stratified holdout splits that depend on the images' content, not on their order or names."""

from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from lit_vision.data.index import DatasetIndex
from lit_vision.data.splits.duplicates import get_split_group_ids, reduce_max_by_group
from lit_vision.data.splits.lineage import USAGE_BY_SPLIT, DataLineage

MIN_STRATIFIED_CLASS_SIZE = 5  # a class with this many images must be present in every generated split


class SplitInputs(NamedTuple):
    """The arrays that determine a generated split, each with one entry per sample."""

    strata: np.ndarray
    digests: np.ndarray
    split_group_ids: np.ndarray
    prior_usages: np.ndarray
    labels: np.ndarray

    @staticmethod
    def from_index(index: DatasetIndex, lineage: DataLineage) -> SplitInputs:
        """Collect the inputs for all samples of `index`."""
        return SplitInputs(
            index.strata,
            index.digests,
            get_split_group_ids(index),
            lineage.get_prior_usages(index),
            index.labels,
        )

    def select(self, samples: np.ndarray) -> SplitInputs:
        """Return the inputs of the samples that an index array or a mask selects."""
        return SplitInputs(*(values[samples] for values in self))

    def assign_splits(self, fractions: dict[str, float], seed: int) -> np.ndarray:
        """Return a split name for each sample, holding out `fractions` of every stratum.

        A split group goes to one split, whose usage is never lower than the group's prior usage. Every
        stratum keeps a training sample; after that, each holdout split gets one if possible.
        """
        fractions = {split: fraction for split, fraction in fractions.items() if fraction}
        sample_splits = _HoldoutBuilder(self, fractions, seed).build()
        if self.labels.ndim == 2:
            _cover_missing_labels(self, sample_splits, ["train", *fractions], seed)
        return sample_splits


def iterate_shuffled_groups(group_ids: np.ndarray, digests: np.ndarray, seed: int) -> Iterator[list[int]]:
    """Yield the sample indices of each group, in an order that depends only on `digests` and `seed`."""
    indices = group_ids.argsort(kind="stable")
    starts = np.unique(group_ids[indices], return_index=True)[1]
    ends = np.append(starts[1:], len(group_ids))
    min_digests = np.minimum.reduceat(digests[indices], starts)
    sort_keys = np.fromiter((sha256(b"%d %d" % (seed, digest)).digest() for digest in min_digests), "S12")
    order = sort_keys.argsort(kind="stable")
    return (indices[start:end].tolist() for start, end in zip(starts[order], ends[order], strict=True))


class _HoldoutBuilder:
    """Moves split groups from the training split to the holdout splits, greedily."""

    def __init__(self, inputs: SplitInputs, fractions: dict[str, float], seed: int) -> None:
        self.inputs = inputs
        self.seed = seed
        self.strata: list[int] = inputs.strata.tolist()
        self.prior_usages: list[int] = reduce_max_by_group(
            inputs.prior_usages, inputs.split_group_ids
        ).tolist()
        self.sample_splits = ["train"] * len(self.strata)
        self.stratum_sizes = Counter(self.strata)
        self.target_counts = {
            split: {stratum: max(1, round(fraction * size)) for stratum, size in self.stratum_sizes.items()}
            for split, fraction in fractions.items()
        }
        self.counts: dict[str, Counter[int]] = {split: Counter() for split in fractions}
        self.counts["train"] = self.stratum_sizes.copy()

    def build(self) -> np.ndarray:
        """Return a split name for each sample."""
        if any(self.prior_usages):
            self._fill_splits(prior_splits_only=True)
        self._fill_splits(prior_splits_only=False)
        return np.array(self.sample_splits, dtype="U5")

    def _fill_splits(self, prior_splits_only: bool) -> None:
        """Fill the holdout splits, with `prior_splits_only` from the groups that were in them before."""
        for group in self._iterate_groups():
            prior_usage = self.prior_usages[group[0]]
            for split in self.target_counts:
                usage = USAGE_BY_SPLIT[split]
                is_eligible = prior_usage == usage if prior_splits_only else prior_usage < usage
                if is_eligible and self.sample_splits[group[0]] == "train" and self._is_needed(group, split):
                    self._try_move(group, split)
        self._cover_missing_strata(prior_splits_only)

    def _cover_missing_strata(self, prior_splits_only: bool) -> None:
        """Give each split the smallest group of any stratum that it lacks because all were too large."""
        missing_strata = {
            split: {
                stratum
                for stratum, size in self.stratum_sizes.items()
                if size >= MIN_STRATIFIED_CLASS_SIZE and not self.counts[split][stratum]
            }
            for split in self.target_counts
        }
        if not any(missing_strata.values()):
            return
        groups = sorted(self._iterate_groups(), key=len)
        for split, strata in missing_strata.items():
            usage = USAGE_BY_SPLIT[split]
            for group in groups:
                prior_usage = self.prior_usages[group[0]]
                is_eligible = prior_usage == usage if prior_splits_only else prior_usage <= usage
                group_strata = {self.strata[index] for index in group}
                if is_eligible and strata & group_strata and self._try_move(group, split):
                    strata.difference_update(group_strata)

    def _is_needed(self, group: list[int], split: str) -> bool:
        """Return whether at least half of `group` fits the split's targets, or the split is still empty."""
        target_counts = self.target_counts[split]
        counts = self.counts[split]
        if len(group) == 1:  # the common case, and faster
            stratum = self.strata[group[0]]
            return counts[stratum] < target_counts[stratum]
        needed_count = sum(
            min(count, max(0, target_counts[stratum] - counts[stratum]))
            for stratum, count in self._count_strata(group).items()
        )
        return 2 * needed_count >= len(group) or (not counts and 2 * len(group) <= len(self.strata))

    def _try_move(self, group: list[int], split: str) -> bool:
        """Move `group` to `split`, unless that would remove a stratum from its current split."""
        group_counts = self._count_strata(group)
        current_counts = self.counts[self.sample_splits[group[0]]]
        if any(current_counts[stratum] <= count for stratum, count in group_counts.items()):
            return False
        current_counts.subtract(group_counts)
        self.counts[split].update(group_counts)
        for index in group:
            self.sample_splits[index] = split
        return True

    def _count_strata(self, group: list[int]) -> Counter[int]:
        return Counter(self.strata[index] for index in group)

    def _iterate_groups(self) -> Iterator[list[int]]:
        return iterate_shuffled_groups(self.inputs.split_group_ids, self.inputs.digests, self.seed)


def _cover_missing_labels(
    inputs: SplitInputs, sample_splits: np.ndarray, splits: list[str], seed: int
) -> None:
    """Move a group to each split that lacks a label, as happens if it occurs only beside rarer labels.

    A holdout split takes no group whose removal would leave another split without some label.
    """
    counts = {split: inputs.labels[sample_splits == split].sum(axis=0) for split in splits}
    groups = list(iterate_shuffled_groups(inputs.split_group_ids, inputs.digests, seed))
    group_indices = np.empty(len(sample_splits), int)
    group_indices[np.concatenate(groups)] = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    for split in splits:
        for class_index in np.flatnonzero(counts[split] == 0):
            for group_index in np.unique(group_indices[inputs.labels[:, class_index]]):
                if counts[split][class_index]:
                    break
                group = groups[group_index]
                group_counts = inputs.labels[group].sum(axis=0)
                current_split = sample_splits[group[0]]
                is_removable = (counts[current_split] > group_counts)[group_counts > 0].all()
                is_eligible = inputs.prior_usages[group].max() <= USAGE_BY_SPLIT[split]
                if split == "train" or (is_removable and is_eligible):
                    sample_splits[group] = split
                    counts[current_split] -= group_counts
                    counts[split] += group_counts
