"""The learning rate as a function of the optimizer step."""

import math
from collections.abc import Callable
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Schedule = Literal["cosine", "linear", "constant"]


def compute_lr_multiplier(
    step: int, total_steps: int, warmup: float, final_multiplier: float, schedule: Schedule = "cosine"
) -> float:
    """Return the fraction of the peak learning rate at `step`, counted from 0.

    It rises linearly to 1 over the `warmup` fraction of the run, and then decays to `final_multiplier`.
    """
    warmup_steps = math.ceil(warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if schedule == "constant":
        return 1.0
    progress = min(1, (step - warmup_steps) / max(1, total_steps - 1 - warmup_steps))
    decay = (1 + math.cos(math.pi * progress)) / 2 if schedule == "cosine" else 1 - progress
    return final_multiplier + (1 - final_multiplier) * decay


class StepScheduler(LRScheduler):
    """Like LambdaLR, but it recomputes the learning rate on resume, since the run may have been extended."""

    def __init__(self, optimizer: Optimizer, get_multiplier: Callable[[int], float]) -> None:
        self.get_multiplier = get_multiplier
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        multiplier = self.get_multiplier(self.last_epoch)  # `last_epoch` counts optimizer steps here
        return [multiplier * peak_lr for peak_lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr
