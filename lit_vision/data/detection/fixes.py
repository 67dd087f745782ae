"""Tries the fixes of a `LayoutError`, so that a message suggests only flags that work."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from lit_vision.data.index import ReaderOptions, SampleList
from lit_vision.data.readers.errors import Fix, LayoutError, format_flags
from lit_vision.support.errors import InputError, format_list

MAX_FIXES = 6  # of each kind, since trying one reads the labels again
MAX_FOLLOW_UPS = 3  # how many further errors one suggestion may resolve

ReadSamples = Callable[[str, ReaderOptions], SampleList]


def describe_fixes(error: LayoutError, source: str, options: ReaderOptions, read_samples: ReadSamples) -> str:
    """Return the error's message, followed by a line for each fix, with the classes that it gives."""

    def try_fix(fix: Fix, depth: int = 0) -> Iterator[str]:
        settings = dict(fix.settings)
        if "exclude" in settings:
            settings["exclude"] = [*options.exclude, *settings["exclude"]]
        try:
            samples = read_samples(settings.get("source", source), _apply_settings(options, settings))
        except InputError as next_error:
            next_fixes = next_error.fixes if isinstance(next_error, LayoutError) else ()
            lines: list[str] = []
            for next_fix in next_fixes[:MAX_FIXES] if depth < MAX_FOLLOW_UPS and not fix.is_fallback else ():
                if not next_fix.is_fallback and (combined_fix := _combine_fixes(fix, next_fix)):
                    lines += try_fix(combined_fix, depth + 1)
            if not lines and not depth and not fix.is_fallback:
                lines = [f"Cannot {fix.description}: {next_error}"]
            yield from lines
            return
        classes = sorted({name for names in set(samples.labels) for name in names})
        is_plausible = len(classes) > 1 and 2 * len(classes) <= len(samples.labels)
        if is_plausible or not fix.is_fallback:
            yield f"To {fix.description} (classes: {format_list(classes, 4)}), add {format_flags(settings)}"

    lines = [str(error)]
    for is_fallback in (False, True):
        fixes = [fix for fix in error.fixes if fix.is_fallback == is_fallback][:MAX_FIXES]
        lines += islice((line for fix in fixes for line in try_fix(fix)), MAX_FIXES)
    return "\n  ".join(lines)


def _combine_fixes(first: Fix, second: Fix) -> Fix | None:
    """Return a fix with the settings of both, or None if the second would undo the first."""
    if (first.settings.keys() & second.settings.keys()) - {"exclude"}:
        return None
    settings = {**first.settings, **second.settings}
    if "exclude" in settings:
        settings["exclude"] = [*first.settings.get("exclude", []), *second.settings.get("exclude", [])]
    return Fix(f"{first.description} and {second.description}", settings)


def _apply_settings(options: ReaderOptions, settings: Mapping[str, Any]) -> ReaderOptions:
    changes = {name: value for name, value in settings.items() if name not in ("source", "layout")}
    changes["exclude"] = tuple(changes.get("exclude", options.exclude))
    return replace(options, plain=options.plain or settings.get("layout") == "plain", **changes)
