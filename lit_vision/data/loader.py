"""Builds a DataLoader with the kind of parallelism that is safe and fast on the platform."""

import math
import multiprocessing
import sys
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader, Sampler

from lit_vision.data.dataset import BatchDataset, MemmapBatchDataset
from lit_vision.data.sampler import TrainSampler


def build_loader(
    dataset: BatchDataset,
    sampler: Sampler,
    num_workers: int,
    worker_init_fn: Callable[[int], None] | None,
    pin_memory: bool,
) -> DataLoader:
    """Return a loader that decodes with `num_workers` processes or threads. In training they persist."""
    is_training = isinstance(sampler, TrainSampler)
    # With Python's default start method, forkserver, each worker would import torch and rerun the script.
    can_fork = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
    process_count = num_workers
    thread_count = 1
    if isinstance(dataset, MemmapBatchDataset):
        process_count = 0
    elif torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo":
        # gloo's threads call into Python at any time, and a fork would inherit the locks that they hold.
        process_count = 0
        thread_count = max(1, num_workers)
    elif num_workers and not can_fork:
        # A spawned worker imports torch again, which takes 450 MB, so threads do most of the work.
        process_count = min(num_workers, 2) if is_training else 0
        thread_count = math.ceil(num_workers / max(1, process_count))
    return DataLoader(
        dataset.with_threads(thread_count),
        batch_size=None,  # the sampler yields entire batches
        sampler=sampler,
        num_workers=process_count,
        pin_memory=pin_memory,
        persistent_workers=is_training and process_count > 0,
        worker_init_fn=worker_init_fn,
        multiprocessing_context="fork" if process_count and can_fork else None,
    )
