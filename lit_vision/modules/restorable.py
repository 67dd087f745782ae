"""How a model is saved to a checkpoint and rebuilt from one: its class, settings, weights and lineage."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict
from inspect import Parameter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningModule
from torch import nn

from lit_vision.checkpoint.allowlist import find_untrusted, get_module_name, is_allowlisted, require_trusted
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.checkpoint.migrations import FORMAT, migrate_checkpoint
from lit_vision.checkpoint.transfer import find_class_axes, resize_position_embeddings, transfer_weights
from lit_vision.data.preprocess import Preprocess
from lit_vision.data.splits.lineage import EMPTY_LINEAGE, DataLineage
from lit_vision.modules.task import Task
from lit_vision.support.errors import require
from lit_vision.support.plugins import get_import_path, import_object, reject_unused_arguments
from lit_vision.support.settings import (
    get_annotated_parameters,
    get_defaults,
    get_init_parameters,
    get_signature,
)

DATA_ARGUMENTS = {"classes", "preprocess", "multi_label"}  # constructor arguments that the data determines


def build_data_arguments(
    classes: list[str], preprocess: Preprocess | dict[str, Any], multi_label: bool
) -> dict[str, Any]:
    """Return the DATA_ARGUMENTS. `multi_label` is omitted if false, so a subclass need not accept it."""
    return {"classes": classes, "preprocess": preprocess} | ({"multi_label": True} if multi_label else {})


class RestorableModule(LightningModule):
    """A model that is built from classes, preprocessing and settings. The settings are its `hparams`."""

    task: Task

    def __init_subclass__(cls) -> None:
        # The parser drops all inherited settings if it cannot evaluate one annotation of the constructor.
        super().__init_subclass__()
        if init := vars(cls).get("__init__"):
            init.__signature__ = get_signature(init)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # `save_hyperparameters` alone would also record what a subclass passes to `super().__init__`, and
        # restoring would then pass that twice.
        model = super().__new__(cls)
        _, *parameter_names = get_signature(cls.__init__).parameters
        vars(model)["_init_arguments"] = dict(zip(parameter_names, args, strict=False)) | kwargs
        return model

    def __init__(self, classes: list[str], preprocess: Preprocess | dict[str, Any]) -> None:
        super().__init__()
        self.classes = list(classes)
        self.preprocess = Preprocess(**preprocess) if isinstance(preprocess, dict) else preprocess
        self.lineage = EMPTY_LINEAGE  # the samples that these weights and their ancestors have used
        self.teacher_hash: str | None = None
        self.unrestored_settings: list[str] = []  # custom training code that `restore` did not import

        parameters = get_signature(type(self).__init__).parameters.values()
        arguments = {item.name: item.default for item in parameters if item.default is not Parameter.empty}
        arguments |= vars(self).pop("_init_arguments")
        reject_unused_arguments(arguments)
        settings = {name: _to_plain(value) for name, value in arguments.items() if name not in DATA_ARGUMENTS}
        self.save_hyperparameters(settings)

    def get_settings(self) -> dict[str, Any]:
        """Return the settings as plain values, also if a subclass has called `save_hyperparameters`."""
        names = get_init_parameters(type(self)).keys() - DATA_ARGUMENTS
        return {name: _to_plain(value) for name, value in self.hparams.items() if name in names}

    @classmethod
    def resolve_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Return `settings` in the canonical form that config.yaml records."""
        return settings

    @classmethod
    def build_uninitialized(cls, **arguments: Any) -> Self:
        """Build the model without pretrained weights, for a checkpoint to fill. Nothing is downloaded."""
        return cls(**arguments | cls._disable_init_settings())

    @classmethod
    def _disable_init_settings(cls) -> dict[str, Any]:
        defaults = get_defaults(cls)
        names = get_annotated_parameters(cls, "init_only")
        return {name: False if defaults[name] is True else None for name in names}

    @classmethod
    def restore(cls, path: str | Path | Checkpoint, trust: Collection[str] = (), **settings: Any) -> Self:
        """Return the model in a checkpoint or a run directory, in evaluation mode.

        Args:
            trust: The modules from which custom code may be imported. This class itself needs no entry.
            settings: Values that override the checkpoint's.
        """
        checkpoint = path if isinstance(path, Checkpoint) else Checkpoint.read(Path(path))
        model_class = cls._resolve_class(checkpoint, trust)
        arguments = build_data_arguments(checkpoint.classes, checkpoint.preprocess, checkpoint.multi_label)
        arguments |= checkpoint.config["model"]["init_args"]
        for name, value in settings.items():
            arguments[name] = deepcopy(value) if isinstance(value, nn.Module) else value

        unrestored_settings = []
        for name in set(get_annotated_parameters(model_class, "import_path")) - settings.keys():
            import_path = arguments.get(name)
            if import_path is None or is_allowlisted(str(import_path)):
                continue
            is_importable = not str(import_path).startswith("__main__.")
            module_name = get_module_name(str(import_path))
            is_available = is_importable and not find_untrusted([module_name], trust)
            if not is_available and name in get_annotated_parameters(model_class, "training_only"):
                unrestored_settings.append(name)
                arguments |= {name: None, f"{name}_args": None}
                continue
            require(
                is_importable,
                f"the checkpoint has the weights of its {name}, but not the code; "
                f"pass it again in Python, as in lit_vision.load(path, {name}=...)",
            )
            require_trusted([module_name], trust)

        model = model_class.build_uninitialized(**arguments)
        model.load_checkpoint_weights(checkpoint)
        model.unrestored_settings = unrestored_settings
        return model.eval()

    @classmethod
    def _resolve_class(cls, checkpoint: Checkpoint, trust: Collection[str]) -> type[Self]:
        class_path = checkpoint.config["model"]["class_path"]
        class_name = class_path.rpartition(".")[2]
        require(
            checkpoint.is_classifier,
            f"{checkpoint.path} holds a {class_name}, which is not a lit_vision classifier; "
            f"open it with {class_name}.load_from_checkpoint",
        )
        is_builtin = is_allowlisted(class_path, as_model=True)
        if class_name == cls.__name__ and not is_builtin:  # the caller has already imported it
            return cls
        message = f"{checkpoint.path} holds a {class_name}; open it with {class_name}.restore"
        require(not class_path.startswith("__main__."), message)
        require_trusted([] if is_builtin else [get_module_name(class_path)], trust)
        model_class = import_object("the checkpoint's model", class_path)
        require(issubclass(model_class, cls), message)
        return model_class

    def load_checkpoint_weights(self, checkpoint: Checkpoint) -> None:
        """Load the weights and the metadata of a checkpoint of this same network."""
        self.load_state_dict(checkpoint.weights)
        self.load_metadata(checkpoint.metadata)

    def initialize_from(self, checkpoint: Checkpoint) -> None:
        """Start a new run from a checkpoint's weights. Its classes and image size may differ."""
        with torch.random.fork_rng(devices=[]):  # an extra class reveals the tensors that have a class axis
            larger_model = self.build_uninitialized(
                classes=[*self.classes, ""], preprocess=self.preprocess, **self.get_settings()
            )
            source_preprocess = Preprocess(**checkpoint.preprocess)
            source_model = None
            if not source_preprocess.aspect_ratio == self.preprocess.aspect_ratio == 1:
                source_model = self.build_uninitialized(
                    classes=self.classes, preprocess=source_preprocess, **self.get_settings()
                )
        state_dict = self.state_dict()
        # A subclass may add or lack layers outside `net`.
        weights = {name: tensor for name, tensor in state_dict.items() if not name.startswith("net.")}
        for name, tensor in checkpoint.weights.items():
            if name.startswith("net.") or name in state_dict:
                weights[name] = tensor
        weights = resize_position_embeddings(
            weights, self, source_preprocess.size, self.preprocess.size, source_model
        )
        class_axes = find_class_axes(self, larger_model)
        class_axes = {name: axis for name, axis in class_axes.items() if name in checkpoint.weights}
        transfer_weights(weights, self, class_axes, checkpoint.classes, self.classes)
        self.lineage = checkpoint.lineage

    def get_metadata(self) -> dict[str, Any]:
        """Return the checkpoint's "lit_vision" entry, in types that load with `weights_only=True`."""
        model_config = {"class_path": get_import_path(type(self)), "init_args": self.get_settings()}
        return {
            "format": FORMAT,
            "config": {"model": model_config},
            "teacher": self.teacher_hash,
            "seen": self.lineage.to_tensors(),
            **self.task.state_dict(),
            **self._get_data_arguments(),
        }

    def load_metadata(self, metadata: dict[str, Any]) -> None:
        self.lineage = DataLineage.from_tensors(metadata["seen"])
        self.teacher_hash = metadata.get("teacher")
        self.task.load_state_dict(metadata)

    def _get_data_arguments(self) -> dict[str, Any]:
        return build_data_arguments(self.classes, asdict(self.preprocess), self.task.multi_label)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        arguments = self.get_settings() | self._get_data_arguments() | self._disable_init_settings()
        checkpoint["hyper_parameters"] = arguments  # for `load_from_checkpoint`
        checkpoint["lit_vision"] = self.get_metadata()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint)
        self.load_metadata(checkpoint["lit_vision"])


def _to_plain(value: Any) -> Any:
    if callable(value):
        return get_import_path(value)
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else value
