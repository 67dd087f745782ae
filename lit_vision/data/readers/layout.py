"""`LayoutSpec`: a plain value that describes where a source's images, labels, splits and groups come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lit_vision.data.index import UNSPLIT, Origins
from lit_vision.data.multilabel import LabelFormat


@dataclass(frozen=True)
class ShardSpec:
    """A parquet or tar file. The columns of a tar shard are file extensions or keys of the JSON files."""

    path: Path
    split: str
    image_column: str | None
    label_columns: tuple[str, ...]  # a sample's label is in the first one that it has
    class_names: tuple[str, ...] = ()  # if the labels are indices into a list of names
    split_column: str | None = None  # overrides `split`
    group_column: str | None = None
    sample_count: int | None = None  # if the dataset's metadata declares it


@dataclass(frozen=True)
class TableDialect:
    """The syntax of a delimited text file."""

    delimiter: str = ","  # a space matches any whitespace
    first_line: int = 1  # of the header, or of the first row if there is none
    has_header: bool = True


@dataclass(frozen=True)
class LabelFileSpec:
    """A table with a row for each image."""

    path: Path
    dialect: TableDialect
    image_column: str
    label_column: str | None = None
    indicator_columns: tuple[str, ...] = ()  # instead of `label_column`: a 0/1 column for each class
    label_format: LabelFormat = field(default_factory=LabelFormat)
    split: str = UNSPLIT  # of the rows, if there is no `split_column`
    split_column: str | None = None
    group_column: str | None = None
    null_groups: frozenset[str] = frozenset()  # lower-case values of `group_column` that mean no group

    @property
    def has_labels(self) -> bool:
        return bool(self.label_column or self.indicator_columns)


@dataclass(frozen=True, kw_only=True)
class LayoutSpec:
    """The fields that all layouts share."""

    root: Path  # the directory that relative paths and globs start from
    origins: Origins
    warnings: tuple[str, ...] = ()
    is_group_inferred: bool = False  # if false, a group that spans the source's splits is an error


@dataclass(frozen=True, kw_only=True)
class ShardLayout(LayoutSpec):
    """Images that are packed into parquet files or WebDataset tar shards."""

    shards: tuple[ShardSpec, ...]
    label_format: LabelFormat


@dataclass(frozen=True, kw_only=True)
class ImageFileLayout(LayoutSpec):
    """Image files. Label files take precedence over the `directory_*` maps and over `label_pattern`.

    The keys of the `directory_*` maps are the absolute paths of the directories that contain images.
    """

    source: Path  # the root, or a label file in it
    label_files: tuple[LabelFileSpec, ...] = ()
    label_pattern: str | None = None
    directory_classes: Mapping[str, str] = field(default_factory=dict)
    directory_splits: Mapping[str, str] = field(default_factory=dict)
    directory_groups: Mapping[str, str] = field(default_factory=dict)
    class_aliases: Mapping[str, str] = field(default_factory=dict)  # from a label to its directory's name
    default_split: str | None = UNSPLIT  # of an image that has no other; None omits the image
    mask_paths: frozenset[str] = frozenset()  # segmentation masks, which are omitted
    missing_paths: frozenset[str] = frozenset()  # listed images that do not exist, and are omitted
    unlabeled_paths: frozenset[str] = frozenset()  # test images whose listed label is the placeholder -1
    unused_files: tuple[str, ...] = ()  # tables that list images, but are not among `label_files`
