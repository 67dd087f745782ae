"""The classes that a checkpoint may name without `--trust`."""

import re
import shlex
from collections.abc import Collection, Iterable
from contextlib import suppress
from inspect import isclass

import torch
from lightning import LightningModule
from torch import nn

from lit_vision.support.errors import InputError, format_list, require
from lit_vision.support.plugins import DOTTED_NAME, import_object

# Constructing these has no side effect.
IMPORT_ALLOWLIST = {
    "torch.nn.LayerNorm",
    "torch.nn.RMSNorm",
    "lightning.pytorch.callbacks.EarlyStopping",
    "lightning.pytorch.callbacks.LearningRateMonitor",
    "lightning.pytorch.callbacks.StochasticWeightAveraging",
    "lightning.pytorch.callbacks.Timer",
    "lightning.pytorch.cli.ReduceLROnPlateau",
    "lightning.pytorch.loggers.CSVLogger",
    "lightning.pytorch.loggers.TensorBoardLogger",
    "lightning.pytorch.strategies.DDPStrategy",
}
# Every public class that is defined in these modules is allowed too.
ALLOWLISTED_MODULES = {
    "torch.optim",
    "torch.optim.lr_scheduler",
    "torchvision.transforms",
    "torchvision.transforms.v2",
}


def is_allowlisted(path: str, as_model: bool = False) -> bool:
    """Return whether the class at `path` may be imported without `--trust`.

    Of this package's classes, LightningModules are allowed if `as_model` is true, and other `nn.Module`s if
    it is false.
    """
    module_name, _, class_name = path.rpartition(".")
    with suppress(InputError):
        if path.startswith("lit_vision."):
            target = import_object("", path)
            is_builtin = isclass(target) and target.__module__.startswith("lit_vision.")
            is_module = is_builtin and issubclass(target, nn.Module)
            return is_module and issubclass(target, LightningModule) == as_model
        if module_name in ALLOWLISTED_MODULES and not class_name.startswith("_"):
            target = import_object("", path)
            return isclass(target) and target.__module__.startswith(module_name)
    if module_name == "torch":  # an argument of a transform, such as torch.float32
        return isinstance(vars(torch).get(class_name), torch.dtype)
    return path in IMPORT_ALLOWLIST


def get_module_name(path: str) -> str:
    """Return the module of a dotted name. Any other string could embed one, and is returned quoted."""
    return path.rpartition(".")[0] if re.fullmatch(DOTTED_NAME, path) else repr(path)


def find_untrusted(modules: Iterable[str], trusted: Collection[str]) -> list[str]:
    """Return the `modules` that are neither in `trusted` nor inside a package in `trusted`."""
    prefixes = tuple(f"{name}." for name in trusted)
    return sorted({module for module in modules if not f"{module}.".startswith(prefixes)})


def require_trusted(modules: Iterable[str], trusted: Collection[str]) -> None:
    untrusted = find_untrusted(modules, trusted)
    flags = shlex.join(argument for module in untrusted for argument in ("--trust", module))
    require(
        not untrusted,
        f"the checkpoint would import code from {format_list(untrusted)}; "
        f"if you trust it, add {flags} (in Python, trust={untrusted})",
    )
