"""The size of an image or of a patch grid: an integer for a square, and otherwise (height, width)."""

import math
from collections.abc import Sequence

from lit_vision.support.errors import require, require_multiple

Shape = tuple[int, int]  # height and width, or rows and columns
Size = int | Shape


def to_shape(size: int | Sequence[int]) -> Shape:
    if not isinstance(size, Sequence):
        return size, size
    require(
        len(size) == 2 and all(isinstance(length, int) for length in size),
        f"image_size must be an integer, or a height and a width such as '[128, 384]', not {size}",
    )
    return size[0], size[1]


def normalize_size(size: int | Sequence[int]) -> Size:
    """Return an integer for a square, and otherwise a tuple, so that equal sizes compare equal."""
    height, width = to_shape(size)
    return height if height == width else (height, width)


def format_size(size: int | Sequence[int]) -> str:
    """Return "224" for a square, and otherwise the height and the width, as in "128 x 384"."""
    height, width = to_shape(size)
    return str(height) if height == width else f"{height} x {width}"


def require_whole_patches(image_size: Size, patch_size: Size) -> None:
    for length, patch_length in zip(to_shape(image_size), to_shape(patch_size), strict=True):
        require_multiple("image_size", length, "patch_size", patch_length)


def infer_grid_shape(token_count: int, image_shape: Shape) -> Shape:
    """Return the largest grid of at most `token_count` patches that has the image's aspect ratio."""
    short_edge, long_edge = sorted(image_shape)
    short_count = math.isqrt(token_count * short_edge // long_edge)
    long_count = short_count * long_edge // short_edge
    height, width = image_shape
    return (short_count, long_count) if height <= width else (long_count, short_count)
