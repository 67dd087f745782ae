"""Compares the wall time of `predict` with that of timm's loader and the same model, as entire processes."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.runner import BenchmarkRunner, measure_process

# The weights do not affect the speed, so a few steps from scratch are enough.
VIT_TINY_FLAGS = [
    "--config=vit_flowers",
    "--config=debug",
    "--model.name=vit_tiny_patch16_224",
    "--model.pretrained=false",
    "--model.train_blocks=null",
    "--model.layer_decay=1",
    "--data.source=shapes",
    "--data.image_size=224",
]


def benchmark_prediction(runner: BenchmarkRunner, image_count: int = 400) -> None:
    image_directory = runner.work_directory / "photos"
    model_directory = runner.work_directory / "exported"
    output_path = runner.work_directory / "predictions.csv"
    file_size = _generate_jpegs(image_directory, image_count)
    run_directory, _ = runner.run_fit("prediction model", VIT_TINY_FLAGS)
    measure_process(
        "lit_vision", "export", "--ckpt_path", run_directory, "--format", "timm", "--output", model_directory
    )

    baseline = runner.measure_baseline(
        "timm's loader", "timm_predict", "--model", model_directory, "--photos", image_directory
    )
    _, usage = measure_process(
        "lit_vision",
        "predict",
        f"--ckpt_path={run_directory}",
        f"--input={image_directory}",
        f"--output={output_path}",
    )
    candidate = runner.store.record_result("predict", usage | {"file_mb": file_size / 1e6})
    runner.store.record_ratio("time to predict, timm / lit_vision", baseline, candidate, "seconds")


def _generate_jpegs(directory: Path, image_count: int) -> int:
    """Write hard links to a 12-megapixel JPEG with the detail of a phone's, and return its size in bytes."""
    rng = np.random.default_rng(0)
    background = Image.fromarray(rng.integers(20, 236, (60, 80, 3), np.uint8)).resize((4000, 3000))
    noise = rng.normal(0, 4, (3000, 4000, 1))
    image = Image.fromarray((np.asarray(background) + noise).clip(0, 255).astype(np.uint8))
    directory.mkdir()
    first_path = directory / "0.jpg"
    image.save(first_path, quality=92)
    for index in range(1, image_count):
        (directory / f"{index}.jpg").hardlink_to(first_path)
    return first_path.stat().st_size
