"""Compares a rectangular input with square ones of as many pixels, on generated strips with a small defect.

python -m benchmarks.rectangular
"""

import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
from lightning import Trainer, seed_everything
from PIL import Image, ImageDraw

from lit_vision import Augment, ImageData, NetClassifier
from lit_vision.data.preprocess import Resize
from lit_vision.support.image_size import Size, format_size

HEIGHT = 96
WIDTH = 288
MARGIN = 8
SCRATCH_LENGTH = 11
SPOT_RADIUS = 2  # a spot has about the area of a scratch
MARK_COUNT = 4
IMAGE_COUNTS = {"train": 1600, "val": 200, "test": 1000}
INPUTS: list[tuple[Size, Resize]] = [((32, 96), "crop"), (56, "stretch"), (56, "pad"), (56, "crop")]
SEED_COUNT = 3


def generate_strip(generator: np.random.Generator, is_defective: bool) -> Image.Image:
    """Return a noisy surface with harmless dark spots. On a defective one, one spot is a scratch instead."""
    background = generator.integers(110, 170, (4, 12), np.uint8)
    image = Image.fromarray(background).resize((WIDTH, HEIGHT))
    draw = ImageDraw.Draw(image)
    for mark_index in range(MARK_COUNT):
        x, y = generator.uniform(MARGIN, (WIDTH - MARGIN, HEIGHT - MARGIN))
        if is_defective and mark_index == 0:
            angle = generator.uniform(0, math.pi)
            x_offset = SCRATCH_LENGTH / 2 * math.cos(angle)
            y_offset = SCRATCH_LENGTH / 2 * math.sin(angle)
            draw.line((x - x_offset, y - y_offset, x + x_offset, y + y_offset), fill=50, width=2)
        else:
            draw.circle((x, y), SPOT_RADIUS, fill=50)
    pixels = np.asarray(image) + generator.normal(0, 10, (HEIGHT, WIDTH))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_dataset(directory: Path) -> None:
    generator = np.random.default_rng(0)
    for split, image_count in IMAGE_COUNTS.items():
        for index in range(image_count):
            is_defective = index % 2 == 1
            path = directory / split / ("defective" if is_defective else "intact") / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            generate_strip(generator, is_defective).save(path, compress_level=1)


def measure_accuracy(data: ImageData, seed: int) -> float:
    """Train a small CNN, and return the test accuracy of its final weights."""
    seed_everything(seed, verbose=False)
    model = NetClassifier.for_data(
        data, net="lit_vision.nets.cnn.CNN", net_args={"widths": [16, 32]}, lr=3e-3, muon_lr=0.02
    )
    trainer = Trainer(max_epochs=6, barebones=True, limit_val_batches=0)
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    return model.results["test"].metrics["acc"]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_dataset(Path(directory))
        for size, resize in INPUTS:
            augment = Augment(flip=True, vertical_flip=True)
            data = ImageData(directory, batch_size=32, image_size=size, resize=resize, augment=augment)
            accuracies = [measure_accuracy(data, seed) for seed in range(SEED_COUNT)]
            by_seed = ", ".join(f"{accuracy:.1%}" for accuracy in accuracies)
            print(f"{format_size(size)} px, {resize}: {statistics.mean(accuracies):.1%} ({by_seed})")


if __name__ == "__main__":
    main()
