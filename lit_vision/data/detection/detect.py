"""`detect_layout`: determines the format of a source path, and describes it."""

from dataclasses import replace
from pathlib import Path

from lit_vision.data.detection.image_files import detect_directory_layout, detect_label_file_layout
from lit_vision.data.detection.parquet import detect_parquet_layout, find_image_columns, read_parquet_schema
from lit_vision.data.detection.shards import check_shard_completeness, read_declared_shards
from lit_vision.data.detection.webdataset import COMPRESSED_SUFFIXES, detect_tar_layout, require_uncompressed
from lit_vision.data.index import ReaderOptions
from lit_vision.data.readers.file_index import FileIndex
from lit_vision.data.readers.label_file import LabelFileReader
from lit_vision.data.readers.layout import LayoutSpec, ShardLayout
from lit_vision.data.readers.table import TABLE_SUFFIXES
from lit_vision.support.errors import InputError, format_list, pluralize, require

MAX_PREVIEW_IMAGES = 20  # a directory of shards may contain a few images for its README


def detect_layout(path: Path, options: ReaderOptions, reader: LabelFileReader) -> LayoutSpec:
    """Describe the source at `path`. `reader.files` must index that directory, or that file's directory."""
    files = reader.files
    if path.is_file():
        return _detect_file_layout(path, options, reader)
    has_few_images = len(files.images) <= MAX_PREVIEW_IMAGES
    parquet_paths = files.find_by_suffix(".parquet") if has_few_images else []
    # A parquet file without image bytes is a table, such as metadata.parquet.
    shard_paths = [path for path in parquet_paths if _contains_images(path)]
    if shard_paths := shard_paths or ([] if files.images else parquet_paths):
        warnings = check_shard_completeness(files, shard_paths)
        layout = detect_parquet_layout(files, shard_paths, options)
        return _add_omissions(layout, files, warnings, sorted(set(parquet_paths) - set(shard_paths)))

    # A few images in several directories are a dataset, beside the archive that it came in.
    if has_few_images and len({parts[:-1] for parts, _ in files.images}) < 2:
        shard_paths = files.find_by_suffix(".tar")
        if shard_paths or not files.images:
            require_uncompressed(
                [path for path in files.other_paths if path.lower().endswith(COMPRESSED_SUFFIXES)]
            )
        if shard_paths:
            declared_splits = read_declared_shards(shard_paths)
            warnings = check_shard_completeness(files, shard_paths, declared_splits)
            sample_counts = {path: count for split in declared_splits for path, count in split.items()}
            layout = detect_tar_layout(files, shard_paths, options, sample_counts)
            return _add_omissions(layout, files, warnings, [])
    if not files.images:
        message = (
            f"{path} holds no images, parquet files or tar shards; for another format, give --data.reader"
        )
        raise InputError("\n".join([message, *files.describe_omissions()]))
    return detect_directory_layout(reader, options)


def _detect_file_layout(path: Path, options: ReaderOptions, reader: LabelFileReader) -> LayoutSpec:
    suffix = path.suffix.lower()
    if suffix == ".tar":
        return detect_tar_layout(reader.files, [path], options, {})
    if suffix == ".parquet" and _contains_images(path):
        return detect_parquet_layout(reader.files, [path], options)
    require_uncompressed([path] if path.name.lower().endswith(COMPRESSED_SUFFIXES) else [])
    require(
        suffix in TABLE_SUFFIXES,
        f"{path} is not a directory, label file, .parquet or .tar file. Save a spreadsheet as CSV, "
        "and extract an archive. For another format, such as .npz, write a function for --data.reader "
        "(see docs/extending.md)",
    )
    return detect_label_file_layout(path, reader, options)


def _contains_images(path: Path) -> bool:
    return bool(find_image_columns(read_parquet_schema(path)))


def _add_omissions(
    layout: ShardLayout, files: FileIndex, warnings: list[str], unused_paths: list[Path]
) -> ShardLayout:
    warnings = [*layout.warnings, *warnings, *files.describe_omissions()]
    if files.images:
        examples = format_list((files.get_relative_path(path) for _, path in files.images), 3)
        warnings.append(f"ignored {pluralize(len(files.images), 'image')} outside the shards: {examples}")
    if unused_paths:
        names = format_list(map(files.get_relative_path, unused_paths))
        warnings.append(f"not used: {names}, which has no column of image bytes")
    return replace(layout, warnings=tuple(warnings))
