"""Detects which columns of a label file hold the image, the labels, the split and the group."""

import os
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lit_vision.data.detection.column_names import (
    GROUP_COLUMNS,
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    LABEL_KEYWORDS,
    METADATA_KEYWORDS,
    MULTILABEL_COLUMNS,
    SPLIT_COLUMNS,
    find_entity_columns,
    infers_groups,
    is_entity_id,
    is_same_partition,
)
from lit_vision.data.detection.dialect import detect_dialect
from lit_vision.data.detection.label_format import detect_label_format
from lit_vision.data.index import ReaderOptions, normalize_numeric_id
from lit_vision.data.multilabel import NULL_VALUES, LabelFormat
from lit_vision.data.readers.errors import DISABLED, MULTILABEL_FIX, Fix, LayoutError
from lit_vision.data.readers.file_index import get_directory
from lit_vision.data.readers.label_file import BOOLEAN_SPLIT_COLUMNS, LabelFileReader, parse_boolean
from lit_vision.data.readers.layout import LabelFileSpec, TableDialect
from lit_vision.data.readers.names import find_split_in_name, parse_split_name, to_snake_case
from lit_vision.data.readers.table import DELIMITED_SUFFIXES, Table, read_text
from lit_vision.support.errors import format_list, require

NULL_GROUPS = NULL_VALUES | {"na", "unknown", "-", "?"}
UNCERTAIN_INDICATORS = ("", "-1", "-1.0")
SAMPLED_ROW_COUNT = 200  # enough to identify the image column


@dataclass(frozen=True)
class ColumnDetector:
    """Describes label files.

    Args:
        reader: Reads the source's tables.
        options: The settings, which take precedence over the column names.
        directory_classes: The class of each directory, if the source has class directories.
        mask_paths: The images that are masks.
    """

    reader: LabelFileReader
    options: ReaderOptions
    directory_classes: Mapping[str, str] = field(default_factory=dict)
    mask_paths: Container[str] = frozenset()
    _class_keys: set[str] = field(init=False, default_factory=set)

    def __post_init__(self) -> None:
        self._class_keys.update(map(normalize_numeric_id, set(self.directory_classes.values())))

    def open_table(self, path: Path) -> tuple[Table, TableDialect]:
        dialect = detect_dialect(path, self.options.image_column, self.reader.resolver.is_image_name)
        return self.reader.read_table(path, dialect), dialect

    def detect_columns(self, path: Path, is_source: bool = False) -> tuple[LabelFileSpec, list[str]]:
        """Return the file's spec, and any warnings. Unless it `is_source`, it may lack a chosen column."""
        table, dialect = self.open_table(path)
        require(table.line_numbers, f"{path} has no rows below its header")
        options = self.options if is_source else _drop_absent_columns(table, self.options)
        spec = LabelFileSpec(path, dialect, self._find_image_column(table, options))
        spec = replace(spec, split_column=_find_split_column(table, options))
        group_column = _find_declared_group_column(table, options)
        warnings: list[str] = []
        # If another file has the chosen label column, this one gives only splits or groups.
        if not options.label_pattern and options.label_column == self.options.label_column:
            spec, warnings = self._add_labels(table, spec, options, group_column)
        if group_column == spec.label_column or options.group_by in ("none", "directory"):
            group_column = None
        if not group_column and infers_groups(self.options):
            if entity_column := _find_entity_column(table, spec):
                _require_unmerged_cells(table, entity_column)
            return replace(spec, group_column=entity_column, null_groups=NULL_GROUPS), warnings
        return replace(spec, group_column=group_column), warnings

    def _find_image_column(self, table: Table, options: ReaderOptions) -> str:
        if options.image_column:
            return _get_column(table, options.image_column)
        names = {to_snake_case(column): column for column in table.columns}
        # In multi-label data, `photo` may be a class.
        if name := next(
            (name for name in IMAGE_COLUMNS if name in names and not _is_indicator(table, names[name])), None
        ):
            return _find_column(table, [name], "image_column") or name
        image_counts = {
            column: len(set(filter(self.reader.resolver.is_image_name, values[:SAMPLED_ROW_COUNT])))
            for column, values in table.columns.items()
        }
        best_column = max(
            image_counts, key=lambda column: (image_counts[column], not table.columns[column][0].isdecimal())
        )
        if table.has_header and len(table.columns) > 1:
            raise LayoutError(
                f"{table.path}: which of the columns {format_list(table.columns, 30)} names the image?",
                Fix(f"use the column {best_column}", {"image_column": best_column}),
            )
        return best_column

    def _add_labels(
        self, table: Table, spec: LabelFileSpec, options: ReaderOptions, group_column: str | None
    ) -> tuple[LabelFileSpec, list[str]]:
        other_columns = [
            column
            for column in table.columns
            if column not in (spec.image_column, spec.split_column, group_column)
            and (to_snake_case(column) not in IMAGE_COLUMNS or _is_indicator(table, column))
        ]
        if options.label_column:
            label_column: str | None = _get_column(table, options.label_column)
        else:
            named_columns = [name for name in table.columns if to_snake_case(name) in LABEL_COLUMNS]
            has_label_text = any(not _is_indicator(table, column) for column in named_columns)
            columns = _find_multi_hot_columns(table, other_columns) if options.multi_label else []
            if columns and not has_label_text:
                return _add_indicator_columns(spec, columns, other_columns, options)
            label_column = _find_column(table, LABEL_COLUMNS, "label_column")
            if options.multi_label:
                label_column = label_column or _find_column(table, MULTILABEL_COLUMNS, "label_column")
        if not label_column:
            row_directories = self._get_row_directories(spec)
            columns = _find_one_hot_columns(table, other_columns)
            # Beside class directories, columns such as `blurry` and `sharp` are not necessarily the classes.
            is_about_classes = not self._class_keys.isdisjoint(map(normalize_numeric_id, columns))
            if columns and (is_about_classes or not row_directories):
                return _add_indicator_columns(spec, columns, other_columns, options)
            label_column = self._choose_unnamed_label_column(table, other_columns, row_directories)
        if not label_column or (self.directory_classes and not any(table.columns[label_column])):
            return spec, []
        label_format, warnings = detect_label_format(
            table.get_label_values(label_column),
            label_column,
            str(table.path),
            options,
            table.line_numbers,
            lambda text: _is_quoted(table.path, text),
        )
        return replace(spec, label_column=label_column, label_format=label_format), warnings

    def _get_row_directories(self, spec: LabelFileSpec) -> dict[int, str]:
        """Return the directory of each row's image, or nothing unless all of these belong to classes."""
        if not self.directory_classes:
            return {}
        paths = self.reader.read_image_paths(spec, self.mask_paths)
        directories = {row: get_directory(path) for row, path in enumerate(paths) if os.path.lexists(path)}
        return directories if self.directory_classes.keys() >= set(directories.values()) else {}

    def _choose_unnamed_label_column(
        self, table: Table, columns: list[str], row_directories: dict[int, str]
    ) -> str | None:
        """Choose among columns without a standard name. Return None if none adds to the class directories."""
        keyword_columns = [column for column in columns if LABEL_KEYWORDS.search(to_snake_case(column))]
        file_stem = table.path.stem.lower()
        if file_stem == "metadata":
            columns = [column for column in columns if not is_entity_id(column)]
        # The only other column of labels.csv is a candidate, even with a name such as `gender`.
        if len(columns) > 1 or (row_directories and not file_stem.endswith("labels")):
            # A label column has several values. Beside class directories, these must also recur.
            max_value_count = len(table.line_numbers) // (2 if row_directories else 1)
            columns = [
                column
                for column in columns
                if column in keyword_columns
                or (
                    1 < len(set(table.columns[column])) <= max_value_count
                    and not METADATA_KEYWORDS.search(to_snake_case(column))
                )
            ]
        class_columns = [
            column
            for column in columns
            if self._class_keys.issuperset(map(normalize_numeric_id, table.columns[column]))
        ]
        entity_columns = find_entity_columns(columns)
        if row_directories or len(entity_columns) < len(columns):
            columns = [column for column in columns if column not in entity_columns]
        if row_directories and self._repeats_class_directories(table, columns, row_directories):
            return None
        candidates = class_columns or ([] if row_directories else keyword_columns or columns)
        if candidates and all(table.columns[column] == table.columns[candidates[0]] for column in candidates):
            return candidates[0]
        if not columns:
            return None
        fixes = [
            Fix(f"use the column {column}", {"label_column": column}) for column in candidates or columns
        ]
        if sum(_is_indicator(table, column) for column in columns) > 1 and not self.options.multi_label:
            fixes.insert(0, replace(MULTILABEL_FIX, description="use each 0/1 column as a label"))
        raise LayoutError(
            f"{table.path}: which of the columns {format_list(columns, 30)} is the label, if any?",
            *fixes,
        )

    def _repeats_class_directories(
        self, table: Table, columns: list[str], row_directories: dict[int, str]
    ) -> bool:
        directories = list(row_directories.values())
        classes = [self.directory_classes[directory] for directory in directories]
        if set(classes) == {table.path.parent.name}:  # a file about one class, such as its bounding boxes
            return True
        subdirectories = list(zip(classes, map(os.path.basename, directories), strict=True))
        has_class_column = False
        for column in columns:
            values = [table.columns[column][row] for row in row_directories]
            if is_same_partition(values, classes):
                has_class_column = True
            elif is_same_partition(values, subdirectories):
                return False  # the directories have two levels of classes, and the file has both
        return has_class_column


def _drop_absent_columns(table: Table, options: ReaderOptions) -> ReaderOptions:
    """Unset the column settings that name no column of this table, since they are meant for another file."""
    names = {*map(to_snake_case, table.columns), DISABLED}

    def keep_if_present(column: str | None) -> str | None:
        return column if column and to_snake_case(column) in names else None

    return replace(
        options,
        image_column=keep_if_present(options.image_column),
        label_column=keep_if_present(options.label_column),
        split_column=keep_if_present(options.split_column),
        group_column=keep_if_present(options.group_column),
    )


def _get_column(table: Table, name: str) -> str:
    """Return the column that a setting names, exactly or else ignoring letter case and punctuation."""
    columns = [column for column in table.columns if to_snake_case(column) == to_snake_case(name)]
    if name in columns:
        return name
    require(
        len(columns) == 1, f"{table.path} has no column {name!r}; it has {format_list(table.columns, 30)}"
    )
    return columns[0]


def _find_column(table: Table, names: Collection[str], setting: str) -> str | None:
    """Return the only column that has one of the standard `names`."""
    columns = [column for column in table.columns if to_snake_case(column) in names]
    if len(columns) > 1:
        raise LayoutError(
            f"{table.path} has the columns {format_list(columns)}, each of which could be data.{setting}",
            *(Fix(f"use the column {column}", {setting: column}) for column in columns),
        )
    return columns[0] if columns else None


def _find_split_column(table: Table, options: ReaderOptions) -> str | None:
    """Find the split column by its name, or unless the layout is plain, by its values."""
    if options.split_column:
        return None if options.split_column == DISABLED else _get_column(table, options.split_column)
    split_column = _find_column(table, SPLIT_COLUMNS, "split_column")
    if split_column or options.plain:
        return split_column
    for column, values in table.columns.items():
        if to_snake_case(column) in BOOLEAN_SPLIT_COLUMNS:
            return column
        split_values = [value.lower() for value in values if parse_split_name(value)]
        if split_values and all(map(find_split_in_name, values)):
            split_values = list(map(find_split_in_name, values))  # the reader rejects names like PublicTest
        is_label = to_snake_case(column) in LABEL_COLUMNS or column == options.label_column
        if len(set(split_values)) > 1 and 2 * len(split_values) > len(values) and not is_label:
            split_column = column
    return split_column


def _find_declared_group_column(table: Table, options: ReaderOptions) -> str | None:
    if options.group_column:
        return _get_column(table, options.group_column)
    column = _find_column(table, GROUP_COLUMNS, "group_column")
    return None if column and options.multi_label and _is_indicator(table, column) else column


def _find_entity_column(table: Table, spec: LabelFileSpec) -> str | None:
    """Find a column that identifies patients or the like, and that is not a label under another name."""
    for column in find_entity_columns(table.columns):
        values = table.columns[column]
        if column in (spec.image_column, spec.label_column) or _is_indicator(table, column):
            continue
        if not (spec.label_column and is_same_partition(values, table.columns[spec.label_column])):
            return column
    return None


def _require_unmerged_cells(table: Table, column: str) -> None:
    """Reject a group column that has each value once, followed by the empty cells of a merged range."""
    values = table.columns[column]
    group_names = [value for value in values if value]
    if values[0] and 2 * len(group_names) <= len(values) and len(set(group_names)) == len(group_names):
        raise LayoutError(
            f"{table.path}: column {column} is empty in {values.count(''):,} of {len(values):,} rows and "
            "no value recurs, as if its cells were merged; fill in every row",
            Fix("ignore the groups", {"group_by": "none"}, is_fallback=True),
        )


def _is_indicator(table: Table, column: str) -> bool:
    """Return whether a column has only boolean values. With two rows, 0 and 1 could as well be IDs."""
    values = table.columns[column]
    return len(values) > 2 and all(parse_boolean(value) is not None for value in values)


def _find_multi_hot_columns(table: Table, columns: list[str]) -> list[str]:
    """Include the columns with blanks, -1 or a stray value, so that the reader rejects those by line."""
    indicator_columns = []
    for column in columns:
        values = [value for value in table.columns[column] if value not in UNCERTAIN_INDICATORS]
        if 2 * sum(parse_boolean(value) is None for value in values) < len(values):
            indicator_columns.append(column)
    return indicator_columns if len(indicator_columns) > 1 and table.has_header else []


def _find_one_hot_columns(table: Table, columns: list[str]) -> list[str]:
    booleans = {column: list(map(parse_boolean, table.columns[column])) for column in columns}
    indicator_columns = [
        column for column, values in booleans.items() if 5 * values.count(None) < len(values)
    ]
    if len(indicator_columns) < 2 or not table.has_header:
        return []
    rows = zip(*(booleans[column] for column in indicator_columns), strict=True)
    irregular_row_count = sum(row.count(True) != 1 for row in rows)
    if len(indicator_columns) < len(columns) and 5 * irregular_row_count > len(table.line_numbers):
        return []  # they are attributes, and another column may be the label
    return indicator_columns


def _add_indicator_columns(
    spec: LabelFileSpec, columns: list[str], other_columns: list[str], options: ReaderOptions
) -> tuple[LabelFileSpec, list[str]]:
    if options.multi_label and not options.plain:  # a column called `none` marks the images without labels
        columns = [column for column in columns if column.lower() not in NULL_VALUES]
    unused_columns = [
        column
        for column in other_columns
        if column not in columns and not METADATA_KEYWORDS.search(to_snake_case(column))
    ]
    warning = f"{spec.path}: the 0/1 columns are the labels; these are not: {format_list(unused_columns, 30)}"
    is_verbatim = options.plain or options.label_separator == DISABLED
    label_format = LabelFormat(options.multi_label, is_verbatim=is_verbatim)
    spec = replace(spec, indicator_columns=tuple(columns), label_format=label_format)
    return spec, [warning] if unused_columns else []


def _is_quoted(path: Path, text: str) -> bool:
    """Return whether a value is quoted in the file, as every string in JSON is."""
    if path.suffix.lower() in DELIMITED_SUFFIXES:
        return f'"{text}"' in read_text(path)
    return path.suffix.lower() != ".parquet"
