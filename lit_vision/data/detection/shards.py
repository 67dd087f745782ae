"""Assigns parquet files and tar shards to splits, and checks that none is missing."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lit_vision.data.index import UNSPLIT, ReaderOptions
from lit_vision.data.readers.errors import Fix, LayoutError
from lit_vision.data.readers.file_index import FileIndex
from lit_vision.data.readers.names import find_shard_split
from lit_vision.support.errors import InputError, format_list, pluralize, require

INFO_FILE_NAMES = ("_info.json", "info.json")  # where timm lists the shards of each split
NUMBERED_OF_TOTAL = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)-of-(?P<total>\d{1,6})(?!\d).*")
NUMBERED = re.compile(r"(?P<prefix>.*\D|)(?P<number>\d{1,6})")


def require_shard_options(options: ReaderOptions) -> None:
    require(
        not (options.label_pattern or options.label_files or options.group_by == "directory"),
        "data.label_pattern, data.label_files and data.group_by=directory need image files, "
        "not parquet files or tar shards",
    )


def detect_shard_splits(files: FileIndex, paths: Sequence[Path], options: ReaderOptions) -> dict[Path, str]:
    """Return the split that each shard is named after, in sorted order."""
    if options.split_column:
        return dict.fromkeys(sorted(paths), UNSPLIT)
    splits = {path: find_shard_split(path.relative_to(files.root).parts) for path in sorted(paths)}
    unsplit_paths = [path for path, split in splits.items() if split == UNSPLIT]
    if 0 < len(unsplit_paths) < len(splits):
        raise LayoutError(
            f"cannot determine the split of {format_list(unsplit_paths)}; put train, val or test in the name",
            Fix("ignore them", {"exclude": list(map(files.to_glob, unsplit_paths))}),
        )
    for split in sorted(set(splits.values()) - {UNSPLIT}):
        directories = sorted({path.parent for path in splits if splits[path] == split})
        if len(directories) > 1:
            fixes = [Fix(f"use {directory.name}", {"source": str(directory)}) for directory in directories]
            raise LayoutError(f"there are {split} shards in each of {format_list(directories)}", *fixes)
    return splits


def read_declared_shards(paths: Sequence[Path]) -> list[dict[Path, int | None]]:
    """Return, for each split in timm's info files beside `paths`, its shards and their sample counts."""
    declared_splits = []
    for directory in sorted({path.parent for path in paths}):
        info_path = next(filter(Path.is_file, (directory / name for name in INFO_FILE_NAMES)), None)
        if info_path is None:
            continue
        try:
            info = json.loads(info_path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {info_path}: {error}; download it again, or remove it") from error
        splits = info.get("splits") if isinstance(info, dict) else None
        for split in splits.values() if isinstance(splits, dict) else ():
            if isinstance(split, dict) and split.get("filenames"):
                shard_paths = [directory / name for name in split["filenames"]]
                lengths = split.get("shard_lengths") or [None] * len(shard_paths)
                declared_splits.append(dict(zip(shard_paths, lengths, strict=False)))
    return declared_splits


def check_shard_completeness(
    files: FileIndex, paths: Sequence[Path], declared_splits: Sequence[dict[Path, int | None]] = ()
) -> list[str]:
    """Raise if a shard that a file name or an info file declares is missing. Warn about other gaps."""
    warnings = []
    missing_paths = _find_missing_of_total(paths)
    for declared_paths in declared_splits:
        absent_paths = [path for path in declared_paths if not path.exists()]
        if len(absent_paths) < len(declared_paths):
            missing_paths += absent_paths
        else:  # downloading only some of the splits is common
            warnings.append(
                f"a whole split is absent: {format_list((path.name for path in absent_paths), 3)}"
            )
    files.register_missing_paths(missing_paths)
    if missing_paths := [path for path in dict.fromkeys(missing_paths) if not files.is_excluded(path)]:
        raise LayoutError(
            f"{files.root} lacks {pluralize(len(missing_paths), 'shard')}: "
            f"{format_list(map(files.get_relative_path, missing_paths))}; complete the download",
            Fix("use only the shards that exist", {"exclude": list(map(files.to_glob, missing_paths))}),
        )
    return warnings + _describe_number_gaps(paths)


def _find_missing_of_total(paths: Sequence[Path]) -> list[Path]:
    """Find the missing files of each series such as `train-00001-of-00004.parquet`."""
    series = defaultdict(set)
    for path in paths:
        if match := NUMBERED_OF_TOTAL.fullmatch(path.name):  # a hash may follow the total
            key = (path.with_name(f"{match['prefix']}0{path.suffix}"), match["prefix"], match["total"])
            series[key].add(match["number"])
    missing_paths = []
    for (example_path, prefix, total), number_texts in series.items():
        numbers = set(map(int, number_texts))
        width = min(map(len, number_texts))
        first_number = 1 if int(total) in numbers else 0
        missing_paths += [
            example_path.with_name(f"{prefix}{number:0{width}}-of-{total}{example_path.suffix}")
            for number in range(first_number, first_number + int(total))
            if number not in numbers
        ]
    return missing_paths


def _describe_number_gaps(paths: Sequence[Path]) -> list[str]:
    """Warn about gaps in a series with no declared length, which an interrupted download tends to leave."""
    series = defaultdict(set)
    for path in paths:
        if (match := NUMBERED.fullmatch(path.stem)) and not NUMBERED_OF_TOTAL.fullmatch(path.name):
            series[path.with_name(f"{match['prefix']}*{path.suffix}")].add(int(match["number"]))
    return [
        f"the shards {pattern} lack the numbers {format_list(gaps)}"
        for pattern, numbers in series.items()
        if (gaps := sorted(set(range(min(numbers), max(numbers))) - numbers))
    ]


def describe_shards(paths: Sequence[Path]) -> str:
    return format_list((path.name for path in paths), 2)
