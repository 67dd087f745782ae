"""Pixel checks on a few small grayscale images, for layouts that names alone do not settle."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from lit_vision.data.decode import decode_image

MAX_MASK_SHADES = 8
MIN_MASK_COVERAGE = 0.85  # the fraction of a mask's pixels that its most frequent shades cover
MIN_CORRELATION = 0.7


def sample_evenly[Item](items: Sequence[Item], count: int) -> Sequence[Item]:
    return items[:: max(1, len(items) // count)][:count]


def has_few_shades(path: str) -> bool:
    try:
        counts = np.sort(_load_grayscale(path, 128).histogram())
    except Exception:  # the scan reports unreadable files
        return False
    return bool(counts[-MAX_MASK_SHADES:].sum() > MIN_MASK_COVERAGE * counts.sum())


def are_versions_of_same_images(first_paths: Sequence[str], second_paths: Sequence[str]) -> bool:
    """Return whether most of `first_paths` correlate best with their counterpart in `second_paths`."""
    try:
        pixels = [
            np.asarray(_load_grayscale(path, 16).resize((16, 16))).ravel()
            for path in [*first_paths, *second_paths]
        ]
    except Exception:  # the scan reports unreadable files
        return False
    count = len(first_paths)
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.corrcoef(pixels)[:count, count:]
    is_version = (correlations.argmax(axis=1) == np.arange(count)) & (
        correlations.diagonal() > MIN_CORRELATION
    )
    return bool(is_version.mean() > 0.7)


def _load_grayscale(path: str, min_size: int) -> Image.Image:
    with open(path, "rb") as file:
        return decode_image(file, min_size).convert("L")
