"""Synthetic datasets and readers of run outputs, shared by the test files."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageDraw

PROJECT_ROOT = Path(__file__).parents[1]
COLORS = ["red", "green", "blue"]
TINY_RUN_ARGS = [
    *("--model.patch_size", "2", "--model.width", "16", "--model.depth", "2", "--model.heads", "2"),
    *("--model.lr", "1e-2", "--data.batch_size", "12", "--trainer.max_epochs", "2"),
]


def generate_image(label, seed, size=(8, 8)):
    """Generate noise in which channel `label` is brighter than the others."""
    pixels = np.random.default_rng([label, *np.atleast_1d(seed)]).integers(0, 120, (size[1], size[0], 3))
    pixels[..., label % 3] += 120
    return Image.fromarray(pixels.astype(np.uint8))


def generate_multilabel_sample(index):
    """Return noise whose bright channels are the three low bits of `index`, and those channels' names."""
    is_bright = np.array([index >> channel & 1 for channel in range(3)])
    pixels = np.random.default_rng(index).integers(0, 120, (8, 8, 3)) + 120 * is_bright
    return Image.fromarray(pixels.astype(np.uint8)), np.array(COLORS)[is_bright == 1].tolist()


def generate_photo(label, seed, size=(160, 120)):
    """Generate a low-frequency image, which like a photo is robust to resizing and JPEG compression."""
    return generate_image(label, seed, (8, 6)).resize(size, Image.Resampling.BICUBIC)


def generate_washer_image(seed):
    """Generate an image of a washer. Seeds differ only in the noise and in the position of a scratch."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (200, 200), 40)
    scratch_x = 50 + 10 * (seed % 10)
    scratch_y = 45 + 12 * (seed // 10 % 10)
    draw = ImageDraw.Draw(image)
    draw.ellipse((10, 10, 190, 190), 170)
    draw.line((scratch_x, scratch_y, scratch_x + 12, scratch_y + 5), 90, 2)
    return Image.fromarray((np.asarray(image) + rng.normal(0, 2, (200, 200))).astype(np.uint8))


def write_photos(directory, count=20, seed=0):
    for label, name in enumerate(COLORS):
        for index in range(count):
            photo = generate_photo(label, [seed, index])
            write_image(Path(directory, name, f"{seed}-{index}.jpg"), photo, quality=95)


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_parquet(path, count, seed=0, names=COLORS, image="img", label="label", extra=None):
    """Write `count` rows that cycle through the classes. `extra` adds or replaces columns."""
    labels = [row % len(names) for row in range(count)]
    images = [
        {"bytes": encode_image(generate_image(class_index, [seed, row])), "path": None}
        for row, class_index in enumerate(labels)
    ]
    table = pa.table({image: images, label: labels, **(extra or {})})
    features = {label: {"names": names, "_type": "ClassLabel"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path
    )


def write_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_classes(directory, count=4, seed=0, names=COLORS, size=(12, 10), suffix="png"):
    """Write one subdirectory per class, each with `count` distinct images."""
    for label, name in enumerate(names):
        for index in range(count):
            write_image(directory / name / f"{index}.{suffix}", generate_image(label, [seed, index], size))


def read_checkpoint(run_directory, name="last"):
    return torch.load(Path(run_directory, "checkpoints", f"{name}.ckpt"), weights_only=True)


def have_same_weights(first_run, second_run):
    first_weights = read_checkpoint(first_run)["state_dict"]
    second_weights = read_checkpoint(second_run)["state_dict"]
    return first_weights.keys() == second_weights.keys() and all(
        torch.equal(first_weights[name], second_weights[name]) for name in first_weights
    )


def read_summary(run_directory):
    return json.loads(Path(run_directory, "summary.json").read_bytes())


def read_metrics(run_directory):
    with Path(run_directory, "metrics.csv").open(newline="") as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def read_docs_example(page, containing, language="python"):
    """Return the only code block of `docs/<page>` that includes the text `containing`."""
    blocks = re.findall(
        rf"```{language}\n(.*?)```", (PROJECT_ROOT / "docs" / page).read_text(encoding="utf-8"), re.S
    )
    (code,) = [block for block in blocks if containing in block]
    return code
