"""Compares `fit` with timm's stack at equal network, optimizer, batch size, workers and augmentation."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.data_loading import generate_photo
from benchmarks.environment import HAS_CUDA
from benchmarks.results import Metrics
from benchmarks.runner import BenchmarkRunner, measure_process

WORKER_COUNT = max(1, min(16, os.process_cpu_count() or 1) - 1)
BATCH_SIZE = 256 if HAS_CUDA else 4  # on a CPU, these benchmarks are only smoke tests
JPEG_CLASS_COUNT = 10


def compare_cifar_throughput(runner: BenchmarkRunner, step_count: int) -> None:
    """Train the reference network, compiled, with a padded crop, a flip, TrivialAugment, MixUp and CutMix."""
    flags = runner.build_fit_flags(
        "vit_cifar_tutorial",
        "--model.dropout=0",
        f"--data.batch_size={BATCH_SIZE}",
        "--data.batches_per_chunk=16",
        "--data.augment.trivial=true",
    )
    candidate = runner.measure_fit_throughput("cifar, fit", flags, step_count)
    _compare_with_timm(runner, "cifar", runner.prepare_data(), candidate, step_count)


def compare_jpeg_throughput(runner: BenchmarkRunner, batches_per_epoch: int) -> None:
    """Train ViT-S/16 on 500 px JPEGs with the augmentation of vit_imagenet. The loader is the bottleneck.

    The first epoch is the warm-up, so no prefetched batch counts toward the three that are timed.
    """
    directory = runner.work_directory / "photos"
    _write_photos(directory, batches_per_epoch * BATCH_SIZE)
    flags = [
        "--config=vit_imagenet",
        f"--data.source={directory}",
        f"--data.batch_size={BATCH_SIZE}",
        f"--data.num_workers={WORKER_COUNT}",
        "--data.val_fraction=0",
        "--data.test_fraction=0",
        "--trainer.gradient_clip_val=0",
    ]
    step_count = 3 * batches_per_epoch
    candidate = runner.measure_fit_throughput("jpeg, fit", flags, step_count)
    _compare_with_timm(runner, "jpeg", directory, candidate, step_count)


def _compare_with_timm(
    runner: BenchmarkRunner, workload: str, source: Path, candidate: Metrics, step_count: int
) -> None:
    store = runner.store
    name = f"{workload}, timm"
    if name not in store:
        flags = [f"--steps={step_count}", f"--batch_size={BATCH_SIZE}", f"--workers={WORKER_COUNT}"]
        output, usage = measure_process("benchmarks.gpu.timm_baseline", workload, source, *flags)
        store.record_result(name, json.loads(output.splitlines()[-1]) | usage)
    store.record_ratio(f"speed, {workload}, fit / timm", candidate, store[name], "images_per_second")


def _write_photos(directory: Path, image_count: int) -> None:
    def write_photo(index: int) -> None:
        path = directory / f"class_{index % JPEG_CLASS_COUNT}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        generate_photo(np.random.default_rng(index)).save(path, quality=93)  # about 100 kB

    with ThreadPoolExecutor(WORKER_COUNT) as executor:
        list(executor.map(write_photo, range(image_count)))
