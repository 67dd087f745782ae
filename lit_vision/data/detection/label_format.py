"""Detects how a column spells its labels, and rejects columns that do not contain class names."""

import re
from collections.abc import Callable, Collection, Sequence

from lit_vision.data.index import ReaderOptions
from lit_vision.data.multilabel import LabelFormat, Labels, LabelValue, parse_list_literal
from lit_vision.data.readers.errors import (
    COMBINATION_FIX,
    DISABLED,
    MULTILABEL_FIX,
    Fix,
    LayoutError,
    format_flags,
)
from lit_vision.data.readers.names import to_snake_case

FLOAT_PATTERN = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?", re.IGNORECASE)
MIN_REGRESSION_VALUES = 10
MAX_FLOAT_CLASSES = 100


def detect_label_format(
    values: Sequence[LabelValue],
    column: str,
    location: str,
    options: ReaderOptions,
    line_numbers: Sequence[int] = (),
    is_quoted: Callable[[str], bool] = lambda _: False,
) -> tuple[LabelFormat, list[str]]:
    """Return the format of a label column, and any warnings about it.

    Args:
        values: The column's values.
        column: Its name.
        location: Its file, for messages.
        options: The settings, which take precedence.
        line_numbers: The line of each value, for messages.
        is_quoted: Whether the file quotes a value, which is then not split at spaces.
    """
    if options.label_separator == DISABLED:
        return LabelFormat(options.multi_label, is_verbatim=options.plain or not options.multi_label), []
    if options.label_separator or options.plain:
        return LabelFormat(options.multi_label, options.label_separator or "|", options.plain), []
    texts = {value for value in set(values) if isinstance(value, str) and parse_list_literal(value) is None}
    texts.discard("")
    if not options.multi_label:
        if text := find_multilabel_text(texts, column):
            line = f" line {line_numbers[values.index(text)]}" if line_numbers else ""
            raise LayoutError(
                f"{location}{line} has several labels, {text!r}", MULTILABEL_FIX, COMBINATION_FIX
            )
        return LabelFormat(), []

    for separator in "|;":
        if any(separator in text for text in texts):
            return LabelFormat(multi_label=True, separator=separator), []
    # A class name may contain a comma or a space, so these separate labels only if the parts recur.
    for separator in ", ":
        if combined_texts := sorted(text for text in texts if separator in text):
            has_recurring_parts = _has_recurring_parts(texts, separator)
            if has_recurring_parts and not (separator == " " and is_quoted(combined_texts[0])):
                return LabelFormat(multi_label=True, separator=separator), []
            if has_recurring_parts or separator == ",":
                flags = format_flags({"label_separator": separator})
                warning = f"{location}: {combined_texts[0]!r} is one label; to split such fields, add {flags}"
                return LabelFormat(multi_label=True), [warning]
    return LabelFormat(multi_label=True), []


def _split_text(text: str, separator: str) -> Labels:
    return tuple(text.split() if separator == " " else map(str.strip, text.split(separator)))


def _has_recurring_parts(texts: set[str], separator: str) -> bool:
    rows = [_split_text(text, separator) for text in texts]
    parts = {part for row in rows for part in row}
    if separator == ",":
        return len(parts) < sum(map(len, rows))
    return len(parts) < len(texts) or any(len(row) > 1 and texts.issuperset(row) for row in rows)


def find_multilabel_text(texts: set[str], column: str) -> str | None:
    """Return a value that combines several labels, or None if each value can be a class name."""
    rows = {text: tuple(re.split(r"\s*[;,]\s*|\s+", text)) for text in sorted(texts)}
    for text, parts in rows.items():
        if "|" in text or (len(parts) > 1 and texts.issuperset(parts)):
            return text
    if len({part for parts in rows.values() for part in parts}) >= len(texts):
        return None
    # A few words make many values. That also holds for "red car" and "blue bus", so more evidence is needed:
    # the column's name, or a value that is another value plus one word.
    distinct_rows = set(rows.values())
    for text, parts in rows.items():
        shorter_rows = (parts[:index] + parts[index + 1 :] for index in range(len(parts)))
        if len(parts) > 1 and (to_snake_case(column) == "tags" or not distinct_rows.isdisjoint(shorter_rows)):
            return text
    return None


def require_categorical_labels(labels: Collection[Labels], origin: str) -> None:
    """Reject labels that are floating-point numbers with too many distinct values to be classes."""
    names = {name for row in set(labels) for name in row}
    floats = sorted(filter(FLOAT_PATTERN.fullmatch, names))
    is_continuous = len(floats) > MAX_FLOAT_CLASSES or 2 * len(floats) > len(labels)
    if is_continuous and len(floats) >= MIN_REGRESSION_VALUES and 2 * len(floats) > len(names):
        raise LayoutError(
            f"the labels in {origin} look like regression targets: {len(labels):,} images have "
            f"{len(names):,} distinct values, such as {floats[0]}. This project trains classifiers, "
            "so bin the values into classes, or choose another column",
            Fix("make each value a class", {"label_separator": DISABLED}, is_fallback=True),
        )
