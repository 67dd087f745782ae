"""Imports and instantiates custom code, given as a dotted name with keyword arguments or as an object."""

import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import Parameter, isclass
from pkgutil import iter_modules
from typing import Any

from lit_vision.support.errors import InputError, require
from lit_vision.support.settings import Arguments, get_signature

DOTTED_NAME = r"\w+(\.\w+)+"


def import_object(setting: str, path: Any) -> Any:
    """Return the class or function at the dotted `path`, or `path` itself if it is callable."""
    if callable(path):
        return path
    require(
        not re.match(r"__main__\.(object$|<)", str(path)),
        f"{setting} was a Python object with no import path; pass it again",
    )
    require(
        re.fullmatch(DOTTED_NAME, str(path)),
        f"{setting} must be a dotted name, such as my_file.MyClass, not {path!r}",
    )
    module_name, _, attribute = path.rpartition(".")
    try:
        # Resolve one attribute only: chained attributes would reach any module that a trusted one imports.
        return getattr(import_module(module_name), attribute)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"cannot import {setting} {path}: {error}; "
            "its file must be in the working directory or on PYTHONPATH"
        ) from error


def get_import_path(target: Any) -> str:
    """Return the shortest dotted name of `target`. A name in `__main__` means that it cannot be imported."""
    name = getattr(target, "__qualname__", "")
    module_name = getattr(target, "__module__", "__main__")
    for candidate in ("lit_vision", ".".join(module_name.split(".")[:2]), module_name):
        if getattr(sys.modules.get(candidate), name, None) is target:
            return f"{candidate}.{name}"
    return f"__main__.{getattr(target, '__name__', 'object')}"


def instantiate(setting: str, path: Any, arguments: Arguments, *positional: Any, **optional: Any) -> Any:
    """Call the object at `path` with `positional`, `arguments`, and those of `optional` that it declares.

    A `**kwargs` parameter receives only the first of `optional`.
    """
    factory = import_object(setting, path)
    keywords = dict(arguments or {})
    if conflicts := sorted(optional.keys() & keywords.keys()):
        raise InputError(f"{setting}_args may not set {conflicts[0]}, which is derived from other settings")
    parameters = get_signature(factory).parameters
    has_kwargs = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    for position, (name, value) in enumerate(optional.items()):
        if name in parameters or (has_kwargs and position == 0):
            keywords[name] = value
    _check_signature(setting, path, factory, positional, keywords)
    return factory(*positional, **keywords)


def resolve_callable(setting: str, path: Any, arguments: Arguments) -> Callable[[Any, Any], Any]:
    """Return a callable of two values: a function with `arguments` bound, or an instance built from them."""
    target = import_object(setting, path)
    if isclass(target):
        return instantiate(setting, path, arguments)
    _check_signature(setting, path, target, (None, None), arguments or {})
    return partial(target, **arguments) if arguments else target


def reject_unused_arguments(settings: dict[str, Any]) -> None:
    """Raise if `NAME_args` is set while `NAME` is None, since the arguments would be ignored."""
    for name, value in settings.items():
        require(value is not None or not settings.get(f"{name}_args"), f"{name}_args are set, but no {name}")


def find_subclasses[T](base: type[T]) -> list[type[T]]:
    """Return `base` and its subclasses in the same package, so that a new one needs no registration."""
    package = import_module(base.__module__.rpartition(".")[0])
    modules = [import_module(f"{package.__name__}.{info.name}") for info in iter_modules(package.__path__)]
    classes = dict.fromkeys(value for module in modules for value in vars(module).values() if isclass(value))
    return [cls for cls in classes if issubclass(cls, base)]


def _check_signature(
    setting: str, path: Any, function: Any, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    try:
        get_signature(function).bind(*positional, **keywords)
    except TypeError as error:
        raise InputError(f"{setting}_args do not match the signature of {path}: {error}") from error
