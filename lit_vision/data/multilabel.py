"""Label values: parsing them into tuples of class names, and encoding those as multi-hot arrays."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from lit_vision.support.errors import InputError, require

Labels = tuple[str, ...]  # the class names of one image
LabelValue = str | Labels  # a text field, or the elements of a list, which are never split

NULL_VALUES = frozenset({"", "none", "nan", "null", "n/a"})
MAX_MULTI_HOT_SIZE = 2**30  # images times classes
MULTILABEL_HINT = "add --data.multi_label true"
STRING_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*'" r'|"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class LabelFormat:
    """How label values are parsed.

    Args:
        multi_label: Whether an image has any number of labels, instead of exactly one.
        separator: The string between the labels of a text field. A space matches any whitespace.
        is_verbatim: Do not interpret list literals such as `['a']`, or null values such as `none`.
    """

    multi_label: bool = False
    separator: str | None = None
    is_verbatim: bool = False


def parse_labels(values: Sequence[LabelValue], label_format: LabelFormat) -> list[Labels]:
    """Return the labels of each value. Equal values share one tuple, which saves memory."""
    distinct_values = list(dict.fromkeys(values))
    rows = [_split_value(value, label_format) for value in distinct_values]
    rows = _decode_indicator_vectors(rows)
    if label_format.multi_label:
        rows = [tuple(sorted(set(row))) for row in rows]
    labels_by_value = dict(zip(distinct_values, rows, strict=True))
    return [labels_by_value[value] for value in values]


def _split_value(value: LabelValue, label_format: LabelFormat) -> Labels:
    if label_format.is_verbatim and not label_format.multi_label:
        name = value if isinstance(value, str) else "|".join(value)
        return (name,) if name else ()
    if not isinstance(value, str):
        names: Sequence[str] = value
    elif not label_format.is_verbatim and (elements := parse_list_literal(value)) is not None:
        names = elements
    elif label_format.separator == " ":
        names = value.split()
    elif label_format.separator:
        names = value.split(label_format.separator)
    else:
        names = [value]
    if not label_format.multi_label:
        return tuple(filter(None, names))
    null_values = {""} if label_format.is_verbatim else NULL_VALUES
    return tuple(name.strip() for name in names if name.strip().lower() not in null_values)


def parse_list_literal(text: str) -> Labels | None:
    """Parse a list as pandas writes it to a CSV file, or a numpy array, which has no commas."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, SyntaxError, TypeError):
        if literals := STRING_LITERAL.findall(text):
            return tuple(map(ast.literal_eval, literals))
        elements = re.findall(r"[^\s,]+", text[1:-1])
        return to_label_tuple([ast.literal_eval(element) for element in elements])
    return None


def to_label_tuple(elements: Any) -> Labels:
    """Convert a list's elements to strings. Booleans become 0 and 1, as in an indicator vector."""
    return tuple(str(int(element) if isinstance(element, bool) else element) for element in elements)


def _decode_indicator_vectors(rows: list[Labels]) -> list[Labels]:
    """Convert one-hot or multi-hot rows to class indices. Return any other rows unchanged."""
    digits = {name.removesuffix(".0") for row in rows for name in row}
    if len({len(row) for row in rows}) > 1 or not digits <= {"0", "1"}:
        return rows
    could_be_indices = all(len(set(row)) == len(row) for row in rows) and ("1", "0") not in rows
    if could_be_indices:
        return rows
    return [tuple(str(index) for index, digit in enumerate(row) if digit[0] == "1") for row in rows]


def convert_python_label(label: Any, multi_label: bool) -> Any:
    """Convert a label from a custom reader or a Dataset to a Python scalar, or a collection to `Labels`."""
    if isinstance(label, np.ndarray | np.generic | Tensor):
        label = label.squeeze().tolist()
    if not isinstance(label, list | tuple | set | frozenset):
        return label
    if not multi_label:
        raise InputError(
            f"its label must be an integer or a string, not {label!r}; for several, {MULTILABEL_HINT}"
        )
    return to_label_tuple(label)


def to_multi_hot(labels: Sequence[Labels], classes: Sequence[str]) -> np.ndarray:
    """Return a boolean array of shape (images, classes) that is true where the image has the label."""
    require(
        len(labels) * len(classes) <= MAX_MULTI_HOT_SIZE,
        f"{len(labels):,} images times {len(classes):,} classes exceeds the limit of {MAX_MULTI_HOT_SIZE:,}",
    )
    class_indices = {name: class_index for class_index, name in enumerate(classes)}
    multi_hot = np.zeros((len(labels), len(classes)), bool)
    for row, names in enumerate(labels):
        multi_hot[row, [class_indices[name] for name in names]] = True
    return multi_hot


def compute_strata(labels: np.ndarray) -> np.ndarray:
    """Return each image's class, or its rarest label. Images without labels form an extra stratum."""
    if labels.ndim == 1:
        return labels
    rarest_first = labels.sum(axis=0).argsort(kind="stable")
    rarest_labels = rarest_first[labels[:, rarest_first].argmax(axis=1)]
    return np.where(labels.any(axis=1), rarest_labels, labels.shape[1])


def count_class_samples(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Count the images of each class. Negative labels are ignored."""
    if labels.ndim == 1:
        return np.bincount(labels[labels >= 0], minlength=class_count)
    return (labels > 0).sum(axis=0)


def get_label_names(label: np.ndarray | Tensor, classes: Sequence[str]) -> Labels:
    """Return the class names of a class index or a multi-hot row."""
    if label.ndim == 0:
        return (classes[int(label)],)
    return tuple(compress(classes, label.tolist()))


def format_label(label: np.ndarray | Tensor, classes: Sequence[str]) -> str:
    return "|".join(get_label_names(label, classes))
