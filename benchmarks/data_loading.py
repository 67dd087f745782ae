"""Compares one loader worker with timm's, from 500 px JPEGs to random crops of 224 px."""

import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timm.data import create_dataset, create_transform
from timm.data.loader import fast_collate
from torch.utils.data import DataLoader

from benchmarks.runner import BenchmarkRunner
from lit_vision import Augment, ImageData

IMAGE_COUNT = 256
BATCH_SIZE = 64
CROP_SIZE = 224
REPEAT_COUNT = 5


def benchmark_data_loading(runner: BenchmarkRunner, photo_directory: Path | None) -> None:
    """Time the two loaders alternately. Both yield uint8 bicubic crops, with no other augmentation."""
    directory = runner.work_directory / "loader"
    _write_dataset(directory, photo_directory)
    data = ImageData(
        directory,
        batch_size=BATCH_SIZE,
        num_workers=0,
        image_size=CROP_SIZE,
        augment=Augment(crop_scale=0.08),
        val_fraction=0,
        test_fraction=0,
    )
    timm_loader = _build_timm_loader(directory)

    candidate_throughputs = []
    baseline_throughputs = []
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader worker
    for _ in range(REPEAT_COUNT):
        candidate_throughputs.append(_measure_throughput(data.train_dataloader()))
        baseline_throughputs.append(_measure_throughput(timm_loader))
    torch.set_num_threads(thread_count)

    store = runner.store
    key = "images_per_cpu_second"
    candidate = store.record_result("loader", {key: statistics.median(candidate_throughputs)})
    baseline = store.record_result("timm's training loader", {key: statistics.median(baseline_throughputs)})
    store.record_ratio("speed, loader / timm", candidate, baseline, key)


def _build_timm_loader(directory: Path) -> DataLoader:
    transform = create_transform(
        CROP_SIZE, is_training=True, interpolation="bicubic", hflip=0, color_jitter=None, use_prefetcher=True
    )
    dataset = create_dataset("", directory, transform=transform)
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=fast_collate)


def _measure_throughput(loader: DataLoader) -> float:
    """Return the images per CPU second over one epoch."""
    start_time = time.process_time()
    image_count = sum(len(images) for images, _ in loader)
    return image_count / (time.process_time() - start_time)


def _write_dataset(directory: Path, photo_directory: Path | None) -> None:
    """Write two classes of the 500 px JPEGs in `photo_directory` or, if it has none, of generated ones."""
    class_directories = [directory / "a", directory / "b"]
    for class_directory in class_directories:
        class_directory.mkdir(parents=True)
    output_paths = [class_directories[index % 2] / f"{index}.jpg" for index in range(IMAGE_COUNT)]
    photo_paths = sorted(photo_directory.rglob("*.jpg")) if photo_directory else []
    photo_paths = [path for path in photo_paths if _read_longest_edge(path) == 500]
    if photo_paths:
        for photo_path, output_path in zip(photo_paths, output_paths, strict=False):
            shutil.copy(photo_path, output_path)
        return
    rng = np.random.default_rng(0)
    for output_path in output_paths:
        generate_photo(rng).save(output_path, quality=93)  # about 100 kB


def _read_longest_edge(path: Path) -> int:
    with Image.open(path) as image:
        return max(image.size)


def generate_photo(rng: np.random.Generator) -> Image.Image:
    background = Image.fromarray(rng.integers(20, 236, (15, 20, 3), np.uint8)).resize((500, 375))
    noise = rng.normal(0, 12, (375, 500, 1))
    return Image.fromarray((np.asarray(background) + noise).clip(0, 255).astype(np.uint8))
