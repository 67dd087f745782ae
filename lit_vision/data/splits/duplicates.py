"""Duplicate groups, and split groups: the sets of samples that a generated split keeps together."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from lit_vision.data.decode import decode_image
from lit_vision.data.index import DatasetIndex
from lit_vision.data.perceptual_hash import (
    COMPARISON_SIZE,
    NEIGHBOR_COUNT,
    find_duplicate_candidates,
    have_independent_textures,
    have_same_content,
)
from lit_vision.data.scan import scan_images
from lit_vision.support.files import hash_source_files, hash_values, load_cached

# A connected set of candidates that exceeds this part of a class, or this size, is a *scene*: the images of
# a fixed camera or of one texture, which are similar without being duplicates.
SCENE_CLASS_FRACTION = 0.2
MAX_DUPLICATE_GROUP_SIZE = 200
MIN_SCENE_DISTANCE_RATIO = 2  # in a scene, a pair with a lower ratio is no nearer than any other pair

# The hashes alone confirm a pair that has this distance ratio, is similar to at most one more image, and
# leaves its split group small. Slightly shifted or recolored versions of an image thus stay together too.
CONFIRMING_DISTANCE_RATIO = 3
MAX_HASH_CONFIRMED_COMPONENT_SIZE = 3
HASH_CONFIRMED_CLASS_DIVISOR = 25  # at most 4% of a class

TEXTURE_DECODE_SIZE = 1024
CANDIDATE_DTYPE = np.dtype([("pair", np.int64, 2), ("is_hash_confirmed", bool), ("is_dropped", bool)])


class DisjointSet:
    """A union-find structure over sample indices. Indices with equal `keys` start in the same set."""

    def __init__(self, keys: np.ndarray) -> None:
        _, first_indices, key_indices, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        self.parents = first_indices[key_indices]
        self.sizes = counts[key_indices]  # valid at roots

    def find(self, index: int) -> int:
        """Return the root of the set that contains `index`."""
        while self.parents[index] != index:
            index = self.parents[index]
        return index

    def union(self, first_index: int, second_index: int) -> None:
        """Merge the sets that contain the two indices."""
        roots = [self.find(first_index), self.find(second_index)]
        smaller_root, larger_root = sorted(roots, key=lambda root: self.sizes[root])
        if smaller_root != larger_root:
            self.parents[smaller_root] = larger_root
            self.sizes[larger_root] += self.sizes[smaller_root]

    def find_all(self) -> np.ndarray:
        """Return the root of every index."""
        while (self.parents != (grandparents := self.parents[self.parents])).any():
            self.parents = grandparents
        return self.parents


class Candidates(NamedTuple):
    """Pairs of samples that differ in their bytes and may be duplicates, nearest first."""

    pairs: np.ndarray
    is_hash_confirmed: np.ndarray
    scene_indices: np.ndarray  # of the samples that are similar to many others, yet treated as distinct


def load_candidates(index: DatasetIndex) -> Candidates:
    """Return the dataset's duplicate candidates, from the cache if possible."""
    # Sorting by digest makes the result independent of the file names.
    digests, distinct_indices = np.unique(index.digests, return_index=True)
    strata = index.strata[distinct_indices]

    def find_candidates() -> np.ndarray:
        pairs, distance_ratios = find_duplicate_candidates(index.perceptual_hashes[distinct_indices])
        component_sizes, is_in_scene = _measure_components(pairs, strata)
        is_small = component_sizes <= MAX_HASH_CONFIRMED_COMPONENT_SIZE
        candidates = np.zeros(len(pairs), CANDIDATE_DTYPE)
        candidates["pair"] = pairs
        candidates["is_hash_confirmed"] = is_small & (distance_ratios >= CONFIRMING_DISTANCE_RATIO)
        candidates["is_dropped"] = is_in_scene & (distance_ratios < MIN_SCENE_DISTANCE_RATIO)
        return candidates

    candidates = load_cached_array("candidates", [digests, strata], find_candidates)
    pairs = distinct_indices[candidates["pair"]]
    is_kept = ~candidates["is_dropped"]
    return Candidates(pairs[is_kept], candidates["is_hash_confirmed"][is_kept], np.unique(pairs[~is_kept]))


def get_duplicate_group_ids(index: DatasetIndex, pairs: np.ndarray | None = None) -> np.ndarray:
    """Return an ID for each sample that only its duplicates share. `pairs` restricts the candidates."""
    if pairs is None:
        pairs = load_candidates(index).pairs
    duplicate_groups = DisjointSet(index.digests)
    _merge_confirmed_pairs(index, duplicate_groups, pairs, np.zeros(len(pairs), int))
    return duplicate_groups.find_all()


def get_split_group_ids(index: DatasetIndex) -> np.ndarray:
    """Return an ID for each sample that its duplicates and the other samples of its group share."""
    group_arrays = [] if index.groups is None else [index.groups]
    return load_cached_array(
        "split_groups", [index.digests, index.strata, *group_arrays], lambda: _compute_split_group_ids(index)
    )


def reduce_max_by_group(values: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return for each sample the maximum of the non-negative `values` over its group."""
    distinct_ids, group_indices = np.unique(group_ids, return_inverse=True)
    maxima = np.zeros(len(distinct_ids), values.dtype)
    np.maximum.at(maxima, group_indices, values)
    return maxima[group_indices]


def propagate_to_duplicates(index: DatasetIndex, usages: np.ndarray) -> np.ndarray:
    """Return for each sample the highest usage among its duplicates."""
    usages = reduce_max_by_group(usages, index.digests)
    pairs = load_candidates(index).pairs
    first_usages, second_usages = usages[pairs.T]
    differing_pairs = pairs[first_usages != second_usages]
    return reduce_max_by_group(usages, get_duplicate_group_ids(index, differing_pairs))


def load_cached_array(name: str, inputs: list[np.ndarray], compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `compute()`, cached by the content of `inputs` and by the code that hashes and compares."""
    input_hashes = [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in inputs]
    code_hash = hash_source_files(compute, DisjointSet, find_duplicate_candidates, scan_images, decode_image)
    path = f"duplicates/{name}-{hash_values(input_hashes, code_hash)}.npy"
    return load_cached(path, lambda file: np.save(file, compute()), np.load)


def _compute_split_group_ids(index: DatasetIndex) -> np.ndarray:
    split_groups = DisjointSet(index.digests)
    if index.groups is not None:
        first_indices: dict[int, int] = {}
        for sample_index in np.flatnonzero(index.group_hashes).tolist():
            first_index = first_indices.setdefault(int(index.group_hashes[sample_index]), sample_index)
            split_groups.union(sample_index, first_index)
    declared_ids = split_groups.find_all().copy()

    pairs, is_hash_confirmed, _ = load_candidates(index)
    class_sizes = np.bincount(index.strata)[index.strata]
    max_sizes = np.maximum(2, class_sizes // HASH_CONFIRMED_CLASS_DIVISOR)
    max_pair_sizes = max_sizes[pairs].min(axis=1)
    max_unchecked_sizes = np.where(is_hash_confirmed, max_pair_sizes, 0)
    merged_pairs = _merge_confirmed_pairs(index, split_groups, pairs, max_unchecked_sizes)

    # A slowly changing scene is a chain of pairs that each pass as duplicates. Such chains are undone.
    _, is_in_scene = _measure_components(merged_pairs, index.strata)
    split_groups = DisjointSet(declared_ids)
    for first_index, second_index in merged_pairs[~is_in_scene].tolist():
        split_groups.union(first_index, second_index)
    return split_groups.find_all()


def _measure_components(pairs: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each pair the size of its connected component, and whether that is a scene."""
    components = DisjointSet(np.arange(len(strata)))
    for first_index, second_index in zip(*pairs.T.tolist(), strict=True):
        components.union(first_index, second_index)
    roots = components.find_all()
    sizes = components.sizes[roots]
    max_sizes = (SCENE_CLASS_FRACTION * np.bincount(strata)).clip(NEIGHBOR_COUNT, MAX_DUPLICATE_GROUP_SIZE)
    is_in_scene = reduce_max_by_group(sizes > max_sizes[strata], roots)
    first_indices = pairs[:, 0]
    return sizes[first_indices], is_in_scene[first_indices]


def _merge_confirmed_pairs(
    index: DatasetIndex, groups: DisjointSet, pairs: np.ndarray, max_unchecked_sizes: np.ndarray
) -> np.ndarray:
    """Merge the pairs whose pixels agree into `groups`, and return those that caused a merge.

    A pair skips the pixel comparison if the merged group is within its entry of `max_unchecked_sizes`.
    """
    is_merged = np.zeros(len(pairs), bool)
    # Pairs are sorted by distance. Once a pixel comparison fails for both groups, skip their remaining pairs.
    closed_roots: set[int] = set()
    for pair_index, (first_index, second_index) in enumerate(pairs.tolist()):
        roots = [groups.find(first_index), groups.find(second_index)]
        if roots[0] == roots[1]:
            continue
        if groups.sizes[roots].sum() > max_unchecked_sizes[pair_index]:
            if closed_roots.issuperset(roots):
                continue
            if not _are_duplicates(index, first_index, second_index):
                closed_roots.update(roots)
                continue
        groups.union(first_index, second_index)
        is_merged[pair_index] = True
    return pairs[is_merged]


def _are_duplicates(index: DatasetIndex, first_index: int, second_index: int) -> bool:
    def decode_pair(min_size: int) -> tuple[Image.Image, Image.Image]:
        with index.open(first_index) as first_file, index.open(second_index) as second_file:
            return decode_image(first_file, min_size), decode_image(second_file, min_size)

    images = decode_pair(2 * COMPARISON_SIZE)
    if not have_same_content(*images):
        return False
    if any(image.size != image.info["full_size"] for image in images):
        images = decode_pair(TEXTURE_DECODE_SIZE)
    return not have_independent_textures(*images)
