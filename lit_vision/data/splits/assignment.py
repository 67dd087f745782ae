"""Assignment of samples to training, validation and test: the source's splits, and generated ones."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lit_vision.data.index import UNSPLIT, DatasetIndex, match_class_names
from lit_vision.data.splits.duplicates import load_candidates, propagate_to_duplicates
from lit_vision.data.splits.holdout import MIN_STRATIFIED_CLASS_SIZE, SplitInputs
from lit_vision.data.splits.lineage import USAGE_BY_SPLIT, DataLineage, SplitUsage
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import format_list, pluralize, require

DEFAULT_HOLDOUT_FRACTION = 0.1  # for each split that the source lacks
LEAKING_USAGES = {"val": "trained on", "test": "trained or validated on"}
GROUP_HINT = "split the images individually with --data.group_by none"


class DataWarning(NamedTuple):
    """A reason why held-out metrics may be optimistically biased."""

    message: str
    split: str | None = None  # the affected split, or None for the whole dataset


class Splits(dict[str, np.ndarray]):
    """The sample indices of `train`, `val` and `test`.

    Args:
        index: The dataset that the indices refer to.
        indices: The sample indices of each split.
        has_validation: False if `val` is empty on purpose.
        is_fold: Whether `test` is a cross-validation fold. The real test samples are then in no split.
    """

    def __init__(
        self,
        index: DatasetIndex,
        indices: dict[str, np.ndarray],
        has_validation: bool = True,
        is_fold: bool = False,
    ) -> None:
        super().__init__(indices)
        self.index = index
        self.has_validation = has_validation
        self.is_fold = is_fold
        # Why a generated split lacks a class. It stops training only: auditing and evaluation still work.
        self.stratification_error = ""

    @property
    def non_test_indices(self) -> np.ndarray:
        """The sorted indices of the training and validation samples."""
        return np.union1d(self["train"], self["val"])

    def require_usable(self, split: str, classes: list[str]) -> None:
        """Raise InputError if `split` is empty, or has a class that is not among the model's `classes`."""
        require(
            self.has_validation or split != "val", "with data.val_fraction 0 there are no validation images"
        )
        require(len(self[split]), self._describe_empty_split(split))
        unknown_classes = self._get_classes(split) - match_class_names(self.index.classes, classes).keys()
        require(
            not unknown_classes,
            f"the model has no class {format_list(sorted(unknown_classes))}; "
            f"its classes are {format_list(classes)}",
        )

    def require_trainable(self, classes: list[str]) -> None:
        """Raise InputError unless a model with `classes` can be trained and evaluated on these splits."""
        self.require_usable("train", classes)
        require(len(classes) > 1, f"there is only one class, {classes[0]!r}; at least two are needed")
        for split in ("val", "test"):
            untrained_classes = sorted(self._get_classes(split) - self._get_classes("train"))
            require(
                not untrained_classes,
                f"class {format_list(untrained_classes)} is in {split} but not in train; check its spelling",
            )
        require(not self.stratification_error, self.stratification_error)
        if self.has_validation:
            self.require_usable("val", classes)

    def state_dict(self) -> dict[str, Any]:
        """Return what `restore_splits` needs: the dataset's fingerprint, and the digests by split."""
        recorded_indices = {"train": self["train"], "val": self["val"]}
        if self.is_fold:
            recorded_indices["fold"] = self["test"]
        digests = {
            key: torch.from_numpy(self.index.digests[indices]) for key, indices in recorded_indices.items()
        }
        return {"fingerprint": self.index.fingerprint, **digests}

    def get_sample_usages(self) -> np.ndarray:
        """Return the SplitUsage of each sample."""
        usages = np.full(len(self.index), SplitUsage.UNSEEN)
        for split, indices in self.items():
            usages[indices] = USAGE_BY_SPLIT[split]
        return usages

    def get_warnings(self, lineage: DataLineage) -> list[DataWarning]:
        """Return the reasons why held-out metrics of a model with `lineage` may be optimistically biased."""
        warnings = []
        duplicate_usages = propagate_to_duplicates(self.index, self.get_sample_usages())
        prior_usages = lineage.get_prior_usages(self.index)
        for split, usage_description in LEAKING_USAGES.items():
            indices = self[split]
            is_duplicate = duplicate_usages[indices] > USAGE_BY_SPLIT[split]
            is_in_lineage = (prior_usages[indices] > USAGE_BY_SPLIT[split]) & ~is_duplicate
            lineage_cause = f"are, or share a group with, ones that an earlier run was {usage_description}"
            leaked_indices_by_cause = {
                "are also in an earlier split": indices[is_duplicate],
                lineage_cause: indices[is_in_lineage],
            }
            for cause, leaked_indices in leaked_indices_by_cause.items():
                if len(leaked_indices):
                    message = f"{len(leaked_indices):,} {split} images {cause}"
                    warnings.append(DataWarning(f"{message}: {self._format_names(leaked_indices)}", split))
        if len(self["val"]) > 2 * len(self["train"]):
            warnings.append(DataWarning("most of the images are for validation; check the data's splits"))
        if self.index.groups is None and _get_generated_splits(self.index):
            scene_indices = load_candidates(self.index).scene_indices
            if len(scene_indices):
                message = (
                    f"{len(scene_indices):,} images are similar, as from a fixed camera, but too many to "
                    "be duplicates, so they are split individually. If some show the same object, set "
                    f"--data.group_column or --data.group_by directory: {self._format_names(scene_indices)}"
                )
                warnings.append(DataWarning(message))
        return warnings + list(map(DataWarning, lineage.get_warnings(self.index)))

    def _describe_empty_split(self, split: str) -> str:
        message = f"the data has no {split} images"
        if split == "test":
            return f"{message}; evaluate its validation images with `validate`, or set another --data.source"
        if split == "val":
            group_hint = "" if self.index.groups is None else f", or {GROUP_HINT}"
            return (
                f"{message}: each class must keep one training image, duplicates and groups stay together, "
                f"and images that a checkpoint was trained on cannot be held out. Add images{group_hint}"
            )
        return message

    def _format_names(self, indices: np.ndarray) -> str:
        return format_list(map(self.index.get_name, indices.tolist()), 3)

    def _get_classes(self, split: str) -> set[str]:
        class_indices = np.flatnonzero(self.index.count_class_samples(self[split]))
        return {self.index.classes[class_index] for class_index in class_indices}


def assign_splits(
    index: DatasetIndex, val_fraction: float, test_fraction: float, seed: int, lineage: DataLineage
) -> Splits:
    """Keep the source's splits, and generate the missing ones from samples that `lineage` has not used."""
    pool_indices = _get_pool_indices(index)
    generated_splits = _get_generated_splits(index)
    if not generated_splits:
        return _build_splits(index, pool_indices, index.splits[pool_indices], val_fraction > 0)

    inputs = SplitInputs.from_index(index, lineage).select(pool_indices)
    if "test" not in generated_splits:
        test_fraction = 0
    if not test_fraction:
        pool_splits = inputs.assign_splits({"val": val_fraction}, seed)
    else:
        pool_splits = inputs.assign_splits({"val": DEFAULT_HOLDOUT_FRACTION, "test": test_fraction}, seed)
        if val_fraction != DEFAULT_HOLDOUT_FRACTION:  # drawn afterward, so that it cannot move the test split
            is_non_test = pool_splits != "test"
            fractions = {"val": val_fraction / (1 - test_fraction)}
            pool_splits[is_non_test] = inputs.select(is_non_test).assign_splits(fractions, seed)

    splits = _build_splits(index, pool_indices, pool_splits, val_fraction > 0)
    holdout_splits = [
        split for split, fraction in [("val", val_fraction), ("test", test_fraction)] if fraction
    ]
    splits.stratification_error = _describe_missing_classes(splits, holdout_splits, pool_indices, inputs)
    return splits


def restore_splits(index: DatasetIndex, state: dict[str, Any]) -> Splits:
    """Return the splits that a run made of this same dataset, from their `Splits.state_dict`."""
    has_validation = len(state["val"]) > 0
    if "fold" in state:
        digests_by_split = {"train": state["train"], "val": state["val"], "test": state["fold"]}
        indices = {
            split: np.flatnonzero(np.isin(index.digests, digests.cpu()) & (index.splits != "test"))
            for split, digests in digests_by_split.items()
        }
        return Splits(index, indices, has_validation, is_fold=True)
    pool_indices = _get_pool_indices(index)
    pool_splits = index.splits[pool_indices]
    if _get_generated_splits(index):
        masks = [np.isin(index.digests[pool_indices], state[split].cpu()) for split in ("train", "val")]
        pool_splits = np.select(masks, ["train", "val"], "test")
    return _build_splits(index, pool_indices, pool_splits, has_validation)


def select_unseen_samples(
    splits: Splits, split: str, lineage: DataLineage, state: dict[str, Any]
) -> np.ndarray:
    """Return the indices to evaluate a checkpoint on, given its `lineage` and its splits' `state`.

    Samples that the model has used are excluded from a generated split. A split that the source defines, or
    that the checkpoint recorded for this same dataset, is kept with a warning.
    """
    index = splits.index
    indices = splits[split]
    prior_usages = lineage.get_prior_usages(index)
    is_leaked = prior_usages > USAGE_BY_SPLIT[split]
    usage_description = LEAKING_USAGES[split]
    log_warning(*lineage.get_warnings(index))
    if split in index.splits or index.fingerprint == state.get("fingerprint"):
        if leaked_count := int(is_leaked[indices].sum()):
            log_warning(
                f"the model was {usage_description} {leaked_count:,} of these {len(indices):,} images, "
                "or on their groups"
            )
        return indices

    if UNSPLIT in index.splits:  # a different dataset with no splits is evaluated in full
        indices = np.arange(len(index))
    if split == "val":
        prior_val_indices = np.flatnonzero(lineage.match_samples(index) == SplitUsage.VAL)
        is_prior_test = prior_usages[indices] == SplitUsage.TEST
        if 2 * len(prior_val_indices) > len(state.get("val", prior_val_indices)):
            indices = prior_val_indices  # the checkpoint's own dataset, extended or re-encoded
        elif is_prior_test.any():
            log_info(f"{is_prior_test.sum():,} of the checkpoint's test images", topic="Excluded")
            indices = indices[~is_prior_test]
            require(len(indices), "these are the checkpoint's test images; evaluate them with `test`")
    if leaked_count := int(is_leaked[indices].sum()):
        group_clause = "" if index.groups is None else ", or their groups"
        require(
            leaked_count < len(indices),
            f"the model was {usage_description} all these images{group_clause}; set another --data.source",
        )
        log_info(
            f"{leaked_count:,} images that the model was {usage_description}{group_clause}", topic="Excluded"
        )
    return indices[~is_leaked[indices]]


def _get_generated_splits(index: DatasetIndex) -> list[str]:
    """Return the splits that the source lacks. Only a source with no splits gets a test split."""
    if UNSPLIT in index.splits:
        return ["val", "test"]
    return [] if "val" in index.splits else ["val"]


def _get_pool_indices(index: DatasetIndex) -> np.ndarray:
    """Return the samples that generated splits are taken from."""
    return np.flatnonzero(index.splits == (UNSPLIT if UNSPLIT in index.splits else "train"))


def _build_splits(
    index: DatasetIndex, pool_indices: np.ndarray, pool_splits: np.ndarray, has_validation: bool
) -> Splits:
    sample_splits = index.splits.copy()
    sample_splits[pool_indices] = pool_splits
    if not has_validation:
        sample_splits[sample_splits == "val"] = "train"
    indices = {split: np.flatnonzero(sample_splits == split) for split in USAGE_BY_SPLIT}
    return Splits(index, indices, has_validation)


def _describe_missing_classes(
    splits: Splits, holdout_splits: list[str], pool_indices: np.ndarray, inputs: SplitInputs
) -> str:
    """Explain why a generated split lacks a class that has enough images. Return "" if none does."""
    index = splits.index
    distinct_indices = pool_indices[np.unique(inputs.digests, return_index=True)[1]]
    is_large_enough = index.count_class_samples(distinct_indices) >= MIN_STRATIFIED_CLASS_SIZE
    for split in holdout_splits:
        is_missing = index.count_class_samples(splits[split]) == 0
        missing_classes = np.flatnonzero(is_large_enough & is_missing)
        for class_index in missing_classes:
            is_member = inputs.labels[:, class_index] if index.multi_label else inputs.labels == class_index
            cause = _describe_cause(index, inputs.select(is_member), split, 1 + len(holdout_splits))
            if cause:
                names = format_list(index.classes[class_index] for class_index in missing_classes)
                return (
                    f"the generated {split} split would have no image of class {names}: the "
                    f"{is_member.sum():,} images of {index.classes[class_index]} {cause}"
                )
    return ""


def _describe_cause(index: DatasetIndex, class_inputs: SplitInputs, split: str, split_count: int) -> str:
    """Return what keeps a class out of `split`, and the fix.

    Return "" if it is only that, in multi-label data, all its images are needed for rarer labels.
    """
    group_count = len(np.unique(class_inputs.split_group_ids))
    is_used = class_inputs.prior_usages > USAGE_BY_SPLIT[split]
    unused_group_count = len(np.unique(class_inputs.split_group_ids[~is_used]))
    if is_used.any() and group_count >= split_count > unused_group_count:
        return (
            f"include {is_used.sum():,} that the initial checkpoint or the teacher was "
            f"{LEAKING_USAGES[split]}, which cannot be held out. "
            f"Add new images of that class, or give the data its own {split} split"
        )
    if group_count == len(np.unique(class_inputs.digests)):
        return ""
    if index.groups is None:
        return (
            f"are duplicates of {pluralize(group_count, 'distinct image')}, which `audit` lists. "
            "Add distinct images, or exclude the class with --data.exclude"
        )
    return (
        f"are in {pluralize(group_count, 'group')}, too few for {split_count} splits with every class. "
        f"Add groups, define the splits yourself, or {GROUP_HINT}"
    )
