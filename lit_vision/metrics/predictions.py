"""The best checkpoint's per-sample predictions, stored for run comparisons and cross-validation."""

from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from lit_vision.metrics.intervals import SampleGroups
from lit_vision.metrics.results import Result
from lit_vision.support.errors import InputError
from lit_vision.support.files import READ_ERRORS, open_atomic


class Predictions(NamedTuple):
    digests: np.ndarray  # each sample's content hash
    result: Result
    group_hashes: np.ndarray | None = None  # 0 for a sample without a group; earlier versions stored none

    @property
    def groups(self) -> SampleGroups | None:
        return SampleGroups.from_hashes(self.group_hashes)


def sort_by_content(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the indices that sort samples by content hash and label, regardless of their file names."""
    return np.lexsort((*np.atleast_2d(labels.T), digests))


def write_predictions(path: Path, splits: dict[str, Predictions]) -> None:
    arrays = {
        f"{split}/{name}": np.asarray(values)
        for split, (digests, result, group_hashes) in splits.items()
        for name, values in {"digests": digests, "group_hashes": group_hashes, **result.state_dict()}.items()
        if values is not None
    }
    with open_atomic(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_predictions(path: Path, split: str) -> Predictions | None:
    """Return None if the file lacks `split`, or does not exist, as in a run of format 1."""
    if not path.exists():
        return None
    try:
        with np.load(path) as file:
            arrays = {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{split}/")}
    except (*READ_ERRORS, BadZipFile) as error:
        raise InputError(f"{path} is corrupt: {error}") from error
    if not arrays:
        return None
    digests = arrays.pop("digests")
    group_hashes = arrays.pop("group_hashes", None)
    return Predictions(digests, Result.from_state_dict(arrays), group_hashes)
