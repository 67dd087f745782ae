"""Reads a map-style torch Dataset of images and labels, or a dict of them by split."""

import io
import os
from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from lit_vision.data.index import UNSPLIT, Origins, SampleList
from lit_vision.data.multilabel import LabelFormat, Labels, convert_python_label, parse_labels
from lit_vision.data.readers.image_stores import encode_lossless
from lit_vision.data.readers.names import SPLIT_NAMES
from lit_vision.support.console import track_progress
from lit_vision.support.errors import InputError, format_list, require
from lit_vision.support.files import hash_bytes, hash_values

DETERMINISM_CHECK_COUNT = 20  # this many items of each dataset are read twice


class DatasetImageStore:
    """An `ImageStore` that fetches each image from its dataset on demand, and keeps none in memory."""

    def __init__(self, datasets: dict[str, Any], multi_label: bool) -> None:
        self.datasets = datasets
        self.multi_label = multi_label
        self.items = [(split, index) for split, dataset in datasets.items() for index in range(len(dataset))]
        self.digests = []
        self.labels = []
        for row in track_progress(range(len(self.items)), "Reading the Dataset", len(self.items)):
            content, label = self._read_item(row)
            require(
                self.items[row][1] >= DETERMINISM_CHECK_COUNT or content == self._read_item(row)[0],
                f"{self.get_name(row)} differs each time it is read, so it cannot be cached or evaluated; "
                "remove its random transforms, and give ImageData an `augment` or a `transform`",
            )
            self.digests.append(hash_bytes(content))
            self.labels.append(label)
        self.key = hash_values(self.digests)

    def _read_item(self, row: int) -> tuple[bytes, int | str | Labels]:
        split, index = self.items[row]
        item = self.datasets[split][index]
        if isinstance(item, Mapping):
            item = item.get("image", item.get("img")), item.get("label", item.get("labels"))
        require(
            isinstance(item, tuple | list) and len(item) == 2 and item[1] is not None,
            f"{self.get_name(row)} must be (image, label), or a dict with those keys",
        )
        try:
            label = convert_python_label(item[1], self.multi_label)
            require(
                isinstance(label, int | str | tuple),
                f"its label must be an integer or a string, not {label!r}",
            )
            return encode_lossless(item[0]), label
        except InputError as error:
            raise InputError(f"{self.get_name(row)}: {error}") from error

    def open(self, index: int) -> BinaryIO:
        return io.BytesIO(self._read_item(index)[0])

    def get_name(self, index: int) -> str:
        split, item_index = self.items[index]
        return f"{split} item {item_index}".strip()

    def get_stamps(self) -> np.ndarray:
        return np.array(self.digests, np.int64)


def read_torch_dataset(source: Any, multi_label: bool) -> SampleList:
    datasets = dict(source) if isinstance(source, Mapping) else {UNSPLIT: source}
    require(
        datasets.keys() == {UNSPLIT} or datasets.keys() <= SPLIT_NAMES.keys(),
        f"the splits are train, val and test, not {format_list(datasets)}",
    )
    for dataset in datasets.values():
        require(
            _is_map_style(dataset) and len(dataset),
            f"give a path, or a Dataset with a length and items, not this {type(dataset).__name__}",
        )
    images = DatasetImageStore(datasets, multi_label)
    item_classes = [_get_class_names(datasets[split], index) for split, index in images.items]
    class_order: Sequence[Any] = next(filter(None, item_classes), [])

    def get_class_name(row: int, label: Any) -> str:
        if isinstance(label, int) and (names := item_classes[row] or class_order):
            require(
                0 <= label < len(names),
                f"{images.get_name(row)} has the label {label}, but there are {len(names)} classes",
            )
            label = names[label]
        return str(label)

    rows: list[list[Any]] = [[label] for label in images.labels]
    if multi_label:
        values = [label if isinstance(label, tuple) else str(label) for label in images.labels]
        parsed_labels = parse_labels(values, LabelFormat(multi_label, "|", is_verbatim=True))
        rows = [[int(name) if name.isdecimal() else name for name in names] for names in parsed_labels]
    labels = [tuple(get_class_name(row, label) for label in values) for row, values in enumerate(rows)]

    class_names = {name for names in labels for name in names}
    if not class_order and all(name.isdecimal() for name in class_names):
        # Integer labels keep their positions in the model's output, unless they are sparse IDs.
        max_label = max(map(int, class_names), default=0)
        class_order = range(max_label + 1) if max_label < 2 * len(class_names) else []
    splits = [SPLIT_NAMES.get(split, UNSPLIT) for split, _ in images.items]
    origins = Origins("the Dataset", "the keys of the dict of Datasets")
    return SampleList(images, labels, splits, origins, list(map(str, class_order)), keep_empty_classes=True)


def _is_map_style(dataset: Any) -> bool:
    has_methods = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_methods and not isinstance(dataset, IterableDataset | str | os.PathLike)


def _get_class_names(dataset: Any, index: int) -> Sequence[Any]:
    """Return the class names for an item of a torchvision or Hugging Face dataset, or an empty list."""
    if isinstance(dataset, Subset):
        return _get_class_names(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        dataset_index = bisect(dataset.cumulative_sizes, index)
        offset = [0, *dataset.cumulative_sizes][dataset_index]
        return _get_class_names(dataset.datasets[dataset_index], index - offset)
    if getattr(dataset, "target_transform", None):  # the labels no longer index `classes`
        return []
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        feature = features.get("label", features.get("labels"))
        class_label = getattr(feature, "feature", feature)  # a list feature wraps its element type
        return getattr(class_label, "names", [])
    names = getattr(dataset, "classes", [])
    return names if isinstance(names, list) else list(names)
