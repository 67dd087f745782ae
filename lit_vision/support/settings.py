"""Annotations that declare what a setting affects, and introspection of constructor parameters."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

T = TypeVar("T")

# A setting without one of these annotations is fixed for a run. On a model, it defines the architecture.
Training = Annotated[T, "training_only"]  # fixed for a run, but the weights load under any value
InitOnly = Annotated[T, "init_only"]  # selects the initial weights; disabled when a checkpoint provides them
Relocatable = Annotated[T, "relocatable"]  # a file that training reads; its path may change, its content not
AffectsNumerics = Annotated[T, "affects_numerics"]  # may change on resume, with different rounding
RuntimeOnly = Annotated[T, "runtime_only"]  # does not affect the results

if TYPE_CHECKING:
    ImportPath = Any
else:  # a dotted name in a config; the Python API also accepts the object itself
    ImportPath = Annotated[str | None, "import_path"]

# Keyword arguments for an ImportPath. The value types are listed so that the parser converts numbers.
Arguments = dict[str, bool | int | float | list[int] | list[float] | str | list[str] | None] | None


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if an annotation uses a name that only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def get_init_parameters(cls: type) -> dict[str, Parameter]:
    """Return the constructor parameters of `cls`, and of the base classes that receive its `**kwargs`."""
    parameters: dict[str, Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        _, *declared = get_signature(vars(base)["__init__"]).parameters.values()
        variadic_kinds = (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        named = {parameter.name: parameter for parameter in declared if parameter.kind not in variadic_kinds}
        parameters = named | parameters
        if not declared or declared[-1].kind is not Parameter.VAR_KEYWORD:
            break
    return parameters


def get_defaults(cls: type) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in get_init_parameters(cls).items()
        if parameter.default is not Parameter.empty
    }


def get_annotated_parameters(cls: type, *tags: str) -> list[str]:
    """Return the names of the constructor parameters that have any of `tags`, such as "training_only"."""
    return [
        name
        for name, parameter in get_init_parameters(cls).items()
        if not set(tags).isdisjoint(getattr(parameter.annotation, "__metadata__", ()))
    ]


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings keyed by their flag names, such as "model.lr"."""
    flat_settings: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat_settings |= flatten_settings(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            flat_settings[prefix + name] = value
    return flat_settings
