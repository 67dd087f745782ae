"""Reads and writes checkpoint files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from lit_vision.checkpoint.migrations import FORMAT, migrate_checkpoint
from lit_vision.data.splits.lineage import DataLineage
from lit_vision.support.errors import InputError, RunError, require
from lit_vision.support.files import open_atomic
from lit_vision.support.lightning_compat import count_started_epochs


class CorruptCheckpointError(InputError):
    """The file is truncated, or is not a lit_vision checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    """The parts of a checkpoint that are read outside the Trainer."""

    path: Path
    metadata: dict[str, Any]  # the "lit_vision" entry
    config: dict[str, Any]
    classes: list[str]
    preprocess: dict[str, Any]
    weights: dict[str, Tensor]
    data_state: dict[str, Any]  # ImageData.state_dict()
    val_metrics: dict[str, float] | None  # of the latest validation
    step: int
    started_epoch_count: int | None  # None for a weights-only checkpoint, which cannot be resumed

    @property
    def model_and_data_config(self) -> dict[str, Any]:
        """The settings without the Trainer's, so that a checkpoint from eight GPUs opens on a laptop."""
        return {name: self.config[name] for name in ("model", "data")}

    @property
    def is_classifier(self) -> bool:
        """Whether the model is a `Classifier`, as opposed to a plain LightningModule."""
        return self.metadata.get("is_classifier", True)

    @property
    def multi_label(self) -> bool:
        return self.metadata.get("multi_label", False)

    @property
    def data_source(self) -> str:
        return self.config["data"]["source"]

    @property
    def lineage(self) -> DataLineage:
        return DataLineage.from_tensors(self.metadata["seen"])

    @classmethod
    def read_if_intact(cls, path: Path) -> Self | None:
        try:
            return cls.read(path) if path.exists() else None
        except CorruptCheckpointError:
            return None

    @classmethod
    def read(cls, path: Path, default_name: str = "best.ckpt") -> Self:
        """Read a checkpoint file, or `default_name` in a run directory, without running code from it."""
        path = path.expanduser()
        if path.is_dir():
            path = path / default_name if path.name == "checkpoints" else path / "checkpoints" / default_name
        require(path.is_file(), f"there is no checkpoint at {path}; pass a .ckpt file or a run directory")
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
            metadata = content["lit_vision"]
            version = int(metadata["format"])
            started_epoch_count = count_started_epochs(content)
        except PermissionError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except Exception as error:  # torch.load raises many exception types for other files
            raise CorruptCheckpointError(
                f"{path} is not a lit_vision checkpoint, or is truncated; "
                "pass a run directory, or a file from its checkpoints/"
            ) from error
        require(
            version <= FORMAT, f"{path} has format {version}, from a newer lit_vision; upgrade to open it"
        )
        migrate_checkpoint(content)
        return cls(
            path=path,
            metadata=metadata,
            config={"data": {"source": ""}} | metadata["config"],  # a plain Trainer records no data settings
            classes=metadata["classes"],
            preprocess=metadata["preprocess"],
            weights=content["state_dict"],
            data_state=content.get("ImageData", {}),
            val_metrics=metadata["val"],
            step=content["global_step"],
            started_epoch_count=started_epoch_count if "optimizer_states" in content else None,
        )


def update_metadata(path: Path, entries: dict[str, Any]) -> None:
    """Add `entries` to the metadata of a checkpoint file. If that fails, the file is unchanged."""
    content = torch.load(path, map_location="cpu", weights_only=True)
    content["lit_vision"] |= entries
    AtomicCheckpointIO().save_checkpoint(content, path)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves through a sibling file, and migrates on load.

    Lightning stages a save in the temporary directory, which can truncate the old file or hide an error.

    Args:
        add_metadata: Updates each checkpoint in place before it is written. Unlike a callback's
            `on_save_checkpoint`, it also runs for weights-only checkpoints.
    """

    def __init__(self, add_metadata: Callable[[dict[str, Any]], None] | None = None) -> None:
        super().__init__()
        self.add_metadata = add_metadata

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if self.add_metadata:
            self.add_metadata(checkpoint)
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(Path(path)) as file:
                _write_archive(checkpoint, file)
        except OSError as error:
            raise RunError(
                f"cannot write {path}: {error.strerror}; the previous checkpoint is intact"
            ) from error

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: Any = None
    ) -> dict[str, Any]:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        migrate_checkpoint(checkpoint)
        return checkpoint


def _write_archive(checkpoint: dict[str, Any], file: BinaryIO) -> None:
    """Stream `checkpoint` to `file`, and propagate the original exception of a failed write."""
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:  # torch.save raises it while closing an incomplete archive
        raise error.__context__ or error from None
