"""Exceptions that the CLI reports without a traceback, and functions that build their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from signal import Signals


class RunError(RuntimeError):
    """A failure that the message explains. `status` is the exit status of the process."""

    status = 1


class InputError(RunError, ValueError):
    """Invalid user input. The message gives the cause and the fix."""

    status = 2


class ResumableError(RunError):
    """An external failure interrupted the run, which can resume once the cause is fixed."""


class SignalExit(BaseException):
    """A signal stopped the run. Like `KeyboardInterrupt`, it is not caught by `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {Signals(signal_number).name}")
        self.status = 128 + signal_number


class DivergenceError(RunError):
    """A value became NaN or infinite. `subject` names it with its verb, such as "the loss is"."""

    def __init__(self, subject: str, step: int) -> None:
        super().__init__(
            f"training diverged: {subject} not finite at step {step}; any checkpoints predate this step.\n"
            "Restart with a lower --model.lr, a longer --model.warmup, or --trainer.gradient_clip_val 1"
        )


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` if `condition` is false."""
    if not condition:
        raise InputError(message)


def require_range(minimum: float, maximum: float = float("inf"), **settings: float | None) -> None:
    """Raise `InputError` if a value in `settings` is neither `None` nor within [minimum, maximum]."""
    bounds = f"at least {minimum}" if maximum == float("inf") else f"between {minimum} and {maximum}"
    for name, value in settings.items():
        require(value is None or minimum <= value <= maximum, f"{name} must be {bounds}, not {value}")


def require_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    """Raise `InputError`, suggesting the nearest multiples, unless `divisor` divides `value`."""
    lower_multiple = value - value % divisor
    suggestion = f"{lower_multiple} or {lower_multiple + divisor}" if lower_multiple else str(divisor)
    require(
        lower_multiple == value,
        f"{name} {value} is not a multiple of {divisor_name} {divisor}; use {suggestion}",
    )


def build_download_error(resource_name: str, error: Exception, copy_hint: str) -> InputError:
    """Build the error for a failed download. `copy_hint` describes what to copy where, for offline use."""
    reason = str(error).strip().partition("\n")[0]
    return InputError(
        f"could not download {resource_name}: {reason}\nCheck the connection, or copy {copy_hint}"
    )


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a "did you mean" suffix for an error message, or "" if no valid name is similar to `name`."""
    matches = get_close_matches(name, list(valid_names), n=3)
    return f"; did you mean {' or '.join(matches)}?" if matches else ""


def format_list(items: Iterable[object], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first `max_items` items, followed by the count of omitted ones."""
    strings = [str(item) for item in items]
    suffix = [f"and {len(strings) - max_items:,} more"] if len(strings) > max_items else []
    return separator.join(strings[:max_items] + suffix)


def pluralize(count: int, noun: str) -> str:
    """Return `count` and `noun`, such as "1 image" or "1,000 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
