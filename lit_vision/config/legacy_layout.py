"""Finds the flags that restore the dataset of a checkpoint from before the current layout rules."""

import glob
import io
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.data.datamodule import ImageData
from lit_vision.data.index import DatasetIndex
from lit_vision.data.readers.errors import DISABLED, format_flags
from lit_vision.support.errors import InputError

LAYOUT_SETTINGS = ("layout", "label_files", "label_separator", "exclude")


def require_legacy_layout(checkpoint: Checkpoint, data: ImageData, arguments: dict[str, Any]) -> None:
    """Raise if the checkpoint's own images are now read differently, and other settings would undo that.

    Args:
        checkpoint: The checkpoint to resume or evaluate.
        data: The dataset as it is read now.
        arguments: The arguments that `data` was built with.
    """
    state = checkpoint.data_state
    if (
        not (checkpoint.metadata.get("legacy_layout") and state)
        or state["fingerprint"] == data.index.fingerprint
    ):
        return
    stored_settings = checkpoint.config["data"]
    is_overridden = any(
        arguments[name] not in (stored_settings.get(name), None, "auto") for name in LAYOUT_SETTINGS
    )
    if is_overridden or not np.isin(state["train"].cpu().numpy(), data.index.digests).any():
        return
    for settings in _generate_candidates(data.index, arguments, checkpoint.metadata["classes"]):
        with suppress(InputError), redirect_stdout(io.StringIO()):
            if ImageData(**arguments | settings).index.fingerprint == state["fingerprint"]:
                break
    else:
        return  # the data itself has changed
    raise InputError(
        f"{checkpoint.path} is from an earlier version, which took other labels, splits or groups from "
        f"{arguments['source']}\n  To read the data as that version did, add {format_flags(settings)}"
    )


def _generate_candidates(
    index: DatasetIndex, arguments: dict[str, Any], stored_classes: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield settings that each undo one of the changed rules, with and without the inferred groups."""
    used_globs = list(map(glob.escape, index.used_files))
    unused_globs = list(map(glob.escape, index.unused_files))
    candidates: list[dict[str, Any]] = []
    if unused_globs:  # every file that listed images was read, except for predictions and credits
        candidates.append({"label_files": used_globs + unused_globs})
        candidates += [{"label_files": [*used_globs, name]} for name in unused_globs[:5] if unused_globs[1:]]
    if used_globs and Path(arguments["source"]).is_dir():  # a conventional name did not guarantee being read
        candidates.append({"exclude": used_globs})
    if used_globs:
        separators = [" ", ","] if index.multi_label else [DISABLED]
        candidates += [{"label_separator": separator} for separator in separators]
        candidates.append({"split_column": DISABLED})  # fewer names identified a split column
    if new_classes := [name for name in index.classes if name not in stored_classes]:  # once taken for masks
        candidates.append({"exclude": [f"**/{glob.escape(name)}" for name in new_classes[:5]]})
    candidates.append({"layout": "plain"})  # fewer images counted as masks
    if index.groups is not None:
        yield {"group_by": "none"}
    for settings in candidates:
        yield settings
        if index.groups is not None:
            yield settings | {"group_by": "none"}
