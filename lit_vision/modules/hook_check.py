"""Detects an overridden hook that would drop a classifier's metrics, metadata or a part of its step."""

from collections.abc import Iterable
from inspect import unwrap

from lit_vision.support.errors import require

CHECKPOINT_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")
EVALUATION_HOOKS = ("validation_step", "test_step", "on_validation_epoch_end", "on_test_epoch_end")
# Lightning's loop relies on what these do, so an override must call super() or replace the behavior.
LOOP_HOOKS = (
    *("training_step", "backward", "configure_optimizers", "optimizer_step", "optimizer_zero_grad"),
    *("lr_scheduler_step", "on_validation_model_eval", "on_validation_model_train", "on_test_model_eval"),
)


def reject_empty_overrides(cls: type, hook_names: Iterable[str]) -> None:
    """Raise if one of these hooks is a stub, such as the `pass` of a template."""
    for name in hook_names:
        code = unwrap(getattr(cls, name)).__code__
        is_stub = not code.co_names and not code.co_freevars
        require(
            not is_stub, f"{cls.__name__}.{name} does nothing, but training relies on it; remove the override"
        )


def require_super_calls(cls: type, base: type, hook_names: Iterable[str]) -> None:
    """Raise unless each override of these hooks between `cls` and `base` calls the hook that it replaces."""
    for subclass in cls.__mro__[: cls.__mro__.index(base)]:
        for name in vars(subclass).keys() & set(hook_names):
            override = unwrap(vars(subclass)[name])
            require(
                name in override.__code__.co_names,
                f"{subclass.__name__}.{name} must call super().{name}(...)",
            )
