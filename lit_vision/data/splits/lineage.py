"""The samples that a model and its ancestors used, recognizable after renaming, re-encoding or cropping."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lit_vision.data.index import UNSPLIT, DatasetIndex
from lit_vision.data.perceptual_hash import (
    HASH_LENGTH,
    compute_distances,
    compute_tolerances,
    find_neighbors,
)
from lit_vision.data.radial_hash import NO_MATCH, RADIAL_HASH_SHAPE, match_center_crops
from lit_vision.data.splits.duplicates import load_cached_array, propagate_to_duplicates, reduce_max_by_group
from lit_vision.support.errors import require
from lit_vision.support.files import hash_source_files

MIN_DISTANCE_RATIO = 8  # with no pixels to compare, a match must be this many times nearer than other images
CHECKPOINT_KEYS = {
    "usages": "roles",
    "digests": "digests",
    "path_hashes": "places",
    "group_hashes": "groups",
    "perceptual_hashes": "sketches",
    "radial_hashes": "radial_hashes",
}


class SplitUsage(IntEnum):
    """How a sample was used. A higher value has had more effect on the weights. Checkpoints store these."""

    UNSEEN = 0
    TEST = 1
    VAL = 2
    TRAIN = 3


USAGE_BY_SPLIT = {"train": SplitUsage.TRAIN, "val": SplitUsage.VAL, "test": SplitUsage.TEST}


def _create_empty_column() -> np.ndarray:
    return np.empty(0, np.int64)


def _create_unknown_hashes(*shape: int) -> np.ndarray:
    return np.full(shape, np.nan, np.float16)


@dataclass(frozen=True, eq=False)
class DataLineage:
    """A table with a row for each sample. It holds no names and no pixels, so a checkpoint can be shared."""

    usages: np.ndarray = field(default_factory=_create_empty_column)  # SplitUsage values
    digests: np.ndarray = field(default_factory=_create_empty_column)  # of the file's bytes
    path_hashes: np.ndarray = field(default_factory=_create_empty_column)  # 0 if unknown
    group_hashes: np.ndarray = field(default_factory=_create_empty_column)  # 0 for no group
    perceptual_hashes: np.ndarray = field(default_factory=lambda: _create_unknown_hashes(0, HASH_LENGTH))
    radial_hashes: np.ndarray = field(default_factory=lambda: _create_unknown_hashes(0, *RADIAL_HASH_SHAPE))

    @classmethod
    def from_index(cls, index: DatasetIndex, usages: np.ndarray) -> Self:
        """Return the lineage of a run that uses each sample of `index` as in `usages`."""
        return cls(
            usages,
            index.digests,
            index.path_hashes,
            index.group_hashes,
            index.perceptual_hashes,
            index.radial_hashes,
        )

    @classmethod
    def from_digests(cls, digests: dict[str, np.ndarray]) -> Self:
        """Return the lineage of samples that are known only by their digests, given by split."""
        usages = np.concatenate([np.full(len(digests[split]), USAGE_BY_SPLIT[split]) for split in digests])
        return cls(
            usages,
            np.concatenate([*digests.values()]),
            np.zeros(len(usages), np.int64),
            np.zeros(len(usages), np.int64),
            _create_unknown_hashes(len(usages), HASH_LENGTH),
            _create_unknown_hashes(len(usages), *RADIAL_HASH_SHAPE),
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Restore what `to_tensors` returned. Checkpoints from before radial hashes get unknown ones."""
        columns = {
            name: tensors[key].cpu().numpy() for name, key in CHECKPOINT_KEYS.items() if key in tensors
        }
        if "radial_hashes" not in columns:
            columns["radial_hashes"] = _create_unknown_hashes(len(columns["usages"]), *RADIAL_HASH_SHAPE)
        return cls(**columns)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the columns as a checkpoint stores them."""
        return {key: torch.tensor(getattr(self, name)) for name, key in CHECKPOINT_KEYS.items()}

    def __add__(self, other: DataLineage) -> DataLineage:
        """Merge two lineages. A sample in both keeps the row with the higher usage, or else `other`'s."""
        if not len(self.usages):
            return other
        order = np.argsort(-np.concatenate([other.usages, self.usages]), kind="stable")
        sample_keys = np.concatenate(
            [lineage.digests ^ lineage.path_hashes ^ lineage.group_hashes for lineage in (other, self)]
        )
        _, first_positions = np.unique(sample_keys[order], return_index=True)
        kept_rows = order[first_positions]
        if (kept_rows < len(other.usages)).all():  # as on a resume; avoids a copy
            return other
        columns = {
            name: np.concatenate([getattr(other, name), getattr(self, name)])[kept_rows]
            for name in CHECKPOINT_KEYS
        }
        return DataLineage(**columns)

    def match_samples(self, index: DatasetIndex) -> np.ndarray:
        """Return the usage of each sample's original: the same bytes, or the image that it was made from."""
        usages = _look_up_usages(index.digests, self.digests, self.usages)
        for match in (self._match_reencoded_samples, self._match_cropped_samples):
            if len(unmatched_indices := np.flatnonzero(usages == SplitUsage.UNSEEN)):
                usages[unmatched_indices] = match(index, unmatched_indices)
        return usages

    def get_prior_usages(self, index: DatasetIndex) -> np.ndarray:
        """Return for each sample the highest usage of itself, its duplicates and its group."""
        if not len(self.usages):
            return np.full(len(index), SplitUsage.UNSEEN)
        usages = propagate_to_duplicates(index, self.match_samples(index))
        if index.groups is None:
            return usages
        group_hashes = index.group_hashes
        group_usages = np.maximum(usages, _look_up_usages(group_hashes, self.group_hashes, self.usages))
        return np.where(group_hashes != 0, reduce_max_by_group(group_usages, group_hashes), usages)

    def get_warnings(self, index: DatasetIndex) -> list[str]:
        """Return the reasons why samples of `index` may have been used, although they are not recognized."""
        warnings = []
        if self.group_hashes.any() and index.groups is None:
            warnings.append(
                "the model's data had groups, but this has none; see --data.group_column and --data.group_by"
            )
        if len(self.usages):
            path_hashes = index.path_hashes[self.match_samples(index) == SplitUsage.UNSEEN]
            used_path_hashes = self.path_hashes[self.usages > SplitUsage.TEST]
            if replaced_count := np.isin(path_hashes[path_hashes != 0], used_path_hashes).sum():
                warnings.append(
                    f"{replaced_count:,} files that the model was trained or validated on now hold different "
                    "images, which count as new"
                )
        return warnings

    def require_traceable(self, index: DatasetIndex) -> None:
        """Reject the checkpoint's own data if files that it knows only by digest may have been re-encoded."""
        has_hash = ~np.isnan(self.perceptual_hashes[:, 0])
        traceable_digests = np.concatenate([self.digests[has_hash], index.digests])
        missing_count = np.isin(self.digests, traceable_digests, invert=True).sum()
        if missing_count and UNSPLIT in index.splits:
            require(
                self.match_samples(index).all(),
                f"{missing_count:,} of the images that the checkpoint was trained on have changed or are "
                "missing, and its format is too old to recognize re-encoded files. Set --data.source to a "
                "directory of new images only",
            )

    def _match_reencoded_samples(self, index: DatasetIndex, sample_indices: np.ndarray) -> np.ndarray:
        """Return the usage of each sample that is a resized or re-encoded version of a removed file.

        Where the original is still in `index`, `propagate_to_duplicates` compares their pixels instead.
        """
        usages = np.full(len(sample_indices), SplitUsage.UNSEEN)
        is_missing = np.isnan(self.perceptual_hashes[:, 0])
        rows = np.flatnonzero(~is_missing)
        is_removed = ~np.isin(self.digests[rows], index.digests)
        if not is_removed.any():
            return usages
        reference_usages = _look_up_usages(self.digests[rows], self.digests, self.usages)
        reference_hashes = self.perceptual_hashes[rows]
        query_hashes = index.perceptual_hashes[sample_indices]
        hashes = np.vstack([reference_hashes, query_hashes])
        is_reference = np.arange(len(hashes)) < len(rows)
        tolerances = compute_tolerances(hashes)
        pairs, distances, background_distances = find_neighbors(
            hashes, ~is_reference, is_reference, 2 * tolerances
        )
        queries = pairs[:, 0] - len(rows)
        references = pairs[:, 1]

        # At any path, the original must be much nearer than other images.
        max_distances = np.minimum(tolerances, background_distances / MIN_DISTANCE_RATIO)
        pair_max_distances = max_distances[pairs[:, 0]]
        is_match = (distances <= pair_max_distances) & is_removed[references]
        pair_usages = reference_usages[references]
        np.maximum.at(usages, queries[is_match], pair_usages[is_match])

        # At the same path, it need only be the nearest. A path alone is no evidence: if a directory is
        # refilled with similar new images, a minority is nearest to its predecessor, and none is matched.
        path_tolerances = 2 * tolerances[len(rows) :]
        nearest_distances = path_tolerances.copy()
        np.minimum.at(nearest_distances, queries, distances)
        reference_paths = self.path_hashes[rows]
        has_path = reference_paths != 0
        removed = np.flatnonzero(is_removed & has_path)
        removed_paths: list[int] = reference_paths[removed].tolist()
        references_by_path = dict(zip(removed_paths, removed.tolist(), strict=True))
        path_hashes = index.path_hashes[sample_indices].tolist()
        references = np.array([references_by_path.get(path_hash, NO_MATCH) for path_hash in path_hashes])
        queries = np.flatnonzero(references != NO_MATCH)
        references = references[queries]
        distances = compute_distances(query_hashes[queries], reference_hashes[references])
        is_match = distances <= nearest_distances[queries]
        is_similar = distances <= path_tolerances[queries]
        if 2 * is_match.sum() > is_similar.sum():
            pair_usages = reference_usages[references]
            np.maximum.at(usages, queries[is_match], pair_usages[is_match])
        return usages

    def _match_cropped_samples(self, index: DatasetIndex, sample_indices: np.ndarray) -> np.ndarray:
        """Return the usage of each sample that is a center crop of a recorded one."""
        is_missing = np.isnan(self.radial_hashes[:, 0, 0])
        rows = np.flatnonzero(~is_missing)
        if not len(rows):
            return np.full(len(sample_indices), SplitUsage.UNSEEN)
        digests, first_positions = np.unique(self.digests[rows], return_index=True)
        query_hashes = index.radial_hashes[sample_indices]
        distinct_rows = rows[first_positions]
        reference_hashes = self.radial_hashes[distinct_rows]
        references = load_cached_array(
            f"crops-{hash_source_files(match_center_crops)}",
            [query_hashes, reference_hashes],
            lambda: match_center_crops(query_hashes, reference_hashes),
        )
        reference_usages = _look_up_usages(digests, self.digests, self.usages)
        return np.where(references == NO_MATCH, SplitUsage.UNSEEN, reference_usages[references])


EMPTY_LINEAGE = DataLineage()


def _look_up_usages(keys: np.ndarray, recorded_keys: np.ndarray, recorded_usages: np.ndarray) -> np.ndarray:
    """Return the highest usage that is recorded for each key."""
    usages = np.full(len(keys), SplitUsage.UNSEEN)
    for usage in sorted(USAGE_BY_SPLIT.values()):
        usage_keys = recorded_keys[recorded_usages == usage]
        usages[np.isin(keys, usage_keys)] = usage
    return usages
