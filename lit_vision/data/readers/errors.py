"""An input error that carries the settings which may resolve it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lit_vision.support.console import shell_join
from lit_vision.support.errors import InputError

DISABLED = "none"  # the value of data.label_separator or data.split_column that turns its detection off


@dataclass(frozen=True)
class Fix:
    """Settings that may resolve a `LayoutError`.

    Args:
        description: What the settings do, as a verb phrase that follows "To".
        settings: Arguments of `ImageData`. An `exclude` list extends the current one.
        is_fallback: Whether the fix avoids the offending input, instead of reading it.
    """

    description: str
    settings: Mapping[str, Any]
    is_fallback: bool = False


class LayoutError(InputError):
    """The layout is ambiguous or inconsistent. `read_sample_list` tries each fix before it suggests it."""

    def __init__(self, message: str, *fixes: Fix) -> None:
        super().__init__(message)
        self.fixes = fixes


MULTILABEL_FIX = Fix("allow any number of labels per image", {"multi_label": True})
COMBINATION_FIX = Fix("make each combination a class", {"label_separator": DISABLED}, is_fallback=True)


def format_flags(settings: Mapping[str, Any]) -> str:
    """Format arguments of `ImageData` as command-line flags, quoted for the shell."""
    words = []
    for name, value in settings.items():
        words += [
            f"--data.{name}",
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        ]
    return shell_join(*words)
