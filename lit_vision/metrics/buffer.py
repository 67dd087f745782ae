"""A buffer of per-sample values, and their collection from all ranks."""

import torch
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lit_vision.data.sampler import PADDING


class SampleBuffer:
    """Per-sample values, stored in one growing tensor for each column. Every batch has a `labels` column.

    A list with a small tensor from each batch would fragment the heap: 7 GiB with 20,000 classes.
    """

    def __init__(self) -> None:
        self.columns: dict[str, Tensor] = {}
        self.sample_count = 0
        self.batch_count = 0

    def append(self, batch: dict[str, Tensor]) -> None:
        end = self.sample_count + len(batch["labels"])
        for name, values in batch.items():
            column = self.columns.get(name, values[:0])
            if len(column) < end:
                column = torch.cat([column, values.new_empty(end, *values.shape[1:])])
                self.columns[name] = column
            column[self.sample_count : end] = values
        self.sample_count = end
        self.batch_count += 1


def get_sample_mask(labels: Tensor) -> Tensor:
    """Return a (batch,) mask that is false for the padding of a rank that has no sample."""
    return labels.reshape(len(labels), -1)[:, 0] != PADDING


def gather_samples(buffer: SampleBuffer, from_all_ranks: bool) -> dict[str, Tensor]:
    """Return each column on the CPU, in rank order and without padding."""
    columns = {name: column[: buffer.sample_count] for name, column in buffer.columns.items()}
    if from_all_ranks:
        columns = {name: torch.cat(gather_all_tensors(column)) for name, column in columns.items()}
    sample_mask = get_sample_mask(columns["labels"])
    return {name: column[sample_mask].cpu() for name, column in columns.items()}
