"""Detects the constant labels that stand in for the withheld labels of a test split."""

from collections.abc import Mapping
from dataclasses import replace

from lit_vision.data.multilabel import Labels
from lit_vision.data.readers.image_files import merge_label_files
from lit_vision.data.readers.label_file import LabelFileReader
from lit_vision.data.readers.layout import ImageFileLayout
from lit_vision.data.readers.names import find_split_in_path
from lit_vision.data.readers.shard_samples import UNLABELED
from lit_vision.support.errors import format_list, pluralize


def skip_unlabeled_test_rows(layout: ImageFileLayout, reader: LabelFileReader) -> ImageFileLayout:
    """Discard the listed labels of the test images if all are -1, and -1 is not one of the other classes."""
    listed_labels = merge_label_files(layout, reader, "labels")
    unlabeled_values = {(UNLABELED,), (f"{UNLABELED}.0",)}
    unlabeled_paths = {path for path, names in listed_labels.items() if names in unlabeled_values}
    if not unlabeled_paths:
        return layout
    listed_splits = merge_label_files(layout, reader, "split")
    test_paths = {
        path
        for path in listed_labels
        if listed_splits.get(path, find_split_in_path(reader.files.get_relative_path(path).split("/")[:-1]))
        == "test"
    }
    classes = {(name,) for name in layout.directory_classes.values()}
    classes.update(names for path, names in listed_labels.items() if path not in test_paths)
    if test_paths != unlabeled_paths or len(classes) < 2 or not classes.isdisjoint(unlabeled_values):
        return layout
    warning = (
        f"skipped {pluralize(len(test_paths), 'test row')} with the label {UNLABELED}, "
        f"which marks an unlabeled image, in {_format_listing_files(layout, reader, test_paths)}"
    )
    return replace(layout, unlabeled_paths=frozenset(test_paths), warnings=(*layout.warnings, warning))


def describe_constant_test_labels(
    layout: ImageFileLayout, reader: LabelFileReader, labels: Mapping[str, Labels], splits: Mapping[str, str]
) -> list[str]:
    """Return a warning if label files give all test images one label, and the other images have several."""
    test_paths = {path for path, split in splits.items() if split == "test"}
    test_labels = {labels[path] for path in test_paths}
    if len(test_paths) < 2 or len(test_labels) > 1:
        return []
    file_names = _format_listing_files(layout, reader, test_paths)
    if not file_names or len({labels[path] for path in splits if path not in test_paths}) < 2:
        return []
    return [
        f"the test split has only one class: all {len(test_paths):,} of its images have the label "
        f"{'|'.join(test_labels.pop())!r} in {file_names}. If that is a placeholder, the test metrics are "
        f"meaningless; remove those rows, or label them {UNLABELED} to skip them"
    ]


def _format_listing_files(layout: ImageFileLayout, reader: LabelFileReader, image_paths: set[str]) -> str:
    """Format the names of the label files that give labels to any of `image_paths`."""
    names = [
        reader.files.get_relative_path(spec.path)
        for spec in layout.label_files
        if spec.has_labels and not image_paths.isdisjoint(reader.read_rows(spec, layout.mask_paths))
    ]
    return format_list(names, 3)
