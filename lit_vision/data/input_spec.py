"""What a model expects of its data. It is the only value that flows from a model to `ImageData`."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from lit_vision.data.preprocess import Preprocess
from lit_vision.data.splits.lineage import EMPTY_LINEAGE, DataLineage


@dataclass(frozen=True)
class ModelInputSpec:
    classes: list[str]  # in the order of the logits
    preprocess: Preprocess
    multi_label: bool
    lineage: DataLineage = EMPTY_LINEAGE  # the samples behind the weights, which generated hold-outs avoid


@runtime_checkable
class HasInputSpec(Protocol):
    """A model that takes pixels in [0, 255], and normalizes them itself."""

    def get_input_spec(self, training: bool = False) -> ModelInputSpec: ...
