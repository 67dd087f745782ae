"""Samplers that assign samples to batches and ranks.

They keep no random state. An epoch is a function of the seed, the epoch number and any recorded losses, so a
run can resume at any batch, and has the same batches on any number of devices.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, SequentialSampler

PADDING = -1  # the index and the label of the blank image for a rank that has no samples


class Chunk(NamedTuple):
    """One rank's shards of consecutive training batches, which can be augmented in one call."""

    indices: np.ndarray  # (batches, shard size)
    seed: int


class BatchIndices(NamedTuple):
    """One rank's shard of a batch."""

    indices: np.ndarray
    seeds: np.ndarray | None = None  # in training, one for each sample's random crop and transforms
    chunk: Chunk | None = None  # in training, the chunk that contains the batch
    chunk_row: int = 0  # the batch's row in `chunk.indices`


class SubsetSelector(ABC):
    """Selects the training samples of each epoch. `ImageData` looks for one among the Trainer's callbacks."""

    fraction: float  # of the training set that makes one epoch

    @abstractmethod
    def select(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Return up to `count` positions in the training split."""


class ShardedSampler(DistributedSampler, SequentialSampler):
    """A sampler that Lightning does not replace, as it does others under DDP and overfit_batches."""


class TrainSampler(ShardedSampler):
    """Shuffled batches of equal size. The last optimizer step is filled from the start of the epoch.

    Args:
        get_start: Returns the epoch to draw, and the index of its first remaining batch.
        balance_labels: A label for each of `indices`, to draw all classes equally often.
        batches_per_chunk: Chunks start at multiples of it, wherever in the epoch a resumed run starts.
    """

    def __init__(
        self,
        indices: np.ndarray,
        batch_size: int,
        accumulation_steps: int,
        seed: int,
        get_start: Callable[[], tuple[int, int]],
        rank: int = 0,
        world_size: int = 1,
        balance_labels: np.ndarray | None = None,
        selector: SubsetSelector | None = None,
        batches_per_chunk: int = 1,
    ) -> None:
        self.indices = indices
        self.batch_size = batch_size
        self.seed = seed
        self.get_start = get_start
        self.shard = slice(rank, None, world_size)
        self.balance_labels = balance_labels
        self.selector = selector
        self.batches_per_chunk = batches_per_chunk
        sample_count = len(indices) * (selector.fraction if selector else 1)
        self.batch_count = accumulation_steps * math.ceil(sample_count / (batch_size * accumulation_steps))

    def __len__(self) -> int:
        return self.batch_count  # of the entire epoch, also after a resume in the middle of it

    def __iter__(self) -> Iterator[Any]:
        epoch, first_batch = self.get_start()
        positions, seeds = self.plan_epoch(epoch)
        indices = self.indices[positions[:, self.shard]]
        return islice(self._generate_batches(indices, seeds[:, self.shard]), first_batch, None)

    def _generate_batches(self, indices: np.ndarray, seeds: np.ndarray) -> Iterator[BatchIndices]:
        for start in range(0, self.batch_count, self.batches_per_chunk):
            chunk = Chunk(indices[start : start + self.batches_per_chunk], int(seeds[start, 0]))
            for row, batch_indices in enumerate(chunk.indices):
                yield BatchIndices(batch_indices, seeds[start + row], chunk, row)

    def plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions in `indices` and the seeds for all ranks, each (batch_count, batch_size)."""
        generator = np.random.default_rng([self.seed, epoch])
        shape = (self.batch_count, self.batch_size)
        positions = np.arange(len(self.indices))
        if self.selector:
            positions = self.selector.select(math.prod(shape), generator)
        if self.balance_labels is not None:
            positions = positions[_sample_balanced(self.balance_labels[positions], generator)]
        return np.resize(generator.permutation(positions), shape), generator.integers(2**63, size=shape)


def _sample_balanced(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return `len(labels)` positions, taken round-robin from the classes. Small classes repeat."""
    class_ends = np.unique(labels, return_counts=True)[1].cumsum()
    positions_by_class = np.split(np.argsort(labels, kind="stable"), class_ends[:-1])
    count_per_class = math.ceil(len(labels) / len(positions_by_class))
    rows = [np.resize(generator.permutation(positions), count_per_class) for positions in positions_by_class]
    return generator.permutation(rows).T.flatten()[: len(labels)]


class EvalSampler(ShardedSampler):
    """Every sample once, in order, with equal batch counts on all ranks. An empty rank gets PADDING."""

    def __init__(self, indices: np.ndarray, batch_size: int, rank: int = 0, world_size: int = 1) -> None:
        shard = _split_into_shards(indices, world_size)[rank]
        starts = list(range(0, len(shard), max(1, batch_size // world_size)))
        if len(indices) % world_size and len(starts) > 1 and starts[-1] == len(shard) - 1:
            starts.pop()  # a last batch of one sample would be empty on some ranks
        batches = np.split(shard, starts[1:]) if starts else []
        self.batches = [
            BatchIndices(batch if batch[0] == PADDING else batch[batch != PADDING]) for batch in batches
        ]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def get_evaluated_indices(indices: np.ndarray, count: int, world_size: int) -> np.ndarray:
    """Return the `count` of `indices` that an evaluation with a batch limit covered, in its order."""
    shards = _split_into_shards(indices, world_size)
    column_count = np.searchsorted((shards != PADDING).sum(axis=0).cumsum(), count) + 1
    evaluated = shards[:, :column_count]
    return evaluated[evaluated != PADDING]


def _split_into_shards(indices: np.ndarray, world_size: int) -> np.ndarray:
    """Return one row for each rank. The later rows may end with PADDING."""
    shards = np.array_split(indices, world_size)
    length = len(shards[0])
    return np.stack([np.pad(shard, (0, length - len(shard)), constant_values=PADDING) for shard in shards])


def count_predecessors(values: np.ndarray) -> np.ndarray:
    """Return for each element the number of earlier elements that equal it."""
    order = np.argsort(values, kind="stable")
    sorted_values = values[order]
    counts = np.empty(len(values), int)
    counts[order] = np.arange(len(values)) - np.searchsorted(sorted_values, sorted_values)
    return counts
