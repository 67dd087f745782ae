"""Detects classes and splits from directory names: `split/class`, `class/split` or `class`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

from lit_vision.data.detection.thumbnails import are_versions_of_same_images, sample_evenly
from lit_vision.data.index import UNSPLIT
from lit_vision.data.multilabel import Labels
from lit_vision.data.readers.errors import Fix, LayoutError
from lit_vision.data.readers.file_index import Entries, FileIndex, Parts, get_directory
from lit_vision.data.readers.names import (
    SPLIT_NAMES,
    SPLIT_WORD,
    find_split_in_name,
    find_split_in_path,
    parse_split_name,
    to_snake_case,
)
from lit_vision.support.errors import format_list

RESERVED_NAMES = {"annotations", "ground_truth", "masks", "thumbnails", "unlabeled", "unlabelled"}
ARCHIVE_PART = re.compile(r"images_(part_)?\d+")
GENERIC_WORDS = re.compile(r"images?|imgs?|data(set)?|set|files|jpe?g|png|v?\d+|_")
PLAIN_FIX = Fix("use every directory as a class", {"layout": "plain"}, is_fallback=True)
MAX_COMPARED_DIRECTORIES = 10
COMPARED_IMAGE_COUNT = 7

Subtrees = dict[str, Entries]  # by name: the image directories under a directory, with parts relative to it


class DirectoryRole(NamedTuple):
    class_name: str  # empty if the directory belongs to no class
    split: str
    subpath: Parts  # below the class and split directories


class ReservedNameError(LayoutError):
    """A directory with one of RESERVED_NAMES, or a part of an archive, would be a class."""

    def __init__(self, message: str, other_class_count: int, *fixes: Fix) -> None:
        super().__init__(message, *fixes)
        self.other_class_count = other_class_count


class DirectoryDetector:
    """Assigns a role to each directory that contains `images`. With `plain`, no structure is rejected."""

    def __init__(self, files: FileIndex, images: Entries, plain: bool) -> None:
        self.files = files
        self.images = images
        self.plain = plain

    def detect_roles(self) -> dict[str, DirectoryRole]:
        """Return the roles by directory path. Directories beside the split directories have none."""
        directories = {get_directory(path): parts[:-1] for parts, path in self.images}
        subtrees = _get_subtrees([(parts, directory) for directory, parts in directories.items()])
        while len(subtrees) == 1 and not parse_split_name(*subtrees):
            if not (inner_subtrees := _get_subtrees(*subtrees.values())):
                break
            subtrees = inner_subtrees  # it was a wrapper, such as extracting an archive creates
        if splits := self._find_split_directories(subtrees):
            return self._assign_within_splits(subtrees, splits)
        self._require_no_reserved_names([subtrees])
        self._require_distinct_classes(subtrees)
        return self._assign_within_classes(subtrees)

    def _find_split_directories(self, subtrees: Subtrees) -> dict[str, str]:
        """Return the splits by directory name, if any. `train` and `test_tube` may also be classes."""
        splits = {
            name: SPLIT_NAMES[match[1]] for name in subtrees if (match := SPLIT_WORD.search(name.lower()))
        }
        if not self.plain:
            splits = {name: split for name in subtrees if (split := find_split_in_name(name))} | splits
        subdirectory_counts = {name: len(_get_subtrees(subtrees[name])) for name in splits}
        other_names = [name for name in subtrees if name not in splits]
        if not any(subdirectory_counts.values()):
            # These directories contain images, as classes do, so only their names can make them splits.
            has_other_words = any(map(_has_other_words, splits))
            if has_other_words or len(other_names) >= len(splits):
                return {}
        if len(set(splits.values())) > 1 and len(splits) >= len(other_names):
            return splits
        if len(subtrees) == 1 and any(subdirectory_counts.values()):
            return splits
        if names := [name for name in splits if subdirectory_counts[name] > 1 and parse_split_name(name)]:
            fixes = [_build_source_fix(subtrees[names[0]])]
            if other_names:
                fixes.append(self._build_exclude_fix([subtrees[name] for name in other_names]))
            raise LayoutError(
                f"cannot determine whether {format_list(names)} is a split, or a class like "
                f"{format_list(other_names or splits)}; rename it, or give a label file with a split column",
                *fixes,
            )
        return {}

    def _assign_within_splits(self, subtrees: Subtrees, splits: dict[str, str]) -> dict[str, DirectoryRole]:
        split_classes = {}
        for name, split in splits.items():
            names = [other_name for other_name in splits if splits[other_name] == split]
            if len(names) > 1:
                raise LayoutError(
                    f"{format_list(names)} could each be the {split} split; "
                    "keep one, or list them in a label file",
                    *(
                        self._build_exclude_fix([subtrees[other] for other in names if other != kept_name])
                        for kept_name in names
                    ),
                )
            classes = _get_subtrees(subtrees[name])
            if len(classes) == 1 and next(iter(classes)).lower() in (name.lower(), split, "images"):
                classes = _get_subtrees(*classes.values())  # as in train/train/cat
            split_classes[name] = classes
        self._require_no_reserved_names(list(split_classes.values()))

        roles: dict[str, DirectoryRole] = {}
        for name, classes in split_classes.items():
            self._require_distinct_classes(classes)
            roles |= {
                directory: DirectoryRole("", splits[name], parts) for parts, directory in subtrees[name]
            }
            for class_name, entries in classes.items():
                roles |= {
                    directory: DirectoryRole(class_name, splits[name], parts) for parts, directory in entries
                }
        return roles

    def _assign_within_classes(self, subtrees: Subtrees) -> dict[str, DirectoryRole]:
        split_roles = {
            directory: DirectoryRole(class_name, parse_split_name(parts[0]), parts[1:])
            for class_name, entries in subtrees.items()
            for parts, directory in entries
            if parts and parse_split_name(parts[0])
        }
        is_complete = len(split_roles) == sum(map(len, subtrees.values()))
        class_splits = {(role.class_name, role.split) for role in split_roles.values()}
        split_counts = Counter(class_name for class_name, _ in class_splits)
        if not is_complete and (self.plain or max(split_counts.values(), default=0) < 2):
            return {  # vehicles/train is not a split
                directory: DirectoryRole(class_name, UNSPLIT, parts)
                for class_name, entries in subtrees.items()
                for parts, directory in entries
            }
        if unsplit_names := [name for name in subtrees if name not in split_counts]:
            raise LayoutError(
                f"{format_list(split_counts)} has split directories inside, "
                f"but {format_list(unsplit_names)} has none",
                self._build_exclude_fix([subtrees[name] for name in unsplit_names]),
                PLAIN_FIX,
            )
        return split_roles

    def _require_no_reserved_names(self, class_sets: list[Subtrees]) -> None:
        names = list(dict.fromkeys(name for classes in class_sets for name in classes))
        if self.plain or len(names) < 2:
            return
        reserved_names = [name for name in names if to_snake_case(name) in RESERVED_NAMES]
        part_names = [name for name in names if ARCHIVE_PART.fullmatch(name.lower())]
        other_class_count = len(names) - len(reserved_names) - len(part_names)
        if part_names:
            raise ReservedNameError(
                f"the directories {format_list(part_names)} are parts of a dataset, not its classes; add a "
                "label file, or a data.label_pattern for labels in the file names",
                other_class_count,
                PLAIN_FIX,
            )
        if reserved_names:
            reserved = [classes[name] for classes in class_sets for name in reserved_names if name in classes]
            raise ReservedNameError(
                f"the directory {format_list(reserved_names)} would be a class, but its name is reserved",
                other_class_count,
                self._build_exclude_fix(reserved),
                PLAIN_FIX,
            )

    def _require_distinct_classes(self, classes: Subtrees) -> None:
        """Reject a directory that is a copy or another version of the dataset."""
        if self.plain:
            return
        nested = {
            name: inner for name, entries in classes.items() if len(inner := _get_subtrees(entries)) > 1
        }
        for name, inner in nested.items():
            repeated_names = [other for other in inner if other in classes and other != name]
            if len(repeated_names) > 1 and 2 * len(repeated_names) > len(inner):
                raise LayoutError(
                    f"{_get_path(classes[name])} contains the directories {format_list(repeated_names)} "
                    "again, so it is not a class",
                    self._build_exclude_fix([classes[name]]),
                    _build_source_fix(classes[name]),
                    PLAIN_FIX,
                )
        if len(nested) < 2:
            return
        stems = {name: self._index_by_stem(classes[name]) for name in list(nested)[:MAX_COMPARED_DIRECTORIES]}
        for first, second in combinations(stems, 2):
            if _contain_same_images(stems[first], stems[second]):
                raise LayoutError(
                    f"{first} and {second} contain versions of the same images, in the directories "
                    f"{format_list(nested[first], 4)}",
                    _build_source_fix(classes[first]),
                    _build_source_fix(classes[second]),
                    PLAIN_FIX,
                )

    def _index_by_stem(self, entries: Entries) -> dict[str, str]:
        prefix = _get_path(entries) + os.sep
        paths = (path for _, path in self.images if path.startswith(prefix))
        return {path.removeprefix(prefix).rpartition(".")[0]: path for path in paths}

    def _build_exclude_fix(self, subtrees: list[Entries]) -> Fix:
        paths = list(map(_get_path, subtrees))
        description = f"ignore {format_list(map(self.files.get_relative_path, paths), 3)}"
        return Fix(description, {"exclude": list(map(self.files.to_glob, paths))})


def _get_subtrees(entries: Entries) -> Subtrees:
    subtrees = defaultdict(list)
    for parts, directory in entries:
        if parts:
            subtrees[parts[0]].append((parts[1:], directory))
    return dict(subtrees)


def _get_path(entries: Entries) -> str:
    """Return the directory that the parts of `entries` are relative to."""
    parts, directory = entries[0]
    return directory.rsplit(os.sep, len(parts))[0]


def _build_source_fix(entries: Entries) -> Fix:
    path = _get_path(entries)
    return Fix(f"use only {os.path.basename(path)}", {"source": path})


def _has_other_words(name: str) -> bool:
    """Return whether `name` has a non-generic word besides its split: `test_tube`, but not `test_images`."""
    return not parse_split_name(name) and bool(GENERIC_WORDS.sub("", SPLIT_WORD.sub("", to_snake_case(name))))


def _contain_same_images(first: dict[str, str], second: dict[str, str]) -> bool:
    """Return whether most files with equal stems show the same image, as in color/ and grayscale/."""
    shared_stems = [stem for stem in first if stem in second]
    if len(shared_stems) < 2 or 2 * len(shared_stems) < min(len(first), len(second)):
        return False
    sample = sample_evenly(shared_stems, COMPARED_IMAGE_COUNT)
    return are_versions_of_same_images([first[stem] for stem in sample], [second[stem] for stem in sample])


def detect_splits_from_paths(labels: Mapping[str, Labels]) -> dict[str, str]:
    """Return the split of each directory, if the labeled images are in directories like train/ and test/."""
    image_counts = Counter(map(get_directory, labels))
    class_directories = {(get_directory(path), name) for path, names in labels.items() for name in names}
    prefix_length = os.path.commonprefix([directory + os.sep for directory in image_counts]).rfind(os.sep)
    splits = {}
    split_counts: Counter[str] = Counter()
    has_exact_name = False
    for directory, image_count in image_counts.items():
        parts = directory[prefix_length:].split(os.sep)
        names = [name for name in parts if (directory, name) not in class_directories]
        splits[directory] = find_split_in_path(names)
        split_counts[splits[directory]] += image_count
        has_exact_name |= any(parse_split_name(name) in ("val", "test") for name in names)
    is_mostly_split = 2 * split_counts[UNSPLIT] < len(labels) and len(split_counts.keys() - {UNSPLIT}) > 1
    if len(split_counts) > 1 and (has_exact_name or is_mostly_split):
        return {directory: split or "train" for directory, split in splits.items()}
    return {}
