"""The common form of every dataset: encoded images, each with its labels, split and group."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from lit_vision.data.multilabel import Labels, compute_strata, count_class_samples, format_label, to_multi_hot
from lit_vision.data.scan import ImageStore, scan_images
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import format_list, require
from lit_vision.support.files import escape_invalid_bytes, hash_bytes, hash_values

UNSPLIT = ""  # the split of every sample in a source that defines no splits


@dataclass(frozen=True)
class ReaderOptions:
    """The settings that control layout detection. `ImageData` documents each of them."""

    plain: bool = False
    label_files: str | Sequence[str] | None = None
    label_pattern: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    multi_label: bool = False
    exclude: tuple[str, ...] = ()
    split_column: str | None = None
    group_by: str = "auto"
    label_separator: str | None = None


@dataclass(frozen=True)
class Origins:
    """The files or directories that the labels, splits and groups came from, as phrases for the user."""

    labels: str
    splits: str | None = None
    groups: str | None = None


@dataclass(frozen=True)
class SampleList:
    """A dataset as its files describe it, before any image is decoded."""

    images: ImageStore
    labels: Sequence[Labels]  # of length 1, unless the data is multi-label
    splits: Sequence[str]  # "train", "val", "test" or UNSPLIT
    origins: Origins
    class_order: Sequence[str] = ()  # if the format defines one; other names are sorted
    groups: Sequence[str] = ()  # images with the same non-empty group stay in one generated split
    warnings: Sequence[str] = ()
    keep_empty_classes: bool = False  # whether classes of `class_order` without images are kept
    used_files: Sequence[str] = ()  # the label files that were read, relative to the source
    unused_files: Sequence[str] = ()  # files that list images of the source, but were not read
    has_directory_groups: bool = False  # whether `groups` are directory names, which other datasets reuse


class DatasetIndex:
    """The readable images of a `SampleList`. Each array attribute has one entry per image."""

    def __init__(self, samples: SampleList, skip_unreadable: bool = False, multi_label: bool = False) -> None:
        self.origins = samples.origins
        self.used_files = list(samples.used_files)
        self.unused_files = list(samples.unused_files)
        self.multi_label = multi_label
        self.warnings = list(samples.warnings)
        log_warning(*self.warnings)

        records, errors = scan_images(samples.images)
        self.unreadable = {samples.images.get_name(row): reason for row, reason in errors.items()}
        if errors:
            self._report_unreadable(len(samples.labels), skip_unreadable)
        self._images = samples.images
        self.rows = np.delete(np.arange(len(samples.labels)), list(errors))  # indices into `samples`
        self.splits = np.delete(np.array(samples.splits, dtype="U5"), list(errors))
        self.groups = np.array(samples.groups)[self.rows] if any(samples.groups) else None

        if errors:  # a million records take 330 MB, so they are copied only if necessary
            records = records[self.rows]
        self.digests = records["digest"].copy()  # hash of the file's content
        self.path_hashes = records["path_hash"]
        self.sizes = records["size"]  # (images, 2)
        self.perceptual_hashes = records["perceptual_hash"]
        self.radial_hashes = records["radial_hash"]
        self.white_level = int(records["white_level"].max()) or None  # of the 16-bit images, if any
        if self.groups is not None and samples.has_directory_groups:
            self.groups = _append_content_hashes(self.groups, self.digests)

        labels = [names for row, names in enumerate(samples.labels) if row not in errors]
        class_names = {name for names in set(labels) for name in names}
        require(class_names, f"no image has a label in {samples.origins.labels}")
        if samples.keep_empty_classes:
            class_names.update(samples.class_order)
        self._raw_classes = _sort_classes(class_names, samples.class_order)
        self.classes = [escape_invalid_bytes(name) for name in self._raw_classes]
        if multi_label:
            self.labels = self._merge_duplicate_labels(to_multi_hot(labels, self._raw_classes))
        else:
            class_indices = {name: class_index for class_index, name in enumerate(self._raw_classes)}
            self.labels = np.array([class_indices[name] for (name,) in labels], dtype=np.int64)
        self.strata = compute_strata(self.labels)

    def _report_unreadable(self, sample_count: int, skip_unreadable: bool) -> None:
        message = _describe_unreadable(self.unreadable, sample_count)
        require(len(self.unreadable) < sample_count, message)
        require(skip_unreadable, f"{message}\nFix or remove them, or add --data.skip_unreadable true")
        log_info(message, topic="Skipped")
        self.warnings.append(message)

    def _merge_duplicate_labels(self, labels: np.ndarray) -> np.ndarray:
        """Give identical files the union of their labels, as for a file in several class directories."""
        distinct_digests, file_indices = np.unique(self.digests, return_inverse=True)
        file_labels = np.zeros((len(distinct_digests), labels.shape[1]), bool)
        rows, class_indices = labels.nonzero()
        file_labels[file_indices[rows], class_indices] = True
        merged_labels = file_labels[file_indices]
        if changed_rows := np.flatnonzero((merged_labels != labels).any(axis=1)).tolist():
            examples = format_list(map(self.get_name, changed_rows), 3)
            self.warnings.append(
                f"{len(changed_rows):,} images inherit labels of identical files: {examples}"
            )
            log_warning(self.warnings[-1])
        return merged_labels

    def __len__(self) -> int:
        return len(self.rows)

    def get_label(self, index: int) -> str:
        return format_label(self.labels[index], self.classes)

    def count_class_samples(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Count the images of each class among `indices`."""
        return count_class_samples(self.labels[indices], len(self.classes))

    def open(self, index: int) -> BinaryIO:
        return self._images.open(int(self.rows[index]))

    def get_name(self, index: int) -> str:
        return self._images.get_name(int(self.rows[index]))

    @property
    def layout_summary(self) -> dict[str, Any]:
        """Where the labels, splits and groups came from, as JSON values. None means that there are none."""
        return {
            "labels": self.origins.labels,
            "splits": None if UNSPLIT in self.splits else self.origins.splits,
            "groups": None if self.groups is None else self.origins.groups,
            "used_files": self.used_files,
            "unused_files": self.unused_files,
        }

    @cached_property
    def group_hashes(self) -> np.ndarray:
        """The hash of each image's group name, or 0 for an image without a group."""
        if self.groups is None:
            return np.zeros(len(self), np.int64)
        names = self.groups.tolist()
        return np.array(
            [hash_bytes(ascii(normalize_numeric_id(name)).encode()) if name else 0 for name in names],
            np.int64,
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images, labels, splits and groups that is independent of their location."""
        arrays = [self.digests, self.labels, self.splits]
        if self.groups is not None:
            arrays.append(self.groups)
        return hash_values(self._raw_classes, [hashlib.sha256(array.data).hexdigest() for array in arrays])


def normalize_numeric_id(name: str) -> str:
    """Return a key that is equal for 007, 7 and 7.0, because spreadsheets rewrite numbers."""
    digits = name.removesuffix(".0")
    return f"/{int(digits)}" if digits.isdecimal() else name


def match_class_names(names: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Map each name to the class with the same name, or else the same numeric value. Omit other names."""
    key_counts = Counter(map(normalize_numeric_id, classes))
    classes_by_key = {key: name for name in classes if key_counts[key := normalize_numeric_id(name)] == 1}
    classes_by_key |= {name: name for name in classes}
    return {
        name: class_name
        for name in names
        if (class_name := classes_by_key.get(name) or classes_by_key.get(normalize_numeric_id(name)))
    }


def _append_content_hashes(groups: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Make group names specific to their images, so that a checkpoint's `clip1` is not every `clip1`."""
    names, group_indices = np.unique(groups, return_inverse=True)
    min_digests = np.full(len(names), np.iinfo(np.int64).max)
    np.minimum.at(min_digests, group_indices, digests)
    pairs = zip(names.tolist(), min_digests.tolist(), strict=True)
    return np.array([name and f"{name}@{digest % 2**32:08x}" for name, digest in pairs])[group_indices]


def _describe_unreadable(reasons: dict[str, str], sample_count: int) -> str:
    """List the unreadable images, with one line for each distinct reason."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    lines = [
        f"{format_list(names, 10 if len(names) <= 10 else 3)}: {reason}"
        for reason, names in names_by_reason.items()
    ]
    return f"{len(reasons):,} of {sample_count:,} images cannot be read:\n  " + format_list(lines, 50, "\n  ")


def _sort_classes(names: set[str], class_order: Sequence[str]) -> list[str]:
    """Put the names of `class_order` first. Sort the others, by value if they are all integers."""
    other_names = names.difference(class_order)
    is_numeric = all(name.isdecimal() for name in other_names)
    sorted_names = sorted(other_names, key=lambda name: (int(name) if is_numeric else 0, name))
    return [name for name in dict.fromkeys(class_order) if name in names] + sorted_names
