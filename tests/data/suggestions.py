"""Runs the flags that a layout error suggests."""

import json
import re
import shlex

import pytest

from lit_vision import ImageData
from lit_vision.support.errors import InputError


def parse_suggestions(message):
    """Return the arguments of `ImageData` in each line of `message` that ends with flags."""
    suggestions = []
    for flags in re.findall(r"^  To .*, add (--data\..*)$", message, re.MULTILINE):
        words = shlex.split(flags)
        suggestions.append(
            {
                flag.removeprefix("--data."): json.loads(value)
                if re.match(r"\[|true$|null$", value)
                else value
                for flag, value in zip(words[::2], words[1::2], strict=True)
            }
        )
    return suggestions


def apply_suggestions(source, match, **settings):
    """Require an error that matches `match`, and return the index that each of its suggestions gives."""
    with pytest.raises(InputError, match=match) as error_info:
        ImageData(source, **settings)
    return [
        ImageData(**{"source": source} | settings | suggestion).index
        for suggestion in parse_suggestions(str(error_info.value))
    ]
