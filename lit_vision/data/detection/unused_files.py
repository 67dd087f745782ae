"""Reports the files of a source directory that are not read, and stops at one that contradicts the layout."""

import codecs
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lit_vision.data.detection.column_names import is_same_partition
from lit_vision.data.detection.label_files import CONVENTIONAL_STEM, MAX_SEARCHED_BYTES, LabelFileSelector
from lit_vision.data.index import match_class_names
from lit_vision.data.multilabel import Labels
from lit_vision.data.readers.errors import Fix, LayoutError, format_flags
from lit_vision.data.readers.file_index import FileIndex, get_suffix
from lit_vision.data.readers.image_files import build_label_file_fixes, group_by_series
from lit_vision.data.readers.layout import LabelFileSpec
from lit_vision.data.readers.names import find_split_in_name
from lit_vision.data.readers.table import TABLE_SUFFIXES
from lit_vision.support.errors import InputError, format_list, pluralize, require
from lit_vision.support.output_manifest import OutputManifest

SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
TEXT_TABLE_SUFFIXES = tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".parquet")
ANNOTATION_WORDS = re.compile(rb"train|test|label|class|categor", re.IGNORECASE)
MAX_SUGGESTED_SERIES = 5
OUTPUT_COMMANDS = ("predict", "audit", "crossval", "evaluate")
IGNORE_ALL_FIX = Fix("read only the directory names", {"layout": "plain"}, is_fallback=True)


def build_ignore_fix(files: FileIndex, paths: Sequence[Path]) -> Fix:
    description = f"ignore {format_list(map(files.get_relative_path, paths), 3)}"
    return Fix(description, {"exclude": list(map(files.to_glob, paths))}, is_fallback=True)


class UnusedFileChecker:
    """Compares the files that are not read with the `labels` and `splits` of the images, by path."""

    def __init__(
        self,
        selector: LabelFileSelector,
        used_specs: Sequence[LabelFileSpec],
        labels: Mapping[str, Labels],
        splits: Mapping[str, str],
    ) -> None:
        self.selector = selector
        self.detector = selector.detector
        self.files = selector.files
        self.used_specs = used_specs
        self.used_paths = {spec.path for spec in used_specs}
        self.labels = labels
        self.splits = splits
        self.listing_paths = [path for path in selector.listing_files if path not in self.used_paths]

    def describe_unused_files(self, is_working_fix: Callable[[Fix], bool]) -> list[str]:
        """Return warnings that name the unused files, with the flag to use them if `is_working_fix`."""
        warnings = []
        undecodable_paths = [
            path
            for path in self.selector.find_non_sidecar_files()
            if get_suffix(path.name) in TEXT_TABLE_SUFFIXES and path not in self.used_paths
            if _has_invalid_utf8(path)
        ]
        if undecodable_paths:
            names = format_list(map(self.files.get_relative_path, undecodable_paths))
            warnings.append(
                f"not used, because the encoding is not UTF-8: {names}; "
                'if labels or splits are listed there, save as "CSV UTF-8"'
            )
        named_paths = {*self.used_paths, *undecodable_paths}
        listing_paths = [path for path in self.listing_paths if path not in named_paths]
        for series in group_by_series(self.files, listing_paths)[:MAX_SUGGESTED_SERIES]:
            names = format_list(map(self.files.get_relative_path, series))
            (fix,) = build_label_file_fixes(self.files, series, sorted(self.used_paths))
            warning = f"not used, although images are listed there: {names}"
            if get_suffix(series[0].name) not in TABLE_SUFFIXES:
                warning += "; to use, save as CSV"
            elif is_working_fix(fix) and not self._has_constant_label(series):
                warning += f"; to use, add {format_flags(fix.settings)}"
            warnings.append(warning)
            named_paths.update(series)
        paths = dict.fromkeys([*map(str, self.selector.find_non_sidecar_files()), *self.files.other_paths])
        for path in named_paths:
            paths.pop(str(path), None)
        if paths:
            names = format_list(map(self.files.get_relative_path, paths))
            warnings.append(f"not used: {pluralize(len(paths), 'file')} besides the images: {names}")
        return warnings

    def _has_constant_label(self, series: list[Path]) -> bool:
        """Return whether all rows have one label, as the placeholders of a sample submission do."""
        labels: set[Labels] = set()
        for path in series:
            with suppress(InputError):
                spec, _ = self.detector.detect_columns(path)
                rows = self.detector.reader.read_rows(spec, self.detector.mask_paths)
                labels.update(row.labels for row in rows.values() if row.labels is not None)
        return len(labels) == 1

    def require_no_contradiction(self) -> None:
        """Raise if unused files cover most of the images, and give them other labels or splits."""
        # A file with the stem of a used one is a copy in another format, like Food-101's train.json.
        used_stems = {path.with_suffix("") for path in self.used_paths}
        candidates = [path for path in self.listing_paths if path.with_suffix("") not in used_stems]
        conflicts = {}
        for series in group_by_series(self.files, candidates):
            if (reason := self._find_contradiction(series)) and not all(map(_is_own_output, series)):
                conflicts[reason] = series
        if conflicts:
            paths = [path for series in conflicts.values() for path in series]
            fixes = [fix for series in conflicts.values() for fix in self._build_use_fixes(series)]
            raise LayoutError(
                f"{next(iter(conflicts))}. In {self.files.root}, only files with conventional names are read",
                *fixes,
                build_ignore_fix(self.files, paths),
                IGNORE_ALL_FIX,
            )
        self._require_no_unreadable_annotations(used_stems)

    def _build_use_fixes(self, series: list[Path]) -> list[Fix]:
        if get_suffix(series[0].name) not in TABLE_SUFFIXES:
            return []
        try:
            has_labels = self.detector.detect_columns(series[0])[0].has_labels
        except InputError:
            has_labels = True
        # Keep the used files that give what this series does not.
        kept_paths = [spec.path for spec in self.used_specs if spec.has_labels != has_labels]
        return build_label_file_fixes(self.files, series, kept_paths)

    def _find_contradiction(self, series: list[Path]) -> str | None:
        """Describe how a series of files, such as one list for each split, contradicts the layout."""
        names = " and ".join(map(self.files.get_relative_path, series[:3]))
        listed_labels = {}
        listed_splits = {}
        try:
            for path in series:
                require(get_suffix(path.name) in TABLE_SUFFIXES, f"{path} is in an unsupported format")
                spec, _ = self.detector.detect_columns(path)
                for image_path, row in self.detector.reader.read_rows(spec, self.detector.mask_paths).items():
                    if image_path not in self.splits:
                        continue
                    if row.labels is not None:
                        listed_labels[image_path] = row.labels
                    if split := row.split or find_split_in_name(path.stem):
                        listed_splits[image_path] = split
        except InputError:
            if self._may_contradict(series):
                return f"most of the images are listed in {names}, possibly with other labels or splits"
            return None
        if self._is_majority(len(listed_labels)) and self._has_other_labels(listed_labels):
            return f"most of the images are listed in {names}, with other labels"
        if self._is_majority(len(listed_splits)) and self._has_other_splits(listed_splits):
            return f"most of the images are listed in {names}, with other splits"
        return None

    def _is_majority(self, image_count: int) -> bool:
        return 2 * image_count > len(self.splits)

    def _has_other_labels(self, listed_labels: Mapping[str, Labels]) -> bool:
        """Return whether the labels differ by more than the names or numbers of the classes."""
        actual_labels = [self.labels[path] for path in listed_labels]
        classes = sorted({name for names in set(actual_labels) for name in names})
        aliases = match_class_names({name for names in listed_labels.values() for name in names}, classes)
        if not aliases:
            return not is_same_partition(list(listed_labels.values()), actual_labels)
        return any(
            {aliases.get(name) for name in listed_names} != set(actual_names)
            for listed_names, actual_names in zip(listed_labels.values(), actual_labels, strict=True)
        )

    def _has_other_splits(self, listed_splits: Mapping[str, str]) -> bool:
        if len(listed_splits) == len(self.splits) and set(listed_splits.values()) == {"train"}:
            return False  # a single training list of all the images defines no split
        return any(self.splits[path] != split for path, split in listed_splits.items())

    def _may_contradict(self, series: list[Path]) -> bool:
        """Judge files that need more settings, or cannot be parsed, by the names that they contain."""
        try:
            tables = [
                self.detector.open_table(path) for path in series if get_suffix(path.name) in TABLE_SUFFIXES
            ]
        except InputError:
            tables = []
        if tables:
            if not self._is_majority(sum(len(table.line_numbers) for table, _ in tables)):
                return False
            table, dialect = tables[0]
            text_columns = [values for values in table.columns.values() if not all(map(_is_number, values))]
            middle_row = " ".join(values[len(values) // 2] for values in text_columns[1:] if values)
            if (
                dialect.delimiter == " "
                and len(middle_row.split()) > 1
                and not find_split_in_name(table.path.stem)
            ):
                return False  # a sentence follows each image, as in a list of credits
        elif series[0].suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl"):
            with series[0].open("rb") as file:
                if not ANNOTATION_WORDS.search(os.fsencode(series[0].stem) + file.read(MAX_SEARCHED_BYTES)):
                    return False
        names = {name for path in series for name in self.selector.listing_files[path]}
        images_by_name = self.selector.resolver.get_lookup().images_by_name
        paths = {path for name in names for _, path in images_by_name[name] if path in self.splits}
        return self._is_majority(len(paths))

    def _require_no_unreadable_annotations(self, used_stems: set[Path]) -> None:
        """Raise for files whose content cannot be searched, but whose names promise labels or a split."""
        spreadsheets = [
            path
            for path in self.files.find_by_suffix(*SPREADSHEET_SUFFIXES)
            if CONVENTIONAL_STEM.fullmatch(path.stem) and path.with_suffix("") not in used_stems
        ]
        if spreadsheets:
            raise LayoutError(
                f"{spreadsheets[0]} is named like a label file, but is a spreadsheet; save it as CSV",
                build_ignore_fix(self.files, spreadsheets),
                IGNORE_ALL_FIX,
            )
        if any(self.splits.values()):
            return
        split_words = {
            path: words
            for path in self.selector.find_non_sidecar_files()
            if get_suffix(path.name) in (*TABLE_SUFFIXES, ".mat") and path not in self.selector.listing_files
            if path not in self.used_paths and (words := re.findall("train|test", path.stem.lower()))
        }
        if len({word for words in split_words.values() for word in words}) < 2:
            return
        paths = list(split_words)
        has_mat_file = any(path.suffix.lower() == ".mat" for path in paths)
        if has_mat_file or 0 <= sum(map(_count_lines, paths)) - len(self.splits) <= len(
            paths
        ):  # with headers
            raise LayoutError(
                f"{format_list(paths, 3)} may define the dataset's own split, in an unsupported format; "
                "write a labels.csv with the columns path, label and split",
                build_ignore_fix(self.files, paths),
                IGNORE_ALL_FIX,
            )


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+\d.e]*", text))


def _has_invalid_utf8(path: Path) -> bool:
    """Check the first MAX_SEARCHED_BYTES. The incremental decoder accepts a truncated last character."""
    try:
        with suppress(OSError), path.open("rb") as file:
            codecs.getincrementaldecoder("utf-8")().decode(file.read(MAX_SEARCHED_BYTES))
    except UnicodeDecodeError:
        return True
    return False


def _count_lines(path: Path) -> int:
    with suppress(OSError), path.open("rb") as file:
        return sum(1 for line in file if line.strip())
    return 0


def _is_own_output(path: Path) -> bool:
    """Return whether a command such as `predict` wrote the file, and nobody has edited it since."""
    with path.open("rb") as file:
        file_hash = hashlib.file_digest(file, "sha256").hexdigest()
    manifest = OutputManifest(path.parent)
    return any(manifest.has_entry(file_hash, command, path.name) for command in OUTPUT_COMMANDS)
