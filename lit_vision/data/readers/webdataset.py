"""Reads WebDataset tar shards in place. A sample is `KEY.jpg` with `KEY.cls` or `KEY.json`."""

import json
import math
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lit_vision.data.index import SampleList
from lit_vision.data.multilabel import LabelValue, parse_labels, to_label_tuple
from lit_vision.data.readers.errors import Fix, LayoutError
from lit_vision.data.readers.file_index import IMAGE_SUFFIXES, get_suffix
from lit_vision.data.readers.image_stores import read_byte_range
from lit_vision.data.readers.layout import ShardLayout, ShardSpec
from lit_vision.data.readers.shard_samples import (
    UNLABELED,
    ShardSamples,
    build_sample_list,
    require_single_labels,
)
from lit_vision.support.console import track_progress
from lit_vision.support.errors import InputError, format_list, require
from lit_vision.support.files import encode_utf8, hash_file_stat, hash_source_files, hash_values, load_cached

TEXT_FIELDS = ("name", "label", "split", "group")  # of a shard's index; all but the name are JSON
Members = dict[str, tarfile.TarInfo]  # the files of one sample, by extension


class TarImageStore:
    """An `ImageStore` of tar members. `indexes` has an array of names, offsets and sizes for each shard."""

    def __init__(self, root: Path, paths: list[Path], indexes: list[np.ndarray]) -> None:
        self.key = hash_values([str(root), paths[0].name])
        self.paths = paths
        self.indexes = indexes
        self.start_indices = np.cumsum([0, *map(len, indexes)])

    def _locate_sample(self, index: int) -> tuple[Path, np.void]:
        shard_index = int(self.start_indices.searchsorted(index, "right")) - 1
        return self.paths[shard_index], self.indexes[shard_index][index - self.start_indices[shard_index]]

    def open(self, index: int) -> BinaryIO:
        path, sample = self._locate_sample(index)
        return read_byte_range(path, sample["offset"], sample["size"])

    def get_name(self, index: int) -> str:
        path, sample = self._locate_sample(index)
        return f"{path.name}/{sample['name'].decode()}"

    def get_stamps(self) -> np.ndarray:
        shards = zip(self.paths, self.indexes, strict=True)
        return np.concatenate([hash_file_stat(path) ^ index["offset"] for path, index in shards])


def read_tar_shards(layout: ShardLayout) -> SampleList:
    indexes = [
        _load_index(shard) for shard in track_progress(layout.shards, "Indexing shards", len(layout.shards))
    ]
    shard_values = [
        _get_label_values(shard, index) for shard, index in zip(layout.shards, indexes, strict=True)
    ]
    # All shards are parsed together, because indicator vectors are recognized from the whole column.
    distinct_values = list({value for values in shard_values for value in values} - {UNLABELED})
    labels_by_value = dict(
        zip(distinct_values, parse_labels(distinct_values, layout.label_format), strict=True)
    )
    parts = []
    for shard, index, values in zip(layout.shards, indexes, shard_values, strict=True):
        labels = [labels_by_value.get(value) for value in values]
        if not layout.label_format.multi_label:
            require_single_labels(shard.path, labels)
        split_values = _get_strings(index["split"]) if shard.split_column else []
        groups = _get_strings(index["group"]) if shard.group_column else []
        parts.append(ShardSamples(shard, labels, split_values, groups))
    labeled_indexes = [
        index[np.array(part.get_labeled_mask(), bool)] for index, part in zip(indexes, parts, strict=True)
    ]
    images = TarImageStore(layout.root, [shard.path for shard in layout.shards], labeled_indexes)
    return build_sample_list(layout, images, parts)


def _get_label_values(shard: ShardSpec, index: np.ndarray) -> list[LabelValue]:
    require(
        shard.sample_count in (None, len(index)),
        f"{shard.path} has {len(index):,} samples, but the dataset's info file lists {shard.sample_count}; "
        "download it again",
    )

    @cache
    def decode_label(encoded: bytes) -> LabelValue | None:
        value = json.loads(encoded)
        if isinstance(value, list):
            return to_label_tuple(value)
        return None if value in (None, "") else str(value)

    values = list(map(decode_label, index["label"].tolist()))
    if shard.split == "test" and set(values) <= {None, UNLABELED}:
        return [UNLABELED] * len(values)
    if None in values:
        raise InputError(
            f"{shard.path} has no label for {index['name'][values.index(None)].decode()}. A shard needs a "
            ".cls or .json file beside each image (see --data.label_column); extract any other archive"
        )
    return [value for value in values if value is not None]


def _get_strings(column: np.ndarray) -> list[str]:
    return ["" if value is None else str(value) for value in map(json.loads, column.tolist())]


def _load_index(shard: ShardSpec) -> np.ndarray:
    """Return the TEXT_FIELDS, offset and size of each image. Only the first run reads the shard for them."""

    def write_index(file: BinaryIO) -> None:
        try:
            rows = list(_scan_shard(shard))
        except LayoutError:
            raise
        except (tarfile.TarError, OSError, ValueError) as error:
            raise InputError(f"cannot read {shard.path} as a WebDataset shard: {error}") from error
        text_dtypes = [
            (name, f"S{max((len(row[column]) for row in rows), default=1)}")
            for column, name in enumerate(TEXT_FIELDS)
        ]
        np.save(file, np.array(rows, [*text_dtypes, ("offset", "i8"), ("size", "i8")]))

    columns = (shard.image_column, shard.label_columns, shard.split_column, shard.group_column)
    cache_key = hash_values(hash_file_stat(shard.path), columns, hash_source_files(_load_index))
    return load_cached(f"shards/{cache_key}.npy", write_index, np.load)


def _scan_shard(shard: ShardSpec) -> Iterator[tuple]:
    columns = [
        shard.label_columns,
        *([name] if name else [] for name in (shard.split_column, shard.group_column)),
    ]
    with tarfile.open(shard.path, "r:") as archive:
        samples: dict[str, Members] = defaultdict(dict)
        for member in archive:
            directory, _, name = member.name.rpartition("/")
            stem, _, extension = name.partition(".")
            if member.isfile() and stem:  # macOS adds `._name` files
                members = samples[f"{directory}/{stem}"]
                require(
                    members.setdefault(extension.lower(), member) is member, f"it has {member.name} twice"
                )
        _require_end_of_archive(shard.path, archive.offset)
        for members in samples.values():
            label, split, group = (_read_field(archive, members, names) for names in columns)
            if label is None:
                _require_undotted_key(members)
            if image := _select_image(shard, members):
                metadata = [json.dumps(value).encode() for value in (label, split, group)]
                yield encode_utf8(image.name), *metadata, image.offset_data, image.size


def _require_end_of_archive(path: Path, offset: int) -> None:
    """Check that only the end marker follows `offset`, since tarfile treats any invalid header as the end."""
    size = path.stat().st_size
    require(offset + tarfile.BLOCKSIZE <= size, "it is truncated; download it again")
    # The end marker is two zero blocks, padded to a multiple of the record size.
    max_size = math.ceil((offset + 2 * tarfile.BLOCKSIZE) / tarfile.RECORDSIZE) * tarfile.RECORDSIZE
    trailer = read_byte_range(path, offset, max_size - offset).read()
    require(not any(trailer), f"it has a corrupt header or extra data at byte {offset:,}; download it again")
    require(
        size <= max_size,
        f"its members end at byte {offset:,} of {size:,} and zeros follow, as after an incomplete download; "
        "download it again, or repack it with tar's default blocking factor",
    )


def _require_undotted_key(members: Members) -> None:
    for extension, member in members.items():
        key_part, _, last_extension = extension.rpartition(".")
        if key_part and last_extension in ("cls", "json"):
            raise InputError(
                f"the key of {member.name} contains a dot, but a WebDataset key ends at the first dot of "
                "the file name; replace the dots in the keys with `_` and repack the shard"
            )


def _select_image(shard: ShardSpec, members: Members) -> tarfile.TarInfo | None:
    extensions = [extension for extension in members if get_suffix(f"x.{extension}") in IMAGE_SUFFIXES]
    if not extensions:
        return None
    first_image = members[extensions[0]]
    if shard.image_column:
        require(shard.image_column in extensions, f"{first_image.name} has no {shard.image_column} beside it")
        return members[shard.image_column]
    if len(extensions) > 1:
        fixes = [Fix(f"use the .{extension} files", {"image_column": extension}) for extension in extensions]
        raise LayoutError(f"a sample in {shard.path} has the images {format_list(extensions)}", *fixes)
    return first_image


def _read_field(archive: tarfile.TarFile, members: Members, names: Sequence[str]) -> Any:
    """Return the text of the first member with one of these extensions, or else that key of the JSON file."""

    def read_text(extension: str) -> str:
        file = archive.extractfile(members[extension])
        text = file.read().decode("utf-8-sig").strip() if file else ""
        require("\0" not in text, f"{members[extension].name} contains zero bytes; download the shard again")
        return text

    for name in names:
        if name in members:
            return read_text(name)
    if names and "json" in members and isinstance(record := json.loads(read_text("json")), dict):
        return next((record[name] for name in names if name in record), None)
    return None
