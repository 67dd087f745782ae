"""Lists the files under a directory, except for those that tools and operating systems generate."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from PIL import Image

from lit_vision.data.decode import FORMATS
from lit_vision.data.readers.names import normalize_unicode
from lit_vision.support.errors import InputError, format_list, pluralize, require
from lit_vision.support.outputs import HEAT_MAP, RUN_FILES, is_run_directory

IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
IGNORED_NAMES |= {"thumbs.db", "desktop.ini", "icon\r"}
# Some of these cannot be decoded. They still count as images, so that the scan reports them.
IMAGE_SUFFIXES = {
    *(suffix for suffix, image_format in Image.EXTENSION.items() if image_format in FORMATS),
    *(".heic", ".heif", ".avif", ".jxl", ".psd", ".svg", ".eps", ".exr", ".hdr", ".dcm", ".tga", ".qoi"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
# Files with any other suffix are opened to see whether they are images. These are too numerous for that.
NON_IMAGE_SUFFIXES = {".txt", ".json", ".xml", ".csv", ".parquet", ".tar", ".jsonl", ".tsv"}

Parts = tuple[str, ...]  # the components of a path relative to the root, in composed Unicode
Entries = list[tuple[Parts, str]]  # each with the path as the file system spells it


class DirectoryTree:
    """All files under `root`, in sorted order. Symbolic links are followed."""

    def __init__(self, root: Path) -> None:
        self.images: Entries = []
        self.other_files: Entries = []
        self.ignored_image_counts: Counter[str] = Counter()  # by location
        for parts, entry in _walk_directory(str(root), on_ignored=self._count_ignored_images):
            if isinstance(entry, OSError):
                raise InputError(f"cannot list {entry.filename}: {entry.strerror}")
            entries = self.images if _is_image(entry) else self.other_files
            entries.append((parts, entry.path))

    def _count_ignored_images(self, parts: Parts, entry: os.DirEntry) -> None:
        if entry.is_dir():
            location = "/".join((*parts, entry.name))
            names = (name for _, _, file_names in os.walk(entry.path) for name in file_names)
        else:
            location = "hidden files" if entry.name.startswith(".") else "saliency maps"
            names = (name for name in [entry.name])
        # macOS stores the metadata of `x.jpg` in `._x.jpg`, which is not an image.
        if count := sum(get_suffix(name) in IMAGE_SUFFIXES and not name.startswith("._") for name in names):
            self.ignored_image_counts[location] += count


class FileIndex:
    """The files under `root` that `data.exclude` does not match. The directory is listed on first use.

    Args:
        root: The source directory.
        exclude: Globs relative to `root`. One that matches a directory excludes everything in it.
        list_tree: Lists a directory. Pass a cached function to share the listing between instances.
    """

    def __init__(
        self,
        root: Path,
        exclude: Sequence[str] = (),
        list_tree: Callable[[Path], DirectoryTree] = DirectoryTree,
    ) -> None:
        self.root = root
        self._root_prefix = os.path.join(root, "")
        self._patterns = {pattern: self._compile_glob(pattern) for pattern in exclude}
        self._list_tree = list_tree
        self._missing_paths: list[str] = []

    @cached_property
    def tree(self) -> DirectoryTree:
        return self._list_tree(self.root)

    @property
    def is_listed(self) -> bool:
        return "tree" in vars(self)

    @cached_property
    def images(self) -> Entries:
        if not self._patterns:
            return self.tree.images
        return [(parts, path) for parts, path in self.tree.images if not self.is_excluded(path)]

    @cached_property
    def other_paths(self) -> list[str]:
        return [path for _, path in self.tree.other_files if not self.is_excluded(path)]

    def find_by_suffix(self, *suffixes: str) -> list[Path]:
        return [Path(path) for path in self.other_paths if get_suffix(path) in suffixes]

    def get_relative_path(self, path: str | Path) -> str:
        """Return `path` relative to the root, with forward slashes, as a glob has to spell it."""
        relative_path = str(path).removeprefix(self._root_prefix)
        return normalize_unicode(relative_path).replace(os.sep, "/")

    def to_glob(self, path: str | Path) -> str:
        return glob.escape(self.get_relative_path(path))

    def _compile_glob(self, pattern: str) -> re.Pattern[str]:
        """Compile a glob to match relative paths, and everything below the directories that it matches."""
        pattern = self.get_relative_path(pattern).removeprefix("./").rstrip("/")
        alternatives = [
            glob.translate(variant, recursive=True, include_hidden=True, seps="/")
            for variant in (pattern, f"{pattern}/**")
        ]
        return re.compile("|".join(alternatives))

    def is_excluded(self, path: str | Path) -> bool:
        if not self._patterns:
            return False
        relative_path = self.get_relative_path(path)
        return any(pattern.match(relative_path) for pattern in self._patterns.values())

    def register_missing_paths(self, paths: Sequence[Path]) -> None:
        """Record files that the dataset declares but lacks. A glob that matches only these is intended."""
        self._missing_paths += map(self.get_relative_path, paths)

    def describe_omissions(self) -> list[str]:
        """Return warnings that count the ignored and excluded files, and name globs that match nothing."""
        warnings = []
        if counts := self.tree.ignored_image_counts:
            locations = format_list((f"{location} ({count:,})" for location, count in counts.items()), 5)
            warnings.append(
                f"ignored {pluralize(counts.total(), 'image')} with hidden or tool-generated paths: "
                f"{locations}; rename any that belong to the dataset"
            )
        if self._patterns:
            paths = [path for _, path in chain(self.tree.images, self.tree.other_files)]
            warnings += self.describe_exclusions(paths)
        return warnings

    def describe_exclusions(self, paths: Sequence[str]) -> list[str]:
        """Return a warning for each glob of `data.exclude`, with the number of `paths` that it matches."""
        relative_paths = list(map(self.get_relative_path, paths)) if self._patterns else []
        warnings = []
        for text, pattern in self._patterns.items():
            matches = list(filter(pattern.match, relative_paths))
            if not matches and any(map(pattern.match, self._missing_paths)):
                continue
            examples = f": {format_list(matches, 3)}" if matches else f" under {self.root}"
            warnings.append(f"data.exclude {text!r} matches {pluralize(len(matches), 'file')}{examples}")
        return warnings


def find_image_paths(path: Path) -> Iterator[str]:
    """Return the file itself, or the images under the directory, sorted and listed lazily.

    The path of a directory that cannot be listed is included, so that the caller reports it on opening it.
    """
    require(path.exists(), f"{path} does not exist")
    if not path.is_dir():
        return iter([str(path)])
    paths = (
        entry.filename if isinstance(entry, OSError) else entry.path
        for _, entry in _walk_directory(str(path))
        if isinstance(entry, OSError) or _is_image(entry)
    )
    first_paths = list(islice(paths, 1))
    require(first_paths, f"{path} holds no images")
    return chain(first_paths, paths)


def get_suffix(path: str) -> str:
    """Return the suffix in lower case, like `os.path.splitext` but faster."""
    stem, dot, extension = path.rpartition(".")
    return dot + extension.lower() if stem and os.sep not in extension else ""


def get_directory(path: str) -> str:
    """Return the parent of a normalized path, like `os.path.dirname` but faster."""
    return path.rpartition(os.sep)[0]


def _walk_directory(
    directory: str,
    parts: Parts = (),
    ancestors: frozenset[str] = frozenset(),
    on_ignored: Callable[[Parts, os.DirEntry], None] | None = None,
) -> Iterator[tuple[Parts, os.DirEntry | OSError]]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a cycle of symbolic links
        return
    try:
        with os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: (normalize_unicode(entry.name), entry.name))
        is_run = any(entry.name == "config.yaml" for entry in entries) and is_run_directory(Path(directory))
    except OSError as error:
        yield parts, OSError(error.errno, error.strerror, directory)
        return
    for entry in entries:
        entry_parts = (*parts, normalize_unicode(entry.name))
        if is_run and (entry.name in RUN_FILES or entry.name.startswith("events.out.")):
            continue
        if _is_ignored(entry.name):
            if on_ignored:
                on_ignored(parts, entry)
        elif entry.is_dir():
            yield from _walk_directory(entry.path, entry_parts, ancestors | {real_path}, on_ignored)
        elif entry.is_file() or (entry.is_symlink() and not os.path.exists(entry.path)):
            yield entry_parts, entry


def _is_ignored(name: str) -> bool:
    if name.startswith(".") or name.lower() in IGNORED_NAMES:
        return True
    return name.endswith(".png") and bool(HEAT_MAP.fullmatch(name))


def _is_image(entry: os.DirEntry) -> bool:
    suffix = get_suffix(entry.name)
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix in NON_IMAGE_SUFFIXES:
        return False
    if not entry.is_file():  # a broken link may have been a class directory, so the scan has to report it
        return True
    with suppress(OSError, Image.DecompressionBombError), Image.open(entry.path, formats=FORMATS):
        return True
    return False
