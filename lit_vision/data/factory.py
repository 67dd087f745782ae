"""Selects and runs the reader for `data.source`: a built-in name, a path or a Dataset."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from lit_vision.data.detection.detect import detect_layout
from lit_vision.data.detection.fixes import describe_fixes
from lit_vision.data.detection.label_format import require_categorical_labels
from lit_vision.data.detection.parquet import detect_parquet_layout
from lit_vision.data.index import ReaderOptions, SampleList, normalize_numeric_id
from lit_vision.data.readers.cifar import read_cifar_batches
from lit_vision.data.readers.custom import read_custom_format
from lit_vision.data.readers.download import download_flowers, download_hub_parquet, is_hub_parquet_cached
from lit_vision.data.readers.errors import DISABLED, Fix, LayoutError
from lit_vision.data.readers.file_index import DirectoryTree, FileIndex
from lit_vision.data.readers.image_files import read_image_files
from lit_vision.data.readers.label_file import LabelFileReader
from lit_vision.data.readers.layout import ImageFileLayout, LayoutSpec, ShardLayout
from lit_vision.data.readers.parquet import read_parquet_shards
from lit_vision.data.readers.shapes import read_shapes
from lit_vision.data.readers.torch_dataset import read_torch_dataset
from lit_vision.data.readers.webdataset import read_tar_shards
from lit_vision.support.errors import InputError, format_list, pluralize, require
from lit_vision.support.files import get_cache_directory
from lit_vision.support.settings import Arguments, ImportPath


class HubDataset(NamedTuple):
    repository: str
    directory: str
    label_column: str


HUB_DATASETS = {
    "cifar10": HubDataset("uoft-cs/cifar10", "plain_text", "label"),
    "cifar100": HubDataset("uoft-cs/cifar100", "cifar100", "fine_label"),
}
BUILTIN_NAMES = [*HUB_DATASETS, "flowers", "shapes"]
GROUP_MODES = ("auto", "directory", "none")


def resolve_source_path(source: str) -> str:
    """Return a spelling of `source` that is independent of the working directory."""
    if source in BUILTIN_NAMES or not source:
        return source
    path = Path(source).expanduser()
    # A link to a file keeps its name and directory: its target may be a blob, as in the Hugging Face cache.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def is_available_locally(source: str) -> bool:
    """Return whether `source` can be read without a download."""
    if dataset := HUB_DATASETS.get(source):
        return is_hub_parquet_cached(dataset.repository, dataset.directory)
    if source == "flowers":
        return (get_cache_directory() / source).exists()
    return source == "shapes" or (bool(source) and Path(source).exists())


def read_sample_list(
    source: Any, options: ReaderOptions, reader: ImportPath = None, reader_args: Arguments = None
) -> SampleList:
    """List the samples of `source`. The message of an ambiguous layout suggests flags that resolve it."""
    _validate_options(options)
    is_path = isinstance(source, str | os.PathLike)
    require(
        not is_path or os.fspath(source),
        f"which data? Give --data.source a path or one of {', '.join(BUILTIN_NAMES)}",
    )
    if reader or not is_path:
        return _read_python_source(source, options, reader, reader_args)
    read_samples = partial(_read_source, list_tree=cache(DirectoryTree))
    with _pause_garbage_collection():
        try:
            return read_samples(os.fspath(source), options)
        except LayoutError as error:
            raise InputError(describe_fixes(error, os.fspath(source), options, read_samples)) from error


def _validate_options(options: ReaderOptions) -> None:
    require(
        options.group_by in GROUP_MODES,
        f"data.group_by must be one of {', '.join(GROUP_MODES)}, not {options.group_by!r}",
    )
    require(
        not (options.group_column and options.group_by == "directory"),
        "data.group_column and data.group_by=directory both define groups; give only one",
    )
    require(
        options.multi_label or options.label_separator in (None, DISABLED),
        f"data.label_separator {options.label_separator!r} needs --data.multi_label true",
    )
    require(all(options.exclude), "data.exclude contains an empty glob")


def _read_python_source(
    source: Any, options: ReaderOptions, reader: ImportPath, reader_args: Arguments
) -> SampleList:
    supported_options = ReaderOptions(
        plain=options.plain,
        multi_label=options.multi_label,
        group_by="none" if options.group_by == "none" else "auto",
    )
    if not isinstance(source, str | os.PathLike):
        require(
            options == supported_options and not reader,
            "a Dataset gives its own labels, so takes no reader or columns",
        )
        return read_torch_dataset(source, options.multi_label)
    require(options == supported_options, "with data.reader, the labels and groups are those that it gives")
    path = Path(resolve_source_path(os.fspath(source)))
    samples = read_custom_format(reader, reader_args, path, options.multi_label)
    if options.group_by == "none":
        return replace(samples, groups=())
    return _check_groups(samples, is_inferred=False)


def _read_source(
    source: str, options: ReaderOptions, list_tree: Callable[[Path], DirectoryTree]
) -> SampleList:
    require(
        source not in BUILTIN_NAMES or not Path(source).is_dir(),
        f"data.source {source!r} is both a built-in dataset and a directory here; "
        f"write ./{source} for the directory, or rename the directory to use the built-in dataset",
    )
    if source == "shapes":
        return read_shapes()
    if dataset := HUB_DATASETS.get(source):
        paths = download_hub_parquet(dataset.repository, dataset.directory)
        options = replace(options, label_column=options.label_column or dataset.label_column)
        return read_parquet_shards(detect_parquet_layout(FileIndex(paths[0].parent), paths, options))

    path = download_flowers() if source == "flowers" else Path(resolve_source_path(source))
    require(
        path.exists(), f"data.source {path} does not exist; give a path or one of {', '.join(BUILTIN_NAMES)}"
    )
    for directory in (path, path / "cifar-10-batches-py"):
        if (directory / "batches.meta").is_file():
            return read_cifar_batches(directory.resolve())
    root = path.parent if path.is_file() else path
    reader = LabelFileReader(FileIndex(root, options.exclude, list_tree))
    layout = detect_layout(path, options, reader)
    samples = _read_layout(layout, reader)
    if not options.plain and options.label_separator != DISABLED:
        require_categorical_labels(samples.labels, samples.origins.labels)
    return _check_groups(samples, layout.is_group_inferred)


def _read_layout(layout: LayoutSpec, reader: LabelFileReader) -> SampleList:
    match layout:
        case ImageFileLayout():
            return read_image_files(layout, reader)
        case ShardLayout() if layout.shards[0].path.suffix.lower() == ".parquet":
            return read_parquet_shards(layout)
        case ShardLayout():
            return read_tar_shards(layout)
    raise TypeError(f"there is no reader for {type(layout).__name__}")


def _check_groups(samples: SampleList, is_inferred: bool) -> SampleList:
    """Reject a declared group that spans the source's splits, and warn about inferred ones."""
    first_splits: dict[str, str] = {}
    conflicts = {}
    for group, split in zip(samples.groups, samples.splits, strict=False):
        key = normalize_numeric_id(group)
        if group and first_splits.setdefault(key, split) != split:
            conflicts[key] = f"{group!r} is in both {first_splits[key]} and {split}"
    if not conflicts:
        return samples
    if not is_inferred:
        raise LayoutError(
            f"group {next(iter(conflicts.values()))}; move it to one split",
            Fix("ignore the groups", {"group_by": "none"}, is_fallback=True),
        )
    warning = (
        f"the source's splits share {pluralize(len(conflicts), 'group')} of {samples.origins.groups}, "
        f"so metrics are optimistically biased: {format_list(conflicts.values(), 2)}"
    )
    return replace(samples, warnings=[*samples.warnings, warning])


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, which would repeatedly traverse the millions of tuples in a listing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
