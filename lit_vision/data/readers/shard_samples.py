"""Selects and parses the labeled samples of parquet files and tar shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from lit_vision.data.index import SampleList
from lit_vision.data.multilabel import Labels
from lit_vision.data.readers.errors import MULTILABEL_FIX, LayoutError
from lit_vision.data.readers.layout import ShardLayout, ShardSpec
from lit_vision.data.readers.names import parse_split_name
from lit_vision.data.scan import ImageStore
from lit_vision.support.errors import format_list, pluralize, require

UNLABELED = "-1"  # how timm and Hugging Face mark a sample without a label


@dataclass(frozen=True)
class ShardSamples:
    """The metadata of a shard's samples. `labels` is None for an unlabeled sample, which is skipped."""

    shard: ShardSpec
    labels: Sequence[Labels | None]
    split_values: Sequence[str]  # empty if the shard has no `split_column`
    groups: Sequence[str]  # empty if it has no `group_column`

    def get_labeled_mask(self) -> list[bool]:
        return [labels is not None for labels in self.labels]


def require_single_labels(path: Path, labels: Sequence[Labels | None]) -> None:
    for names in dict.fromkeys(labels):
        if names is not None and len(names) != 1:
            raise LayoutError(f"{path} has a sample with {len(names)} labels, {list(names)}", MULTILABEL_FIX)


def build_sample_list(layout: ShardLayout, images: ImageStore, parts: Sequence[ShardSamples]) -> SampleList:
    """Concatenate the labeled samples of each shard, which `images` must contain in the same order."""
    labels: list[Labels] = []
    splits: list[str] = []
    groups: list[str] = []
    unlabeled_counts = {}
    for part in parts:
        is_labeled = part.get_labeled_mask()
        labeled_count = sum(is_labeled)
        labels += [names for names in part.labels if names is not None]
        if part.shard.split_column:
            splits += _parse_splits(part.shard, list(compress(part.split_values, is_labeled)))
        else:
            splits += [part.shard.split] * labeled_count
        groups += compress(part.groups, is_labeled) if part.shard.group_column else [""] * labeled_count
        if labeled_count < len(is_labeled):
            unlabeled_counts[part.shard.path.name] = len(is_labeled) - labeled_count
    require(labels, f"the shards in {layout.root} contain no labeled images")

    warnings = list(layout.warnings)
    if unlabeled_counts:
        locations = format_list((f"{name} ({count:,})" for name, count in unlabeled_counts.items()), 3)
        warnings.append(
            f"skipped {pluralize(sum(unlabeled_counts.values()), 'unlabeled sample')}: {locations}"
        )
    labeled_shards = [part.shard for part in parts if any(part.get_labeled_mask())]
    class_order = list(dict.fromkeys(name for shard in labeled_shards for name in shard.class_names))
    return SampleList(images, labels, splits, layout.origins, class_order, groups, warnings)


def _parse_splits(shard: ShardSpec, values: Sequence[str]) -> list[str]:
    for value in dict.fromkeys(values):
        require(
            parse_split_name(value),
            f"{shard.path} has {shard.split_column} {value!r}, not train, val or test",
        )
    return list(map(parse_split_name, values))
