"""Detects the columns of parquet files that contain encoded images."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lit_vision.data.detection.column_names import (
    GROUP_COLUMNS,
    SPLIT_COLUMNS,
    find_entity_columns,
    infers_groups,
    is_same_partition,
)
from lit_vision.data.detection.label_format import detect_label_format
from lit_vision.data.detection.shards import describe_shards, detect_shard_splits, require_shard_options
from lit_vision.data.index import UNSPLIT, Origins, ReaderOptions
from lit_vision.data.readers.errors import MULTILABEL_FIX, Fix, LayoutError, format_flags
from lit_vision.data.readers.file_index import FileIndex
from lit_vision.data.readers.layout import ShardLayout, ShardSpec
from lit_vision.data.readers.names import to_snake_case
from lit_vision.data.readers.parquet import read_parquet_column, read_parquet_strings
from lit_vision.support.errors import InputError, format_list, require


def detect_parquet_layout(files: FileIndex, paths: Sequence[Path], options: ReaderOptions) -> ShardLayout:
    require_shard_options(options)
    splits = detect_shard_splits(files, paths, options)
    shards = [_detect_columns(path, split, options) for path, split in splits.items()]
    shards.sort(key=lambda shard: shard.split != "train")  # the training files define the class order
    first_shard = shards[0]
    label_column = first_shard.label_columns[0]
    location = describe_shards([shard.path for shard in shards])
    texts = {
        value
        for shard in shards
        for value in read_parquet_column(shard.path, shard.label_columns[0])
        if isinstance(value, str)
    }
    label_format, warnings = detect_label_format(sorted(texts), label_column, location, options)
    if options.multi_label and not texts:  # the elements of a list are names, even if one is `none`
        label_format = replace(label_format, is_verbatim=True)

    group_column = _detect_group_column(first_shard, options)
    if group_column:
        shards = [_add_group_column(shard, group_column, options) for shard in shards]
    if first_shard.split == UNSPLIT and not options.split_column:
        warnings += [
            f"column {name} of {location} is not used; to use it, add {format_flags({'split_column': name})}"
            for name in read_parquet_schema(first_shard.path).names
            if to_snake_case(name) in SPLIT_COLUMNS and name != label_column
        ]
    split_origin = f"column {options.split_column}" if options.split_column else "the file names"
    return ShardLayout(
        root=files.root,
        origins=Origins(
            labels=f"column {label_column} of {location}",
            splits=f"{split_origin} of {location}",
            groups=group_column and f"column {group_column} of {location}",
        ),
        warnings=tuple(warnings),
        is_group_inferred=not options.group_column,
        shards=tuple(shards),
        label_format=label_format,
    )


def read_parquet_schema(path: Path) -> pa.Schema:
    try:
        return pq.read_schema(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a complete parquet file ({error}); download it again") from error


def find_image_columns(schema: pa.Schema) -> list[str]:
    """Return the binary columns, and the structs with a `bytes` field in which Hugging Face stores images."""
    return [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and "bytes" in field.type.names)
    ]


def _detect_columns(path: Path, split: str, options: ReaderOptions) -> ShardSpec:
    schema = read_parquet_schema(path)
    image_columns = [name for name in find_image_columns(schema) if options.image_column in (None, name)]
    if len(image_columns) != 1:
        raise LayoutError(
            f"{path} needs one column of image bytes; it has the columns {format_list(schema.names)}",
            *(Fix(f"use {name}", {"image_column": name}) for name in find_image_columns(schema)),
        )
    require(
        options.split_column in (None, *schema.names),
        f"{path} has no column {options.split_column!r}; it has {format_list(schema.names)}",
    )
    class_names = _read_class_names(schema)
    label_column = _choose_label_column(path, schema, list(class_names), options)
    names = class_names.get(label_column, [])
    name_counts = Counter(names)  # two classes may share a name, like ImageNet's bird and machine "crane"
    unique_names = [
        name if name_counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)
    ]
    return ShardSpec(
        path, split, image_columns[0], (label_column,), tuple(unique_names), options.split_column
    )


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of each Hugging Face `ClassLabel` column, or list of them."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        element = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if "names" in element:
            class_names[column] = element["names"]
    return class_names


def _choose_label_column(
    path: Path, schema: pa.Schema, class_label_columns: list[str], options: ReaderOptions
) -> str:
    list_columns = [
        field.name for field in schema if _is_list(field.type) and _is_categorical(field.type.value_type)
    ]
    columns = [field.name for field in schema if _is_categorical(field.type)] + list_columns
    for field in schema:
        is_label = field.name == (options.label_column or "label") and not class_label_columns
        require(
            not (is_label and pa.types.is_floating(field.type)),
            f"column {field.name} of {path} is floating-point, so its values look like regression targets. "
            "This project trains classifiers, so convert them to integers or strings",
        )
    if options.label_column:
        require(
            options.label_column in columns,
            f"{path} has no label column {options.label_column!r}; it has {format_list(columns)}",
        )
        candidates = [options.label_column]
    else:
        columns = [name for name in columns if name not in (options.group_column, options.split_column)]
        candidates = class_label_columns or [name for name in columns if "label" in name.lower()] or columns
        if options.multi_label:
            candidates = [name for name in candidates if name in list_columns] or list_columns or candidates
        else:
            candidates = [name for name in candidates if name not in list_columns] or candidates
    require(candidates, f"{path} has no column of integers or strings to use as labels")
    if len(candidates) > 1:
        fixes = [Fix(f"use {name}", {"label_column": name}) for name in candidates]
        raise LayoutError(f"{path}: the label column could be {format_list(candidates)}", *fixes)
    if candidates[0] in list_columns and not options.multi_label:
        raise LayoutError(f"{path} has lists of labels in column {candidates[0]}", MULTILABEL_FIX)
    return candidates[0]


def _detect_group_column(shard: ShardSpec, options: ReaderOptions) -> str | None:
    if options.group_by == "none":
        return None
    if not infers_groups(options):
        return options.group_column
    columns = [field.name for field in read_parquet_schema(shard.path) if _is_categorical(field.type)]
    candidates = [name for name in columns if to_snake_case(name) in GROUP_COLUMNS]
    for name in candidates + find_entity_columns(columns):
        labels = read_parquet_strings(shard.path, shard.label_columns[0])
        if not is_same_partition(read_parquet_strings(shard.path, name), labels):
            return name
    return None


def _add_group_column(shard: ShardSpec, column: str, options: ReaderOptions) -> ShardSpec:
    columns = read_parquet_schema(shard.path).names
    if column in columns:
        return replace(shard, group_column=column)
    require(not options.group_column, f"{shard.path} has no column {column!r}; it has {format_list(columns)}")
    return shard


def _is_list(dtype: pa.DataType) -> bool:
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def _is_categorical(dtype: pa.DataType) -> bool:
    is_text = dtype in (pa.string(), pa.large_string()) or pa.types.is_dictionary(dtype)
    return is_text or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)
