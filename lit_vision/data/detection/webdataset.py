"""Detects the splits and fields of WebDataset tar shards."""

import json
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lit_vision.data.detection.column_names import TAR_LABEL_FIELDS, find_entity_columns, infers_groups
from lit_vision.data.detection.shards import describe_shards, detect_shard_splits, require_shard_options
from lit_vision.data.index import Origins, ReaderOptions
from lit_vision.data.multilabel import LabelFormat
from lit_vision.data.readers.errors import DISABLED
from lit_vision.data.readers.file_index import FileIndex
from lit_vision.data.readers.layout import ShardLayout, ShardSpec
from lit_vision.support.errors import format_list, require

COMPRESSED_SUFFIXES = (".tgz", ".tar.gz")
GZIP_MAGIC = b"\x1f\x8b"
MAX_INSPECTED_MEMBERS = 16  # enough for the first sample


def detect_tar_layout(
    files: FileIndex, paths: Sequence[Path], options: ReaderOptions, sample_counts: dict[Path, int | None]
) -> ShardLayout:
    """Describe tar shards. `sample_counts` has the lengths that the dataset's info file declares."""
    require_shard_options(options)
    require_uncompressed([path for path in paths if _is_gzip(path)])
    splits = detect_shard_splits(files, paths, options)
    label_columns = (options.label_column,) if options.label_column else TAR_LABEL_FIELDS
    group_column = None if options.group_by == "none" else options.group_column
    if infers_groups(options):
        keys = [key for key in _read_first_json_keys(min(paths)) if key not in label_columns]
        group_column = next(iter(find_entity_columns(keys)), None)
    shards = [
        ShardSpec(
            path,
            split,
            options.image_column,
            label_columns,
            split_column=options.split_column,
            group_column=group_column,
            sample_count=sample_counts.get(path),
        )
        for path, split in splits.items()
    ]
    never_split = options.label_separator == DISABLED
    separator = None if never_split else options.label_separator or "|"
    location = describe_shards(list(splits))
    return ShardLayout(
        root=files.root,
        origins=Origins(
            labels=f"{options.label_column or 'the label files'} in {location}",
            splits=f"{options.split_column or 'the file names'} of {location}",
            groups=group_column and f"{group_column} in {location}",
        ),
        is_group_inferred=not options.group_column,
        shards=tuple(shards),
        label_format=LabelFormat(options.multi_label, separator, options.multi_label or never_split),
    )


def require_uncompressed(compressed_paths: Sequence[str | Path]) -> None:
    require(
        not compressed_paths,
        f"cannot read the gzip-compressed {format_list(compressed_paths, 3)}, because training needs random "
        "access. Decompress WebDataset shards to .tar with gunzip, and extract any other archive",
    )


def _is_gzip(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # the reader reports a file that cannot be opened
        return file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    return False


def _read_first_json_keys(path: Path) -> list[str]:
    with suppress(tarfile.TarError, OSError, ValueError), tarfile.open(path, "r:") as archive:
        for member in islice(archive, MAX_INSPECTED_MEMBERS):
            is_metadata = member.name.endswith(".json") and not Path(member.name).name.startswith(".")
            if is_metadata and (file := archive.extractfile(member)):
                record = json.load(file)
                return list(record) if isinstance(record, dict) else []
    return []
