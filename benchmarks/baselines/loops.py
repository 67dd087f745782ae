"""The timed training loop and the evaluation loop that the baselines share."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.environment import HAS_CUDA

DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")
WORKER_COUNT = min(8, (os.cpu_count() or 1) - 1)
# All baselines except the plain loop use bf16 wherever lit_vision does.
USE_BF16 = HAS_CUDA or torch.cpu._is_avx512_bf16_supported()

Batch = tuple[Tensor, Tensor]


def repeat_epochs(batches: Iterable[Batch]) -> Iterator[Batch]:
    return itertools.chain.from_iterable(itertools.repeat(batches))


def autocast_bf16(enabled: bool = USE_BF16) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=enabled)


@torch.no_grad()
def compute_accuracy(net: nn.Module, batches: Iterable[Batch]) -> float:
    net.eval()
    with autocast_bf16():
        is_correct = [net(images.to(DEVICE)).argmax(1).cpu() == labels.cpu() for images, labels in batches]
    return torch.cat(is_correct).float().mean().item()


def measure_throughput(
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    optimizer: Optimizer,
    batches: Iterable[Batch],
    step_count: int,
    use_bf16: bool = USE_BF16,
) -> dict[str, float]:
    """Return the images per second over `step_count` steps, after a warm-up of a third as many."""
    batch_iterator = repeat_epochs(batches)

    def run_steps(count: int) -> int:
        """Train for `count` steps, and return the number of images."""
        image_count = 0
        for images, targets in itertools.islice(batch_iterator, count):
            optimizer.zero_grad()
            with autocast_bf16(use_bf16):
                loss = compute_loss(
                    images.to(DEVICE, non_blocking=True), targets.to(DEVICE, non_blocking=True)
                )
            loss.backward()
            optimizer.step()
            image_count += len(images)
        if not loss.isfinite():  # this also forces the host-device sync that the timer needs
            raise FloatingPointError(f"the training loss is {loss.item()}")
        return image_count

    run_steps(step_count // 3)
    start_time = time.perf_counter()
    image_count = run_steps(step_count)
    return {"images_per_second": image_count / (time.perf_counter() - start_time)}
