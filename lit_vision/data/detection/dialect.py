"""Detects the delimiter and the header line of a delimited text file."""

import csv
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import mode

from lit_vision.data.detection.column_names import IMAGE_COLUMNS
from lit_vision.data.readers.layout import TableDialect
from lit_vision.data.readers.names import to_snake_case
from lit_vision.data.readers.table import DELIMITED_SUFFIXES, IsImageName, parse_rows, read_text
from lit_vision.support.errors import require

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20  # titles and notes may precede the header
MAX_HEAD_LENGTH = 100_000  # below the csv module's limit for one field


def detect_dialect(path: Path, image_column: str | None, is_image_name: IsImageName) -> TableDialect:
    """Find the header: the first row that names the image column, or else a first row without an image."""
    if path.suffix.lower() not in DELIMITED_SUFFIXES:
        return TableDialect()
    text = read_text(path)
    head_lines = text[:MAX_HEAD_LENGTH].split("\n")[:MAX_HEADER_LINE]
    header_names = [to_snake_case(image_column)] if image_column else IMAGE_COLUMNS
    for delimiter in DELIMITERS:
        reader = csv.reader(head_lines, delimiter=delimiter, skipinitialspace=True)
        line_number = 1
        for fields in reader:
            if sum(map(bool, fields)) > 1 and any(to_snake_case(value) in header_names for value in fields):
                if not any(is_image_name(value.strip()) for value in fields):
                    return TableDialect(delimiter, line_number)
                break
            line_number = reader.line_num + 1

    nonempty_lines = [line for line in head_lines if line.strip()]
    data_lines = [line for line in nonempty_lines if not line.startswith("#")] or nonempty_lines or [""]
    counts = {delimiter: mode(line.count(delimiter) for line in data_lines) for delimiter in DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__)
    min_field_count = 2 if counts[delimiter] else 1
    if not counts[delimiter] and path.suffix.lower() == ".txt":
        delimiter = " "
    dialect = TableDialect(delimiter, has_header=False)
    rows = list(islice(parse_rows(path, text, dialect, is_image_name), MAX_HEADER_LINE))
    require(rows, f"{path} is empty")
    line_number, fields = next((row for row in rows if sum(map(bool, row[1])) >= min_field_count), rows[0])
    return replace(dialect, first_line=line_number, has_header=not any(map(is_image_name, fields)))
