"""A PyTorch Lightning research template for image classification."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `lit-vision --help` does not wait for torch.
_EXPORT_MODULES = {
    "Augment": "data.augment",
    "Classifier": "modules.classifier",
    "ImageData": "data.datamodule",
    "Mix": "data.augment",
    "NetClassifier": "modules.net",
    "Preprocess": "data.preprocess",
    "TimmClassifier": "modules.timm",
    "Training": "support.settings",
    "ViTClassifier": "modules.vit",
    "VisionCLI": "commands.cli",
    "load": "inference.ensemble",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
