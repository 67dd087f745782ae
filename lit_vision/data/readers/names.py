"""Normalization of file and column names, and the names of the splits."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from lit_vision.data.index import UNSPLIT

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
# The split names that also count as part of a longer name, as in `seg_test` or `trainset`.
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|training|val|valid|validation|test|testing)(?:set|data|images|imgs)?(?![a-z])"
)


def normalize_unicode(text: str) -> str:
    """Compose accented letters, which macOS stores as two characters and most other systems as one."""
    return unicodedata.normalize("NFC", text)


@lru_cache(maxsize=2**12)
def to_snake_case(name: str) -> str:
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", normalize_unicode(name))
    return re.sub(r"[\W_]+", "_", separated.lower()).strip("_")


def parse_split_name(name: str) -> str:
    """Return the split of an exact split name in any letter case, or else UNSPLIT."""
    return SPLIT_NAMES.get(name.lower(), UNSPLIT)


@lru_cache(maxsize=2**16)
def find_split_in_name(name: str) -> str:
    """Return the split that a file or directory is named after, or UNSPLIT. `trainval` counts as train."""
    name = to_snake_case(name)
    splits = {SPLIT_NAMES[word] for word in SPLIT_WORD.findall(name.replace("trainval", "train_val"))}
    if len(splits) == 1 or splits == {"train", "val"}:
        return min(splits)
    return parse_split_name(name)


def find_split_in_path(parts: Iterable[str]) -> str:
    """Return the split of the outermost directory that is named after one, or UNSPLIT."""
    return next(filter(None, map(find_split_in_name, parts)), UNSPLIT)


def find_shard_split(parts: tuple[str, ...]) -> str:
    """Return the first split name in a shard's file name, or else in its nearest directory that has one."""
    words = (word for part in reversed(parts) for word in re.findall(r"[a-z]+", part.lower()))
    return next(filter(None, map(parse_split_name, words)), UNSPLIT)
