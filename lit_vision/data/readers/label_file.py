"""Reads a label file: a row for each image, with its labels, and optionally its split and group."""

from collections.abc import Container, Sequence
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from lit_vision.data.index import UNSPLIT
from lit_vision.data.multilabel import Labels, parse_labels
from lit_vision.data.readers.errors import COMBINATION_FIX, DISABLED, MULTILABEL_FIX, Fix, LayoutError
from lit_vision.data.readers.file_index import FileIndex
from lit_vision.data.readers.layout import LabelFileSpec, TableDialect
from lit_vision.data.readers.names import find_split_in_name, parse_split_name, to_snake_case
from lit_vision.data.readers.path_resolver import PathResolver
from lit_vision.data.readers.table import Table, read_table
from lit_vision.support.errors import InputError

# The split of the true rows and that of the false rows, by column name.
BOOLEAN_SPLIT_COLUMNS = {
    **dict.fromkeys(["is_valid", "is_val", "is_validation"], ("val", "train")),
    **dict.fromkeys(["is_train", "is_training", "is_training_img", "is_training_image"], ("train", "test")),
    "is_test": ("test", "train"),
}
BOOLEAN_WORDS = {**dict.fromkeys(["true", "yes", "y"], True), **dict.fromkeys(["false", "no", "n"], False)}


class Row(NamedTuple):
    labels: Labels | None  # None if the file gives none; an empty tuple is a multi-label negative
    split: str  # from the split column
    group: str


class LabelFileReader:
    """Reads the label files of one source. Results are cached, since detection needs them before reading."""

    def __init__(self, files: FileIndex) -> None:
        self.files = files
        self.resolver = PathResolver(files)
        self._tables: dict[tuple, Table] = {}
        self._image_paths: dict[tuple, list[str]] = {}
        self._rows: dict[LabelFileSpec, dict[str, Row]] = {}

    def read_table(self, path: Path, dialect: TableDialect) -> Table:
        if (path, dialect) not in self._tables:
            self._tables[path, dialect] = read_table(path, dialect, self.resolver.is_image_name)
        return self._tables[path, dialect]

    def read_image_paths(self, spec: LabelFileSpec, mask_paths: Container[str]) -> list[str]:
        """Return the path of each row's image."""
        key = (spec.path, spec.dialect, spec.image_column, spec.split_column)
        if key not in self._image_paths:
            table = self.read_table(spec.path, spec.dialect)
            references = dict(zip(table.line_numbers, table.columns[spec.image_column], strict=True))
            for line_number, reference in references.items():
                if not reference:
                    raise InputError(f"{spec.path} line {line_number} has no image")
            if spec.split_column:
                splits = _read_splits(table, spec.split_column)
            else:
                splits = [find_split_in_name(spec.path.stem)] * len(references)
            self._image_paths[key] = self.resolver.resolve_references(
                spec.path, references, splits, bool(spec.split_column), mask_paths
            )
        return self._image_paths[key]

    def read_rows(self, spec: LabelFileSpec, mask_paths: Container[str]) -> dict[str, Row]:
        """Return the rows by image path, without those of masks and excluded images."""
        if spec not in self._rows:
            self._rows[spec] = self._read_rows(spec, mask_paths)
        return self._rows[spec]

    def _read_rows(self, spec: LabelFileSpec, mask_paths: Container[str]) -> dict[str, Row]:
        table = self.read_table(spec.path, spec.dialect)
        row_count = len(table.line_numbers)
        paths = self.read_image_paths(spec, mask_paths)
        splits = _read_splits(table, spec.split_column) if spec.split_column else [UNSPLIT] * row_count
        groups = table.columns[spec.group_column] if spec.group_column else [""] * row_count
        columns = zip(table.line_numbers, paths, _read_labels(table, spec), splits, groups, strict=True)
        rows: dict[str, Row] = {}
        for line_number, path, labels, split, group in columns:
            if path in mask_paths or self.files.is_excluded(path):
                continue
            row = Row(labels, split, "" if group.lower() in spec.null_groups else group)
            if labels and len(labels) > 1 and not spec.label_format.multi_label:
                message = f"{spec.path} line {line_number} has several labels, {list(labels)}"
                raise LayoutError(message, MULTILABEL_FIX, COMBINATION_FIX)
            previous_row = rows.setdefault(path, row)
            if previous_row != row:
                rows[path] = _merge_rows(
                    previous_row, row, spec, f"{spec.path} line {line_number} lists {path}"
                )
        return rows


def _merge_rows(first: Row, second: Row, spec: LabelFileSpec, location: str) -> Row:
    if (first.split, first.group) != (second.split, second.group):
        raise InputError(f"{location} again, with another split or group")
    if not spec.label_format.multi_label:
        raise LayoutError(f"{location} again, with another label", MULTILABEL_FIX)
    return first._replace(labels=tuple(sorted({*(first.labels or ()), *(second.labels or ())})))


def _read_labels(table: Table, spec: LabelFileSpec) -> Sequence[Labels | None]:
    if spec.label_column:
        labels = parse_labels(table.get_label_values(spec.label_column), spec.label_format)
    elif spec.indicator_columns:
        indicators = zip(*(read_booleans(table, column) for column in spec.indicator_columns), strict=True)
        labels = [tuple(compress(spec.indicator_columns, row)) for row in indicators]
        if spec.label_format.multi_label:
            labels = [tuple(sorted(names)) for names in labels]
        elif spec.label_format.is_verbatim:
            labels = parse_labels(labels, spec.label_format)
    else:
        return [None] * len(table.line_numbers)
    return labels if spec.label_format.multi_label else [names or None for names in labels]


def _read_splits(table: Table, column: str) -> list[str]:
    if splits := BOOLEAN_SPLIT_COLUMNS.get(to_snake_case(column)):
        return [splits[0] if is_true else splits[1] for is_true in read_booleans(table, column)]
    for line_number, value in zip(table.line_numbers, table.columns[column], strict=True):
        if not parse_split_name(value):
            raise LayoutError(
                f"{table.path} line {line_number} has split {value!r}, not train, val or test",
                Fix(f"ignore the column {column}", {"split_column": DISABLED}, is_fallback=True),
            )
    return list(map(parse_split_name, table.columns[column]))


@lru_cache(maxsize=256)
def parse_boolean(text: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return BOOLEAN_WORDS.get(text.lower())


def read_booleans(table: Table, column: str) -> list[bool | None]:
    booleans = list(map(parse_boolean, table.columns[column]))
    if None in booleans:
        row = booleans.index(None)
        value = table.columns[column][row]
        raise InputError(f"{table.path} line {table.line_numbers[row]} has {column} {value!r}, not 0 or 1")
    return booleans
