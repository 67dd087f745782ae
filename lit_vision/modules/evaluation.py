"""Evaluation of a split: its metrics and its per-sample predictions, inside or outside the Trainer."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric

from lit_vision.metrics.buffer import SampleBuffer, gather_samples, get_sample_mask
from lit_vision.metrics.calibration import CalibrationLoss
from lit_vision.metrics.results import Result
from lit_vision.modules.task import Task
from lit_vision.support.errors import require


class Evaluator(nn.Module):
    """The task's metrics and the predictions of one pass over a split. Its `state_dict` is empty.

    Args:
        task: Builds the metrics and the result.
        sync: Whether `compute` covers all ranks. Every rank must then call it.
    """

    def __init__(self, task: Task, sync: bool = True) -> None:
        super().__init__()
        self.task = task
        self.sync = sync
        self.metrics = task.build_metrics()
        self.sample_buffer = SampleBuffer()
        for metric in self.metrics.modules():
            if isinstance(metric, Metric):
                metric.distributed_available_fn = partial(_is_distributed, sync)
                metric.dist_sync_fn = _gather_metric_state

    @property
    def batch_count(self) -> int:
        return self.sample_buffer.batch_count

    @torch.no_grad()
    def update(self, logits: Tensor, labels: Tensor) -> None:
        if self.batch_count == 0:
            self.metrics.to(logits.device)
        logits = logits.float()
        self.sample_buffer.append(self.task.compute_sample_outputs(logits, labels))
        # Masking forces a host-device sync, so it is skipped on a single GPU, which has no padding.
        if labels.is_cpu or _is_distributed():
            sample_mask = get_sample_mask(labels)
            if not sample_mask.all():
                logits = logits[sample_mask]
                labels = labels[sample_mask]
        if len(labels):
            # torchmetrics requires integer labels. A soft multi-label target above 0 counts as positive.
            self.metrics.update(logits, (labels.ceil() if labels.is_floating_point() else labels).long())

    def compute(self, calibrate: bool = False) -> Result:
        """Return the result of the batches since `reset`. With `calibrate`, first fit the task to them."""
        require(self.batch_count, "there are no batches to evaluate")
        sample_outputs = gather_samples(self.sample_buffer, from_all_ranks=_is_distributed(self.sync))
        if calibrate:
            temperature = cast(CalibrationLoss, self.metrics["loss"]).compute_temperature()
            self.task.calibrate(temperature, sample_outputs)
        values = self.metrics.compute()
        for name, value in values.items():
            require(
                isinstance(value, Tensor) and value.numel() == 1,
                f"the metric {name} in build_metrics() must return a scalar tensor, as with average='macro'",
            )
        names = [name for name in dict.fromkeys([*self.task.metric_names, *values]) if name in values]
        return self.task.build_result({name: values[name].item() for name in names}, sample_outputs)

    def reset(self) -> None:
        self.metrics.reset()
        self.sample_buffer = SampleBuffer()


@torch.no_grad()
def evaluate_model(
    compute_logits: Callable[[Tensor], Tensor], task: Task, batches: Iterable[Sequence[Tensor]]
) -> Result:
    """Evaluate (inputs, labels) batches in this process. `compute_logits` moves the inputs to its device."""
    evaluator = Evaluator(task, sync=False)
    for inputs, labels in batches:
        logits = compute_logits(inputs)
        evaluator.update(logits, labels.to(logits.device))
    return evaluator.compute()


def _is_distributed(enabled: bool = True) -> bool:
    return enabled and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _gather_metric_state(state: Tensor, group: Any = None) -> list[Tensor]:
    """Gather a metric's state from the ranks on which it is not empty.

    torchmetrics' default fails when a rank had only padding, as its empty state has another shape and dtype.
    """
    states: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(states, state.cpu(), group)
    return [rank_state.to(state.device) for rank_state in states if rank_state.numel()] or [state]
