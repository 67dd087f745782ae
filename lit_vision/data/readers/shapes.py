"""`shapes`: a generated dataset of one small, bright object on a cluttered background."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from lit_vision.data.index import Origins, SampleList
from lit_vision.data.readers.arrow_cache import load_image_table
from lit_vision.data.readers.image_stores import encode_lossless
from lit_vision.support.files import hash_values

CLASSES = ["bars", "cross", "disc", "ring", "square", "triangle"]
COUNTS = {"train": 9000, "val": 600, "test": 1200}
SIZE = 32
SUPERSAMPLING = 3  # images are drawn this many times larger and then reduced, for smooth edges


class Scene(NamedTuple):
    pixels: np.ndarray  # (SIZE, SIZE, 3), uint8
    label: str
    box: tuple[float, float, float, float]  # the object's left, top, right and bottom


def read_shapes() -> SampleList:
    def generate_batches() -> Iterator[dict]:
        for split, count in COUNTS.items():
            yield {
                "image": [encode_lossless(generate_scene(split, index).pixels) for index in range(count)],
                "name": [f"{split} image {index}" for index in range(count)],
            }

    images = load_image_table(f"shapes-{hash_values(Path(__file__).read_bytes(), COUNTS)}", generate_batches)
    labels = [(_get_class_name(index),) for count in COUNTS.values() for index in range(count)]
    splits = [split for split, count in COUNTS.items() for _ in range(count)]
    return SampleList(images, labels, splits, Origins("the generator", "the generator"), CLASSES)


def _get_class_name(index: int) -> str:
    return CLASSES[index % len(CLASSES)]


def generate_scene(split: str, index: int) -> Scene:
    """Draw the image that `split` and `index` seed."""
    rng = np.random.default_rng([list(COUNTS).index(split), index])
    canvas_size = SIZE * SUPERSAMPLING

    def sample_color(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.integers(low, high, 3).tolist())

    image = Image.new("RGB", (canvas_size, canvas_size), sample_color(0, 80))
    draw = ImageDraw.Draw(image)
    for _ in range(6):
        draw.line(rng.uniform(0, canvas_size, 4).tolist(), sample_color(0, 130), int(rng.integers(2, 7)))
        x, y = rng.uniform(0, canvas_size, 2)
        draw.circle((x, y), rng.uniform(2, 6), sample_color(0, 150))

    label = _get_class_name(index)
    radius = rng.uniform(0.2, 0.27) * canvas_size
    x, y = rng.uniform(radius, canvas_size - radius, 2)
    _draw_shape(draw, label, (x, y), radius, rng.uniform(-0.2, 0.2), sample_color(150, 256))

    pixels = np.asarray(image.reduce(SUPERSAMPLING)) + rng.normal(0, 6, (SIZE, SIZE, 3))
    x /= SUPERSAMPLING
    y /= SUPERSAMPLING
    radius /= SUPERSAMPLING
    box = (x - radius, y - radius, x + radius, y + radius)
    return Scene(pixels.clip(0, 255).astype(np.uint8), label, box)


def _draw_shape(
    draw: ImageDraw.ImageDraw,
    label: str,
    center: tuple[float, float],
    radius: float,
    rotation: float,
    color: tuple[int, ...],
) -> None:
    def compute_vertices(*degrees: float) -> list[tuple[float, float]]:
        angles = [math.radians(angle) + rotation for angle in degrees]
        return [
            (center[0] + radius * math.sin(angle), center[1] - radius * math.cos(angle)) for angle in angles
        ]

    line_width = round(radius / 3)
    match label:
        case "bars":
            draw.line(compute_vertices(-35, -145), color, line_width)
            draw.line(compute_vertices(35, 145), color, line_width)
        case "cross":
            draw.line(compute_vertices(45, 225), color, line_width)
            draw.line(compute_vertices(135, 315), color, line_width)
        case "disc":
            draw.circle(center, radius, color)
        case "ring":
            draw.circle(center, radius, outline=color, width=line_width)
        case "square":
            draw.polygon(compute_vertices(45, 135, 225, 315), color)
        case "triangle":
            draw.polygon(compute_vertices(0, 120, 240), color)
