"""The column names that identify the image, label, split and group, in tables and shards alike."""

import re
from collections.abc import Iterable

from lit_vision.data.index import ReaderOptions
from lit_vision.data.readers.names import to_snake_case

# All names are in snake case. Earlier image columns take precedence.
IMAGE_COLUMNS = (
    *("path", "filepath", "file_path", "image_path", "img_path"),
    *("file", "filename", "image", "file_name", "img", "image_name", "image_file", "photo"),
    *("filepaths", "img_name", "id_code", "id", "image_id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target")
MULTILABEL_COLUMNS = ("tag", "tags")
TAR_LABEL_FIELDS = ("cls", "label", "labels", "class", "target")  # earlier ones take precedence
LABEL_KEYWORDS = re.compile(r"(^|_)(labels?|class(es)?|choice)($|_)")
METADATA_KEYWORDS = re.compile(
    r"(^|_)(id|index|unnamed|width|height|size|bytes|format|date|time|year|url|link|source|author|owner|credit"
    r"|photographer|licen[cs]e|camera|hash|md5|sha\d+|notes?|comments?|caption|text|title"
    r"|description|age|sex|gender)($|_)"
)
SPLIT_COLUMNS = ("split", "set", "subset")
GROUP_COLUMNS = ("group", "group_id")
# From coarse to fine, which is their order of precedence: a patient can have several lesions.
PERSON_ENTITIES = ("patient", "pat", "mrn", "subject", "subj", "participant", "person", "case")
GROUP_ENTITIES = (*PERSON_ENTITIES, "study", "lesion", "slide", "video")
ID_SUFFIXES = "id|uid|instance_uid|barcode"
# A prefix is allowed only before an ID suffix: `anon_patient_id`, but not `total_lesion_number`.
ENTITY_COLUMN = re.compile(
    rf"(?:\w+_(?=[a-z]+?_?(?:{ID_SUFFIXES})$))?(?P<entity>{'|'.join(GROUP_ENTITIES)})"
    rf"(?P<suffix>_?(?:(?P<id>{ID_SUFFIXES})|no|nr|num|number|name|code))?"
)


def infers_groups(options: ReaderOptions) -> bool:
    """Return whether groups are detected from column names such as `patient_id`, or from subdirectories."""
    return options.group_by == "auto" and not options.plain and not options.group_column


def find_entity_columns(columns: Iterable[str]) -> list[str]:
    """Return the columns that are named after one of GROUP_ENTITIES, in order of precedence."""
    ranks = {
        column: (GROUP_ENTITIES.index(match["entity"]), match["suffix"] is None)
        for column in columns
        if (match := ENTITY_COLUMN.fullmatch(to_snake_case(column)))
    }
    return sorted(ranks, key=ranks.__getitem__)


def is_entity_id(column: str) -> bool:
    """Return whether a column is named like `patient_id`, as opposed to `person`."""
    match = ENTITY_COLUMN.fullmatch(to_snake_case(column))
    return bool(match and match["id"])


def is_same_partition(first: list, second: list) -> bool:
    """Return whether two columns divide the rows in the same way, whatever their values are called."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
