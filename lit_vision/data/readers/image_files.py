"""Reads image files, whose labels, splits and groups come from label files, directories or file names."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lit_vision.data.index import SampleList
from lit_vision.data.multilabel import Labels
from lit_vision.data.readers.errors import Fix, LayoutError
from lit_vision.data.readers.file_index import FileIndex, get_directory
from lit_vision.data.readers.image_stores import FileImageStore, PackedPaths
from lit_vision.data.readers.label_file import LabelFileReader
from lit_vision.data.readers.layout import ImageFileLayout
from lit_vision.data.readers.names import (
    SPLIT_WORD,
    find_split_in_name,
    to_snake_case,
)
from lit_vision.support.errors import InputError, require


def read_image_files(layout: ImageFileLayout, reader: LabelFileReader) -> SampleList:
    labels = assign_labels(layout, reader)
    splits = assign_source_splits(layout, reader, labels)
    require(splits, f"{layout.root} has no labeled images that data.exclude does not match")
    listed_groups = merge_label_files(layout, reader, "group")
    groups = []
    if listed_groups or layout.directory_groups:
        groups = [
            listed_groups.get(path) or layout.directory_groups.get(get_directory(path), "") for path in splits
        ]
    return SampleList(
        FileImageStore(layout.source, PackedPaths(splits)),
        [labels[path] for path in splits],
        list(splits.values()),
        layout.origins,
        groups=groups,
        warnings=layout.warnings,
        used_files=[reader.files.get_relative_path(spec.path) for spec in layout.label_files],
        unused_files=layout.unused_files,
        has_directory_groups=bool(layout.directory_groups),
    )


def assign_labels(layout: ImageFileLayout, reader: LabelFileReader) -> dict[str, Labels]:
    """Return the labels by image path, in sample order."""
    if layout.label_pattern:
        return _match_label_pattern(layout, reader.files)
    listed_labels = merge_label_files(layout, reader, "labels")
    if not layout.directory_classes:
        return dict(sorted(listed_labels.items()))
    directory_labels = {directory: (name,) for directory, name in layout.directory_classes.items()}
    labels: dict[str, Labels] = {
        path: names
        for _, path in reader.files.images
        if (names := directory_labels.get(get_directory(path))) and path not in layout.mask_paths
    }
    for path, names in listed_labels.items():
        if path not in layout.missing_paths:
            labels[path] = tuple(layout.class_aliases.get(name, name) for name in names)
    return labels


def assign_source_splits(
    layout: ImageFileLayout, reader: LabelFileReader, paths: Iterable[str]
) -> dict[str, str]:
    """Return the split that the source gives to each of `paths`. Omit the images that are in none."""
    listed_splits = merge_label_files(layout, reader, "split")
    splits = {}
    for path in paths:
        split = listed_splits.get(path) or layout.directory_splits.get(get_directory(path))
        if (split := split or layout.default_split) is not None:
            splits[path] = split
    return splits


def merge_label_files(layout: ImageFileLayout, reader: LabelFileReader, field: str) -> dict[str, Any]:
    """Return the `labels`, `split` or `group` that the label files give to each image. They must agree."""
    values: dict[str, Any] = {}
    sources: dict[str, Path] = {}
    for spec in sorted(layout.label_files, key=lambda spec: _is_train_val_union(spec.path)):
        for path, row in reader.read_rows(spec, layout.mask_paths).items():
            value = (row.split or spec.split) if field == "split" else getattr(row, field)
            if value in (None, "") or (field == "labels" and path in layout.unlabeled_paths):
                continue
            first_value = values.setdefault(path, value)
            first_source = sources.setdefault(path, spec.path)
            if first_value != value and not (first_value == "val" and _is_train_val_union(spec.path)):
                raise LayoutError(
                    f"{path} has the {field} {first_value!r} in {first_source}, but {value!r} in {spec.path}",
                    *build_label_file_fixes(reader.files, [spec.path for spec in layout.label_files]),
                )
    return values


def _is_train_val_union(path: Path) -> bool:
    """Return whether a file is named like trainval.txt, over which val.txt takes precedence."""
    return find_split_in_name(path.stem) == "train" and "val" in path.stem.lower()


def group_by_series(files: FileIndex, paths: Iterable[Path]) -> list[list[Path]]:
    """Group the files whose paths differ only in a split name, like train_fold0.csv and test_fold0.csv."""
    series: dict[str, list[Path]] = {}
    for path in paths:
        name = to_snake_case(files.get_relative_path(path)).replace("trainval", "train")
        series.setdefault(SPLIT_WORD.sub("*", name), []).append(path)
    return list(series.values())


def build_label_file_fixes(
    files: FileIndex, paths: Iterable[Path], kept_paths: Iterable[Path] = ()
) -> list[Fix]:
    """Return a fix for each series of `paths`, which reads that series and `kept_paths`."""
    fixes = []
    for series in group_by_series(files, paths):
        globs = list(map(files.to_glob, [*kept_paths, *series]))
        description = f"use {' and '.join(map(files.get_relative_path, series[:3]))}"
        fixes.append(Fix(description, {"label_files": globs if len(globs) > 1 else globs[0]}))
    return fixes


def _match_label_pattern(layout: ImageFileLayout, files: FileIndex) -> dict[str, Labels]:
    try:
        pattern = re.compile(layout.label_pattern or "")
    except re.error as error:
        raise InputError(f"data.label_pattern is not a regular expression: {error}") from error
    require(pattern.groups == 1, "data.label_pattern needs exactly one capturing group, around the label")
    labels: dict[str, Labels] = {}
    for parts, path in files.images:
        if path in layout.mask_paths:
            continue
        if (match := pattern.search(parts[-1])) and match[1]:
            labels[path] = (match[1],)
        elif "test" not in map(find_split_in_name, parts[:-1]):  # test images are often unlabeled
            raise InputError(f"data.label_pattern finds no label in {path}")
    return labels
