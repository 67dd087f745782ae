"""Reads a dataset in a custom format through the user's function, `data.reader`."""

import os
from pathlib import Path
from typing import Any

from lit_vision.data.index import UNSPLIT, Origins, SampleList
from lit_vision.data.multilabel import LabelFormat, LabelValue, convert_python_label, parse_labels
from lit_vision.data.readers.image_stores import FileImageStore, encode_lossless
from lit_vision.data.readers.names import SPLIT_NAMES
from lit_vision.support import plugins
from lit_vision.support.errors import InputError, require
from lit_vision.support.settings import Arguments, ImportPath


def read_custom_format(
    reader: ImportPath, reader_args: Arguments, source: Path, multi_label: bool
) -> SampleList:
    reader_name = str(getattr(reader, "__name__", reader))
    require(source.exists(), f"data.source {source} does not exist; give the path that {reader_name} reads")
    images = []
    label_values: list[LabelValue] = []
    splits = []
    groups = []
    for row_index, row in enumerate(plugins.instantiate("reader", reader, reader_args, source)):
        location = f"row {row_index} from {reader_name}"
        require(
            isinstance(row, tuple | list) and 2 <= len(row) <= 4 and row[1] is not None,
            f"{location} must be (image, label), optionally followed by a split and a group",
        )
        image, label, split, group = [*row, "", ""][:4]
        require(not split or split in SPLIT_NAMES, f"{location} has split {split!r}, not train, val or test")
        try:
            images.append(_to_path_or_bytes(image))
            label = convert_python_label(label, multi_label)
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
        require(multi_label or label != "", f"{location} has an empty label")
        label_values.append(label if isinstance(label, tuple) else str(label))
        splits.append(SPLIT_NAMES.get(split, UNSPLIT))
        groups.append("" if group is None else str(group))
    require(images, f"{reader_name} returned no images for {source}")
    require(all(splits) or not any(splits), f"{reader_name} must give a split in every row, or in none")
    labels = parse_labels(label_values, LabelFormat(multi_label, "|", is_verbatim=True))
    origins = Origins(reader_name, reader_name, reader_name)
    return SampleList(FileImageStore(source, images), labels, splits, origins, groups=groups)


def _to_path_or_bytes(image: Any) -> str | bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return str(Path(image).absolute())
    return encode_lossless(image)
