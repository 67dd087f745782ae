"""Reads parquet files in the Hugging Face layout: a column of encoded images and a column of labels."""

from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lit_vision.data.index import SampleList
from lit_vision.data.multilabel import LabelFormat, Labels, parse_labels, to_label_tuple
from lit_vision.data.readers.arrow_cache import load_image_table
from lit_vision.data.readers.layout import ShardLayout, ShardSpec
from lit_vision.data.readers.shard_samples import (
    UNLABELED,
    ShardSamples,
    build_sample_list,
    require_single_labels,
)
from lit_vision.support.errors import InputError, format_list, require
from lit_vision.support.files import hash_file_stat, hash_values

BATCH_BYTES = 2**24


def read_parquet_shards(layout: ShardLayout) -> SampleList:
    parts = [_read_metadata(shard, layout.label_format) for shard in layout.shards]
    cache_key = hash_values(
        [
            (hash_file_stat(part.shard.path), part.shard.image_column, part.get_labeled_mask())
            for part in parts
        ]
    )
    images = load_image_table(cache_key, lambda: chain.from_iterable(map(_generate_batches, parts)))
    return build_sample_list(layout, images, parts)


def read_parquet_column(path: Path, column: str) -> list[Any]:
    try:
        return pq.read_table(path, columns=[column])[0].to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read column {column} of {path}: {error}") from error


def read_parquet_strings(path: Path, column: str | None) -> list[str]:
    """Return a column's values as strings, which are empty for nulls, or none if `column` is None."""
    values = read_parquet_column(path, column) if column else []
    return ["" if value is None else str(value) for value in values]


def _read_metadata(shard: ShardSpec, label_format: LabelFormat) -> ShardSamples:
    return ShardSamples(
        shard,
        _read_labels(shard, label_format),
        read_parquet_strings(shard.path, shard.split_column),
        read_parquet_strings(shard.path, shard.group_column),
    )


def _read_labels(shard: ShardSpec, label_format: LabelFormat) -> list[Labels | None]:
    values = read_parquet_column(shard.path, shard.label_columns[0])
    null_values = (None,) if label_format.multi_label else (None, "")
    null_count = sum(value in null_values for value in values)
    if shard.split == "test" and null_count == len(values):
        return [None] * len(values)
    require(
        not null_count,
        f"{shard.path} has no label in {null_count:,} rows; remove them, or label them -1 to skip them",
    )
    label_values = [to_label_tuple(value) if isinstance(value, list) else str(value) for value in values]
    parsed_labels = parse_labels([value for value in label_values if value != UNLABELED], label_format)
    if not label_format.multi_label:
        require_single_labels(shard.path, parsed_labels)
    labels = iter(_replace_indices_with_names(shard, parsed_labels))
    return [None if value == UNLABELED else next(labels) for value in label_values]


def _replace_indices_with_names(shard: ShardSpec, labels: list[Labels]) -> list[Labels]:
    if not shard.class_names:
        return labels
    names = {str(class_index): name for class_index, name in enumerate(shard.class_names)}
    unknown_indices = sorted({index for indices in set(labels) for index in indices} - {*names, UNLABELED})
    require(
        not unknown_indices,
        f"{shard.path} names {len(names)} classes, but has labels {format_list(unknown_indices)}",
    )
    named_labels = {
        indices: tuple(names[index] for index in indices if index != UNLABELED) for indices in set(labels)
    }
    return [named_labels[indices] for indices in labels]


def _generate_batches(part: ShardSamples) -> Iterator[dict]:
    """Yield the labeled images of one file, in batches of about BATCH_BYTES."""
    path = part.shard.path
    is_labeled = part.get_labeled_mask()
    if not any(is_labeled):
        return
    batch_size = min(1024, max(1, BATCH_BYTES * len(is_labeled) // path.stat().st_size))
    start = 0
    try:
        file = pq.ParquetFile(
            path, pre_buffer=False, buffer_size=2**20
        )  # the default buffers whole row groups
        for batch in file.iter_batches(batch_size, columns=[part.shard.image_column], use_threads=False):
            images = pc.struct_field(batch[0], "bytes") if pa.types.is_struct(batch[0].type) else batch[0]
            end = start + len(batch)
            mask = is_labeled[start:end]
            if any(mask):
                yield {
                    "image": images if all(mask) else images.filter(mask),
                    "name": [f"{path.name} row {row}" for row in compress(range(start, end), mask)],
                }
            start = end
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read the images in {path}: {error}") from error
