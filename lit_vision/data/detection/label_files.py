"""Selects the label files of a source directory."""

import glob
import os
import re
from functools import cached_property
from pathlib import Path

from lit_vision.data.detection.column_names import IMAGE_COLUMNS
from lit_vision.data.detection.columns import ColumnDetector
from lit_vision.data.index import normalize_numeric_id
from lit_vision.data.readers.file_index import IMAGE_SUFFIXES, get_suffix
from lit_vision.data.readers.names import SPLIT_NAMES, find_split_in_name, normalize_unicode, to_snake_case
from lit_vision.data.readers.table import TABLE_SUFFIXES, Table, read_text
from lit_vision.support.errors import InputError, require

_SPLIT = "|".join([*SPLIT_NAMES, "trainval"])
CONVENTIONAL_STEM = re.compile(rf"labels|metadata|_classes|({_SPLIT})(_labels)?", re.IGNORECASE)
CONVENTIONAL_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")
CONVENTIONAL_NAMES = ("val_annotations.txt", "gt-final_test.csv")  # Tiny ImageNet and GTSRB
UNSUPPORTED_TEXT_SUFFIXES = (".xml", ".yaml", ".yml")
MAX_SEARCHED_BYTES = 2**24  # of each file, for the names of images
MAX_FILES_WITHOUT_SIDECARS = 20  # among so few files, one that shares a name with an image does so by chance


def is_conventional_name(path: Path) -> bool:
    if path.name.lower() in CONVENTIONAL_NAMES:
        return True
    return path.suffix.lower() in CONVENTIONAL_SUFFIXES and bool(CONVENTIONAL_STEM.fullmatch(path.stem))


class LabelFileSelector:
    """Applies the rules for which files are read, and finds the other files that list images."""

    def __init__(self, detector: ColumnDetector) -> None:
        self.detector = detector
        self.options = detector.options
        self.files = detector.reader.files
        self.resolver = detector.reader.resolver

    def select_explicit_files(self) -> list[Path]:
        """Return the files that `data.label_files` matches, except for those that list no images."""
        patterns = self.options.label_files or []
        paths = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = glob.glob(os.path.expanduser(pattern), root_dir=self.files.root, recursive=True)
            candidates = [Path(os.path.normpath(self.files.root / match)) for match in matches]
            candidates = [
                path
                for path in candidates
                if path.is_file() and get_suffix(path.name) not in IMAGE_SUFFIXES
                if not self.files.is_excluded(path)
            ]
            require(candidates, f"no file in {self.files.root} matches data.label_files {pattern!r}")
            tables = [path for path in candidates if get_suffix(path.name) in TABLE_SUFFIXES]
            require(tables, f"{candidates[0]} is in an unsupported format; save it as CSV")
            listing_paths = list(filter(self.lists_images, tables))
            require(listing_paths, f"{tables[0]} lists no image in {self.files.root}")
            paths.update(listing_paths)
        return sorted(paths)

    def find_conventional_files(self) -> list[Path]:
        return [
            path for path in self.files.find_by_suffix(*CONVENTIONAL_SUFFIXES) if is_conventional_name(path)
        ]

    def select_by_chosen_column(self, selected_paths: list[Path]) -> list[Path]:
        """Return the other files that have a column which a setting names and no selected file has."""
        columns = (self.options.label_column, self.options.group_column, self.options.split_column)
        missing_names = {to_snake_case(column) for column in columns if column}
        for path in selected_paths if missing_names else []:
            missing_names -= self._read_column_names(path)
        if not missing_names:
            return []
        other_paths = [path for path in self.listing_files if path not in selected_paths]
        return [path for path in other_paths if missing_names & self._read_column_names(path)]

    def _read_column_names(self, path: Path) -> set[str]:
        try:
            return set(map(to_snake_case, self.detector.open_table(path)[0].columns))
        except InputError:
            return set()

    @cached_property
    def listing_files(self) -> dict[Path, set[str]]:
        """The files that list several of the images, in any syntax, with the names that they contain."""
        listing_files = {}
        for path in self.find_non_sidecar_files():
            if get_suffix(path.name) not in (*TABLE_SUFFIXES, *UNSUPPORTED_TEXT_SUFFIXES):
                continue
            if names := self._find_image_names(path):
                try:
                    is_listing = get_suffix(path.name) not in TABLE_SUFFIXES or self.lists_images(path)
                except InputError:
                    is_listing = True
                if is_listing:
                    listing_files[path] = names
        return listing_files

    def find_other_tables(self, used_paths: list[Path]) -> list[Path]:
        """Return the unused tables that list images, or else those that might but cannot be read."""
        tables = [path for path in self.listing_files if path.suffix.lower() in TABLE_SUFFIXES]
        if tables := sorted(set(tables).difference(used_paths)):
            return tables
        for path in self.find_non_sidecar_files():
            if path.suffix.lower() in (".csv", ".tsv", ".xlsx") and path not in used_paths:
                try:
                    read_text(path)
                except InputError:
                    tables.append(path)
        return tables

    def find_non_sidecar_files(self) -> list[Path]:
        """Return the files that are not images, nor named after one as its own annotation file is."""
        if not self.files.other_paths:
            return []
        image_names = self.resolver.get_lookup().images_by_name
        return [
            Path(path)
            for path in self.files.other_paths
            if normalize_unicode(os.path.basename(path).rpartition(".")[0]) not in image_names
            or len(self.files.other_paths) <= MAX_FILES_WITHOUT_SIDECARS
        ]

    def lists_images(self, path: Path) -> bool:
        """Return whether a table has a column of images. Prose and tables of class names do not."""
        require(path.suffix.lower() in TABLE_SUFFIXES, f"{path} is in an unsupported format; save it as CSV")
        is_text = path.suffix.lower() == ".txt"
        try:
            if not path.stat().st_size:
                return False
            table, _ = self.detector.open_table(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except InputError as error:
            is_decodable = not isinstance(error.__cause__, UnicodeDecodeError)
            if is_text and is_decodable and not self._find_image_names(path):
                return False
            raise
        min_count = len(table.line_numbers) // 2 + 1 if is_text else min(2, len(table.line_numbers))
        find_matches = self.resolver.get_lookup().find_matches
        image_columns = [
            values
            for values in table.columns.values()
            if sum(map(self.resolver.is_image_name, values)) >= max(1, min_count)
            and (not is_text or any(map(find_matches, values)))
        ]
        return bool(image_columns) and not _is_class_table(table, image_columns)

    def _find_image_names(self, path: Path) -> set[str]:
        """Search a file's text for the names of images. Return none if it mentions only one."""
        try:
            if path.suffix.lower() == ".parquet":
                table, _ = self.detector.open_table(path)
                text = "\n".join(
                    [*table.columns, *(value for column in table.columns.values() for value in column)]
                )
            else:
                with path.open("rb") as file:
                    text = normalize_unicode(file.read(MAX_SEARCHED_BYTES).decode(errors="replace"))
        except OSError, InputError:
            return set()
        image_names = self.resolver.get_lookup().images_by_name
        fields = {value.strip() for value in set(re.split(r'[\r\n\t,;|"<>/\\]', text))}
        words = fields | {word for value in fields for word in (*value.split(), value.rpartition(" ")[0])}
        numbers = {word for word in words if word.removesuffix(".0").isdecimal()}
        names = {word for word in words - numbers if word in image_names}
        if len(names) > 1 or any(text.count(f"/{name}") > 1 for name in names):
            return names
        # Any table contains numbers. They are IDs only under an image column's header, or in a split's list.
        header_names = set(map(to_snake_case, re.findall(r"\w+", text[:300])))
        if find_split_in_name(path.stem) or not header_names.isdisjoint(IMAGE_COLUMNS):
            names = {key for key in map(normalize_numeric_id, numbers) if key in image_names}
        return names if len(names) > 1 else set()


def _is_class_table(table: Table, image_columns: list[list[str]]) -> bool:
    """Return whether a table maps numbers to unique values, as one of class indices and names does."""
    if find_split_in_name(table.path.stem) or len(table.columns) < 2:
        return False
    is_numeric = all(value.isdecimal() for values in image_columns for value in values)
    return is_numeric and all(len(set(values)) == len(values) for values in table.columns.values())
