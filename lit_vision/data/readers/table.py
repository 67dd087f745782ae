"""Parses a table: delimited text as spreadsheets save it, JSON records, or a parquet file."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lit_vision.data.multilabel import LabelValue, to_label_tuple
from lit_vision.data.readers.layout import TableDialect
from lit_vision.data.readers.names import normalize_unicode, to_snake_case
from lit_vision.support.errors import InputError, require

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".jsonl", ".json", ".parquet")
END_MARKER = "\ufffe"  # appended as a last line, which becomes part of a field if a quote is not closed

Rows = Iterator[tuple[int, list[str]]]  # each with the number of its first line
IsImageName = Callable[[str], bool]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]  # by header, or numbered from 1 if there is none
    line_numbers: list[int]  # of the rows
    has_header: bool = True
    list_columns: dict[str, list[LabelValue]] = field(default_factory=dict)  # those with lists, unflattened

    def get_label_values(self, column: str) -> Sequence[LabelValue]:
        return self.list_columns.get(column) or self.columns[column]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text ({error}); save it as "CSV UTF-8"') from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_table(path: Path, dialect: TableDialect, is_image_name: IsImageName) -> Table:
    """Parse a file with one of TABLE_SUFFIXES. `dialect` applies only to delimited text."""
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    if path.suffix.lower() not in DELIMITED_SUFFIXES:
        return _parse_json(path, text)
    rows = parse_rows(path, text, dialect, is_image_name)
    if dialect.has_header:
        return _build_table(path, next(rows)[1], rows, has_header=True)
    body = list(rows)
    column_count = max(len(fields) for _, fields in body)
    return _build_table(path, [str(index + 1) for index in range(column_count)], body, has_header=False)


def parse_rows(path: Path, text: str, dialect: TableDialect, is_image_name: IsImageName) -> Rows:
    """Yield the rows from `dialect.first_line` on, except for empty rows and comments."""
    if dialect.delimiter == " ":
        rows = _split_at_whitespace(text, dialect.first_line, is_image_name)
    else:
        rows = _split_at_delimiter(path, text, dialect)
    for line_number, fields in rows:
        is_header = dialect.has_header and line_number == dialect.first_line
        if any(fields) and (is_header or not is_comment(fields, is_image_name)):
            yield line_number, fields


def is_comment(fields: list[str], is_image_name: IsImageName) -> bool:
    """Return whether a row starts with `#` and is not data, as `#1,x.jpg` and `#1.jpg,cat` are."""
    if not fields[0].startswith("#"):
        return False
    if re.match(r"#+(\s|$)", fields[0]) and len(fields[0]) > 1:
        return True
    return not any(map(is_image_name, fields))


def _split_at_delimiter(path: Path, text: str, dialect: TableDialect) -> Rows:
    lines = islice(io.StringIO(f"{text}\n{END_MARKER}"), dialect.first_line - 1, None)
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=True)
    line_number = dialect.first_line
    unclosed_quote = "opens a quote that extends over the following rows; close it or remove it"
    try:
        for fields in reader:
            if fields == [END_MARKER]:
                return
            next_line_number = dialect.first_line + reader.line_num
            if next_line_number > line_number + 1 and _contains_rows(fields, dialect.delimiter):
                raise InputError(f"{path} line {line_number} {unclosed_quote}")
            yield line_number, [normalize_unicode(value).strip() for value in fields]
            line_number = next_line_number
    except csv.Error as error:  # a field exceeds the csv module's size limit
        raise InputError(f"{path} line {line_number} {unclosed_quote}") from error


def _contains_rows(fields: list[str], delimiter: str) -> bool:
    """Return whether a multi-line field contains the end of the file, or lines that look like rows."""
    inner_rows = [line.split(delimiter) for value in fields for line in value.split("\n")[1:]]
    return any(
        row == [END_MARKER] or (len(row) == len(fields) > 1 and " " not in row[0]) for row in inner_rows
    )


def _split_at_whitespace(text: str, first_line: int, is_image_name: IsImageName) -> Rows:
    """Split lines that start with an image. Its name may contain spaces, and so may a single label."""
    rows = {}
    for line_number, line in enumerate(normalize_unicode(text).split("\n"), 1):
        words = line.split()
        if line_number < first_line or not words or words[0] == "#":
            continue
        lengths = (length for length in range(1, len(words) + 1) if is_image_name(" ".join(words[:length])))
        name_length = 1 if words[0].isdecimal() else next(lengths, 1)
        fields = [" ".join(words[:name_length]), *words[name_length:]]
        if not is_comment(fields, is_image_name):
            rows[line_number] = fields
    is_ragged = len({len(fields) for fields in rows.values()}) > 1
    for line_number, fields in rows.items():
        yield line_number, [fields[0], " ".join(fields[1:])] if is_ragged else fields


def _build_table(
    path: Path, header: list[str], rows: Iterable[tuple[int, list[str]]], has_header: bool
) -> Table:
    for name, count in Counter(filter(None, header)).items():
        require(count == 1, f"{path} has two columns called {name!r}; rename one")
    header_names = list(map(to_snake_case, header))
    body = {}
    for line_number, fields in rows:
        if any(fields[len(header) :]):
            raise InputError(
                f"{path} line {line_number} has more fields than the header; quote text that has commas"
            )
        # Concatenated files repeat the header.
        pairs = zip(fields, header_names, strict=False)
        if not (has_header and all(to_snake_case(value) == name for value, name in pairs)):
            body[line_number] = fields + [""] * (len(header) - len(fields))
    columns = {name: [fields[index] for fields in body.values()] for index, name in enumerate(header) if name}
    return Table(path, columns, list(body), has_header)


def _parse_json(path: Path, text: str) -> Table:
    """Parse JSON Lines, or one JSON array, of objects."""
    is_one_document = text.lstrip().startswith("[") or path.suffix.lower() == ".json"
    records: dict[int, Any] = {}
    for line_number, line in enumerate([text] if is_one_document else text.split("\n"), 1):
        try:
            if line.strip():
                records[line_number] = json.loads(line)
        except ValueError as error:
            error_line = line_number + getattr(error, "lineno", 1) - 1
            raise InputError(f"{path} line {error_line} is not JSON: {error}") from error
    if is_one_document:
        require(isinstance(records.get(1), list), f"{path} is not a list of records; save it as CSV")
        records = dict(enumerate(records[1], 1))
    return _convert_records(path, records)


def _read_parquet(path: Path) -> Table:
    try:
        records = pq.read_table(path).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return _convert_records(path, dict(enumerate(records, 1)))


def _convert_records(path: Path, records: dict[int, Any]) -> Table:
    for number, record in records.items():
        require(isinstance(record, dict), f"{path} record {number} is not an object")
    rows = [{key.strip(): value for key, value in record.items()} for record in records.values()]
    columns = {}
    list_columns = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [_convert_value(row.get(key)) for row in rows]
        columns[key] = [value if isinstance(value, str) else "|".join(value) for value in values]
        if any(isinstance(value, tuple) for value in values):
            list_columns[key] = values
    return Table(path, columns, list(records), list_columns=list_columns)


def _convert_value(value: Any) -> LabelValue:
    if isinstance(value, list):
        elements = [element for element in value if not _is_null(element)]
        return tuple(normalize_unicode(name).strip() for name in to_label_tuple(elements))
    return "" if _is_null(value) else normalize_unicode(str(value)).strip()


def _is_null(value: Any) -> bool:
    return value is None or value != value  # pandas writes NaN
