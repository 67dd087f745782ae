"""Rejects the labels of a label file that would silently become classes of their own."""

import unicodedata

from lit_vision.data.readers.errors import DISABLED, MULTILABEL_FIX, Fix, LayoutError
from lit_vision.data.readers.file_index import get_directory
from lit_vision.data.readers.label_file import LabelFileReader
from lit_vision.data.readers.layout import ImageFileLayout, LabelFileSpec
from lit_vision.support.errors import require

# The strings that pandas, R and spreadsheets write for a missing value.
MISSING_VALUE_MARKERS = {"NaN", "nan", "NA", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}
VERBATIM_FIX = Fix("use it as a class", {"label_separator": DISABLED}, is_fallback=True)


def require_valid_labels(layout: ImageFileLayout, reader: LabelFileReader) -> None:
    """Reject a missing label, unless the image's directory gives one, and two spellings of one class."""

    def locate_row(spec: LabelFileSpec, path: str) -> str:
        row_index = reader.read_image_paths(spec, layout.mask_paths).index(path)
        return f"{spec.path} line {reader.read_table(spec.path, spec.dialect).line_numbers[row_index]}"

    has_classes = len(set(layout.directory_classes.values())) > 1
    names_by_key: dict[str, str] = {}
    for spec in layout.label_files:
        rows = reader.read_rows(spec, layout.mask_paths) if spec.has_labels else {}
        for path, row in rows.items():
            if row.labels is None and not (has_classes and get_directory(path) in layout.directory_classes):
                raise LayoutError(f"{locate_row(spec, path)} has no label", MULTILABEL_FIX)
        is_verbatim = spec.label_format.is_verbatim
        for name in sorted({name for row in rows.values() for name in row.labels or ()}):
            if name in MISSING_VALUE_MARKERS and spec.label_column and not is_verbatim:
                path = next(path for path, row in rows.items() if name in (row.labels or ()))
                message = f"{locate_row(spec, path)} has the label {name!r}, which marks a missing value"
                raise LayoutError(message, VERBATIM_FIX)
            key = (name if is_verbatim else _normalize_appearance(name)).casefold().removesuffix(".0")
            first_name = names_by_key.setdefault(key, name)
            require(
                first_name == name,
                f"{spec.path} has the labels {first_name!r} and {name!r}; spell each class in one way",
            )


def _normalize_appearance(name: str) -> str:
    """Remove the differences that are hard to see, such as no-break spaces and full-width digits."""
    words = unicodedata.normalize("NFKC", name).split()
    return "".join(filter(str.isprintable, " ".join(words)))
