"""Training batches of a cached dataset, assembled on the training device."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lit_vision.data.dataset import MemmapBatchDataset
from lit_vision.data.device_transfer import to_device
from lit_vision.data.preprocess import Preprocess
from lit_vision.data.sampler import BatchIndices, Chunk
from lit_vision.data.seeding import seed_generators

MAX_DEVICE_BYTES = 2**28  # of pixels that stay on the device; CIFAR-10 has 176 MiB
MAX_CHUNK_BYTES = 2**26  # of pixels that are augmented in one call, which makes several temporary copies


class DeviceBatchDataset(Dataset):
    """Copies the pixels to `device` once if they fit MAX_DEVICE_BYTES, and otherwise for each chunk.

    Args:
        augment: Applied to each entire chunk, under the chunk's seed. A batch thus depends only on its
            position in the run, and the operators are dispatched once for all batches of the chunk.
    """

    def __init__(
        self, dataset: MemmapBatchDataset, device: torch.device, augment: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.dataset = dataset
        self.device = device
        self.augment = augment
        self.chunk: Chunk | None = None
        self.chunk_batches: list[tuple[Tensor, Tensor]] = []

    @cached_property
    def pixels(self) -> Tensor:
        """All images. On a CPU this is the memory-mapped file, not a copy."""
        pixels = torch.from_numpy(self.dataset.array)
        return pixels.to(self.device) if pixels.nbytes <= MAX_DEVICE_BYTES else pixels

    def __getitem__(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        assert batch.chunk, "DeviceBatchDataset requires a TrainSampler"
        if batch.chunk is not self.chunk:
            self.chunk_batches = []  # frees the previous chunk first
            self.chunk_batches = self._load_chunk(batch.chunk)
            self.chunk = batch.chunk
        return self.chunk_batches[batch.chunk_row]

    def _load_chunk(self, chunk: Chunk) -> list[tuple[Tensor, Tensor]]:
        indices = chunk.indices.flatten().astype(np.int64)
        labels = to_device(self.dataset.get_labels(indices), self.device)
        images = self.pixels.index_select(0, to_device(torch.from_numpy(indices), self.pixels.device))
        images = to_device(images, self.device)
        if self.augment:
            seed_generators(chunk.seed, self.device)  # `BatchSeeding` reseeds before the step
            images = self.augment(images)
        batch_size = chunk.indices.shape[1]
        return list(zip(images.split(batch_size), labels.split(batch_size), strict=True))


def limit_batches_per_chunk(batch_count: int, batch_size: int, preprocess: Preprocess) -> int:
    """Return `batch_count`, or as many batches as fit MAX_CHUNK_BYTES, and at least 1."""
    batch_bytes = batch_size * 3 * preprocess.pixel_count
    return max(1, min(batch_count, MAX_CHUNK_BYTES // batch_bytes))
